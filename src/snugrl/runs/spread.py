"""Scores over seeds: the interquartile mean and its bootstrap interval (Agarwal et al. 2021)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_RESAMPLES = 5000
_PERCENTILES = (2.5, 97.5)


def interquartile_mean(scores: Any) -> Any:
    """Along the last axis, without the lowest and the highest quarter, rounded down."""
    ordered = np.sort(scores)
    quarter = ordered.shape[-1] // 4
    return ordered[..., quarter : ordered.shape[-1] - quarter].mean(-1)


def interval(scores: Sequence[float], resamples: int = _RESAMPLES) -> list[float] | None:
    """The middle 95% of the interquartile means of seeds drawn with replacement. One seed has none."""
    if len(scores) < 2:
        return None
    drawn = np.random.default_rng(0).choice(np.sort(scores), (resamples, len(scores)))
    return np.percentile(interquartile_mean(drawn), _PERCENTILES).tolist()  # type: ignore[no-any-return]


def curve(rows: Iterable[dict[str, Any]], name: str, resamples: int = _RESAMPLES) -> list[dict[str, Any]]:
    """One metric from where every seed has it. They log at other steps, so each is interpolated to the first one's."""
    logged: dict[int, dict[int, float]] = {}
    for row in rows:
        if row.get(name) is not None:
            logged.setdefault(row["seed"], {})[row["step"]] = row[name]
    if not logged:
        return []
    seeds = sorted(logged)
    begun = max(map(min, logged.values()))
    steps = sorted({max(step, begun) for step in logged[seeds[0]]})
    points = (np.array(sorted(logged[seed].items())) for seed in seeds)
    table = np.array([np.interp(steps, own[:, 0], own[:, 1]) for own in points])
    return [
        {
            "step": step,
            "iqm": float(interquartile_mean(values)),
            "interval": interval(values, resamples),
            "seeds": dict(zip(seeds, values, strict=True)),
        }
        for step, values in zip(steps, table.T.tolist(), strict=True)
    ]
