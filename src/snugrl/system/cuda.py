"""Gives a process its GPUs or none, and confirms from inside the process that it sees them."""

from __future__ import annotations

import json
import os
import subprocess
import sys

from snugrl.errors import RefusedError
from snugrl.system import cuda_driver
from snugrl.system.machine import Gpu

_DRIVER_SECONDS = 120
_GRANTED = "SNUGRL_GRANTED_GPU"
VISIBLE = "CUDA_VISIBLE_DEVICES"


def gpu_variables(gpu: Gpu | None, *others: Gpu, by_number: bool = True) -> dict[str, str]:
    """The variables under which a process sees these GPUs alone, or none."""
    if gpu is None:
        # Or JAX's CUDA plugin would report that it finds no GPU, though JAX is told to use the CPU.
        return {VISIBLE: "", _GRANTED: "", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    # A UUID is surer, but some simulators read the variable as a number. In this order CUDA counts as NVML does.
    gpus = gpu, *others
    name = ",".join(str(each.index) if by_number and not each.uuid.startswith("MIG-") else each.uuid for each in gpus)
    uuids = ",".join(each.uuid for each in gpus)
    return {VISIBLE: name, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", _GRANTED: f"{name} {uuids}"}


def confirm_visible_gpu() -> None:
    """Refuses if this process does not see the GPU that `gpu_variables` gave it. An env may have changed them."""
    name, _, uuid = os.environ.get(_GRANTED, "").partition(" ")
    if not name:
        return
    now = os.environ.get(VISIBLE)
    if now != name:
        raise RefusedError(
            f"This process was granted GPU {name}, and {VISIBLE} has since become {now!r}. "
            "Remove the line of the env, or of a module that it imports, that changes it.",
            code="gpu_variable_changed",
        )
    # An env that only renders needs no CUDA, and some containers have none.
    granted = [each[len("GPU-") :] for each in uuid.split(",")]
    if uuid and (listed := _gpus_in_subprocess()) is not None and listed != granted:
        raise RefusedError(
            f"This process was granted GPU {name} ({uuid}), and under {VISIBLE}={now!r} CUDA shows it "
            f"{', '.join(listed) or 'no GPU'}. `snugrl doctor` tells more.",
            code="gpu_not_visible",
        )


def _gpus_in_subprocess() -> list[str] | None:
    """Starting CUDA in this process would make it unusable in any that an env forks later."""
    command = [sys.executable, "-P", cuda_driver.__file__]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_DRIVER_SECONDS, check=True)
    except subprocess.SubprocessError as error:
        message = f"The CUDA driver does not answer ({type(error).__name__}). See `snugrl doctor`."
        raise RefusedError(message, code="gpu_driver_failed") from None
    return json.loads(done.stdout.splitlines()[-1])  # type: ignore[no-any-return]
