"""Reads each algorithm's presets.yaml: its defaults, its rules, its presets for named envs, and its search space.

A rule adapts the defaults to the traits of an env and a run. Every rule whose conditions hold applies, in order.
A preset takes the place of all rules on the envs that it names.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from snugrl.config.keys import flatten
from snugrl.config.units import parse_count
from snugrl.config.yaml_file import read_yaml
from snugrl.envs.adapters.registry import canonical_name

ROLLOUT_SIZE = "rollout_size"
"""In a rule, the steps of all envs together in one rollout. It gives `algo.rollout_steps` for any number of envs."""
_UNITS = {
    "budget": "steps",
    "action_size": "continuous actions",
    "obs_size": "numbers in an observation",
    "time_limit": "steps in an episode",
}
_PHRASES = {
    ("agents", "one"): "one agent",
    ("agents", "game"): "a game",
    ("agents", "team"): "a team",
    ("actions", "continuous"): "bounded continuous actions",
    ("observation", "image"): "images",
    ("observation", "vector"): "vectors",
    ("recurrent", True): "a recurrent network",
    ("recurrent", False): "a feed-forward network",
    ("jax", True): "a JAX env",
    ("gpu", True): "a GPU",
    ("goals", True): "a goal env",
    ("data", True): "a dataset",
    ("warmup", True): "a policy that starts out trained",
}


@dataclass(frozen=True)
class Preset:
    """Settings by dotted key, where they apply, and why. A rule is one that names no envs."""

    why: str
    settings: dict[str, Any]
    when: dict[str, Any] = field(default_factory=dict)
    """For each trait, its value, or for a number `{under: N}` or `{from: N}`."""
    envs: list[str] = field(default_factory=list)
    """Glob patterns."""

    def holds(self, traits: Mapping[str, Any]) -> bool:
        if self.envs and "steps" in self.settings and not traits["has_budget"]:
            traits = {**traits, "budget": parse_count(self.settings["steps"])}
        return all(_meets(traits[name], wanted) for name, wanted in self.when.items())

    def names(self, env: str) -> bool:
        return any(fnmatchcase(canonical_name(env), glob.lower()) for glob in self.envs)

    @property
    def scope(self) -> str:
        """Where it applies, in words."""
        return ", ".join(self.envs or (_phrase(*condition) for condition in self.when.items())) or "any env"


class Presets(NamedTuple):
    """All of one presets.yaml, with what it inherits from the one that it `extends`."""

    defaults: dict[str, Any]
    """What makes the algorithm what it is, even under `preset=none`."""
    rules: list[Preset]
    named: list[Preset]
    search: dict[str, Any]
    """What `tune` searches by default."""
    assumes: dict[str, list[str]]
    """For a setting, the others that its default was chosen for. It is dropped if the user gives one of them."""

    def matching(self, env: str, traits: Mapping[str, Any]) -> list[Preset]:
        """The first preset that names `env`, or else the rules that hold."""
        named = [preset for preset in self.named if preset.names(env) and preset.holds(traits)]
        return named[:1] or [rule for rule in self.rules if rule.holds(traits)]

    def still_fitting(self, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """`defaults`, less those that assume the default of a setting in `given`."""
        return {key: value for key, value in defaults.items() if given.keys().isdisjoint(self.assumes.get(key, ()))}


@cache  # A sweep resolves thousands of runs.
def read_presets(algo: str) -> Presets:
    data = read_yaml(Path(__file__).with_name(algo.replace("-", "_")) / "presets.yaml")
    parent = read_presets(data["extends"]) if "extends" in data else Presets({}, [], [], {}, {})
    rules, named = (
        [Preset(**entry | {"settings": flatten(entry["settings"])}) for entry in data.get(kind, [])]
        for kind in ("rules", "presets")
    )
    defaults, search = (flatten(data.get(part, {})) for part in ("defaults", "search"))
    return Presets(
        parent.defaults | defaults,
        parent.rules + rules,
        named + parent.named,
        search or parent.search,
        parent.assumes | data.get("assumes", {}),
    )


def for_any_units(preset: Preset) -> Preset:
    """A preset for an env under the user's wrappers, which may have changed the units that it was tuned on."""
    if not preset.envs or preset.settings.get("algo.clip_reward"):  # Atari's take only the sign.
        return preset
    return replace(preset, settings=preset.settings | {"algo.normalize_obs": True, "algo.normalize_reward": True})


def _meets(value: Any, wanted: Any) -> bool:
    if not isinstance(wanted, dict):
        return bool(value == wanted)
    ((side, bound),) = wanted.items()
    return bool((value < parse_count(bound)) == (side == "under"))


def _phrase(name: str, wanted: Any) -> str:
    if not isinstance(wanted, dict):
        return f"{wanted:,} {_UNITS[name]}" if name in _UNITS else _PHRASES[name, wanted]
    ((side, bound),) = wanted.items()
    return f"{'under' if side == 'under' else 'at least'} {parse_count(bound):,} {_UNITS[name]}"
