"""The recent actions of a pool, from which a resumed run replays its unfinished episodes."""

from __future__ import annotations

import numpy as np

from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays

LONGEST_REPLAY = 30_000


class ActionLog:
    """A ring with one row per tick. An env's episode is its column of the newest rows."""

    def __init__(self, spec: Spec, envs: int) -> None:
        self.length = self.rows(spec)
        self._ring = spec.zero_action(self.length, envs)
        self._added = 0

    @staticmethod
    def rows(spec: Spec) -> int:
        return min(spec.max_steps or LONGEST_REPLAY, LONGEST_REPLAY)

    def add(self, action: Arrays) -> None:
        row = self._added % self.length
        for name, ring in self._ring.items():
            ring[row] = action[name]
        self._added += 1

    def newest(self, count: int) -> Arrays:
        """Up to `count` rows, oldest first."""
        rows = np.arange(self._added - min(count, self.length, self._added), self._added) % self.length
        return {name: ring[rows] for name, ring in self._ring.items()}

    def refill(self, actions: Arrays) -> int:
        """Makes `actions` the whole log, and returns how many rows that is."""
        for name, ring in self._ring.items():
            self._added = len(actions[name])
            ring[: self._added] = actions[name]
        return self._added
