"""Estimates a run's peak memory and disk use, item by item, from shapes, the compiler's figures and measurements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from snugrl.algorithms.base import Replay
from snugrl.algorithms.policies.learner import POOL_KEY, REPLAY_PREFIX
from snugrl.compiling import tree_bytes
from snugrl.config.references import POOL
from snugrl.config.settings import Settings
from snugrl.config.units import format_size
from snugrl.envs.vector.action_log import ActionLog
from snugrl.envs.vector.jax_vector import batch_shapes
from snugrl.envs.vector.state import shared_bytes
from snugrl.replay import hindsight
from snugrl.replay.storage_modes import Footprint
from snugrl.resources.budget import PARENT_BYTES, Resources, logger_bytes
from snugrl.resources.probe import Probe
from snugrl.resources.storage import replay_detail
from snugrl.resources.workers import WorkerPlacement, extra_eval_envs, place_workers
from snugrl.runs.plan import ENV_GRANTS_ITEM, UNIFIED_ITEM, Item, Where
from snugrl.system.machine import Gpu
from snugrl.training.evaluation import evaluation_envs
from snugrl.training.row_queue import QUEUE_ROWS
from snugrl.training.selfplay.league import RETIRED_OPPONENTS
from snugrl.training.train_spec import TrainSpec

# Running touches code pages, thread stacks and allocator slack that compiling did not.
_RUNTIME_BYTES = 40 * 2**20
RUNTIME_SHARE = 0.02
_CUDA_ON_HOST = 512 * 2**20
_CUDA_LIBRARIES = 384 * 2**20  # A trainer that has started on a GPU holds about so much more.
_WORKER_RUNTIME_BYTES = 4 * 2**20
# What the GPU allocator loses to fragmentation, and what the compiler's autotuning takes.
_ALLOCATOR_BYTES = 128 * 2**20
_ALLOCATOR_SHARE = 0.05
_LOG_BYTES = 2**20
_SNAPSHOT_BYTES = 16 * 2**10
_SHARED_ITEM = "shared files"
_LOADING_COPIES = 6  # An episode may be read as float64, and is then checked and converted.


class Measured(NamedTuple):
    """The sizes, in bytes, that are known only after compiling. Zero stands for one that is not known yet."""

    process: int
    """The trainer's memory once it has compiled and released what it could."""
    compile_peak: int = 0
    training: int = 0
    """The training program's temporaries, for each seed."""
    evaluation: int = 0


class Estimate(NamedTuple):
    """What a run needs, with one choice of loop, workers, replay storage and wave width."""

    items: list[Item]
    disk_bytes: int
    replay: Footprint | None
    """The storage mode and size of a replay buffer on the host."""
    placements: Sequence[WorkerPlacement]
    gpu_bytes: Mapping[Gpu, int]
    worker_bytes: int
    """The largest worker, with its envs."""
    width: int
    """The number of seeds that each trainer trains at once."""
    trainer_bytes: int
    min_capacity: int
    """The smallest replay buffer that the algorithm can sample from."""
    learner_bytes: int
    """The host memory of a learner that is a process of its own."""

    def total(self, where: str) -> int:
        return sum(item.bytes for item in self.items if item.where == where)

    def bytes_of(self, name: str) -> int:
        return sum(item.bytes for item in self.items if item.name == name)


class _Items(list[Item]):
    """The items of an estimate, as they are added. Empty ones are left out."""

    def __init__(self, width: int, seeds: int, resources: Resources, envs: int) -> None:
        self._width, self._seeds = width, seeds
        self._device: Where = "gpu" if resources.gpu else "host"
        self._learners, self._shares_envs = resources.learners, envs % resources.learners == 0
        self._copies = 1 if resources.gpu else resources.local_learners
        """A GPU's items are those of one, and the host holds those of all the trainer's CPU devices."""
        self.per_learner = 0

    def add_per_learner(self, name: str, size: int, detail: str, *, by_env: bool = False) -> None:
        """What each learner holds all of, or with `by_env` its own envs' part of."""
        split = by_env and self._shares_envs
        size = -(-size // self._learners) if split else size
        if self._learners > 1:
            detail += f", {'split among' if split else 'on each of'} {self._learners} learners"
        self.per_learner += max(0, size)
        self.add_per_seed(name, self._device, self._copies * size, detail)

    def add(self, name: str, where: Where, size: int, detail: str) -> None:
        if size > 0:
            self.append(Item(name=name, where=where, bytes=size, detail=detail))

    def add_per_seed(self, name: str, where: Where, size: int, detail: str) -> None:
        if self._width > 1:
            detail = f"{self._width} seeds x {format_size(size)}: {detail}"
        elif self._seeds > 1:
            detail = f"a seed at a time: {detail}"
        if size > 0:
            self.append(Item(name=name, where=where, bytes=self._width * size, bytes_per_seed=size, detail=detail))

    def total(self, where: Where) -> int:
        return sum(item.bytes for item in self if item.where == where)


class _EnvBytes(NamedTuple):
    """What the rest of an estimate needs to know of the envs' items."""

    state: int
    """What a checkpoint stores of the envs."""
    largest_worker: int = 0
    in_workers: int = 0
    """The part of the item `envs` that is in workers, and not in the trainer."""


def estimate(
    train_spec: TrainSpec,
    probe: Probe,
    resources: Resources,
    workers: int,
    measured: Measured,
    replay: Footprint | None,
    width: int = 1,
) -> Estimate:
    """Itemises one trainer, multiplies by the trainers, and then adds the processes that they share."""
    settings, layout, fused = train_spec.settings, train_spec.layout, train_spec.fused
    device: Where = "gpu" if resources.gpu else "host"
    items = _Items(width, settings.seeds, resources, settings.envs)

    imports = probe.import_bytes if settings.workers == 0 else 0
    items.add("trainer", "host", measured.process + imports, "Python, JAX and the compiled programs")
    if resources.gpu:
        on_host = _CUDA_ON_HOST * resources.local_learners + _CUDA_LIBRARIES * bool(resources.elsewhere)
        items.add("CUDA", "host", on_host, "pinned buffers, and kernels that load when first used")
        items.add("CUDA", "gpu", resources.gpu_overhead, "the driver's context and kernels")
    learner = tree_bytes(train_spec.state) + 2 * tree_bytes(train_spec.carry)
    parts = train_spec.state if train_spec.policies else {}
    buffers = tree_bytes([part for name, part in parts.items() if name.startswith(REPLAY_PREFIX)])
    pool = tree_bytes(parts.get(POOL_KEY))
    items.add_per_learner("learner", learner - buffers - pool, "weights and optimiser state")
    items.add_per_learner("replay", buffers, "a buffer for each off-policy policy")
    items.add_per_learner("opponents", pool, "the opponent pool")
    name, size = "replay" if settings.replay else "rollout", replay.memory if replay else layout.total_bytes
    detail, priorities = replay_detail(train_spec.stored_layout, replay), layout.tree_bytes * (resources.learners > 1)
    if fused:
        items.add_per_learner(name, size - priorities, detail, by_env=bool(settings.replay))
        items.add_per_learner("priorities", priorities, "the sum tree")
    else:
        items.add_per_seed(name, "host", size, detail)
    if settings.replay and settings.replay.her:
        index, copy = train_spec.stored_layout.rows * hindsight.ROW_BYTES, probe.import_bytes + probe.copy_bytes
        items.add(
            "hindsight", "host", index + copy * bool(workers), "where episodes end, and any env to ask for rewards"
        )
    if dataset := train_spec.dataset:
        items.add("loading", "host", _LOADING_COPIES * max(dataset.lengths) * layout.row_bytes, "the longest episode")
    if jax_env := train_spec.fused_env or probe.jax_env:
        shapes = batch_shapes(jax_env, settings.envs)
        envs, pool = _EnvBytes(tree_bytes(shapes)), tree_bytes(shapes.pool) if probe.jax_game else 0
        size = envs.state - pool
        detail, resets = f"{settings.envs:,} x {format_size(size // settings.envs)}", tree_bytes(shapes.pool) - pool
        if fused and resources.learners > 1:
            items.add_per_learner("envs", size - resets, detail, by_env=True)
            items.add_per_learner("envs", resets, "their first states")
        else:
            items.add_per_seed("envs", device, size, detail)
        items.add_per_learner("opponents", pool, "the opponent pool")
    else:
        envs = _add_host_envs(items, train_spec, probe, workers)

    # The fused loop builds its rollout among its temporaries. The host loop's batch is copied to a GPU.
    if fused:
        temporaries = measured.training - (0 if settings.replay else layout.total_bytes)
    else:
        batch = tree_bytes(train_spec.batch) * (1 + train_spec.samples_ahead)
        temporaries = measured.training + (batch if resources.gpu or resources.learners > 1 else 0)
        items.add("batch", "host", batch if settings.replay else 0, "samples gathered from the replay buffer")
    items.add_per_learner("temporaries", temporaries, "of one update, from the compiler")
    items.add("opponents", device, *_opponents(train_spec))
    items.add("evaluation", device, measured.evaluation, "")
    shard = replay.shard_bytes if replay else layout.shard_ticks * layout.envs * layout.row_bytes
    items.add("checkpoint", "host", learner + 2 * envs.state + 3 * shard, "buffers for saving and resuming")

    runtime = _RUNTIME_BYTES + int(RUNTIME_SHARE * items.total("host"))
    items.add("runtime", "host", runtime, "threads and allocator slack")
    items.add("compiling", "host", measured.compile_peak - items.total("host"), "how far it peaks above training")
    if resources.gpu:
        slack = _ALLOCATOR_BYTES + int(_ALLOCATOR_SHARE * (items.total("gpu") - resources.gpu_overhead))
        items.add("allocator", "gpu", slack, "fragmentation, and autotuning")
    if settings.gpu_memory and resources.gpu_cap:
        items.add("spare", "gpu", resources.gpu_cap - items.total("gpu"), "the rest of gpu_memory")

    placements, gpu_bytes = place_workers(settings, probe, resources, workers, items.total("gpu"))
    granted = gpu_bytes.total() - len(resources.gpus) * items.total("gpu")
    outside = ("workers", "compiling", _SHARED_ITEM)
    trainer = sum(item.bytes for item in items if item.where == "host" and item.name not in outside)
    trainer += (0 if workers else probe.shared_bytes) - envs.in_workers
    items[:] = [_for_each_trainer(item, resources.trainers) for item in items]
    items.add(ENV_GRANTS_ITEM, "gpu", granted, "env_gpu_memory for each copy")
    unified = sum(size for gpu, size in gpu_bytes.items() if gpu.unified)
    items.add(UNIFIED_ITEM, "host", unified, "the GPU has no memory of its own")
    items.add("loggers", "host", sum(map(logger_bytes, settings.loggers)), "a process for each")
    items.add("parent", "host", PARENT_BYTES if settings.supervise else 0, "signals, deadlines and the display")
    disk, data = _disk_bytes(train_spec, replay, learner + envs.state, resources.trainers), train_spec.algorithm.data
    min_capacity = settings.envs * data.min_rows_per_env if isinstance(data, Replay) else 0
    remote = measured.process + _RUNTIME_BYTES + (_CUDA_ON_HOST if resources.gpu else items.per_learner)
    sizes = envs.largest_worker, width, trainer, min_capacity, max(remote, measured.compile_peak)
    return Estimate(list(items), disk, replay, placements, gpu_bytes, *sizes)


def _add_host_envs(items: _Items, train_spec: TrainSpec, probe: Probe, workers: int) -> _EnvBytes:
    """Adds the items for envs that step on the host: their copies, their workers, and the transport to those."""
    settings, extra = train_spec.settings, extra_eval_envs(train_spec.settings, probe)
    per_env, eval_envs = _vector_env_bytes(train_spec, settings.envs), evaluation_envs(settings, jax_env=False)
    state = per_env * settings.envs
    vector_envs = state + _vector_env_bytes(train_spec, eval_envs) * eval_envs * (2 if workers else 1)
    if probe.vector:
        extra = extra and (probe.vector.num_envs or extra)
    if probe.vector and not probe.vector.replays:
        per_env = train_spec.layout.row_bytes
        queue = QUEUE_ROWS * (per_env * settings.envs + tree_bytes(train_spec.carry)) * probe.vector.queues
        state = per_env * settings.envs
        vector_envs = queue + 4 * state
    copy = probe.copy_bytes + (per_env if workers else 0)
    copies = 0 if settings.workers_on_cluster else (settings.envs + extra) * copy
    if settings.workers_on_cluster:
        items.add("envs", "host", vector_envs, "their actions")
    else:
        count = f"{settings.envs:,}" + (f" and {extra:,} for evaluation," if extra else "")
        items.add("envs", "host", vector_envs + copies, f"{count} x {format_size(copy + per_env)}")
        items.add(_SHARED_ITEM, "host", probe.shared_bytes, "files that every copy of the env maps")
        items.add("forks", "host", 0 if workers else probe.forked_bytes, "what the env's forks keep of the trainer")
    if not workers:
        return _EnvBytes(state)
    envs_each = -(-settings.envs // workers)
    worker = _worker_bytes(train_spec, probe, envs_each)
    size = 0 if settings.workers_on_cluster else workers * worker + probe.library_bytes
    items.add("workers", "host", size, f"{workers:,} x {format_size(worker)}, without their envs")
    items.add("transport", "host", *_transport(train_spec, workers))
    largest = worker + probe.library_bytes + probe.shared_bytes + envs_each * (2 if extra else 1) * copy
    return _EnvBytes(state, largest, copies)


def _vector_env_bytes(train_spec: TrainSpec, envs: int) -> int:
    """What a vector env of this size keeps for each env: its step, and its actions to replay on resume."""
    return ActionLog.rows(train_spec.spec, envs) * ActionLog.row_bytes(train_spec.spec) + train_spec.layout.row_bytes


def _opponents(train_spec: TrainSpec) -> tuple[int, str]:
    """The size and detail of self-play's opponents. Saved runs are already loaded when the trainer is measured."""
    selfplay, players, policy = train_spec.settings.selfplay, train_spec.spec.players, tree_bytes(train_spec.weights)
    if not selfplay or not players:
        return 0, ""
    pool = selfplay.pool_size if selfplay.opponents.get(POOL) and not train_spec.fused else 0
    hidden_states = 3 * len(players.agents) * tree_bytes(train_spec.carry) + 3 * tree_bytes(train_spec.step)
    # Besides the pool and those that have left it: an opponent in evaluation, and one that is being read.
    size = (pool + RETIRED_OPPONENTS + 3) * policy + hidden_states
    return size, f"a pool of {pool:,} x {format_size(policy)}" if pool else "in evaluation"


def _snapshots(settings: Settings) -> int:
    """The number of self-play snapshots that a seed writes."""
    if not settings.selfplay:
        return 0
    pooled = settings.selfplay.snapshot_every if settings.selfplay.opponents.get(POOL) else None
    return sum(settings.steps // every + 1 for every in (pooled, settings.eval.every or settings.steps) if every)


def _for_each_trainer(item: Item, trainers: int) -> Item:
    """A host item, multiplied by the number of trainers. A GPU item stays that of one GPU."""
    if trainers == 1 or item.where == "gpu" or item.name == _SHARED_ITEM:
        return item
    return item.model_copy(update={"bytes": trainers * item.bytes, "detail": f"{trainers} trainers: {item.detail}"})


def _worker_bytes(train_spec: TrainSpec, probe: Probe, envs: int) -> int:
    size = probe.worker_bytes + probe.forked_bytes + _WORKER_RUNTIME_BYTES + shared_bytes(probe.spec, envs)
    if train_spec.settings.has_actors:
        # Weights and rollouts are each held as arrays, as a message, and once more in between.
        rollout = train_spec.layout.total_bytes * envs // train_spec.settings.envs
        size += _RUNTIME_BYTES + 3 * (tree_bytes(train_spec.weights) + rollout)
    return size


def _transport(train_spec: TrainSpec, workers: int) -> tuple[int, str]:
    settings, steps = train_spec.settings, shared_bytes(train_spec.spec, train_spec.settings.envs)
    if not settings.has_actors:
        return steps * (3 if settings.workers_on_cluster else 1), "one step of every env"
    weights, rollouts, lag = tree_bytes(train_spec.weights), train_spec.layout.total_bytes, settings.algo.actor_lag
    return steps + (lag + 3) * rollouts + (lag + 1 + workers) * weights, "rollouts and weights in transit"


def _disk_bytes(train_spec: TrainSpec, replay: Footprint | None, state_bytes: int, trainers: int) -> int:
    settings, layout, policy = train_spec.settings, train_spec.layout, tree_bytes(train_spec.weights)
    unshared = state_bytes + policy + layout.tree_bytes
    if not settings.replay and not train_spec.fused:
        unshared += layout.total_bytes

    def checkpoints(count: int) -> int:
        row_bytes = replay.saved_row_bytes if replay else layout.row_bytes
        return count * unshared + round(_saved_rows(train_spec, count) * row_bytes)

    # A new checkpoint is written before the oldest is deleted.
    keep = settings.checkpoint_keep
    total = (settings.seeds - trainers) * checkpoints(keep) + trainers * checkpoints(keep + 1)
    snapshots = _snapshots(settings) * (policy + _SNAPSHOT_BYTES)
    return total + settings.seeds * (policy + snapshots + _LOG_BYTES) + trainers * (replay.spill if replay else 0)


def _saved_rows(train_spec: TrainSpec, checkpoints: int) -> int:
    """The most rows of the replay buffer that this many consecutive checkpoints hold between them."""
    settings, capacity = train_spec.settings, train_spec.layout.rows
    if not settings.replay:
        return 0
    # Episodes of one step have two rows a step. Checkpoints by the clock may be any number of steps apart.
    interval = 2 * (settings.checkpoint_every or capacity) + train_spec.schedule.ticks * settings.envs
    return min(capacity + (checkpoints - 1) * min(interval, capacity), max(capacity, 2 * settings.steps))
