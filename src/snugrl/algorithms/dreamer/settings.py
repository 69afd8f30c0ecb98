"""Dreamer's hyperparameters and abilities."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator

from snugrl.config.algorithms import Abilities, NetSettings, OffPolicySettings
from snugrl.config.fields import AutoPositive, Name, NonNegative, Positive, PositiveCount, UnitInterval, Width


class DreamerSettings(OffPolicySettings):
    """The hyperparameters of `dreamer`. `lr` is the world model's, and `net.hidden` sizes each of its MLPs."""

    abilities = Abilities(off_policy=True, observation_keys=False, recurrence="built-in", actions="bounded")
    _sizes: ClassVar = ("memory_size", "latents", "classes", "channels", "bins", "two_hot_mean")
    fixed_settings = (*OffPolicySettings.fixed_settings, *_sizes)
    network_settings = (*OffPolicySettings.network_settings, *_sizes)

    sequence_length: Annotated[PositiveCount, Field(ge=2)] = 64
    """Steps in a replayed sequence."""
    memory_size: Width = 512
    """Size of the RSSM's deterministic state."""
    latents: Width = 32
    """Categorical variables in the RSSM's stochastic state."""
    classes: Annotated[Width, Field(ge=2)] = 32
    """Classes of each categorical variable."""
    channels: Width = 32
    """Channels of the CNN's first layer. Each later one has twice as many."""
    bins: Annotated[Width, Field(ge=3)] = 255
    """Bins of the two-hot distributions of rewards and values."""
    two_hot_mean: Annotated[Literal["values", "symlog"], Name] = "values"
    """A prediction is the mean of the bins' `values`, or of their `symlog`, which undervalues rare large rewards."""
    horizon: PositiveCount = 15
    """Imagination horizon, in steps."""
    return_lambda: UnitInterval = 0.95
    """λ of the critic's λ-returns."""
    actor_lr: Positive = 3e-5
    """Learning rate of the actor."""
    critic_lr: AutoPositive = None
    """Learning rate of the critic. `auto` is `actor_lr`."""
    entropy_coef: NonNegative = 3e-4
    """Coefficient of the entropy bonus."""
    obs_weight: Positive = 1.0
    """Weight of the reconstruction loss. A short vector needs more than an image."""
    free_nats: NonNegative = 1.0
    """Free bits: a KL divergence between posterior and prior below this, in nats, costs nothing."""

    @model_validator(mode="after")
    def _check_n_step(self) -> DreamerSettings:
        if self.n_step > 1:
            raise ValueError("algo.n_step: dreamer's returns are imagined. Use algo.horizon and algo.return_lambda.")
        return self

    def check_network(self, net: NetSettings) -> None:
        if net.recurrent != "none" or (net.convolutions and not net.encoder):
            key = "convolutions" if net.recurrent == "none" else "recurrent"
            raise ValueError(f"net.{key}: dreamer has its own. Size them with algo.memory_size and algo.channels.")

    @property
    def window(self) -> int:
        return self.sequence_length
