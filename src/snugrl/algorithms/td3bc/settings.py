"""TD3+BC's hyperparameters and abilities."""

from __future__ import annotations

from snugrl.algorithms.common.settings import OfflineControlSettings
from snugrl.algorithms.td3.settings import TD3Settings
from snugrl.config.fields import NonNegative


class TD3BCSettings(OfflineControlSettings, TD3Settings):
    """The hyperparameters of `td3bc`."""

    q_weight: NonNegative = 2.5
    """Weight α of the Q-value against the cloning term. 0 only clones."""
