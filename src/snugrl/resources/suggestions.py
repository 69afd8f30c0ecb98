"""Finds settings that fit, by shrinking whatever is largest and planning again."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from snugrl.algorithms.policies.resolving import policy_settings
from snugrl.config.references import POOL
from snugrl.config.settings import Settings
from snugrl.config.units import round_down
from snugrl.config.validation import with_changes
from snugrl.resources.estimate import Estimate
from snugrl.runs.plan import ENV_GRANTS_ITEM, UNIFIED_ITEM

BATCH_KEY = "algo.batch_size"
_TEMPORARIES = "temporaries"
_MAX_TRIES = 24


class Shortfall(NamedTuple):
    """The bytes by which a run does not fit."""

    where: str
    """`host`, `gpu` or `disk`."""
    bytes: int
    overhead: float
    """What one byte of an item costs there, with the allowances that grow with it."""
    estimate: Estimate
    workers: int = 0


def less_disk(settings: Settings, find_shortfall: Callable[[Settings], Shortfall | None]) -> list[list[str]]:
    """The ways to store less on disk under which `find_shortfall` finds none."""
    changes = {"checkpoint_keep": 1}
    if settings.replay:
        # Checkpoints that are close together share most of their replay buffer.
        changes["checkpoint_every"] = math.ceil(settings.replay.capacity / 20)
    if settings.selfplay:
        changes["selfplay.snapshot_every"] = math.ceil(settings.steps / settings.selfplay.pool_size)
    return [
        [f"{key}={value}"] for key, value in changes.items() if not find_shortfall(with_changes(settings, {key: value}))
    ]


def smaller_settings(settings: Settings, find_shortfall: Callable[[Settings], Shortfall | None]) -> list[str] | None:
    """KEY=VALUE arguments under which `find_shortfall` finds none, or None if shrinking cannot get there."""
    changes: dict[str, Any] = {}
    previous: tuple[int, int] | None = None
    for _ in range(_MAX_TRIES):
        trial = with_changes(settings, changes)
        shortfall = find_shortfall(trial)
        if shortfall is None:
            return [f"{key}={value}".replace(" ", "") for key, value in changes.items()] or None
        change = _next_change(trial, shortfall)
        if not change:
            break
        if BATCH_KEY in change and previous and (saved := previous[1] - shortfall.bytes) > 0:
            # Part of the temporaries does not shrink with the batch. Two trials tell what one sample costs.
            batch = _batch_size(trial)
            change[BATCH_KEY] = max(1, batch - math.ceil(shortfall.bytes * (previous[0] - batch) / saved))
        shrinks_batch = BATCH_KEY in change and shortfall.estimate.bytes_of(_TEMPORARIES)
        previous = (_batch_size(trial), shortfall.bytes) if shrinks_batch else None
        changes |= change
    return None


def _next_change(settings: Settings, shortfall: Shortfall) -> dict[str, Any]:
    """Shrinks the largest item that can shrink. Empty if none can, or if that cannot be enough."""
    estimate = shortfall.estimate
    on_disk = shortfall.where == "disk"
    names = ["replay", "rollout", "learner", *([] if on_disk else ["envs", _TEMPORARIES, "opponents"])]
    anywhere = on_disk or (shortfall.where == "host" and estimate.bytes_of(UNIFIED_ITEM))
    items = [item for item in estimate.items if anywhere or item.where == shortfall.where]
    sizes = {item.name: item.bytes for item in items if item.name in names}
    if on_disk and settings.replay:
        # Its memory may be a small part of it, so it takes all of the disk that the learner's copies do not.
        learner = sizes["learner"] * (settings.seeds * (settings.checkpoint_keep + 1) + 1)
        sizes = {"replay": max(1, estimate.disk_bytes - learner), "learner": learner}
    if shortfall.where == "gpu" and estimate.bytes_of(ENV_GRANTS_ITEM):
        sizes = {"envs": estimate.bytes_of(ENV_GRANTS_ITEM)}
    elif shortfall.where == "host" and settings.workers != 0 and estimate.bytes_of("workers"):
        sizes["workers"] = estimate.bytes_of("workers")
    if shortfall.where == "host" and (batch := estimate.bytes_of("batch")):
        sizes[_TEMPORARIES] = sizes.get(_TEMPORARIES, 0) + batch
    # Temporaries are copies of the rollout, gradients, or the activations of a batch. Their size tells which.
    for owner in ("rollout", "learner"):
        if _TEMPORARIES in sizes and sizes[_TEMPORARIES] < 3 * sizes.get(owner, 0):
            sizes[owner] += sizes.pop(_TEMPORARIES)
    excess = shortfall.bytes / shortfall.overhead * (sum(sizes.values()) / estimate.disk_bytes if on_disk else 1.0)
    # A checkpoint's buffers shrink with the rest. If even all of that is too little, no trial is worth its compile.
    if excess > sum(sizes.values()) + estimate.bytes_of("checkpoint"):
        return {}
    for name, size in sorted(sizes.items(), key=lambda entry: -entry[1]):
        factor = 1 - excess / size
        if name == "workers":
            fewest = int(bool(settings.env_gpu_memory))
            if (fewer := max(fewest, int(shortfall.workers * factor))) < shortfall.workers:
                return {"workers": fewer}
            continue
        if change := _shrink(settings, name, factor if factor > 0 else _fallback_factor(size, sizes), estimate):
            return change
    return {}


def _fallback_factor(size: int, sizes: dict[str, int]) -> float:
    """The factor for an item that cannot make up the shortfall alone: down to the next largest, and by 8 at least."""
    others = max((other for other in sizes.values() if other < size), default=0)
    return min(max(others / size, 1e-3), 1 / 8)


def _shrink(settings: Settings, item: str, factor: float, estimate: Estimate) -> dict[str, Any]:
    """The change that scales `item` by about `factor`, or nothing if it is as small as it gets."""
    algo = settings.algo
    if item == "replay" and settings.replay:
        smallest = max(settings.smallest_capacity, estimate.min_capacity)
        capacity = max(round_down(settings.replay.capacity * factor), smallest)
        return {"replay.capacity": capacity} if capacity < settings.replay.capacity else {}
    if item == "replay":
        own = {name: policy_settings(settings, name) for name, each in settings.named_policies.items() if each.replay}
        return {
            f"policies.{name}.{key}": value
            for name, each in own.items()
            for key, value in _shrink(each, item, factor, estimate).items()
        }
    if item == "opponents":
        size = settings.selfplay.pool_size if settings.selfplay and settings.selfplay.opponents.get(POOL) else 1
        return {"selfplay.pool_size": max(1, int(size * factor))} if size > 1 else {}
    if item == "learner":
        hidden = [min(width, max(8, _floor_power_of_two(width * math.sqrt(factor)))) for width in settings.net.hidden]
        return {"net.hidden": hidden} if tuple(hidden) != settings.net.hidden else {}
    if item == _TEMPORARIES and (batch := _batch_size(settings)):
        return {BATCH_KEY: max(1, min(batch - 1, int(batch * factor)))} if batch > 1 else {}
    length = 0 if settings.replay else getattr(algo, "rollout_steps", 0)
    if item in (_TEMPORARIES, "rollout") and length > max(settings.envs, multiple := algo.rollout_multiple):
        return {"algo.rollout_steps": multiple * _floor_power_of_two(length / multiple * factor)}
    if settings.envs == 1:
        return {}
    change: dict[str, Any] = {"envs": round_down(settings.envs * factor)}
    if settings.replay and getattr(algo, "rollout_steps", None):
        change["algo.rollout_steps"] = "auto"
    elif length and settings.preset == "auto":  # Or a rule would lengthen the rollout of each env that is left.
        change["algo.rollout_steps"] = length
    if (settings.workers or 0) > change["envs"]:
        change["workers"] = change["envs"]
    return change


def _batch_size(settings: Settings) -> int:
    return settings.algo.minibatch_size(settings.envs, settings.net)


def _floor_power_of_two(value: float) -> int:
    return 1 << (max(1, int(value)).bit_length() - 1)
