"""Runs a compiled call while the caller does something else. When it runs changes nothing that it computes."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import jax

_MIN_SECONDS = 500e-6
"""Handing a call to another thread and back takes up to a few tenths of a millisecond."""


class Background:
    """Starts calls of one program. A GPU works on its own, and on a CPU a thread waits for the program.

    Args:
        may_use_thread: Whether calls block, and there is a second core.
    """

    def __init__(self, *, may_use_thread: bool) -> None:
        self._may_use_thread, self._seconds = may_use_thread, 0.0
        self._thread = ThreadPoolExecutor(1)
        weakref.finalize(self, self._thread.shutdown, wait=False)

    def start(self, call: Callable[[], Any], other_seconds: float) -> Callable[[], Any]:
        """Gives a function for the result. `other_seconds` is about how long the caller will be busy before that."""
        if not self._may_use_thread or min(self._seconds, other_seconds) < _MIN_SECONDS:
            result = self._timed(call)
            return lambda: result
        started = threading.Event()

        def run() -> Any:
            started.set()
            return self._timed(call)

        future = self._thread.submit(run)
        started.wait()  # Or an env in Python would keep the GIL, which the call needs in order to begin.
        return future.result

    def _timed(self, call: Callable[[], Any]) -> Any:
        began = perf_counter()
        result = call()
        self._seconds = perf_counter() - began
        return result


def prefetched(batch: Any) -> Any:
    """Starts copying a batch to the GPU. A CPU reads it in place."""
    return batch if jax.default_backend() == "cpu" else jax.device_put(batch)
