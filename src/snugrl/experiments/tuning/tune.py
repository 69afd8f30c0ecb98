"""The work of `snugrl tune`, and of `resume` on a study: opens its folder and its machines, and runs it to its end."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.errors import InputError, RefusedError, RunError, SnugError
from snugrl.experiments.sweeps.grid import SWEEP_LIMITS
from snugrl.experiments.sweeps.hosts import limit_settings, open_hosts, threads_per_run
from snugrl.experiments.sweeps.packing import Packer
from snugrl.experiments.sweeps.run_folders import create_folder, remove
from snugrl.experiments.sweeps.shared_code import code_for_resume, pack_for_runs, with_sources
from snugrl.experiments.tuning.asha import Asha
from snugrl.experiments.tuning.checks import checked_points, new_record, try_env
from snugrl.experiments.tuning.objective import Objective
from snugrl.experiments.tuning.pbt import Population
from snugrl.experiments.tuning.record import MAX_TRIALS, TUNE_FILE, StudyRecord, TuneOptions
from snugrl.experiments.tuning.results import introduction, live_table, study_result
from snugrl.experiments.tuning.retraining import find_winner
from snugrl.experiments.tuning.runner import Runner
from snugrl.experiments.tuning.search import Search
from snugrl.experiments.tuning.storage import STUDY_FILE, open_study
from snugrl.experiments.tuning.trial_folders import TrialFolders
from snugrl.resources.budget import PARENT_BYTES
from snugrl.runs.code import store_code
from snugrl.runs.folder import RunFolder
from snugrl.runs.report.study_page import write_study_report
from snugrl.runs.report.study_text import study_text
from snugrl.runs.results import StudyResult, Winner
from snugrl.runs.trust import DEFAULT_CONSENT, Consent, claims_to_sign, signatures
from snugrl.runtime.opening import resume_command
from snugrl.runtime.session import Session
from snugrl.system.files import write_json

_OWN_BYTES = PARENT_BYTES + 64 * 2**20  # With Optuna and SQLAlchemy.


def tune(
    given: Mapping[str, Any],
    search: Mapping[str, Any],
    options: Mapping[str, Any],
    config: Path | None,
    out: Path | None,
    consent: Consent = DEFAULT_CONSENT,
) -> StudyResult:
    """Searches a space, and scores the winner on fresh seeds. If `out` holds the same study, it goes on with that.

    `search` has a range's text or a list for each dotted key, and `options` are those of `TuneOptions`.
    """
    given, code = pack_for_runs(given, config, consent)
    record = new_record(given, config, search, TuneOptions.of(options), code)
    points = checked_points(record, code)
    record.signatures = signatures(record.code_names())
    if out and StudyRecord.exists_at(out):
        with (folder := RunFolder(out)).locked():
            return _resume(folder, _same_study(folder, record), consent, code)
    code, limits = with_sources(code, record.probe_configs()), limit_settings(points, record.shared)
    with open_hosts(limits, points, out or Path("runs"), _OWN_BYTES) as (session, packer):
        record.threads = threads_per_run(
            packer.hosts, max(record.options.trials or MAX_TRIALS, record.options.fresh_seeds)
        )
        if not limits.cluster:
            try_env(record, code, session)
        folder = RunFolder(out or RunFolder.named_for(points[0], "tune").path)
        create_folder(folder.path, TUNE_FILE, record.write)
        with folder.locked():
            return _run(record, folder, code, replace(consent, keep_code=True), limits, session, packer)


def resume(path: Path, changes: Mapping[str, Any], consent: Consent = DEFAULT_CONSENT) -> StudyResult:
    """Goes on with a study. `changes` may only limit it otherwise."""
    if other := next((key for key in changes if key not in SWEEP_LIMITS), None):
        message = f"{other} cannot change in a study, whose trials must be alike. These can: {', '.join(SWEEP_LIMITS)}."
        raise InputError(message, code="fixed_setting")
    with (folder := RunFolder(path)).locked():
        record = StudyRecord.read(folder.path)
        record.shared |= changes
        return _resume(folder, record, consent, UserCode())


def _same_study(folder: RunFolder, new: StudyRecord) -> StudyRecord:
    """The stored record, with the limits of the new command."""
    stored = StudyRecord.read(folder.path)
    mended = replace(stored, options=stored.options.model_copy(update={"metric": new.options.metric}))
    if stored.difference(new) and not mended.difference(new) and _may_change_metric(stored, new.options.metric, folder):
        stored = mended
    if key := stored.difference(new):
        message = f"{folder.location} holds a study with another {key}. Resume it, or pick another folder."
        raise InputError(message, code="folder_taken")
    signed = list(dict.fromkeys([*stored.signatures, *new.signatures]))
    return replace(stored, options=new.options, shared=new.shared, signatures=signed)


def _may_change_metric(stored: StudyRecord, metric: str, folder: RunFolder) -> bool:
    """A misspelt one can be mended, since no trial has a score. A study that changes its direction begins anew."""
    with open_study(stored, folder.path) as study:
        if any(trial.score is not None for trial in study.trials):
            return False
    if Objective(metric).sign != study.objective.sign:
        for run in folder.path.glob("trial-*"):
            remove(folder, RunFolder(run))
        (folder.path / STUDY_FILE).unlink()
    return True


def _resume(folder: RunFolder, record: StudyRecord, consent: Consent, given: UserCode) -> StudyResult:
    configs = record.probe_configs()
    code = code_for_resume(folder, configs, record.code_names(), record.signatures, given, consent)
    code = with_sources(code, configs)
    points = checked_points(record, code)
    limits = limit_settings(points, record.shared)
    with open_hosts(limits, points, folder.path, _OWN_BYTES) as (session, packer):
        if not limits.cluster:  # Or a variable that this shell lacks would fail one trial after another.
            try_env(record, code, session)
        record.write(folder.path)
        return _run(
            record, folder, code, replace(consent, keep_code=not consent.allow_changes), limits, session, packer
        )


def _run(
    record: StudyRecord,
    folder: RunFolder,
    code: UserCode,
    consent: Consent,
    limits: Settings,
    session: Session,
    packer: Packer,
) -> StudyResult:
    if (link := folder.path / STUDY_FILE).is_symlink():
        message = f"{link} is a link, and a study writes only inside its own folder. Put a copy in its place."
        raise InputError(message, code="link_in_folder")
    store_code(folder.code, code, claims_to_sign(record.code_names(), code))
    folder.summary.unlink(missing_ok=True)
    session.display.say(introduction(record, folder, packer.hosts))
    folders = TrialFolders(record, folder, code, consent)
    best: Winner | None = None
    error: SnugError | None = None
    with open_study(record, folder.path) as study:
        search = Search(record, study, folders, Runner(folders, limits, packer), session.display.say)
        search.runner.on_poll.append(partial(session.display.table, partial(live_table, search)))
        try:
            with closing(packer):
                (Population if record.options.scheduler == "pbt" else Asha)(search).run()
                best = None if session.stop.signals else find_winner(search)
        except SnugError as raised:
            error = raised
        result = study_result(record, study, folder, "finished", best)
    if session.stop.signals and not best:
        error = session.stopped(f"{study_text(result)}\nStopped. To go on: {resume_command(folder.location)}")
    elif not best and not error:
        error = _no_winner(result)
    if error:
        result["status"] = error.status
        error.details = dict(result)
    with suppress(OSError) if error else nullcontext():
        write_json(folder.summary, result)
        write_study_report(result, folder.path, folder.report)
    if error:
        raise error
    return result


def _no_winner(result: StudyResult) -> SnugError:
    trials = result["trials"]
    if not all(trial["error"] for trial in trials):
        why = "Each finalist has failed on a fresh seed. Give the command again with more --finalists."
        return RunError(f"{study_text(result)}\n{why}", code="no_winner")
    kind = RefusedError if all(trial["status"] == "refused" for trial in trials) else RunError
    return kind(f"Every trial has failed. The first:\n{trials[0]['error']}", code="no_winner")
