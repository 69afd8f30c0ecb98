"""PQN's hyperparameters and abilities."""

from __future__ import annotations

import math

from snugrl.algorithms.common.settings import EpsilonGreedySettings
from snugrl.config.algorithms import Abilities, NetSettings
from snugrl.config.fields import AutoCount, BelowOne, PositiveCount, UnitInterval


class PQNSettings(EpsilonGreedySettings):
    """The hyperparameters of `pqn`."""

    abilities = Abilities(teams_too=True, critic=False, recurrence="never", actions="discrete")
    fixed_settings = (*EpsilonGreedySettings.fixed_settings, "dueling", "rollout_steps", "noise_correlation")
    team_settings = (
        *("algo.gamma", "algo.q_lambda", "algo.epochs", "algo.minibatches", "algo.team_reward"),
        *("algo.normalize_reward", "algo.clip_reward"),
    )

    rollout_steps: PositiveCount = 32
    """Steps per env in each rollout."""
    epochs: PositiveCount = 2
    """Epochs over each rollout."""
    batch_size: AutoCount = None
    """Minibatch size, in transitions. `auto` uses `minibatches`."""
    minibatches: PositiveCount = 4
    """Minibatches per epoch, when `batch_size` is `auto`."""
    q_lambda: UnitInterval = 0.65
    """λ of the Q(λ) returns. 0 is one-step Q-learning."""
    noise_correlation: BelowOne = 0.0
    """Correlation of ε-greedy's draws from one step to the next, in training, so that a random action is held."""
    team_reward: bool = False
    """For a team: its mean reward is the goal, even where the agents' rewards look like those of rivals."""

    @property
    def learns_jointly(self) -> bool:
        return True

    @property
    def exploration_correlation(self) -> float:
        return self.noise_correlation

    def minibatch_size(self, envs: int, net: NetSettings) -> int:
        transitions = envs * self.rollout_steps
        return min(self.batch_size or math.ceil(transitions / self.minibatches), transitions)
