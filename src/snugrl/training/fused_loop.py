"""The fused loop: a JAX env, the device store, `act` and `update` in one program, run a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from snugrl.algorithms.base import Batch, Replay
from snugrl.algorithms.common import counters as count
from snugrl.compiling import flatten_tree, from_named_arrays, named_arrays, shapes_of
from snugrl.envs.step import Arrays, Episode, Row
from snugrl.envs.vector.jax_vector import (
    EnvBatch,
    EpisodeStats,
    read_episode_stats,
    read_episodes,
    refuse_call,
    start_envs,
    tick_envs,
)
from snugrl.envs.vector.journal import EnvCall
from snugrl.learners import ONE_LEARNER, Learners
from snugrl.replay.device_store import DeviceStore, SeedIndex, StoreTransfer
from snugrl.replay.shards import Shard
from snugrl.seeding import key_words
from snugrl.training.fused_selfplay import SelfPlayEnv
from snugrl.training.loop import Position, ReplayUsage, Rollback
from snugrl.training.rows import carry_columns, row_columns
from snugrl.training.train_spec import TrainSpec

_ROWS_PER_CHUNK = 65_536
_TIMING_SECONDS = 0.05


class RunnerState(NamedTuple):
    """All that changes as a seed trains, but for its replay buffer."""

    state: Any
    carry: Any
    envs: EnvBatch
    counters: Any
    sums: Any
    table: Any
    """Of the hyperparameters. Checkpoints leave it out."""


class Timings(NamedTuple):
    """The seconds that parts of a round take."""

    acting: float
    collecting: float
    """Acting, stepping the envs and storing the rows."""


def _seconds_per_round(run: Callable[[int], None], most: int) -> float:
    def timed(rounds: int) -> float:
        began = perf_counter()
        run(rounds)
        return (perf_counter() - began) / rounds

    timed(1)
    return timed(max(1, min(most, int(_TIMING_SECONDS / timed(1)))))


def _split_by_env(runner: RunnerState, learners: Learners) -> RunnerState:
    envs = runner.envs
    carry, state, step, tally = learners.split_shapes((runner.carry, envs.state, envs.step, envs.tally), 0)
    return runner._replace(carry=carry, envs=envs._replace(state=state, step=step, tally=tally))


class FusedPrograms:
    """The compiled functions of the fused loop."""

    def __init__(self, train_spec: TrainSpec, num_seeds: int = 1, learners: Learners = ONE_LEARNER) -> None:
        """With more `num_seeds`, `chunk` is vmapped over that many seeds. They have one learner."""
        self._train_spec, self.learners = train_spec, learners
        assert train_spec.fused_env is not None
        self._env = train_spec.fused_env
        self.most_rounds = max(1, _ROWS_PER_CHUNK // (train_spec.schedule.ticks * train_spec.settings.envs))
        start, words = jax.jit(self._start), key_words(0, "init")
        self._table = table = train_spec.hyperparameters.table()
        self.runner = _split_by_env(start.eval_shape(words, words, count.SHAPE, table), learners)
        self._starter = learners.compile(start, words, words, count.SHAPE, table, results=self.runner)
        axes = (num_seeds,) if num_seeds > 1 else ()
        off_policy = isinstance(train_spec.algorithm.data, Replay)
        self.transfer = StoreTransfer(train_spec.layout, axes, learners) if off_policy else None
        store, idle = self.transfer and self.transfer.shapes, np.zeros(axes, np.int32)
        chunk: Any = self._vmapped_chunk if axes else self._chunk
        runner = [self.runner] * num_seeds if axes else self.runner
        arguments = runner, store, np.int32(0), idle
        self.chunk = learners.compile(chunk, *arguments, donate=(0, 1), results=(runner, store, None))
        self._acting = learners.compile(self._act_alone, self.runner, np.int32(0))
        split = self.runner.carry, self.runner.envs
        self._gather = learners.compile(lambda *split: split, *split) if learners.count > 1 else None
        self._num_seeds = num_seeds
        self.timings = Timings(0.0, 0.0)
        parts = self._acting, self.chunk, self.transfer, self._gather
        self.working_bytes = max(part.working_bytes for part in parts if part)

    def initial_state(self, seed: int) -> RunnerState:
        counters = count.as_words(count.training_counts(seed))
        return self._starter.run(key_words(seed, "init"), key_words(seed, "env", 0), counters, self._table)  # type: ignore[no-any-return]

    def gathered(self, runner: RunnerState) -> RunnerState:
        """With all the envs in this process."""
        if self._gather is None:
            return runner
        carry, envs = self._gather.run(runner.carry, runner.envs)
        return self.learners.local(runner._replace(carry=carry, envs=envs))

    def time_parts(self) -> None:
        """A program's parts cannot be timed from outside. So it runs without updates, and `act` runs by itself."""
        if self.timings.collecting:
            return
        ticks, several = self._train_spec.schedule.ticks, self._num_seeds > 1
        runners = [self.initial_state(0) for _ in range(self._num_seeds)]
        store = self.transfer and self.transfer.empty()

        def acting(rounds: int) -> None:
            jax.block_until_ready(self._acting.run(runners[0], np.int32(rounds * ticks)))

        def idle(rounds: int) -> None:
            nonlocal runners, store
            counts = np.int32(rounds), np.full((self._num_seeds,) * several, rounds, np.int32)
            after, store, _ = jax.block_until_ready(self.chunk.run(runners if several else runners[0], store, *counts))
            runners = after if several else [after]

        self.timings = Timings(*(_seconds_per_round(run, self.most_rounds) for run in (acting, idle)))

    def _act_alone(self, runner: RunnerState, ticks: Any) -> Any:
        def tick(_: Any, inputs: Any) -> Any:
            # The barrier keeps the compiler from seeing that every tick has the same inputs.
            carry, step, counters, _ = jax.lax.optimization_barrier(inputs)
            carry, *chosen = self._train_spec.act(
                self._train_spec.acting_weights(runner.state), carry, step, counters, runner.table
            )
            return carry, step, count.increment(counters, count.TICKS, 1), chosen

        chosen = jax.tree.map(jnp.zeros_like, list(self._train_spec.row[1:]))
        return jax.lax.fori_loop(0, ticks, tick, (runner.carry, runner.envs.step, runner.counters, chosen))[-1]

    def _start(self, init_words: Any, env_words: Any, counters: Any, table: Any) -> RunnerState:
        train_spec, envs = self._train_spec, self._train_spec.settings.envs
        # Traced again, a network may get static fields that do not equal the first ones.
        state = flatten_tree(train_spec.state)[1](jax.tree.leaves(train_spec.init(init_words)))
        carry = train_spec.initial_carry(envs)
        return RunnerState(state, carry, start_envs(self._env, envs, env_words), counters, train_spec.sums, table)

    def _vmapped_chunk(
        self, runners: list[RunnerState], store: DeviceStore | None, rounds: Any, idle_rounds: Any
    ) -> Any:
        """Only the store stays batched between chunks, so each seed's loop keeps its own runner."""
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *runners)
        chunk = jax.vmap(self._chunk, (0, 0, None, None, 0))
        stacked, store, stats = chunk(stacked, store, rounds, idle_rounds.min(), idle_rounds)
        return [jax.tree.map(itemgetter(seed_index), stacked) for seed_index in range(len(runners))], store, stats

    def _chunk(
        self, runner: RunnerState, store: DeviceStore | None, rounds: Any, idle: Any, own_idle: Any = None
    ) -> Any:
        """Runs `rounds` rounds. The count is an argument, so chunks of every length are the same program.

        Under vmap all loops must be as long for every seed, or the store would pass through a `where`. A resumed seed
        may be `own_idle` for more rounds than the others are, and then drops its updates.
        """
        one_tick = jax.eval_shape(self._tick_envs, runner, self._train_spec.row.action)[1]
        shapes = shapes_of(one_tick, self.most_rounds, self._train_spec.schedule.ticks)
        stats = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

        def one_round(index: Any, carried: Any) -> Any:
            runner, store, stats = carried
            runner = self._with_snapshot(runner)
            if store is None:
                runner, tally = self._rollout_round(runner, index >= idle)
            else:
                kept = None if own_idle is None else index >= own_idle
                runner, store, tally = self._replay_round(runner, store, index >= idle, kept)
            return runner, store, jax.tree.map(lambda kept, new: kept.at[index].set(new), stats, tally)

        return jax.lax.fori_loop(0, rounds, one_round, (runner, store, stats))

    def _rollout_round(self, runner: RunnerState, learning: Any) -> tuple[RunnerState, EpisodeStats]:
        def tick(runner: RunnerState, _: None) -> tuple[RunnerState, tuple[Row, EpisodeStats]]:
            runner, row, stats = self._tick(runner)
            return runner, (row, stats)

        first_carry = runner.carry
        runner, (rows, stats) = jax.lax.scan(tick, runner, length=self._train_spec.schedule.ticks)
        final = jax.tree.map(lambda x: jnp.zeros_like(x[0]), rows)._replace(step=runner.envs.step)
        rows = jax.tree.map(lambda x, end: jnp.concatenate([x, end[None]]), rows, final)

        def update(_: Any, runner: RunnerState) -> RunnerState:
            return self._update(runner, Batch(rows, first_carry), None)[0]

        return jax.lax.fori_loop(0, learning.astype(int), update, runner), stats

    def _replay_round(
        self, runner: RunnerState, store: DeviceStore, learning: Any, kept: Any
    ) -> tuple[RunnerState, DeviceStore, EpisodeStats]:
        train_spec, layout = self._train_spec, self._train_spec.layout

        def tick(
            carried: tuple[RunnerState, DeviceStore], _: None
        ) -> tuple[tuple[RunnerState, DeviceStore], EpisodeStats]:
            before, store = carried
            runner, row, stats = self._tick(before)
            return (runner, store.add(layout, row_columns(row) | carry_columns(before.carry))), stats

        def update(_: Any, carried: tuple[RunnerState, DeviceStore]) -> tuple[RunnerState, DeviceStore]:
            runner, store = carried
            sampled, ids, priorities = store.sample(layout, train_spec.draws(runner.counters))
            after = self._update(runner, train_spec.as_batch(sampled), priorities)
            runner, priorities = (
                after if kept is None else jax.tree.map(partial(jnp.where, kept), after, (runner, priorities))
            )
            return runner, store.update_priorities(layout, ids, priorities) if layout.prioritized else store

        (runner, store), stats = jax.lax.scan(tick, (runner, store), length=train_spec.schedule.ticks)
        runner, store = jax.lax.fori_loop(0, learning * train_spec.schedule.updates, update, (runner, store))
        return runner, store, stats

    def _tick(self, runner: RunnerState) -> tuple[RunnerState, Row, EpisodeStats]:
        weights = self._train_spec.acting_weights(runner.state)
        carry, action, extras = self._train_spec.act(
            weights, runner.carry, runner.envs.step, runner.counters, runner.table
        )
        envs, stats = self._tick_envs(runner, action)
        counters = count.increment(
            count.increment(runner.counters, count.TICKS, 1), count.STEPS, envs.tally.moved.sum()
        )
        return runner._replace(carry=carry, envs=envs, counters=counters), Row(runner.envs.step, action, extras), stats

    def _tick_envs(self, runner: RunnerState, action: Arrays) -> tuple[EnvBatch, EpisodeStats]:
        env = self._env
        if isinstance(env, SelfPlayEnv):
            env = env.against(self._train_spec.acting_weights(runner.state), runner.counters, runner.table)
        return tick_envs(env, runner.envs, action)

    def _with_snapshot(self, runner: RunnerState) -> RunnerState:
        if not isinstance(self._env, SelfPlayEnv):
            return runner
        pool = self._env.snapshot(runner.envs.pool, self._train_spec.acting_weights(runner.state), runner.counters)
        return runner._replace(envs=runner.envs._replace(pool=pool))

    def _update(self, runner: RunnerState, batch: Batch, priorities: Any) -> tuple[RunnerState, Any]:
        state, sums, priorities = self._train_spec.update(
            runner.state, runner.sums, batch, priorities, runner.counters, runner.table
        )
        counters = count.increment(runner.counters, count.UPDATES, 1)
        return runner._replace(state=state, sums=sums, counters=counters), priorities


@dataclass
class BufferRef:
    """Holds a replay buffer, which every chunk replaces and which the seeds of a vmapped wave share."""

    store: DeviceStore | None = None


class FusedLoop:
    """Trains one seed on a JAX env, with its replay buffer on the device."""

    between_rounds = True

    def __init__(
        self,
        train_spec: TrainSpec,
        programs: FusedPrograms,
        seed: int,
        buffer: BufferRef | None = None,
        seed_index: SeedIndex = (),
    ) -> None:
        self._train_spec, self._programs, self._seed = train_spec, programs, seed
        self._buffer, self._seed_index = buffer or BufferRef(), seed_index
        self._seconds_per_round = float("inf")
        self.runner = programs.runner
        self.position = Position(0, 0, 0)
        self.seconds = dict.fromkeys(("env", "inference", "learner"), 0.0)
        self.rollback: Rollback | None = None
        self.num_seeds = 1
        """The seeds that share its seconds."""

    @property
    def state(self) -> Any:
        return self._programs.learners.local(self.runner.state)

    def set_state(self, state: Any) -> None:
        self.runner = self.runner._replace(state=state)

    def set_hyperparameters(self, table: Any) -> None:
        self.runner = self.runner._replace(table=jax.device_put(table, may_alias=False))

    def call_envs(self, call: EnvCall) -> list[Any]:
        refuse_call(call)

    @property
    def replay_usage(self) -> ReplayUsage:
        layout = self._train_spec.layout
        filled = min(self.position.ticks, layout.ticks) if self._buffer.store else 0
        return ReplayUsage(
            filled * layout.envs, layout.total_bytes * filled // layout.ticks, self.position.ticks - filled
        )

    @property
    def idle_rounds(self) -> int:
        """Those that are left."""
        schedule = self._train_spec.schedule
        return max(0, schedule.idle_rounds - self.position.ticks // schedule.ticks)

    def start(self, edit: Callable[[Any], Any] | None = None) -> None:
        transfer = self._programs.transfer
        self.runner = self._programs.initial_state(self._seed)
        if edit:
            self.set_state(edit(self.state))
        self._buffer.store = self._buffer.store or (transfer.empty() if transfer else None)
        read_episode_stats(self._programs.gathered(self.runner).envs.tally, 0)

    def advance(self, rounds: int, seconds: float) -> list[Episode]:
        return self.run(self.rounds_within(rounds, seconds))

    def run(self, rounds: int) -> list[Episode]:
        buffer, began = self._buffer, perf_counter()
        arguments = self.runner, buffer.store, np.int32(rounds), np.int32(min(self.idle_rounds, rounds))
        self.runner, buffer.store, stats = self._programs.chunk.run(*arguments)
        return self.read(jax.tree.map(np.asarray, stats), rounds, perf_counter() - began)

    def rounds_within(self, rounds: int, seconds: float) -> int:
        # Idle rounds are far quicker, so a chunk of them ends where learning starts and sets no pace.
        in_time = self.idle_rounds or max(1, int(seconds / self._seconds_per_round))
        return min(rounds, self._programs.most_rounds, in_time)

    def read(self, stats: EpisodeStats, rounds: int, seconds: float) -> list[Episode]:
        """The episodes of a chunk that has just run."""
        stats = jax.tree.map(lambda column: column[:rounds].reshape(-1, *column.shape[2:]), stats)
        if len(faulty := np.flatnonzero(stats.fault.any(1))):
            self.rollback = Rollback(self.position.ticks + int(faulty[0]), None)
        _, episodes = read_episodes(stats, self.position.steps)
        timings = self._programs.timings
        collecting = seconds if self.idle_rounds >= rounds else min(seconds, rounds * timings.collecting)
        acting = min(collecting, rounds * timings.acting)
        for part, spent in (("inference", acting), ("env", collecting - acting), ("learner", seconds - collecting)):
            self.seconds[part] += spent / self.num_seeds
        if not self.idle_rounds:
            self._seconds_per_round = seconds / rounds
        self._read_position()
        return episodes

    def metrics(self, *, reset: bool = False) -> dict[str, float]:
        means = self._train_spec.means(self.runner.sums)
        if reset:
            self.runner = self.runner._replace(sums=jax.device_put(self._train_spec.sums, may_alias=False))
        return means

    def snapshot(self) -> Arrays:
        return named_arrays(self._programs.gathered(self.runner)._replace(table=None))

    def shards(self, since: int) -> Iterator[Shard]:
        transfer, store = self._programs.transfer, self._buffer.store
        return transfer.shards(store, since, self._seed_index) if transfer and store else iter(())

    def restore(self, saved: Arrays, shards: Iterable[Shard]) -> list[int]:
        self.runner = from_named_arrays(self._programs.runner._replace(table=None), saved)
        self.set_hyperparameters(self._train_spec.hyperparameters.table())
        self._read_position()
        if transfer := self._programs.transfer:
            self._buffer.store = transfer.refill(shards, self._buffer.store, self._seed_index)
        return []

    def close(self) -> None:
        self.runner, self._buffer.store = self._programs.runner, None

    def _read_position(self) -> None:
        counts = count.as_counts(self.runner.counters).tolist()
        self.position = Position(counts[count.TICKS], counts[count.STEPS], counts[count.UPDATES])
