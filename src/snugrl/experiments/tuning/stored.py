"""Reads a study's result. Optuna is an extra, so it is imported only where the summary does not do."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import cast

from snugrl.errors import InputError, needs_extra
from snugrl.runs.folder import RunFolder
from snugrl.runs.results import StudyResult
from snugrl.system.files import read_json


def require_optuna() -> None:
    if importlib.util.find_spec("optuna") is None:
        raise InputError(needs_extra("A study", "tune"), code="missing_extra")


def stored_result(path: Path) -> StudyResult:
    """What summary.json holds. A study that is under way or was killed has the status `unfinished`."""
    if (summary := RunFolder(path).summary).exists():
        return cast(StudyResult, read_json(summary))
    require_optuna()
    from snugrl.experiments.tuning.results import unfinished_result

    return unfinished_result(path)
