"""Starts JAX in the trainer, before any env can, and confirms its device."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace

import jax

from snugrl.compiling import disable_async_dispatch
from snugrl.config.units import format_size
from snugrl.errors import RefusedError
from snugrl.learners import Learners
from snugrl.resources.budget import CUDA_CONTEXT, Resources
from snugrl.resources.gpu_compiler import compiling_for_gpu
from snugrl.system.cuda import confirm_visible_gpu
from snugrl.system.gpus import cuda_assembler, install_advice


def start_jax(resources: Resources) -> str:
    """Returns the name of JAX's device. Refuses if it is not the one that was allocated."""
    disable_async_dispatch()
    resources = replace(resources, gpus=(), gpu_cap=None) if resources.elsewhere else resources
    if not resources.gpu and resources.local_learners > 1:
        with suppress(RuntimeError):  # For a caller who has imported JAX. It fails if that has started too.
            jax.config.update("jax_num_cpu_devices", resources.cpu_devices)
    wanted = "gpu" if resources.gpu else "cpu"
    advice = f"For a CUDA build that suits this machine, {install_advice([resources.gpu])}.\n" if resources.gpu else ""
    try:
        device = jax.devices()[0]
    except (RuntimeError, AssertionError) as error:
        raise RefusedError(
            f"JAX could not start on the {wanted.upper()}: {error or 'it has no backend for it'}.\n"
            f"{advice}It runs with:  device=cpu",
            code="jax_failed_to_start",
        ) from error
    if device.platform != wanted:
        raise RefusedError(
            f"This run is planned for the {wanted.upper()}, and JAX has started on the {device.platform.upper()}. "
            f"With supervise=false it may have done so earlier; otherwise see `snugrl doctor`.\n"
            f"{advice}It runs with:  device={device.platform}",
            code="wrong_device",
        )
    if (found := jax.local_device_count()) < resources.local_learners:
        raise RefusedError(
            f"learners={resources.learners} asks for more devices than the {found} that JAX has started with in this "
            f"process. Use snugrl.train, or set JAX_NUM_CPU_DEVICES={resources.learners} before JAX is imported.",
            code="wrong_device",
        )
    confirm_visible_gpu()
    limit = (device.memory_stats() or {}).get("bytes_limit", 0)
    if resources.gpu_cap and limit > resources.gpu_cap > CUDA_CONTEXT:  # The plan refuses a smaller cap.
        raise RefusedError(
            f"The learner is capped at {format_size(resources.gpu_cap)} of its GPU, and JAX has started in this "
            f"process with a limit of {format_size(limit)}. Use supervise=true, or gpu_memory=auto.",
            code="gpu_cap_ignored",
        )
    return str(device.device_kind)


def local_learners(resources: Resources) -> AbstractContextManager[Learners]:
    """The trainer's own devices, and the context in which to compile for them."""
    if resources.elsewhere and resources.gpu and cuda_assembler():
        return compiling_for_gpu(resources.gpu, resources.local_learners)
    return nullcontext(Learners(jax.local_devices()[: resources.local_learners]))
