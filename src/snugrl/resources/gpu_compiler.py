"""Compiles for a GPU that is not here. XLA's CUDA compiler needs only a description of it, and runs nothing."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from jax.experimental import topologies

from snugrl.compiling import compiling_for
from snugrl.errors import InputError
from snugrl.learners import Learners
from snugrl.system.gpus import cuda_assembler
from snugrl.system.machine import Gpu

_SHARED_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (9, 0): 227, (10, 0): 227}
"""The shared memory that a block may ask for, by compute capability."""
_USUAL_SHARED_KIB = 99


@contextmanager
def compiling_for_gpu(gpu: Gpu, count: int = 1) -> Iterator[Learners]:
    """Programs that are compiled in this context are for `count` such GPUs. It needs `cuda_assembler`."""
    assembler, path = cuda_assembler(), os.environ.get("PATH", "")
    assert assembler is not None
    os.environ["PATH"] = f"{assembler.parent}{os.pathsep}{path}"
    try:
        topology = topologies.get_topology_desc(gpu.name, "cuda", target_config=_describe(gpu), topology=f"1x1x{count}")
        with compiling_for(topology.devices[0]):
            yield Learners(topology.devices)
    except RuntimeError as error:
        if "Unknown backend" not in str(error):
            raise
        raise InputError(
            "machine: this run calls back into Python, from a scripted policy or a JAX env, and JAX can compile that "
            "only for a GPU that is there. Plan without the callback, or with device=cpu.",
            code="setting_conflict",
        ) from None
    finally:
        os.environ["PATH"] = path


def _describe(gpu: Gpu) -> str:
    """XLA's GpuTargetConfigProto. Its speeds only steer the choice of kernels, and are an H100's for every GPU."""
    major, minor = capability = gpu.compute_capability or (9, 0)
    shared = _SHARED_KIB.get(capability, _USUAL_SHARED_KIB) * 1024
    device = {
        "device_memory_size": gpu.total_bytes,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared,
        "shared_memory_per_core": shared + 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        **{f"block_dim_limit_{axis}": most for axis, most in (("x", 2**31 - 1), ("y", 2**16 - 1), ("z", 2**16 - 1))},
        **{f"thread_dim_limit_{axis}": most for axis, most in (("x", 1024), ("y", 1024), ("z", 64))},
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "memory_bandwidth": 3_352 * 10**9,
        "l2_cache_size": 50 * 2**20,
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
        "dnn_version": '"9.12.0"',
    }
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    return (
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: {major} minor: {minor} {extension} }} }} "
        'platform_name: "CUDA" dnn_version_info { major: 9 minor: 12 } device_description_str: "NVIDIA GPU"'
    )
