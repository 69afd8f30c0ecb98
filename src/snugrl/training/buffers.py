"""Where the host loop stores its rows and gets its batches: a rollout buffer, or a sampler of a replay buffer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from snugrl.algorithms.base import Batch
from snugrl.compiling import zero_copy
from snugrl.envs.goals import GoalFunctions
from snugrl.envs.step import Arrays, Step, add_prefix, aligned_zeros, step_columns
from snugrl.replay.dataset_store import DatasetStore, dataset_samples
from snugrl.replay.hindsight import DRAWS, Hindsight
from snugrl.replay.host_store import HostStore
from snugrl.replay.layout import allocate
from snugrl.replay.shards import Shard
from snugrl.training.loop import ReplayUsage
from snugrl.training.rows import as_carry, as_row, carry_columns
from snugrl.training.train_spec import TrainSpec


class RolloutBuffer:
    """The rows of one on-policy rollout."""

    replay_usage = ReplayUsage()
    data = None

    def __init__(self, train_spec: TrainSpec, step: Step, envs: int | None = None) -> None:
        """`step` holds the arrays in which the vector env shows each tick. An actor has only some `envs`."""
        self._layout = layout = train_spec.layout
        self._columns = allocate(layout.columns, aligned_zeros, layout.ticks, envs or layout.envs)
        self._copies = [(self._columns[name], shown) for name, shown in step_columns(step).items()]
        self._rows = zero_copy(as_row(self._columns, train_spec.row))
        self._added, self._first_carry, self._like_carry = 0, (), train_spec.carry

    def add(self, carry: Any, action: Arrays, extras: Arrays) -> None:
        """Copies in the vector env's current step, with the carry before it and what was chosen there."""
        row, columns = self._added, self._columns
        if not row:
            self._first_carry = carry
        for column, shown in self._copies:
            column[row] = shown
        for name, value in (action | add_prefix("extras", extras) if extras else action).items():
            columns[name][row] = value
        self._added = row + 1

    def end_episodes(self, envs: Sequence[int]) -> None:
        """Makes the newest row of these envs a final one."""
        self._columns["last"][self._added - 1, envs] = True

    def newest(self, name: str) -> Any:
        return self._columns[name][self._added - 1]

    def fill(self, parts: Sequence[Arrays], carry: Any) -> Arrays:
        """Takes a whole rollout from the actors' shares of it."""
        self._first_carry = carry
        for name, column in self._columns.items():
            np.concatenate([part[name] for part in parts], 1, out=column)
        return self._columns

    def closed(self) -> Arrays:
        """Ends the rollout on the current step, which is also the next one's first row, where it gets its action."""
        if self._added:
            self.add((), {}, {})
        self._added = 0
        return self._columns

    def batch(self) -> tuple[Batch, None]:
        self.closed()
        return Batch(self._rows, self._first_carry), None

    def shards(self, since: int) -> Iterator[Shard]:
        step, carry = self._layout.shard_ticks, jax.tree.map(np.asarray, carry_columns(self._first_carry))
        for start in range(0, self._added, step):
            stop = min(start + step, self._added)
            yield Shard("recent", start, stop, {name: part[start:stop] for name, part in self._columns.items()} | carry)

    def refill(self, shards: Iterable[Shard], ticks: int) -> None:
        for _, start, self._added, arrays in shards:
            for name, column in self._columns.items():
                column[start : self._added] = arrays[name]
            self._first_carry = as_carry(arrays, self._like_carry)


class ReplaySampler:
    """Adds rows to a replay buffer on the host, and samples batches from it, from a dataset, or from both.

    Args:
        step: The arrays in which the vector env shows each tick, if there is a `store`.
        draws: Gives the random words of some updates to come.
        goals: For hindsight replay.
    """

    def __init__(
        self,
        train_spec: TrainSpec,
        step: Step | None,
        store: HostStore | None,
        draws: Callable[[], Any],
        data: DatasetStore | None = None,
        goals: GoalFunctions | None = None,
    ) -> None:
        replay, layout, size = train_spec.settings.replay, train_spec.layout, train_spec.replay_batch_size
        assert replay is not None
        self._own, self.data, self._step, self._draw = store, data, step_columns(step) if step else {}, draws
        arrays = [layout.batch(aligned_zeros, size) for _ in range(1 + train_spec.samples_ahead)]
        self._turns = itertools.cycle([(each, zero_copy(train_spec.as_batch(each))) for each in arrays])
        """The arrays to sample into, and the same as a batch. An update may still be reading the last ones."""
        self._split = size if not data else 0 if not store else size - dataset_samples(size, replay.data_share)
        """The samples from the replay buffer come first, and those from the dataset after so many."""
        counts = self._split, size - self._split
        self._parts = [layout.batch(np.zeros, count) for count in counts] if store and data else None
        self._hindsights = [
            Hindsight(each, goals, replay.her_strategy, replay.her_share) if each and goals else None
            for each in (store, data and data.store)
        ]
        for hindsight in (sources := list(filter(None, self._hindsights))):
            hindsight.sources = sources
        self._draws: list[Any] = []
        self._ids: Any = None

    @property
    def _store(self) -> HostStore:
        assert self._own is not None
        return self._own

    @property
    def replay_usage(self) -> ReplayUsage:
        store = self._store
        stores = [store, self.data.store] if self.data else [store]
        stored, spilled = sum(each.stored_bytes for each in stores), sum(each.spilled_bytes for each in stores)
        return ReplayUsage(store.filled * store.layout.envs, stored, store.oldest, spilled)

    def add(self, carry: Any, action: Arrays, extras: Arrays) -> None:
        rows = self._step | action
        if extras or self._store.layout.carries:
            rows |= add_prefix("extras", extras) | carry_columns(carry)
        self._store.add(rows)

    def end_episodes(self, envs: Sequence[int]) -> None:
        self._store.end_episodes(envs)

    def newest(self, name: str) -> Any:
        return self._store.rows(name, range(self._store.added - 1, self._store.added))[0]

    def batch(self) -> tuple[Batch, Any]:
        """The next windows, and their priorities if there are any."""
        if not self._draws:
            self._draws = list(np.asarray(self._draw())[::-1])
        draws, split, priorities = self._draws.pop(), self._split, None
        sampled, batch = next(self._turns)
        own, from_data = self._parts or (sampled, sampled)
        if store := self._own:
            self._ids, priorities = store.sample(draws[: store.layout.words_per_draw, :split], own)
            if hindsight := self._hindsights[0]:
                starts, envs = np.divmod(self._ids, store.layout.envs)
                hindsight.relabel(starts, envs, draws[-DRAWS:, :split], own)
        if self.data:
            rows = self.data.sample(draws[:, split:], from_data)
            if hindsight := self._hindsights[1]:
                hindsight.relabel(*rows, draws[-DRAWS:, split:], from_data)
        if self._parts:
            for name, column in sampled.items():
                np.concatenate([part[name] for part in self._parts], 1, out=column)
            # A dataset is sampled uniformly, so its samples get the largest importance weight, which is 1.
            priorities = None if priorities is None else np.pad(priorities, (0, len(rows[0])), "minimum")
        return batch, priorities

    def held_out_batch(self, rng: np.random.Generator) -> Batch:
        assert self.data is not None
        sampled, batch = next(self._turns)
        draws = rng.integers(2**32, size=(2, sampled["last"].shape[1]), dtype=np.uint32)
        self.data.sample(draws, sampled, held_out=True)
        return batch  # type: ignore[no-any-return]

    def update_priorities(self, priorities: Any) -> None:
        self._store.update_priorities(self._ids, np.asarray(priorities)[: self._split])

    def shards(self, since: int) -> Iterator[Shard]:
        return self._store.shards(since)

    def refill(self, shards: Iterable[Shard], ticks: int) -> None:
        self._store.refill(shards, ticks)
