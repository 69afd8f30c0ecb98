"""A ring of rows on the device, as pure functions that the fused loop compiles.

Within a loop, add first and only then sample, and never pass the store through `cond` or `where`: either makes XLA
copy all of it on every step.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from snugrl.compiling import compile_program, tree_bytes
from snugrl.envs.step import Arrays
from snugrl.replay import layout as layouts
from snugrl.replay.layout import Layout, allocate
from snugrl.replay.pieces import Piece


class Ids(NamedTuple):
    start: Any
    env: Any
    lap: Any
    """How often the ring had been gone round when the window's first row was written."""


class DeviceStore(NamedTuple):
    columns: Arrays
    carries: Arrays
    priorities: Any
    highest: Any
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
        priorities = layout.tree and layout.note_tick(jnp, self.priorities, self.highest, cursor, self._filled(layout))
        lapped, after = jnp.divmod(cursor + 1, layout.ticks)
        columns, carries = _write(self.columns, rows, cursor), _write(self.carries, rows, start)
        return DeviceStore(columns, carries, priorities, self.highest, after, self.laps + lapped)

    def sample(self, layout: Layout, draws: Any) -> tuple[Arrays, Ids, Any]:
        """Arrays like those of `Layout.batch`, and the windows' ids and priorities."""
        filled = self._filled(layout)
        offsets, envs, priorities = layout.pick(jnp, draws, self.cursor, filled, self.priorities)
        starts = (offsets + self.cursor - filled) % layout.ticks
        ticks = (starts[None] + jnp.arange(layout.window)[:, None]) % layout.ticks
        batch = {name: column[ticks, envs[None]] for name, column in self.columns.items()}
        batch |= {name: carry[starts // layout.stride, envs] for name, carry in self.carries.items()}
        return batch, Ids(starts, envs, self._lap_of(starts)), priorities

    def write_back(self, layout: Layout, ids: Ids, priorities: Any) -> DeviceStore:
        """Sets the priorities of those windows that have not been overwritten since they were drawn."""
        assert layout.tree
        leaves, kept = ids.start // layout.stride * layout.envs + ids.env, ids.lap == self._lap_of(ids.start)
        highest = jnp.maximum(self.highest, jnp.where(kept, priorities, 0).max())
        return self._replace(
            priorities=layout.tree.put(jnp, self.priorities, leaves, priorities, kept), highest=highest
        )

    def _filled(self, layout: Layout) -> Any:
        return jnp.where(self.laps == 0, self.cursor, layout.ticks)

    def _lap_of(self, starts: Any) -> Any:
        return self.laps - (starts >= self.cursor)


def _write(columns: Arrays, piece: Arrays, start: Any) -> Arrays:
    return {name: jax.lax.dynamic_update_slice_in_dim(columns[name], piece[name], start, 0) for name in columns}


class _Slices:
    """Reads and overwrites up to `length` rows of some arrays on the device, in place."""

    def __init__(self, shapes: Arrays, length: int) -> None:
        self._rows = len(next(iter(shapes.values())))
        self.length, start = min(length, self._rows), np.int32(0)

        def read(arrays: Arrays, start: Any) -> Arrays:
            return {name: jax.lax.dynamic_slice_in_dim(array, start, self.length) for name, array in arrays.items()}

        self._read = compile_program(read, shapes, start)
        self._write = compile_program(_write, shapes, jax.eval_shape(read, shapes, start), start, donate=(0,))
        self.working_bytes = max(self._read.working_bytes, self._write.working_bytes)

    def read(self, arrays: Arrays, rows: range) -> Arrays:
        start, inside = self._aligned(rows)
        return {name: np.asarray(part)[inside] for name, part in self._read.run(arrays, start).items()}

    def write(self, arrays: Arrays, rows: range, values: Arrays) -> Arrays:
        start, inside = self._aligned(rows)
        whole = jax.tree.map(np.array, self._read.run(arrays, start))
        for name, part in whole.items():
            part[inside] = values[name]
        return jax.block_until_ready(self._write.run(arrays, whole, start))  # type: ignore[no-any-return]

    def _aligned(self, rows: range) -> tuple[np.int32, slice]:
        """Compiled slices have one length, so the last one starts early. Gives its start, and `rows` within it."""
        start = min(rows.start, self._rows - self.length)
        return np.int32(start), slice(rows.start - start, rows.stop - start)


class StoreTransfer:
    """Moves a device store to and from the host a piece at a time."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._empty = compile_program(lambda: DeviceStore.empty(layout))
        self.shapes: DeviceStore = jax.eval_shape(lambda: DeviceStore.empty(layout))
        self._columns = _Slices(self.shapes.columns, layout.piece_ticks)
        self._carries = self._priorities = None
        if layout.carries:
            self._carries = _Slices(self.shapes.carries, layout.piece_ticks // layout.stride + 1)
        if layout.tree:
            rows = layouts.PIECE_BYTES * layout.tree.shape[0] // tree_bytes(self.shapes.priorities)
            self._priorities = _Slices({"priorities": self.shapes.priorities}, max(1, rows))
        self.working_bytes = max(
            part.working_bytes for part in (self._columns, self._carries, self._priorities) if part
        )

    def empty(self) -> DeviceStore:
        return self._empty.run()  # type: ignore[no-any-return]

    def pieces(self, store: DeviceStore, since: int) -> Iterator[Piece]:
        """All that is stored, but for the rows before tick `since`. No piece goes round the ring's end."""
        layout = self._layout
        added = int(store.laps) * layout.ticks + int(store.cursor)
        start = max(since, added - layout.ticks)
        while start < added:
            ticks = self._in_ring(start, min(added, start + layout.piece_ticks))
            arrays = self._columns.read(store.columns, ticks)
            if self._carries:
                arrays |= self._carries.read(store.carries, layout.starts_within(ticks.start, ticks.stop))
            yield Piece("rows", start, start + len(ticks), arrays)
            start += len(ticks)
        if self._priorities:
            rows, length = range(len(store.priorities)), self._priorities.length
            for part in (rows[start : start + length] for start in rows[::length]):
                arrays = self._priorities.read({"priorities": store.priorities}, part)
                yield Piece("priorities", part.start, part.stop, arrays | {"highest": np.array(store.highest)})

    def refill(self, pieces: Iterable[Piece]) -> DeviceStore:
        layout, added = self._layout, 0
        columns, carries, priorities, highest, *_ = self.empty()
        for kind, start, stop, arrays in pieces:
            if kind == "priorities":
                assert self._priorities
                priorities = self._priorities.write({kind: priorities}, range(start, stop), arrays)[kind]
                highest = jax.device_put(arrays["highest"], may_alias=False)
                continue
            ticks, added = self._in_ring(start, stop), stop
            columns = self._columns.write(columns, ticks, arrays)
            if self._carries:
                carries = self._carries.write(carries, layout.starts_within(ticks.start, ticks.stop), arrays)
        laps, cursor = jax.device_put(tuple(map(np.int32, divmod(added, layout.ticks))))
        return DeviceStore(columns, carries, priorities, highest, cursor, laps)

    def _in_ring(self, start: int, stop: int) -> range:
        cursor = start % self._layout.ticks
        return range(cursor, min(cursor + stop - start, self._layout.ticks))
