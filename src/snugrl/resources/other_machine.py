"""The `machine` of a plan that is made for somewhere else: a GPU's name, or a file from `snugrl doctor --json`."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from snugrl.config.settings import Settings
from snugrl.errors import InputError
from snugrl.resources.budget import Resources, allocate_resources
from snugrl.system.gpus import cuda_assembler
from snugrl.system.limits import inspect_machine
from snugrl.system.machine import Gpu, Machine

# The model, its MiB as nvidia-smi lists them, and its compute capability.
_MODELS = {
    "t4": ("Tesla T4", 15_360, (7, 5)),
    "l4": ("NVIDIA L4", 23_034, (8, 9)),
    "rtx4090": ("NVIDIA GeForce RTX 4090", 24_564, (8, 9)),
    "a100-40gb": ("NVIDIA A100 40GB", 40_960, (8, 0)),
    "a100": ("NVIDIA A100 80GB", 81_920, (8, 0)),
    "h100": ("NVIDIA H100 80GB", 81_559, (9, 0)),
    "h200": ("NVIDIA H200", 143_771, (9, 0)),
}
_RESERVED = 600 * 2**20
_MAX_FILE_BYTES = 2**20


def named_gpu(name: str, index: int = 0) -> Gpu:
    """An idle GPU of this model."""
    model, mib, capability = _MODELS[name]
    return Gpu(index, f"GPU-{index}", model, mib * 2**20, mib * 2**20 - _RESERVED, _RESERVED, False, capability)


def resources_elsewhere(settings: Settings, given: object) -> Resources:
    """What the run would get of the machine that `given` names. JAX is taken to have its CUDA build there."""
    if needs_it := "cluster" if settings.cluster else "env_gpu_memory" if settings.env_gpu_memory else None:
        message = f"machine: under {needs_it} the env is probed where it will run. Plan there, or leave {needs_it} out."
        raise InputError(message, code="setting_conflict")
    if (name := str(given).strip().lower()) in _MODELS:
        listed = [int(number) + 1 for number in settings.device.partition(":")[2].split(",") if number]
        gpus = tuple(named_gpu(name, index) for index in range(max([settings.learners or 1, *listed])))
        machine = replace(inspect_machine(Path()), gpus=gpus, gpu_note="", visible_devices=None)
        where = f"this machine as if it had {'an' if len(gpus) == 1 else len(gpus)} idle {gpus[0].name}"
    else:
        machine, where = _read_machine(Path(str(given)).expanduser()), f"the machine in {given}"
    resources = allocate_resources(settings, Path(), machine, cuda=bool(machine.gpus))
    return replace(resources, elsewhere=where)


def other_machine_notes(resources: Resources) -> list[str]:
    """Says which machine a plan is for, if not this one, and which compiler gave the temporaries of its GPU."""
    if not (where := resources.elsewhere):
        return []
    notes = [f"This plan is for {where}. Nothing was measured there: sizes are compiled, and the env was probed here."]
    if resources.gpu and cuda_assembler():
        notes.append(f"Its programs were compiled for the {resources.gpu.name}, and not run or autotuned.")
    elif resources.gpu:
        notes.append(
            "Its temporaries are those of the CPU's compiler, and a GPU's may differ severalfold. With the cuda extra, "
            "which installs without a GPU, the programs are compiled for that one."
        )
    return notes


def _read_machine(file: Path) -> Machine:
    fix = f"Name a GPU ({', '.join(_MODELS)}), or a file that `snugrl doctor --json > FILE` wrote on that machine."
    if not file.is_file():
        raise InputError(f"machine={file} is neither a GPU nor a file. {fix}", code="unknown_machine")
    try:
        with file.open("rb") as source:
            machine = TypeAdapter(Machine).validate_python(json.loads(source.read(_MAX_FILE_BYTES))["machine"])
        sizes = machine.cores.amount, machine.memory.amount, *(gpu.total_bytes for gpu in machine.gpus)
        if min(sizes) < 1 or machine.cores.amount > 4096:
            raise ValueError
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"machine={file} does not describe a machine. {fix}", code="unknown_machine") from None
    return machine
