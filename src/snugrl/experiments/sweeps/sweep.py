"""The work of `snugrl sweep`, and of `resume` on a sweep: checks the grid, and opens its folder and its machines."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugrl.algorithms.resolve import absolute_paths, merge_config
from snugrl.config.references import UserCode
from snugrl.errors import InputError
from snugrl.experiments.sweeps.grid import SWEEP_FILE, SWEEP_LIMITS, Sweep, parse_grid, resolve_run
from snugrl.experiments.sweeps.hosts import limit_settings, open_hosts, threads_per_run
from snugrl.experiments.sweeps.run_folders import RunFolders, create_folder, run_configs
from snugrl.experiments.sweeps.scheduler import Scheduler, SweepResult
from snugrl.experiments.sweeps.shared_code import code_for_resume, pack_for_runs, with_sources
from snugrl.migrations import is_format_1_sweep
from snugrl.runs.code import store_code
from snugrl.runs.folder import RunFolder
from snugrl.runs.trust import DEFAULT_CONSENT, Consent, claims_to_sign, code_references
from snugrl.system.files import to_json


def sweep(
    given: Mapping[str, Any],
    vary: Mapping[str, Any],
    config: Path | None,
    out: Path | None,
    consent: Consent = DEFAULT_CONSENT,
) -> SweepResult:
    """Trains every point of a grid, and ranks them. If `out` holds the same sweep, it resumes that.

    `vary` has the list of values of each dotted key.
    """
    grid = parse_grid(vary, given)
    given, code = pack_for_runs(given, config, consent)
    fixed = merge_config(given, config)
    shared = {key: fixed.pop(key, default) for key, default in SWEEP_LIMITS.items()}
    new = Sweep.from_grid(*json.loads(to_json([fixed, grid, shared])))
    if out and Sweep.exists_at(out):
        if not Sweep.read(out).same_grid(new):
            message = f"{out} holds another sweep. Go on with it by `snugrl resume`, or pick another folder."
            raise InputError(message, code="folder_taken")
        return _resume(out, shared, consent, new.code_names(), code)
    configs, sample = run_configs(new, list(new.runs), code), set(new.sample())
    checked = ((name, resolve_run(keys, new.runs[name])) for name, keys in configs.items())
    points = [settings for name, settings in checked if name in sample]
    limits, code = limit_settings(points, new.shared), with_sources(code, configs.values())
    new.sign(new.code_names())
    with open_hosts(limits, points, out or Path("runs")) as (session, packer):
        new.threads = threads_per_run(packer.hosts, len(configs))
        folder = RunFolder(out or RunFolder.named_for(points[0], "sweep").path)
        create_folder(folder.path, SWEEP_FILE, new.write)
        with folder.locked():
            store_code(folder.code, code, claims_to_sign([], code))
            folders = RunFolders(new, folder, code, replace(consent, keep_code=True))
            folders.add_pending(configs)
            return Scheduler(new, folder, folders, limits, session, packer).run()


def resume(path: Path, changes: Mapping[str, Any], consent: Consent = DEFAULT_CONSENT) -> SweepResult:
    """Resumes a sweep. Finished runs stay as they are, unless `changes` extend them. Failed ones are tried again."""
    changes = absolute_paths(changes, Path.cwd())
    return _resume(path, changes, consent, code_references(changes), UserCode())


def _resume(
    path: Path, changes: Mapping[str, Any], consent: Consent, typed: Sequence[str], given: UserCode
) -> SweepResult:
    """The user has just `typed` these names of code, and `given` came with them."""
    with (folder := RunFolder(path)).locked():
        stored = Sweep.read(folder.path)
        for key, value in changes.items():
            if any(key in varied for varied in stored.runs.values()):
                message = f"This sweep varies {key}. To change it for one run, resume that run's folder."
                raise InputError(message, code="setting_conflict")
            (stored.shared if key in SWEEP_LIMITS else stored.changes)[key] = value
        stored.sign(typed)
        code = code_for_resume(
            folder, list(map(stored.config, stored.runs)), stored.code_names(), stored.signatures, given, consent
        )
        configs = run_configs(stored, stored.missing_runs(folder.path), code)
        code = with_sources(code, configs.values())
        # In a sweep with no code of its own, each run looks for edits itself.
        keep_code = not is_format_1_sweep(stored.threads) and not consent.allow_changes
        folders = RunFolders(stored, folder, code, replace(consent, keep_code=keep_code))
        folders.add_pending(configs)
        points = [folders.settings(name) for name in stored.sample()]
        limits = limit_settings(points, stored.shared)
        with open_hosts(limits, points, folder.path) as (session, packer):
            stored.write(folder.path)
            store_code(folder.code, code, claims_to_sign([], code))
            return Scheduler(stored, folder, folders, limits, session, packer).run()
