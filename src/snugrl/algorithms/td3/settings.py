"""TD3's hyperparameters."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from snugrl.algorithms.common.settings import ContinuousControlSettings
from snugrl.config.fields import NonNegative, PositiveCount


class TD3Settings(ContinuousControlSettings):
    """The hyperparameters of `td3` and `ddpg`."""

    acting_settings = ("action_noise",)

    action_noise: NonNegative = 0.1
    """Standard deviation of the exploration noise, where actions run from -1 to 1."""
    target_noise: NonNegative = 0.2
    """Standard deviation of the noise of target policy smoothing."""
    target_noise_clip: NonNegative = 0.5
    """The smoothing noise is clipped to plus or minus this."""
    policy_every: Annotated[PositiveCount, Field(lt=2**31)] = 2
    """Policy delay: critic updates for each update of the actor and the target networks."""
