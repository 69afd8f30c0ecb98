"""Reads the numbers in the `info` of an episode's last step, and averages them over episodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from snugrl.envs.lazy import np

Info = dict[str, float]
Totals = dict[str, list[float]]
"""For each key, the sum of its values and the number of episodes that had one."""
_SUCCESS_KEYS = ("is_success", "success")
# These belong to an env's API, and measure nothing.
_NOT_METRICS = {"action_mask", "final_observation", "terminal_observation", "final_obs", "TimeLimit.truncated"}
_MAX_DEPTH = 4


def _as_float(value: Any) -> float | None:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = float(value)  # Several times quicker than by way of an array.
    elif not isinstance(value, (int, float)):
        if getattr(value, "size", None) != 1 or np.asarray(value).dtype.kind not in "biuf":
            return None
        value = value.item()
    return float(value) if abs(value) < 1e300 else None  # Neither NaN nor too large to add up.


def numbers_in(info: Any, read: Callable[[Any], Any] = _as_float, depth: int = _MAX_DEPTH) -> Info:
    """Its finite numbers and flags, those of nested dicts as `OUTER/INNER`. `read` gives None for anything else."""
    found: Info = {}
    for key, value in info.items() if depth and isinstance(info, Mapping) else ():
        if key in _NOT_METRICS:
            continue
        if isinstance(value, Mapping):
            found |= {f"{key}/{inner}": number for inner, number in numbers_in(value, read, depth - 1).items()}
        elif (number := read(value)) is not None:
            found[str(key)] = number
    return found


def team_numbers(infos: Any, agents: Iterable[Any], read: Callable[[Any], Any] = _as_float) -> Info:
    """Each number's mean over the agents that give it, and those that stand beside the agents."""
    if not isinstance(infos, Mapping):
        return {}
    own = [agent for agent in (*agents, "__common__") if isinstance(infos.get(agent), Mapping)]
    shared = numbers_in({key: value for key, value in infos.items() if key not in own}, read)
    return info_means(add_infos({}, (numbers_in(infos[agent], read) for agent in own))) | shared


def success_of(info: Info | None) -> float | None:
    """1 for a success, 0 for a failure, or for a team the share of its agents. None if the episode does not say."""
    return next((min(max(info[key], 0.0), 1.0) for key in _SUCCESS_KEYS if info and key in info), None)


def success_rate(infos: Iterable[Info | None]) -> float | None:
    """None if no episode says. Otherwise one that does not counts as a failure, since many envs report only success."""
    outcomes = list(map(success_of, infos))
    known = [outcome for outcome in outcomes if outcome is not None]
    return math.fsum(known) / len(outcomes) if known else None


def add_infos(totals: Totals, infos: Iterable[Info | None]) -> Totals:
    """Adds to `totals`, and returns them."""
    for info in filter(None, infos):
        for key, value in info.items():
            total, count = totals.get(key, (0.0, 0))
            totals[key] = [total + value, count + 1]
    return totals


def info_means(totals: Totals, prefix: str = "") -> Info:
    return {prefix + key: total / count for key, (total, count) in sorted(totals.items())}


def mean_by_key(records: Iterable[Info | None]) -> Info:
    """Each key's mean over the records that have it, in the order in which the keys first come."""
    return {key: total / count for key, (total, count) in add_infos({}, records).items()}
