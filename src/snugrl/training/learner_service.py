"""A learner on another node. It runs the trainer's programs too, and needs neither the env nor the user's code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from snugrl.compiling import Program, compile_program, disable_async_dispatch
from snugrl.errors import RefusedError
from snugrl.learners import Learners
from snugrl.system.heartbeat import Heartbeat

JOIN_SECONDS = 120


class Held(NamedTuple):
    """Stands for an earlier result, of which each learner still holds its part."""

    number: int


class ExportedProgram(NamedTuple):
    """A program of flat arguments and results, as any process can compile it."""

    serialized: bytes
    arguments: list[PartitionSpec]
    results: list[PartitionSpec]
    donate: tuple[int, ...]

    def compile(self, learners: Learners) -> Program:
        """Its `run` takes this process's part of any argument that is not on the learners yet."""
        assert learners.mesh is not None
        exported, mesh = jax.export.deserialize(bytearray(self.serialized)), learners.mesh
        wanted, results = ([NamedSharding(mesh, spec) for spec in specs] for specs in (self.arguments, self.results))
        shapes = [
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)
            for aval, sharding in zip(exported.in_avals, wanted, strict=True)
        ]
        program = compile_program(exported.call, *shapes, donate=self.donate, out_shardings=results)

        def placed(leaf: Any, sharding: NamedSharding) -> Any:
            if getattr(leaf, "sharding", None) == sharding:
                return leaf
            return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

        return program._replace(run=lambda *leaves: jax.block_until_ready(program.run(*map(placed, leaves, wanted))))


def join(coordinator: str, count: int, rank: int) -> None:
    """Call before JAX starts. Rank 0 listens at `coordinator`, and on no other address."""
    jax.distributed.initialize(
        coordinator,
        count,
        rank,
        cluster_detection_method="deactivate",
        initialization_timeout=JOIN_SECONDS,
        coordinator_bind_address=coordinator,
    )


@dataclass(frozen=True)
class LearnerService:
    """What a worker needs to become a learner."""

    platform: str

    @contextmanager
    def open(self, beat: Heartbeat, shared_memory: Any) -> Iterator[RemoteLearner]:
        yield RemoteLearner(self.platform)


class RemoteLearner:
    """The programs and the arrays of one learner."""

    def __init__(self, platform: str) -> None:
        self._platform = platform
        self._programs: dict[int, Program] = {}
        self._held: dict[int, Any] = {}

    def version(self) -> str:
        return str(jax.__version__)

    def join(self, coordinator: str, count: int, rank: int) -> None:
        disable_async_dispatch()
        join(coordinator, count, rank)
        if (found := jax.default_backend()) != self._platform:
            message = f"Learner {rank} is planned for a {self._platform.upper()}, and its JAX has started on the "
            raise RefusedError(f"{message}{found.upper()}. See `snugrl doctor` on its node.", code="wrong_device")
        self._learners = Learners(jax.devices())

    def compile(self, number: int, program: ExportedProgram) -> None:
        self._programs[number] = program.compile(self._learners)

    def run(self, number: int, arguments: Sequence[Any], first_result: int, dropped: Sequence[int]) -> None:
        """Keeps the results under the numbers from `first_result` up. The trainer no longer has those `dropped`."""
        for each in dropped:
            del self._held[each]
        leaves = (self._held[each.number] if isinstance(each, Held) else each for each in arguments)
        self._held.update(enumerate(self._programs[number].run(*leaves), first_result))
