"""Finds the run that `init_from` names, and the settings that a new run takes over with its weights."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from snugrl.algorithms.policies.groups import matches
from snugrl.algorithms.policies.resolving import policy_settings
from snugrl.algorithms.presets import read_presets
from snugrl.algorithms.registry import ALGORITHMS
from snugrl.config.algorithms import AlgoSettings
from snugrl.config.keys import flatten, is_set
from snugrl.config.policies import NETWORK, in_policy, keys_by_policy
from snugrl.config.schedules import FUNCTION_PREFIX, is_schedule
from snugrl.config.settings import Settings
from snugrl.errors import InputError
from snugrl.runs.branching import split_step
from snugrl.runs.folder import RunFolder
from snugrl.runs.stored_policies import policy_for, stored_group

# After offline learning, an actor waits so many steps for a critic of its own play. Until then gradients are noise.
_ON_POLICY_WARMUP, _OFF_POLICY_WARMUP = 10_000, 5000


class SourceRun(NamedTuple):
    """The run that another starts from."""

    folder: RunFolder
    step: int | str | None
    settings: Settings
    """The run's, or those of its `policy`."""
    policy: str | None = None
    """One of several."""

    @classmethod
    def named(cls, text: str) -> SourceRun:
        """From `DIR`, `DIR@best` or `DIR@STEP`, each of which may end in `#POLICY`."""
        run, mark, policy = text.rpartition("#")
        is_whole = not mark or os.sep in policy or os.path.isdir(text) or "@" in policy  # noqa: PTH112
        with _naming_init_from():
            path, step = split_step(text if is_whole else run)
            source = cls(RunFolder(path), step, RunFolder(path).read_settings())
            return source if is_whole else source._with_policy(policy)

    def for_policy(self, name: str, takes: Callable[[str], bool]) -> SourceRun:
        """With the policy that a new one of this name starts from, which `takes` some agents by their names."""
        with _naming_init_from():
            chosen = None if self.policy else policy_for(self.folder, self.settings, name, takes)
            return self._with_policy(chosen) if chosen else self

    def _with_policy(self, name: str) -> SourceRun:
        if not stored_group(self.folder, self.settings, name):
            return self
        return self._replace(settings=policy_settings(self.settings, name), policy=name)

    def network_settings(self) -> dict[str, Any]:
        """By dotted key, the settings under which its weights mean what they do. Code is left for the user to name."""
        own = {f"algo.{name}" for name in self.settings.algo.network_settings}
        flat = flatten(self.settings.as_dict())
        del flat["net.encoder"], flat["net.precision"]
        own -= {key for key in own if key not in flat or is_schedule(flat[key])}
        return {key: value for key, value in flat.items() if key in own or key.startswith("net.")}

    def grouping(self) -> dict[str, Any]:
        """The keys that give a new run the same policies, if it is a whole run and all of them are networks."""
        policies = self.settings.policies
        if self.policy or policies == "auto":
            return {}
        if not isinstance(policies, dict):
            return {"policies": policies}
        if any(policy.acts != NETWORK for policy in policies.values()):
            return {}
        keys: dict[str, Any] = {}
        for name, policy in policies.items():
            algo = {"algo.name": policy.algo["name"]} if "name" in policy.algo else {}
            keys |= in_policy(name, {"agents": list(policy.agents), "team": policy.team, **algo})
        return keys

    def acting_settings(self) -> dict[str, Any]:
        """All that a frozen copy needs to act as this policy does."""
        flat = flatten(self.settings.for_acting().as_dict())
        algo = {key: x for key, x in flat.items() if key.startswith("algo.") and not str(x).startswith(FUNCTION_PREFIX)}
        return self.network_settings() | {key: x for key, x in algo.items() if key != "algo.schedule_steps"}


def source_of(flat: Mapping[str, Any]) -> SourceRun | None:
    """The run that these dotted keys start from."""
    return SourceRun.named(flat["init_from"]) if _starts_from_a_run(flat) else None


def _starts_from_a_run(flat: Mapping[str, Any]) -> bool:
    return isinstance(flat.get("init_from"), str) and is_set(flat, "init_from")


def with_inherited(flats: Sequence[Mapping[str, Any]], out: Path | None = None) -> list[dict[str, Any]]:
    """Each set of dotted keys, over the network settings of the run that it starts from, if it names one.

    A run that has begun in `out` has taken them already, and stands in for one that may be gone.
    """
    named = cache(SourceRun.named)

    def inherited(flat: Mapping[str, Any]) -> dict[str, Any]:
        begun = str(out) if out and RunFolder(out).config.exists() else None
        name, taken = str(flat.get("algo.extends", flat.get("algo.name"))), {}
        if _starts_from_a_run(flat):
            source = named(begun or flat["init_from"])
            taken = _taken_from(source, name)
            taken |= {} if any(key.startswith("policies") for key in flat) else source.grouping()
        for policy, own in keys_by_policy(taken | dict(flat)).items():
            origin = own if _starts_from_a_run(own) else flat
            if _starts_from_a_run(origin) and str(own.get("acts", NETWORK)).lower() == NETWORK:
                patterns = own["agents"] if isinstance(own.get("agents"), list) else [own.get("agents")]
                source = named(begun or origin["init_from"]).for_policy(policy, partial(_takes, policy, patterns))
                is_frozen = str(own.get("train")).lower() == "false"
                algo = str(own.get("algo.name", source.settings.algo.name if is_frozen else name))
                is_copy = is_frozen and algo == source.settings.algo.name
                keys = source.acting_settings() if is_copy else _taken_from(source, algo)
                # Where both come from one run, what the user has given for the run holds for its policies too.
                given = flat if origin is flat and not is_copy else {}
                taken |= in_policy(policy, {key: value for key, value in keys.items() if key not in given})
        return taken

    return [inherited(flat) | dict(flat) for flat in flats]


def _takes(policy: str, patterns: Sequence[Any], agent: str) -> bool:
    return any(matches(agent, None if each is None else str(each), policy) for each in patterns or [None])


def _taken_from(source: SourceRun, algo: str) -> dict[str, Any]:
    """The network settings of `source` that a learner of this algorithm has too."""
    name, theirs = algo.strip().lower(), source.settings.algo.built_in
    # A user's class that is not loaded yet has at least the settings that all algorithms have.
    own = {f"algo.{field}" for field in ALGORITHMS.get(name, AlgoSettings).model_fields}
    if name != theirs:  # What sets two variants apart, such as Rainbow's noise, stays each one's own.
        own -= {key for each in (name, theirs) if each in ALGORITHMS for key in read_presets(str(each)).defaults}
        own |= {f"algo.{field}" for field in AlgoSettings.network_settings}
        own -= set() if source.settings.algo.normalize_reward else {"algo.normalize_reward"}  # Some need it.
    taken = {key: value for key, value in source.network_settings().items() if key.startswith("net.") or key in own}
    successor = ALGORITHMS.get(name, AlgoSettings)
    if source.settings.algo.abilities.offline and "critic_warmup" in successor.model_fields:
        taken["algo.critic_warmup"] = _OFF_POLICY_WARMUP if successor.abilities.off_policy else _ON_POLICY_WARMUP
    if not source.settings.algo.abilities.critic:
        taken = {key: value for key, value in taken.items() if not key.startswith(("net.critic_", "net.shared"))}
    return taken


@contextmanager
def _naming_init_from() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"init_from: {error}", code=error.code) from None
