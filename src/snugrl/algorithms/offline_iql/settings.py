"""Implicit Q-learning's hyperparameters and abilities."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from snugrl.algorithms.common.settings import OfflineControlSettings
from snugrl.config.fields import BelowOne, NonNegative, Positive


class OfflineIQLSettings(OfflineControlSettings):
    """The hyperparameters of `offline-iql`."""

    acting_settings = ("action_noise",)

    expectile: Annotated[BelowOne, Field(gt=0)] = 0.7
    """Expectile τ of the dataset's Q-values that the value learns. 0.5 is their mean, and near 1 their maximum."""
    beta: NonNegative = 3.0
    """Inverse temperature β of the advantage weights. 0 only clones."""
    max_weight: Positive = 100.0
    """The advantage weights are clipped at this."""
    action_noise: NonNegative = 0.1
    """Standard deviation of the noise of a policy that is not greedy, where actions run from -1 to 1."""
