"""The environment variables that limit a process to its threads and its GPU. Set them before JAX starts."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from snugrl.system import compile_cache
from snugrl.system.cuda import gpu_variables
from snugrl.system.machine import Gpu

_MIN_POOL_BYTES = 64 * 2**20
_WHOLE_GPU = 0.95


def on_cpu(threads: int, env_gpu: Gpu | None) -> dict[str, str]:
    """For a process whose JAX, if it has one, works on the CPU. Its envs may have a GPU."""
    return {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_X64": "false",
        "JAX_DEFAULT_PRNG_IMPL": "threefry2x32",
        **compile_cache.prepare(threads),
        # XLA sizes its thread pool by the first, and ignores the usual ones.
        **dict.fromkeys(("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)),
        "PYGAME_HIDE_SUPPORT_PROMPT": "1",
        **gpu_variables(env_gpu),
    }


def on_gpus(threads: int, gpus: Sequence[Gpu], pool: int, *, reserve: bool, by_number: bool) -> dict[str, str]:
    """For a process whose JAX may take `pool` bytes of each of these GPUs, which are of one size."""
    share = _jax_share(max(pool, _MIN_POOL_BYTES) / gpus[0].total_bytes, reserve=reserve)
    return on_cpu(threads, gpus[0]) | gpu_variables(*gpus, by_number=by_number) | _with_cuda() | share


def for_remote_learner(threads: int, *, gpu: bool) -> dict[str, str]:
    """For a learner on a node of a cluster. Ray picks its GPU, which is all its own."""
    return on_cpu(threads, None) | (_with_cuda() | _jax_share(_WHOLE_GPU, reserve=False) if gpu else {})


def _with_cuda() -> dict[str, str]:
    return {
        # Callbacks in a JAX env need the CPU too. JAX may then fall back to it, which the trainer refuses.
        "JAX_PLATFORMS": "cuda,cpu",
        # Without it, kernels are chosen by timing them and sums run in any order, so no run would repeat.
        "XLA_FLAGS": f"--xla_gpu_deterministic_ops=true {os.environ.get('XLA_FLAGS', '')}".strip(),
    }


def for_worker(threads: int, gpu: Gpu | None, share: float, *, actor: bool) -> dict[str, str]:
    """For a worker whose envs have `share` of a GPU. On a cluster that GPU is not known yet."""
    if actor or not share:
        return on_cpu(threads, gpu)
    # An env that uses JAX itself picks its own backend, and keeps to its share.
    return on_cpu(threads, gpu) | _jax_share(share, reserve=False) | {"JAX_PLATFORMS": ""}


def for_recording() -> dict[str, str]:
    """For recording video. pygame would print a page of errors while it looks for a sound card and a screen."""
    screen = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    quiet = {"SDL_AUDIODRIVER": "dummy", **({} if screen else {"SDL_VIDEODRIVER": "offscreen"})}
    return {name: os.environ.get(name, value) for name, value in quiet.items()}


def _jax_share(share: float, *, reserve: bool) -> dict[str, str]:
    old = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    return {
        # Setting both of its names is an error.
        old if os.environ.get(old) else "XLA_CLIENT_MEM_FRACTION": f"{share:.9f}",
        "XLA_PYTHON_CLIENT_PREALLOCATE": str(reserve).lower(),
        "XLA_PYTHON_CLIENT_ALLOCATOR": "bfc",  # The others keep to no limit.
    }
