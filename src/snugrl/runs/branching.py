"""Copies a run's past into a new folder, up to one of its checkpoints."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from snugrl.config.policies import split_policy_key
from snugrl.config.settings import Settings
from snugrl.config.units import parse_count
from snugrl.errors import InputError
from snugrl.runs.checkpoints import SNAPSHOTS, Checkpoint, Checkpoints
from snugrl.runs.folder import RunFolder
from snugrl.system.files import as_lines, copy_file, read_rows, sync, write_atomically


def branch_points(source: RunFolder, settings: Settings, step: int | None) -> tuple[dict[int, Checkpoint], list[str]]:
    """Each started seed's checkpoint at `step`, or its latest sound one, and what is wrong with any passed over."""
    points: dict[int, Checkpoint] = {}
    passed: list[str] = []
    for seed in settings.seed_list:
        checkpoints, salvage = source.checkpoints(seed), settings.skips_damaged_replay
        if checkpoints.newest_first():
            point, damaged = (
                checkpoints.latest(salvage=salvage) if step is None else (checkpoints.at(step, salvage=salvage), {})
            )
            assert point is not None
            points[seed] = point
            passed += [f"{damage} The branch starts from step {point.step:,}." for damage in damaged.values()]
    if not points:
        raise InputError(
            f"{source.path} has no checkpoint to branch from. Resume it, or start a new run.", code="no_checkpoint"
        )
    return points, passed


def copy_past(source: RunFolder, target: RunFolder, points: Mapping[int, Checkpoint], keep: int = 1) -> None:
    """Copies each seed's checkpoint, with the logs, best policy and snapshots from before it.

    `target` may hold an earlier part of the same run. A kill then leaves it able to resume, and it keeps `keep`
    checkpoints.
    """
    copy_file(source.spec, target.spec)
    for log, copy in ((source.metrics, target.metrics), (source.episodes, target.episodes)):
        if log.exists():
            rows = (row for row in read_rows(log) if row.get("seed") in points)
            write_atomically(copy, as_lines(row for row in rows if row.get("step", 0) <= points[row["seed"]].step))
    if source.opponents.exists() and not target.opponents.exists():
        shutil.copytree(source.opponents, target.opponents)
    for seed, point in points.items():
        checkpoints = target.checkpoints(seed)
        (shards := checkpoints.empty_store.folder).mkdir(parents=True, exist_ok=True)
        for shard in point.store.paths:
            if shard.exists() and not (shards / shard.name).exists():  # replay.skip_damaged goes on without some.
                copy_file(shard, shards / shard.name)
        for snapshot in (each for kind in SNAPSHOTS for each in source.snapshots(seed).newest_first(kind)):
            if snapshot.tick <= point.tick:
                _copy_checkpoint(snapshot, target.snapshots(seed))
        for best in source.checkpoints(seed).newest_first("best"):
            if best.tick <= point.tick:
                _copy_checkpoint(best, checkpoints)
        _copy_checkpoint(point, checkpoints)
        # A trainer that has gone back to a checkpoint may have saved later steps here before.
        for kind, count in (("step", keep), ("best", 1)):
            kept = [each for each in checkpoints.newest_first(kind) if each.tick <= point.tick][:count]
            for outdated in (each for each in checkpoints.newest_first(kind) if each not in kept):
                checkpoints.drop(outdated)
        checkpoints.prune_store()


def apply_changes(folder: RunFolder, seeds: Iterable[int], keys: Collection[str]) -> None:
    """Has a branch's new hyperparameters replace what `Agent.set` made of them, and undo an early stop."""
    for checkpoint in (each for seed in seeds for each in folder.checkpoints(seed).newest_first()):
        if any(split_policy_key(key)[1].startswith("algo.") for key in keys) or {
            *checkpoint.manifest.get("changes", ())
        } & {*keys}:
            kept = {key: value for key, value in checkpoint.manifest.get("changes", {}).items() if key not in keys}
            checkpoint.amend({"changes": kept, "stopped": None, "history": {}})


def _copy_checkpoint(checkpoint: Checkpoint, into: Checkpoints) -> None:
    """One of the same name is replaced if it differs, as it does once an Agent's state has been assigned."""
    there, side = replace(checkpoint, path=into.folder / checkpoint.path.name), into.folder / ".copy"
    with suppress(InputError):
        if there.path.exists() and there.manifest == checkpoint.manifest:
            return
    shutil.rmtree(side, ignore_errors=True)
    side.mkdir(parents=True)
    for file in checkpoint.path.iterdir():
        copy_file(file, side / file.name)
    if there.path.exists():
        into.drop(there)
    sync(side.rename(there.path).parent)


def split_step(text: str) -> tuple[Path, int | str | None]:
    """The folder and the step of `DIR`, `DIR@best` or `DIR@STEP`."""
    path, at, step = text.rpartition("@")
    is_whole = not at or os.sep in step or os.path.isdir(text)  # noqa: PTH112
    return (Path(text), None) if is_whole else (Path(path), parse_step(step))


def parse_step(step: object) -> int | str | None:
    """A number of steps, `best`, or None."""
    if step is None:
        return None
    try:
        return "best" if str(step).lower() == "best" else parse_count(step)
    except ValueError:
        raise InputError(f"The step is {step!r}. Give a number of steps, or best.", code="bad_steps") from None


def checkpoint_step(step: object) -> int | None:
    """The step of a whole checkpoint to go on from, or None for the latest."""
    if isinstance(parsed := parse_step(step), str):
        message = "The best policy holds only weights, so training cannot go on from it. Give a step."
        raise InputError(message, code="no_such_checkpoint")
    return parsed
