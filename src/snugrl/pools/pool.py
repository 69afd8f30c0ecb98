"""What the host loop and evaluation need from a batch of envs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from snugrl.envs.step import Arrays, Episode, Step
from snugrl.seeding import Role


class Pool(Protocol):
    current: Step
    """NumPy arrays that stay the same objects, and that each `advance` overwrites."""
    steps: int
    """Real transitions so far."""
    finished: list[Episode]
    """Episodes that have ended, until the caller clears them."""

    def start(self, seed: int, role: Role, episode: int = 0) -> None:
        """Resets every env, and numbers their episodes from `episode`."""

    def advance(self, action: Arrays, active: Sequence[int] | None = None) -> None:
        """One tick: each env takes its action, or resets if its step was the last. Those not `active` may idle."""

    def returns(self) -> Sequence[float]:
        """The reward that each env has gathered in its current episode."""

    def snapshot(self) -> Arrays:
        """All that `restore` needs."""

    def restore(self, seed: int, saved: Arrays) -> list[int]:
        """Goes back to a snapshot. Returns the envs whose episode could not be reproduced, and ends there instead."""
