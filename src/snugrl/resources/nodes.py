"""Finds room on a cluster's nodes before anything is requested from Ray, which would wait for ever."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from snugrl.config.units import format_size
from snugrl.system.machine import Gpu

_ROUNDING = 1e-6


class ResourceRequest(NamedTuple):
    """What one process needs of a node."""

    cores: float
    memory: int
    gpu: float = 0
    """Its share of one GPU: a fraction as a float, or bytes as an int."""

    def __str__(self) -> str:
        gpu = f"{self.gpu:g}" if isinstance(self.gpu, float) else format_size(self.gpu)
        parts = [f"{self.cores:g} CPU", format_size(self.memory) if self.memory else ""]
        return ", ".join(filter(None, [*parts, f"{gpu} of a GPU" if self.gpu else ""]))


@dataclass(frozen=True)
class Node:
    """A node's free resources, as Ray counts them."""

    id: str
    address: str
    cores: float
    memory: int
    gpus: tuple[float, ...]
    """The free share of each GPU."""
    devices: tuple[Gpu, ...] = ()
    """Its GPUs, as NVML lists them."""

    @property
    def name(self) -> str:
        return f"{self.address}/{self.id[:6]}"

    def share_of(self, request: ResourceRequest) -> float:
        """The fraction of a GPU to request from Ray. It is infinite for a size in bytes if the GPUs' is unknown."""
        if isinstance(request.gpu, float) or not request.gpu:
            return request.gpu
        if not self.devices:
            return float("inf")
        return round(request.gpu / min(gpu.total_bytes for gpu in self.devices) + 5e-5, 4)

    def after(self, request: ResourceRequest) -> Node | None:
        """What is left after this request, or None if it does not fit."""
        share, gpus = self.share_of(request), sorted(self.gpus)
        gpu = next((number for number, free in enumerate(gpus) if free + _ROUNDING >= share), None)
        if request.cores > self.cores + _ROUNDING or request.memory > self.memory or (share and gpu is None):
            return None
        if gpu is not None:
            gpus[gpu] -= share
        return replace(self, cores=self.cores - request.cores, memory=self.memory - request.memory, gpus=tuple(gpus))

    def __str__(self) -> str:
        cards = f" ({self.devices[0].name}, {format_size(self.devices[0].total_bytes)})" if self.devices else ""
        gpus = f"{sum(self.gpus):g} GPU{cards}" if self.gpus else "no GPU"
        return f"{self.name}: {self.cores:g} CPU, {format_size(self.memory)}, {gpus}"


class LearnerPlacement(NamedTuple):
    """A learner's node, and what it takes there."""

    node: Node
    request: ResourceRequest


def place(requests: Sequence[ResourceRequest], nodes: Sequence[Node]) -> list[Node]:
    """A node for each request, as far as there is room. Each takes the one with the most free cores."""
    left, placed = {node.id: node for node in nodes}, []
    for request in requests:
        fitting = [after for node in left.values() if (after := node.after(request))]
        if not fitting:
            break
        chosen = max(fitting, key=lambda node: node.cores)
        left[chosen.id] = chosen
        placed.append(chosen)
    return placed


def after_request(nodes: Sequence[Node], taken: Node, request: ResourceRequest) -> list[Node]:
    """The nodes, less a request that has been placed on one of them and that Ray has not counted."""
    return [(node.after(request) or node) if node.id == taken.id else node for node in nodes]


def free_lines(nodes: Sequence[Node]) -> list[str]:
    return ["Free on its nodes:", *(f"  {node}" for node in nodes)]
