"""Itemises a run's peak from shapes, the compiler's figures and measurements of this process."""

from __future__ import annotations

from typing import Literal, NamedTuple

from snugrl.compiling import tree_bytes
from snugrl.config.settings import Settings
from snugrl.config.units import format_size
from snugrl.planner.plan import Item
from snugrl.planner.probe import Probe
from snugrl.planner.resources import PARENT_SHARE, Resources
from snugrl.planner.storage import replay_detail
from snugrl.pools.action_log import ActionLog
from snugrl.pools.jax_pool import batch_shapes
from snugrl.replay.forms import Footprint
from snugrl.runners.blueprint import Blueprint
from snugrl.runners.evaluation import evaluation_envs

# Running touches code pages, thread stacks and allocator slack that compiling did not.
_RUNTIME_BYTES = 40 * 2**20
RUNTIME_SHARE = 0.02
_CUDA_CONTEXT = 768 * 2**20
_LOG_BYTES = 2**20


class Measured(NamedTuple):
    """What only compiling can tell. Zeros stand for what is not known yet."""

    process: int
    """The trainer's memory once it has compiled and handed back what it could."""
    compile_peak: int = 0
    training: int = 0
    evaluation: int = 0


class Estimate(NamedTuple):
    items: list[Item]
    disk_bytes: int
    stored: Footprint | None = None
    """The form of a replay on the host."""

    def total(self, where: str) -> int:
        return sum(item.bytes for item in self.items if item.where == where)

    def bytes_of(self, name: str) -> int:
        return sum(item.bytes for item in self.items if item.name == name)


def extra_eval_envs(settings: Settings, probe: Probe) -> int:
    """Copies of a host env kept for evaluating during the run. Otherwise evaluation borrows the training envs."""
    separate = probe.jax_env is None and settings.eval.every is not None and settings.envs > 1
    return evaluation_envs(settings, jax_env=False) if separate else 0


def estimate(
    blueprint: Blueprint, probe: Probe, resources: Resources, measured: Measured, stored: Footprint | None
) -> Estimate:
    settings, layout = blueprint.settings, blueprint.layout
    device: Literal["host", "gpu"] = "gpu" if resources.gpu else "host"
    items: list[Item] = []

    def add(name: str, where: Literal["host", "gpu"], size: int, detail: str) -> None:
        if size > 0:
            items.append(Item(name=name, where=where, bytes=size, detail=detail))

    add("parent", "host", PARENT_SHARE if settings.supervise else 0, "signals, deadlines and the display")
    add("trainer", "host", measured.process, "Python, JAX and the compiled programs")
    add("CUDA", "gpu", _CUDA_CONTEXT if resources.gpu else 0, "the driver's context and kernels")

    learner = tree_bytes(blueprint.state) + 2 * tree_bytes(blueprint.carry)
    add("learner", device, learner, "weights and optimiser state")
    name, size = "replay" if settings.replay else "rollout", stored.memory if stored else layout.total_bytes
    add(name, device if blueprint.fused else "host", size, replay_detail(layout, stored))

    if probe.jax_env:
        env_state = tree_bytes(batch_shapes(probe.jax_env, settings.envs))
        add("envs", device, env_state, f"{settings.envs:,} x {format_size(env_state // settings.envs)}")
    else:
        # A pool keeps each env's step, and its actions for replaying on resume. Evaluation has a pool too.
        logged = ActionLog.rows(probe.spec) * tree_bytes(probe.spec.actions.zeros()) + layout.row_bytes
        env_state, extra = logged * settings.envs, extra_eval_envs(settings, probe)
        size = (
            (settings.envs + extra) * probe.copy_bytes + env_state + logged * evaluation_envs(settings, jax_env=False)
        )
        copies = f"{settings.envs:,}" + (f" and {extra:,} for evaluation," if extra else "")
        add("envs", "host", size, f"{copies} x {format_size(probe.copy_bytes + logged)}")

    # The fused loop builds its rollout among its temporaries. The host loop's batch is copied to a GPU.
    if blueprint.fused:
        temporaries = measured.training - (0 if settings.replay else layout.total_bytes)
    else:
        temporaries = measured.training + (tree_bytes(blueprint.batch) if resources.gpu else 0)
        add("batch", "host", tree_bytes(blueprint.batch) if settings.replay else 0, "windows gathered from the replay")
    add("temporaries", device, temporaries, "of one update, from the compiler")
    add("evaluation", device, measured.evaluation, "")
    piece = stored.piece_bytes if stored else layout.piece_ticks * layout.envs * layout.row_bytes
    add("checkpoint", "host", learner + 2 * env_state + 3 * piece, "buffers for saving and resuming")

    on_host = Estimate(items, 0).total("host")
    add("runtime", "host", _RUNTIME_BYTES + int(RUNTIME_SHARE * on_host), "threads and allocator slack")
    parent = PARENT_SHARE if settings.supervise else 0
    excess = parent + measured.compile_peak - Estimate(items, 0).total("host")
    add("compiling", "host", excess, "how far compiling peaks above training")

    return Estimate(items, _disk_bytes(blueprint, stored, learner + env_state), stored)


def _disk_bytes(blueprint: Blueprint, stored: Footprint | None, state_bytes: int) -> int:
    settings, layout, policy = blueprint.settings, blueprint.layout, tree_bytes(blueprint.weights)
    unshared = state_bytes + policy + layout.tree_bytes
    if not settings.replay and not blueprint.fused:
        unshared += layout.total_bytes

    def checkpoints(count: int) -> int:
        row_bytes = stored.saved_row_bytes if stored else layout.row_bytes
        return count * unshared + round(_saved_rows(blueprint, count) * row_bytes)

    # A new checkpoint is written before the oldest is deleted.
    kept = (settings.seeds - 1) * checkpoints(settings.checkpoint_keep) + checkpoints(settings.checkpoint_keep + 1)
    return kept + settings.seeds * (policy + _LOG_BYTES) + (stored.spill if stored else 0)


def _saved_rows(blueprint: Blueprint, checkpoints: int) -> int:
    """The most rows of replay that this many consecutive checkpoints hold between them."""
    settings, capacity = blueprint.settings, blueprint.layout.rows
    if not settings.replay:
        return 0
    # Episodes of one step have two rows a step. Checkpoints by the clock may lie any number of steps apart.
    apart = 2 * (settings.checkpoint_every or capacity) + blueprint.cadence.ticks * settings.envs
    return min(capacity + (checkpoints - 1) * min(apart, capacity), max(capacity, 2 * settings.steps))
