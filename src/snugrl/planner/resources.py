"""What a run is granted, decided before any process imports JAX."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from snugrl.config.settings import Settings
from snugrl.config.units import format_size
from snugrl.machine import Gpu, Limit, Machine, choose_gpu, inspect_machine, jax_has_cuda
from snugrl.machine.usage import pss

_MARGIN = 0.05
# A notebook that starts a run may hold gigabytes of its own. Only about this much of it is the run's.
PARENT_SHARE = 64 * 2**20
_CACHE_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Resources:
    machine: Machine
    available: Limit
    """The memory that `memory=auto` gives."""
    budget: Limit
    cores: Limit
    threads: int
    gpu: Gpu | None
    notes: tuple[str, ...]

    def at_most(self, limit: Limit) -> Resources:
        """The same grant under one more limit on memory, which gets the same margin."""
        limit = _less_margin(limit)
        budget, available = (min(own, limit, key=lambda each: each.amount) for own in (self.budget, self.available))
        return replace(self, budget=budget, available=available)

    def environment(self) -> dict[str, str]:
        """The variables that hold a process to this grant. They count only if set before JAX starts."""
        threads = str(self.threads)
        return {
            **cpu_environment(),
            # XLA sizes its thread pool by the first, and ignores the usual ones.
            **dict.fromkeys(("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), threads),
            **(_gpu_environment(self.gpu) if self.gpu else {}),
        }


def _less_margin(limit: Limit) -> Limit:
    return Limit(int(limit.amount * (1 - _MARGIN)), f"{limit.source}, less {_MARGIN:.0%}")


def cpu_environment() -> dict[str, str]:
    cache = _cache_folder()
    return {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_X64": "false",
        "JAX_DEFAULT_PRNG_IMPL": "threefry2x32",
        "JAX_COMPILATION_CACHE_DIR": cache,
        **({} if _writable(cache) else {"JAX_ENABLE_COMPILATION_CACHE": "false"}),
        "JAX_COMPILATION_CACHE_MAX_SIZE": os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES)),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def _cache_folder() -> str:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "snugrl"
    return os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(default)


def _writable(folder: str) -> bool:
    with suppress(OSError):
        Path(folder).mkdir(parents=True, exist_ok=True)
    return Path(folder).is_dir() and os.access(folder, os.W_OK)


def _gpu_environment(gpu: Gpu) -> dict[str, str]:
    # "cuda,cpu" would fall back to the CPU without a word. The UUID, because CUDA and NVML may number cards unalike.
    return {"JAX_PLATFORMS": "cuda", "CUDA_VISIBLE_DEVICES": gpu.uuid, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def grant(settings: Settings, folder: Path, machine: Machine | None = None, cuda: bool | None = None) -> Resources:
    """Raises RefusedError if the device that is asked for cannot be had."""
    machine = machine or inspect_machine(folder)
    gpu, note = choose_gpu(settings.device, machine, jax_has_cuda=jax_has_cuda() if cuda is None else cuda)
    notes = [note] if note else []
    if not _writable(cache := _cache_folder()):
        notes.append(f"{cache} cannot be written, so every start compiles. JAX_COMPILATION_CACHE_DIR moves it.")

    # What this process holds is no longer free, and is counted in the plan.
    free = machine.memory.amount + min(pss(os.getpid()), PARENT_SHARE)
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
    threads = settings.threads or cores.amount
    if threads > cores.amount:
        notes.append(
            f"The learner keeps threads={threads} on fewer cores, because the count changes its rounding. "
            f"threads={cores.amount} is faster here, and not bit-identical."
        )
    return Resources(machine, available, budget, cores, threads, gpu, tuple(notes))
