"""The recent actions of a vector env, from which a resumed run replays its unfinished episodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays

LONGEST_REPLAY = 30_000
_MAX_BYTES = 128 * 2**20
# More is worth it where it makes sure that every episode resumes exactly.
_MAX_BYTES_FOR_WHOLE_EPISODES = 320 * 2**20


class ActionLog:
    """A ring buffer of actions for each env, whose newest rows are its current episode.

    It wraps around early while episodes are short. The rows after that are never written, and so take no memory.
    """

    def __init__(self, spec: Spec, envs: int, total: int | None = None) -> None:
        """`total` is the number of envs in the whole vector env, if these are one worker's slice."""
        self.length = self.rows(spec, total or envs)
        self._ring = spec.zero_action(self.length, envs)
        self._added, self._ticks = np.zeros(envs, np.int64), 0
        """An env has had the rows that were added for it alone, and one for each tick of all envs."""
        self._in_lockstep = True
        self._used_rows = 1
        self._spare_ticks = 0
        """How many more can be added before an episode may outgrow the rows in use."""

    @staticmethod
    def row_bytes(spec: Spec) -> int:
        return sum(array.nbytes for array in spec.zero_action().values())

    @classmethod
    def rows(cls, spec: Spec, envs: int) -> int:
        """The longest episode that a vector env of this many envs can replay."""
        tick_bytes = max(1, envs * cls.row_bytes(spec))
        if spec.max_steps and spec.max_steps * tick_bytes <= _MAX_BYTES_FOR_WHOLE_EPISODES:
            return min(spec.max_steps, LONGEST_REPLAY)
        return max(1, min(_MAX_BYTES // tick_bytes, LONGEST_REPLAY))

    def add(self, action: Arrays, active: Sequence[int] | None, lengths: Iterable[int]) -> None:
        """Adds a row for the `active` envs, or for all.

        `lengths` are those of the episodes with this action, or after a whole rollout if nothing is read until then.
        """
        if not self._spare_ticks:
            self._make_room(int(max(lengths)))
        self._spare_ticks -= 1
        if active is None and self._in_lockstep:
            row = self._ticks % self._used_rows
            for name, ring in self._ring.items():
                ring[row] = action[name]
            self._ticks += 1
            return
        envs = np.arange(len(self._added)) if active is None else np.asarray(active, np.int64)
        rows, self._in_lockstep = (self._added[envs] + self._ticks) % self._used_rows, False
        for name, ring in self._ring.items():
            ring[rows, envs] = action[name][envs]
        self._added[envs] += 1

    def newest(self, count: int) -> Arrays:
        """Up to `count` rows of each env, oldest first."""
        ends = np.array([self._ticks]) if self._in_lockstep else self._added + self._ticks
        rows = (ends + np.arange(-min(count, self._used_rows, ends.max(initial=0)), 0)[:, None]) % self._used_rows
        return {name: ring[rows, np.arange(len(self._added))] for name, ring in self._ring.items()}

    def refill(self, actions: Arrays) -> int:
        """Makes `actions` the whole log, and returns how many rows that is. It grows if they need more."""
        self._added[:], self._in_lockstep = 0, True
        self._ticks = max(len(actions[name]) for name in self._ring)
        if self._ticks > self.length:
            self.length = self._ticks
            self._ring = {name: np.zeros((self.length, *r.shape[1:]), r.dtype) for name, r in self._ring.items()}
        for name, ring in self._ring.items():
            ring[: self._ticks] = actions[name]
        self._used_rows, self._spare_ticks = max(self._used_rows, self._ticks), 0
        return self._ticks

    def _make_room(self, longest: int) -> None:
        if self._used_rows < min(2 * longest, self.length):
            self.refill(self.newest(longest))
            self._used_rows = min(2 * longest, self.length)
        self._spare_ticks = self._used_rows - longest + 1 if self._used_rows < self.length else self.length
