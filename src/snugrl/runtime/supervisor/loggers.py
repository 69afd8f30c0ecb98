"""Keeps the loggers running, in processes or threads, so that none can stop or slow the run."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from snugrl.config.references import OBJECT_PREFIX
from snugrl.envs.tracebacks import user_traceback
from snugrl.errors import FaultError, finding
from snugrl.runs.folder import RunFolder
from snugrl.runs.loggers.sinks import READY, RETIRED, LoggerJob
from snugrl.runs.loggers.tail import POLL_SECONDS, LoggerCursor, Tail
from snugrl.runtime.hangs import HangDetector
from snugrl.runtime.processes.faults import RecordFinding, crash_fault
from snugrl.runtime.processes.process import Process
from snugrl.runtime.processes.watchdog import Watchdog
from snugrl.runtime.restarts import RestartPolicy

_MAX_RESTARTS = 2
_MIN_TIMEOUT = 10.0
_LAST_ROW_SECONDS = 30.0
"""The wait for each row once the run has ended. `close` gets the whole `timeout`, which an upload may need."""
_LATE = "had not taken its last rows when the run ended."


class LoggerProcess:
    """A named logger, in a process of its own that is restarted after a failure."""

    def __init__(self, job: LoggerJob, environment: Mapping[str, str], record: RecordFinding) -> None:
        self.name, self._job, self._environment, self._record = f"logger {job.name}", job, environment, record
        self._restarts, self._finishing, self._stack = RestartPolicy(_MAX_RESTARTS), False, ExitStack()
        self.process: Process | None = None
        self.restart()

    @property
    def ready(self) -> bool:
        return self._report().startswith(READY)

    @property
    def stuck_on_a_row(self) -> bool:
        assert self.process is not None
        _, call, is_close = self.process.beat.read()
        return not (call and is_close) and self._watchdog.detector.idle_seconds > _LAST_ROW_SECONDS

    def poll(self) -> None:
        if self.process is None:
            return
        status = self.process.status()
        try:
            if status is None:
                self._watchdog.poll()
            elif status == RETIRED:
                self.restart()
            elif status == 0 and self._finishing:
                self.close()
            elif error := self._report().removeprefix(READY):
                self.fail("crash", f"The {self.name} failed.\n{error}")
            else:
                self.fail("crash", str(crash_fault(self.process, status, f"The {self.name}", "logger")))
        except FaultError as fault:
            self.fail("hang", f"The {self.name} is stuck. {fault}")

    def restart(self) -> None:
        self.close()
        try:
            child_end, self._end_pipe = os.pipe()
            for end in (child_end, self._end_pipe):
                self._stack.callback(os.close, end)
            self._report_file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            descriptors = child_end, self._report_file.fileno()
            process = Process("snugrl.runtime.logger_main", self._job, self._environment, descriptors, output=2)
            self.process = self._stack.enter_context(process)
            self._watchdog = Watchdog(process, max(self._job.settings.timeout, _MIN_TIMEOUT), f"The {self.name}")
            if self._finishing:
                self.finish()
        except OSError as error:
            self.close()
            message = f"The {self.name} cannot be started: {error}. Training continues without it."
            self._record(finding("crash", "logger", message))

    def fail(self, kind: str, message: str, *, restart: bool = True) -> None:
        """Only the first failure and the last are recorded."""
        self.close()
        if restart and self._restarts.take():
            self.restart()
        if self._restarts.used == 1 or not self.process:
            then = "It is restarted." if self.process else "Training continues without it, and a resume catches it up."
            self._record(finding(kind, "logger", f"{message}\n{then}"))

    def finish(self) -> None:
        """Tells it to take the last rows and close."""
        self._finishing = True
        if self.process:
            self._watchdog.detector.reset()
            os.write(self._end_pipe, b"\n")

    def give_up(self) -> None:
        self.fail("hang", f"The {self.name} {_LATE}", restart=False)

    def close(self) -> None:
        self._stack.close()
        self.process = None

    def _report(self) -> str:
        return os.pread(self._report_file.fileno(), 2**14, 0).decode(errors="replace") if self.process else ""


class LoggerThread:
    """A logger that was given as an object, in a thread of the calling process. It can be abandoned, but not killed."""

    def __init__(self, name: str, sink: Any, folder: RunFolder, timeout: float, record: RecordFinding) -> None:
        self._name, self._sink, self._folder, self._timeout = OBJECT_PREFIX + name, sink, folder, timeout
        self._record, self._restarts, self._calls = record, RestartPolicy(_MAX_RESTARTS), 0
        self._failed = self._closing = self._abandoned = False
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name=name, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Tells it to take the last rows and close."""
        self._finishing.set()

    def wait(self, give_up: Callable[[], bool]) -> None:
        """Waits for as long as it makes progress."""
        detector = HangDetector(min(self._timeout, _LAST_ROW_SECONDS), self._calls)
        while self._thread.is_alive():
            self._thread.join(POLL_SECONDS)
            if self._closing:
                detector.timeout = self._timeout
            if self._thread.is_alive() and (detector.poll(self._calls) or give_up()):
                self.close()
                self._record(finding("hang", "logger", f"The logger {self._name} {_LATE}"))
                return

    def close(self) -> None:
        self._abandoned = True
        self.finish()

    @property
    def _active(self) -> bool:
        return not (self._abandoned or self._failed)

    def _follow(self) -> None:
        try:
            cursor, last = LoggerCursor(self._folder, self._name), False
            with closing(Tail(self._folder.metrics)) as tail:
                while not last and self._active:
                    last = self._finishing.wait(POLL_SECONDS)
                    for row in tail.rows():
                        if self._active and cursor.is_new(row):
                            self._call(self._sink, row)
        except Exception as error:
            self._failed = True
            self._report(error)
        self._closing = True
        self._call(getattr(self._sink, "close", list))

    def _call(self, function: Callable[..., Any], *arguments: Any) -> None:
        try:
            function(*arguments)
        except (Exception, SystemExit) as error:
            self._failed = not self._restarts.take()
            if self._restarts.used == 1 or self._failed or self._closing:
                self._report(error)
        self._calls += 1

    def _report(self, error: BaseException) -> None:
        message = f"The logger {self._name} failed.\n{user_traceback(error)}"
        if not self._closing:
            message += "\nTraining continues without it." if self._failed else "\nIt gets the next row."
        if not self._abandoned:
            self._record(finding("crash", "logger", message))
