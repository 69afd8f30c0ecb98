"""PQN-VDN (Gallici et al. 2024): a team's Q-value is the sum of its agents', and learns from the team's reward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock
from snugrl.algorithms.common.diagnostics import RewardPairs
from snugrl.algorithms.common.multi_agent import Agents, Teammate, joint_step
from snugrl.algorithms.common.on_policy import minibatch_indices, normalize_rewards, take_samples
from snugrl.algorithms.common.q_learning import epsilon_schedule, select_action
from snugrl.algorithms.common.q_network import QNetwork, Weights
from snugrl.algorithms.common.returns import masked_mean, starts_transition
from snugrl.algorithms.pqn.pqn import PQN
from snugrl.algorithms.pqn.settings import PQNSettings
from snugrl.config.algorithms import NetSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Row, Step
from snugrl.learners import whole
from snugrl.networks.normalizer import Normalizer


class TeamState(NamedTuple):
    """PQN's training state for a team."""

    weights: Weights
    optimizer: Any
    running_return: Float[Array, " envs"]
    reward_pairs: RewardPairs | None
    """Detects rivals. The first of a team's policies has it."""


class TeamPQN(PQN):
    """PQN with parameter sharing and a VDN sum. One sample of a minibatch holds all of an env's agents."""

    def __init__(self, settings: PQNSettings, net: NetSettings, spec: Spec, envs: int) -> None:
        super().__init__(settings, net, spec, envs)
        self._agents = Agents(spec, central=False)

    def init(self, key: PRNGKeyArray, spec: Spec) -> TeamState:  # type: ignore[override]
        membership = self._agents.membership
        checks = membership.first == 0 and not self.settings.team_reward
        pairs = RewardPairs.empty(len(membership.allies)) if checks else None
        return TeamState(*super().init(key, self._agents.actor_spec), pairs)

    def act(
        self, weights: Weights, carry: Any, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool, noise: Any = None
    ) -> tuple[tuple[()], Arrays, Arrays]:
        agents = self._agents
        action = super().act(weights, carry, agents.per_agent(step), clock, key, greedy, agents.fold(noise, 1))[1]
        return carry, agents.unfold(action, 1), {}

    def probabilities(self, weights: Weights, carry: tuple[()], step: Step) -> Float[Array, "batch agents mask"]:
        return super().probabilities(weights, carry, self._agents.per_agent(step)).reshape(*step.reward.shape, -1)

    def q_values(self, weights: Weights, carry: tuple[()], step: Step) -> Float[Array, "batch agents actions"]:
        return super().q_values(weights, carry, self._agents.per_agent(step)).reshape(*step.reward.shape, -1)

    def update(self, state: Any, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[Any, None, Arrays]:
        (state,), _, (metrics,) = self.update_team([Teammate(self, state, batch)], clock, key)
        return state, None, metrics

    def update_team(
        self, team: Sequence[Teammate], clock: Clock, key: PRNGKeyArray
    ) -> tuple[list[TeamState], None, list[Arrays]]:
        """As `PQN.update`, with a gradient step for each of the team's policies on every minibatch."""
        s, lead, step = self.settings, team[0].state, joint_step(team)
        acted = step.alive[:-1] & starts_transition(step.last[:-1])[..., None]
        pairs = None if lead.reward_pairs is None else lead.reward_pairs.update(step.reward[1:], acted)
        step = step._replace(reward=step.reward.mean(-1))
        outcomes, scale, running = normalize_rewards(step, lead.weights.normalizer, lead.running_return, s)
        normalizers, values = zip(*(mate.algorithm.observe(*mate[1:], scale) for mate in team), strict=True)
        targets = self.target(outcomes, jnp.stack(values).sum(0))
        rollout = whole(([mate.batch.rows for mate in team], targets))

        def gradient_step(learners: list[tuple[QNetwork, Any]], indices: Int[Array, " batch"]) -> tuple[Any, Any]:
            real = indices < self._transitions
            time, env = jnp.divmod(jnp.where(real, indices, 0), self.envs)
            rows, y = take_samples(rollout, time, env)
            valid = starts_transition(rows[0].step.last) & real

            def loss(nets: list[QNetwork]) -> tuple[Float[Array, ""], Arrays]:
                parts = zip(team, nets, normalizers, rows, strict=True)
                q_tot = jnp.stack([mate.algorithm.summed_q(*own) for mate, *own in parts]).sum(0)
                total = masked_mean(optax.l2_loss(q_tot, y), valid)
                return total, {"loss": total, "value": scale.in_env_units(masked_mean(q_tot, valid))}

            grads, metrics = jax.grad(loss, has_aux=True)([net for net, _ in learners])
            parts = list(zip((mate.algorithm.optimizer for mate in team), learners, grads, strict=True))
            stepped = [optimizer.step(*learner, own, clock) for optimizer, learner, own in parts]
            return stepped, [metrics | {"grad_norm": optimizer.grad_norm(own)} for optimizer, _, own in parts]

        start = [(mate.state.weights.net, mate.state.optimizer) for mate in team]
        minibatches = minibatch_indices(key, self._transitions, self._batch_size, s.epochs)
        learners, metrics = jax.lax.scan(gradient_step, start, minibatches)
        states = [
            TeamState(Weights(net, normalizer), opt_state, running, None if index else pairs)
            for index, ((net, opt_state), normalizer) in enumerate(zip(learners, normalizers, strict=True))
        ]
        means = [
            jax.tree.map(jnp.mean, own) | {"epsilon": epsilon_schedule(clock, mate.algorithm.settings)}
            for mate, own in zip(team, metrics, strict=True)
        ]
        return states, None, means

    def observe(
        self, state: TeamState, batch: Batch, scale: Normalizer
    ) -> tuple[Normalizer, Float[Array, "rows envs"]]:
        """This policy's normaliser after a rollout, and the sum of its agents' best Q-values in each row."""
        step, normalizer = self._agents.per_agent(batch.rows.step), state.weights.normalizer
        normalizer = normalizer.including_obs(*jax.tree.map(lambda x: x[:-1], (step.obs, step.alive)))
        values = jnp.where(step.alive, self.best_values(Weights(state.weights.net, normalizer), step), 0.0)
        return normalizer._replace(returns=scale.returns), self._agents.unfold(values, 2).sum(-1)

    def summed_q(self, net: QNetwork, normalizer: Normalizer, rows: Row) -> Float[Array, " batch"]:
        """This policy's part of Q_tot, for the actions in a minibatch."""
        q = self._agents.unfold(net(normalizer, self._agents.per_agent(rows.step).obs), 1)
        return jnp.where(rows.step.alive, select_action(q, net.head.ravel(rows.action["discrete"])), 0.0).sum(-1)

    def describe(self) -> str:
        return f"{super().describe()}, times {math.prod(self.spec.agent_axes)} agents"
