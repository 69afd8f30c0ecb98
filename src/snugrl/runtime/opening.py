"""Opens and locks the folder of a new run, a resumed one or a branch, and allocates the run's resources."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snugrl.algorithms.resolve import AS_A_GAME, given_keys, resolve_with_reasons, without_decay
from snugrl.algorithms.traits import EnvTraits
from snugrl.config.keys import flatten
from snugrl.config.local_modules import collect_sources
from snugrl.config.references import UserCode
from snugrl.config.secrets import redact
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.errors import Finding, InputError, finding
from snugrl.resources.budget import Resources, allocate_resources
from snugrl.runs.branching import apply_changes, branch_points, copy_past
from snugrl.runs.folder import RunFolder
from snugrl.runs.provenance import begin_run
from snugrl.runs.records import validate_records
from snugrl.runs.reopening import reopen
from snugrl.runs.resuming import may_change
from snugrl.runs.trust import Consent, code_keys
from snugrl.system.files import read_json

_SET_AT_THE_START = ("algo.schedule_steps", "log_every", "selfplay.snapshot_every")


@dataclass(frozen=True)
class OpenRun:
    """A locked run folder, with the settings, code and resources that it is about to train with."""

    folder: RunFolder
    lock: int
    settings: Settings
    code: UserCode
    resources: Resources
    new: bool
    claims: Sequence[str] = ()
    """What this user adds to the run's code, and so signs."""
    findings: Sequence[Finding] = ()
    """What was noticed while opening it."""
    given: Sequence[str] = ()
    """The keys that the user set. Until the first checkpoint, the others take the defaults for the env."""


@contextmanager
def new_run(
    flat: Mapping[str, Any], code: UserCode, out: Path | None, consent: Consent, *, resume: bool = False
) -> Iterator[OpenRun]:
    """Lays out a run with these dotted keys, or goes on with the one in `out` if that is it and has not finished.

    With `resume` it may have finished, and may differ in whatever a resume can change.
    """
    settings, reasons, _ = resolve_with_reasons(flat)
    if out and (folder := RunFolder(out)).config.exists():
        with _same_run(folder, settings, flat, code, consent, None, resume=resume) as run:
            yield run
        return
    resources = replace(allocate_resources(settings, out or Path("runs")), reasons=reasons)
    code, settings = collect_sources(settings.code_names, code), with_changes(settings, {"threads": resources.threads})
    folder = RunFolder(out) if out else RunFolder.named_for(settings)
    with folder.staging() as draft:
        begin_run(draft, settings, code, resources.machine, given=given_keys(flat))
    with folder.locked() as lock:
        yield OpenRun(folder, lock, settings, code, resources, new=True, given=given_keys(flat))


@contextmanager
def resumed_run(path: Path, changes: Mapping[str, Any], given: UserCode, consent: Consent) -> Iterator[OpenRun]:
    """Opens a stored run to go on in place. `given` is the code that came with `changes`."""
    folder = RunFolder(path)
    folder.read_settings()  # So that a folder that is no run gets no lock file.
    with folder.locked() as lock:
        yield _resumed(folder, lock, changes, given, consent)


@contextmanager
def branched_run(
    path: Path,
    changes: Mapping[str, Any],
    given: UserCode,
    consent: Consent,
    step: int | None,
    out: Path,
    seed: int | None = None,
) -> Iterator[OpenRun]:
    """Copies a stored run into `out`, up to its checkpoint at `step` or its latest: every seed, or only `seed`."""
    source, folder = RunFolder(path), RunFolder(out)
    source.read_settings()
    validate_records(source)
    command = resume_command(path, *(["--from", str(step)] if step is not None else []), "--out", str(out))
    run = reopen(source, changes, given, consent, command=command, branching=True)
    settings = run.settings if seed is None else with_changes(run.settings, {"seed": seed, "seeds": 1})
    points, passed_over = branch_points(source, settings, step)
    origin = {"run": str(path.resolve()), "steps": {str(seed): point.step for seed, point in points.items()}}
    if folder.config.exists():
        with _same_run(folder, settings, {}, run.code, consent, origin) as again:
            yield again
        return
    resources = allocate_resources(settings, out)
    passed = (settings.steps < point.step and not point.matches_step(settings.steps) for point in points.values())
    if "steps" in changes and any(passed):
        message = f"steps={settings.steps} is the branch's total, and it starts later than that. Raise it."
        raise InputError(message, code="steps_passed")
    settings = with_changes(settings, {"threads": resources.threads})
    with folder.staging() as draft:
        copy_past(source, draft, points)
        apply_changes(draft, points, without_decay(changes))
        begin_run(draft, settings, run.code, resources.machine, branched_from=origin)
    found = [finding("damaged_checkpoint", "learner", message) for message in passed_over] + _edits(run.edits)
    with folder.locked() as lock:
        yield OpenRun(folder, lock, settings, run.code, resources, new=True, findings=found)


def resume_command(path: Path, *words: str) -> str:
    """The shell command that resumes the run in `path`."""
    return shlex.join(["snugrl", "resume", str(path), *words])


def _resumed(folder: RunFolder, lock: int, changes: Mapping[str, Any], given: UserCode, consent: Consent) -> OpenRun:
    stored = folder.read_settings()
    validate_records(folder)
    run = reopen(folder, changes, given, consent, command=resume_command(folder.location))
    trained = [kept.step for seed in stored.seed_list for kept in folder.checkpoints(seed).newest_first()]
    if run.settings.steps < min(stored.steps, max(trained, default=0)):
        raise InputError(
            f"steps={run.settings.steps} is the new total, and this run has already made {max(trained):,}. "
            "Give a larger one, or branch from an earlier checkpoint: --from STEP --out DIR.",
            code="steps_passed",
        )
    resources = allocate_resources(run.settings, folder.location)
    settings = with_changes(run.settings, {"threads": resources.threads})
    return OpenRun(folder, lock, settings, run.code, resources, False, run.claims, _edits(run.edits), run.given)


def _edits(edits: Sequence[str]) -> list[Finding]:
    return [finding("inexact_resume", "env", f"{edit} The run goes on so.") for edit in edits]


@contextmanager
def _same_run(
    folder: RunFolder,
    settings: Settings,
    flat: Mapping[str, Any],
    code: UserCode,
    consent: Consent,
    origin: Mapping[str, object] | None,
    *,
    resume: bool = False,
) -> Iterator[OpenRun]:
    """A scheduler that starts a killed job again gives the command that began it."""
    _require_same_run(folder, settings, flat, origin, resume=resume)
    with folder.locked() as lock:
        changes = _require_same_run(folder, settings, flat, origin, resume=resume)
        # The user has just named all of the code, but the folder's copies of it are still the folder's.
        named = code_keys(flatten(folder.read_settings().as_dict()))
        yield _resumed(folder, lock, named | changes, code, consent)


def _require_same_run(
    folder: RunFolder, settings: Settings, flat: Mapping[str, Any], origin: Mapping[str, object] | None, *, resume: bool
) -> dict[str, Any]:
    """Gives the settings that differ, which only with `resume` may be any."""
    why = ""
    with suppress(InputError):
        stored, provenance = folder.read_settings(), read_json(folder.provenance)
        if flat:  # As they would be for this env, and for the budget that the run began with.
            known: dict[str, Any] = {"algo.schedule_steps": stored.algo.schedule_steps} if resume else {}
            known |= AS_A_GAME if stored.selfplay else {}
            settings = resolve_with_reasons({**known, **flat}, EnvTraits.read(provenance.get("env_traits"))).settings
        chosen = {key: getattr(stored, key) for key in ("threads", "workers") if getattr(settings, key) is None}
        asked, kept = flatten(settings.as_dict()) | chosen, flatten(stored.as_dict())
        if resume:  # These follow the first `steps` unless they are given.
            asked |= {key: kept[key] for key in _SET_AT_THE_START if key in kept and key not in flat}
        # What neither command gave is a default, which another release may have chosen.
        typed = {*flat, *provenance["given"]} if "given" in provenance and flat else {*asked, *kept}
        differing = [key for key in asked | kept if asked.get(key) != kept.get(key) and _is_among(key, typed)]
        if others := [
            key for key in differing if not (resume and key in asked and may_change(key, redact(kept), asked))
        ]:
            why = f", with another {others[0]}"
        elif not resume and folder.summary.exists() and read_json(folder.summary).get("status") == "finished":
            why = ", which has finished"
        elif provenance.get("branched_from") == origin:
            return {key: asked[key] for key in differing}
    message = f"{folder.path} already holds a run{why}. Go on with it by `snugrl resume`, or pick another."
    raise InputError(message, code="folder_taken")


def _is_among(key: str, keys: Collection[str]) -> bool:
    """`selfplay.opponents=random` is stored as `selfplay.opponents.random`."""
    return key in keys or any(key.startswith(f"{each}.") for each in keys)
