"""MAPPO (Yu et al. 2022). The loss is PPO's, in ppo/ppo.py."""

from __future__ import annotations

from typing import Any

from jaxtyping import Array, Float, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock
from snugrl.algorithms.common.multi_agent import Agents, per_agent_episodes, with_team_reward
from snugrl.algorithms.common.on_policy import Weights
from snugrl.algorithms.mappo.settings import MAPPOSettings
from snugrl.algorithms.ppo.ppo import PPO, State
from snugrl.config.algorithms import NetSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Row, Step
from snugrl.networks.actor_critic import Carry


class MAPPO(PPO):
    """PPO with parameter sharing over a team's agents, whose critic sees the global state.

    PPO's methods see every agent of every env as an env of its own.
    """

    Settings = MAPPOSettings

    def __init__(self, settings: MAPPOSettings, net: NetSettings, spec: Spec, envs: int) -> None:
        self._central, self._team_reward = settings.critic_sees_state, settings.team_reward
        self._agents = agents = Agents(spec, central=self._central)
        self._by_env = PPO(settings, net, spec, envs)
        batch = settings.batch_size and settings.batch_size * agents.count
        super().__init__(settings.model_copy(update={"batch_size": batch}), net, spec, envs * agents.count)

    def describe(self) -> str:
        return f"{self._by_env.describe()}, times {self._agents.count} agents"

    def init(self, key: PRNGKeyArray, spec: Spec, actor_spec: Spec | None = None) -> State:
        return super().init(key, self._agents.critic_spec, self._agents.actor_spec if self._central else None)

    def initial_carry(self, batch: int) -> Carry:
        return super().initial_carry(batch * self._agents.count)

    def act(
        self,
        weights: Weights,
        carry: Carry,
        step: Step,
        clock: Clock,
        key: PRNGKeyArray,
        greedy: bool,
        noise: Any = None,
    ) -> tuple[Carry, Arrays, Arrays]:
        agents = self._agents
        carry, action, _ = super().act(
            weights, carry, agents.per_agent(step), clock, key, greedy, agents.fold(noise, 1)
        )
        return carry, agents.unfold(action, 1), {}

    def probabilities(self, weights: Weights, carry: Carry, step: Step) -> Float[Array, "batch agents mask"]:
        return super().probabilities(weights, carry, self._agents.per_agent(step)).reshape(*step.reward.shape, -1)

    def log_prob(self, weights: Weights, carry: Carry, step: Step, action: Arrays) -> Float[Array, "batch agents"]:
        agents = self._agents
        return (
            super().log_prob(weights, carry, agents.per_agent(step), agents.fold(action, 1)).reshape(step.reward.shape)
        )

    def value(self, weights: Weights, carry: Carry, step: Step) -> Float[Array, "batch agents"]:
        return super().value(weights, carry, self._agents.per_agent(step)).reshape(step.reward.shape)

    def update(self, state: State, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, None, Arrays]:
        agents, step = self._agents, batch.rows.step
        # What the team earns after an agent's death counts for that agent's last actions too.
        step = agents.per_agent(with_team_reward(step) if self._team_reward else step)
        step = step if self._team_reward else per_agent_episodes(step)
        rows = Row(step, agents.fold(batch.rows.action, 2), {})
        return super().update(state, batch._replace(rows=rows), clock, key)
