"""One call of a command: its display, its signals, and the trainer that does its work."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from snugrl.errors import SnugError, StoppedError
from snugrl.heartbeat import Heartbeat
from snugrl.machine.affinity import held_to
from snugrl.planner.plan import Plan
from snugrl.processes.faults import unexpected
from snugrl.report.display import Display
from snugrl.stopping import StopRequests
from snugrl.supervisor.caretaker import Caretaker
from snugrl.supervisor.supervisor import Listener, Supervisor
from snugrl.trainer.job import Job, Link


class Sitting:
    def __init__(self, display: Display, stop: StopRequests) -> None:
        self.display, self.stop = display, stop

    @classmethod
    @contextmanager
    def opened(cls, cores: int | None = None) -> Iterator[Sitting]:
        """Holds this thread, and all that it starts, to `cores`."""
        stop = StopRequests()
        with Display() as display, stop.listening(), held_to(cores):
            yield cls(display, stop)

    def show(self, event: str, data: dict[str, Any]) -> None:
        if event == "progress":
            self.display.progress(data)
        elif event == "output":
            self.display.pass_on(data["text"])
        elif event == "plan":
            self.display.say(str(Plan.model_validate(data)))
        elif event != "started":
            self.display.say(f"{data['kind']}: {data['message']}" if event == "finding" else data["message"])

    def answer(self, job: Job, environment: Mapping[str, str]) -> dict[str, Any]:
        """The result of a job that saves nothing, and so stops at once for a signal."""
        result = self.run(job, environment, self.show)
        if result is None or self.stop.signals:
            raise self.stopped("Stopped.")
        return result

    def run(
        self,
        job: Job,
        environment: Mapping[str, str],
        listener: Listener,
        inherit: tuple[int, ...] = (),
        caretaker: Caretaker | None = None,
    ) -> dict[str, Any] | None:
        """The job's result, or None if a signal ended it first. Each trainer may call from its own thread."""
        if job.settings.supervise:
            return Supervisor(listener, self.stop, job.settings.timeout, caretaker).run(job, environment, inherit)
        return self._run_here(job, environment, listener, caretaker)

    def stopped(self, message: str) -> StoppedError:
        return StoppedError(message, signal=(self.stop.signals or [signal.SIGINT])[0])

    def _run_here(
        self, job: Job, environment: Mapping[str, str], listener: Listener, caretaker: Caretaker | None
    ) -> dict[str, Any] | None:
        def emit(event: str, data: dict[str, Any]) -> None:
            if event == "plan":
                self.stop.patience = 1
            if caretaker:
                caretaker.hear(os.getpid(), event, data)
                caretaker.look()
            listener(event, data)

        if "jax" in sys.modules:
            self.display.say("Note: JAX is already imported here, so it keeps its own threads and options.")
        if caretaker:
            caretaker.adopt(os.getpid())
        self.stop.patience = 0
        try:
            with _variables(environment), Heartbeat() as beat:
                return job.run(Link(emit, beat, lambda: bool(self.stop.signals)))
        except KeyboardInterrupt:
            return None
        except SnugError:
            raise
        except Exception as error:
            raise unexpected(error) from error
        finally:
            self.stop.patience = None


@contextmanager
def _variables(environment: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in environment}
    os.environ.update(environment)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
