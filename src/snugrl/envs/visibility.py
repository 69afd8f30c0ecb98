"""Which leaves of an observation a network does not see, under `net.actor_keys` and `net.critic_keys`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from snugrl.envs.lazy import np
from snugrl.envs.spaces import Path, Space, assemble, leaf_name, leaves
from snugrl.envs.spec import Spec
from snugrl.errors import InputError


def hidden_leaves(spec: Spec, keys: Sequence[str] | None) -> frozenset[str]:
    """The names in one agent's `spec.obs` that are under none of `keys`. None stands for all keys."""
    return frozenset(name for name in spec.obs if keys and not any(_is_under(name, key) for key in keys))


def hidden_in_steps(spec: Spec, keys: Sequence[str] | None, setting: str) -> frozenset[str]:
    """The same for any Spec, by the names that its networks have for them. Refuses keys that do not fit."""
    members = spec.group.members if spec.group else (spec,)
    names = sorted({name for member in members for name in member.obs})
    unknown = [key for key in keys or () if not any(_is_under(name, key) for name in names)]
    if unknown or any(hidden_leaves(member, keys) == member.obs.keys() for member in members):
        has = f"has the keys {', '.join(name[4:] for name in names)}" if names != ["obs"] else "is no Dict"
        what = f"there is no key {unknown[0]!r}" if unknown else "an agent would be left with nothing to see"
        raise InputError(f"{setting}: {what}. The observation {has}.", code="unknown_observation_key")
    if not spec.group:
        return hidden_leaves(spec, keys)
    shared = {spec.group.names(n)[name] for n, member in enumerate(members) for name in hidden_leaves(member, keys)}
    return frozenset("obs.own" + name.removeprefix("obs") for name in shared) if spec.team else frozenset(shared)


def without_leaves(spec: Spec, hidden: Collection[str]) -> Spec:
    """The Spec that a network is built for. It cannot be stored or played."""

    def kept(space: Space, path: Path) -> Space:
        if isinstance(space, dict):
            return {key: kept(part, (*path, key)) for key, part in space.items()}
        if isinstance(space, tuple):
            return tuple(kept(part, (*path, index)) for index, part in enumerate(space))
        return {} if leaf_name("obs", path) in hidden else space

    return replace(spec, observation_space=kept(spec.observed_space, ())) if hidden else spec


def with_placeholders(obs: Any, space: Space, hidden: Collection[str], path: Path = ()) -> Any:
    """One raw observation, with valid values in place of the keys that hold only `hidden` leaves."""
    if not (hidden and isinstance(space, dict) and isinstance(obs, Mapping)):
        return obs
    filled = dict(obs)
    for key, part in space.items():
        if all(leaf_name("obs", own) in hidden for own, leaf in leaves(part, (*path, key)) if leaf.size):
            filled[key] = assemble(part, lambda leaf: np.clip(0, leaf.low, leaf.high).astype(leaf.dtype))
        elif key in obs:
            filled[key] = with_placeholders(obs[key], part, hidden, (*path, key))
    return filled


def _is_under(name: str, key: str) -> bool:
    return f"{name}.".startswith(f"obs.{key}.")
