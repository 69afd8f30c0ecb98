"""Lists the NVIDIA GPUs that this process may use, and chooses the learner's, without starting CUDA."""

from __future__ import annotations

import importlib.util
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from snugrl.config.units import format_size
from snugrl.errors import RefusedError
from snugrl.system.machine import Gpu, Machine

Inventory = tuple[Sequence[Gpu], str]
"""Every GPU in the machine, and the reason if there is none."""

_IDLE_USE = 16 * 2**20
"""Allowed for, so that a fraction of 1 fits a GPU that nothing runs on."""
NO_DRIVER = "no NVIDIA driver was found"
_EXTRAS = {"cuda": (13, (7, 5)), "cuda12": (12, (5, 2))}
"""The version of CUDA and the compute capability that each needs."""


def install_advice(gpus: Sequence[Gpu]) -> str:
    """A clause on how to install JAX for these GPUs. It names the extra that supports the most of them."""

    def supported(extra: str) -> int:
        cuda, capability = _EXTRAS[extra]
        return sum((g.driver_cuda or cuda) >= cuda and (g.compute_capability or capability) >= capability for g in gpus)

    extra = max(_EXTRAS, key=supported)
    if gpus and not supported(extra):
        return "JAX needs NVIDIA driver 525 or newer, and a GPU of compute capability 5.2 or more"
    advice = f'install snugrl with the {extra} extra (from a checkout: pip install ".[{extra}]")'
    if extra == "cuda":
        return advice
    advice += ", since the cuda extra needs driver 580 and compute capability 7.5"
    if importlib.util.find_spec("jax_cuda13_plugin"):
        advice += ", and first run pip uninstall jax-cuda13-plugin jax-cuda13-pjrt"
    return advice


def jax_has_cuda() -> bool:
    """Whether JAX's CUDA plugin is installed. Imports neither."""
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13, 14))


def cuda_assembler() -> Path | None:
    """The `ptxas` with which JAX's CUDA plugin can compile, if both are installed. Neither needs a GPU."""
    if not jax_has_cuda():
        return None
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations or [] if wheels else []
    found = [*(file for folder in folders for file in Path(folder).glob("*/bin/ptxas")), shutil.which("ptxas")]
    return next((Path(file) for file in found if file), None)


def choose_gpus(device: str, machine: Machine, *, jax_has_cuda: bool, count: int = 1) -> tuple[tuple[Gpu, ...], str]:
    """The learners' GPUs, none for the CPU, and a note for the plan. A GPU that is asked for is given or refused.

    Where `device` lists none, they are the freest, up to `count`.
    """
    if device == "cpu":
        return (), ""
    gpus = machine.gpus
    freest = tuple(sorted(gpus, key=lambda gpu: -gpu.free_bytes)[:count])
    if device == "auto":
        if not gpus:
            # A machine with no trace of a GPU is not worth a note.
            expected = machine.gpu_note and (jax_has_cuda or machine.gpu_note != NO_DRIVER)
            return (), f"Training on the CPU: {machine.gpu_note}." if expected else ""
        if not jax_has_cuda:
            advice = install_advice(freest)
            return (), f"Training on the CPU: this JAX is CPU-only. To use the {freest[0].name}, {advice}."
        return freest, ""

    numbers = [int(number) for number in re.findall(r"\d+", device)]
    missing = not gpus or any(number >= len(gpus) for number in numbers)
    if jax_has_cuda and not missing:
        return tuple(gpus[number] for number in numbers) or freest, ""
    asked = f"{len(numbers)} GPUs" if len(numbers) > 1 else "a GPU"
    lines = [f"device={device} asks for {asked} that {'this process does not have' if missing else 'JAX cannot use'}."]
    lines += available_gpus(machine, cuda=jax_has_cuda)
    lines.append(f"It runs with:  device={'gpu' if gpus and jax_has_cuda else 'cpu'}")
    raise RefusedError("\n".join(lines), code="gpu_unavailable" if missing else "jax_cpu_only")


def available_gpus(machine: Machine, *, cuda: bool = True) -> list[str]:
    """The lines of a refusal that say what there is."""
    found = ", ".join(
        f"gpu:{number} ({gpu.name}, {format_size(gpu.free_bytes)} free)" for number, gpu in enumerate(machine.gpus)
    )
    lines = [f"Available: {found or 'none'}" + (f"; {machine.gpu_note}." if machine.gpu_note else ".")]
    if machine.visible_devices is not None and "CUDA_VISIBLE_DEVICES" not in machine.gpu_note:
        lines.append(f"CUDA_VISIBLE_DEVICES={machine.visible_devices!r} is set, and gpu:N counts the GPUs it leaves.")
    return lines + ([] if cuda else [f"This JAX is CPU-only. For its CUDA build, {install_advice(machine.gpus)}."])


def visible_gpus(inventory: Inventory, visible_devices: str | None) -> tuple[tuple[Gpu, ...], str]:
    """The GPUs that a value of CUDA_VISIBLE_DEVICES leaves, by CUDA's rules, and the reason if it leaves none."""
    found, reason = inventory
    if not found:
        return (), reason
    if visible_devices is None:
        return tuple(found), ""
    visible: list[Gpu] = []
    for entry in map(str.strip, visible_devices.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            matches = [gpu for gpu in found if gpu.uuid.startswith(entry)]
        else:
            matches = [gpu for gpu in found if entry.isdecimal() and gpu.index == int(entry)][:1]
        if len(matches) != 1:
            break
        if matches[0] in visible:  # CUDA rejects the whole list when a GPU is named twice.
            visible = []
            break
        visible += matches
    hidden = f"CUDA_VISIBLE_DEVICES={visible_devices!r} hides every GPU, and this machine has {len(found)}"
    return tuple(visible), "" if visible else hidden


def nvml_inventory() -> Inventory:
    """Asks the driver for its GPUs."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return (), NO_DRIVER if absent else f"the NVIDIA driver does not answer ({error})"
    found, reason = [], "the NVIDIA driver lists no GPU"
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            # One GPU that is broken, or belongs to another job, must not hide the rest.
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                found += [_describe(pynvml, index, handle, part) for part in _usable_parts(pynvml, handle)]
            except pynvml.NVMLError as error:
                reason = f"the NVIDIA driver cannot read GPU {index} ({error})"
    except pynvml.NVMLError as error:
        reason = f"the NVIDIA driver does not answer ({error})"
    finally:
        pynvml.nvmlShutdown()
    return found, "" if found else reason


def driver_version() -> str | None:
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            cuda = pynvml.nvmlSystemGetCudaDriverVersion()
            return f"NVIDIA {pynvml.nvmlSystemGetDriverVersion()}, for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}"
        finally:
            pynvml.nvmlShutdown()
    return None


def _usable_parts(nvml: Any, handle: Any) -> list[Any]:
    """A GPU's MIG instances, which are all that CUDA can use of a partitioned GPU; or else the GPU."""
    instances = []
    with suppress(nvml.NVMLError):  # Most GPUs do not support MIG.
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(nvml.NVMLError):  # An empty slot.
                instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
    return instances or [handle]


def _describe(nvml: Any, index: int, handle: Any, part: Any) -> Gpu:
    capability = cuda = None
    with suppress(nvml.NVMLError, AttributeError):  # A GPU is worth using even where these are unknown.
        cuda = nvml.nvmlSystemGetCudaDriverVersion() // 1000
        capability = tuple(nvml.nvmlDeviceGetCudaComputeCapability(handle))
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(part)
        total, free, reserved, unified = memory.total, memory.free, _reserved(nvml, part), False
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        host = psutil.virtual_memory()
        total, free, reserved, unified = host.total, host.available, 0, True
    uuid, name = nvml.nvmlDeviceGetUUID(part), nvml.nvmlDeviceGetName(part)
    return Gpu(index, uuid, name, total, free, reserved, unified, capability, cuda)


def _reserved(nvml: Any, handle: Any) -> int:
    with suppress(nvml.NVMLError, TypeError, AttributeError):  # Older drivers and bindings do not say.
        return _IDLE_USE + int(nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2).reserved)
    return 0
