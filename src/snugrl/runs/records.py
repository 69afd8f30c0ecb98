"""Validates a run's JSON records before they are used. They have no checksum, and people edit them."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard

from pydantic import BaseModel, ConfigDict, ValidationError

from snugrl.config.settings import Settings
from snugrl.errors import InputError
from snugrl.runs.folder import RunFolder
from snugrl.system.files import lines_backwards, read_json, read_rows


class _Record(BaseModel):
    """The keys of a record that snugrl relies on. Any others are ignored."""

    model_config = ConfigDict(strict=True, defer_build=True)


class _Provenance(_Record):
    """provenance.json."""

    resumes: list[Any] = []
    given: list[str] = []


class _Row(_Record):
    """A row of metrics.jsonl or episodes.jsonl."""

    seed: int
    step: int


class _Finding(_Record):
    """A row of findings.jsonl."""

    kind: str
    source: str
    message: str
    time: float = 0.0


class _Result(_Record):
    """A seed's result.json."""

    step: int
    eval: dict[str, Any]
    eval_return: float | None = None
    win_rate: float | None = None
    success_rate: float | None = None
    stopped_by: str | None = None
    seconds: dict[str, float] = {}


def read_result(path: Path) -> dict[str, Any]:
    """A seed's final evaluation. Empty if it is missing or damaged, so that a resume evaluates the seed again."""
    try:
        result = read_json(path)
        _Result.model_validate(result)
    except (InputError, ValidationError):
        return {}
    return result


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    return _validated_rows(_Row, path)


def is_finite_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def last_row(folder: RunFolder) -> dict[str, Any] | None:
    """The newest row of metrics of a run that another process is writing, if there is one."""
    with suppress(OSError, ValueError, StopIteration), folder.metrics.open("rb") as file:
        row: dict[str, Any] = json.loads(next(line for _, line in lines_backwards(file) if line.endswith(b"\n")))
        return row
    return None


def validate_records(folder: RunFolder) -> None:
    """Raises if a record is damaged. Call it before a resume or a branch changes anything."""
    _validate(_Provenance, read_json(folder.provenance), str(folder.provenance), "Restore it from a copy of the run.")
    for path, model in ((folder.metrics, _Row), (folder.episodes, _Row), (folder.findings, _Finding)):
        for _ in _validated_rows(model, path):
            pass
    if folder.has_checkpoints():
        read_json(folder.spec)


def lost_rows(folder: RunFolder, settings: Settings) -> Iterator[str]:
    """A message for each seed and log that has fewer rows than the checkpoint counted."""
    manifests = {seed: newest for seed in settings.seed_list if (newest := folder.checkpoints(seed).newest_manifest())}
    for path, counter in ((folder.metrics, "rows"), (folder.episodes, "episode_rows")):
        counts, last = Counter[int](), Counter[int]()
        for row in read_rows(path) if manifests else ():
            if manifest := manifests.get(seed := row["seed"]):
                until = manifest["tally"]["logged_step"] if path == folder.metrics else manifest["step"]
                counts[seed] += row["step"] <= until
                last[seed] = max(last[seed], row["step"])
        for seed, manifest in manifests.items():
            lost, reached = max(0, manifest["tally"].get(counter, 0) - counts[seed]), 0
            if path == folder.metrics:
                # A seed's final row comes after its final checkpoint.
                logged, finished = manifest["tally"]["logged_step"], read_result(folder.result(seed)).get("step")
                reached = finished if finished == manifest["step"] else logged
                if reached > max(last[seed], logged):
                    lost += 1
            if lost or last[seed] < reached:
                rows = f"{lost:,} of seed {seed}'s rows" if counter in manifest["tally"] else f"rows of seed {seed}"
                end = f"Its last is at step {last[seed]:,}" if last[seed] else "It has none left"
                yield (
                    f"{path.name} has lost {rows}. {end}, and the run is at step {manifest['step']:,}. "
                    "Training is not affected, but the curves have a gap."
                )


def _validated_rows(model: type[_Record], path: Path) -> Iterator[dict[str, Any]]:
    for number, row in enumerate(read_rows(path), 1):
        yield _validate(model, row, f"{path}, row {number},", "Fix or delete that row.")


def _validate(model: type[_Record], data: dict[str, Any], where: str, fix: str) -> dict[str, Any]:
    try:
        model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        message = f"{where} is damaged at {problem['loc'][0]!r}: {problem['msg'].lower()}. {fix}"
        raise InputError(message, code="damaged_record") from None
    return data
