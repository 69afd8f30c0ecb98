"""The offline loop: updates on a dataset, with no envs. A step is a gradient step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from snugrl.algorithms.common import counters as count
from snugrl.envs.step import Arrays, Episode
from snugrl.envs.vector.journal import EnvCall
from snugrl.errors import InputError
from snugrl.replay.dataset_store import DatasetStore
from snugrl.replay.shards import Shard
from snugrl.training.buffers import ReplaySampler
from snugrl.training.host_learner import HostLearner, HostPrograms
from snugrl.training.loop import Position, ReplayUsage
from snugrl.training.train_spec import TrainSpec

_HELD_OUT_BATCHES = 16


class OfflineLoop(HostLearner):
    """Trains one seed from a dataset alone."""

    between_rounds = True
    _buffer: ReplaySampler

    def __init__(self, train_spec: TrainSpec, programs: HostPrograms, seed: int, data: DatasetStore) -> None:
        super().__init__(train_spec, programs, seed)
        self._data = data
        self._buffer = ReplaySampler(train_spec, None, None, self._draw_ahead, data)

    @property
    def position(self) -> Position:
        return Position(*self._counts[[count.TICKS, count.STEPS, count.UPDATES]].tolist())

    @property
    def replay_usage(self) -> ReplayUsage:
        store = self._data.store
        return ReplayUsage(store.filled, store.stored_bytes, 0, store.spilled_bytes)

    def call_envs(self, call: EnvCall) -> list[Any]:
        message = f"{self._train_spec.settings.algo.name} learns from data, and has no training envs to call."
        raise InputError(message, code="no_env")

    def start(self, edit: Callable[[Any], Any] | None = None) -> None:
        self._start_learner(edit)

    def advance(self, rounds: int, seconds: float) -> list[Episode]:
        deadline = perf_counter() + seconds
        for _ in range(rounds):
            self._start_updates(None)
            if perf_counter() > deadline:
                break
        self._finish_update()
        return []

    def _count_update(self) -> None:
        super()._count_update()
        counts = self._counts
        if counts[count.UPDATES] % self._train_spec.schedule.updates == 0:
            counts[count.TICKS], counts[count.STEPS] = counts[count.TICKS] + 1, counts[count.UPDATES]

    def held_out_metrics(self) -> dict[str, float]:
        """Always on the same windows, so that they change only with the weights."""
        if not (self._programs.held_out and self._data.has_held_out):
            return {}
        rng, run = np.random.default_rng(0), self._programs.held_out.run
        batches = (self._buffer.held_out_batch(rng) for _ in range(_HELD_OUT_BATCHES))
        results = [{name: float(x) for name, x in run(self.acting_weights, batch).items()} for batch in batches]
        return {f"held_out_{name}": float(np.mean([each[name] for each in results])) for name in results[0]}

    def snapshot(self) -> Arrays:
        return self._learner_snapshot()

    def shards(self, since: int) -> Iterator[Shard]:
        return iter(())

    def restore(self, saved: Arrays, shards: Iterable[Shard]) -> list[int]:
        self._restore_learner(saved)
        return []
