"""Detects edits to a run's settings or code since it last trained."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, TypedDict

from snugrl.config.keys import flatten
from snugrl.config.local_modules import collect_sources
from snugrl.config.secrets import holds_secret, redact
from snugrl.config.settings import Settings
from snugrl.errors import InputError
from snugrl.runs.code import StoredCode
from snugrl.runs.folder import RunFolder
from snugrl.runs.resuming import is_fixed, may_change
from snugrl.runs.trust import signatures
from snugrl.system.files import read_json, to_json


class SettingsRecord(TypedDict):
    """The keys of provenance.json that a resume compares its settings with."""

    settings: dict[str, Any]
    """By dotted key, with secrets redacted."""
    secrets: dict[str, str]
    """A signature of each redacted setting, which does not reveal it. The one under "" identifies the signing key."""


def settings_record(settings: Settings) -> SettingsRecord:
    secrets = {"": "", **_secrets(settings)}
    claims = [f"secret {key}={to_json(value)}" for key, value in secrets.items()] if len(secrets) > 1 else []
    return {
        "settings": json.loads(to_json(redact(flatten(settings.as_dict())))),
        "secrets": dict(zip(secrets, signatures(claims), strict=False)),
    }


def changed_secrets(folder: RunFolder, stored: Settings, settings: Settings) -> list[str]:
    """A message for each secret that has changed. What is taken for one, such as `goal_token`, may shape the env."""
    recorded = read_json(folder.provenance).get("secrets")
    current = settings_record(settings)["secrets"]
    before = _secrets(stored)
    signed = recorded if isinstance(recorded, dict) and recorded.get("") == current.get("") else {}
    return [
        f"{key} has another value than the run began with."
        for key, value in _secrets(settings).items()
        if before.get(key, value) != value or (key in signed and signed[key] != current[key])
    ]


def _secrets(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in flatten({"env_args": settings.env_args}).items() if holds_secret({key: value})}


def edited_settings(folder: RunFolder, stored: Settings) -> list[str]:
    """A message for each edit of config.yaml that changes the experiment. Raises if no checkpoint could follow one."""
    recorded, current = read_json(folder.provenance).get("settings"), settings_record(stored)["settings"]
    if not isinstance(recorded, dict):
        return []
    # A setting that only one side has came with another release.
    keys = [key for key in recorded | current if key.startswith("env_args.") or (key in recorded and key in current)]
    edits = {
        key: f"{key} in config.yaml was {recorded.get(key)}, and is now {current.get(key)}."
        for key in keys
        if recorded.get(key) != current.get(key) and not may_change(key, recorded, current)
    }
    if fixed := [edit for key, edit in edits.items() if is_fixed(key, stored) and not key.startswith("env_args.")]:
        fix = f"Put it back in {folder.config}, or start a new run: snugrl train --config {folder.config}"
        raise InputError("\n".join([*fixed, f"That cannot change once a run has started. {fix}"]), code="fixed_setting")
    return list(edits.values())


def recorded_steps(folder: RunFolder) -> int | None:
    """The total that the run last trained towards, whatever config.yaml says now."""
    recorded = read_json(folder.provenance).get("settings")
    steps = recorded.get("steps") if isinstance(recorded, dict) else None
    return steps if isinstance(steps, int) and steps > 0 else None


def edited_files(stored: StoredCode, settings: Settings) -> list[str]:
    """A message for each edited file that the experiment depends on."""
    needed = collect_sources(experiment_code(settings), stored.code, search=False).sources
    return [f"{new.file} has changed since the run began." for path, new in stored.edits.items() if path in needed]


def network_code(settings: Settings) -> list[str]:
    """The user's code that building the algorithm loads."""
    return [*settings.policy_code, *settings.training_code]


def experiment_code(settings: Settings) -> list[str]:
    """The user's code without loggers, callbacks and the evaluation's env, which a resume may change."""
    names = list(settings.code_names)
    for name in (*settings.loggers, *settings.callbacks, *filter(None, [settings.eval.env])):
        names.remove(name)
    return names


def edits_error(edits: Sequence[str], folder: RunFolder, command: str) -> InputError:
    """The error for edits that the user has not allowed."""
    return InputError(
        f"{folder.path} would go on as another experiment, in the same series of metrics:\n"
        + "".join(f"  {edit}\n" for edit in edits)
        + f"Put that back as it was ({folder.code} has the run's files), or start a new run.\n"
        "To go on with the changes, which a finding then records, add --allow-changes (allow_changes=True in Python) "
        f"to `{command}`.",
        code="experiment_changed",
    )
