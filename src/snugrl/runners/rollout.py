"""The rows that the host loop gathers between two updates of an on-policy algorithm."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from snugrl.envs.step import Arrays, Step, aligned_zeros, step_columns, under
from snugrl.replay.layout import Layout


class RolloutBuffer:
    def __init__(self, layout: Layout, step: Step) -> None:
        """`step` holds the arrays in which the pool shows each tick."""
        self._layout = layout
        self.columns = layout.allocate(aligned_zeros)
        self._copies = [(self.columns[name], shown) for name, shown in step_columns(step).items()]
        self.added = 0

    def add(self, action: Arrays, extras: Arrays) -> None:
        """Copies in the pool's current step, with what was chosen there."""
        row, columns = self.added, self.columns
        for column, shown in self._copies:
            column[row] = shown
        for name, value in (action | under("extras", extras) if extras else action).items():
            columns[name][row] = value
        self.added = row + 1

    def close(self) -> None:
        """Ends the rollout on the current step. That is also the next one's first, where it gets its action."""
        self.add({}, {})
        self.added = 0

    def pieces(self) -> Iterator[Arrays]:
        for ticks in self._layout.pieces(self.added):
            yield {name: column[ticks] for name, column in self.columns.items()}

    def refill(self, pieces: Iterable[Arrays], added: int) -> None:
        """The inverse of `pieces`."""
        self.added, start = added, 0
        for piece in pieces:
            for name, column in self.columns.items():
                column[start : start + len(piece[name])] = piece[name]
            start += len(piece["last"])
