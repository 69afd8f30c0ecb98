"""Turns SIGINT and SIGTERM into a request to stop, for as long as a job runs."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class StopRequests:
    def __init__(self) -> None:
        self.signals: list[int] = []
        self.patience: int | None = None
        """For work in this process: signals beyond this many raise KeyboardInterrupt, since nobody else can end it."""

    @property
    def insistent(self) -> bool:
        """A second Ctrl-C gives up the checkpoint. Schedulers repeat SIGTERM, so that does not count."""
        return self.signals.count(signal.SIGINT) > 1

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Only the main thread may have handlers. From any other, the process ends as it would have.
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._received) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _received(self, number: int, _: Any) -> None:
        self.signals.append(number)
        if self.patience is not None and len(self.signals) > self.patience:
            raise KeyboardInterrupt
