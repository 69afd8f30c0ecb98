"""Chooses the number of workers, and each one's envs, threads, GPU and node."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from snugrl.config.settings import Settings
from snugrl.envs.vector.state import shared_bytes
from snugrl.envs.vector.worker_service import EnvSlice, split_envs
from snugrl.errors import RefusedError
from snugrl.resources.budget import Resources, gpu_share_bytes
from snugrl.resources.nodes import Node, ResourceRequest, free_lines, place
from snugrl.resources.probe import Probe
from snugrl.runs.plan import TICK_SECONDS, WORKER_SECONDS, pluralize
from snugrl.system.machine import Gpu
from snugrl.training.evaluation import evaluation_envs

_BYTE_SECONDS = 0.3e-9
_START_SECONDS = 1.5
_TOLERANCE = 1.05


class WorkerCount(NamedTuple):
    """The number of workers for each trainer, and the reason for it."""

    workers: int
    why: str = ""
    """Empty where the user chose."""
    can_shrink: bool = False
    """Whether fewer would give the same run, only more slowly."""


class WorkerPlacement(NamedTuple):
    """One worker's envs, threads and GPU, and its node on a cluster."""

    env_slice: EnvSlice
    threads: int
    gpu: Gpu | None
    gpu_bytes: int
    node: Node | None = None
    request: ResourceRequest | None = None
    """What it takes of that node."""

    @property
    def gpu_share(self) -> float:
        if self.node and self.request:
            return self.node.share_of(self.request)
        return self.gpu_bytes / self.gpu.total_bytes if self.gpu else 0.0


def extra_eval_envs(settings: Settings, probe: Probe) -> int:
    """Copies of a host env kept for evaluation. Otherwise it borrows the training envs."""
    if settings.algo.abilities.offline:
        return 0
    can_wait = settings.envs == 1 and not probe.vector  # A single env is lent between two of its episodes.
    separate = settings.evaluates_elsewhere or (settings.eval.every is not None and not can_wait)
    return evaluation_envs(settings, jax_env=False) if separate and probe.jax_env is None else 0


def choose_workers(settings: Settings, probe: Probe, resources: Resources) -> WorkerCount:
    """The user's number of workers, or the one for `workers=auto`."""
    envs, cores = settings.envs, resources.trainer_cores
    if settings.workers is not None:
        return WorkerCount(settings.workers, resources.reasons.get("workers", ""))
    if settings.algo.abilities.offline:
        return WorkerCount(0)
    if probe.jax_env:
        return WorkerCount(0, "a JAX env steps inside the trainer's programs")
    if probe.jax_game and not settings.needs_workers:
        return WorkerCount(0, "a JAX game steps in the trainer")
    if probe.vector or probe.eval_env.is_vector:
        return WorkerCount(0, "a vector env steps its copies itself")
    if settings.workers_on_cluster:
        free = sum(int(node.cores) for node in resources.nodes)
        return WorkerCount(max(1, min(envs, free)), "one for each free core of the cluster, as far as the envs go")
    if settings.learners_on_cluster:
        return WorkerCount(0, "the cluster is for the learners, and workers=N would put envs there too")
    if settings.inline:
        return WorkerCount(0, "supervise=false keeps the envs in this process")
    minimum = min(envs, len(resources.machine.gpus)) if settings.env_gpu_memory else 0
    if settings.has_actors and (cores > 1 or minimum):
        # Not by timing, since the count changes the rounding.
        return WorkerCount(max(minimum, min(envs, cores)), "an actor for each core, as far as the envs go")
    timed = _by_timing(settings, probe, cores)
    if timed.workers >= minimum:
        return timed._replace(can_shrink=not minimum)
    return WorkerCount(minimum, "envs that have a GPU step in workers, at least one for each GPU")


def _by_timing(settings: Settings, probe: Probe, cores: int) -> WorkerCount:
    """The fewest workers whose predicted time for a step of all envs is close to the best."""
    envs, step = settings.envs, probe.step_seconds
    took = f"a step takes {_duration(step)}"
    if min(envs, cores) == 1:
        return WorkerCount(0, f"with one {'env' if envs == 1 else 'core'}, nothing could step in parallel")
    if probe.threaded:
        return WorkerCount(0, f"{took}, and these envs already step in parallel, on threads of their own")
    copying = TICK_SECONDS + _BYTE_SECONDS * shared_bytes(probe.spec, envs)
    tick_seconds = {0: envs * step}
    calls = 2 if probe.spec.players else 1  # The games at which it is another seat's turn move again, a few at a time.
    tick_seconds |= {
        n: math.ceil(envs / n) * step + calls * (copying + n * WORKER_SECONDS) for n in range(2, min(envs, cores) + 1)
    }
    best = next(n for n, seconds in tick_seconds.items() if seconds <= _TOLERANCE * min(tick_seconds.values()))
    if not best:
        return WorkerCount(0, f"{took}, so messages to workers would cost more than they save")
    if (tick_seconds[0] - tick_seconds[best]) * settings.steps / envs < _START_SECONDS:
        return WorkerCount(0, f"{took}, and so short a run would end before workers had paid for their start")
    gain = f"take {_duration(tick_seconds[0])} in the trainer and about {_duration(tick_seconds[best])} in workers"
    return WorkerCount(best, f"{took}: {pluralize(envs, 'env')} {gain}")


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def place_workers(
    settings: Settings, probe: Probe, resources: Resources, workers: int, learner_bytes: int
) -> tuple[list[WorkerPlacement], Counter[Gpu]]:
    """The workers of all trainers, one trainer after another, and what the run takes of each GPU.

    Each worker goes to the GPU on which it leaves the most free memory, even if that is too little.
    """
    env_gpu_memory, extra = settings.env_gpu_memory, extra_eval_envs(settings, probe)
    used = Counter(dict.fromkeys(resources.gpus, learner_bytes))
    if not workers:
        for gpu in resources.gpus[:: resources.local_learners] or filter(None, [resources.env_gpu]):
            used[gpu] += (settings.envs + extra) * gpu_share_bytes(gpu, env_gpu_memory)
        return [], used
    slices = split_envs(settings.envs, evaluation_envs(settings, jax_env=False), workers, separate=bool(extra))
    # An actor's threads would change its rounding.
    threads = 1 if settings.has_actors or settings.workers_on_cluster else max(1, resources.trainer_cores // workers)
    placements = []
    for share in slices * resources.trainers:
        if env_gpu_memory is None or settings.workers_on_cluster:
            placements.append(WorkerPlacement(share, threads, None, 0))
            continue
        sizes = {gpu: share.copies * gpu_share_bytes(gpu, env_gpu_memory) for gpu in resources.machine.gpus}
        gpu = max(sizes, key=lambda gpu: gpu.free_bytes - used[gpu] - sizes[gpu])
        used[gpu] += sizes[gpu]
        placements.append(WorkerPlacement(share, threads, gpu, sizes[gpu]))
    return placements, used


def place_on_cluster(
    settings: Settings, workers: Sequence[WorkerPlacement], memory: int, nodes: Sequence[Node]
) -> list[WorkerPlacement]:
    """Assigns each worker a node, of which it takes `memory`. Refuses if the cluster has no room for all."""
    requests = [ResourceRequest(1, memory, each.env_slice.copies * (settings.env_gpu_memory or 0)) for each in workers]
    placed = place(requests, nodes)
    if len(placed) == len(workers):
        return [
            each._replace(node=node, request=ask) for each, node, ask in zip(workers, placed, requests, strict=True)
        ]
    asked = f"{pluralize(len(workers), 'worker')}, each with {requests[0]}"
    lines = [f"This run asks for {asked}, and cluster={settings.cluster} has room for {len(placed)}."]
    lines += free_lines(nodes)
    suggestions = []
    if placed and not settings.env_gpu_memory and len(placed) == sum(int(node.cores) for node in nodes):
        suggestions.append([f"workers={len(placed)}"])
        lines.append(f"It fits with:  workers={len(placed)}")
    else:
        lines.append("Add nodes, or ask for less: fewer envs, a smaller env_gpu_memory, or cluster=none.")
    raise RefusedError("\n".join(lines), code="cluster_too_small", details={"fits": False, "suggestions": suggestions})
