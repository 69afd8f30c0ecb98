"""One call of a command, or of an Agent's method: its display, its signals, and the process that does its work."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from snugrl.config.settings import EnvSettings
from snugrl.errors import SnugError, StoppedError
from snugrl.runs.events import Event, Link, Listener, Planned
from snugrl.runs.report.display import Display
from snugrl.runtime.hangs import abandoning_stuck_calls
from snugrl.runtime.processes.faults import as_fault
from snugrl.runtime.processes.pausing import forward_ctrl_z
from snugrl.runtime.supervisor.kept_trainer import KeptTrainer
from snugrl.runtime.supervisor.resource_monitor import ResourceMonitor
from snugrl.runtime.supervisor.supervisor import Supervisor
from snugrl.system import compile_cache
from snugrl.system.affinity import pinned_to_cores
from snugrl.system.heartbeat import Heartbeat
from snugrl.system.signals import StopRequests

ResultT = TypeVar("ResultT", covariant=True)


class Job(Protocol[ResultT]):
    """Work for a trainer process. It is pickled on the way there, and its result comes back as JSON."""

    @property
    def settings(self) -> EnvSettings: ...

    def run(self, link: Link) -> ResultT: ...


class Session:
    """The display and the signal handlers under which jobs run, in a trainer process or in this one."""

    def __init__(self, kept: KeptTrainer | None = None) -> None:
        """With `kept`, a trainer process may come from an earlier session, and stay for a later one."""
        self.display, self.stop, self._kept = Display(), StopRequests(), kept

    @contextmanager
    def opened(self, cores: int | None = None) -> Iterator[Session]:
        """Takes over the signals, and holds this thread and all that it starts to `cores`."""
        self.display = Display()
        self.stop.signals.clear()
        with self.display, self.stop.listening(), forward_ctrl_z(), pinned_to_cores(cores):
            yield self

    def answer(self, job: Job[ResultT | None], environment: Mapping[str, str]) -> ResultT:
        """The result of a job that saves nothing, and so stops at once for a signal."""
        try:
            result = self.run(job, environment, self.display.show)
        except SnugError:
            if not self.stop.signals:  # Or the signal has ended the env's simulator too.
                raise
            result = None
        if result is None or self.stop.signals:
            raise self.stopped("Stopped.")
        return result

    def run(
        self,
        job: Job[ResultT],
        environment: Mapping[str, str],
        listener: Listener,
        inherit: tuple[int, ...] = (),
        monitor: ResourceMonitor | None = None,
    ) -> ResultT | None:
        """The job's result, or None if a signal ended it first. Each trainer may call from its own thread."""
        if job.settings.supervise:
            supervisor = Supervisor(listener, self.stop, job.settings.timeout, monitor, self._kept)
            result: Any = supervisor.run(job, environment, inherit)
            return result  # type: ignore[no-any-return]
        if "jax" in sys.modules:
            self.display.say("Note: JAX is already imported here, so it keeps its own threads and options.")
        try:
            with Heartbeat() as beat, self.in_process(environment, beat):
                return job.run(self.link(listener, beat, monitor))
        except KeyboardInterrupt:
            return None

    def stopped(self, message: str) -> StoppedError:
        return StoppedError(message, signal=(self.stop.signals or [signal.SIGINT])[0])

    def link(self, listener: Listener, beat: Heartbeat, monitor: ResourceMonitor | None) -> Link:
        """For work in this process, which `monitor` then watches."""

        def emit(event: Event) -> None:
            if isinstance(event, Planned):
                self.stop.saves_first = True
            if monitor:
                monitor.on_event(os.getpid(), event)
                monitor.poll()
            listener(event)

        if monitor:
            monitor.add_trainer(os.getpid())
        return Link(emit, beat, self.stop.requested, lambda event: bool(listener(event)), self.stop.requested)

    @contextmanager
    def in_process(
        self, environment: Mapping[str, str], beat: Heartbeat, *, saves_first: bool = False
    ) -> Iterator[None]:
        """Makes this process look like a trainer's for a while. Unless `saves_first`, a signal interrupts at once."""
        self.stop.saves_first = saves_first
        try:
            with (
                compile_cache.use_in_process(environment),
                _variables_and_no_arguments(environment),
                self.stop.guarded(),
                abandoning_stuck_calls(self.stop, beat),
                _jax_defaults(),
            ):
                yield
        except SnugError:
            raise
        except Exception as error:
            raise as_fault(error) from error
        finally:
            self.stop.saves_first = None


@contextmanager
def signals_passed_on() -> Iterator[None]:
    """Once the checkpoint is written, a signal does what it would have done: Ctrl-C must end a loop over runs."""
    try:
        yield
    except StoppedError as stopped:
        if stopped.signal == signal.SIGINT:
            raise KeyboardInterrupt(str(stopped)) from None
        if callable(handler := signal.getsignal(stopped.signal)):
            handler(stopped.signal, None)
        raise SystemExit(stopped.exit_code) from None


@contextmanager
def _jax_defaults() -> Iterator[None]:
    """A JAX that is imported already has read the caller's variables, and not a trainer's."""
    if (jax := sys.modules.get("jax")) is None:
        yield
        return
    with jax.enable_x64(False), jax.default_prng_impl("threefry2x32"):
        yield


@contextmanager
def _variables_and_no_arguments(environment: Mapping[str, str]) -> Iterator[None]:
    """An env that parses the command line sees an empty one, as it does in a trainer's process."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    before = {name: os.environ.get(name) for name in environment}
    os.environ.update(environment)
    try:
        yield
    finally:
        sys.argv = arguments
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
