"""DQN's hyperparameters and abilities."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, model_validator

from snugrl.algorithms.common.settings import QLearningSettings
from snugrl.config.algorithms import Abilities
from snugrl.config.fields import AutoNumber, BelowOne, OptionalPositive, PositiveCount


class DQNSettings(QLearningSettings):
    """The hyperparameters of `dqn` and `rainbow`."""

    abilities = Abilities(off_policy=True, takes_data=True, critic=False, recurrence="never", actions="discrete")
    fixed_settings = (*QLearningSettings.fixed_settings, "atoms", "v_min", "v_max", "noisy", "noise_correlation")
    network_settings = (*QLearningSettings.network_settings, "atoms", "v_min", "v_max", "noisy")

    atoms: Annotated[PositiveCount, Field(le=1024)] = 1
    """Above 1, the number of atoms of a categorical return distribution (C51) from `v_min` to `v_max`."""
    v_min: AutoNumber = None
    """Lower end of the support, after any reward clipping or scaling. `auto` suits rewards of any unit and sign."""
    v_max: AutoNumber = None
    """Upper end. With either one given, the atoms are evenly spaced, and the other's `auto` is 10 or more from 0."""
    huber_delta: OptionalPositive = None
    """δ of the Huber loss, which undervalues rare large rewards. `none` is the squared TD error."""
    noisy: bool = False
    """Explore with noisy networks: learned noise on the weights of the last two layers."""
    noise_correlation: BelowOne = 0.0
    """Correlation of ε-greedy's draws from one step to the next, in training, so that a random action is held."""

    @model_validator(mode="after")
    def _check_support(self) -> DQNSettings:
        if (ends := self.value_range) and ends[0] >= ends[1]:
            raise ValueError(f"algo.v_min: {ends[0]:g} is not below algo.v_max, {ends[1]:g}. Widen the range.")
        return self

    @model_validator(mode="after")
    def _normalize_reward_for_auto_support(self) -> DQNSettings:
        if self.atoms == 1 or self.value_range or self.normalize_reward:
            return self
        if "normalize_reward" in self.model_fields_set:
            raise ValueError(
                "algo.normalize_reward: the automatic support is for normalised rewards. Leave it out, or give the "
                "range of the discounted returns: algo.v_min=LOW algo.v_max=HIGH."
            )
        return self.model_copy(update={"normalize_reward": True})

    @property
    def exploration_correlation(self) -> float:
        return self.noise_correlation

    @property
    def value_range(self) -> tuple[float, float] | None:
        """From `v_min` to `v_max`, if either is given."""
        if self.v_min is None and self.v_max is None:
            return None
        bound = max(10.0, abs(self.v_min or self.v_max or 0))
        return -bound if self.v_min is None else self.v_min, bound if self.v_max is None else self.v_max

    @property
    def floats_in_weights(self) -> tuple[str, ...]:
        return ("gamma",) if self.atoms > 1 and not self.value_range else ()  # It sets the support.
