"""Runs the callbacks that were given as objects, in the calling process."""

from __future__ import annotations

import pickle
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import psutil

from snugrl.config.settings import Settings
from snugrl.config.units import format_size
from snugrl.envs.tracebacks import user_traceback
from snugrl.errors import FaultError, finding
from snugrl.runtime.hangs import CallAbandoned, abandoning_stuck_calls
from snugrl.runtime.leaks import MIN_BYTES, LeakDetector
from snugrl.runtime.processes.faults import RecordFinding
from snugrl.system.heartbeat import CALLBACK, Heartbeat
from snugrl.system.signals import StopRequests

_RowCallback = Callable[[dict[str, Any]], object]


class LiveCallbacks:
    """The callbacks of the calling process. Each gets every row of metrics once, and is watched for hangs and leaks."""

    def __init__(
        self, settings: Settings, stop: StopRequests, record: RecordFinding, retry: Callable[[FaultError], bool]
    ) -> None:
        """`retry` is given each failure, and says whether to make the call again."""
        self._settings, self._stop, self._record, self._retry = settings, stop, record, retry
        self.callbacks: Mapping[str, _RowCallback] = {}
        self.fault: FaultError | None = None
        """The failure that has ended the run."""
        self._last_steps: dict[int, int] = {}
        self._growth, self._memory, self._leak_reported = 0, LeakDetector(), False

    def take(self, row: dict[str, Any]) -> bool:
        """False if the run must end. A row that a restarted trainer writes again is skipped."""
        if self.fault is None and row["step"] > self._last_steps.get(row["seed"], -1):
            self._last_steps[row["seed"]] = row["step"]
            before = psutil.Process().memory_info().rss
            for name, callback in self.callbacks.items():
                while (fault := self._call(name, callback, dict(row))) and self._retry(fault):
                    pass
                self.fault = self.fault or fault
            self._check_for_leak(psutil.Process().memory_info().rss - before)
        return self.fault is None

    def _call(self, name: str, callback: _RowCallback, row: dict[str, Any]) -> FaultError | None:
        timed = self._settings.supervise and threading.current_thread() is threading.main_thread()
        try:
            with Heartbeat() as beat:
                beat.enter(CALLBACK, 0)
                with abandoning_stuck_calls(self._stop, beat, self._settings.timeout) if timed else nullcontext():
                    callback(row)
        except KeyboardInterrupt:
            self._stop.signals.append(signal.SIGINT)
        except (Exception, SystemExit) as error:
            hung = isinstance(error, CallAbandoned)
            what = "did not return" if hung else f"raised {type(error).__name__}"
            message = f"The callback {name} {what}.\n{user_traceback(error)}"
            fault = FaultError(message, kind="hang" if hung else "crash", source="callback")
            fault.__cause__ = error
            return fault
        return None

    def _check_for_leak(self, growth: int) -> None:
        self._growth += growth
        self._memory.add(time.monotonic(), self._growth)
        if not self._leak_reported and self._growth >= MIN_BYTES and (leak := self._memory.detect()):
            self._leak_reported = True
            message = (
                f"A callback leaks {format_size(round(leak.rate))} a second in the calling process, which cannot be "
                "restarted. One that is named as file.py:name runs in the trainer, which is traced and restarted."
            )
            self._record(finding("leak", "callback", message, bytes_per_second=leak.rate))


def update_attributes(callback: Any, attributes: Mapping[str, str]) -> None:
    """Gives a `Callback` what its copy in the trainer holds. A list or a dict stays the object that its maker has."""
    for key, pickled in attributes.items():
        with suppress(Exception):  # Its class may exist only in the trainer.
            old, new = vars(callback).get(key), pickle.loads(bytes.fromhex(pickled))
            if type(old) is type(new) is list:
                old[:] = new
            elif type(old) is type(new) is dict:
                old.clear()
                old.update(new)
            elif not callable(old):
                vars(callback)[key] = new
