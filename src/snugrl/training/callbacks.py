"""Calls the user's callbacks with each row of metrics, under the deadline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from snugrl.config.references import UserCode
from snugrl.envs.tracebacks import user_traceback
from snugrl.envs.user_code import as_listener, load_object
from snugrl.errors import FaultError
from snugrl.runs.events import Link, MetricsRow, ProcessesStarted
from snugrl.system.heartbeat import CALLBACK
from snugrl.system.usage import child_pids


class Callbacks:
    """The callbacks that settings name, which run in the trainer, and the link to those given as objects."""

    def __init__(self, names: Sequence[str], code: UserCode, link: Link, *, sends_rows: bool = False) -> None:
        """`sends_rows` to the callbacks in the calling process too."""
        self._link, self._callbacks, self._sends_rows = link, [], sends_rows
        for index, name in enumerate(names):
            with self._calling(index):
                self._callbacks.append((name, as_listener(load_object(name, code), name)))

    def __call__(self, row: dict[str, Any]) -> None:
        if self._sends_rows and not self._link.ask(MetricsRow(row)):
            raise FaultError("A callback has failed in the calling process.", kind="crash", source="callback")
        for index, (name, callback) in enumerate(self._callbacks):
            own = dict(row)
            try:
                with self._calling(index):
                    callback(own)
            except (Exception, SystemExit) as error:
                message = f"The callback {name} raised {type(error).__name__}.\n{user_traceback(error)}"
                raise FaultError(message, kind="crash", source="callback", retry=True) from error

    @contextmanager
    def _calling(self, index: int) -> Iterator[None]:
        """The supervisor would take a process that a callback starts for an env's."""
        before = child_pids()
        self._link.beat.enter(CALLBACK, index)
        try:
            yield
        finally:
            self._link.beat.leave()
        if started := child_pids() - before:
            self._link.emit(ProcessesStarted(sorted(started)))
