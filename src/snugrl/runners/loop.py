"""What the trainer needs from either loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from snugrl.envs.step import Arrays, Episode


class Position(NamedTuple):
    ticks: int
    steps: int
    updates: int


class Loop(Protocol):
    """Trains one seed. How its work is cut into calls of `advance` never changes a result."""

    seconds: dict[str, float]
    """Time spent by part, where the loop can tell them apart."""

    @property
    def position(self) -> Position: ...

    @property
    def between_rounds(self) -> bool: ...

    @property
    def state(self) -> Any:
        """The algorithm's state, good until the next `advance`."""

    @property
    def stored_ticks(self) -> int:
        """Rows per env in the store."""

    def start(self) -> None:
        """Begins at step 0."""

    def advance(self, rounds: int, seconds: float) -> list[Episode]:
        """Runs to the end of `rounds` rounds, or stops short after about `seconds`. Gives the episodes that ended."""

    def metrics(self, *, reset: bool = False) -> dict[str, float]:
        """The algorithm's metrics, averaged since the last reset."""

    def snapshot(self) -> Arrays:
        """All but the store."""

    def pieces(self) -> Iterator[Arrays]:
        """The store."""

    def restore(self, saved: Arrays, pieces: Iterable[Arrays]) -> list[int]:
        """Begins from a snapshot. Gives the envs whose episodes could not be reproduced."""
