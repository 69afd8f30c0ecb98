"""Finds the run that `init_from` names, and the settings that a new run takes over with its weights."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from snugrl.algorithms.registry import ALGORITHMS
from snugrl.config.algorithms import AlgoSettings
from snugrl.config.keys import flatten
from snugrl.config.settings import Settings
from snugrl.errors import InputError
from snugrl.runs.branching import parse_step
from snugrl.runs.folder import RunFolder


class SourceRun(NamedTuple):
    """The run that another starts from."""

    folder: RunFolder
    step: int | str | None
    settings: Settings

    @classmethod
    def named(cls, text: str) -> SourceRun:
        """From `DIR`, `DIR@best` or `DIR@STEP`."""
        path, at, step = text.rpartition("@")
        is_whole = not at or os.sep in step or os.path.isdir(text)  # noqa: PTH112
        try:
            folder = RunFolder(Path(text if is_whole else path))
            return cls(folder, None if is_whole else parse_step(step), folder.read_settings())
        except InputError as error:
            raise InputError(f"init_from: {error}", code=error.code) from None

    def network_settings(self) -> dict[str, Any]:
        """By dotted key, the settings under which its weights mean what they do. Code is left for the user to name."""
        own = {f"algo.{name}" for name in self.settings.algo.network_settings}
        flat = flatten(self.settings.as_dict())
        del flat["net.encoder"]
        return {key: value for key, value in flat.items() if key in own or key.startswith("net.")}


def with_inherited(flats: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each set of dotted keys, over the network settings of the run that it starts from, if it names one."""
    source = cache(SourceRun.named)

    def inherited(flat: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(text := flat.get("init_from"), str) or text.strip().lower() in ("", "none"):
            return {}
        # A user's class is not loaded yet, and has at least the settings that all algorithms have.
        fields = ALGORITHMS.get(str(flat.get("algo.name")).strip().lower(), AlgoSettings).model_fields
        theirs = source(text).network_settings()
        return {key: value for key, value in theirs.items() if key.startswith("net.") or key[5:] in fields}

    return [inherited(flat) | dict(flat) for flat in flats]
