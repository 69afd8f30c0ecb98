"""Runs the real env briefly, to find its spaces, a copy's memory, a step's time and how its observations compress.

It never has more copies alive than `envs`.
"""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from time import perf_counter
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from snugrl.algorithms.traits import EnvTraits
from snugrl.config.references import Source, UserCode
from snugrl.config.settings import EnvSettings, Settings
from snugrl.envs.evaluation_env import EvalEnv, probe_eval_env
from snugrl.envs.factory import build_env
from snugrl.envs.goals import GoalFacts, examine_goals, has_goal_keys, is_goal_env
from snugrl.envs.host_env import HostEnv
from snugrl.envs.host_vector import NEXT_STEP, HostVector
from snugrl.envs.importing import read_imported
from snugrl.envs.jax_game import HostedJaxGame, JaxGame
from snugrl.envs.rng_isolation import env_clock
from snugrl.envs.spec import Spec
from snugrl.envs.step import step_columns
from snugrl.envs.vector.base import VectorEnv, step_envs
from snugrl.envs.vector.env_calls import closing_env, env_call, open_envs
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.envs.vector.native import vector_env_over
from snugrl.envs.vector.validation import require_constant, require_separate
from snugrl.errors import InputError
from snugrl.replay import storage_modes
from snugrl.replay.dataset import Dataset
from snugrl.replay.dataset_store import survey_dataset
from snugrl.replay.frame_stacks import MAX_STACK_DEPTH, FrameStack
from snugrl.replay.layout import allocate, columns_of
from snugrl.seeding import reset_seed
from snugrl.system import compile_cache, heartbeat
from snugrl.system.cuda import confirm_visible_gpu
from snugrl.system.heartbeat import Heartbeat
from snugrl.system.limits import free_memory
from snugrl.system.pages import CopyCost, Pages, copy_cost
from snugrl.system.usage import private_and_shared, release_freed_memory, reset_peak_rss, tree_pss, tree_rss

if TYPE_CHECKING:
    from snugrl.envs.jax_env import JaxEnv

SAME_OBS_NOTE = (
    "The seats get the same observation. Under selfplay.tell_seats=auto each gets inputs of its own, "
    "and policy.act takes the player."
)
_TICKS = 20
_SECONDS = 0.5
_LONG_EPISODE = 200
_TICK_OVERHEAD_SECONDS = 35e-6
_MAX_COPIES = 16
_MEASURABLE_BYTES = 16 * 2**20
_WORTH_SHARING = 2**20
_SLOW_BUILD = 5.0
_SAMPLE_TICKS = 512
_SAMPLE_BYTES = 16 * 2**20
_SAMPLE_SECONDS = 3.0


class VectorFacts(NamedTuple):
    """What the planner knows of an env that is a vector env itself."""

    num_envs: int | None
    """If it sets its own size."""
    replays: bool
    """Whether a resumed run can play its episodes again."""
    queues: bool
    """Whether its rows pass through a RowQueue."""
    is_live: bool

    @classmethod
    def of(cls, env: HostVector) -> VectorFacts:
        queues = env.mode != NEXT_STEP and not env.replays
        return cls(None if env.resizable else env.num_envs, env.replays, queues, not env.owns_env)


@dataclass(frozen=True)
class Probe:
    """What the planner knows of an env."""

    spec: Spec
    jax_env: JaxEnv | None = None
    copy_bytes: int = 0
    """What each copy of a host env adds to the memory, with any processes that it starts."""
    old_api: bool = False
    survey: Callable[[], storage_modes.DataSample] = storage_modes.DataSample
    """Samples observations. For a JAX env that compiles, so call it only if the replay buffer may be on the host."""
    step_seconds: float = 0.0
    """What each copy of a host env adds to the time of a tick."""
    threaded: bool = False
    """Whether copies step in parallel on threads of their own."""
    same_obs_for_seats: bool = False
    """Whether all seats of a game get the same observation."""
    worker_bytes: int = 0
    """What a worker holds besides its envs, if the probe ran in one."""
    library_bytes: int = 0
    """The libraries that all workers share."""
    import_bytes: int = 0
    """The most that the env's libraries would add to a trainer that stepped it."""
    shared_bytes: int = 0
    """Files that all copies map, and so hold once between them."""
    forked_bytes: int = 0
    """What the copies' forks may keep of the process that built them, once for each such process."""
    imported: Mapping[str, Source] = field(default_factory=dict)
    """The user's modules that its worker imported, beyond those that the run was known to need."""
    elsewhere: EvalEnv | None = None
    """The env of evaluations, if it is another."""
    vector: VectorFacts | None = None
    jax_game: JaxGame | None = None
    """The game behind a host env, if self-play can compile it in."""
    goals: GoalFacts | None = None
    """If it is a goal env."""
    dataset: Dataset | None = None
    """The run's `data`."""

    @property
    def eval_env(self) -> EvalEnv:
        return self.elsewhere or EvalEnv(self.spec, self.jax_env)

    @property
    def traits(self) -> EnvTraits:
        num_envs = self.vector.num_envs if self.vector else None
        return EnvTraits.of(
            self.spec, jax=bool(self.jax_env or self.jax_game), goals=bool(self.goals), num_envs=num_envs
        )


@dataclass(frozen=True)
class ProbeService:
    """The probe as a worker's service, for an env that must not step in the trainer."""

    settings: Settings
    code: UserCode
    stacks: Mapping[str, FrameStack] | None
    workers: int
    """The number of workers, as far as it is known yet."""

    @contextmanager
    def open(self, beat: Heartbeat, _: object) -> Iterator[SimpleNamespace]:
        yield SimpleNamespace(probe=partial(self._probe, beat))

    def _probe(self, beat: Heartbeat) -> Probe:
        settings = self.settings
        # A second copy needs a second share of the GPU, which the plan has not found room for yet.
        copies = 1 if settings.env_gpu_memory else settings.envs
        probe = probe_env(settings, self.code, copies, beat, survey=bool(settings.replay), stacks=self.stacks)
        if probe.jax_env:
            raise InputError(
                f"{settings.env} is a JAX env, which steps inside the trainer's programs and on its device. "
                "Leave out workers, cluster and env_gpu_memory.",
                code="jax_env_in_workers",
            )
        probe = with_eval_env(probe, settings, self.code, beat)
        if probe.vector or probe.eval_env.is_vector:
            raise InputError(
                f"{settings.env if probe.vector else settings.eval.env} is a vector env, which steps its copies "
                "itself and stays in the trainer. Use workers=0, and no cluster.",
                code="vector_env_in_workers",
            )
        probe = replace(probe, jax_game=None, imported={} if settings.cluster else read_imported())
        # Before any actor's JAX, whose files the trainer maps too, and is counted for.
        working, (imports, shared) = 0, private_and_shared()
        if settings.has_actors:
            from snugrl.training.actor import compile_actor
            from snugrl.training.train_spec import TrainSpec

            train_spec = TrainSpec(settings, probe.spec, code=self.code)
            sizes = {settings.envs // self.workers, -(-settings.envs // self.workers)}
            working = max(compile_actor(train_spec, size).working_bytes for size in sizes)
        # Actors find their programs in the cache, and so never hold what compiling them took here.
        if not settings.has_actors or compile_cache.is_writable():
            release_freed_memory()
        own = private_and_shared()[0]
        return replace(probe, worker_bytes=own + working, library_bytes=shared, import_bytes=imports + shared)


def probe_env(
    settings: EnvSettings,
    code: UserCode,
    copies: int,
    beat: Heartbeat,
    *,
    survey: bool = False,
    stacks: Mapping[str, FrameStack] | None = None,
) -> Probe:
    """Builds and steps the env. With `survey` it samples observations, under the frame `stacks` of a stored run."""
    before, pages, began = _settled_rss(), Pages.now() if copies == 1 else Pages(), perf_counter()
    with env_call(beat, heartbeat.BUILD, 0):
        env = build_env(settings, code, 0)
    if not isinstance(env, HostEnv):
        return Probe(env.spec, env, survey=cache(partial(_sample_jax_data, env, stacks)))
    if isinstance(env, HostVector):
        probe = _probe_vector_env(env, beat, survey, stacks)
        del env
        return replace(probe, copy_bytes=_bytes_per_env(settings, code, probe, copies, beat))
    with closing_env(env, beat, 0):
        with env_call(beat, heartbeat.RESET, 0):
            _, info = env.reset(reset_seed(0, "probe", 0, 0))
        spec = env.spec(info)
        tell = settings.selfplay.tell_seats if isinstance(settings, Settings) and settings.selfplay else False
        same_obs_for_seats = (
            spec.players is not None
            and not (tell or settings.has_own_policies)
            and _seats_see_the_same(InlineVectorEnv([env], spec, beat), spec)
        )
        if spec.players and (same_obs_for_seats if tell is None else tell):
            spec = Spec.of_game(replace(spec.players, apart=True), spec.max_steps, spec.rules)
        if spec.players and settings.has_own_policies:
            spec = Spec.of_game(replace(spec.players, by_seat=True), spec.max_steps, spec.rules)
        step_seconds = _without_overhead(_time_steps(InlineVectorEnv([env], spec, beat), spec))
        threaded = env.begin_step is not None
        cost, old_api = CopyCost(max(0, tree_rss(os.getpid()) - before)), env.old_api
        slow = perf_counter() - began > _SLOW_BUILD
        if slow and pages.rss:
            cost = copy_cost(pages, one_copy := Pages.now(), one_copy, 1)
        goals = examine_goals(env, InlineVectorEnv([env], spec, beat), spec) if has_goal_keys(spec) else None
        data_sample = (
            _sample_data(InlineVectorEnv([env], spec, beat), spec, stacks) if survey else storage_modes.DataSample()
        )
    jax_game = env.jax_game if isinstance(env, HostedJaxGame) else None
    del env
    # That figure includes the env's imports, which are paid once. Measure again unless building is slow.
    if not slow or copies > 1:
        cost = _copy_cost(settings, code, spec, copies, beat)
    if not slow:
        require_constant(settings, code, spec, beat)
    if not slow and copies > 1:
        # A simulator that allows one copy a process is right with a worker for each.
        alone = isinstance(settings, Settings) and settings.workers == settings.envs and not settings.eval.every
        require_separate(settings, code, spec, beat, together=not alone and 2 * cost.each < free_memory().amount)
    if cost.shared and settings.supervise:
        reset_peak_rss()  # It has counted a file once for each mapping.
    confirm_visible_gpu()
    probe = Probe(
        spec, None, cost.each, old_api, partial(replace, data_sample), step_seconds, threaded, same_obs_for_seats
    )
    return replace(probe, shared_bytes=cost.shared, forked_bytes=cost.forked, jax_game=jax_game, goals=goals)


def _probe_vector_env(env: HostVector, beat: Heartbeat, survey: bool, stacks: Mapping[str, FrameStack] | None) -> Probe:
    with closing_env(env, beat, 0):
        with env_call(beat, heartbeat.RESET, 0):
            _, info = env.reset(reset_seed(0, "probe", 0, 0))
        spec = env.spec(info)
        first = vector_env_over([env], spec, beat, 1)
        sample = _sample_data(first, spec, stacks) if survey else storage_modes.DataSample()
        goals = examine_goals(env, first, spec)
    return Probe(spec, survey=partial(replace, sample), vector=VectorFacts.of(env), goals=goals)


def _bytes_per_env(settings: EnvSettings, code: UserCode, probe: Probe, wanted: int, beat: Heartbeat) -> int:
    """Of a vector env, measured at its real size unless a smaller one shows that this would not fit."""
    assert probe.vector is not None

    def measure(count: int) -> int:
        release_freed_memory()
        before = tree_pss(os.getpid())
        with open_envs(settings, code, range(count), beat) as envs:
            _time_steps(vector_env_over(envs, probe.spec, beat, count), probe.spec)
            release_freed_memory()
            return max(0, tree_pss(os.getpid()) - before) // count

    wanted = probe.vector.num_envs or wanted
    count = probe.vector.num_envs or min(wanted, max(_MAX_COPIES, wanted // _MAX_COPIES))
    each = measure(count)
    return measure(wanted) if count < wanted and each * wanted < free_memory().amount else each


def read_traits(settings: EnvSettings, code: UserCode, beat: Heartbeat) -> EnvTraits:
    """Builds and resets one copy of the env, and measures nothing."""
    with env_call(beat, heartbeat.BUILD, 0):
        env = build_env(settings, code, 0)
    if not isinstance(env, HostEnv):
        return EnvTraits.of(env.spec, jax=True)
    with closing_env(env, beat, 0), env_call(beat, heartbeat.RESET, 0):
        spec = env.spec(env.reset(reset_seed(0, "probe", 0, 0))[1])
        size = VectorFacts.of(env).num_envs if isinstance(env, HostVector) else None
        return EnvTraits.of(spec, jax=isinstance(env, HostedJaxGame), goals=is_goal_env(env, spec), num_envs=size)


def with_eval_env(probe: Probe, settings: Settings, code: UserCode, beat: Heartbeat) -> Probe:
    """The probe of a run, with the env of its evaluations."""
    if not (settings.evaluates_elsewhere and settings.eval.episodes):
        return probe
    found = probe_eval_env(settings, code, probe.spec, beat)
    if bool(found.jax_env) != bool(probe.jax_env) and not settings.algo.abilities.offline:
        raise InputError(
            f"Only one of {settings.env} and eval.env={settings.eval.env} is a JAX env, and a run needs both or "
            "neither. Leave out eval.env, and afterwards use `snugrl eval DIR env=...`.",
            code="eval_env_mismatch",
        )
    return replace(probe, elsewhere=found)


def with_dataset(probe: Probe | None, settings: Settings) -> Probe:
    """The probe of a run that has `data`. Without an env, the spaces are the dataset's."""
    assert settings.data is not None
    dataset, abilities = Dataset.open(settings.data), settings.algo.abilities
    if probe and not probe.spec.group:
        dataset.require_fit(probe.spec, settings.env, needs_masks=not abilities.offline)
    probe = replace(probe or Probe(dataset.spec), dataset=dataset)
    if not abilities.offline or probe.spec.group:
        return probe
    return replace(probe, survey=partial(replace, survey_dataset(dataset, probe.spec)))


def _seats_see_the_same(vector_env: VectorEnv, spec: Spec) -> bool:
    """Whether each later seat of a round gets the observation that the seat before it got."""
    vector_env.start(0, "probe")
    rng, step, same = np.random.default_rng(0), vector_env.current, []
    for _ in range(_TICKS):
        mover, obs = step.mover[0], {name: array.copy() for name, array in step.obs.items()}
        step_envs(vector_env, spec.random_action(rng, step))
        if not step.first[0] and not step.last[0] and step.mover[0] > mover >= 0:
            same.append(all(np.array_equal(obs[name], array) for name, array in step.obs.items()))
    return bool(same) and all(same)


def _sample_jax_data(env: JaxEnv, stacks: Mapping[str, FrameStack] | None) -> storage_modes.DataSample:
    from snugrl.envs.vector.jax_vector import JaxVectorEnv

    return _sample_data(JaxVectorEnv(env, 1), env.spec, stacks)


def _sample_data(
    vector_env: VectorEnv, spec: Spec, stacks: Mapping[str, FrameStack] | None
) -> storage_modes.DataSample:
    current = step_columns(vector_env.current)
    large = {
        name: column
        for name, column in columns_of(current, 1).items()
        if column.nbytes >= storage_modes.MIN_CHUNKED_BYTES
    }
    if not large:
        return storage_modes.DataSample()
    ticks = min(_SAMPLE_TICKS, max(MAX_STACK_DEPTH, _SAMPLE_BYTES // sum(column.nbytes for column in large.values())))
    sample = allocate(columns_of({name: current[name] for name in (*large, "first")}), np.zeros, ticks)
    vector_env.start(0, "probe")
    rng, deadline = np.random.default_rng(0), perf_counter() + _SAMPLE_SECONDS
    for tick in range(ticks):
        for name, column in sample.items():
            column[tick] = current[name]
        if tick >= 7 and perf_counter() > deadline:
            break
        step_envs(vector_env, spec.random_action(rng, vector_env.current))
    return storage_modes.measure_sample(large, {name: column[: tick + 1] for name, column in sample.items()}, stacks)


def _copy_cost(settings: EnvSettings, code: UserCode, spec: Spec, wanted: int, beat: Heartbeat) -> CopyCost:
    """Builds copies until they add up to something that can be measured."""
    # The error of one reading is multiplied by the copies that are not built, so thousands get a larger sample.
    max_copies = min(wanted, max(_MAX_COPIES, wanted // _MAX_COPIES))
    seconds = _SECONDS if max_copies <= _MAX_COPIES else _SAMPLE_SECONDS
    release_freed_memory()
    pid, no_copies, before, deadline = os.getpid(), Pages.now(), _settled_rss(), perf_counter() + seconds
    with ExitStack() as stack:

        def add_copies(built: int, grown: Callable[[], int], limit: int) -> int:
            while built < limit:
                copy = stack.enter_context(open_envs(settings, code, range(built, built + 1), beat))
                _time_steps(InlineVectorEnv(copy, spec, beat), spec)
                built += 1
                if grown() > _MEASURABLE_BYTES or perf_counter() > deadline:
                    break
            if wanted > _MAX_COPIES:
                release_freed_memory()
            return built

        def rss_grown() -> int:
            return max(0, tree_rss(pid) - before)

        copies, first = add_copies(0, rss_grown, 1), rss_grown()
        one_copy = Pages.now() if first > _WORTH_SHARING else no_copies
        if first - (one_copy.anonymous - no_copies.anonymous) < _WORTH_SHARING + first // 20 or not no_copies.rss:
            if first <= _MEASURABLE_BYTES and perf_counter() <= deadline:
                copies = add_copies(1, rss_grown, max_copies)
            return CopyCost(rss_grown() // copies)
        # Only further copies tell which of these pages they share.
        baseline = tree_pss(pid)
        copies = add_copies(1, lambda: tree_pss(pid) - baseline, max_copies if first < free_memory().amount else 1)
        return copy_cost(no_copies, one_copy, Pages.now(), copies)


def _time_steps(vector_env: VectorEnv, spec: Spec) -> float:
    """Returns the seconds of a typical tick, with its share of a reset."""
    rng, began = np.random.default_rng(0), env_clock()
    vector_env.start(0, "probe")
    resets, steps = [env_clock() - began], list[float]()
    while not steps or (len(steps) + len(resets) <= _TICKS and sum(steps + resets[1:]) < _SECONDS):
        action, kind = spec.random_action(rng, vector_env.current), resets if vector_env.current.last[0] else steps
        began = env_clock()
        step_envs(vector_env, action)
        kind.append(env_clock() - began)
    length = len(steps) / len(vector_env.finished) if vector_env.finished else spec.max_steps or _LONG_EPISODE
    # Medians, since one interruption would outweigh all the steps of a quick env.
    return statistics.median(steps) + statistics.median_low(resets) / length


def _without_overhead(tick_seconds: float) -> float:
    """What each copy adds to a tick, given a tick of one copy. The rest is paid once, however many copies there are.

    That overhead was measured on classic control and MuJoCo envs, against a tick of 32 copies. On a quicker machine it
    is less, and for an env as small as CartPole it is two thirds of the tick, so no more than that is taken off.
    """
    return max(tick_seconds / 3, tick_seconds - _TICK_OVERHEAD_SECONDS)


def _settled_rss() -> int:
    """The RSS of this process and its children, after freed memory is released."""
    release_freed_memory()
    return tree_rss(os.getpid())
