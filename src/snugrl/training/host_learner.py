"""The learner of the loops whose buffer is on the host: its compiled functions, its state and its updates."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp

from snugrl.algorithms.base import Batch, Replay
from snugrl.algorithms.common import counters as count
from snugrl.algorithms.common.counters import Counters
from snugrl.compiling import compile_program, flatten_tree, from_named_arrays, named_arrays, read_late, zero_copy
from snugrl.envs.step import Arrays, Step
from snugrl.learners import ONE_LEARNER, Learners
from snugrl.seeding import key_words
from snugrl.training.background import Background, prefetched
from snugrl.training.buffers import ReplaySampler, RolloutBuffer
from snugrl.training.loop import Rollback
from snugrl.training.train_spec import TrainSpec

_DRAWS_AHEAD = 64


class HostPrograms:
    """The compiled functions of the host loop. The state crosses into them as a flat list, which is quicker."""

    def __init__(self, train_spec: TrainSpec, learners: Learners = ONE_LEARNER) -> None:
        """Only `update` is split among the `learners`. The first acts, since the envs wait for it."""
        self.learners = learners
        leaves, self.unflatten = flatten_tree(train_spec.state)
        self._weight_indices, unflatten_weights = flatten_tree(
            train_spec.acting_weights(self.unflatten(range(len(leaves))))
        )

        def init(words: Any) -> tuple[list[Any], Any]:
            return jax.tree.leaves(train_spec.init(words)), train_spec.initial_carry(train_spec.settings.envs)

        def act(weights: list[Any], carry: Any, step: Step, counters: Counters, table: Any) -> Any:
            return train_spec.act(unflatten_weights(weights), carry, step, read_late(counters), table)

        def update(leaves: list[Any], sums: Any, batch: Batch, priorities: Any, counters: Counters, table: Any) -> Any:
            state, sums, priorities = train_spec.update(
                self.unflatten(leaves), sums, batch, priorities, counters, table
            )
            return jax.tree.leaves(state), sums, priorities

        def draws(counters: Counters) -> Any:
            ahead = jnp.arange(_DRAWS_AHEAD)
            return jax.vmap(lambda n: train_spec.draws(count.increment(counters, count.UPDATES, n)))(ahead)

        self.table = table = train_spec.hyperparameters.table()
        self.init = compile_program(init, key_words(0, "init"))
        self.act = compile_program(act, self.weights(leaves), train_spec.carry, train_spec.step, count.SHAPE, table)
        batch = train_spec.batch._replace(rows=learners.split_shapes(train_spec.batch.rows, 1))
        self.update = learners.compile(
            update, leaves, train_spec.sums, batch, train_spec.priorities, count.SHAPE, table, donate=(0, 1)
        )
        self.draws = compile_program(draws, count.SHAPE) if isinstance(train_spec.algorithm.data, Replay) else None
        self.held_out = None
        if train_spec.offline and (measure := getattr(train_spec.algorithm, "held_out_metrics", None)):
            inputs = self.weights(leaves), train_spec.batch
            self.held_out = compile_program(lambda weights, batch: measure(unflatten_weights(weights), batch), *inputs)
        self.working_bytes = max(self.act.working_bytes, self.update.working_bytes)
        self.working_bytes += self.draws.working_bytes if self.draws else 0

    def weights(self, leaves: list[Any]) -> list[Any]:
        return [leaves[index] for index in self._weight_indices]


class HostLearner:
    """What the host loop and the offline loop share: one seed's state, and its updates."""

    _buffer: RolloutBuffer | ReplaySampler

    def __init__(self, train_spec: TrainSpec, programs: HostPrograms, seed: int) -> None:
        self._train_spec, self._programs, self._seed = train_spec, programs, seed
        self._counts = count.training_counts(seed)
        self._words = zero_copy(count.as_words(self._counts))
        self._sums = jax.device_put(self._train_spec.sums, may_alias=False)
        self.set_hyperparameters(programs.table)
        self._leaves: list[Any] = []
        self._carry: Any = ()
        one_cpu = jax.default_backend() == "cpu" and programs.learners.count == 1
        self._background = Background(may_use_thread=one_cpu and train_spec.settings.threads != 1)
        self._under_way: Callable[[], Any] | None = None
        """Gives the result of the update that has been started. None is left so when `advance` returns."""
        self.seconds = dict.fromkeys(("env", "inference", "learner", "replay", "transport", "saved"), 0.0)
        self.rollback: Rollback | None = None

    @property
    def state(self) -> Any:
        return self._programs.unflatten(self._programs.learners.local(self._leaves))

    def set_state(self, state: Any) -> None:
        self._leaves = jax.tree.leaves(state)

    def set_hyperparameters(self, table: Any) -> None:
        self._table = jax.device_put(table, may_alias=False)

    @property
    def acting_weights(self) -> list[Any]:
        """As `act` takes them, and good until the next update."""
        self._finish_update()
        return self._programs.learners.local(self._programs.weights(self._leaves))

    def metrics(self, *, reset: bool = False) -> dict[str, float]:
        means = self._train_spec.means(self._sums)
        if reset:
            self._sums = jax.device_put(self._train_spec.sums, may_alias=False)
        return means

    def close(self) -> None:
        self._leaves = []
        del self._buffer

    def _start_learner(self, edit: Callable[[Any], Any] | None) -> None:
        self._leaves, self._carry = self._programs.init.run(key_words(self._seed, "init"))
        if edit:
            self.set_state(edit(self.state))

    def _learner_snapshot(self) -> Arrays:
        learner = named_arrays({"state": self.state, "carry": self._carry, "sums": self._sums})
        return learner | {"counts": self._counts} | (self._buffer.data.snapshot() if self._buffer.data else {})

    def _restore_learner(self, saved: Arrays) -> None:
        if self._buffer.data:
            self._buffer.data.require_same(saved)
        learner = from_named_arrays(
            {"state": self._train_spec.state, "carry": self._train_spec.carry, "sums": self._train_spec.sums}, saved
        )
        self._leaves, self._carry, self._sums = jax.tree.leaves(learner["state"]), learner["carry"], learner["sums"]
        self._counts[:] = saved["counts"]

    def _draw_ahead(self) -> Any:
        """The random words of the updates after any that is under way."""
        assert self._programs.draws is not None
        counts = self._counts.copy()
        counts[count.UPDATES] += self._under_way is not None
        return self._programs.draws.run(count.as_words(counts))

    def _learn(self) -> float:
        """Makes a round's updates, and gives the seconds that they took."""
        return self._start_updates(0.0) + self._finish_update()

    def _start_updates(self, other_seconds: float | None) -> float:
        """The same, but leaves the last under way for about `other_seconds` of other work, or with None, sampling."""
        began = perf_counter()
        for left in reversed(range(self._train_spec.schedule.updates)):
            self._start_update(None if left else other_seconds)
        return perf_counter() - began

    def _start_update(self, other_seconds: float | None) -> None:
        """Samples a batch while the last update runs, and starts the next."""
        samples_ahead = self._train_spec.samples_ahead
        if not samples_ahead:
            self._finish_update()
        began = perf_counter()
        try:
            batch, priorities = self._buffer.batch()
            if self._under_way and self._programs.learners.count == 1:
                batch = prefetched(batch)
            self.seconds["replay"] += (sampling := perf_counter() - began)
        finally:
            self._finish_update()
        began, arguments = perf_counter(), (self._leaves, self._sums, batch, priorities, self._words, self._table)
        other_seconds = sampling * samples_ahead if other_seconds is None else other_seconds
        self._under_way = self._background.start(partial(self._programs.update.run, *arguments), other_seconds)
        self.seconds["learner"] += perf_counter() - began

    def _finish_update(self) -> float:
        """Waits for any update under way. It reads its batch and the counts in place, so they change only now."""
        if self._under_way is None:
            return 0.0
        began, result, self._under_way = perf_counter(), self._under_way, None
        self._leaves, self._sums, priorities = result()
        self._sums.block_until_ready()
        self._count_update()
        learned = perf_counter()
        if priorities is not None and isinstance(self._buffer, ReplaySampler):
            self._buffer.update_priorities(priorities)
        self.seconds["learner"] += learned - began
        self.seconds["replay"] += (now := perf_counter()) - learned
        return now - began

    def _count_update(self) -> None:
        self._counts[count.UPDATES] += 1
