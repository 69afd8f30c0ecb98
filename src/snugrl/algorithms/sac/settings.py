"""SAC's hyperparameters."""

from __future__ import annotations

from snugrl.algorithms.common.settings import ContinuousControlSettings
from snugrl.config.fields import AutoNonNegative, AutoNumber


class SACSettings(ContinuousControlSettings):
    """The hyperparameters of `sac`."""

    entropy_coef: AutoNonNegative = None
    """Temperature α of the entropy bonus. `auto` starts at 1 and is tuned towards `target_entropy`."""
    target_entropy: AutoNumber = None
    """Target entropy in nats, where actions run from -1 to 1. `auto` is minus the number of action dimensions."""
