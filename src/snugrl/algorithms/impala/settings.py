"""IMPALA's hyperparameters and abilities."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from snugrl.algorithms.common.settings import OnPolicySettings
from snugrl.config.algorithms import Abilities
from snugrl.config.fields import Count, NonNegative, Positive, PositiveCount, UnitInterval


class IMPALASettings(OnPolicySettings):
    """The hyperparameters of `impala`."""

    abilities = Abilities(actors=True)
    fixed_settings = (*OnPolicySettings.fixed_settings, "lag")

    lr: Positive = 6e-4
    """Initial learning rate, or a schedule in place of `lr_decay_to`."""
    rollout_steps: PositiveCount = 20
    """Unroll length: steps per env in each rollout. Each update takes one rollout from every env."""
    lag: Annotated[Count, Field(le=64)] = 1
    """Policy lag of the actors, in updates. That many rollouts are collected while the learner trains."""
    rho_clip: Positive = 1.0
    """V-trace's bound on the importance weight ρ of each TD error."""
    trace_clip: Positive = 1.0
    """V-trace's bound on the trace coefficients c."""
    gae_lambda: UnitInterval = 1.0
    """λ of V-trace."""
    entropy_coef: NonNegative = 0.01
    """Coefficient of the entropy bonus."""
    value_coef: NonNegative = 0.5
    """Coefficient of the value loss."""

    @property
    def actor_lag(self) -> int:
        return self.lag
