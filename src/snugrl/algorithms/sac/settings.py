"""SAC's hyperparameters."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from snugrl.algorithms.common.settings import ContinuousControlSettings
from snugrl.config.fields import AutoNonNegative, AutoNumber, Number, Positive


class SACSettings(ContinuousControlSettings):
    """The hyperparameters of `sac`."""

    fixed_settings = (*ContinuousControlSettings.fixed_settings, "log_std_init", "entropy_coef_init")

    log_std_init: Annotated[Number, Field(ge=-20, le=2)] = 0.0
    """Initial log standard deviation of the actions, before they are squashed."""
    entropy_coef: AutoNonNegative = None
    """Temperature α of the entropy bonus. `auto` tunes it towards `target_entropy`."""
    entropy_coef_init: Positive = 1.0
    """Where a tuned temperature starts."""
    target_entropy: AutoNumber = None
    """Target entropy in nats, where actions run from -1 to 1. `auto` is minus the number of action dimensions."""
