"""The plan of a run: the memory, disk, devices and processes that it will use, as data and as text."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel

from snugrl.config.keys import as_typed
from snugrl.config.units import format_size

# What a tick's messages cost, measured on two cores: waking the workers, and talking to each.
TICK_SECONDS, WORKER_SECONDS = 350e-6, 50e-6
ENV_GRANTS_ITEM = "env grants"
"""The item for the GPU memory that `env_gpu_memory` gives to envs."""
UNIFIED_ITEM = "unified memory"
SMALL_SHM = 64 * 2**20
"""The size of /dev/shm that Docker gives by default."""
Where = Literal["host", "gpu"]


class Item(BaseModel):
    """One thing that takes memory, such as the replay buffer, on the host or on a GPU."""

    name: str
    where: Where
    bytes: int
    bytes_per_seed: int | None = None
    """Set if every seed that trains at once has its own."""
    detail: str = ""


class Memory(BaseModel):
    """The memory that a run may use, and what it will use."""

    budget_bytes: int
    peak_bytes: int
    """An upper bound on the summed PSS of the run's processes: the sum of the items on the host."""
    limit: str
    """Where the budget comes from."""
    items: list[Item]

    @property
    def learner_gpu_bytes(self) -> int:
        """The GPU memory of one learner, without what is granted to envs."""
        return learner_gpu_bytes(self.items)


def learner_gpu_bytes(items: Iterable[Item]) -> int:
    return sum(item.bytes for item in items if item.where == "gpu" and item.name != ENV_GRANTS_ITEM)


class Disk(BaseModel):
    """The free space under the run folder, and the most that the run will write there."""

    free_bytes: int
    planned_bytes: int


class Process(BaseModel):
    """One process of the run. Its `role` is `trainer`, `learner`, `worker`, `actor`, `logger` or `parent`."""

    role: str
    envs: int
    threads: int
    gpu: int | None
    gpu_bytes: int = 0
    memory_bytes: int = 0
    """The most that it should hold, with the processes that it starts."""
    node: str | None = None
    """Its node on a cluster. There Ray picks the GPU."""

    def __str__(self) -> str:
        gpu = "no GPU" if self.gpu is None else f"GPU {self.gpu}"
        if self.gpu_bytes:
            gpu = f"{format_size(self.gpu_bytes)} of {'a GPU' if self.gpu is None else gpu}"
        parts = (pluralize(self.envs, "env"), pluralize(self.threads, "thread"), gpu, self.node and f"on {self.node}")
        return ", ".join(filter(None, parts))


class GpuUse(BaseModel):
    """The free memory of one GPU, and the most that the run will take."""

    index: int
    free_bytes: int
    planned_bytes: int


class Adjustment(BaseModel):
    """The value that the planner chose for a setting, and the reason."""

    key: str
    value: Any
    why: str


class ChosenDefaults(BaseModel):
    """The settings that a rule or a preset has decided, where it applies, and why."""

    scope: str
    why: str
    settings: dict[str, Any]

    def __str__(self) -> str:
        assignments = " ".join(f"{key}={as_typed(value)}" for key, value in self.settings.items())
        heading = textwrap.fill(f"Defaults for {self.scope}: {self.why}.", 120)
        return f"{heading}\n{textwrap.indent(textwrap.fill(assignments, 110), '  ')}"


class Plan(BaseModel):
    """What a run needs and whether it fits on this machine. Printing it gives the text that `snugrl plan` shows.

    Attributes:
        fits: Whether the run can start here.
        error: The text of the refusal, if it does not fit.
        title: The algorithm, env, steps and seeds, in one line.
        device: Where the learner runs: `cpu` or `gpu`.
        loop: `fused` if a JAX env is compiled into the training program, and otherwise `host`.
        workers: The number of worker processes for each trainer. With 0, the trainer steps the envs.
        learners: The number of devices that share each seed's updates.
        seeds_per_wave: The number of seeds that train at once.
        cores: The number of CPU cores that the run may use.
        cores_limit: Where that number comes from.
        spaces: The observation and action spaces, in words.
        updates: The batch size and the frequency of updates, in words.
        memory: The budget (`budget_bytes`), the planned peak (`peak_bytes`) and what makes it up (`items`).
        disk: The `free_bytes` under the run folder, and the `planned_bytes` of checkpoints and logs.
        shm_bytes: The free space in /dev/shm.
        processes: Each process, with its `role`, `envs`, `threads`, `gpu` and memory.
        gpus: Each GPU that is used, with its `index`, `free_bytes` and `planned_bytes`.
        defaults: For a new run, each rule or preset that applies: its `scope`, `why`, and the `settings` that it chose.
        adjustments: What the planner chose, each with a `key`, a `value` and `why`.
        notes: Warnings that do not stop the run.
        suggestions: If it does not fit, lists of KEY=VALUE arguments, each of which makes it fit.
    """

    fits: bool
    error: str | None = None
    title: str
    device: str
    loop: Literal["host", "fused"]
    workers: int = 0
    learners: int = 1
    seeds_per_wave: int = 1
    cores: int
    cores_limit: str
    spaces: dict[str, str]
    updates: str
    memory: Memory
    disk: Disk
    shm_bytes: int
    processes: list[Process]
    gpus: list[GpuUse]
    defaults: list[ChosenDefaults] = []
    adjustments: list[Adjustment] = []
    notes: list[str]
    suggestions: list[list[str]] = []

    def as_dict(self) -> dict[str, Any]:
        """Returns the plan as the dict that `plan --json` prints and `plan.json` holds."""
        return self.model_dump(mode="json", exclude={"error"} if self.fits else None)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Shows the plan as text in a notebook."""
        printer.text(str(self))

    def __str__(self) -> str:
        if self.error:
            return self.error
        memory, roles, numbered = self.memory, Counter(each.role for each in self.processes), Counter[str]()
        processes = {}
        for each in self.processes:
            processes[f"  {each.role} {numbered[each.role]}" if roles[each.role] > 1 else f"  {each.role}"] = str(each)
            numbered[each.role] += 1
        where = f"on the {self.device.upper()}" + (f" with {self.learners} learners" if self.learners > 1 else "")
        rows = {
            **self.spaces,
            "updates": self.updates,
            "processes": f"{self.loop} loop {where}, {pluralize(self.cores, 'core')} (limit: {self.cores_limit})",
            **processes,
            "disk": f"up to {format_size(self.disk.planned_bytes)} of {format_size(self.disk.free_bytes)} free",
            **{
                f"GPU {gpu.index}": f"up to {format_size(gpu.planned_bytes)} of {format_size(gpu.free_bytes)} free"
                for gpu in self.gpus
            },
            "memory": f"up to {format_size(memory.peak_bytes)} of {format_size(memory.budget_bytes)} "
            f"(limit: {memory.limit})",
        }
        width = max(map(len, rows))
        lines = [self.title, *(f"  {name:<{width}}  {text}" for name, text in rows.items())]
        lines += [f"  {line}" for line in item_lines(memory.items)]
        lines += map(str, self.defaults)
        lines += [f"{each.key}={each.value}: {each.why}." for each in self.adjustments]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


def pluralize(number: int, noun: str) -> str:
    """Such as "1 env" or "2,048 envs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def item_lines(items: Iterable[Item]) -> list[str]:
    """One aligned line for each item, the largest first."""
    rows = sorted(items, key=lambda item: -item.bytes)
    names = [item.name + (" (GPU)" if item.where == "gpu" else "") for item in rows]
    width = max(map(len, names))
    return [
        f"  {name:<{width}}  {format_size(item.bytes):>9}  {item.detail}".rstrip()
        for name, item in zip(names, rows, strict=True)
    ]
