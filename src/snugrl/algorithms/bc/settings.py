"""Behaviour cloning's hyperparameters and abilities."""

from __future__ import annotations

from typing import ClassVar

from snugrl.algorithms.common.settings import OfflineSettings
from snugrl.config.algorithms import Abilities, NetSettings
from snugrl.config.fields import BelowOne, Count, Positive, PositiveCount


class BCSettings(OfflineSettings):
    """The hyperparameters of `bc`."""

    abilities = Abilities(off_policy=True, offline=True, critic=False)
    fixed_settings = (*OfflineSettings.fixed_settings, "burn_in", "held_out")
    constant_settings = ("held_out",)
    network_settings = ("normalize_obs",)
    n_step: ClassVar[int] = 1  # type: ignore[misc]
    gamma: ClassVar[float] = 0.0  # type: ignore[misc]
    normalize_reward: ClassVar[bool] = False  # type: ignore[misc]
    clip_reward: ClassVar[None] = None  # type: ignore[misc]

    held_out: BelowOne = 0.1
    """The share of the episodes that is not learned from, and on which `held_out_loss` is measured."""
    min_std: Positive = 0.1
    """The least standard deviation of continuous actions, where they run from -1 to 1."""
    sequence_length: PositiveCount = 32
    """With a recurrent network, the rows of each sequence that follow its burn-in."""
    burn_in: Count = 32
    """The rows before those, which build up the hidden state. One is learned from if its episode began among them."""

    def window_for(self, net: NetSettings) -> int:
        return 1 if net.recurrent == "none" else self.burn_in + self.sequence_length

    @property
    def held_out_share(self) -> float:
        return self.held_out
