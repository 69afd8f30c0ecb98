"""Turns a trainer's events into a run's records: findings, the plan, provenance, the summary and the report."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from snugrl.algorithms.resolve import settings_for_env
from snugrl.algorithms.traits import EnvTraits
from snugrl.config.references import OBJECT_PREFIX, Reference
from snugrl.config.secrets import scrub_secrets
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.errors import FaultError, Finding, InputError, RunError, SnugError, StoppedError, finding
from snugrl.runs import events
from snugrl.runs.code import code_notes, store_code
from snugrl.runs.folder import RunFolder
from snugrl.runs.live import live_objects, without_live
from snugrl.runs.pinning import unpin_paths
from snugrl.runs.plan import Plan
from snugrl.runs.provenance import store_settings
from snugrl.runs.records import lost_rows
from snugrl.runs.report.page import write_report
from snugrl.runs.summary import Summary, build_summary
from snugrl.runs.verdict import VerdictSchedule, find_bottleneck
from snugrl.runtime.live_callbacks import LiveCallbacks, update_attributes
from snugrl.runtime.opening import OpenRun
from snugrl.runtime.restarts import RestartPolicy
from snugrl.runtime.session import Session
from snugrl.runtime.supervisor.resource_monitor import ResourceMonitor
from snugrl.system.files import append_rows, write_json
from snugrl.system.gpus import install_advice


class RunRecorder:
    """Listens to a run's trainers, in this process or in others, and writes all that they do not write themselves.

    Args:
        local: Whether it is an Agent's run, which is unsupervised here whatever a later resume does.
        named: Whether the user knows of the folder.
    """

    def __init__(self, session: Session, run: OpenRun, *, local: bool = False, named: bool = True) -> None:
        self._session, self._run, self._folder, self.named = session, run, run.folder, named
        self.settings = settings = with_changes(run.settings, {"supervise": False}) if local else run.settings
        self.lock = threading.RLock()
        """Taken by the thread of each trainer."""
        self.monitor = ResourceMonitor(run.folder, settings, run.resources.budget.amount, self.record, self.lock)
        self.callbacks = LiveCallbacks(settings, session.stop, self.record, self.retries)
        self.plan: Plan | None = None
        """None until the run has started."""
        self.restarts = RestartPolicy(settings.max_restarts if settings.supervise else 0, lambda: session.stop.signals)
        self._loggers: dict[str, Any] = {}
        self._verdicts = VerdictSchedule()
        self._found: dict[str, Any] = {}
        """What the trainer has found that belongs in the provenance."""

    @property
    def stored_settings(self) -> Settings:
        return with_changes(self.settings, {"supervise": self._run.settings.supervise})

    def change_settings(self, settings: Settings) -> None:
        """Stores them as those that the run trains with."""
        self.settings = settings
        store_settings(self._folder, self.stored_settings)

    def prepare(self) -> None:
        """Builds the callbacks and loggers that were given as objects, and checks those that are named."""
        code = self._run.code
        for file in (reference.file for reference in map(Reference.parse, self.settings.loggers) if reference):
            if str(file) not in code.sources:
                raise InputError(f"There is no file {file}. Check the path in loggers.", code="file_not_found")
        for note in code_notes(code):
            self._session.display.say(f"Note: {note}")
        # Counted before a trainer rewinds them, and stored only once the run has started.
        self._lost = [finding("lost_rows", "learner", message) for message in lost_rows(self._folder, self.settings)]
        self._loggers = live_objects(code.live, "loggers")
        self.callbacks.callbacks = live_objects(code.live, "callbacks")

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Writes the summary of a run that fails. One that is refused before it starts leaves the folder as it was."""
        try:
            try:
                yield
            except OSError as error:
                message = f"Writing in {self._folder.location} failed: {error}. Free some disk space."
                raise RunError(message, code="write_failed") from error
        except SnugError as error:
            if self.plan or isinstance(error, FaultError | StoppedError):
                error.details = dict(self.finish(error.status, str(error)))
            elif self._run.new:
                self._folder.discard()
            raise

    def handle(self, event: events.Event) -> bool:
        """Stores or shows an event. False only if the callbacks have not taken a row."""
        with self.lock:
            match event:
                case events.MetricsRow(row):
                    return self.callbacks.take(row)
                case events.CallbackAttributes(name, attributes):
                    if (own := self._run.code.unsaved.get(name.removeprefix(OBJECT_PREFIX))) is not None:
                        update_attributes(own, attributes)
                case events.Restarted(fault):
                    self.restarts.used += 1
                    self.store({**fault, "restarted": True})
                    count = f"Restart {self.restarts.used} of {self.restarts.limit}."
                    self._session.display.warn(f"{self._shown(fault['message'])}\n{count}")
                case events.Found(found):
                    self.record(found)
                case events.EnvProbed(traits):
                    before, self._found = self.settings, {"env_traits": traits}
                    self.settings = settings_for_env(before, self._run.given, EnvTraits(**traits)).settings
                    if self._run.new and self.settings != before:
                        self._folder.write_settings(self.stored_settings)
                case events.Planned(plan):
                    self._planned(plan)
                case _:
                    self._session.display.show(event)
            if isinstance(event, events.Progress) and self.plan and self._verdicts.due(event.time):
                verdict = find_bottleneck(event.seconds, event.ticks, self.plan, self.settings, self.monitor.busy_cores)
                if verdict and self._verdicts.has_changed(verdict):
                    self._session.display.say(verdict.message)
        return True

    def retries(self, fault: FaultError) -> bool:
        """Uses up a restart, if one is left."""
        if left := self.restarts.allows():
            self.handle(events.Restarted(fault.as_finding()))
        return left

    def record(self, found: Finding) -> None:
        """Stores a finding and shows it."""
        self.store(found)
        self._session.display.show(events.Found({**found, "message": self._shown(found["message"])}))

    def store(self, found: Finding) -> None:
        with self.lock, suppress(OSError):  # The disk may be what failed.
            row = {**found, "message": self._shown(found["message"]), "time": self.monitor.usage_log.now}
            append_rows(self._folder.findings, [row])

    def finish(self, status: str, error: str | None = None) -> Summary:
        """Waits for the loggers, and then writes the summary."""
        self.monitor.finish(lambda: bool(self._session.stop.signals))
        return self.write_summary(status, error)

    def write_summary(self, status: str, error: str | None = None, folder: RunFolder | None = None) -> Summary:
        """Writes summary.json and report.html, in the run's folder or in a copy of it, and gives the summary."""
        monitor, folder = self.monitor, folder or self._folder
        summary = build_summary(
            folder,
            self.settings,
            status,
            self.plan,
            measured_bytes=monitor.peak,
            extra_seconds=monitor.seconds,
            busy_cores=monitor.busy_cores,
            gpus=monitor.gpus.summary() if monitor.gpus else (),
        )
        if error:
            summary["error"] = self._shown(error)
        # A resume that never started leaves the earlier summary. After a failure the disk may be what failed.
        if self.plan or self._run.new:
            with suppress(OSError) if error else nullcontext():
                write_json(folder.summary, summary)
            try:
                write_report([folder.path], folder.report)
            except (OSError, SnugError) as problem:
                self._session.display.say(f"Note: the report was not written. {unpin_paths(str(problem))}")
            if (peak := monitor.peak) > summary["memory"]["measured_bytes"]:  # Writing the report may take the most.
                summary["memory"]["measured_bytes"] = peak
                with suppress(OSError):
                    write_json(folder.summary, summary)
        return summary

    def _planned(self, plan: Plan) -> None:
        before, self.plan = self.plan, plan
        # A later trainer's plan is news only if it had less memory.
        if before is None or plan.memory.budget_bytes < before.memory.budget_bytes:
            self._session.display.say(str(plan))
            write_json(self._folder.plan, plan.as_dict())
        if before is None:
            self._start(plan)

    def _start(self, plan: Plan) -> None:
        """All this waits for the plan, since a resume that is refused leaves the folder as it was."""
        folder, run, machine = self._folder, self._run, self._run.resources.machine
        if self.settings.has_actors and self.settings.workers is None:
            # Like the threads, it is kept, because it changes rounding.
            self.settings = with_changes(self.settings, {"workers": plan.workers})
        for found in (*run.findings, *self._lost):
            self.record(found)
        if not run.new:
            folder.summary.unlink(missing_ok=True)
            with folder.write_lock():
                store_code(folder.code, run.code, run.claims)
        store_settings(folder, self.stored_settings, None if run.new else machine, **self._found)
        by_choice = any(each.key == "device" for each in plan.adjustments)
        if self.settings.device == "auto" and machine.gpus and plan.device == "cpu" and not by_choice:
            # The plan has said so, and a script reads only the summary.
            advice = install_advice(machine.gpus)
            self.store(finding("device", "learner", f"A GPU is idle, since this JAX is CPU-only. To use it, {advice}."))
        if self.named:
            self._session.display.say(f"Run folder: {folder.location}")
        self.monitor.settings = self.settings
        self.monitor.start_loggers(without_live(self.settings, run.code.live).loggers, run.code, self._loggers)

    def _shown(self, text: str) -> str:
        """An env's traceback may quote a secret."""
        return scrub_secrets(unpin_paths(text), self.settings.env_inputs)
