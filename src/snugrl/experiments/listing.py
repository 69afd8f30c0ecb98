"""The work of `snugrl ls`. It reads records alone, and so runs none of a folder's code."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path
from typing import Any, TypedDict

from pydantic import BaseModel, ValidationError

from snugrl.config.secrets import redact, scrub_secrets
from snugrl.errors import InputError
from snugrl.experiments.discovery import find_folders, is_run, kind_of, short_name
from snugrl.experiments.sweeps.grid import Sweep
from snugrl.experiments.tuning.record import StudyRecord
from snugrl.runs.folder import RunFolder
from snugrl.runs.summary import build_summary
from snugrl.system.files import read_json


class Listed(TypedDict):
    """One folder in what `ls --json` prints. A sweep or a study has the steps and the score of its best run."""

    out: str
    kind: str
    status: str
    algo: str | None
    env: str | None
    steps: int | None
    eval_return: float | None
    eval_cut: int
    error: str | None
    """What is wrong with a folder whose status is `damaged`."""


class _Outcome(BaseModel, strict=True):
    """What the listing shows of a run's summary."""

    status: str
    steps: int | None = None
    eval_return: float | None = None
    eval_cut: int = 0


class _SweepOutcome(BaseModel, strict=True):
    """What it shows of a sweep's."""

    status: str


def list_runs(path: Path) -> list[Listed]:
    """The runs and sweeps in `path`, by name. A run's own folder gives that run."""
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give the one that holds your runs.", code="file_not_found")
    return [_listed(each) for each in ([path] if is_run(path) else find_folders(path))]


def _listed(path: Path) -> Listed:
    kind = kind_of(path)
    configs, outcome, error = list[dict[str, Any]](), _Outcome(status="damaged"), None
    try:
        configs, outcome = {"run": _read_run, "sweep": _read_sweep, "study": _read_study}[kind](path)
    except (InputError, OSError) as problem:
        error = redact(str(problem))
    except (ValidationError, LookupError, TypeError):
        error = f"A summary or a checkpoint in {path} has a value that is missing or wrong. Restore it from a copy."

    def names(key: str) -> str | None:
        shown = ", ".join(dict.fromkeys(short_name(str(config.get(key))) for config in configs))
        return redact(scrub_secrets(shown, configs)) or None

    return Listed(
        out=str(path),
        kind=kind,
        status="running" if not error and _is_locked(path) else outcome.status,
        algo=names("algo.name"),
        env=names("env"),
        steps=outcome.steps,
        eval_return=outcome.eval_return,
        eval_cut=outcome.eval_cut,
        error=error,
    )


def _read_run(path: Path) -> tuple[list[dict[str, Any]], _Outcome]:
    folder = RunFolder(path)
    settings = folder.read_settings()
    summary = (
        read_json(folder.summary)
        if folder.summary.exists()
        else build_summary(folder, settings, "unfinished", None, measured_bytes=0, extra_seconds={})
    )
    config = {"algo.name": settings.algo.name, "env": settings.env, "env_args": settings.env_args}
    return [config], _Outcome.model_validate(summary)


def _read_sweep(path: Path) -> tuple[list[dict[str, Any]], _Outcome]:
    sweep, own = Sweep.read(path), RunFolder(path).summary
    status = _SweepOutcome.model_validate(read_json(own)).status if own.exists() else "unfinished"
    # Its own summary ranks the runs only once it has ended.
    files = filter(Path.exists, (RunFolder(path / name).summary for name in sweep.runs))
    outcomes = (_Outcome.model_validate(read_json(file)) for file in files)
    scored = (each for each in outcomes if each.status == "finished" and each.eval_return is not None)
    best = max(scored, key=lambda each: each.eval_return or 0, default=_Outcome(status=status))
    return list(map(sweep.config, sweep.runs)), best.model_copy(update={"status": status})


def _read_study(path: Path) -> tuple[list[dict[str, Any]], _Outcome]:
    record, own = StudyRecord.read(path), RunFolder(path).summary
    summary: dict[str, Any] = read_json(own) if own.exists() else {"status": "unfinished", "best": None}
    best = {"steps": record.steps, **summary["best"]} if summary["best"] else {}
    return record.probe_configs(), _Outcome.model_validate({**best, "status": summary["status"]})


def _is_locked(path: Path) -> bool:
    """Whether a command is at work in the folder. One that starts just now waits for this look to end."""
    lock = path / ".lock"
    if not lock.is_file() or not os.access(lock, os.R_OK):
        return False
    with lock.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
