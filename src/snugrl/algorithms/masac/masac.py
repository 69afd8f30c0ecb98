"""MASAC. The losses are SAC's, in sac/sac.py, and each agent's critic is centralised (Lowe et al. 2017, Eq. 6)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock
from snugrl.algorithms.common.continuous_control import Weights
from snugrl.algorithms.common.multi_agent import Agents, Teammate, joint_step, per_agent_episodes
from snugrl.algorithms.common.off_policy import Transitions
from snugrl.algorithms.masac.settings import MASACSettings
from snugrl.algorithms.sac.sac import SAC, State
from snugrl.config.algorithms import NetSettings
from snugrl.envs.spaces import make_leaf
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Row, Step
from snugrl.networks.actor_critic import Actor, Critics
from snugrl.networks.distributions import sample_tanh_gaussian
from snugrl.networks.normalizer import Normalizer

_TEAMMATES = "obs.teammates"
"""What a critic observes besides the state: the team's joint action, with zeros for the agent's own."""
_SAMPLED = "obs.sampled"
"""The same from the current policies, for the actor's loss."""


class MASAC(SAC):
    """SAC with parameter sharing over a team's agents, whose critics see the global state and the joint action.

    SAC's methods see every agent of every env as an env of its own.
    """

    Settings = MASACSettings

    def __init__(self, settings: MASACSettings, net: NetSettings, spec: Spec, envs: int) -> None:
        super().__init__(settings, net, spec, envs)
        assert spec.team is not None
        self._agents = agents = Agents(spec, central=True)
        owners = [index for index, ally in enumerate(agents.membership.allies) for _ in range(ally.actions.continuous)]
        self._is_own = np.array(owners)[None] == agents.membership.first + np.arange(agents.count)[:, None]
        self._widths = [member.actions.continuous for member in spec.team.members]

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        return super().init(key, self._agents.actor_spec)

    def init_critics(self, key: PRNGKeyArray, spec: Spec) -> Critics:
        spec, joint = self._agents.critic_spec, make_leaf("Box", np.float32, self._is_own.shape[1], -1, 1)
        assert isinstance(spec.observation_space, dict)
        return super().init_critics(key, replace(spec, observation_space=spec.observation_space | {"teammates": joint}))

    def init_normalizer(self, spec: Spec) -> Normalizer:
        return super().init_normalizer(self._agents.critic_spec)

    def act(
        self, weights: Weights, carry: Any, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool, noise: Any = None
    ) -> tuple[tuple[()], Arrays, Arrays]:
        agents = self._agents
        action = super().act(weights, carry, agents.per_agent(step), clock, key, greedy, agents.fold(noise, 1))[1]
        return carry, agents.unfold(action, 1), {}

    def log_prob(self, weights: Weights, carry: tuple[()], step: Step, action: Arrays) -> Float[Array, "batch agents"]:
        agents = self._agents
        return (
            super().log_prob(weights, carry, agents.per_agent(step), agents.fold(action, 1)).reshape(step.reward.shape)
        )

    def update(self, state: State, windows: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, Array, Arrays]:
        (state,), priorities, (metrics,) = self.update_team([Teammate(self, state, windows)], clock, key)
        return state, priorities, metrics

    def update_team(
        self, team: Sequence[Teammate], clock: Clock, key: PRNGKeyArray
    ) -> tuple[list[State], Array, list[Arrays]]:
        """An update of each of the team's policies, given the others' replayed actions and their policies' own."""
        sample_keys, update_keys = jax.random.split(key, (2, len(team)))
        parts = [mate.algorithm.actions(*mate[1:], own) for mate, own in zip(team, sample_keys, strict=True)]
        replayed, sampled = (jnp.concatenate(each, -1) for each in zip(*parts, strict=True))
        reward = joint_step(team).reward.mean(-1, keepdims=True)
        results = [
            mate.algorithm.update_given(*mate[1:], replayed, sampled, reward, clock, own)
            for mate, own in zip(team, update_keys, strict=True)
        ]
        states, errors, metrics = map(list, zip(*results, strict=True))
        return states, jnp.concatenate(errors, 1).mean(1), metrics

    def actions(self, state: State, windows: Batch, key: PRNGKeyArray) -> tuple[Array, Array]:
        """This policy's part of the joint action in each row: as it was replayed, and as the actor would choose now."""
        (actor, normalizer), step, replayed = state.weights, windows.rows.step, windows.rows.action["continuous"]
        obs = self._agents.fold(normalizer.observe(self._agents.per_agent(step).obs), 1)
        noise = jax.random.normal(key, replayed.shape).reshape(-1, replayed.shape[-1])
        sampled = sample_tanh_gaussian(actor(obs), noise)[0].reshape(replayed.shape)

        def side_by_side(action: Array) -> Array:
            action = jnp.where(step.alive[..., None], action, 0.0)
            return jnp.concatenate([action[..., agent, :width] for agent, width in enumerate(self._widths)], -1)

        return side_by_side(replayed), side_by_side(sampled)

    def update_given(
        self, state: State, windows: Batch, replayed: Array, sampled: Array, reward: Array, clock: Clock, key: Any
    ) -> tuple[State, Float[Array, "batch agents"], Arrays]:
        """SAC's update of this policy, given the team's joint actions and its mean `reward`."""
        agents, step = self._agents, windows.rows.step
        if self.settings.learns_one_return:
            step = step._replace(reward=jnp.broadcast_to(reward, step.reward.shape))
        # A window's first row is what the critic learns, and the others are what it bootstraps from.
        joint = {_TEAMMATES: jnp.concatenate([replayed[:1], sampled[1:]]), _SAMPLED: sampled}
        others = {name: jnp.where(self._is_own[None, None], 0.0, action[:, :, None]) for name, action in joint.items()}
        step = per_agent_episodes(agents.per_agent(step))
        rows = Row(step._replace(obs=step.obs | agents.fold(others, 2)), agents.fold(windows.rows.action, 2), {})
        weight = None if windows.weight is None else jnp.repeat(windows.weight, agents.count)
        state, errors, metrics = super().update(state, Batch(rows, (), weight), clock, key)
        return state, agents.unfold(errors, 1), metrics

    def actor_loss(
        self, actor: Actor, critics: Critics, batch: Transitions, alpha: Array, noise: Array
    ) -> tuple[Float[Array, ""], Arrays]:
        """SAC's, against the teammates' current policies and not their replayed actions (Iqbal and Sha 2019)."""
        batch = batch._replace(obs=batch.obs | {_TEAMMATES: batch.obs[_SAMPLED]})
        return super().actor_loss(actor, critics, batch, alpha, noise)

    def describe_batch(self) -> str:
        return f"{super().describe_batch()} of {self._agents.count} agents"
