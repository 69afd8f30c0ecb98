"""Private: turns SIGINT and SIGTERM into a request to stop, for as long as a job runs."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_STOPS = (signal.SIGINT, signal.SIGTERM)
_replaced: dict[int, Any] = {}
_forking = threading.local()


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
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        _replaced.update({number: signal.signal(number, self._received) for number in _STOPS})
        try:
            yield
        finally:
            _restore_handlers()

    def _received(self, number: int, _: Any) -> None:
        self.signals.append(number)
        if self.patience is not None and len(self.signals) > self.patience:
            raise KeyboardInterrupt


def _restore_handlers() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _hold_signals() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS if _replaced else ())


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    _restore_handlers()
    _release_signals()


# A process that an env forks must still die when the env terminates it, even straight away.
os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_after_fork_in_child)
