"""The replay buffer on the device, as pure functions that the fused loop compiles.

Within a loop, add first and only then sample, and never pass the store through `cond` or `where`: either makes XLA
copy all of it on every step.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from snugrl.compiling import shapes_of
from snugrl.envs.step import Arrays
from snugrl.learners import ONE_LEARNER, Learners
from snugrl.replay import layout as layouts
from snugrl.replay.layout import Layout, allocate
from snugrl.replay.sampler import prioritize_new_windows, sample_windows
from snugrl.replay.shards import Shard

SeedIndex = tuple[int, ...]
"""A store's index among those of a vmapped wave. It is empty for one on its own."""


class WindowIds(NamedTuple):
    """Which windows were sampled, for `write_back`."""

    start: Any
    env: Any
    lap: Any
    """How often the ring had wrapped around when the window's first row was written."""


class DeviceStore(NamedTuple):
    """A ring buffer of rows, as a pytree of JAX arrays."""

    columns: Arrays
    carries: Arrays
    priorities: Any
    max_priority: Any
    """Not part of `priorities`: XLA would copy all of that to read one number while it writes others."""
    cursor: Any
    laps: Any

    @classmethod
    def empty(cls, layout: Layout) -> DeviceStore:
        columns = allocate(layout.columns, jnp.zeros, layout.ticks, layout.envs)
        # One more, to take the carries of the ticks where no window starts.
        carries = allocate(layout.carries, jnp.zeros, layout.ticks // layout.stride + 1, layout.envs)
        priorities = layout.tree and jnp.zeros(layout.tree.shape)
        return cls(columns, carries, priorities, jnp.ones(()), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def add(self, layout: Layout, rows: Arrays) -> DeviceStore:
        cursor, rows = self.cursor, jax.tree.map(lambda x: x[None], rows)
        start = jnp.where(cursor % layout.stride == 0, cursor, layout.ticks) // layout.stride
        lapped, after = jnp.divmod(cursor + 1, layout.ticks)
        columns, carries = _write(self.columns, rows, cursor), _write(self.carries, rows, start)
        marked = columns[layout.marks][(after - layout.window) % layout.ticks] if layout.marks else True
        filled, tree = self._filled(layout), self.priorities
        tree = layout.tree and prioritize_new_windows(layout, jnp, tree, self.max_priority, cursor, filled, marked)
        return DeviceStore(columns, carries, tree, self.max_priority, after, self.laps + lapped)

    def sample(self, layout: Layout, draws: Any) -> tuple[Arrays, WindowIds, Any]:
        """Arrays like those of `Layout.batch`, and the windows' ids and priorities."""
        filled = self._filled(layout)
        offsets, envs, priorities = sample_windows(layout, jnp, draws, self.cursor, filled, self.priorities)
        starts = (offsets + self.cursor - filled) % layout.ticks
        ticks = (starts[None] + jnp.arange(layout.window)[:, None]) % layout.ticks
        batch = {name: column[ticks, envs[None]] for name, column in self.columns.items()}
        batch |= {name: carry[starts // layout.stride, envs] for name, carry in self.carries.items()}
        return batch, WindowIds(starts, envs, self._lap_of(starts)), priorities

    def update_priorities(self, layout: Layout, ids: WindowIds, priorities: Any) -> DeviceStore:
        """Sets the priorities of those windows that have not been overwritten since they were sampled."""
        assert layout.tree
        leaves, current = ids.start // layout.stride * layout.envs + ids.env, ids.lap == self._lap_of(ids.start)
        # The first write must depend on every read of the tree, or on a GPU XLA copies all of it twice.
        leaves, priorities = jax.lax.optimization_barrier((leaves, priorities))
        max_priority = jnp.maximum(self.max_priority, jnp.where(current, priorities, 0).max())
        tree = layout.tree.update(jnp, self.priorities, leaves, priorities, current)
        return self._replace(priorities=tree, max_priority=max_priority)

    def _filled(self, layout: Layout) -> Any:
        return jnp.where(self.laps == 0, self.cursor, layout.ticks)

    def _lap_of(self, starts: Any) -> Any:
        return self.laps - (starts >= self.cursor)


def _write(columns: Arrays, shard: Arrays, *at: Any) -> Arrays:
    """`at` is the first row to write, after the seed index if the columns have an axis of them."""

    def written(column: Any, rows: Any) -> Any:
        corner = (*at, *[np.int32(0)] * (rows.ndim - 1))
        return jax.lax.dynamic_update_slice(column, jnp.expand_dims(rows, range(len(at) - 1)), corner)

    return {name: written(column, shard[name]) for name, column in columns.items()}


class _RowSlicer:
    """Compiled programs that read and overwrite up to `length` rows of some arrays on the device, in place."""

    def __init__(self, full: Arrays, length: int, seed_axes: tuple[int, ...], learners: Learners) -> None:
        shapes = {name: jax.ShapeDtypeStruct(x.shape[len(seed_axes) :], x.dtype) for name, x in full.items()}
        self.rows = len(next(iter(shapes.values())))
        self.length, at = min(length, self.rows), [np.int32(0)] * (len(seed_axes) + 1)

        def read(arrays: Arrays, *at: Any) -> Arrays:
            def rows(array: Any, shape: tuple[int, ...]) -> Any:
                corner = (*at, *[np.int32(0)] * (len(shape) - 1))
                return jax.lax.dynamic_slice(array, corner, (1,) * len(seed_axes) + shape).reshape(shape)

            return {name: rows(array, (self.length, *shapes[name].shape[1:])) for name, array in arrays.items()}

        self._read, part = learners.compile(read, full, *at), shapes_of(jax.eval_shape(read, full, *at))
        self._write = learners.compile(_write, full, part, *at, donate=(0,), results=full)
        self.working_bytes = max(self._read.working_bytes, self._write.working_bytes)

    def read(self, arrays: Arrays, seed_index: SeedIndex, rows: range) -> Arrays:
        at, inside = self._aligned(seed_index, rows)
        return {name: np.asarray(part)[inside] for name, part in self._read.run(arrays, *at).items()}

    def write(self, arrays: Arrays, seed_index: SeedIndex, rows: range, values: Arrays) -> Arrays:
        at, inside = self._aligned(seed_index, rows)
        full = jax.tree.map(np.array, self._read.run(arrays, *at))
        for name, part in full.items():
            part[inside] = values[name]
        return jax.block_until_ready(self._write.run(arrays, full, *at))  # type: ignore[no-any-return]

    def _aligned(self, seed_index: SeedIndex, rows: range) -> tuple[list[np.int32], slice]:
        """Compiled slices have one length, so the last one starts early. Gives its place, and `rows` within it."""
        start = min(rows.start, self.rows - self.length)
        return list(map(np.int32, (*seed_index, start))), slice(rows.start - start, rows.stop - start)


class StoreTransfer:
    """Compiled programs that copy a device store to and from the host, a shard at a time."""

    def __init__(self, layout: Layout, seed_axes: tuple[int, ...] = (), learners: Learners = ONE_LEARNER) -> None:
        """`seed_axes` is the length of a leading axis, where the stores of a vmapped wave lie side by side."""
        self._layout = layout

        def empty() -> Any:
            return jax.tree.map(lambda x: jnp.broadcast_to(x, seed_axes + x.shape), DeviceStore.empty(layout))

        shapes: DeviceStore = jax.eval_shape(empty)
        columns, carries = learners.split_shapes((shapes.columns, shapes.carries), 1)
        self.shapes = shapes._replace(columns=columns, carries=carries)
        """Each learner holds the rows of its own envs, and all the priorities."""
        self._empty = learners.compile(empty, results=self.shapes)
        self._columns = _RowSlicer(columns, layout.shard_ticks, seed_axes, learners)
        self._carries = self._priorities = None
        if layout.carries:
            self._carries = _RowSlicer(carries, layout.shard_ticks // layout.stride + 1, seed_axes, learners)
        if layout.tree:
            rows = layouts.SHARD_BYTES * layout.tree.shape[0] // layout.tree_bytes
            self._priorities = _RowSlicer({"priorities": shapes.priorities}, max(1, rows), seed_axes, learners)
        self.working_bytes = max(
            part.working_bytes for part in (self._columns, self._carries, self._priorities) if part
        )

    def empty(self) -> DeviceStore:
        return self._empty.run()  # type: ignore[no-any-return]

    def shards(self, store: DeviceStore, since: int, seed_index: SeedIndex = ()) -> Iterator[Shard]:
        """All that is stored, but for the rows before tick `since`. No shard wraps around the ring's end."""
        layout = self._layout
        max_priority, cursor, laps = (np.array(np.asarray(number)[seed_index]) for number in store[3:])
        added = int(laps) * layout.ticks + int(cursor)
        start = max(since, added - layout.ticks)
        while start < added:
            ticks = self._in_ring(start, min(added, start + layout.shard_ticks))
            arrays = self._columns.read(store.columns, seed_index, ticks)
            if self._carries:
                arrays |= self._carries.read(store.carries, seed_index, layout.starts_within(ticks.start, ticks.stop))
            yield Shard("rows", start, start + len(ticks), arrays)
            start += len(ticks)
        if self._priorities:
            rows, length = range(self._priorities.rows), self._priorities.length
            for part in (rows[start : start + length] for start in rows[::length]):
                arrays = self._priorities.read({"priorities": store.priorities}, seed_index, part)
                yield Shard("priorities", part.start, part.stop, arrays | {"highest": max_priority})

    def refill(
        self, shards: Iterable[Shard], store: DeviceStore | None = None, seed_index: SeedIndex = ()
    ) -> DeviceStore:
        """Fills a new store, or an empty `seed_index` of one, which is used up."""
        layout, added = self._layout, 0
        columns, carries, priorities, *numbers = store or self.empty()
        max_priority, cursor, laps = map(np.array, numbers)
        for kind, start, stop, arrays in shards:
            if kind == "priorities":
                assert self._priorities
                priorities = self._priorities.write({kind: priorities}, seed_index, range(start, stop), arrays)[kind]
                max_priority[seed_index] = arrays["highest"]
                continue
            ticks, added = self._in_ring(start, stop), stop
            columns = self._columns.write(columns, seed_index, ticks, arrays)
            if self._carries:
                starts = layout.starts_within(ticks.start, ticks.stop)
                carries = self._carries.write(carries, seed_index, starts, arrays)
        laps[seed_index], cursor[seed_index] = divmod(added, layout.ticks)
        return DeviceStore(columns, carries, priorities, *jax.device_put((max_priority, cursor, laps), may_alias=False))

    def _in_ring(self, start: int, stop: int) -> range:
        cursor = start % self._layout.ticks
        return range(cursor, min(cursor + stop - start, self._layout.ticks))
