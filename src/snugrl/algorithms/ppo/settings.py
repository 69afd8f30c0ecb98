"""PPO's hyperparameters and abilities."""

from __future__ import annotations

import math
from typing import Annotated, Literal, NamedTuple

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from snugrl.algorithms.common.settings import OnPolicySettings
from snugrl.config.algorithms import NetSettings
from snugrl.config.fields import AutoCount, BelowOne, NonNegative, OptionalPositive, PositiveCount, UnitInterval


def _bool_or_center(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """One message, where pydantic gives one for each member of the union."""
    try:
        return validate(value.strip().lower() if isinstance(value, str) else value)
    except ValidationError:
        raise ValueError("expected true, false or center") from None


class Batching(NamedTuple):
    """How a rollout is cut into minibatches. With a feed-forward network a sequence is one transition."""

    sequence_length: int
    num_sequences: int
    minibatch_size: int


class PPOSettings(OnPolicySettings):
    """The hyperparameters of `ppo`, `a2c` and `pg`."""

    fixed_settings = (*OnPolicySettings.fixed_settings, "noise_correlation")

    rollout_steps: PositiveCount = 128
    """Steps per env in each rollout."""
    epochs: PositiveCount = 4
    """Epochs over each rollout."""
    batch_size: AutoCount = None
    """Minibatch size: transitions, or sequences with a recurrent network. `auto` uses `minibatches`."""
    minibatches: PositiveCount = 4
    """Minibatches per epoch, when `batch_size` is `auto`."""
    sequence_length: AutoCount = None
    """Length of truncated backpropagation through time in a recurrent network. `auto` is the whole rollout."""
    gae_lambda: UnitInterval = 0.95
    """λ of generalised advantage estimation (GAE)."""
    clip: OptionalPositive = 0.2
    """Clip range ε of the probability ratio; `none` gives the plain policy gradient."""
    value_clip: OptionalPositive = None
    """The value loss gains nothing from moving a value further than this, in the units of the normalised rewards."""
    target_kl: OptionalPositive = None
    """A rollout's updates end at the first minibatch whose `approx_kl` is above 1.5 times this."""
    noise_correlation: BelowOne = 0.0
    """Correlation of the noise of continuous actions from one step to the next, in training."""
    entropy_coef: NonNegative = 0.0
    """Coefficient of the entropy bonus."""
    value_coef: NonNegative = 0.5
    """Coefficient of the value loss."""
    normalize_advantage: Annotated[bool | Literal["center"], WrapValidator(_bool_or_center)] = True
    """Normalise advantages in each minibatch. `center` subtracts their mean, and scales the entropy bonus instead."""

    def check_network(self, net: NetSettings) -> None:
        if net.recurrent != "none" and self.rollout_steps % self.rollout_multiple:
            raise ValueError(
                f"algo.sequence_length: {self.sequence_length} does not divide algo.rollout_steps, "
                f"{self.rollout_steps}. Pick one that does, or algo.sequence_length=auto."
            )
        super().check_network(net)

    @property
    def exploration_correlation(self) -> float:
        return self.noise_correlation

    def batching(self, envs: int, net: NetSettings) -> Batching:
        length = 1 if net.recurrent == "none" else self.sequence_length or self.rollout_steps
        sequences = envs * self.rollout_steps // length
        return Batching(length, sequences, min(self.batch_size or math.ceil(sequences / self.minibatches), sequences))

    def minibatch_size(self, envs: int, net: NetSettings) -> int:
        return self.batching(envs, net).minibatch_size

    @property
    def rollout_multiple(self) -> int:
        return self.sequence_length or 1
