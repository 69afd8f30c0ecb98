"""Every setting of a run, with its type, default and meaning."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, JsonValue, model_validator

from snugrl.config.fields import (
    AutoBool,
    AutoCount,
    AutoSize,
    Count,
    Device,
    Group,
    Listed,
    Name,
    NonNegative,
    OptionalCount,
    OptionalPositive,
    Positive,
    PositiveCount,
    Share,
    Threads,
    Workers,
)


class NetSettings(Group):
    """The shape of the networks."""

    hidden: Annotated[tuple[Annotated[PositiveCount, Field(lt=2**24)], ...], Field(min_length=1), Listed] = (64, 64)
    """Widths of the dense layers after the encoders."""
    activation: Annotated[Literal["tanh", "relu"], Name] = "tanh"
    """`tanh` or `relu`, after dense layers. Convolutions always use ReLU."""
    recurrent: Annotated[Literal["none", "gru", "lstm"], Name] = "none"
    """`none`, `gru` or `lstm`: a cell after the dense layers, as wide as the last."""
    cnn: bool = True
    """Give images convolutions; `false` flattens them."""
    shared: AutoBool = None
    """One torso for actor and critic. `auto` shares it when there are convolutions."""


class AlgoSettings(Group):
    """What every algorithm has."""

    name: str
    """The algorithm."""
    lr: Positive = 3e-4
    """Learning rate at the start."""
    lr_decay_to: Share = 1.0
    """The share of `lr` that is left at `schedule_steps`; the fall is linear."""
    schedule_steps: AutoCount = None
    """Steps that schedules run over. `auto` is `steps` at the start, and stays when a run is extended."""
    optimizer: Annotated[Literal["adam", "rmsprop"], Name] = "adam"
    """`adam` or `rmsprop`."""
    max_grad_norm: OptionalPositive = 0.5
    """Gradients are scaled down to this norm; `none` leaves them."""
    gamma: Share = 0.99
    """Discount."""
    normalize_obs: bool = False
    """Standardise float observations by running moments, which are stored in the policy."""
    normalize_reward: bool = False
    """Divide rewards by a running scale of the returns. Scores stay raw."""
    clip_reward: OptionalPositive = None
    """The learner clips rewards to plus or minus this. Scores stay raw."""


class Batching(NamedTuple):
    """How a rollout is cut up: into `windows` of `rows` rows, `batch` of them per gradient update."""

    rows: int
    windows: int
    batch: int


class PolicyGradientSettings(AlgoSettings):
    """Settings of `ppo`, `a2c` and `pg`."""

    rollout_steps: PositiveCount = 128
    """Rows per env between updates."""
    epochs: PositiveCount = 4
    """Passes over each rollout."""
    batch_size: AutoCount = None
    """Windows per gradient update: transitions, or sequences with a recurrent net. `auto` uses `minibatches`."""
    minibatches: PositiveCount = 4
    """Gradient updates per pass, when `batch_size` is `auto`."""
    sequence_length: AutoCount = None
    """Rows that gradients flow back through in a recurrent net. `auto` is the whole rollout."""
    gae_lambda: Share = 0.95
    """Weight of longer returns in the advantage."""
    clip: OptionalPositive = 0.2
    """PPO's bound on the probability ratio; `none` gives the plain policy gradient."""
    entropy_coef: NonNegative = 0.0
    """Weight of the entropy bonus."""
    value_coef: NonNegative = 0.5
    """Weight of the critic's squared error."""
    normalize_advantage: bool = True
    """Standardise advantages in each minibatch."""

    def batching(self, envs: int, net: NetSettings) -> Batching:
        rows = 1 if net.recurrent == "none" else self.sequence_length or self.rollout_steps
        windows = envs * self.rollout_steps // rows
        return Batching(rows, windows, min(self.batch_size or math.ceil(windows / self.minibatches), windows))


class DqnSettings(AlgoSettings):
    """Settings of `dqn`."""

    max_grad_norm: OptionalPositive = 10.0
    """Gradients are scaled down to this norm; `none` leaves them."""
    batch_size: PositiveCount = 64
    """Transitions per gradient update."""
    learning_starts: Count = 1000
    """Rows stored before the first update."""
    updates_per_step: Annotated[Positive, Field(ge=1e-4, le=1e4)] = 0.25
    """Gradient updates per stored row."""
    rollout_steps: AutoCount = None
    """Rows per env between bursts of updates. `auto` is the fewest that give a whole number of updates."""
    n_step: PositiveCount = 1
    """Rewards summed before the target bootstraps."""
    double: bool = True
    """The online net picks the next action and the target net values it."""
    dueling: bool = False
    """Separate outputs for the state's value and the advantages."""
    target_every: Annotated[PositiveCount, Field(lt=2**31)] = 250
    """Gradient updates between copies to the target net."""
    epsilon_start: Share = 1.0
    """Chance of a random action at the start."""
    epsilon_end: Share = 0.05
    """Chance of a random action once exploration is over."""
    exploration_fraction: Share = 0.1
    """The share of `schedule_steps` over which that chance falls."""


ALGORITHMS: dict[str, type[PolicyGradientSettings] | type[DqnSettings]] = {
    "ppo": PolicyGradientSettings,
    "a2c": PolicyGradientSettings,
    "pg": PolicyGradientSettings,
    "dqn": DqnSettings,
}


class ReplaySettings(Group):
    """The replay store of an off-policy algorithm."""

    capacity: PositiveCount = 100_000
    """Rows kept per seed, over all envs."""
    storage: Annotated[Literal["auto", "device", "memory"], Name] = "auto"
    """`device` (JAX envs only) or `memory`, the host's. `auto` takes the device where it can."""


class EvalSettings(Group):
    """How policies are scored."""

    episodes: Count = 10
    """Episodes per evaluation; 0 turns evaluation off."""
    max_steps: AutoCount = None
    """An episode is cut here. `auto` is the env's own limit, or 10,000 where it declares none."""
    every: OptionalCount = None
    """Steps between evaluations during the run. One always runs at the end."""
    greedy: bool = True
    """Take the best action; `false` samples as in training."""


class EnvSettings(Group):
    """What it takes to build an env."""

    env: Annotated[str, Field(min_length=1)]
    """The env: a Gymnasium id, `gymnax/NAME`, `file.py:name` or `package.module:name`."""
    env_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Passed to the env's constructor, with `{index}` replaced by the copy's number."""
    wrappers: Annotated[tuple[str, ...], Listed] = ()
    """Functions or classes, as `file.py:name`, applied to each env in order."""
    seed: Annotated[Count, Field(lt=2**32)] = 0
    """The first seed."""
    timeout: Positive = 300.0
    """Seconds that one env call may take."""
    supervise: bool = True
    """`false` works in the calling process, with no deadlines or restarts."""


class Settings(EnvSettings):
    """All that defines a run."""

    algo: PolicyGradientSettings | DqnSettings
    preset: Annotated[Literal["auto", "none"], Name] = "auto"
    """`auto` applies the settings tuned for this algorithm and env; `none` leaves the plain defaults."""
    steps: PositiveCount = 100_000
    """Env steps per seed, summed over envs. Training stops at the first update at or past it."""
    seeds: Annotated[PositiveCount, Field(le=10_000)] = 1
    """Independent runs, with seeds counted up from `seed`."""
    envs: Annotated[PositiveCount, Field(lt=2**24)] = 8
    """Env copies per seed."""
    workers: Workers = None
    """Env processes besides the trainer. Envs step in the trainer, so this is `auto` or 0."""
    cores: AutoCount = None
    """Cores for the run. `auto` is what the machine, container or job allows."""
    threads: Threads = None
    """The learner's threads. `auto` is `cores`. It is kept on resume, because it changes rounding."""
    device: Device = "auto"
    """`auto`, `cpu`, `gpu` or `gpu:INDEX`. A GPU that is asked for is used, or the run is refused."""
    memory: AutoSize = None
    """Budget for the whole process tree. `auto` is what is free, less 5%."""
    max_restarts: Count = 3
    """Restarts after a crash or a hang before the run fails."""
    checkpoint_every: AutoCount = None
    """Steps between checkpoints. `auto` writes one every three minutes."""
    checkpoint_keep: PositiveCount = 2
    """Checkpoints kept per seed, besides the best evaluated policy."""
    log_every: AutoCount = None
    """Steps between rows of metrics. `auto` is a hundredth of `steps` at the start."""
    log_episodes: bool = False
    """Also write `episodes.jsonl`, a row per episode."""
    net: NetSettings = NetSettings()
    eval: EvalSettings = EvalSettings()
    replay: ReplaySettings | None = None

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        algo = self.algo
        if isinstance(algo, DqnSettings):
            if self.net.recurrent != "none":
                raise ValueError("net.recurrent: dqn has no recurrent form. Use ppo, or net.recurrent=none.")
            if self.replay is not None and self.replay.capacity < self.smallest_capacity:
                raise ValueError(
                    f"replay.capacity: {self.replay.capacity:,} rows cannot hold a window of {algo.n_step + 1} rows "
                    f"for each of {self.envs} envs. Use at least replay.capacity={self.smallest_capacity}."
                )
        elif self.net.recurrent != "none" and algo.rollout_steps % (algo.sequence_length or 1):
            raise ValueError(
                f"algo.sequence_length: {algo.sequence_length} does not divide algo.rollout_steps, "
                f"{algo.rollout_steps}. Pick one that does, or algo.sequence_length=auto."
            )
        return self

    @property
    def smallest_capacity(self) -> int:
        """Rows that give every env one whole window."""
        return self.envs * (self.algo.n_step + 1) if isinstance(self.algo, DqnSettings) else 0

    @property
    def seed_list(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    def as_dict(self) -> dict[str, Any]:
        """The settings as plain data, which reads back to the same settings."""
        data = self.model_dump(mode="json")
        if self.replay is None:
            del data["replay"]
        return data
