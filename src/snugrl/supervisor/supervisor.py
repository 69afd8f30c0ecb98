"""Runs a job in a trainer process and sees it to an end: a result, a clear error, or a stop that was asked for."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any

from snugrl import heartbeat
from snugrl.errors import FaultError, InputError, RefusedError, RunError, SnugError
from snugrl.stopping import StopRequests
from snugrl.supervisor.child import Child
from snugrl.supervisor.memory import MemoryWatch

Listener = Callable[[str, dict[str, Any]], None]

_POLL_SECONDS = 0.1
_CENSUS_SECONDS = 0.25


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
            raise _rebuilt(ending)
        # A scheduler may signal the trainer alone.
        if ending["signal"] and not self._stop.signals:
            self._stop.signals.append(ending["signal"])
        return ending["result"]  # type: ignore[no-any-return]

    def _watch(self, child: Child) -> dict[str, Any] | None:
        training = told = False
        beat, waited, looked, counted = child.beat.read(), 0.0, time.monotonic(), 0.0
        while True:
            status = child.status()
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
                raise _died(child, status)
            if self._stop.signals and not told:
                told = True
                self._listener("note", {"message": "Stopping after a checkpoint. Ctrl-C again stops at once."})
                child.send(signal.SIGTERM)

            now, latest = time.monotonic(), child.beat.read()
            # Time that the whole job spent suspended is not time that the env took.
            waited = waited + min(now - looked, 1.0) if latest == beat and latest[1] != heartbeat.OWN_WORK else 0.0
            beat, looked = latest, now
            if waited > self._timeout:
                raise _hung(child, self._timeout)
            self.memory.poll(child.pid, os.getpid(), self._parent_share)
            if now - counted > _CENSUS_SECONDS:
                counted = now
                child.note_strays()


def _hung(child: Child, timeout: float) -> FaultError:
    _, call, env = child.beat.read()
    message = (
        f"Env {env}, in {heartbeat.CALLS[call]}, did not return within {timeout:g} s. It was at (innermost first):\n"
        f"{child.stack()}\nIf it is only slow, raise timeout=SECONDS."
    )
    return FaultError(message, kind="hang", source="env", retry=True)


def _died(child: Child, status: int) -> FaultError:
    _, call, env = child.beat.read()
    how = f"exited with status {status}"
    if status < 0:
        how = f"was ended by {next((s.name for s in signal.Signals if s == -status), f'signal {-status}')}"
    where = f" while env {env} was in {heartbeat.CALLS[call]}" if call else ""
    lines = [f"The trainer {how}{where}.", child.stack()]
    if status == -signal.SIGKILL:
        lines.append("If nobody killed it, the system may have run out of memory.")
    return FaultError("\n".join(filter(None, lines)), kind="crash", source="env" if call else "learner", retry=True)


def _rebuilt(described: dict[str, Any]) -> SnugError:
    """The trainer's error, as the same kind of error in this process."""
    error: SnugError
    if described["fault"]:
        error = FaultError(described["message"], **described["fault"])
    else:
        kind = {kind.exit_code: kind for kind in (InputError, RefusedError, RunError)}[described["exit_code"]]
        error = kind(described["message"], details=described["details"])
    error.trace = described["trace"]
    return error
