"""The shape of a store, which its allocator and the planner both read, and where its windows lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from snugrl.envs.step import Arrays, Row, Step, step_columns, under, within

PIECE_BYTES = 4 * 2**20
"""A store is saved and loaded this much at a time, so a checkpoint needs no second copy of it."""


def row_columns(row: Row) -> Arrays:
    """A Row as one flat dict."""
    columns = step_columns(row.step)
    columns.update(row.action)
    if row.extras:
        columns.update(under("extras", row.extras))
    return columns


@dataclass(frozen=True)
class Layout:
    """A ring of `ticks` rows for each of `envs`, as columns of [ticks, envs, ...]."""

    row: Row
    """One env's row: arrays, or only their shapes."""
    ticks: int
    envs: int

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(column.shape) * column.dtype.itemsize for column in row_columns(self.row).values())

    @property
    def total_bytes(self) -> int:
        return self.ticks * self.envs * self.row_bytes

    @property
    def piece_ticks(self) -> int:
        return max(1, min(self.ticks, PIECE_BYTES // (self.envs * self.row_bytes)))

    def allocate(self, zeros: Callable[..., Any], lead: tuple[int, int] | None = None) -> Arrays:
        """The store's columns, or columns that `lead` with other sizes."""
        lead = lead or (self.ticks, self.envs)
        return {name: zeros((*lead, *column.shape), column.dtype) for name, column in row_columns(self.row).items()}

    def as_row(self, columns: Arrays) -> Row:
        """The inverse of `row_columns`."""
        obs = {name: columns[name] for name in self.row.step.obs}
        flags = columns["first"], columns["last"], columns["terminal"]
        step = Step(obs, columns["reward"], *flags, columns.get("legal"))
        extras = within("extras", columns) if self.row.extras else {}
        return Row(step, {name: columns[name] for name in self.row.action}, extras)

    def windows(self, xp: Any, draws: Any, cursor: Any, filled: Any, window: int) -> tuple[Any, Any]:
        """Uniform windows of consecutive rows, as indices of ticks [window, batch] and envs [batch].

        `draws` are random uint32 of [2, batch]. Both stores turn the same draws into the same windows. No window
        crosses `cursor`, where the newest row meets the oldest.
        """
        offset = (draws[:1] % xp.uint32(filled - window + 1)).astype(xp.int32)
        ticks = (offset + (xp.arange(window)[:, None] + (cursor - filled))) % self.ticks
        return ticks, (draws[1] % xp.uint32(self.envs)).astype(xp.int32)

    def pieces(self, filled: int) -> Iterator[slice]:
        """The written ticks, in slices small enough to copy."""
        return (slice(start, min(start + self.piece_ticks, filled)) for start in range(0, filled, self.piece_ticks))
