"""Describes a study: as it starts, in a live table, and as its summary."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from snugrl.config.secrets import redact
from snugrl.config.units import format_duration, format_size
from snugrl.errors import InputError
from snugrl.experiments.sweeps.packing import Host
from snugrl.experiments.tuning.checks import rungs_of
from snugrl.experiments.tuning.record import StudyRecord
from snugrl.experiments.tuning.retraining import retraining_steps
from snugrl.experiments.tuning.search import Search
from snugrl.experiments.tuning.storage import STUDY_FILE, Study, Trial, open_study
from snugrl.runs.folder import RunFolder
from snugrl.runs.plan import pluralize
from snugrl.runs.records import last_row
from snugrl.runs.report.study_text import format_value, trial_table
from snugrl.runs.results import StudyResult, TrialResult, Winner

_LIVE_ROWS = 16


def study_result(record: StudyRecord, study: Study, folder: RunFolder, status: str, best: Winner | None) -> StudyResult:
    trials = [_trial_result(trial, folder) for trial in study.trials]
    return StudyResult(
        status=status,
        out=str(folder.location),
        metric=record.options.metric,
        scheduler=record.options.scheduler,
        search=redact(record.search),
        total_steps=record.seeds * sum(trial["steps"] for trial in trials),
        retraining_steps=retraining_steps(folder),
        trials=trials,
        ranking=[trial.number for trial in study.ranked()],
        importances={} if record.options.scheduler == "pbt" else study.importances(),
        best=best,
    )


def unfinished_result(path: Path) -> StudyResult:
    """That of a study which is under way, or was killed."""
    record = StudyRecord.read(path)
    if not (path / STUDY_FILE).exists():
        raise InputError(f"{path} has no trial yet. Go on with it by `snugrl resume`.", code="no_trials")
    with open_study(record, path) as study:
        return study_result(record, study, RunFolder(path), "unfinished", None)


def introduction(record: StudyRecord, folder: RunFolder, hosts: Sequence[Host]) -> str:
    options, rungs = record.options, [f"{rung:,}" for rung in rungs_of(record)]
    cores, memory = int(sum(host.cores for host in hosts)), sum(host.memory for host in hosts)
    limits = [pluralize(options.trials, "trial")] if options.trials else []
    limits += [format_duration(options.time)] if options.time else []
    stops = {"asha": "ASHA stops poor ones", "pbt": "The worst copy the best"}.get(options.scheduler)
    return "\n".join(
        [
            f"Study folder: {folder.location}",
            f"It has {' or '.join(limits)}, on {pluralize(cores, 'core')} and {format_size(memory)}, to search:",
            *(f"  {key}={format_value(value)}" for key, value in redact(record.search).items()),
            *([f"Trials have {record.steps:,} steps. {stops} at {'; '.join(rungs)}."] if stops else []),
        ]
    )


def live_table(search: Search, height: int) -> list[str]:
    """The trials that train, and below them the best of the others."""
    under_way, trials, root = search.runner.under_way, search.study.ranked(), search.folders.root
    counts = Counter(trial.status for trial in trials)
    head = ", ".join(
        f"{counts[status]} {status}" for status in ("running", "finished", "pruned", "failed") if counts[status]
    )
    limit = f" of {search.record.options.trials}" if search.record.options.trials else ""
    fresh = len(under_way - {trial.name for trial in trials})
    head = f"{len(trials)}{limit} trials: {head}" + (f". Runs on fresh seeds: {fresh} to go" if fresh else "")
    rows = []
    for trial in sorted(trials, key=lambda trial: trial.name not in under_way)[: max(1, min(_LIVE_ROWS, height - 2))]:
        rows.append(row := _trial_result(trial, root))
        if trial.status == "running":
            row["status"] = "running" if trial.name in under_way else "waiting"
    return [head, *trial_table(rows, search.study.objective.name)]


def _trial_result(trial: Trial, folder: RunFolder) -> TrialResult:
    notes, running = trial.notes, trial.status == "running"
    row = last_row(RunFolder(folder.path / trial.name)) if running else None
    return TrialResult(
        number=trial.number,
        out=str(folder.location / trial.name),
        settings=redact(trial.point),
        status="unfinished" if running else "refused" if notes.refused else trial.status,
        steps=max(notes.steps, row["step"] if row else 0),
        eval_return=notes.eval_return,
        score=None if trial.status == "failed" else trial.score,
        rungs=[[rung, None if math.isnan(score) else score] for rung, score in sorted(trial.scores.items())],
        schedules=notes.schedules,
        copied=notes.copied,
        error=notes.error,
    )
