"""Several policies as one algorithm, whose state, weights and carry are dicts by policy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from snugrl.algorithms.base import Clock
from snugrl.algorithms.common.noise import NoisyCarry, act_with_noise
from snugrl.algorithms.policies.groups import PolicyGroup
from snugrl.algorithms.policies.members import QUERIES
from snugrl.algorithms.policies.view import GroupView, merge_agents, pad_last
from snugrl.config.settings import Settings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step, add_prefix


class Member(NamedTuple):
    """One of the policies."""

    group: PolicyGroup
    view: GroupView
    algorithm: Any
    """It sees only its own agents, in their own spaces."""
    settings: Settings
    """As if it were the run's only policy."""


class MultiPolicy:
    """Acts for all agents, each by its own policy. `MultiPolicyLearner` adds all that only training needs."""

    def __init__(self, spec: Spec, members: Sequence[Member]) -> None:
        self.spec, self.members = spec, {member.group.name: member for member in members}
        for name in QUERIES:
            asked = [each for each in members if name != "probabilities" or each.view.spec.actions.choices]
            if asked and all(hasattr(member.algorithm, name) for member in asked):
                setattr(self, name, partial(self._query, name))

    def init(self, key: PRNGKeyArray, spec: Spec) -> dict[str, Any]:
        return {name: each.algorithm.init(_own(key, each), each.view.spec) for name, each in self.members.items()}

    def weights(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: member.algorithm.weights(state[name]) for name, member in self.members.items()}

    def initial_carry(self, batch: int) -> dict[str, Any]:
        return {name: by_env(member.algorithm.initial_carry(batch), batch) for name, member in self.members.items()}

    def act(
        self, weights: Any, carry: Any, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[Any, Arrays, Arrays]:
        carries, actions, extras = {}, [], dict[str, Any]()
        for name, member in self.members.items():
            carries[name], action, own = self.act_for(member, weights[name], carry[name], step, clock, key, greedy)
            actions.append(action)
            extras |= add_prefix(name, own)
        return carries, self.joint_action(actions, step), extras

    def act_for(
        self, member: Member, weights: Any, carry: Any, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[Any, Arrays, Arrays]:
        """One policy's `act` on the step of all agents. It explores with correlated noise if its carry has some."""
        envs, own, key = len(step.first), member.view.step(step), _own(key, member)
        if isinstance(carry, NoisyCarry):
            rho, carry = member.settings.algo.exploration_correlation, carry._replace(inner=flat(carry.inner))
            carry, action, extras = act_with_noise(member.algorithm, weights, carry, own, clock, key, rho)
            return carry._replace(inner=by_env(carry.inner, envs)), action, extras
        carry, action, extras = member.algorithm.act(weights, flat(carry), own, clock, key, greedy)
        return by_env(carry, envs), action, extras

    def joint_action(self, actions: Sequence[Arrays], step: Step) -> Arrays:
        """Everyone's action in the layout that they share, from each policy's."""

        def part(action: Arrays, member: Member, name: str, like: Any) -> Any:
            lacking = jnp.zeros((len(step.first), *member.view.spec.agent_axes, 0), like.dtype)
            return pad_last(action.get(name, lacking), like.shape[-1])

        pairs = list(zip(actions, self.members.values(), strict=True))
        return {
            name: self._merged([part(*pair, name, like) for pair in pairs], step)
            for name, like in self.spec.zero_action().items()
        }

    def _merged(self, parts: Sequence[Any], step: Step) -> Any:
        """One array for all agents, or for whichever seat is to move, from each policy's."""
        views = [member.view for member in self.members.values()]
        if self.spec.team:
            return merge_agents(parts, views)
        merged = parts[0]
        for part, view in zip(parts[1:], views[1:], strict=True):
            merged = jnp.where(jnp.expand_dims(view.seated(step), range(1, part.ndim)), part, merged)
        return merged

    def _query(self, method: str, weights: Any, carry: Any, step: Step, *action: Arrays) -> Array:
        parts = []
        for name, member in self.members.items():
            view = member.view
            own = weights[name], flat(carry[name]), view.step(step), *(view.action(each, 1) for each in action)
            if method != "probabilities":
                parts.append(getattr(member.algorithm, method)(*own))
                continue
            # A choice that an agent lacks has one option, which is certain.
            certain = np.isin(np.arange(self.spec.actions.mask_size), self.spec.actions.starts).astype(np.float32)
            chances = jnp.broadcast_to(certain, (len(step.first), *view.spec.agent_axes, len(certain)))
            if len(view.options):
                sources = np.searchsorted(view.options, np.arange(len(certain))).clip(max=len(view.options) - 1)
                is_own = jnp.broadcast_to(view.options[sources] == np.arange(len(certain)), chances.shape)
                chances = jnp.where(is_own, member.algorithm.probabilities(*own)[..., sources], chances)
            parts.append(chances)
        if method == "q_values":
            parts = [pad_last(part, max(each.shape[-1] for each in parts), -np.inf) for part in parts]
        return self._merged(parts, step)  # type: ignore[no-any-return]


def by_env(carry: Any, envs: int) -> Any:
    """A team's algorithm lays its agents along the batch. Here every leaf begins with the envs."""
    return jax.tree.map(lambda x: x.reshape(envs, len(x) // envs, *x.shape[1:]), carry)


def flat(carry: Any) -> Any:
    """The inverse of `by_env`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), carry)


def _own(key: PRNGKeyArray, member: Member) -> PRNGKeyArray:
    return jax.random.fold_in(key, member.group.agents[0])
