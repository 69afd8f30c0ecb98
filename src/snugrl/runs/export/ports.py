"""The inputs and outputs of an exported policy, and how they become a Step and an env's action."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from snugrl.envs.spaces import Leaf, Space, leaves
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step

MASK, ALIVE, CARRY, CARRY_OUT = "mask", "alive", "carry", "carry_out"
PROBABILITIES, NOISE = "probabilities", "noise"


class Port(NamedTuple):
    """One input or output of the model."""

    shape: tuple[int, ...]
    """Without the batch axis."""
    dtype: np.dtype[Any]
    """As the env declares it."""
    stored_dtype: np.dtype[Any] | None = None
    """As a Step holds it. A 64-bit integer that is cut to 32 bits would wrap."""

    def shape_dtype(self, *batch_axes: Any) -> Any:
        return jax.ShapeDtypeStruct((*batch_axes, *self.shape), self.stored_dtype or self.dtype)


def _port(leaf: Leaf) -> Port:
    return Port(leaf.shape, leaf.dtype, leaf.stored_dtype)


def _action_leaves(space: Space, value: Any) -> Arrays:
    return {".".join(["action", *map(str, path)]): reduce(getitem, path, value) for path, _ in leaves(space)}


class Ports:
    """The model's inputs and outputs for an env's spaces.

    A team of homogeneous agents has an agent axis. Otherwise each agent has names of its own, as in `obs.AGENT`.
    """

    def __init__(self, spec: Spec, seat: int | None, hidden: Sequence[Collection[str]] = ()) -> None:
        """`hidden` are each agent's leaves that its actor does not see. They are no inputs."""
        self.spec, self._seat, team = spec, seat, spec.team
        self.members = team.members if team else (spec.players.members[seat or 0],) if spec.players else (spec,)
        masked = {bool(member.mask) for member in self.members}
        self._hidden = list(hidden if team else hidden[seat or 0 :][:1]) or [()] * len(self.members)
        alike = len(masked) == 1 and all(each == self._hidden[0] for each in self._hidden)
        self._stacked = bool(team and team.same_action_space and not max(team.obs_groups) and alike)
        observed = self._seen([{name: _port(leaf) for name, leaf in member.obs.items()} for member in self.members])
        for ports, member in zip(observed, self.members, strict=True):
            ports |= {MASK: Port((member.actions.mask_size,), np.dtype(bool))} if member.mask else {}
        chosen = [
            {
                name: _port(leaf)
                for name, leaf in _action_leaves(member.action_space, member.action_space).items()
                if leaf.size
            }
            for member in self.members
        ]
        probabilities = [
            {PROBABILITIES: Port((size,), np.dtype(np.float32))} if (size := member.actions.mask_size) else {}
            for member in self.members
        ]
        self.inputs, self.outputs, self.probabilities = (
            self._join(ports, lambda same: same[0]._replace(shape=(len(same), *same[0].shape)))
            for ports in (observed, chosen, probabilities)
        )

    def observation_inputs(self, parts: list[Arrays]) -> Arrays:
        """One example's inputs, from each member's by its own names."""
        return self._join(self._seen(parts), np.stack)

    def _seen(self, parts: list[Arrays]) -> list[Arrays]:
        pairs = zip(parts, self._hidden, strict=True)
        return [{name: each for name, each in part.items() if name not in hidden} for part, hidden in pairs]

    def action_outputs(self, action: Any, xp: Any) -> Arrays:
        """One example's outputs, from an action as `Policy.act` gives it."""
        actions = [action[agent] for agent in self.spec.team.agents] if self.spec.team else [action]
        parts = [
            _action_leaves(member.action_space, member_action)
            for member, member_action in zip(self.members, actions, strict=True)
        ]
        joined = self._join(parts, xp.stack)
        return {name: joined[name] for name in self.outputs}

    def probability_outputs(self, probabilities: Any) -> Arrays:
        """One example's outputs, from probabilities in the layout that all agents share."""
        team, players = self.spec.team, self.spec.players
        if self._stacked or not (group := team or players):
            return {PROBABILITIES: probabilities}
        rows = enumerate(probabilities) if team else [(self._seat or 0, probabilities)]
        parts = [
            {PROBABILITIES: row[places]} if len(places := group.mask_indices[index]) else {} for index, row in rows
        ]
        return self._join(parts, jnp.stack)

    def for_env(self, action: Arrays) -> Any:
        """An algorithm's action for one example, as the env takes it."""
        return self.spec.team.for_env(action, jnp) if self.spec.team else self.members[0].actions.for_env(action, jnp)

    def step(self, inputs: Arrays) -> Step:
        """One example's Step, as a loaded policy makes it."""
        spec, step = self.spec, self.spec.zero_step()
        if (group := spec.team or spec.players) is None:
            return step._replace(
                obs={name: inputs.get(name, x) for name, x in step.obs.items()}, legal=inputs.get(MASK)
            )
        if self._stacked:
            obs = {name: inputs.get(name, zeros) for name, zeros in step.obs.items()}
            return step._replace(obs=obs, legal=inputs.get(MASK), alive=inputs[ALIVE])
        rows: list[Arrays] = []
        for index in range(len(group.agents)) if spec.team else [self._seat or 0]:
            obs = {name: np.zeros(leaf.shape, leaf.stored_dtype) for name, leaf in spec.obs.items()}
            obs |= {to: inputs.get(self._name(name, index), obs[to]) for name, to in group.names(index).items()}
            legal = jnp.asarray(group.full_masks[index])
            if (mask := inputs.get(self._name(MASK, index))) is not None:
                sources = np.zeros(len(legal), int)
                sources[group.mask_indices[index]] = np.arange(len(mask))
                legal = jnp.where(np.isin(np.arange(len(legal)), group.mask_indices[index]), mask[sources], legal)
            rows.append(obs | {MASK: legal})
        arrays = {name: jnp.stack([row[name] for row in rows]) for name in rows[0]} if spec.team else rows[0]
        legal = arrays.pop(MASK)
        step = step._replace(seat=np.int32(self._seat or 0)) if group.by_seat else step
        return step._replace(obs=arrays, legal=legal if legal.size else None, alive=inputs.get(ALIVE))

    def _name(self, name: str, index: int) -> str:
        kind, dot, rest = name.partition(".")
        return f"{kind}.{self.spec.team.agents[index]}{dot}{rest}" if self.spec.team else name

    def _join(self, parts: list[Arrays], stack: Any) -> Arrays:
        if self._stacked:
            return {name: stack([part[name] for part in parts]) for name in parts[0]}
        return {self._name(name, index): value for index, part in enumerate(parts) for name, value in part.items()}
