"""The parent's side of training: it starts the trainers, and restarts one after a fault."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.errors import FaultError, InputError, RefusedError, RunError, SnugError, StoppedError
from snugrl.experiments.jobs import PlanJob, TrainJob
from snugrl.resources import variables
from snugrl.resources.budget import Resources
from snugrl.runs.events import Event, Saved
from snugrl.runs.live import without_live
from snugrl.runs.plan import Plan
from snugrl.runs.summary import Summary
from snugrl.runtime.auto_device import with_auto_device
from snugrl.runtime.opening import OpenRun, resume_command
from snugrl.runtime.processes.faults import MemoryFaultError
from snugrl.runtime.restarts import MIN_UPTIME_SECONDS, planned_restart
from snugrl.runtime.run_recorder import RunRecorder
from snugrl.runtime.session import Session
from snugrl.system.affinity import pinned_to_cores
from snugrl.system.limits import free_memory

ResultT = TypeVar("ResultT")


class SupervisedRun:
    """A run in supervised trainer processes, one for each device."""

    def __init__(self, session: Session, run: OpenRun) -> None:
        self._session, self._run, self._folder = session, run, run.folder
        self._recorder = RunRecorder(session, run)
        self._fixed: dict[str, int] = {}
        """The settings that an earlier plan has fixed for the trainers."""

    def train(self) -> Summary:
        """Trains every seed to its end, and gives the summary."""
        recorder, resources = self._recorder, self._run.resources
        with pinned_to_cores(recorder.settings.cores), closing(recorder.monitor), recorder.guarded():
            recorder.prepare()
            run = self._run
            resources = with_auto_device(self._session, self._settings, run.code, resources, run.given, run.folder)
            if resources.gpu and recorder.settings.supervise and (resources.trainers > 1 or not resources.gpu_cap):
                resources = self._plan_gpu_memory(resources)
            if resources.trainers == 1:
                results = [self._train(resources)]
            else:
                # A trainer that fails for good leaves the others to finish their seeds.
                shares = (replace(resources, trainer=number) for number in range(resources.trainers))
                with ThreadPoolExecutor(resources.trainers) as threads:
                    futures = [threads.submit(self._train, share) for share in shares]
                results = [future.result() for future in futures]
            if not all(results):
                raise self._stopped(saved=None not in results)
            return recorder.finish("finished")

    @property
    def _settings(self) -> Settings:
        """The settings as the trainers get them."""
        return with_changes(without_live(self._recorder.settings, self._run.code.live), self._fixed)

    def _plan_gpu_memory(self, resources: Resources) -> Resources:
        """Plans in a process of its own, since JAX takes its cap on a GPU before anything can be compiled."""
        job = PlanJob(self._settings, self._run.code, resources, self._folder.path, self._run.given)
        environment, recorder = resources.environment(), self._recorder
        plan_data = self._with_restarts(
            lambda _: self._session.run(job, environment, recorder.handle, (), recorder.monitor)
        )
        if plan_data is None or self._session.stop.signals:
            raise self._stopped(saved=False)
        plan = Plan.model_validate(plan_data)
        if not plan.fits:
            raise RefusedError(str(plan), code="does_not_fit", details=plan_data)
        self._fixed["workers"] = plan.workers
        if plan.loop == "fused":
            self._fixed["seeds_per_wave"] = -(-plan.seeds_per_wave // resources.trainers)
        reasons = {**resources.reasons, **{each.key: each.why for each in plan.adjustments}}
        return replace(resources, reasons=reasons, gpu_cap=resources.gpu_cap or plan.memory.learner_gpu_bytes)

    def _train(self, resources: Resources) -> bool | None:
        """Whether the trainer's seeds have finished. None if it was stopped before it could save."""
        recorder, run, saved = self._recorder, self._run, False

        def listen(event: Event) -> bool:
            nonlocal saved
            saved |= isinstance(event, Saved)
            return recorder.handle(event)

        def attempt(previous: FaultError | None) -> bool | None:
            nonlocal resources
            if previous and previous.kind == "pressure":
                resources = resources.at_most(free_memory())
            if previous and (node := previous.details.get("lost_node")):
                resources = replace(resources, lost_nodes=(*resources.lost_nodes, node))
                if resources.gpu and not resources.capped_by_user:  # Each of fewer learners holds more.
                    resources = self._plan_gpu_memory(replace(resources, gpu_cap=None))
            recorder.monitor.set_available(resources.available.amount)
            settings, inline = self._settings, not (recorder.plan and recorder.plan.workers)
            leaked = None
            if inline and isinstance(previous, MemoryFaultError) and previous.code == "env_leak":
                leaked = previous.env_calls
            left, sends_rows = recorder.restarts.left, bool(recorder.callbacks.callbacks)
            job = TrainJob(settings, run.code, resources, run.folder.path, run.given, left, leaked, sends_rows)
            environment, finished = resources.environment(reserve=True), None
            environment |= variables.for_recording() if settings.eval.video else {}
            try:
                finished = self._session.run(job, environment, listen, (run.lock,), recorder.monitor)
            except (FaultError, InputError) as error:
                if not self._session.stop.signals:
                    if fault := recorder.callbacks.fault:
                        raise fault from fault.__cause__
                    raise
                # Schedulers signal every process of a job, so an env's simulator may have gone first.
                self._session.display.say(f"Note, while stopping: {str(error).splitlines()[0]}")
            return False if finished is None and saved else finished

        try:
            return self._with_restarts(attempt)
        except SnugError as error:
            if resources.gpu and resources.trainers > 1:
                ended = f"The trainer on GPU {resources.gpu.index} has ended. The others continue."
                self._session.display.say(f"{error}\n{ended}")
            raise

    def _with_restarts(self, attempt: Callable[[FaultError | None], ResultT]) -> ResultT:
        """Calls `attempt`, with the fault that ended the previous one, until it returns or no restart is left."""
        recorder = self._recorder
        last: FaultError | None = None
        while True:
            progress = self._saved_progress()
            try:
                return attempt(last)
            except RefusedError as error:
                if recorder.plan and last:
                    raise RunError(f"{last}\nThe run could not be restarted. {error}", code="restart_failed") from error
                raise
            except FaultError as fault:
                with recorder.lock:
                    last = fault
                    planned = isinstance(fault, MemoryFaultError) and fault.uptime >= MIN_UPTIME_SECONDS
                    if planned and self._saved_progress() > progress:
                        recorder.record(planned_restart(fault.as_finding("\nThe trainer restarts from a checkpoint.")))
                        continue
                    if fault.retry and recorder.retries(fault):
                        continue
                    recorder.store({**fault.as_finding(), "restarted": False})
                    if recorder.restarts.used:
                        fault.args = (f"{fault}\nThis came after {recorder.restarts.used} restarts.",)
                    if fault.kind == "leak":
                        fault.args = (f"{fault} Restarts cannot keep up with this leak. Fix it, or raise memory.",)
                    raise

    def _saved_progress(self) -> int:
        """Grows with every checkpoint that gets further, and with every seed that finishes."""
        folder, seeds = self._folder, self._run.settings.seed_list
        newest = (each.tick for seed in seeds for each in folder.checkpoints(seed).newest_first()[:1])
        return sum(newest) + sum(folder.result(seed).exists() for seed in seeds)

    def _stopped(self, *, saved: bool) -> StoppedError:
        how = "with a checkpoint" if saved else "with no new checkpoint"
        return self._session.stopped(f"Stopped {how}. To go on: {resume_command(self._folder.location)}")
