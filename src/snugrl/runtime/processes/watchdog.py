"""Applies the hang detector to a child process."""

from __future__ import annotations

import math
from contextlib import suppress

import psutil

from snugrl.errors import FaultError
from snugrl.runtime.hangs import RAISE_TIMEOUT, HangDetector
from snugrl.runtime.processes.process import Process
from snugrl.system import heartbeat

_MIN_STALL_SECONDS = 10.0
_STARTUP_SECONDS = 60.0
BUSY_TIMEOUTS = 10
_IDLE_CPU_SHARE = 0.01


class Watchdog:
    """The deadlines of a trainer, worker or logger process. Its sign of life is its heartbeat."""

    def __init__(self, process: Process, timeout: float, name: str = "The trainer") -> None:
        self._process, self._name = process, name
        self.detector = HangDetector(timeout, process.beat.read())
        self._reply_timeout = math.inf
        self._cpu_seconds = self._busy_until = 0.0

    def expect_reply(self, seconds: float) -> None:
        """Starts a wait in which the process may spend at most `seconds` between two calls to the user's code."""
        self._reply_timeout = seconds
        self.detector.reset()

    def poll(self) -> None:
        """Raises a FaultError if a deadline has passed."""
        _, call, env = sign = self._process.beat.read()
        if self.detector.poll(sign) and call != heartbeat.NO_CALL:
            what = f"{heartbeat.caller_of(call, env)} did not return within {self.detector.timeout:g} s"
            raise self._hang(what, heartbeat.source_of(call))
        if call == heartbeat.NO_CALL and self.detector.idle_seconds > self._reply_timeout:
            raise self.no_reply()
        self._process.track_escaped(every=0.25)

    def poll_learner(self, *, training: bool) -> None:
        """The deadline on a learner's own work, such as compiling. Here CPU time is a sign of life too."""
        waited, timeout = self.detector.idle_seconds, max(self.detector.timeout, _MIN_STALL_SECONDS)
        if waited < 1 or self._process.beat.read()[1] != heartbeat.NO_CALL:
            self._cpu_seconds, self._busy_until = -1.0, 0.0
            return
        with suppress(psutil.Error):
            trainer = psutil.Process(self._process.pid)
            cpu = sum(trainer.cpu_times()[:2])
            if cpu - self._cpu_seconds > _IDLE_CPU_SHARE * timeout or trainer.status() == psutil.STATUS_DISK_SLEEP:
                self._cpu_seconds, self._busy_until = cpu, waited if self._cpu_seconds >= 0 else 0.0
        if (idle := waited - self._busy_until) > timeout + (0 if training else _STARTUP_SECONDS):
            raise self._hang(f"{self._name} has done nothing for {idle:.0f} s, outside any env call", "learner")
        if training and waited > BUSY_TIMEOUTS * timeout:
            raise self._hang(f"{self._name} has been busy for {waited:.0f} s without making a step", "learner")

    def no_reply(self) -> FaultError:
        return self._hang(f"{self._name} did not answer within {self._reply_timeout:g} s, outside any env call", "env")

    def _hang(self, what: str, source: str) -> FaultError:
        where = f" It was at (innermost first):\n{stack}" if (stack := self._process.stack()) else ""
        return FaultError(f"{what}.{where}\n{RAISE_TIMEOUT}", kind="hang", source=source, retry=True)
