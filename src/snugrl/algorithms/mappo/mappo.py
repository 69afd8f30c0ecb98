"""MAPPO (Yu et al. 2022) and IPPO (de Witt et al. 2020). The loss is PPO's, in ppo/ppo.py."""

from __future__ import annotations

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


class MAPPO:
    """PPO with parameter sharing over a team's agents. MAPPO's critic sees the global state, and IPPO's does not."""

    def __init__(self, settings: MAPPOSettings, net: NetSettings, spec: Spec, envs: int) -> None:
        self._central, self._team_reward = settings.central_critic, settings.team_reward
        self._agents = agents = Agents(spec, central=self._central)
        self._by_env = PPO(settings, net, spec, envs)
        batch = settings.batch_size and settings.batch_size * agents.count
        self._ppo = PPO(settings.model_copy(update={"batch_size": batch}), net, spec, envs * agents.count)
        self.data = self._ppo.data

    def describe(self) -> str:
        return f"{self._by_env.describe()}, times {self._agents.count} agents"

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        return self._ppo.init(key, self._agents.critic_spec, self._agents.actor_spec if self._central else None)

    def weights(self, state: State) -> Weights:
        return state.weights

    def initial_carry(self, batch: int) -> Carry:
        return self._ppo.initial_carry(batch * self._agents.count)

    def act(
        self, weights: Weights, carry: Carry, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[Carry, Arrays, Arrays]:
        carry, action, _ = self._ppo.act(weights, carry, self._agents.per_agent(step), clock, key, greedy)
        return carry, self._agents.unfold(action, 1), {}

    def probabilities(self, weights: Weights, carry: Carry, step: Step) -> Float[Array, "batch agents mask"]:
        return weights.probabilities(carry, self._agents.per_agent(step)).reshape(*step.reward.shape, -1)

    def update(self, state: State, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, None, Arrays]:
        agents, step = self._agents, batch.rows.step
        # What the team earns after an agent's death counts for that agent's last actions too.
        step = agents.per_agent(with_team_reward(step) if self._team_reward else step)
        step = step if self._team_reward else per_agent_episodes(step)
        rows = Row(step, agents.fold(batch.rows.action, 2), {})
        return self._ppo.update(state, batch._replace(rows=rows), clock, key)
