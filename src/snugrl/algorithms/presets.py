"""Reads each algorithm's presets.yaml: its defaults, its tuned hyperparameters for known envs, and its search space."""

from __future__ import annotations

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from snugrl.config.keys import flatten
from snugrl.config.yaml_file import read_yaml
from snugrl.envs.adapters.registry import canonical_name


@cache  # A sweep resolves thousands of runs.
def read_presets(algo: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """An algorithm's defaults by dotted key, and its presets. Its own come before those of the one it `extends`."""
    data = read_yaml(Path(__file__).with_name(algo) / "presets.yaml")
    defaults, presets = read_presets(data["extends"]) if "extends" in data else ({}, [])
    return defaults | flatten(data.get("defaults", {})), data.get("presets", []) + presets


def search_space(algo: str) -> dict[str, Any]:
    """What `tune` searches by default, by dotted key: the algorithm's own space, or that of the one it `extends`."""
    data = read_yaml(Path(__file__).with_name(algo) / "presets.yaml")
    return flatten(data["search"]) if "search" in data else search_space(data["extends"])


def for_any_units(settings: dict[str, Any]) -> dict[str, Any]:
    """A preset for an env under the user's wrappers, which may have changed the units that it was tuned on."""
    if settings.get("algo.clip_reward"):  # Atari's take only the sign.
        return settings
    kept = {
        key: value for key, value in settings.items() if key not in ("algo.v_min", "algo.v_max", "algo.huber_delta")
    }
    return kept | {"algo.normalize_obs": True, "algo.normalize_reward": True}


def preset(algo: str, env: str, *, tuned: bool, recurrent: bool, game: bool) -> dict[str, Any]:
    """The algorithm's defaults, under the first preset whose patterns match `env` if `tuned`, by dotted key."""
    defaults, presets = read_presets(algo)
    name = canonical_name(env)
    for entry in presets if tuned else ():
        # `batch_size` counts sequences in a recurrent network, so a preset for one kind never serves the other.
        suits = entry.get("recurrent", False) in ("either", recurrent)
        suits &= entry.get("game", False) in ("either", game)
        if suits and any(fnmatchcase(name, glob.lower()) for glob in entry["envs"]):
            return defaults | flatten(entry["settings"])
    return dict(defaults)
