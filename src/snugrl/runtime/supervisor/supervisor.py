"""Runs a job in a trainer process, until it gives a result, fails or is stopped."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack

from snugrl.errors import FaultError, SnugError
from snugrl.runs import events
from snugrl.runs.events import Listener
from snugrl.runtime.processes.faults import crash_fault, deserialize_error
from snugrl.runtime.processes.watchdog import Watchdog
from snugrl.runtime.supervisor.kept_trainer import KeptTrainer
from snugrl.runtime.supervisor.resource_monitor import ResourceMonitor
from snugrl.runtime.supervisor.trainer_process import TrainerProcess
from snugrl.system.signals import StopRequests

_POLL_SECONDS = 0.1
_CLOSING_SECONDS = 15.0
"""For envs to close, once a stopping trainer has saved."""


class Supervisor:
    """The parent's loop around one trainer. It passes events on, keeps the deadlines and relays requests to stop."""

    def __init__(
        self,
        listener: Listener,
        stop: StopRequests,
        timeout: float,
        monitor: ResourceMonitor | None,
        kept: KeptTrainer | None = None,
    ) -> None:
        self._listener, self._stop, self._timeout, self._monitor, self._kept = listener, stop, timeout, monitor, kept
        self._training = False

    def run(self, job: object, environment: Mapping[str, str], inherit: tuple[int, ...] = ()) -> object:
        """The job's result, or None if a signal ended the trainer before it gave one."""
        for_monitor = self._monitor.environment if self._monitor else {}
        if self._kept and (trainer := self._kept.take(environment)):
            trainer.start_next(job, for_monitor, inherit)
            try:
                return self._supervise(trainer, environment)
            except SnugError:
                # An env may not start twice in one process, and a used one has less memory to give.
                if self._training or self._stop.signals:
                    raise
        return self._supervise(TrainerProcess(job, {**environment, **for_monitor}, inherit), environment)

    def _supervise(self, trainer: TrainerProcess, environment: Mapping[str, str]) -> object:
        monitor, fault = self._monitor, None
        with ExitStack() as stack:
            stack.enter_context(trainer)
            if monitor:
                monitor.add_trainer(trainer.process.pid, trainer.process.beat)
            try:
                if ended := self._watch(trainer):
                    sound = ended.result and not ended.signal and not self._stop.signals
                    if kept := sound and self._kept and self._kept.keep(trainer, environment):
                        stack.pop_all()
                    for late in trainer.drain() if kept else trainer.wait_for_exit():
                        self._listener(late)
            except FaultError as error:
                ended, fault = None, error
            finally:
                memory_fault = monitor.remove_trainer(trainer.process.pid) if monitor else None
        # A scheduler may signal the trainer alone.
        if ended and ended.signal and not self._stop.signals:
            self._stop.signals.append(ended.signal)
        if ended and ended.error:
            raise deserialize_error(ended.error)
        if memory_fault and not self._stop.signals and not (ended and ended.result):
            raise memory_fault
        if fault:
            raise fault
        return ended.result if ended else None

    def _watch(self, trainer: TrainerProcess) -> events.Ended | None:
        deadline = math.inf
        process, watchdog = trainer.process, Watchdog(trainer.process, self._timeout)
        while True:
            status = process.status()
            for event in trainer.events(_POLL_SECONDS) if status is None else trainer.drain():
                if isinstance(event, events.Ended):
                    return event
                self._training |= isinstance(event, events.Planned)
                if isinstance(event, events.Planned | events.Progress | events.Evaluating):
                    watchdog.detector.reset()
                if self._monitor:
                    self._monitor.on_event(process.pid, event)
                answer = self._listener(event)
                if isinstance(event, events.MetricsRow | events.EnvProbed):
                    trainer.answer(bool(answer))
                if isinstance(event, events.Saved):
                    deadline = time.monotonic() + _CLOSING_SECONDS
            if self._stop.signals:
                if status is not None or not self._training or self._stop.forced or time.monotonic() > deadline:
                    return None
                if not process.beat.stop_asked:
                    self._listener(events.Note("Stopping after a checkpoint. Ctrl-C again stops at once."))
                    process.beat.ask_to_stop()
            elif status is not None:
                raise crash_fault(process, status, "The trainer", "learner")
            watchdog.poll()
            watchdog.poll_learner(training=self._training)
            if self._monitor:
                self._monitor.poll()
