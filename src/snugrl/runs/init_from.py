"""Finds the run that `init_from` names, and the settings that a new run takes over with its weights."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from snugrl.algorithms.presets import read_presets
from snugrl.algorithms.registry import ALGORITHMS
from snugrl.config.algorithms import AlgoSettings
from snugrl.config.keys import flatten
from snugrl.config.schedules import is_schedule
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
        own -= {key for key in own if key not in flat or is_schedule(flat[key])}
        return {key: value for key, value in flat.items() if key in own or key.startswith("net.")}


def source_of(flat: Mapping[str, Any]) -> SourceRun | None:
    """The run that these dotted keys start from."""
    return SourceRun.named(flat["init_from"]) if _starts_from_a_run(flat) else None


def _starts_from_a_run(flat: Mapping[str, Any]) -> bool:
    return isinstance(text := flat.get("init_from"), str) and text.strip().lower() not in ("", "none")


def with_inherited(flats: Sequence[Mapping[str, Any]], out: Path | None = None) -> list[dict[str, Any]]:
    """Each set of dotted keys, over the network settings of the run that it starts from, if it names one.

    A run that has begun in `out` has taken them already, and stands in for one that may be gone.
    """
    named = cache(SourceRun.named)

    def inherited(flat: Mapping[str, Any]) -> dict[str, Any]:
        if not _starts_from_a_run(flat):
            return {}
        source = named(str(out) if out and RunFolder(out).config.exists() else flat["init_from"])
        name, theirs = (
            str(flat.get("algo.extends", flat.get("algo.name"))).strip().lower(),
            source.settings.algo.built_in,
        )
        # A user's class that is not loaded yet has at least the settings that all algorithms have.
        own = {f"algo.{field}" for field in ALGORITHMS.get(name, AlgoSettings).model_fields}
        if name != theirs:  # What sets two variants apart, such as Rainbow's noise, stays each one's own.
            own -= {key for each in (name, theirs) if each in ALGORITHMS for key in read_presets(str(each)).defaults}
            own |= {f"algo.{field}" for field in AlgoSettings.network_settings}
            own -= set() if source.settings.algo.normalize_reward else {"algo.normalize_reward"}  # Some need it.
        return {key: value for key, value in source.network_settings().items() if key.startswith("net.") or key in own}

    return [inherited(flat) | dict(flat) for flat in flats]
