"""Connects to a Ray cluster within a deadline, and lists its nodes."""

from __future__ import annotations

import importlib.util
import logging
import math
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import snugrl
from snugrl.errors import FaultError, InputError, RefusedError, needs_extra
from snugrl.resources.nodes import Node
from snugrl.runtime.cluster.capacity import free_resources

T = TypeVar("T")

_CONNECT_SECONDS = 5.0
_JOIN_SECONDS = 15.0
START_SECONDS = 25.0
"""For Ray to start a process on a node that has room for it."""


@contextmanager
def connect(address: str, lost: Collection[str] = ()) -> Iterator[list[Node]]:
    """Gives the live nodes, without those whose ids are `lost`. On exit, whatever was started on them ends."""
    if importlib.util.find_spec("ray") is None:
        raise InputError(needs_extra("cluster", "ray"), code="missing_extra")
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise _unreachable(address, f"Nothing answers there ({error})") from None
    # Ray's own handler would answer SIGTERM with a stack dump, before the checkpoint.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    import ray

    if ray.is_initialized():
        message = "This process has joined a Ray cluster already. Call ray.shutdown(), or use supervise=true."
        raise InputError(message, code="ray_already_connected")
    try:
        _call_with_timeout(_JOIN_SECONDS, partial(ray.init, address, logging_level=logging.ERROR, log_to_driver=False))
    except TimeoutError:
        raise _unreachable(address, f"What listens there did not let us join within {_JOIN_SECONDS:g} s") from None
    except Exception as error:
        raise _unreachable(address, f"Ray says: {str(error).strip()[:400].rstrip('.')}") from None
    try:
        yield _inspect_nodes([node for node in live_nodes(lost) if node.id not in lost])
    finally:
        with suppress(TimeoutError):
            _call_with_timeout(_CONNECT_SECONDS, ray.shutdown)


def live_nodes(unreachable: Collection[str] = ()) -> list[Node]:
    """`unreachable` has the ids of nodes that may be dead, though Ray has not declared it yet."""
    import ray

    def query() -> tuple[Any, Any]:
        listed = [node for node in ray.nodes() if node["Alive"]]
        return free_resources({node["NodeID"]: node["Resources"] for node in listed}, unreachable), listed

    try:
        free, listed = _call_with_timeout(_JOIN_SECONDS, query)
    except (TimeoutError, ray.exceptions.RayError):
        message = "The cluster's head no longer answers. Start it again, and resume the run."
        raise FaultError(message, kind="crash", source="env") from None
    nodes = []
    for node in sorted(listed, key=lambda node: node["NodeID"]):
        resources = free[node["NodeID"]]
        gpus = resources.get("GPU", 0.0)
        shares = tuple(min(1.0, gpus - index) for index in range(math.ceil(gpus)))
        cores, memory = resources.get("CPU", 0.0), int(resources.get("memory", 0))
        nodes.append(Node(node["NodeID"], node["NodeManagerAddress"], cores, memory, shares))
    return nodes


def require_shared_folder(folder: Path, nodes: Sequence[Node]) -> None:
    """Refuses unless every node mounts this folder."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".") as marker:
        name = marker.name
        missing = [node.name for node, found in _run_on_each(nodes, lambda: Path(name).exists()).items() if not found]
    if missing:
        raise RefusedError(
            f"Runs write into {folder}, which these nodes do not have: {', '.join(missing)}.\n"
            "Give --out a folder on a file system that every node mounts at the same path.",
            code="folder_not_shared",
        )


def on_node(node: Node) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node.id, soft=False)


def own_node() -> tuple[str, str]:
    """The id and the address of the node that this process is on."""
    import ray

    return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()


def _call_with_timeout(seconds: float, call: Callable[[], T]) -> T:
    """Uses a thread, since Ray retries for minutes, and its `init` would take over SIGTERM on the main one."""
    return in_background(call).result(seconds)


def in_background(call: Callable[[], T]) -> Future[T]:
    """On a thread that the process does not wait for when it exits."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def _unreachable(address: str, what: str) -> RefusedError:
    return RefusedError(
        f"cluster={address} asks for a Ray cluster, and none is available. {what}.\n"
        "Check it with `ray status`, run snugrl on one of its nodes, and give it the cluster's RAY_AUTH_MODE and token."
        "\nIt runs on this machine with:  cluster=none",
        code="cluster_unreachable",
    )


def _inspect_nodes(nodes: list[Node]) -> list[Node]:
    """Adds the GPUs of the nodes that could take a worker, and refuses if one of them has another snugrl."""

    # Nested, so that it is pickled by value, for a node that cannot import it.
    def inspect() -> tuple[str, Any]:
        try:
            import snugrl
            from snugrl.system.gpus import nvml_inventory
        except ImportError:
            return "no snugrl", ()
        return f"snugrl {snugrl.__version__}", nvml_inventory()[0]

    answers = _run_on_each([node for node in nodes if node.cores >= 1], inspect)
    for node, (version, _) in answers.items():
        if version != f"snugrl {snugrl.__version__}":
            raise RefusedError(
                f"Node {node.name} has {version}, and this is snugrl {snugrl.__version__}. "
                "Install the same in the Python that `ray start` runs in there.",
                code="node_version_mismatch",
            )
    return [replace(node, devices=tuple(answers[node][1])) if node in answers else node for node in nodes]


def _run_on_each(nodes: Sequence[Node], function: Callable[[], Any]) -> dict[Node, Any]:
    import ray

    task = ray.remote(num_cpus=0, max_retries=0)(function)
    tasks = {node: task.options(scheduling_strategy=on_node(node)).remote() for node in nodes}
    deadline, answers = time.monotonic() + START_SECONDS, {}
    for node, answer in tasks.items():
        try:
            answers[node] = ray.get(answer, timeout=max(0.0, deadline - time.monotonic()))
        except ray.exceptions.RayError as error:
            message = f"Node {node.name} did not run a small task ({type(error).__name__}). See `ray status`."
            raise RefusedError(message, code="node_unresponsive") from None
    return answers
