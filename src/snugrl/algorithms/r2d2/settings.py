"""R2D2's hyperparameters and abilities."""

from __future__ import annotations

import math

from snugrl.algorithms.common.settings import QLearningSettings
from snugrl.config.algorithms import Abilities
from snugrl.config.fields import AutoCount, Count, NonNegative, PositiveCount


class R2D2Settings(QLearningSettings):
    """The hyperparameters of `r2d2`."""

    abilities = Abilities(off_policy=True, critic=False, recurrence="required", actions="discrete")
    fixed_settings = (*QLearningSettings.fixed_settings, "burn_in", "stride", "rescale_values")
    network_settings = (*QLearningSettings.network_settings, "rescale_values")

    sequence_length: PositiveCount = 40
    """Steps of a replayed sequence that are trained on."""
    burn_in: Count = 20
    """Burn-in steps before those, which only refresh the stored hidden state."""
    stride: AutoCount = None
    """Steps between the starts of sequences, where the hidden state is stored. `auto` is half of `sequence_length`."""
    rescale_values: bool = False
    """Value rescaling by a signed square root (Pohlen et al. 2018), which undervalues rare large rewards."""
    epsilon_spread: NonNegative = 0.0
    """Ape-X's α: env i of N explores with ε to the power 1 + α i / (N - 1)."""

    @property
    def window(self) -> int:
        return self.burn_in + self.sequence_length + self.n_step

    @property
    def window_stride(self) -> int:
        return self.stride or math.ceil(self.sequence_length / 2)
