"""Runs a worker on another node, behind a small Ray actor that relays its calls.

Unlike a bare actor, it has deadlines, stacks and exit signals, and its variables are set before Python starts.
"""

from __future__ import annotations

import os
import pickle
import tempfile
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any

from snugrl.config.local_modules import collect_sources
from snugrl.config.references import UserCode
from snugrl.config.settings import EnvSettings
from snugrl.config.units import format_size
from snugrl.errors import FaultError, RefusedError
from snugrl.resources.nodes import Node, ResourceRequest
from snugrl.runtime.cluster.connection import START_SECONDS, on_node
from snugrl.runtime.processes.faults import error_reply
from snugrl.runtime.processes.worker import POLL_SECONDS, LocalChannel, WorkerConfig
from snugrl.system import compile_cache
from snugrl.system.cuda import VISIBLE, gpu_variables
from snugrl.system.gpus import nvml_inventory, visible_gpus
from snugrl.system.heartbeat import Heartbeat


class Relay:
    """The Ray actor. It starts a worker on its node, and passes calls on to it."""

    def start(self, pickled: bytes, share: float) -> bytes | None:
        """Gives an error reply if the GPU that Ray chose has less free memory than Ray believes."""
        config: WorkerConfig = pickle.loads(pickled)
        self._temp_dir = tempfile.TemporaryDirectory(prefix="snugrl-")
        environment = {**config.environment, "TMPDIR": self._temp_dir.name}
        # A folder of the trainer's machine may mean nothing here.
        environment |= compile_cache.prepare(int(environment.get("PJRT_NPROC", 1)))
        if share:
            chosen = os.environ[VISIBLE]
            gpus = visible_gpus(nvml_inventory(), chosen)[0]
            environment |= gpu_variables(gpus[0]) if gpus else {VISIBLE: chosen}
            if gpus and (needed := int(share * gpus[0].usable_bytes)) > gpus[0].free_bytes:
                message = (
                    f"{config.name} was given GPU {chosen} by Ray, needs {format_size(needed)} of it, and "
                    f"{format_size(gpus[0].free_bytes)} is free. End the programs that use it without Ray."
                )
                return error_reply(RefusedError(message, code="gpu_memory_taken"), config.name)
        self._channel = LocalChannel(config._replace(environment=environment))
        return None

    def call(self, request: bytes) -> tuple[bytes, bytes]:
        self._channel.send(request)
        while (reply := self._channel.receive(POLL_SECONDS)) is None:
            pass
        return reply, self._channel.shared_memory[:]

    def interrupt(self) -> None:
        self._channel.interrupt()

    def close(self) -> None:
        self._channel.close()
        self._temp_dir.cleanup()


class RayChannel:
    """A Channel to a worker that it starts on a node, through a Relay."""

    def __init__(self, config: WorkerConfig, node: Node, request: ResourceRequest) -> None:
        import ray

        self._ray, self._name, self._node = ray, config.name, node
        self.shared_memory = bytearray(config.shared_bytes)
        self.lost = False
        """Whether the relay has gone, most likely with its node."""
        share = node.share_of(request)
        resources = {"num_cpus": request.cores, "memory": request.memory, "num_gpus": share}
        # A second thread, so that `interrupt` and `close` get past a call that is under way.
        actor = ray.remote(Relay).options(max_concurrency=2, scheduling_strategy=on_node(node), **resources)
        self._relay: Any = actor.remote()
        self._starting: Any = self._relay.start.remote(pickle.dumps(config), share)
        self._started_at = time.monotonic()
        self._request: bytes | None = None
        self._pending: Any = None
        self._fault_reply: bytes | None = None

    @property
    def starting(self) -> bool:
        return self._starting is not None

    def send(self, request: bytes) -> None:
        self._request = request
        self._forward()

    def receive(self, timeout: float) -> bytes | None:
        try:
            if self._starting is not None and not self._fault_reply:
                self._fault_reply, self._starting = self._ray.get(self._starting, timeout=timeout), None
                self._forward()
            if self._fault_reply:
                return self._fault_reply
            reply, self.shared_memory[:] = self._ray.get(self._pending, timeout=timeout)
            return reply  # type: ignore[no-any-return]
        except self._ray.exceptions.GetTimeoutError:
            if self._starting is not None and time.monotonic() - self._started_at > START_SECONDS:
                message = (
                    f"Ray did not start {self._name.lower()} on {self._node.name} within {START_SECONDS:g} s. "
                    "Another job may have taken what was free there: see `ray status`."
                )
                self._fault_reply = error_reply(RefusedError(message, code="cluster_busy"), self._name)
        except self._ray.exceptions.RayError as error:
            self.lost = True
            message = f"{self._name} was lost on node {self._node.name} ({type(error).__name__})."
            self._fault_reply = error_reply(FaultError(message, kind="crash", source="env", retry=True), self._name)
        return self._fault_reply

    def interrupt(self) -> None:
        self._relay.interrupt.remote()

    def close(self) -> None:
        if not self._fault_reply and self._starting is None:
            with suppress(self._ray.exceptions.RayError):
                self._ray.get(self._relay.close.remote(), timeout=START_SECONDS)
        self._ray.kill(self._relay)

    def _forward(self) -> None:
        if self._starting is None and self._request is not None and not self._fault_reply:
            self._pending, self._request = self._relay.call.remote(self._request), None


@dataclass(frozen=True)
class PackagedService:
    """A pickled service, which a relay can pass on without importing its modules."""

    service: bytes

    @classmethod
    def of(cls, service: Any, settings: EnvSettings, code: UserCode) -> PackagedService:
        if hasattr(service, "code"):  # A sweep's runs have their code in their folders.
            service = replace(service, code=collect_sources(settings.code_names, code))
        return cls(pickle.dumps(service))

    def open(self, beat: Heartbeat, shared_memory: Any) -> AbstractContextManager[Any]:
        opened: AbstractContextManager[Any] = pickle.loads(self.service).open(beat, shared_memory)
        return opened
