"""The fused loop: a JAX env, the device store, `act` and `update` in one program, run a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from snugrl.algos.algorithm import Batch, Replay
from snugrl.compiling import compile_program, from_named, named_arrays, shapes_of
from snugrl.envs.step import Arrays, Episode, Row
from snugrl.pools.jax_pool import EnvBatch, Tally, read_tallies, read_tally, start_envs, tick_envs
from snugrl.replay.device_store import DeviceStore, StoreTransfer
from snugrl.replay.pieces import Piece
from snugrl.runners import counters as count
from snugrl.runners.blueprint import SUMS, Blueprint
from snugrl.runners.loop import Position, Stored
from snugrl.runners.rows import carry_columns, row_columns
from snugrl.seeding import key_words

_ROWS_PER_CHUNK = 65_536


class World(NamedTuple):
    """All that changes as a seed trains, but for its store."""

    state: Any
    carry: Any
    envs: EnvBatch
    counters: Any
    sums: Any


class FusedPrograms:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        assert blueprint.jax_env is not None
        self._env = blueprint.jax_env
        self.most_rounds = max(1, _ROWS_PER_CHUNK // (blueprint.cadence.ticks * blueprint.settings.envs))
        start, words = jax.jit(self._start), key_words(0, "init")
        self.world: World = start.eval_shape(words, words, count.SHAPE)
        self.start = compile_program(start, words, words, count.SHAPE)
        self.transfer = StoreTransfer(blueprint.layout) if isinstance(blueprint.algorithm.data, Replay) else None
        store = self.transfer and self.transfer.shapes
        self.chunk = compile_program(self._chunk, self.world, store, np.int32(0), np.int32(0), donate=(0, 1))
        self.working_bytes = max(self.chunk.working_bytes, self.transfer.working_bytes if self.transfer else 0)

    def _start(self, init_words: Any, env_words: Any, counters: Any) -> World:
        blueprint, envs = self._blueprint, self._blueprint.settings.envs
        carry = blueprint.algorithm.initial_carry(envs)
        return World(blueprint.init(init_words), carry, start_envs(self._env, envs, env_words), counters, SUMS)

    def _chunk(self, world: World, store: DeviceStore | None, rounds: Any, idle_rounds: Any) -> Any:
        """Runs `rounds` rounds. The count is an argument, so chunks of every length are the same program."""
        shapes = shapes_of(world.envs.tally, self.most_rounds, self._blueprint.cadence.ticks)
        tallies = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

        def one_round(index: Any, carried: Any) -> Any:
            world, store, tallies = carried
            if store is None:
                world, tally = self._rollout_round(world)
            else:
                world, store, tally = self._replay_round(world, store, index >= idle_rounds)
            return world, store, jax.tree.map(lambda kept, new: kept.at[index].set(new), tallies, tally)

        return jax.lax.fori_loop(0, rounds, one_round, (world, store, tallies))

    def _rollout_round(self, world: World) -> tuple[World, Tally]:
        def tick(world: World, _: None) -> tuple[World, tuple[Row, Tally]]:
            world, row = self._tick(world)
            return world, (row, world.envs.tally)

        first_carry = world.carry
        world, (rows, tallies) = jax.lax.scan(tick, world, length=self._blueprint.cadence.ticks)
        final = jax.tree.map(lambda x: jnp.zeros_like(x[0]), rows)._replace(step=world.envs.step)
        rows = jax.tree.map(lambda x, end: jnp.concatenate([x, end[None]]), rows, final)
        return self._update(world, Batch(rows, first_carry), None)[0], tallies

    def _replay_round(self, world: World, store: DeviceStore, learning: Any) -> tuple[World, DeviceStore, Tally]:
        blueprint, layout = self._blueprint, self._blueprint.layout

        def tick(carried: tuple[World, DeviceStore], _: None) -> tuple[tuple[World, DeviceStore], Tally]:
            before, store = carried
            world, row = self._tick(before)
            return (world, store.add(layout, row_columns(row) | carry_columns(before.carry))), world.envs.tally

        def update(_: Any, carried: tuple[World, DeviceStore]) -> tuple[World, DeviceStore]:
            world, store = carried
            sampled, ids, priorities = store.sample(layout, blueprint.draws(world.counters))
            world, priorities = self._update(world, blueprint.as_batch(sampled), priorities)
            return world, store.write_back(layout, ids, priorities) if layout.tree else store

        (world, store), tallies = jax.lax.scan(tick, (world, store), length=blueprint.cadence.ticks)
        world, store = jax.lax.fori_loop(0, learning * blueprint.cadence.updates, update, (world, store))
        return world, store, tallies

    def _tick(self, world: World) -> tuple[World, Row]:
        weights = self._blueprint.algorithm.weights(world.state)
        carry, action, extras = self._blueprint.act(weights, world.carry, world.envs.step, world.counters)
        envs = tick_envs(self._env, world.envs, action)
        counters = count.added(count.added(world.counters, count.TICKS, 1), count.STEPS, envs.tally.moved.sum())
        return world._replace(carry=carry, envs=envs, counters=counters), Row(world.envs.step, action, extras)

    def _update(self, world: World, batch: Batch, priorities: Any) -> tuple[World, Any]:
        state, sums, priorities = self._blueprint.update(world.state, world.sums, batch, priorities, world.counters)
        counters = count.added(world.counters, count.UPDATES, 1)
        return world._replace(state=state, sums=sums, counters=counters), priorities


class FusedLoop:
    between_rounds = True

    def __init__(self, blueprint: Blueprint, programs: FusedPrograms, seed: int) -> None:
        self._blueprint, self._programs, self._seed = blueprint, programs, seed
        self._world = programs.world
        self._store: DeviceStore | None = None
        self._seconds_per_round = float("inf")
        self.position = Position(0, 0, 0)
        self.seconds: dict[str, float] = {}

    @property
    def state(self) -> Any:
        return self._world.state

    @property
    def stored(self) -> Stored:
        layout = self._blueprint.layout
        filled = min(self.position.ticks, layout.ticks) if self._store else 0
        return Stored(filled * layout.envs, layout.total_bytes * filled // layout.ticks, self.position.ticks - filled)

    def start(self) -> None:
        seed, programs = self._seed, self._programs
        counters = count.as_words(count.training_counts(seed))
        self._world = programs.start.run(key_words(seed, "init"), key_words(seed, "env", 0), counters)
        self._store = programs.transfer.empty() if programs.transfer else None
        read_tally(self._world.envs.tally, 0)

    def advance(self, rounds: int, seconds: float) -> list[Episode]:
        cadence, began = self._blueprint.cadence, perf_counter()
        idle = max(0, cadence.idle_rounds - self.position.ticks // cadence.ticks)
        # Idle rounds are far quicker, so a chunk of them ends where learning starts and sets no pace.
        rounds = min(rounds, self._programs.most_rounds, idle or max(1, int(seconds / self._seconds_per_round)))
        arguments = self._world, self._store, np.int32(rounds), np.int32(min(idle, rounds))
        self._world, self._store, tallies = self._programs.chunk.run(*arguments)
        tallies = Tally(*(np.asarray(column)[:rounds].reshape(rounds * cadence.ticks, -1) for column in tallies))
        _, episodes = read_tallies(tallies, self.position.steps)
        self._read_position()
        if not idle:
            self._seconds_per_round = (perf_counter() - began) / rounds
        return episodes

    def metrics(self, *, reset: bool = False) -> dict[str, float]:
        means = self._blueprint.means(self._world.sums)
        if reset:
            self._world = self._world._replace(sums=jax.device_put(SUMS, may_alias=False))
        return means

    def snapshot(self) -> Arrays:
        return named_arrays(self._world)

    def pieces(self, since: int) -> Iterator[Piece]:
        transfer = self._programs.transfer
        return transfer.pieces(self._store, since) if transfer and self._store else iter(())

    def restore(self, saved: Arrays, pieces: Iterable[Piece]) -> list[int]:
        self._world = from_named(self._programs.world, saved)
        self._read_position()
        transfer = self._programs.transfer
        self._store = transfer.refill(pieces) if transfer else None
        return []

    def _read_position(self) -> None:
        counts = count.as_counts(self._world.counters).tolist()
        self.position = Position(counts[count.TICKS], counts[count.STEPS], counts[count.UPDATES])
