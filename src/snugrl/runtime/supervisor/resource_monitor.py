"""Monitors the processes of one run while the parent waits: their memory, CPU and GPU use, and the loggers."""

from __future__ import annotations

import math
import shutil
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.resources import variables
from snugrl.resources.budget import PARENT_BYTES, logger_bytes
from snugrl.runs import events
from snugrl.runs.folder import RunFolder
from snugrl.runs.loggers.sinks import LoggerJob
from snugrl.runs.plan import Plan
from snugrl.runtime.processes.control_channel import MAILBOX_VARIABLE, Mailbox
from snugrl.runtime.processes.faults import MemoryFaultError, RecordFinding
from snugrl.runtime.restarts import MIN_UPTIME_SECONDS, planned_restart
from snugrl.runtime.supervisor.footprint import Footprint
from snugrl.runtime.supervisor.gpu_monitor import GpuMonitor
from snugrl.runtime.supervisor.loggers import LoggerProcess, LoggerThread
from snugrl.runtime.supervisor.memory_guard import MemoryGuard
from snugrl.runtime.supervisor.monitored_process import MonitoredProcess, Role
from snugrl.runtime.supervisor.process_sampler import ProcessSampler
from snugrl.runtime.supervisor.usage_log import UsageLog
from snugrl.system.heartbeat import Heartbeat
from snugrl.system.limits import free_memory

_POLL_SECONDS = 0.09
_WORKER_MODULE = "snugrl.runtime.processes.worker_main"
_WAIT_AFTER_SIGNAL_SECONDS = 5.0


class ResourceMonitor:
    """The parent's view of a run's trainers, workers and loggers. The thread of each trainer may call it."""

    def __init__(
        self, folder: RunFolder, settings: Settings, budget: int, record: RecordFinding, lock: threading.RLock
    ) -> None:
        self._folder, self.settings, self._record, self._lock = folder, settings, record, lock
        self.environment = {MAILBOX_VARIABLE: str(folder.orders)}
        self.usage_log, self._sampler = UsageLog(folder.usage), ProcessSampler()
        self._guard = MemoryGuard(settings, budget, free_memory, record)
        self.gpus: GpuMonitor | None = None
        self.seconds = defaultdict[str, float](float, self.usage_log.seconds)
        """The times that only the parent sees: `compiling`, and the `logging` that it waits for at the end."""
        self.busy_cores: float | None = None
        self._plan: Plan | None = None
        self._processes: dict[int, MonitoredProcess] = {}
        self._loggers: dict[LoggerProcess, int] = {}
        """Each with its planned bytes."""
        self._logger_threads: list[LoggerThread] = []
        self._step, self._polled_at, self._parent = 0, 0.0, Footprint.of_command()
        self._first_cpu: tuple[float, float] | None = None

    @property
    def peak(self) -> int:
        """The most memory that the command has held so far, with or without a trainer."""
        return max(self._sampler.peak, self._parent.peak())

    def set_available(self, available: int) -> None:
        with self._lock:
            self._guard.set_available(available)

    def add_trainer(self, pid: int, beat: Heartbeat | None = None) -> None:
        """Starts to monitor a trainer."""
        with self._lock:
            self._add("trainer", pid, beat=beat)

    def remove_trainer(self, pid: int) -> MemoryFaultError | None:
        """Gives the reason, if the memory guard has stopped it."""
        with self._lock:
            trainer, fault = self._processes.pop(pid), self._guard.faults.pop(pid, None)
            if trainer.expected is None:
                self.seconds["compiling"] += time.monotonic() - trainer.started_at
            if fault:
                fault.uptime, fault.env_calls = trainer.uptime, trainer.beat.read()[0] if trainer.beat else 0
            return fault

    def on_event(self, pid: int, event: events.Event) -> None:
        """Takes in an event of the trainer with this pid."""
        with self._lock:
            trainer, now = self._processes[pid], time.monotonic()
            if isinstance(event, events.Planned):
                self.seconds["compiling"] += now - trainer.started_at
                self._apply_plan(trainer, event.plan)
            elif isinstance(event, events.ProcessesStarted):
                self._guard.callback_pids.update(event.pids)
            elif isinstance(event, events.Progress):
                self._step, trainer.replay_bytes = event.step, None if event.phase == "finished" else event.replay_bytes
                began, cpu = self._first_cpu = self._first_cpu or (now, self._sampler.cpu_seconds)
                self.busy_cores = (self._sampler.cpu_seconds - cpu) / (now - began) if now - began > 2 else None

    def start_loggers(self, names: Sequence[str], code: UserCode, live: Mapping[str, Any]) -> None:
        for name, sink in live.items():
            self._logger_threads.append(LoggerThread(name, sink, self._folder, self.settings.timeout, self._record))
        environment = variables.on_cpu(1, None) | self.environment
        for name in names:
            job = LoggerJob(name, self._folder.path, self.settings, code)
            self._loggers[LoggerProcess(job, environment, self._record)] = logger_bytes(name)

    def poll(self) -> None:
        """Measures the processes, at most about ten times a second, and acts on the result."""
        with self._lock:
            if (now := time.monotonic()) - self._polled_at < _POLL_SECONDS:
                return
            self._polled_at, supervised, sampler = now, self.settings.supervise, self._sampler
            parent = self._parent.now() if supervised else 0
            self._poll_loggers()
            sampler.sample([pid for pid, process in self._processes.items() if process.role != "worker"], parent)
            self._find_workers()
            for pid, process in self._processes.items():
                process.measure(now, sampler.subtree(pid, self._processes))
            if supervised and self._plan:
                # A restart frees nothing that the calling program has taken.
                self._guard.check(now, sampler.total - max(0, parent - PARENT_BYTES), self._processes.values())
            if self.gpus:
                self.gpus.poll(sampler.processes)
            if self.usage_log.due:
                self._log_usage()

    def finish(self, signalled: Callable[[], bool]) -> None:
        """Waits for the loggers for as long as they make progress."""
        began, deadline = time.monotonic(), math.inf
        self._processes = {pid: process for pid, process in self._processes.items() if process.role == "logger"}

        def out_of_time() -> bool:
            nonlocal deadline
            if signalled():
                deadline = min(deadline, time.monotonic() + _WAIT_AFTER_SIGNAL_SECONDS)
            return time.monotonic() > deadline

        for each in self._all_loggers():
            each.finish()
        while running := [logger for logger in self._loggers if logger.process]:
            for logger in running:
                if logger.stuck_on_a_row or out_of_time():
                    logger.give_up()
            time.sleep(0.02)
            self.poll()
        for thread in self._logger_threads:
            thread.wait(out_of_time)
        self.seconds["logging"] += time.monotonic() - began
        if self._plan:
            self._log_usage()

    def close(self) -> None:
        for logger in self._all_loggers():
            logger.close()
        if self.gpus:
            self.gpus.close()
        shutil.rmtree(self._folder.orders, ignore_errors=True)

    def _all_loggers(self) -> list[LoggerProcess | LoggerThread]:
        return [*self._loggers, *self._logger_threads]

    def _add(self, role: Role, pid: int, **fields: Any) -> MonitoredProcess:
        process = MonitoredProcess(role, pid, Mailbox(self._folder.orders, pid), time.monotonic(), **fields)
        self._processes[pid] = process
        return process

    def _apply_plan(self, trainer: MonitoredProcess, plan: Plan) -> None:
        sizes, trainers = Counter[str](), [each for each in plan.processes if each.role == "trainer"]
        for item in plan.memory.items:
            sizes[item.name] += item.bytes if item.where == "host" else 0
        self._plan = plan
        self._guard.planned_bytes, self._guard.checkpoint_bytes = plan.memory.peak_bytes, sizes["checkpoint"]
        trainer.expected, trainer.started_at = trainers[0].memory_bytes, time.monotonic()
        trainer.replay_capacity = sizes["replay"] // len(trainers) if plan.loop == "host" else 0
        self.gpus = self.gpus or (GpuMonitor() if plan.gpus else None)

    def _find_workers(self) -> None:
        alive = self._sampler.processes
        self._processes = {pid: each for pid, each in self._processes.items() if each.role != "worker" or pid in alive}
        expected = [each.memory_bytes for each in self._plan.processes if each.envs] if self._plan else []
        trainers = {pid for pid, each in self._processes.items() if each.role == "trainer" and each.expected}
        for pid, process in alive.items():
            if pid not in self._processes and _WORKER_MODULE in process.argv and process.parent in trainers:
                self._add("worker", pid, name="a worker", trainer_pid=process.parent, expected=max(expected))

    def _poll_loggers(self) -> None:
        for logger, size in self._loggers.items():
            process = logger.process
            if process and process.status() is not None and (fault := self._guard.faults.pop(process.pid, None)):
                if self._processes[process.pid].uptime < MIN_UPTIME_SECONDS:
                    logger.fail("leak", str(fault))
                else:
                    logger.restart()
                    self._record(planned_restart(fault.as_finding(" It is restarted.")))
            logger.poll()
            if process := logger.process:
                pid, name = process.pid, f"the {logger.name}"
                monitored = self._processes.get(pid) or self._add("logger", pid, name=name)
                monitored.expected = monitored.expected or (size if logger.ready else None)
        alive = {logger.process.pid for logger in self._loggers if logger.process}
        self._processes = {pid: each for pid, each in self._processes.items() if each.role != "logger" or pid in alive}

    def _log_usage(self) -> None:
        parts = Counter[str]()
        for process in self._processes.values():
            name = "trainer" if process.role == "trainer" else f"{process.role}s"
            parts[name] += sum(member.private for member in process.members)
        row = self.usage_log.add(self._sampler.total, parts)
        row["step"], row["seconds"] = self._step, dict(self.seconds)
        if self._plan:  # A run that is refused must leave nothing.
            self.usage_log.flush()
