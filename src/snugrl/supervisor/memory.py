"""Follows the peak memory of a run's processes."""

from __future__ import annotations

import time

from snugrl.machine.usage import pss, tree_pss, tree_rss

_POLL_SECONDS = 0.1
_WORTH_A_LOOK = 1.005


class MemoryWatch:
    """Reading PSS costs 15 ms a gigabyte, so it is read only when the cheap RSS has reached a new height."""

    def __init__(self) -> None:
        self.peak = 0
        self._rss = 0
        self._next = 0.0

    def poll(self, pid: int, parent: int | None = None, parent_share: int = 0) -> None:
        """Looks at the tree under `pid`, and counts up to `parent_share` of the process `parent`."""
        began = time.monotonic()
        if began < self._next:
            return
        rss = tree_rss(pid)
        if rss > self._rss * _WORTH_A_LOOK:
            self._rss = rss
            self.peak = max(self.peak, tree_pss(pid) + (min(pss(parent), parent_share) if parent else 0))
        # However large the run, looking takes a twentieth of the time at most.
        self._next = began + max(_POLL_SECONDS, 20 * (time.monotonic() - began))
