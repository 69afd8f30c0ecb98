"""The settings under `net.`, and the base classes of those under `algo.`. Each algorithm's folder has its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from snugrl.config.fields import (
    AutoBool,
    AutoCount,
    AutoNonNegative,
    AutoWidths,
    BelowOne,
    Convolutions,
    Count,
    Group,
    Listed,
    Name,
    ObservationKeys,
    OptionalCode,
    OptionalPositive,
    Positive,
    PositiveCount,
    UnitInterval,
    Widths,
)
from snugrl.config.schedules import Point, Schedule


class NetSettings(Group):
    """The architecture of the networks: the settings under `net.`."""

    hidden: Widths = (64, 64)
    """Widths of the hidden layers after the encoders."""
    critic_hidden: AutoWidths = None
    """Widths of the critic's hidden layers. `auto` is `hidden`."""
    activation: Annotated[Literal["tanh", "relu", "elu", "silu", "gelu"], Name] = "tanh"
    """Activation of the hidden layers: `tanh`, `relu`, `elu`, `silu` or `gelu`. Convolutions always use ReLU."""
    layer_norm: bool = False
    """Layer normalisation before each hidden layer's activation. `dreamer` always has it."""
    precision: Annotated[Literal["float32", "bfloat16"], Name] = "float32"
    """Of the layers' matrix products in training. Weights, sums and trained policies stay in float32."""
    recurrent: Annotated[Literal["none", "gru", "lstm"], Name] = "none"
    """`none`, `gru` or `lstm`: a recurrent cell after the hidden layers, as wide as the last."""
    cnn: bool = True
    """Encode images with a CNN; `false` flattens them."""
    convolutions: Convolutions = None
    """Layers as `[[channels,kernel,stride],...]`, each kernel a multiple of its stride. `auto` suits the image."""
    padding: bool = True
    """Pad an image so that the convolutions read all of it. `false` drops the rows and columns that a stride misses."""
    scale_integers: bool = False
    """Scale an integer Box, or any bounded image, by the widest of its bounds, and never normalise it."""
    normalizer: Annotated[Literal["robust", "peak", "plain"], Name] = "robust"
    """`robust` standardises and ignores outliers, `plain` includes them, and `peak` divides by the largest value."""
    shared: AutoBool = None
    """Share one torso between an on-policy actor and critic. `auto` shares it when there is a CNN."""
    encoder: OptionalCode = None
    """Your own observation encoder, as `file.py:Class`. The hidden layers follow it."""
    actor_keys: ObservationKeys = None
    """The keys of a Dict observation that the actor sees, and that a trained policy needs. `auto` is all."""
    critic_keys: ObservationKeys = None
    """The keys that the critic sees, which may be more than the actor's. `auto` is all."""

    _loaded_encoder: Any = PrivateAttr(None)
    """Set by the process that builds the networks."""
    _normalized: bool = PrivateAttr(False)
    """Likewise, from `algo.normalize_obs`."""
    _hidden_leaves: frozenset[str] = PrivateAttr(frozenset())
    """Likewise, the leaves that are not under `actor_keys`."""
    _hidden_from_critic: frozenset[str] = PrivateAttr(frozenset())

    def for_critic(self) -> Self:
        """These settings with the critic's widths as `hidden`, and its keys in place of the actor's."""
        critic = self.model_copy(update={"hidden": self.critic_hidden or self.hidden})
        critic._hidden_leaves = self._hidden_from_critic
        return critic


@dataclass(frozen=True)
class Abilities:
    """What an algorithm supports. Other packages ask this, and never for the algorithm's class or name."""

    off_policy: bool = False
    """It learns from a replay buffer, and not from fresh rollouts."""
    offline: bool = False
    """That buffer holds only a dataset, and a step is a gradient step."""
    takes_data: bool = False
    """A dataset can give a share of each batch, and hindsight replay can relabel it."""
    multi_agent: bool = False
    """It trains a team of agents that act at once, and not one agent."""
    teams_too: bool = False
    """It trains one agent, or a team if the env has one."""
    actors: bool = False
    """Workers can run the policy, and collect rollouts while the learner trains."""
    critic: bool = True
    """It has a critic beside its policy, which `net.critic_hidden` sizes."""
    observation_keys: bool = True
    """With a `critic`, or `offline`: its networks can be kept from some keys of the observation."""
    recurrence: Literal["optional", "required", "never", "built-in"] = "optional"
    """Whether it takes `net.recurrent`. With `built-in` it is recurrent without that."""
    actions: Literal["any", "bounded", "discrete", "continuous"] = "any"
    """`bounded` is any space with finite bounds, as `continuous` must have. `discrete` must be few enough to list."""

    @property
    def trains_teams(self) -> bool:
        return self.multi_agent or self.teams_too

    @property
    def self_play(self) -> bool:
        return not (self.multi_agent or self.actors or self.offline)


class AlgoSettings(Group):
    """The hyperparameters that every algorithm has. Subclass it for an on-policy algorithm."""

    abilities: ClassVar[Abilities] = Abilities()
    fixed_settings: ClassVar[tuple[str, ...]] = ("name", "optimizer", "normalize_obs", "normalize_reward")
    """Not even a branch may change these, because they give a checkpoint its shape or meaning."""
    constant_settings: ClassVar[tuple[str, ...]] = ()
    """A branch may change these floats, but no schedule and no `Agent.set`, because they shape the training loop."""
    acting_settings: ClassVar[tuple[str, ...]] = ()
    """A trained policy samples by these floats."""
    network_settings: ClassVar[tuple[str, ...]] = ("normalize_obs", "normalize_reward", "clip_reward")
    """Weights mean the same only under the same values of these, so `init_from` carries them over."""
    team_settings: ClassVar[tuple[str, ...]] = ()
    """The policies of a team that `learns_jointly` must agree in these dotted keys."""
    code_settings: ClassVar[tuple[str, ...]] = ()
    """These may name a class of the user's that only training needs."""

    name: str
    """The algorithm."""
    lr: Positive = 3e-4
    """Initial learning rate, or a schedule in place of `lr_decay_to`."""
    lr_decay_to: UnitInterval = 1.0
    """The learning rate anneals linearly to this fraction of `lr` at `schedule_steps`."""
    schedule_steps: AutoCount = None
    """Steps that schedules run over. `auto` is `steps` at the start, and stays when a run is extended."""
    optimizer: Annotated[Literal["adam", "adamw", "rmsprop"], Name] = "adam"
    """`adam`, `adamw` or `rmsprop`."""
    weight_decay: AutoNonNegative = None
    """AdamW's decoupled decay of the weight matrices, times the learning rate. `auto` is 0.01 under `adamw`."""
    adam_eps: Positive = 1e-5
    """The ε in the denominator of Adam, and of RMSProp."""
    adam_betas: Annotated[tuple[BelowOne, ...], Field(min_length=2, max_length=2), Listed] = (0.9, 0.999)
    """`[β1,β2]`: the decay rates of Adam's two moments."""
    max_grad_norm: OptionalPositive = 0.5
    """Gradients are clipped to this global norm; `none` turns clipping off."""
    gamma: UnitInterval = 0.99
    """Discount factor γ."""
    normalize_obs: bool = False
    """Normalise Box observations, except pixels, by running statistics, which are stored in the policy."""
    normalize_reward: bool = False
    """Divide rewards by a running scale of the returns. Reported returns stay raw."""
    clip_reward: OptionalPositive = None
    """The learner clips rewards to plus or minus this. Reported returns stay raw."""

    @model_validator(mode="after")
    def _default_weight_decay(self) -> Self:
        by_default = self.optimizer == "adamw" and self.weight_decay is None
        return self.model_copy(update={"weight_decay": 0.01}) if by_default else self

    @property
    def built_in(self) -> str | None:
        """The name of the built-in algorithm that this is, or is a subclass of."""
        return None if ":" in self.name else self.name

    def check_network(self, net: NetSettings) -> None:
        """Checks these settings against those under `net.`.

        Args:
            net: The run's network settings.

        Raises:
            ValueError: If they do not fit together.
        """
        if net.critic_hidden and not self.abilities.critic:
            raise ValueError(f"net.critic_hidden: {self.name} has one Q-network and no critic. Use net.hidden.")
        if self.abilities.recurrence == "required" and net.recurrent == "none":
            raise ValueError(f"net.recurrent: {self.name} needs a recurrent network. Use gru or lstm, or else dqn.")
        if self.abilities.recurrence == "never" and net.recurrent != "none":
            raise ValueError(f"net.recurrent: {self.name} is not recurrent. Use r2d2 or ppo, or net.recurrent=none.")

    def env_defaults(self, max_steps: int | None) -> dict[str, int]:
        """Values, by dotted key, for the `auto` settings that depend on the env.

        Args:
            max_steps: The env's time limit, if it declares one.
        """
        return {}

    def minibatch_size(self, envs: int, net: NetSettings) -> int:
        """The `batch_size` in effect, or 0 if each gradient step takes the whole rollout.

        Args:
            envs: The number of parallel envs.
            net: The run's network settings.
        """
        return getattr(self, "batch_size", None) or 0

    def load_code(self, load: Callable[[str], type]) -> Self:
        """These settings with the classes that `training_code` names loaded.

        Args:
            load: Gives the class for a `file.py:Class`.
        """
        return self

    @property
    def training_code(self) -> tuple[str, ...]:
        """The user's classes, as `file.py:Class`, that training needs and acting does not."""
        return tuple(value for name in self.code_settings if ":" in (value := getattr(self, name)))

    def for_acting(self) -> Self:
        """These settings with defaults in place of `training_code`. The policy is the same."""
        names = [name for name in self.code_settings if ":" in getattr(self, name)]
        return self.model_copy(update={name: type(self).model_fields[name].default for name in names})

    @property
    def rollout_multiple(self) -> int:
        """`rollout_steps` must be a multiple of this."""
        return 1

    @property
    def held_out_share(self) -> float:
        """The share of a dataset's episodes that is kept from training."""
        return 0.0

    @property
    def actor_lag(self) -> int:
        """The number of updates by which the actors' weights lag the learner's."""
        return 0

    @property
    def learns_one_return(self) -> bool:
        """False if each agent of a team learns from its own reward, and so may be the others' rival."""
        return not self.abilities.multi_agent

    @property
    def learns_jointly(self) -> bool:
        """Whether a team's policies update together, under one mixer or with critics that see each other's actions."""
        return False

    @property
    def critic_sees_state(self) -> bool:
        """Whether a team's `value` reads the env's global state."""
        return False

    @property
    def exploration_correlation(self) -> float:
        """Above 0, training hands `act` a `noise` that is correlated so much from one step to the next."""
        return 0.0

    @property
    def floats_in_weights(self) -> tuple[str, ...]:
        """Floats whose last value gives the weights their meaning. Population-based training leaves them alone."""
        return ()

    @property
    def has_schedules(self) -> bool:
        """Whether a hyperparameter changes over `schedule_steps`."""
        return self.lr_decay_to < 1 or any(isinstance(value, Schedule) for _, value in self)

    @property
    def lr_ends_at(self) -> int | None:
        """The step from which the learning rate is 0, if there is one."""
        last = self.lr.points[-1] if isinstance(self.lr, Schedule) else Point(None, self.lr)
        if self.lr_decay_to and last.value:
            return None
        return self.schedule_steps if last.value or last.step is None else last.step


class OffPolicySettings(AlgoSettings):
    """The hyperparameters of every algorithm with a replay buffer. Subclass it for an off-policy algorithm."""

    abilities = Abilities(off_policy=True)
    fixed_settings = (*AlgoSettings.fixed_settings, "rollout_steps", "n_step", "sequence_length")
    constant_settings: ClassVar[tuple[str, ...]] = ("updates_per_step",)

    max_grad_norm: OptionalPositive = 10.0
    """Gradients are clipped to this global norm; `none` turns clipping off."""
    batch_size: PositiveCount = 64
    """Minibatch size: transitions, sequences for `r2d2` and `dreamer`, or episodes for a team."""
    learning_starts: Count = 1000
    """Steps in the replay buffer before the first update."""
    updates_per_step: Annotated[Positive, Field(ge=1e-4, le=1e4)] = 0.25
    """Gradient steps per stored step: the update-to-data ratio."""
    rollout_steps: AutoCount = None
    """Steps per env between bursts of updates. `auto` is the fewest that give a whole number of updates."""
    n_step: PositiveCount = 1
    """The n of n-step returns: rewards summed before the target bootstraps."""

    @property
    def window(self) -> int:
        """The number of consecutive rows in one sample."""
        return self.n_step + 1

    @property
    def window_stride(self) -> int:
        """The number of rows between the starts of samples."""
        return 1

    @property
    def min_rows_per_env(self) -> int:
        """The fewest rows of one env that always hold a whole window."""
        return self.window + self.window_stride - 1
