"""The interface of the training loops: the host loop, the actor loop and the fused loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from snugrl.envs.step import Arrays, Episode
from snugrl.envs.vector.journal import EnvCall
from snugrl.replay.shards import Shard


class Position(NamedTuple):
    """How far a loop has come. A tick adds one row for each env, and a step is a real transition."""

    ticks: int
    steps: int
    updates: int


class ReplayUsage(NamedTuple):
    """What the replay buffer holds."""

    rows: int = 0
    bytes: int = 0
    oldest: int = 0
    """The first tick that a checkpoint needs."""
    spilled_bytes: int = 0


class Rollback(NamedTuple):
    """Where a loop stands after a fault of its envs."""

    ticks: int
    """The last that were healthy."""
    episodes: list[Episode] | None
    """Those that had ended by then, if the loop is back there and can be saved."""
    steps_past: int = 0
    """Steps that the envs had made in the tick that was taken back."""


class Loop(Protocol):
    """Trains one seed. How its work is cut into calls of `advance` never changes a result."""

    seconds: dict[str, float]
    """Time spent by part, until the caller clears it. `saved` is what workers have spared it of the envs' time."""

    rollback: Rollback | None
    """Set when `advance` raises for an env."""

    @property
    def position(self) -> Position: ...

    @property
    def between_rounds(self) -> bool: ...

    @property
    def state(self) -> Any:
        """The algorithm's state, good until the next `advance`."""

    def set_state(self, state: Any) -> None:
        """Takes over these arrays as the algorithm's state."""

    def set_hyperparameters(self, table: Any) -> None:
        """Trains from now on with this table of `Hyperparameters`."""

    def call_envs(self, call: EnvCall) -> list[Any]:
        """Calls a method of each env."""

    @property
    def replay_usage(self) -> ReplayUsage: ...

    def start(self, edit: Callable[[Any], Any] | None = None) -> None:
        """Begins at step 0. `edit` may put other weights into the initial state."""

    def advance(self, rounds: int, seconds: float) -> list[Episode]:
        """Runs to the end of `rounds` rounds, or stops short after about `seconds`. Gives the episodes that ended."""

    def metrics(self, *, reset: bool = False) -> dict[str, float]:
        """The algorithm's metrics, averaged since the last reset."""

    def snapshot(self) -> Arrays:
        """All but the buffer."""

    def shards(self, since: int) -> Iterator[Shard]:
        """The buffer, but for the rows before tick `since`, which an earlier checkpoint has."""

    def restore(self, saved: Arrays, shards: Iterable[Shard]) -> list[int]:
        """Begins from a snapshot. Gives the envs whose episodes could not be reproduced."""

    def close(self) -> None:
        """Frees the buffer and the state at once, since a traceback or a reference cycle may keep the loop itself."""
