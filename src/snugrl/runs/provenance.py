"""What a run was made with: its code, settings, versions, hardware and the command."""

from __future__ import annotations

import platform
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import Any

from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.files import FORMAT, write_json
from snugrl.machine import Machine
from snugrl.runs.code import store_code
from snugrl.runs.folder import RunFolder

_PACKAGES = (
    *("snugrl", "jax", "jaxlib", "equinox", "optax", "numpy"),
    *("gymnasium", "gymnax", "box2d", "mujoco", "ale-py", "jaxmarl", "pettingzoo", "mpe2", "rlcard", "open-spiel"),
)


def versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def sitting(machine: Machine) -> dict[str, Any]:
    """One call of `train` or `resume`."""
    return {
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": sys.argv,
        "versions": {"python": platform.python_version(), **versions()},
        "hardware": {"system": platform.platform(), **asdict(machine)},
    }


def new_provenance(machine: Machine) -> dict[str, Any]:
    return {"format": FORMAT, **sitting(machine), "resumes": []}


def begin_run(folder: RunFolder, settings: Settings, code: UserCode, machine: Machine) -> None:
    """Makes a run that has not started. Starting it is then the same as resuming it, on whichever node."""
    store_code(folder.code, settings, code)
    write_json(folder.provenance, new_provenance(machine))
    folder.write_settings(settings)  # Last, because it is what makes the folder a run.
