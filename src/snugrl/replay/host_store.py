"""A ring of rows in the host's memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from snugrl.envs.step import Arrays, Row, aligned_zeros
from snugrl.replay.layout import Layout, row_columns


class HostStore:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._columns = layout.allocate(aligned_zeros)
        self._flat = {name: column.reshape(-1, *column.shape[2:]) for name, column in self._columns.items()}
        self.added = 0
        """Ticks written so far. Setting it to 0 empties the store."""

    @property
    def filled(self) -> int:
        return min(self.added, self.layout.ticks)

    def add(self, row: Row) -> None:
        """Copies in one row per env."""
        cursor, columns = self.added % self.layout.ticks, self._columns
        for name, value in row_columns(row).items():
            columns[name][cursor] = value
        self.added += 1

    def sample(self, draws: Any, out: Arrays) -> None:
        """Fills columns of [window, batch, ...] with the windows that random uint32 `draws` of [2, batch] pick."""
        layout = self.layout
        ticks, envs = layout.windows(np, draws, self.added % layout.ticks, self.filled, len(out["last"]))
        rows = ticks * layout.envs + envs
        for name, column in self._flat.items():
            column.take(rows, 0, out[name], "clip")  # The default mode would gather into a buffer first.

    def pieces(self) -> Iterator[Arrays]:
        for ticks in self.layout.pieces(self.filled):
            yield {name: column[ticks] for name, column in self._columns.items()}

    def refill(self, pieces: Iterable[Arrays], added: int) -> None:
        """The inverse of `pieces`."""
        self.added, start = added, 0
        for piece in pieces:
            for name, column in self._columns.items():
                column[start : start + len(piece[name])] = piece[name]
            start += len(piece["last"])
