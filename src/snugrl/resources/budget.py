"""Allocates a run's memory budget, cores and GPUs, before any process imports JAX."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from snugrl.config.references import BUILT_IN_LOGGERS
from snugrl.config.settings import EnvSettings, Settings
from snugrl.config.units import format_size
from snugrl.errors import InputError, RefusedError, needs_extra
from snugrl.resources import variables
from snugrl.resources.nodes import LearnerPlacement, Node
from snugrl.runs.plan import pluralize
from snugrl.system import compile_cache
from snugrl.system.gpus import available_gpus, choose_gpus, jax_has_cuda
from snugrl.system.limits import inspect_machine
from snugrl.system.machine import Gpu, Limit, Machine
from snugrl.system.usage import pss

_MARGIN = 0.05
# A notebook that starts a run may hold gigabytes of its own. Only about this much of it is the run's.
PARENT_BYTES = 64 * 2**20
CUDA_CONTEXT = 768 * 2**20
_NCCL_BYTES = 1024 * 2**20  # An allowance for the buffers through which GPUs talk. It has not been measured.


def logger_bytes(name: str) -> int:
    """The memory that is planned for a logger. For the user's own it is a guess."""
    return {"tensorboard": 80, "wandb": 256}.get(name, 96) * 2**20


@dataclass(frozen=True)
class Resources:
    """The part of a machine that a run may use."""

    machine: Machine
    available: Limit
    """The memory that `memory=auto` gives."""
    budget: Limit
    cores: Limit
    threads: int
    gpus: tuple[Gpu, ...]
    """The learners' GPUs on this machine, one trainer's after another."""
    env_gpu: Gpu | None
    """The GPU for envs that step in a trainer whose learner is on the CPU."""
    notes: tuple[str, ...]
    reasons: Mapping[str, str] = field(default_factory=dict)
    """Why a setting is not as it was given, by key."""
    nodes: tuple[Node, ...] = ()
    """The cluster's nodes, once the trainer has joined it."""
    trainer: int = 0
    """The number of the trainer that this is for."""
    gpu_cap: int | None = None
    """The most that its learner may take of its GPU."""
    capped_by_user: bool = False
    """Whether `gpu_cap` is the user's `gpu_memory`, and not what an earlier plan of the run needed."""
    learners: int = 1
    """The devices that share each seed's updates."""
    local_learners: int = 1
    """Those of them that are the trainer's own."""
    remote_learners: tuple[LearnerPlacement, ...] = ()
    """The others, once the trainer has joined the cluster."""
    elsewhere: str = ""
    """Which `machine` it is, in words, if not this one. The run can then only be planned, on this one's CPU."""
    lost_nodes: tuple[str, ...] = ()
    """The ids of nodes that have been lost with a learner of this run."""

    @property
    def own_gpus(self) -> tuple[Gpu, ...]:
        return self.gpus[self.trainer * self.local_learners :][: self.local_learners]

    @property
    def gpu(self) -> Gpu | None:
        return self.own_gpus[0] if self.gpus else None

    @property
    def trainers(self) -> int:
        return len(self.gpus) // self.local_learners or 1

    @property
    def cpu_devices(self) -> int:
        """For several learners. They share a pool of as many threads as there are devices, so some may be unused."""
        return max(self.local_learners, self.threads)

    @property
    def gpu_overhead(self) -> int:
        """What a learner takes of its GPU outside JAX's own pool."""
        return CUDA_CONTEXT + (_NCCL_BYTES if self.learners > 1 else 0)

    @property
    def trainer_cores(self) -> int:
        """The cores for each trainer and its workers."""
        return max(1, self.cores.amount // self.trainers)

    def at_most(self, limit: Limit) -> Resources:
        """These resources under one more limit on memory, which gets the same safety margin."""
        limit = _less_margin(limit)
        budget, available = (min(own, limit, key=lambda each: each.amount) for own in (self.budget, self.available))
        return replace(self, budget=budget, available=available)

    def environment(self, *, reserve: bool = False) -> dict[str, str]:
        """The environment variables that limit a trainer to these. With `reserve`, it preallocates `gpu_cap`."""
        if self.elsewhere and self.gpu:  # JAX cannot read a GPU's programs back without one.
            return variables.on_cpu(1, None) | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        if self.gpu is None:
            devices = {"JAX_NUM_CPU_DEVICES": str(self.cpu_devices)} if self.local_learners > 1 else {}
            return variables.on_cpu(max(1, self.threads // self.local_learners), self.env_gpu) | devices
        pool = (self.gpu_cap or min(gpu.free_bytes for gpu in self.own_gpus)) - self.gpu_overhead
        reserve, by_number = reserve and self.gpu_cap is not None, self.env_gpu is not None
        return variables.on_gpus(self.threads, self.own_gpus, pool, reserve=reserve, by_number=by_number)


def gpu_share_bytes(gpu: Gpu, share: float | None) -> int:
    """The bytes that `gpu_memory` or `env_gpu_memory` comes to on this GPU."""
    return int(share * gpu.usable_bytes) if isinstance(share, float) else share or 0


def _format_share(share: float) -> str:
    return f"{share:g}" if isinstance(share, float) else format_size(share).replace(" ", "")


def allocate_resources(
    settings: Settings, folder: Path, machine: Machine | None = None, cuda: bool | None = None
) -> Resources:
    """Raises RefusedError if the devices that are asked for cannot be had."""
    machine = machine or inspect_machine(folder)
    learners = settings.learners or 1
    local = 1 if settings.learners_on_cluster else learners
    gpus, notes = _learner_gpus(settings, machine, local, cuda=jax_has_cuda() if cuda is None else cuda)
    # A logger's faults do not stop a run, so a missing library would otherwise go unnoticed.
    for name in settings.loggers:
        if name in BUILT_IN_LOGGERS and importlib.util.find_spec(BUILT_IN_LOGGERS[name]) is None:
            raise InputError(needs_extra(f"loggers={name}", name), code="missing_extra")
    env_gpu = None if settings.workers_on_cluster else gpu_for_envs(settings, machine)
    if not compile_cache.is_writable():
        cache = compile_cache.root()
        notes.append(f"{cache} cannot be written, so every start compiles. JAX_COMPILATION_CACHE_DIR moves it.")

    available, budget, cores = host_limits(settings, machine, notes)
    share = max(1, cores.amount // (len(gpus) // local or 1))
    threads = settings.threads or share
    if threads > share:
        notes.append(
            f"The learner keeps threads={threads} on fewer cores, because the count changes its rounding. "
            f"threads={share} is faster here, and not bit-identical."
        )
    if not gpus and local > share:
        notes.append(f"learners={local} share {pluralize(share, 'core')}, which is slower than one for each.")
    cap = min(gpu_share_bytes(gpu, settings.gpu_memory) for gpu in gpus) if gpus and settings.gpu_memory else None
    env_gpu = env_gpu if settings.inline else None
    resources = Resources(machine, available, budget, cores, threads, gpus, env_gpu, tuple(notes))
    return replace(resources, gpu_cap=cap, capped_by_user=cap is not None, learners=learners, local_learners=local)


def host_limits(settings: Settings, machine: Machine, notes: list[str]) -> tuple[Limit, Limit, Limit]:
    """The memory that is available, the budget and the cores. Adds to `notes` where a setting asks for more."""
    # What this process holds is no longer free, and is counted in the plan.
    free = machine.memory.amount + min(pss(os.getpid()), PARENT_BYTES)
    budget = available = _less_margin(Limit(free, machine.memory.source))
    if settings.memory is not None and settings.memory <= free:
        budget = Limit(settings.memory, "the memory setting")
    elif settings.memory is not None:
        notes.append(f"memory is set to {format_size(settings.memory)}, and only {format_size(free)} is free.")

    cores = machine.cores
    if settings.cores is not None and settings.cores <= cores.amount:
        cores = Limit(settings.cores, "the cores setting")
    elif settings.cores is not None:
        notes.append(f"cores is set to {settings.cores}, and only {cores.amount} can be used (limit: {cores.source}).")
    return available, budget, cores


def gpu_for_envs(settings: EnvSettings, machine: Machine) -> Gpu | None:
    """The GPU with the most free memory, if envs ask for one. Refuses if it has no room for even one env."""
    if settings.env_gpu_memory is None:
        return None
    share = settings.env_gpu_memory
    gpu = max(machine.gpus, key=lambda gpu: gpu.free_bytes - gpu_share_bytes(gpu, share), default=None)
    if gpu is None or gpu_share_bytes(gpu, share) > gpu.free_bytes:
        asked = f"env_gpu_memory={_format_share(share)} asks for " + (
            f"{format_size(gpu_share_bytes(gpu, share))} of a GPU for each env." if gpu else "a GPU for the envs."
        )
        fix = "Free some of it, or lower env_gpu_memory." if gpu else "If the env can do without:  env_gpu_memory=none"
        code = "gpu_memory_taken" if gpu else "gpu_unavailable"
        raise RefusedError("\n".join([asked, *available_gpus(machine), fix]), code=code)
    return gpu


def _learner_gpus(settings: Settings, machine: Machine, each: int, *, cuda: bool) -> tuple[tuple[Gpu, ...], list[str]]:
    """`each` is the number that a trainer takes."""
    device = settings.device
    if settings.gpu_memory and device == "auto" and not (machine.gpus and cuda):
        asked = f"gpu_memory={_format_share(settings.gpu_memory)} asks for a GPU that JAX does not have."
        lines = [asked, *available_gpus(machine, cuda=cuda), "It runs with:  device=cpu"]
        raise RefusedError("\n".join(lines), code="gpu_unavailable")
    gpus, note = choose_gpus(device, machine, jax_has_cuda=cuda, count=each)
    notes = [note] if note else []
    if settings.gpu_memory and not gpus:
        notes.append("gpu_memory has no effect with device=cpu.")
    trainers, left_over = divmod(len(gpus), each)
    if left_over or (each > 1 and len({gpu.name for gpu in gpus}) > 1):
        asked = f"learners={each} asks for {each} GPUs of one model for a seed, which device={device} does not give."
        fix = f"It runs with:  learners={1 if len({gpu.name for gpu in gpus}) > 1 else len(gpus)}"
        raise RefusedError("\n".join([asked, *available_gpus(machine), fix]), code="gpu_unavailable")
    if trainers > 1 and (settings.cluster or not settings.supervise):
        other = "cluster" if settings.cluster else "supervise=false"
        message = f"device={device} starts a trainer for each GPU, and {other} allows only one. Name one GPU."
        raise InputError(message, code="setting_conflict")
    if trainers > settings.seeds:
        raise RefusedError(
            f"device={device} asks for {len(gpus)} GPUs, which is enough for {trainers} seeds at once, and there "
            f"{'is 1' if settings.seeds == 1 else f'are {settings.seeds}'}.\n"
            f"It runs with:  seeds={trainers}\nor with:       learners={len(gpus)}\n"
            f"or with:       device={','.join(device.split(',')[:each])}",
            code="more_gpus_than_seeds",
        )
    if len(gpus) == 1 and (more := min(len(machine.gpus), settings.seeds)) > 1 and ":" not in device:
        notes.append(f"device=gpu:{','.join(map(str, range(more)))} would train {more} seeds at once.")
    for gpu in gpus:
        if (cap := gpu_share_bytes(gpu, settings.gpu_memory)) > gpu.free_bytes:
            assert settings.gpu_memory
            asked = f"gpu_memory={_format_share(settings.gpu_memory)} asks for {format_size(cap)} of GPU {gpu.index}."
            fix = "Free some of it, or take only what the plan needs:  gpu_memory=auto"
            raise RefusedError("\n".join([asked, *available_gpus(machine), fix]), code="gpu_memory_taken")
    return gpus, notes


def _less_margin(limit: Limit) -> Limit:
    return Limit(int(limit.amount * (1 - _MARGIN)), f"{limit.source}, less {_MARGIN:.0%}")
