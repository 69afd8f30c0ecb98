"""Starts a trainer's workers, on this machine or on a cluster, and builds vector envs on them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.envs.spec import Spec
from snugrl.envs.vector.state import NOT_REPLAYED, shared_bytes
from snugrl.envs.vector.worker_service import EVALUATION, TRAINING, EnvService, EnvSlice
from snugrl.envs.vector.workers import WorkerVectorEnv
from snugrl.errors import FaultError
from snugrl.resources import variables
from snugrl.resources.budget import Resources, gpu_for_envs, gpu_share_bytes
from snugrl.resources.nodes import ResourceRequest, after_request, place
from snugrl.resources.probe import Probe, ProbeService
from snugrl.resources.workers import WorkerPlacement, place_on_cluster
from snugrl.runs.events import Link, Restarted
from snugrl.runtime.cluster.connection import live_nodes
from snugrl.runtime.cluster.relay import PackagedService, RayChannel
from snugrl.runtime.hangs import GRACE_SECONDS
from snugrl.runtime.processes.worker import Channel, LocalChannel, Service, Worker, WorkerConfig
from snugrl.runtime.processes.worker_group import WorkerGroup
from snugrl.runtime.restarts import RestartPolicy
from snugrl.training.actor import ActorService


class WorkerFactory:
    """The source of a trainer's workers. It places them, and applies the restart policy to them."""

    def __init__(self, settings: Settings, code: UserCode, resources: Resources, link: Link, restarts: int) -> None:
        """`restarts` is how many the run has left."""
        self.settings, self.code, self._resources, self._link = settings, code, resources, link
        self.restarts = RestartPolicy(restarts if settings.supervise else 0, link.signalled)
        self._remote: dict[int, RayChannel] = {}
        self._lost: set[str] = set()
        self.report_rounding = cache(partial(link.finding, "rounding", "env"))
        """Reports each message once, however many seeds and workers see it."""

    def probe(self, stacks: Any, workers: int) -> Probe:
        """Probes the env in a worker, which shows what one costs and keeps the env's libraries out of the trainer."""
        settings, resources = self.settings, self._resources
        gpu = None if settings.workers_on_cluster else gpu_for_envs(settings, resources.machine)
        placement = WorkerPlacement(
            EnvSlice(range(1), range(0), False), 1, gpu, gpu_share_bytes(gpu, settings.env_gpu_memory) if gpu else 0
        )
        if settings.workers_on_cluster:
            placement = place_on_cluster(settings, [placement] * (settings.workers or 1), 0, resources.nodes)[0]
        channel = self._channel("The probe's worker", ProbeService(settings, self.code, stacks, workers), placement)
        with Worker(channel, self._on_wait) as worker:
            return worker.call("probe")  # type: ignore[no-any-return]

    @contextmanager
    def vector_envs(
        self, spec: Spec, eval_spec: Spec, placements: list[WorkerPlacement]
    ) -> Iterator[tuple[WorkerVectorEnv, WorkerVectorEnv | None]]:
        """One seed's training and evaluation envs. A worker that has to move to another node changes `placements`."""
        service = ActorService if self.settings.has_actors else EnvService
        slices = [placement.env_slice for placement in placements]

        def start_worker(number: int) -> Worker:
            if (previous := self._remote.get(number)) and previous.lost:
                placements[number] = self._relocate(placements, number)
            env_slice = slices[number]
            job = service(self.settings, self.code, spec, env_slice, eval_spec)
            size = shared_bytes(spec, len(env_slice.training))
            channel = self._channel(f"Worker {number}", job, placements[number], size)
            if isinstance(channel, RayChannel):
                self._remote[number] = channel
            return Worker(channel, self._on_wait)

        with WorkerGroup(len(placements), start_worker, self._on_fault) as group:
            evaluation = None
            if slices[0].evaluation:
                evaluation = WorkerVectorEnv(group, eval_spec, slices, EVALUATION, lambda _: None)
            yield WorkerVectorEnv(group, spec, slices, TRAINING, self._report_lost_episodes), evaluation

    def _channel(self, name: str, service: Service, where: WorkerPlacement, size: int = 1) -> Channel:
        settings = self.settings
        environment = variables.for_worker(where.threads, where.gpu, where.gpu_share, actor=settings.has_actors)
        config = WorkerConfig(name, service, environment, settings.timeout if settings.supervise else math.inf, size)
        if where.node is None or where.request is None:
            return LocalChannel(config)
        config = config._replace(service=PackagedService.of(service, settings, self.code))
        return RayChannel(config, where.node, where.request)

    def _relocate(self, placements: list[WorkerPlacement], number: int) -> WorkerPlacement:
        """A lost worker's new placement. Ray is slow to declare a node dead, so other nodes are tried first."""
        placement = placements[number]
        assert placement.node and placement.request
        self._lost.add(placement.node.id)
        cards = {node.id: node.devices for node in self._resources.nodes}
        alive = [replace(node, devices=cards.get(node.id, ())) for node in live_nodes(self._lost)]
        # Ray has not yet counted the workers that have just moved.
        for other, channel in self._remote.items():
            if channel.starting and not channel.lost and (at := placements[other]).node and at.request:
                alive = after_request(alive, at.node, at.request)
        others = [node for node in alive if node.id not in self._lost and node.id in cards]
        for nodes in (others, alive):
            for ask in (placement.request, ResourceRequest(0, *placement.request[1:])):
                for node in place([ask], nodes):
                    shared = "" if ask.cores else ", where it shares a core"
                    self._link.note(f"Worker {number} continues on node {node.name}{shared}.")
                    return placement._replace(node=node, request=ask)
        message = f"Worker {number} was lost, and no node has {placement.request} free. Add one, and resume the run."
        raise FaultError(message, kind="crash", source="env")

    def _on_wait(self, seconds: float) -> None:
        self._link.beat.pulse()
        if seconds > GRACE_SECONDS and self._link.signalled():
            message = f"The run is stopping, and a worker took over {GRACE_SECONDS:g} s."
            raise FaultError(message, kind="hang", source="env")

    def _on_fault(self, fault: FaultError) -> None:
        if not self.restarts.take(fault):
            raise fault
        self._link.emit(Restarted(fault.as_finding()))

    def _report_lost_episodes(self, envs: Sequence[int]) -> None:
        message = f"In a new worker, the episodes of envs {list(envs)} {NOT_REPLAYED}"
        self._link.finding("inexact_resume", "env", message)
