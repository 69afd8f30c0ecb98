"""Runs tasks side by side, each as soon as a machine has its cores, memory and part of a GPU free."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from snugrl.errors import RefusedError, SnugError
from snugrl.experiments.sweeps.service import error_json
from snugrl.resources.nodes import Node, ResourceRequest
from snugrl.runtime.cluster.relay import RayChannel
from snugrl.runtime.processes.worker import POLL_SECONDS, Channel, LocalChannel, Service, Worker, WorkerConfig
from snugrl.system.cuda import gpu_variables
from snugrl.system.machine import Gpu
from snugrl.system.signals import StopRequests

_INTERRUPT_SECONDS = 1.0
_MAX_RETRIES = 3
NO_WORKER = "no_worker"
"""A key of the outcome of a task that has lost its worker or got none, and so says nothing about its run."""
_SLACK_BYTES = 48 * 2**20
_SLACK_SHARE = 0.02


def with_slack(planned_bytes: int) -> int:
    """The memory to reserve for a run. It plans again as it starts, and measures a little differently."""
    return int(planned_bytes * (1 + _SLACK_SHARE)) + _SLACK_BYTES


@dataclass
class Host:
    """The free resources of this machine, or of a Ray node."""

    cores: float
    memory: int
    gpu_shares: list[float]
    """The free fraction of each GPU."""
    gpus: Sequence[Gpu] = ()
    node: Node | None = None
    lost_processes: int = 0
    """How many of Ray's processes there have died. Ray takes a while to tell whether the node went with them."""

    def gpu_share(self, request: ResourceRequest, gpu: int) -> float:
        if self.node or isinstance(request.gpu, float):
            return self.node.share_of(request) if self.node else request.gpu
        return request.gpu / self.gpus[gpu].usable_bytes

    def gpu_for(self, request: ResourceRequest) -> int | None:
        """The index of the freest GPU, if the task fits there."""
        gpu = max(range(len(self.gpu_shares)), key=self.gpu_shares.__getitem__, default=None)
        return gpu if gpu is not None and self.gpu_share(request, gpu) <= self.gpu_shares[gpu] + 1e-9 else None

    def fits(self, request: ResourceRequest) -> bool:
        has_gpu = not request.gpu or self.gpu_for(request) is not None
        return request.cores <= self.cores and request.memory <= self.memory and has_gpu

    def reserve(self, request: ResourceRequest, gpu: int | None, sign: int = 1) -> None:
        self.cores, self.memory = self.cores - sign * request.cores, self.memory - sign * request.memory
        if gpu is not None:
            self.gpu_shares[gpu] -= sign * self.gpu_share(request, gpu)


class Task(NamedTuple):
    """One call of `method` on a `service`, in a worker."""

    name: str
    service: Service
    method: str
    argument: Any
    request: ResourceRequest
    shares_worker: bool = False
    """Whether its worker stays for a later task with an equal service and request."""


class _RunningTask(NamedTuple):
    """A task, and where it runs."""

    task: Task
    worker: Worker
    host: Host
    gpu: int | None


@dataclass
class Packer:
    """A bin packer that runs tasks on hosts, the largest first, so that small ones fill the gaps."""

    hosts: list[Host]
    stop: StopRequests
    say: Callable[[str], None]
    _waiting: list[Task] = field(default_factory=list)
    _running: list[_RunningTask] = field(default_factory=list)
    _idle: list[_RunningTask] = field(default_factory=list)
    """Workers that are kept, with their last tasks. They hold their resources until another task needs those."""
    _retries: Counter[str] = field(default_factory=Counter)

    def run(self, tasks: Sequence[Task], on_poll: Callable[[list[str]], None]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Gives each task's name and outcome as it ends, and takes more by `submit` meanwhile.

        `on_poll` gets the names of those that run.
        """
        self._waiting += sorted(tasks, key=lambda task: -task.request.memory)
        interrupted_at = -math.inf
        try:
            while self._running or (self._waiting and not self.stop.signals):
                if not self.stop.signals:
                    self._waiting = [task for task in self._waiting if not self._start(task)]
                elif self.stop.forced:
                    return
                elif time.monotonic() - interrupted_at > _INTERRUPT_SECONDS:
                    # Again and again, since a run that is only starting does not listen yet.
                    interrupted_at = time.monotonic()
                    for each in self._running:
                        each.worker.channel.interrupt()
                if not self._running:
                    stranded, self._waiting = self._waiting, []
                    yield from ((task.name, error_json(_no_room(task.request))) for task in stranded)
                for each in [each for each in self._running if each.worker.ready(POLL_SECONDS / len(self._running))]:
                    if (outcome := self._end(each)) is None:
                        self._waiting.insert(0, each.task)
                    else:
                        yield each.task.name, outcome
                on_poll([each.task.name for each in self._running])
        finally:
            self._waiting.clear()
            self._close(self._running)

    def submit(self, task: Task) -> None:
        """Adds a task for `run`. It starts at once if there is room."""
        if self._waiting or self.stop.signals or not self._start(task):
            self._waiting.append(task)

    def has_room(self, request: ResourceRequest) -> bool:
        """Whether no task waits, and one of this size is likely to start at once."""
        return not self._waiting and bool(self._idle or not self._running or _host_for(request, self.hosts))

    def close(self) -> None:
        """Ends the workers that are left."""
        self._close(self._running)
        self._close(self._idle)

    def all_fit(self, tasks: Sequence[Task]) -> bool:
        hosts = [replace(host, gpu_shares=list(host.gpu_shares)) for host in self.hosts]
        for task in tasks:
            if (host := _host_for(task.request, hosts)) is None:
                return False
            host.reserve(task.request, host.gpu_for(task.request) if task.request.gpu else None)
        return True

    def _start(self, task: Task) -> bool:
        wanted = task.service, task.request
        if kept := next((each for each in self._idle if (each.task.service, each.task.request) == wanted), None):
            self._idle.remove(kept)
            self._running.append(kept._replace(task=task))
            kept.worker.send(task.method, task.argument)
            return True
        while (host := _host_for(task.request, self.hosts)) is None:
            if not self._idle:
                return False
            self._close([self._idle.pop(0)])
        gpu = host.gpu_for(task.request) if task.request.gpu else None
        view = gpu_variables(None if gpu is None or host.node else host.gpus[gpu], by_number=False)
        config = WorkerConfig("A worker" if task.shares_worker else f"Run {task.name}", task.service, view, math.inf)
        channel: Channel = RayChannel(config, host.node, task.request) if host.node else LocalChannel(config)
        self._running.append(_RunningTask(task, Worker(channel), host, gpu))
        self._running[-1].worker.send(task.method, task.argument)
        host.reserve(task.request, gpu)
        return True

    def _end(self, ended: _RunningTask) -> dict[str, Any] | None:
        """None if the task went with its node, and should go on elsewhere."""
        task, worker, host, gpu = ended
        self._running.remove(ended)
        try:
            with ExitStack() as stack:
                stack.callback(host.reserve, task.request, gpu, -1)
                outcome: dict[str, Any] = stack.enter_context(worker).receive()
                if task.shares_worker and outcome["status"] == "finished":
                    self._idle.append(ended)
                    stack.pop_all()
                return outcome
        except SnugError as error:
            channel = worker.channel
            if not isinstance(channel, RayChannel) or not (channel.lost or (host.lost_processes and channel.starting)):
                return error_json(error) | {NO_WORKER: True}
            host.lost_processes += 1
            if channel.starting:
                self.hosts = [other for other in self.hosts if other is not host]
            else:
                self._retries[task.name] += 1
            if self._retries[task.name] > _MAX_RETRIES:
                return error_json(error) | {NO_WORKER: True}
            self.say(f"{error} It goes on from its last checkpoint.")
            return None

    @staticmethod
    def _close(workers: list[_RunningTask]) -> None:
        with suppress(SnugError), ExitStack() as stack:  # An idle one may have gone with its node.
            while workers:
                task, worker, host, gpu = workers.pop()
                host.reserve(task.request, gpu, -1)
                stack.push(worker)


def _host_for(request: ResourceRequest, hosts: Sequence[Host]) -> Host | None:
    fitting = (host for host in hosts if host.fits(request))
    return max(fitting, key=lambda host: (-host.lost_processes, host.cores), default=None)


def _no_room(request: ResourceRequest) -> RefusedError:
    message = f"It needs {request}, and no machine has that free. Add one, and resume."
    return RefusedError(message, code="does_not_fit", details={NO_WORKER: True})
