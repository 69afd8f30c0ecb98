"""provenance.json: the command, settings, versions and hardware that a run was made with."""

from __future__ import annotations

import platform
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from typing import Any, TypedDict

from snugrl.config.local_modules import collect_sources
from snugrl.config.references import UserCode
from snugrl.config.secrets import redact_command, scrub_secrets
from snugrl.config.settings import Settings
from snugrl.envs.adapters.registry import library_packages
from snugrl.runs.code import store_code
from snugrl.runs.edits import SettingsRecord, settings_record
from snugrl.runs.folder import RunFolder
from snugrl.runs.trust import claims_to_sign
from snugrl.system.files import FORMAT, read_json, write_json
from snugrl.system.machine import Machine

_PACKAGES = ("snugrl", "jax", "jaxlib", "equinox", "optax", "numpy")


class Invocation(TypedDict):
    """One call of `train` or `resume`."""

    started: str
    command: list[str]
    versions: dict[str, str]
    hardware: dict[str, Any]


class Provenance(Invocation, SettingsRecord):
    """What provenance.json holds: the call that began the run, and each resume.

    A new run adds `given`, the keys that the user set, and `env_traits`, which chose the others.
    A branch adds `branched_from`.
    """

    format: int
    resumes: list[Invocation]


@cache
def versions() -> dict[str, str]:
    """The installed versions of the packages that results depend on."""
    found = {}
    for package in (*_PACKAGES, *library_packages()):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def invocation(machine: Machine, settings: Settings) -> Invocation:
    return {
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": scrub_secrets(redact_command(sys.argv), settings.as_dict()),
        "versions": {"python": platform.python_version(), **versions()},
        "hardware": {"system": platform.platform(), **asdict(machine)},
    }


def new_provenance(machine: Machine, settings: Settings) -> Provenance:
    return {"format": FORMAT, **invocation(machine, settings), "resumes": [], **settings_record(settings)}


def begin_run(folder: RunFolder, settings: Settings, code: UserCode, machine: Machine, **origin: Any) -> None:
    """Writes the files of a run that has not started. Starting it is then the same as resuming it, on any node.

    It signs the code, so that must be the user's own, or trusted. `origin` is added to the provenance.
    """
    folder.begin()
    code = collect_sources(settings.code_names, code)
    store_code(folder.code, code, claims_to_sign(settings.code_names, code))
    write_json(folder.provenance, {**new_provenance(machine, settings), **origin})
    folder.write_settings(settings)  # Last, because it is what makes the folder a run.


def store_settings(folder: RunFolder, settings: Settings, resumed_on: Machine | None = None, **added: Any) -> None:
    """Makes these the settings that a stored run trains with. With `resumed_on`, it also records a resume."""
    provenance = read_json(folder.provenance) | added
    if resumed_on:
        provenance["resumes"] = [*provenance.get("resumes", []), invocation(resumed_on, settings)]
    folder.write_settings(settings)
    write_json(folder.provenance, {**provenance, **settings_record(settings)})
