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

from snugrl.compiling import compile_program
from snugrl.envs.step import Arrays, Row
from snugrl.replay.layout import Layout, row_columns


class DeviceStore(NamedTuple):
    columns: Arrays
    cursor: Any
    filled: Any

    @classmethod
    def empty(cls, layout: Layout) -> DeviceStore:
        return cls(layout.allocate(jnp.zeros), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def add(self, layout: Layout, row: Row) -> DeviceStore:
        columns = _write(self.columns, jax.tree.map(lambda x: x[None], row_columns(row)), self.cursor)
        return DeviceStore(columns, (self.cursor + 1) % layout.ticks, jnp.minimum(self.filled + 1, layout.ticks))

    def sample(self, layout: Layout, draws: Any, window: int) -> Row:
        ticks, envs = layout.windows(jnp, draws, self.cursor, self.filled, window)
        return layout.as_row({name: column[ticks, envs[None]] for name, column in self.columns.items()})


def _write(columns: Arrays, piece: Arrays, start: Any) -> Arrays:
    return {name: jax.lax.dynamic_update_slice_in_dim(columns[name], piece[name], start, 0) for name in columns}


def _read(columns: Arrays, start: Any, ticks: int) -> Arrays:
    return {name: jax.lax.dynamic_slice_in_dim(column, start, ticks) for name, column in columns.items()}


class StoreTransfer:
    """Moves a device store to and from the host a piece at a time, in place."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        columns, start = jax.eval_shape(lambda: layout.allocate(jnp.zeros)), np.int32(0)
        piece = jax.eval_shape(lambda columns: _read(columns, 0, layout.piece_ticks), columns)
        self._empty = compile_program(lambda: DeviceStore.empty(layout))
        self._read = compile_program(lambda columns, start: _read(columns, start, layout.piece_ticks), columns, start)
        self._write = compile_program(_write, columns, piece, start, donate=(0,))
        self.working_bytes = max(self._read.working_bytes, self._write.working_bytes)

    def empty(self) -> DeviceStore:
        return self._empty.run()  # type: ignore[no-any-return]

    def pieces(self, store: DeviceStore) -> Iterator[Arrays]:
        for ticks in self._layout.pieces(int(store.filled)):
            start, inside = self._aligned(ticks)
            yield {name: np.asarray(part)[inside] for name, part in self._read.run(store.columns, start).items()}

    def refill(self, pieces: Iterable[Arrays], added: int) -> DeviceStore:
        """The inverse of `pieces`, for a store to which `added` ticks have been written."""
        layout, columns = self._layout, self.empty().columns
        filled = min(added, layout.ticks)
        for ticks, piece in zip(layout.pieces(filled), pieces, strict=True):
            start, inside = self._aligned(ticks)
            whole = jax.tree.map(np.array, self._read.run(columns, start))
            for name, part in whole.items():
                part[inside] = piece[name]
            columns = jax.block_until_ready(self._write.run(columns, whole, start))
        return DeviceStore(columns, *jax.device_put((np.int32(added % layout.ticks), np.int32(filled))))

    def _aligned(self, ticks: slice) -> tuple[np.int32, slice]:
        """Compiled slices have one length, so the last one starts early. Gives its start, and `ticks` within it."""
        start = min(ticks.start, self._layout.ticks - self._layout.piece_ticks)
        return np.int32(start), slice(ticks.start - start, ticks.stop - start)
