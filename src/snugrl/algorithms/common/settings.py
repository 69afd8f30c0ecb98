"""The hyperparameters that a family of algorithms shares."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from snugrl.config.algorithms import Abilities, AlgoSettings, NetSettings, OffPolicySettings
from snugrl.config.fields import (
    AutoPositive,
    BelowOne,
    Count,
    Number,
    OptionalPositive,
    Positive,
    PositiveCount,
    UnitInterval,
)


class OnPolicySettings(AlgoSettings):
    """The hyperparameters of the on-policy actor-critics."""

    fixed_settings = (*AlgoSettings.fixed_settings, "rollout_steps", "log_std_init")

    critic_lr: AutoPositive = None
    """Initial learning rate of the critic, or of its head alone on a shared torso. `auto` is `lr`."""
    critic_warmup: Count = 0
    """Steps in which only the critic learns. The actor's rate then rises from 0 over as many again."""
    log_std_init: Annotated[Number, Field(ge=-20, le=2)] = 0.0
    """Initial log standard deviation of continuous actions, where they run from -1 to 1."""
    greedy_action: Literal["mean", "mode"] = "mean"
    """The greedy continuous action: the `mean` of the clipped samples that the env saw, or the Gaussian's `mode`."""

    def check_network(self, net: NetSettings) -> None:
        if net.shared and net.critic_hidden:
            raise ValueError("net.critic_hidden: under net.shared=true the critic has no layers of its own. Drop one.")
        if net.shared and net.actor_keys != net.critic_keys:
            raise ValueError("net.shared: one torso cannot see other keys for the actor than for the critic. Drop it.")
        super().check_network(net)


class EpsilonGreedySettings(AlgoSettings):
    """The hyperparameters of every algorithm that acts by Q-values."""

    acting_settings = ("epsilon_start", "epsilon_end", "epsilon_spread")
    network_settings = (*AlgoSettings.network_settings, "dueling")

    dueling: bool = False
    """Dueling head: separate outputs for the state value and the advantages."""
    epsilon_start: UnitInterval = 1.0
    """Initial ε of ε-greedy exploration."""
    epsilon_end: UnitInterval = 0.05
    """Final ε."""
    exploration_fraction: UnitInterval = 0.1
    """The fraction of `schedule_steps` over which ε anneals."""

    @property
    def has_schedules(self) -> bool:
        return True


class QLearningSettings(EpsilonGreedySettings, OffPolicySettings):
    """The hyperparameters of Q-learning with a replay buffer and a target network."""

    fixed_settings = (*OffPolicySettings.fixed_settings, "dueling")

    max_grad_norm: OptionalPositive = 10.0
    """Gradients are clipped to this global norm; `none` turns clipping off."""
    double: bool = True
    """Double Q-learning: the online network picks the next action and the target network values it."""
    target_every: Annotated[PositiveCount, Field(lt=2**31)] = 250
    """Gradient steps between updates of the target network."""


class ContinuousControlSettings(OffPolicySettings):
    """The hyperparameters of the off-policy actor-critics: `ddpg`, `td3`, `sac` and `tqc`."""

    abilities = Abilities(off_policy=True, takes_data=True, recurrence="never", actions="continuous")
    fixed_settings = (*OffPolicySettings.fixed_settings, "critics", "noise_correlation")
    network_settings = (*OffPolicySettings.network_settings, "critics")

    critics: Annotated[PositiveCount, Field(le=32)] = 2
    """Number of Q-networks. Targets take their minimum, or in `tqc` their lower quantiles."""
    tau: Annotated[Positive, Field(le=1)] = 0.005
    """Polyak coefficient τ of the target networks."""
    critic_lr: AutoPositive = None
    """Initial learning rate of the critics. `auto` is `lr`."""
    critic_warmup: Count = 0
    """Steps in which only the critic learns. The actor's rate then rises from 0 over as many again."""
    noise_correlation: BelowOne = 0.0
    """Correlation of the exploration noise from one step to the next, in training: Ornstein-Uhlenbeck noise."""

    @property
    def exploration_correlation(self) -> float:
        return self.noise_correlation

    @property
    def random_steps(self) -> int:
        """Those at the start that take uniform actions. A policy that is worth a critic's warm-up acts at once."""
        return 0 if self.critic_warmup else self.learning_starts


class OfflineSettings(OffPolicySettings):
    """The hyperparameters of the algorithms that learn from a dataset alone. What paces collecting is no setting."""

    abilities = Abilities(off_policy=True, offline=True)
    constant_settings: ClassVar[tuple[str, ...]] = ()
    learning_starts: ClassVar[int] = 0  # type: ignore[misc]
    updates_per_step: ClassVar[float] = 1.0  # type: ignore[misc]
    rollout_steps: ClassVar[None] = None  # type: ignore[misc]


class OfflineControlSettings(OfflineSettings, ContinuousControlSettings):
    """The hyperparameters of the offline actor-critics: `td3bc` and `offline-iql`."""

    abilities = Abilities(off_policy=True, offline=True, recurrence="never", actions="continuous")
    critic_warmup: ClassVar[int] = 0  # type: ignore[misc]
    noise_correlation: ClassVar[float] = 0.0  # type: ignore[misc]
