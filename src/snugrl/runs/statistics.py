"""Scores over seeds: the interquartile mean (Agarwal et al. 2021) and its 95% confidence interval."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import Any, TypedDict

Z_95 = NormalDist().inv_cdf(0.975)
_T_95 = (12.706205, 4.302653, 3.182446, 2.776445, 2.570582)


class CurvePoint(TypedDict):
    """A metric at one step: its interquartile mean over the seeds, the 95% interval of that, and each seed's value."""

    step: float
    iqm: float
    interval: list[float] | None
    seeds: dict[int, float]


def t_95(degrees: int) -> float:
    """The 97.5% quantile of Student's t. SciPy has it, but would double the memory of the supervising process."""
    if degrees <= len(_T_95):
        return _T_95[degrees - 1]
    z = Z_95
    # The Cornish-Fisher expansion, which is right to 2e-4 from here on.
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return math.fsum(term * float(degrees) ** -power for power, term in enumerate(terms))


def interquartile_mean(scores: Iterable[float]) -> float:
    """The mean without the lowest and the highest quarter, rounded down."""
    trimmed = _middle_half(scores)
    return math.fsum(trimmed) / len(trimmed)


def interval(scores: Sequence[float], metric: str = "") -> list[float] | None:
    """Student's 95% interval for the interquartile mean of a sample of seeds. None for a single seed.

    A bootstrap never reaches past the scores, and so covers 50% with two seeds and 89% with five. If the
    `metric` is a success rate or a win rate, the interval is cut at 0 and 1.
    """
    if (count := len(scores)) < 2:
        return None
    trimmed = _middle_half(scores)
    winsorized = [*trimmed, *[trimmed[0], trimmed[-1]] * (count // 4)]
    # Yuen's standard error of a trimmed mean is too small when the few middle seeds agree by chance.
    error = max(_root_squares(winsorized) / _root_pairs(len(trimmed)), _root_squares(scores) / _root_pairs(count))
    return _around(interquartile_mean(scores), t_95(count - 1) * error, metric)


def mean_interval(scores: Sequence[float], metric: str = "") -> list[float]:
    """Student's 95% interval for the mean of two or more seeds. A rate's is cut as in `interval`."""
    count = len(scores)
    return _around(math.fsum(scores) / count, t_95(count - 1) * _root_squares(scores) / _root_pairs(count), metric)


def _around(middle: float, radius: float, metric: str) -> list[float]:
    low, high = (0.0, 1.0) if metric.endswith(("success_rate", "win_rate")) else (-math.inf, math.inf)
    return [max(low, middle - radius), min(high, middle + radius)]


def curve(rows: Iterable[dict[str, Any]], name: str) -> list[CurvePoint]:
    """One metric's learning curve. Seeds log at different steps, so each is interpolated to the first one's."""
    logged: dict[int, dict[int, float]] = {}
    for row in rows:
        if row.get(name) is not None:
            logged.setdefault(row["seed"], {})[row["step"]] = row[name]
    return aggregate_curves({seed: sorted(logged[seed].items()) for seed in sorted(logged)}, name)


def aggregate_curves(series: Mapping[int, Sequence[tuple[float, float]]], metric: str = "") -> list[CurvePoint]:
    """The curve of each seed's sorted (step, value) pairs, from the first step at which every seed has a value."""
    start = max((points[0][0] for points in series.values()), default=0)
    steps = sorted({max(step, start) for step, _ in next(iter(series.values()), ())})
    table = ({seed: _value_at(points, step) for seed, points in series.items()} for step in steps)
    return [
        CurvePoint(
            step=step, iqm=interquartile_mean(own.values()), interval=interval([*own.values()], metric), seeds=own
        )
        for step, own in zip(steps, table, strict=True)
    ]


def _value_at(points: Sequence[tuple[float, float]], step: float) -> float:
    after = min(bisect_left(points, (step,)), len(points) - 1)
    (start, first), (end, last) = points[after - 1], points[after]
    return float(last) if end <= step else first + (last - first) * (step - start) / (end - start)


def _middle_half(scores: Iterable[float]) -> list[float]:
    ordered = sorted(scores)
    quarter = len(ordered) // 4
    return ordered[quarter : len(ordered) - quarter]


def _root_squares(values: Sequence[float]) -> float:
    mean = math.fsum(values) / len(values)
    return math.hypot(*sorted(value - mean for value in values))


def _root_pairs(count: int) -> float:
    return math.sqrt(count * (count - 1))
