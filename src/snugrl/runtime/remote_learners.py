"""Learners across a Ray cluster: the trainer is the first, and has the others run every program with it."""

from __future__ import annotations

import itertools
import pickle
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from snugrl.compiling import Program, disable_async_dispatch, flatten_tree, is_key
from snugrl.config.settings import Settings
from snugrl.errors import FaultError, InputError, RefusedError, SnugError
from snugrl.learners import Learners
from snugrl.resources import variables
from snugrl.resources.budget import Resources
from snugrl.resources.nodes import Node
from snugrl.runs.events import Link
from snugrl.runtime.cluster.connection import in_background
from snugrl.runtime.cluster.relay import PackagedService, RayChannel
from snugrl.runtime.processes.worker import POLL_SECONDS, Worker, WorkerConfig
from snugrl.training.learner_service import ExportedProgram, Held, LearnerService, join

T = TypeVar("T")
_GRACE_POLLS = 50
"""Once a learner has failed, this one included, how long the others get to show that they were the cause."""


class _Remote(NamedTuple):
    """A learner on another node."""

    rank: int
    node: Node
    channel: RayChannel
    worker: Worker


class _Group:
    """Calls all the other learners at once, and names the one that is lost."""

    def __init__(self, members: Sequence[_Remote]) -> None:
        self.members = members

    def call(self, own: Callable[[], T], request: Callable[[int], tuple[Any, ...]]) -> tuple[T, list[Any]]:
        """Does `own` here while each answers the `request` for its rank. It may wait for ever on one that is gone."""
        for member in self.members:
            member.worker.send(*request(member.rank))
        result, waiting, answers, errors = in_background(own), list(self.members), {}, list[SnugError]()
        grace = _GRACE_POLLS
        while waiting and grace:
            for member in [each for each in waiting if each.worker.ready(POLL_SECONDS / len(waiting))]:
                waiting.remove(member)
                try:
                    answers[member.rank] = member.worker.receive()
                except SnugError as error:
                    if member.channel.lost:
                        raise _lost(member) from None
                    errors.append(_failed(member, error))
            grace -= bool(errors or (result.done() and result.exception()))
        if errors:
            raise errors[0]
        return result.result(), [answers[member.rank] for member in self.members]


def _lost(member: _Remote) -> FaultError:
    message = f"Learner {member.rank} was lost with its node, {member.node.name}."
    return FaultError(message, kind="crash", source="learner", retry=True, details={"lost_node": member.node.id})


def _failed(member: _Remote, error: SnugError) -> SnugError:
    if not isinstance(error, FaultError):
        return error
    return FaultError(f"On node {member.node.name}: {error}", kind="crash", source="learner", retry=True)


class RemoteLearners(Learners):
    """One device of each process. Programs reach the others exported, and their results stay there."""

    def __init__(self, group: _Group) -> None:
        super().__init__(jax.devices())
        self._group, self._programs, self._results = group, itertools.count(), 0
        self._held: dict[int, int] = {}
        """The number of each result that is still alive here, by its `id`."""
        self._dropped: list[int] = []

    def _compile(self, function: Callable[..., Any], shapes: Any, donate: tuple[int, ...], shardings: Any) -> Program:
        leaves, unflatten = flatten_tree(shapes)
        traced: list[Any] = []

        def flat(*leaves: Any) -> list[Any]:
            traced.append(function(*unflatten(leaves)))
            return jax.tree.leaves(traced[-1])

        try:
            serialized = bytes(jax.export.export(jax.jit(flat))(*leaves).serialize())
        except NotImplementedError as error:
            raise InputError(
                f"This run's programs cannot be sent to other nodes ({error}). A scripted policy, or an env that calls "
                "back into Python, needs all its learners on one machine: cluster=none.",
                code="setting_conflict",
            ) from None
        results, unflatten_results = flatten_tree(jax.tree.broadcast(shardings, traced.pop()))
        donated = [index in donate for index, argument in enumerate(shapes) for _ in jax.tree.leaves(argument)]
        specs = [leaf.sharding.spec for leaf in leaves], [sharding.spec for sharding in results]
        exported = ExportedProgram(serialized, *specs, tuple(np.flatnonzero(donated).tolist()))
        number = next(self._programs)
        program, _ = self._group.call(lambda: exported.compile(self), lambda _: ("compile", number, exported))

        def run(*arguments: Any) -> Any:
            return unflatten_results(self._run(number, program, jax.tree.leaves(arguments)))

        return program._replace(run=run)

    def _run(self, number: int, program: Program, leaves: list[Any]) -> list[Any]:
        held = [self._held.get(id(leaf)) for leaf in leaves]
        leaves = [x if n is not None or is_key(x) else np.asarray(x) for x, n in zip(leaves, held, strict=True)]
        sent = [leaf if n is None else Held(n) for leaf, n in zip(leaves, held, strict=True)]
        dropped, self._dropped = self._dropped, []
        results: list[Any] = self._group.call(
            lambda: program.run(*leaves), lambda _: ("run", number, sent, self._results, dropped)
        )[0]
        for result in results:
            self._held[id(result)], self._results = self._results, self._results + 1
            weakref.finalize(result, self._drop, id(result))
        return results

    def _drop(self, key: int) -> None:
        self._dropped.append(self._held.pop(key))


@contextmanager
def start_remote_learners(settings: Settings, resources: Resources, address: str, link: Link) -> Iterator[Learners]:
    """Starts the other learners, and JAX here with them. They reach this process at `address`."""
    service = PackagedService(pickle.dumps(LearnerService("gpu" if resources.gpu else "cpu")))
    with ExitStack() as stack:
        members = []
        for rank, (node, request) in enumerate(resources.remote_learners, 1):
            environment = variables.for_remote_learner(int(request.cores), gpu=bool(request.gpu))
            config = WorkerConfig(f"Learner {rank}", service, environment, settings.timeout, learns=True)
            channel = stack.enter_context(closing(RayChannel(config, node, request)))
            members.append(_Remote(rank, node, channel, Worker(channel, lambda _: link.beat.pulse())))
        group = _Group(members)
        for member, version in zip(members, group.call(lambda: None, lambda _: ("version",))[1], strict=True):
            if version != jax.__version__:
                message = f"Node {member.node.name} has JAX {version}, and this is {jax.__version__}. Install the same."
                raise RefusedError(message, code="node_version_mismatch")
        coordinator, count = _free_port(address), len(members) + 1

        def start_here() -> None:
            disable_async_dispatch()
            join(coordinator, count, 0)
            jax.devices()

        group.call(start_here, lambda rank: ("join", coordinator, count, rank))
        yield RemoteLearners(group)


def _free_port(host: str) -> str:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as server:
        return f"{f'[{host}]' if ':' in host else host}:{server.getsockname()[1]}"
