"""Listing the NVIDIA cards that this process may use, and choosing the learner's, without starting CUDA."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from snugrl.errors import RefusedError
from snugrl.machine.records import Gpu, Machine

Inventory = tuple[Sequence[Gpu], str]
"""Every card in the machine, and the reason if there is none."""

NO_DRIVER = "no NVIDIA driver was found"
_INSTALL = 'run `pip install ".[cuda]"` in the snugrl checkout'


def jax_has_cuda() -> bool:
    """Whether JAX's CUDA plugin is installed. Imports neither."""
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13, 14))


def choose_gpu(device: str, machine: Machine, *, jax_has_cuda: bool) -> tuple[Gpu | None, str]:
    """The learner's card, or None for the CPU, and a note for the plan. A GPU that is asked for is given or refused."""
    if device == "cpu":
        return None, ""
    gpus = machine.gpus
    freest = max(gpus, key=lambda gpu: gpu.free_bytes, default=None)
    if device == "auto":
        if freest is None:
            # A machine with no trace of a GPU is not worth a note.
            expected = machine.gpu_note and (jax_has_cuda or machine.gpu_note != NO_DRIVER)
            return None, f"Training on the CPU: {machine.gpu_note}." if expected else ""
        if not jax_has_cuda:
            return None, f"Training on the CPU: this JAX is CPU-only. To use the {freest.name}, {_INSTALL}."
        return freest, ""

    numbers = [int(number) for number in re.findall(r"\d+", device)]
    several = len(numbers) > 1
    missing = not gpus or any(number >= len(gpus) for number in numbers)
    if jax_has_cuda and not several and not missing:
        return gpus[numbers[0]] if numbers else freest, ""

    cards = ", ".join(f"gpu:{number} ({gpu.name})" for number, gpu in enumerate(gpus))
    available = f"Available: {cards or 'none'}" + (f"; {machine.gpu_note}." if machine.gpu_note else ".")
    if several:
        lines = [f"device={device} asks for {len(numbers)} GPUs, and a run uses one GPU.", available]
    elif missing:
        lines = [f"device={device} asks for a GPU that this process does not have.", available]
    else:
        lines = [f"device={device} asks for a GPU that JAX cannot use.", available]
    if machine.visible_devices is not None and "CUDA_VISIBLE_DEVICES" not in machine.gpu_note:
        lines.append(f"CUDA_VISIBLE_DEVICES={machine.visible_devices!r} is set, and gpu:N counts the cards it leaves.")
    if not jax_has_cuda:
        lines.append(f"This JAX is CPU-only. For its CUDA build, {_INSTALL}.")
    lines.append(f"It runs with:  device={'gpu' if gpus and jax_has_cuda else 'cpu'}")
    raise RefusedError("\n".join(lines))


def visible_gpus(inventory: Inventory, visible_devices: str | None) -> tuple[tuple[Gpu, ...], str]:
    """The cards that a value of CUDA_VISIBLE_DEVICES leaves, by CUDA's rules, and the reason if it leaves none."""
    cards, reason = inventory
    if not cards:
        return (), reason
    if visible_devices is None:
        return tuple(cards), ""
    visible: list[Gpu] = []
    for entry in map(str.strip, visible_devices.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            matches = [card for card in cards if card.uuid.startswith(entry)]
        else:
            matches = [card for card in cards if entry.isdecimal() and card.index == int(entry)][:1]
        if len(matches) != 1:
            break
        if matches[0] in visible:  # CUDA rejects the whole list when a card is named twice.
            visible = []
            break
        visible += matches
    hidden = f"CUDA_VISIBLE_DEVICES={visible_devices!r} hides every GPU, and this machine has {len(cards)}"
    return tuple(visible), "" if visible else hidden


def nvml_inventory() -> Inventory:
    """Ask the driver for its cards."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return (), NO_DRIVER if absent else f"the NVIDIA driver does not answer ({error})"
    cards, reason = [], "the NVIDIA driver lists no GPU"
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            # One card that is broken, or belongs to another job, must not hide the rest.
            try:
                for handle in _usable_parts(pynvml, pynvml.nvmlDeviceGetHandleByIndex(index)):
                    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
                    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                    cards.append(Gpu(index, uuid, name, memory.total, memory.free))
            except pynvml.NVMLError as error:
                reason = f"the NVIDIA driver cannot read GPU {index} ({error})"
    except pynvml.NVMLError as error:
        reason = f"the NVIDIA driver does not answer ({error})"
    finally:
        pynvml.nvmlShutdown()
    return cards, "" if cards else reason


def _usable_parts(nvml: Any, card: Any) -> list[Any]:
    """A card's MIG instances, which are all that CUDA can use of a partitioned card; or else the card."""
    instances = []
    with suppress(nvml.NVMLError):  # Most cards do not support MIG.
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(nvml.NVMLError):  # An empty slot.
                instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot))
    return instances or [card]
