"""TQC's hyperparameters."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, model_validator

from snugrl.algorithms.sac.settings import SACSettings
from snugrl.config.fields import Count, PositiveCount


class TQCSettings(SACSettings):
    """The hyperparameters of `tqc`."""

    fixed_settings = (*SACSettings.fixed_settings, "quantiles")
    network_settings = (*SACSettings.network_settings, "quantiles")

    quantiles: Annotated[PositiveCount, Field(le=1024)] = 25
    """Number of quantiles of the return that each critic predicts."""
    drop_quantiles: Count = 2
    """Targets leave out the largest of all critics' quantiles, this many for each critic. More is more pessimistic."""

    @model_validator(mode="after")
    def _check_some_are_kept(self) -> TQCSettings:
        if self.drop_quantiles >= self.quantiles:
            raise ValueError(
                f"algo.drop_quantiles: {self.drop_quantiles} leaves none of {self.quantiles} quantiles. Drop fewer."
            )
        return self
