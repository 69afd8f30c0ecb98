"""Advances a wave, the seeds that train at once: each loop on a thread, or all in one vmapped program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple

import jax
import numpy as np

from snugrl.envs.step import Episode
from snugrl.envs.vector.base import VectorEnv
from snugrl.errors import SnugError
from snugrl.training.fused_loop import BufferRef, FusedLoop, FusedPrograms
from snugrl.training.loop import Loop
from snugrl.training.programs import HostParts, Programs
from snugrl.training.train_spec import TrainSpec

Outcome = list[Episode] | SnugError
"""The episodes that ended in a chunk, or the fault that cut it short."""


class Chunk(NamedTuple):
    """How far a loop may go in one call: the arguments of `Loop.advance`."""

    rounds: int
    seconds: float


class Wave:
    """The loops of some seeds, which advance together. This one runs on the caller's thread, as host envs need."""

    def __init__(self, loops: Sequence[Loop]) -> None:
        self.loops = loops

    def advance(self, chunks: Mapping[int, Chunk]) -> dict[int, Outcome]:
        """Trains for a chunk, by each loop's index. One that is left out has finished."""
        return {index: _outcome(self.loops[index].advance, *chunk) for index, chunk in chunks.items()}

    def close(self) -> None:
        for loop in self.loops:
            loop.close()


def make_wave(
    programs: Programs, seeds: Sequence[int], envs: VectorEnv | None = None, host: HostParts | None = None
) -> Wave:
    """Only the fused loop takes more than one seed. `envs` and `host` are as for `Programs.loop`."""
    if isinstance(programs.training, FusedPrograms) and programs.vmap_width > 1:
        return VmappedWave(programs.train_spec, programs.training, seeds, programs.vmap_width)
    if isinstance(programs.training, FusedPrograms) and len(seeds) > 1:
        return ThreadedWave(programs.train_spec, programs.training, seeds)
    return Wave([programs.loop(seed, envs, host) for seed in seeds])


class ThreadedWave(Wave):
    """A thread for each seed. Each runs the program that it would run alone, so the wave changes none of its bits."""

    loops: list[FusedLoop]

    def __init__(self, train_spec: TrainSpec, programs: FusedPrograms, seeds: Sequence[int]) -> None:
        self.loops = [FusedLoop(train_spec, programs, seed) for seed in seeds]
        self._threads = ThreadPoolExecutor(len(seeds))

    def advance(self, chunks: Mapping[int, Chunk]) -> dict[int, Outcome]:
        # The same rounds for all, so that none falls behind and ends up running alone.
        rounds = min(self.loops[index].rounds_within(*chunk) for index, chunk in chunks.items())
        for loop in self.loops:
            loop.num_seeds = len(chunks)
        futures = {index: self._threads.submit(_outcome, self.loops[index].run, rounds) for index in chunks}
        wait(futures.values())
        return {index: future.result() for index, future in futures.items()}

    def close(self) -> None:
        self._threads.shutdown()
        super().close()


class VmappedWave(Wave):
    """One program for all seeds. Its width is fixed, so a place whose seed is missing or finished runs along unread."""

    loops: list[FusedLoop]

    def __init__(self, train_spec: TrainSpec, programs: FusedPrograms, seeds: Sequence[int], width: int) -> None:
        self._programs, self._buffer = programs, BufferRef()
        self.loops = [FusedLoop(train_spec, programs, seed, self._buffer, (n,)) for n, seed in enumerate(seeds)]
        self._padding = [programs.initial_state(seeds[0]) for _ in range(width - len(seeds))]

    def advance(self, chunks: Mapping[int, Chunk]) -> dict[int, Outcome]:
        loops, buffer, began = self.loops, self._buffer, perf_counter()
        rounds = min(loops[index].rounds_within(*chunk) for index, chunk in chunks.items())
        runners = [loop.runner for loop in loops] + self._padding
        idle = [min(loops[n].idle_rounds, rounds) if n in chunks else rounds for n in range(len(runners))]
        arguments = runners, buffer.store, np.int32(rounds), np.array(idle, np.int32)
        runners, buffer.store, stats = self._programs.chunk.run(*arguments)
        for loop, runner in zip(loops, runners, strict=False):
            loop.runner, loop.num_seeds = runner, len(chunks)
        self._padding, stats = runners[len(loops) :], jax.tree.map(np.asarray, stats)
        seconds = perf_counter() - began
        return {n: _outcome(loops[n].read, jax.tree.map(itemgetter(n), stats), rounds, seconds) for n in chunks}


def _outcome(call: Callable[..., list[Episode]], *arguments: Any) -> Outcome:
    try:
        return call(*arguments)
    except SnugError as fault:
        return fault
