"""Finds the resources that a sweep or a study may use: this machine's, or those of a Ray cluster."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.errors import InputError, RefusedError
from snugrl.experiments.sweeps.packing import Host, Packer
from snugrl.resources.budget import PARENT_BYTES, gpu_for_envs, host_limits
from snugrl.resources.nodes import free_lines
from snugrl.runtime.cluster.connection import connect, require_shared_folder
from snugrl.runtime.session import Session
from snugrl.system.gpus import choose_gpus, jax_has_cuda
from snugrl.system.limits import inspect_machine


@contextmanager
def open_hosts(
    limits: Settings, points: Sequence[Settings], path: Path, own_bytes: int = PARENT_BYTES
) -> Iterator[tuple[Session, Packer]]:
    """`points` are settings of runs that will be packed. `own_bytes` are kept back for this process."""
    env_on_gpu = next((each for each in points if each.env_gpu_memory), None)
    if limits.cluster:
        if limits.cores or limits.memory or ":" in limits.device:
            message = "On a cluster a search takes what Ray has free. Leave out cores, memory and GPU numbers."
            raise InputError(message, code="setting_conflict")
        with Session().opened() as session, connect(limits.cluster) as nodes:
            usable = [node for node in nodes if node.cores >= 1]
            on_gpus = limits.device == "gpu" or env_on_gpu is not None
            if not usable or (on_gpus and not any(node.gpus for node in usable)):
                wanted = "1 CPU and a GPU" if on_gpus else "1 CPU"
                lines = [f"A run asks for {wanted}, and cluster={limits.cluster} has no room for it."]
                raise RefusedError("\n".join([*lines, *free_lines(nodes)]), code="cluster_too_small")
            _require_one_gpu_each(points, on_gpus=limits.device == "gpu")
            require_shared_folder(next(filter(Path.is_dir, (path.resolve(), *path.resolve().parents))), usable)
            hosts = [Host(node.cores, node.memory, list(node.gpus), node.devices, node) for node in usable]
            yield session, Packer(hosts, session.stop, session.display.say)
        return
    machine, notes = inspect_machine(path), list[str]()
    named, note = choose_gpus(limits.device, machine, jax_has_cuda=jax_has_cuda())
    _require_one_gpu_each(points, on_gpus=bool(named))
    gpus = named if ":" in limits.device else machine.gpus if named or env_on_gpu else ()
    if env_on_gpu:
        gpu_for_envs(env_on_gpu, machine)
    _, budget, cores = host_limits(limits, machine, notes)
    host = Host(cores.amount, budget.amount - own_bytes, [gpu.free_bytes / gpu.usable_bytes for gpu in gpus], gpus)
    with Session().opened(limits.cores) as session:
        for text in filter(None, [note, *notes]):
            session.display.say(f"Note: {text}")
        yield session, Packer([host], session.stop, session.display.say)


def _require_one_gpu_each(points: Sequence[Settings], *, on_gpus: bool) -> None:
    if on_gpus and (most := max(point.learners or 1 for point in points)) > 1:
        message = f"learners={most}: each run of a search gets a part of one GPU. Leave it out, or use snugrl train."
        raise InputError(message, code="setting_conflict")


def limit_settings(points: Sequence[Settings], shared: Mapping[str, Any]) -> Settings:
    """The first point, with the `shared` settings that limit all runs together."""
    limits = with_changes(points[0], {"workers": "auto", **shared})
    wants_gpu = limits.device == "auto" and any(point.gpu_memory for point in points)
    return with_changes(limits, {"device": "gpu"}) if wants_gpu else limits


def threads_per_run(hosts: Sequence[Host], runs: int) -> int:
    """With fewer runs than cores, each gets several. That is fixed at the start, because it changes rounding."""
    cores = [host.cores for host in hosts]
    return int(max(1, min(sum(cores) // runs, min(cores))))
