"""Runs a job in a trainer process and sees it to an end: a result, a clear error, or a stop that was asked for."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Mapping
from typing import Any

from snugrl.processes.faults import Lookout, death, rebuilt
from snugrl.stopping import StopRequests
from snugrl.supervisor.child import Child
from snugrl.supervisor.memory import MemoryWatch

Listener = Callable[[str, dict[str, Any]], None]

_POLL_SECONDS = 0.1


class Supervisor:
    def __init__(self, listener: Listener, stop: StopRequests, timeout: float, parent_share: int) -> None:
        self._listener, self._stop, self._timeout, self._parent_share = listener, stop, timeout, parent_share
        self.memory = MemoryWatch()

    def run(self, job: object, environment: Mapping[str, str], inherit: tuple[int, ...] = ()) -> dict[str, Any] | None:
        """The job's result, or None if it was stopped before it had anything to save."""
        with Child(job, environment, inherit) as child:
            ending = self._watch(child)
        if ending is None:
            return None
        if "result" not in ending:
            raise rebuilt(ending)
        # A scheduler may signal the trainer alone.
        if ending["signal"] and not self._stop.signals:
            self._stop.signals.append(ending["signal"])
        return ending["result"]  # type: ignore[no-any-return]

    def _watch(self, child: Child) -> dict[str, Any] | None:
        training = told = False
        process, lookout = child.process, Lookout(child.process, self._timeout)
        while True:
            status = process.status()
            for event, data in child.messages(_POLL_SECONDS) if status is None else child.remaining():
                if event in ("result", "error"):
                    for message in child.let_exit():
                        self._listener(*message)
                    return data
                training |= event == "plan"
                self._listener(event, data)
            if self._stop.signals and (status is not None or not training or self._stop.insistent):
                return None
            if status is not None:
                raise death(process, status, "The trainer", "learner")
            if self._stop.signals and not told:
                told = True
                self._listener("note", {"message": "Stopping after a checkpoint. Ctrl-C again stops at once."})
                process.send(signal.SIGTERM)
            lookout.look()
            self.memory.poll(process.pid, os.getpid(), self._parent_share)
