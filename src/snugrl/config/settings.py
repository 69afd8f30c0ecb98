"""The settings of a run, with their types and defaults. Those under `algo.` and `net.` are in algorithms.py."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, SerializeAsAny, field_validator, model_validator

from snugrl.config.algorithms import AlgoSettings, NetSettings, OffPolicySettings
from snugrl.config.calls import split_call
from snugrl.config.fields import (
    Address,
    AutoBool,
    AutoCount,
    AutoGpuPart,
    AutoSize,
    Count,
    Device,
    Group,
    Label,
    Learners,
    Listed,
    Loggers,
    Name,
    Opponents,
    OptionalCount,
    OptionalDuration,
    OptionalGpuPart,
    OptionalLabel,
    OptionalNumber,
    OptionalRate,
    OptionalText,
    Positive,
    PositiveCount,
    Threads,
    UnitInterval,
    Video,
    Workers,
    Wrappers,
    dump_group,
    tunable_floats,
)
from snugrl.config.policies import Policies, PolicySettings
from snugrl.config.schedules import FUNCTION_PREFIX
from snugrl.errors import InputError


class ReplaySettings(Group):
    """The replay buffer of an off-policy algorithm."""

    capacity: PositiveCount = 100_000
    """Size of the replay buffer, in steps per seed over all envs."""
    storage: Annotated[Literal["auto", "device", "memory", "compressed", "disk"], Name] = "auto"
    """`device` (JAX envs only), or on the host `memory`, `compressed` or `disk`. `auto` is the first that fits."""
    prioritized: bool = False
    """Prioritized replay (Schaul et al. 2016): sample in proportion to a power of the last TD error."""
    alpha: UnitInterval = 0.5
    """Priority exponent α of prioritized replay. 0 is uniform."""
    beta: UnitInterval = 0.4
    """Initial importance-sampling exponent β of prioritized replay. It rises to 1 at `algo.schedule_steps`."""
    skip_damaged: bool = False
    """If every checkpoint needs a damaged shard of the replay buffer, resume without its steps."""
    her: AutoBool = None
    """Hindsight experience replay (Andrychowicz et al. 2017). `auto` is on for a goal env with `compute_reward`."""
    her_strategy: Annotated[Literal["future", "final", "episode"], Name] = "future"
    """The new goal is what the episode achieved later (`future`), at its end (`final`) or any time (`episode`)."""
    her_share: UnitInterval = 0.8
    """The share of the samples that get a new goal. 0.8 is four for each that keeps its own."""
    data_share: Annotated[Positive, Field(lt=1)] = 0.5
    """The share of each batch that comes from `data`, if the algorithm also collects steps of its own."""


NO_ENV = "none"
"""The `env` of an offline run that is not evaluated."""
GAME_SCORES = ("random_win_rate", "past_return", "past_win_rate", "rating", "exploitability")
"""The metrics that evaluation adds under self-play."""


class SelfPlaySettings(Group):
    """The opponents in self-play."""

    opponents: Opponents = Field(default_factory=lambda: {"current": 0.5, "pool": 0.5})
    """Fraction of games against `current`, `pool`, `random`, a run folder or `file.py:name`. `auto` is the preset's."""
    pool_size: Annotated[PositiveCount, Field(le=10_000)] = 20
    """Past policies in the opponent pool, which is in memory. The disk keeps all of them."""
    snapshot_every: AutoCount = None
    """Steps between snapshots for the opponent pool. `auto` is a hundredth of `steps` at the start."""
    sampling: Annotated[Literal["uniform", "hardest"], Name] = "uniform"
    """How past policies are sampled: `uniform`, or `hardest` to favour those that beat the learner."""
    tell_seats: AutoBool = None
    """Give each seat its own network inputs. `auto` does so if all seats get the same observation."""


class WandbSettings(Group):
    """Where the `wandb` logger sends a run."""

    project: Label = "snugrl"
    """The W&B project."""
    entity: OptionalLabel = None
    """The user or team. With `none`, it is that of your W&B login."""


class EvalSettings(Group):
    """How policies are evaluated."""

    episodes: Count = 10
    """Episodes per evaluation; 0 turns evaluation off. For a game the default is 200."""
    max_steps: AutoCount = None
    """Episodes are truncated here. `auto` is the env's own limit, or 10,000 where it declares none."""
    every: OptionalCount = None
    """Steps between evaluations: for a game or a stop rule, a tenth of `steps`. One always runs at the end."""
    greedy: bool = True
    """Act deterministically; `false` samples as in training, and is the default for a game."""
    env: OptionalText = None
    """Evaluate on this env, which has the same spaces and gets the same `wrappers`. With `none`, it is `env`."""
    env_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Passed to the evaluation env, over those in `env_args` unless `eval.env` is another env."""
    best_by: str = "eval_return"
    """The score that picks the best policy, such as `eval_return/POLICY` or `info/KEY`. After `-`, lowest wins."""
    video: Video = None
    """Record an episode at each evaluation, in the run's `videos/`: `true`, `mp4`, `webm` or `gif`."""

    @field_validator("best_by")
    @classmethod
    def _names_a_score(cls, name: str) -> str:
        scores, bare = ("eval_return", "success_rate", "win_rate", *GAME_SCORES), name.removeprefix("-")
        if bare not in scores and not re.fullmatch(r"((eval_)?info|eval_return|returns)/.+", bare):
            raise ValueError(
                f"expected {', '.join(scores)}, eval_return/POLICY or info/KEY, after - if lower is better"
            )
        return name


class StopSettings(Group):
    """Early stopping. Each seed finishes, with a final evaluation, at the first rule that it meets."""

    eval_return: OptionalNumber = None
    """Stop once an evaluation's mean return is at least this."""
    success_rate: OptionalRate = None
    """Stop once an evaluation's success rate is at least this, from 0 to 1."""
    patience: OptionalCount = None
    """Stop after so many evaluations in a row that have not beaten the best, by `eval.best_by`."""
    time: OptionalDuration = None
    """Stop after so much training and evaluating, as in `90m`. Seeds have equal shares of it."""

    @property
    def reads_evaluations(self) -> bool:
        return any(rule is not None for rule in (self.eval_return, self.success_rate, self.patience))


class EnvSettings(Group):
    """The settings that building an env needs."""

    env: Annotated[str, Field(min_length=1)]
    """The env: a Gymnasium id, `file.py:name`, `package.module:name`, or `LIBRARY/NAME` as in `smax/2s3z`."""
    env_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Passed to the env's constructor, with the copy's number for `{index}` and that variable for `${env:NAME}`."""
    wrappers: Wrappers = ()
    """Functions or classes that wrap each env, in order: `file.py:name`, or `module:name(size=4)` with literals."""
    env_gpu_memory: OptionalGpuPart = None
    """Each env copy's part of a GPU: a fraction up to 1, or a size. Without it, envs get no GPU."""
    seed: Annotated[Count, Field(lt=2**32)] = 0
    """The first seed."""
    timeout: Positive = 300.0
    """Seconds that one call to an env, a callback or a logger may take, and that the trainer may idle."""
    supervise: bool = True
    """`false` works in the calling process, with no deadlines or restarts."""

    @property
    def trains_team(self) -> bool | None:
        """Whether several agents would be a team or a game's players. None where no algorithm says."""
        return None

    @property
    def has_own_policies(self) -> bool:
        """Whether the user has asked for more policies than one."""
        return False

    @property
    def uses_shaped_reward(self) -> bool:
        return False

    @property
    def named_observation_keys(self) -> tuple[str, ...]:
        """Those that are listed for a network, once the actor's are."""
        return ()

    @property
    def code_names(self) -> tuple[str, ...]:
        """Every setting that may name the user's code."""
        return self.env_code

    @property
    def env_code(self) -> tuple[str, ...]:
        """The names of the env and its wrappers."""
        return (self.env, *(split_call(wrapper)[0] for wrapper in self.wrappers))

    @property
    def env_inputs(self) -> list[Any]:
        """All the values that an env is given, among which may be secrets."""
        return [self.env_args, self.wrappers]


class Settings(EnvSettings):
    """All the settings of a run."""

    algo: SerializeAsAny[AlgoSettings]
    preset: Annotated[Literal["auto", "none"], Name] = "auto"
    """`auto` adapts the defaults to the env and the budget; `none` leaves the algorithm's plain ones."""
    steps: PositiveCount = 100_000
    """Env steps per seed, summed over envs, or offline gradient steps. Training stops at the first update past it."""
    init_from: OptionalText = None
    """A run whose weights and normalisers this one starts from: its folder, `DIR@best` or `DIR@50k`.

    `#NAME` at the end picks one of its policies.
    """
    data: OptionalText = None
    """A Minari dataset, by id or folder: all that an offline algorithm learns from, or a part of every batch."""
    policies: Policies = "auto"
    """Which agents share a network: `auto` by role and spaces, `shared`, `separate`, or `{NAME: {agents: [GLOB]}}`."""
    reward_shaping: UnitInterval = 0.5
    """The fraction of `schedule_steps` over which a JaxMARL env's shaped reward anneals away. 0 never uses it."""
    seeds: Annotated[PositiveCount, Field(le=10_000)] = 1
    """Independent runs, with seeds counted up from `seed`."""
    seeds_per_wave: AutoCount = None
    """The most seeds of a JAX env that train at once on a device. `auto` is what fits, and on a CPU one a core."""
    envs: Annotated[PositiveCount, Field(lt=2**24)] = 8
    """Parallel envs per seed."""
    workers: Workers = None
    """Env processes besides the trainer; 0 steps envs in the trainer. `auto` times the env and chooses."""
    learners: Learners = None
    """Devices that share each seed's updates: GPUs, groups of cores, or nodes of the `cluster`. `auto` is one."""
    cluster: Address = None
    """The `HOST:PORT` of a Ray cluster, on whose nodes the workers run, or the `learners` besides the trainer."""
    cores: AutoCount = None
    """Cores for the whole process tree. `auto` is what the machine, container or job allows."""
    threads: Threads = None
    """The learner's threads. `auto` is `cores`. It is kept on resume, because it changes rounding."""
    device: Device = "auto"
    """`auto`, `cpu`, `gpu`, `gpu:1`, or `gpu:0,1` for a seed on each at once. A GPU is used or the run is refused."""
    gpu_memory: AutoGpuPart = None
    """A cap on the learner's part of its GPU: a fraction up to 1, or a size. `auto` is what the plan needs."""
    memory: AutoSize = None
    """Budget for the whole process tree. `auto` is what is free, less 5%."""
    max_restarts: Count = 3
    """Restarts after a crash or a hang before the run fails. Those that get past a leak do not count."""
    checkpoint_every: AutoCount = None
    """Steps between checkpoints. `auto` writes one every three minutes."""
    checkpoint_keep: PositiveCount = 2
    """Checkpoints kept per seed, besides the best evaluated policy."""
    log_every: AutoCount = None
    """Steps between rows of metrics. `auto` is a hundredth of `steps` at the start."""
    log_episodes: bool = False
    """Also write `episodes.jsonl`, a row per episode."""
    loggers: Loggers = ()
    """`tensorboard`, `wandb` or `file.py:name`. Each gets every row, in its own process unless it is an object."""
    callbacks: Annotated[tuple[str, ...], Listed] = ()
    """Functions that get every row of metrics, and `Callback` objects that steer the run, or their `file.py:name`."""
    greedy_policy: AutoBool = None
    """Whether a loaded or exported policy acts deterministically. `auto` follows `eval.greedy`."""
    wandb: WandbSettings = WandbSettings()
    net: NetSettings = NetSettings()
    eval: EvalSettings = EvalSettings()
    stop: StopSettings = StopSettings()
    replay: ReplaySettings | None = None
    selfplay: SelfPlaySettings | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        algo = self.algo
        if self.workers and self.workers > self.envs:
            raise ValueError(
                f"workers={self.workers} is more than envs={self.envs}, and each worker needs an env. "
                f"Use workers={self.envs}, or envs={self.workers} in a new run."
            )
        if self.workers_on_cluster and self.workers == 0:
            raise ValueError("cluster is where workers run, and workers=0 has none. Use workers=auto or cluster=none.")
        if self.learners_on_cluster and not self.supervise:
            raise ValueError(
                "Learners on a cluster need a trainer process whose JAX starts with theirs, which an Agent and "
                "supervise=false do not have. Use snugrl.train, or cluster=none."
            )
        if not self.eval.episodes and (self.stop.reads_evaluations or self.eval.video):
            needs = "eval.video" if self.eval.video else "A stop rule other than stop.time"
            raise ValueError(f"{needs} needs evaluations, and eval.episodes=0 has none. Use eval.episodes=10.")
        if self.eval.video and (self.workers_on_cluster or self.env_gpu_memory):
            raise ValueError(
                "eval.video records in the trainer, and under cluster or env_gpu_memory the env lives in workers. "
                "Record afterwards, with `snugrl eval --video`."
            )
        algo.check_network(self.net)
        self._check_observation_keys()
        self._check_data()
        if algo.built_in and algo.weight_decay and algo.optimizer != "adamw":
            raise ValueError(f"algo.weight_decay: {algo.optimizer} has none. Add algo.optimizer=adamw.")
        if self.replay and isinstance(algo, OffPolicySettings) and self.replay.capacity < self.smallest_capacity:
            raise ValueError(
                f"replay.capacity: {self.replay.capacity:,} rows cannot hold a window of {algo.window} rows "
                f"for each of {self.envs} envs at all times. Use at least replay.capacity={self.smallest_capacity}."
            )
        return self

    def _check_observation_keys(self) -> None:
        abilities, net = self.algo.abilities, self.net
        can_hide = abilities.observation_keys and (abilities.critic or abilities.offline)
        if (net.actor_keys and not can_hide) or (net.critic_keys and not (can_hide and abilities.critic)):
            raise ValueError(
                f"net.{'critic' if net.critic_keys else 'actor'}_keys: {self.algo.name} has no actor and critic with "
                "inputs of their own. Use ppo or sac, or drop keys with gymnasium.wrappers:FilterObservation."
            )

    def _check_data(self) -> None:
        name, abilities, replay = self.algo.name, self.algo.abilities, self.replay
        takers = "dqn, rainbow, ddpg, td3, sac or tqc"
        if abilities.offline and not self.data:
            raise ValueError(f"{name} learns from a dataset. Give data=FOLDER, such as one from `snugrl record`.")
        if self.data and not (abilities.offline or abilities.takes_data):
            raise ValueError(f"data: {name} takes none. Use {takers}, or train bc on it and give that as init_from.")
        if replay and replay.her and not abilities.takes_data:
            raise ValueError(f"replay.her: {name} has no hindsight replay. Use {takers}.")
        if replay and replay.storage == "device" and (self.data or replay.her):
            raise ValueError("replay.storage: data and hindsight replay need a buffer on the host. Use auto.")
        if self.data and (self.has_own_policies or self.selfplay):
            raise ValueError("data holds the episodes of one agent, and this run has several. Leave it out.")
        if abilities.offline and self.needs_workers:
            raise ValueError(f"{name} collects no steps, so it has no use for workers. Use workers=0, and no cluster.")
        if abilities.offline and replay and replay.prioritized:
            raise ValueError(f"replay.prioritized: {name} samples its dataset uniformly. Leave it out.")
        if self.env == NO_ENV and not abilities.offline:
            raise ValueError(
                f"{name} needs an env to collect steps in. Only an offline algorithm, such as bc, has none."
            )

    @property
    def trains_team(self) -> bool | None:
        if self.algo.abilities.teams_too and (self.has_own_policies or not self.selfplay):
            return self.policies != "auto" or None
        return self.algo.abilities.multi_agent

    @property
    def has_own_policies(self) -> bool:
        return self.policies not in ("auto", "shared")

    @property
    def uses_shaped_reward(self) -> bool:
        return self.reward_shaping > 0

    @property
    def named_observation_keys(self) -> tuple[str, ...]:
        return (*self.net.actor_keys, *(self.net.critic_keys or ())) if self.net.actor_keys else ()

    @property
    def starts_from_a_run(self) -> bool:
        return bool(self.init_from) or any(policy.init_from for policy in self.named_policies.values())

    @property
    def named_policies(self) -> dict[str, PolicySettings]:
        return self.policies if isinstance(self.policies, dict) else {}

    @property
    def acts_greedily(self) -> bool:
        """Whether the trained policy acts deterministically by default."""
        return self.eval.greedy if self.greedy_policy is None else self.greedy_policy

    @property
    def policy_code(self) -> list[str]:
        """The user's code without which the policy cannot act."""
        own = (name for policy in self.named_policies.values() for name in (policy.acts, policy.net.get("encoder")))
        return [str(name) for name in (self.algo.name, self.net.encoder, *own) if name and ":" in str(name)]

    @property
    def training_code(self) -> list[str]:
        """The user's classes that only training needs."""
        mixers = (str(policy.algo.get("mixer")) for policy in self.named_policies.values())
        return [*self.algo.training_code, *(name for name in mixers if ":" in name)]

    @property
    def code_names(self) -> tuple[str, ...]:
        return (
            *super().code_names,
            *filter(None, [self.eval.env]),
            *self.policy_code,
            *self.training_code,
            *self.schedule_code,
            *self.loggers,
            *self.callbacks,
            *(self.selfplay.opponents if self.selfplay else ()),
        )

    @property
    def env_inputs(self) -> list[Any]:
        return [*super().env_inputs, self.eval.env_args]

    @property
    def evaluates_elsewhere(self) -> bool:
        """Whether evaluation has another env than training, or other arguments."""
        return bool(self.eval.env_args) or self.eval.env not in (None, self.env)

    def for_acting(self) -> Self:
        """These settings without `training_code`, and without the runs that they started from."""
        named = {
            name: policy.model_copy(
                update={
                    "init_from": None,
                    "algo": {k: x for k, x in policy.algo.items() if x not in self.training_code},
                }
            )
            for name, policy in self.named_policies.items()
        }
        return self.model_copy(update={"algo": self.algo.for_acting(), "policies": named or self.policies})

    def for_evaluation(self) -> Self:
        """These settings with the evaluation's env and arguments as `env` and `env_args`."""
        env = self.eval.env or self.env
        arguments = {**(self.env_args if env == self.env else {}), **self.eval.env_args}
        plain = self.eval.model_copy(update={"env": None, "env_args": {}})
        return self.model_copy(update={"env": env, "env_args": arguments, "eval": plain})

    @property
    def schedule_code(self) -> list[str]:
        """The schedules that were given as Python functions."""
        own = (pair for policy in self.named_policies.values() for pair in policy.overrides.items())
        texts = (getattr(value, "text", value) for _, value in (*self.algo, *(self.replay or ()), *own))
        return [text for text in texts if isinstance(text, str) and text.startswith(FUNCTION_PREFIX)]

    @property
    def smallest_capacity(self) -> int:
        """The smallest replay buffer that always holds one whole window for every env."""
        algo = self.algo
        return self.envs * algo.min_rows_per_env if isinstance(algo, OffPolicySettings) else 0

    @property
    def learners_on_cluster(self) -> bool:
        """Whether the learners besides the trainer are on other nodes. They are not if `device` lists enough GPUs."""
        return bool(self.cluster) and (self.learners or 1) > self.device.count(",") + 1

    @property
    def workers_on_cluster(self) -> bool:
        """A cluster that is there for the learners gets workers only if they are asked for."""
        asked = self.workers or (self.workers is None and self.env_gpu_memory)
        return bool(self.cluster) and bool(asked or not self.learners_on_cluster)

    @property
    def busy_cores(self) -> int:
        """The cores that a search reserves for this run."""
        return max(self.threads or 1, self.workers or 0, self.learners or 1)

    @property
    def inline(self) -> bool:
        """Whether envs step in the trainer, whatever probing them finds."""
        return self.workers == 0 or (self.workers is None and not self.supervise and not self.cluster)

    @property
    def needs_workers(self) -> bool:
        """Whether envs step in workers, whatever probing them finds."""
        return not self.inline and bool(self.workers or self.workers_on_cluster or self.env_gpu_memory)

    @property
    def has_actors(self) -> bool:
        """Whether workers run the policy as well as the envs."""
        return self.algo.abilities.actors

    @property
    def skips_damaged_replay(self) -> bool:
        return self.replay is not None and self.replay.skip_damaged

    @property
    def tunable_keys(self) -> set[str]:
        """The keys of the floats that may change while a run trains."""
        groups = {"algo": self.algo, "replay": self.replay}
        return {f"{prefix}.{name}" for prefix, group in groups.items() if group for name in tunable_floats(group)}

    @property
    def seed_list(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    def require_seed(self, seed: int | None, run: object) -> int:
        """`seed`, or by default the first, if the stored `run` that has these settings has it."""
        if seed is not None and seed not in self.seed_list:
            raise InputError(f"{run} has no seed {seed!r}. Its seeds are {list(self.seed_list)}.", code="no_such_seed")
        return self.seed if seed is None else seed

    def as_dict(self) -> dict[str, Any]:
        """The settings as plain data, which reads back to the same settings."""
        data = self.model_dump(
            mode="json", exclude={name for name in ("replay", "selfplay") if not getattr(self, name)}
        )
        for name, group in (("algo", self.algo), ("replay", self.replay)):
            data |= {name: dump_group(group)} if group else {}
        return data
