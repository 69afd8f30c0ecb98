"""Decides with which settings and code a stored run may resume or play. It changes nothing and runs no code."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snugrl.algorithms.resolve import absolute_paths
from snugrl.config.local_modules import collect_sources
from snugrl.config.pickles import same_pickle
from snugrl.config.references import OBJECT_PREFIX, UserCode
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.runs.code import code_notes, read_stored_code, require_objects
from snugrl.runs.edits import (
    changed_secrets,
    edited_files,
    edited_settings,
    edits_error,
    experiment_code,
    recorded_steps,
)
from snugrl.runs.folder import RunFolder
from snugrl.runs.resuming import require_learning, resumed_settings
from snugrl.runs.trust import Consent, claims_to_sign, code_references
from snugrl.system.files import read_json


@dataclass(frozen=True)
class Reopened:
    """The settings and code that a run resumes with."""

    settings: Settings
    code: UserCode
    claims: list[str]
    """What this user adds to the run's code, and so signs."""
    edits: list[str]
    """A message for each edit that the user has allowed."""
    given: list[str]
    """The keys that the user set, if the run has no checkpoint yet. The others depend on its env."""


def code_to_play(
    folder: RunFolder, names: Sequence[str], consent: Consent, given: UserCode, typed: Collection[str] = ()
) -> tuple[UserCode, list[str]]:
    """The code that `names` need, and notes on it. The user has just `typed` some, and `given` came with those."""
    kept = read_stored_code(folder.code).trusted([name for name in names if name not in typed], folder.path, consent)
    code = kept.edited(moved_too=False)
    edited = [file for file, new in kept.edits.items() if code.sources[file] is new]
    objects, imports = code.objects | given.objects, code.imports | given.imports
    code = replace(code, objects=objects, imports=imports, unsaved=given.unsaved)
    code = collect_sources(names, code) if typed else code
    require_objects(names, code, "evaluate")
    notes = [f"{file} has changed since the run began. The changed file is used." for file in edited]
    return code, notes + code_notes(code)


def reopen(
    folder: RunFolder,
    changes: Mapping[str, Any],
    given: UserCode,
    consent: Consent,
    *,
    command: str,
    branching: bool = False,
) -> Reopened:
    """`given` is the code that came with `changes`. `command` is how the user would ask for this without them."""
    before = folder.read_settings()
    settings = resumed_settings(before, changes, branching=branching)
    named_by_user, stored = code_references(absolute_paths(changes, Path.cwd())), read_stored_code(folder.code)
    pickles = stored.code.objects
    replaced = [name for name, new in given.objects.items() if name in pickles and not same_pickle(new, pickles[name])]
    replaced += [name for name in given.unsaved if name in pickles]
    objects = {name: pickled for name, pickled in pickles.items() if name not in given.objects | given.unsaved}
    stored = stored._replace(code=replace(stored.code, objects=objects))
    # A name that the user has just typed needs no signature, but what the folder brings for it does.
    stored = stored.trusted(settings.code_names, folder.path, consent, vouched=named_by_user)
    command += " --trust-code" if consent.trust_code else ""
    command += " --allow-changes" if consent.allow_changes else ""
    edits, trained_with = [], before
    if folder.has_checkpoints():
        needed = experiment_code(settings)
        edits = edited_settings(folder, before) + changed_secrets(folder, before, settings)
        edits += [f"The {name} is not the object that it was." for name in replaced if OBJECT_PREFIX + name in needed]
        files = edited_files(stored, settings)
        if (edits or (files and stored.complete)) and not consent.allow_changes:
            raise edits_error([*edits, *files], folder, command)
        edits += files
        trained_with = with_changes(before, {"steps": min(before.steps, recorded_steps(folder) or before.steps)})
    require_learning(trained_with, settings, changes, command)
    code = stored.edited(moved_too=consent.allow_changes)
    objects, imports = code.objects | given.objects, code.imports | given.imports
    code = replace(given, objects=objects, imports=imports, sources=code.sources)
    require_objects([name for name in settings.code_names if name not in settings.loggers], code, "resume")
    if stored.edits or given.objects or named_by_user or not stored.complete:
        code = collect_sources(settings.code_names, code)
    known = {*claims_to_sign(settings.code_names, stored.code)} - {*named_by_user}
    claims = [each for each in claims_to_sign(settings.code_names, code) if each not in known]
    keys = None if folder.has_checkpoints() else read_json(folder.provenance).get("given")
    return Reopened(settings, code, claims, edits, [*keys, *changes] if keys else [])
