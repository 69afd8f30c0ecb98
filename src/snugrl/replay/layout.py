"""The shape of a store, which its allocator and the planner both read, and where its windows lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from snugrl.envs.step import Arrays
from snugrl.replay.priorities import PriorityTree

PIECE_BYTES = 4 * 2**20
"""A store is saved and loaded about this much at a time, so a checkpoint needs no second copy of it."""


class Column(NamedTuple):
    """What one env adds under one name."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    paired: bool = False
    """The first axis holds an observation and the next one, so the first mostly repeats the row before."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def columns_of(arrays: Arrays, lead: int = 0) -> dict[str, Column]:
    """The columns that would hold arrays like these, which have `lead` axes more in front."""
    return {name: Column(tuple(array.shape[lead:]), np.dtype(array.dtype)) for name, array in arrays.items()}


def allocate(columns: Mapping[str, Column], zeros: Callable[..., Any], *lead: int) -> Arrays:
    return {name: zeros((*lead, *column.shape), column.dtype) for name, column in columns.items()}


@dataclass(frozen=True, eq=False)
class Layout:
    """A ring of `ticks` rows for each of `envs`, from which windows of consecutive rows are drawn."""

    columns: Mapping[str, Column]
    ticks: int
    envs: int
    window: int = 1
    stride: int = 1
    """Windows start at ticks that are multiples of this, which `ticks` is too."""
    prioritized: bool = False
    carries: Mapping[str, Column] = field(default_factory=dict)
    """Columns that are kept only for the rows where windows start."""
    marks: str | None = None
    """A column of flags. Windows then start only at the rows that it marks, and a tree finds those."""

    @staticmethod
    def ticks_for(capacity: int, envs: int, stride: int = 1) -> int:
        """The fewest ticks that hold `capacity` rows."""
        return -(-capacity // (envs * stride)) * stride

    @property
    def rows(self) -> int:
        return self.ticks * self.envs

    @property
    def row_bytes(self) -> int:
        """Of a row as it is added, with its share of a carry."""
        carry = sum(column.nbytes for column in self.carries.values())
        return sum(column.nbytes for column in self.columns.values()) + math.ceil(carry / self.stride)

    @cached_property
    def tree(self) -> PriorityTree | None:
        return PriorityTree(self.rows // self.stride) if self.prioritized or self.marks else None

    @property
    def tree_bytes(self) -> int:
        return self.tree.nbytes if self.tree else 0

    @property
    def total_bytes(self) -> int:
        """As plain arrays."""
        return self.rows * self.row_bytes + self.tree_bytes

    @property
    def piece_ticks(self) -> int:
        return max(1, min(self.ticks, PIECE_BYTES // (self.envs * self.row_bytes)))

    @property
    def words_per_draw(self) -> int:
        """The random uint32 that it takes to pick one window."""
        return max(2, self.tree.depth if self.tree else 0)

    def batch(self, zeros: Callable[..., Any], size: int) -> Arrays:
        """Arrays for `size` windows: columns of [window, batch, ...] and carries of [batch, ...]."""
        return allocate(self.columns, zeros, self.window, size) | allocate(self.carries, zeros, size)

    def starts_within(self, start: int, stop: int) -> range:
        """The numbers of the windows that start at these ticks."""
        return range(-(-start // self.stride), -(-stop // self.stride))

    def pick(self, xp: Any, draws: Any, cursor: Any, filled: Any, priorities: Any) -> tuple[Any, Any, Any]:
        """For each window: how many ticks after the oldest it starts, its env, and its priority if there are any.

        `draws` are random uint32 of [words, batch]. Both stores turn the same draws into the same windows. No window
        crosses `cursor`, the place in the ring where the newest row meets the oldest.
        """
        if self.tree:
            leaves, priority = self.tree.draw(xp, priorities, draws)
            offsets = (leaves // self.envs * self.stride + filled - cursor) % self.ticks
            return offsets, leaves % self.envs, priority if self.prioritized else None
        skipped = (filled - cursor) % self.stride
        starts = xp.uint32((filled - skipped - self.window) // self.stride + 1)
        index = xp.int64 if xp is np else xp.int32
        offsets = (draws[0] % starts).astype(index) * self.stride + skipped
        return offsets, (draws[1] % xp.uint32(self.envs)).astype(index), None

    def note_tick(self, xp: Any, priorities: Any, highest: Any, cursor: Any, filled: Any, marked: Any = True) -> Any:
        """The priorities once a tick is written at `cursor`, with `filled` before it.

        The windows that began on the overwritten row can no longer be drawn. Those that the new row completes
        get the `highest` priority so far, so that they soon are, if their first row is `marked`.
        """
        assert self.tree
        starts = xp.stack([cursor, (cursor - self.window + 1) % self.ticks])
        real = (starts % self.stride == 0) & xp.stack([self.window > 1, filled + 1 >= self.window])
        leaves = (starts // self.stride * self.envs)[:, None] + xp.arange(self.envs)[None]
        values = xp.arange(2, dtype=xp.float32)[:, None] * highest * xp.broadcast_to(marked, leaves.shape)
        return self.tree.put(xp, priorities, leaves.ravel(), values.ravel(), real.repeat(self.envs))
