"""Finds the runs, sweeps and studies in a folder, by the names of their files alone."""

from __future__ import annotations

import os
from pathlib import Path

from snugrl.experiments.sweeps.grid import SWEEP_FILE
from snugrl.experiments.tuning.record import TUNE_FILE
from snugrl.runs.folder import RunFolder


def is_run(path: Path) -> bool:
    """Whether it is a run's folder, though perhaps a damaged one."""
    folder = RunFolder(path)
    return os.path.lexists(folder.config) or os.path.lexists(folder.provenance)


def kind_of(path: Path) -> str:
    """`sweep`, `study`, or for any other folder `run`."""
    kinds = {SWEEP_FILE: "sweep", TUNE_FILE: "study"}
    return next((kind for file, kind in kinds.items() if os.path.lexists(path / file)), "run")


def find_folders(path: Path, depth: int = 2) -> list[Path]:
    """The runs, sweeps and studies down to `depth` levels inside `path`, and folders that cannot be read."""
    found = []
    for inside in sorted(path.glob("[!.]*/")):
        if is_run(inside) or kind_of(inside) != "run" or not os.access(inside, os.R_OK | os.X_OK):
            found.append(inside)
        elif depth > 1:
            found += find_folders(inside, depth - 1)
    return found


def short_name(name: str) -> str:
    """An algorithm or an env, without the folder of the file that defines it."""
    return Path(name).name if Path(name).is_absolute() else name
