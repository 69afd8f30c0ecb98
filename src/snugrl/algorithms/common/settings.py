"""The hyperparameters that a family of algorithms shares."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from snugrl.config.algorithms import Abilities, OffPolicySettings
from snugrl.config.fields import Positive, PositiveCount, UnitInterval


class QLearningSettings(OffPolicySettings):
    """The hyperparameters of every Q-learning algorithm."""

    fixed_settings = (*OffPolicySettings.fixed_settings, "dueling")

    double: bool = True
    """Double Q-learning: the online network picks the next action and the target network values it."""
    dueling: bool = False
    """Dueling head: separate outputs for the state value and the advantages."""
    target_every: Annotated[PositiveCount, Field(lt=2**31)] = 250
    """Gradient steps between updates of the target network."""
    epsilon_start: UnitInterval = 1.0
    """Initial ε of ε-greedy exploration."""
    epsilon_end: UnitInterval = 0.05
    """Final ε."""
    exploration_fraction: UnitInterval = 0.1
    """The fraction of `schedule_steps` over which ε anneals."""

    @property
    def has_schedules(self) -> bool:
        return True


class ContinuousControlSettings(OffPolicySettings):
    """The hyperparameters of the off-policy actor-critics: `ddpg`, `td3` and `sac`."""

    abilities = Abilities(off_policy=True, recurrence="never", actions="continuous")
    fixed_settings = (*OffPolicySettings.fixed_settings, "critics")

    critics: Annotated[PositiveCount, Field(le=32)] = 2
    """Number of Q-networks. Targets take their minimum."""
    tau: Annotated[Positive, Field(le=1)] = 0.005
    """Polyak coefficient τ of the target networks."""
