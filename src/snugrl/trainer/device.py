"""Starts JAX in the trainer, before any env can, and confirms its device."""

from __future__ import annotations

import jax

from snugrl.errors import RefusedError
from snugrl.planner.resources import Resources


def start_jax(resources: Resources) -> str:
    """The kind of device that JAX really has, if it is the one that was granted."""
    # The host loop waits for every action, so handing each call to another thread would only double its cost.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    wanted = "gpu" if resources.gpu else "cpu"
    try:
        device = jax.devices()[0]
    except (RuntimeError, AssertionError) as error:
        raise RefusedError(
            f"JAX could not start on the {wanted.upper()}: {error or 'it has no backend for it'}.\n"
            'Check the driver and `pip install ".[cuda]"` in the snugrl checkout, or use device=cpu.'
        ) from error
    if device.platform != wanted:
        raise RefusedError(
            f"This run is planned for the {wanted.upper()}, and JAX has already started on the "
            f"{device.platform.upper()} in this process. Use supervise=true, or device={device.platform}."
        )
    return str(device.device_kind)
