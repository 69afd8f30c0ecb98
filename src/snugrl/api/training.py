"""The parent's side of training: it owns the run folder's records, and restarts the trainer after a fault."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from snugrl.api.sitting import Sitting
from snugrl.config.references import UserCode
from snugrl.config.resolve import changed
from snugrl.config.resuming import resumed_settings
from snugrl.config.settings import Settings
from snugrl.errors import FaultError, InputError, RunError, SnugError, StoppedError
from snugrl.files import append_rows, read_json, write_json
from snugrl.planner.resources import Resources, grant
from snugrl.runs.branching import branch_points, copy_past
from snugrl.runs.code import store_code, stored_code
from snugrl.runs.folder import RunFolder
from snugrl.runs.provenance import new_provenance, sitting
from snugrl.runs.summary import summarize
from snugrl.trainer.job import TrainJob


def train(settings: Settings, code: UserCode, out: Path | None) -> dict[str, Any]:
    resources = grant(settings, out or Path("runs"))
    folder = RunFolder(out) if out else RunFolder.named_for(settings)
    with Sitting.opened() as here, folder.created() as lock:
        training = _Training(here, folder, settings, resources, lock, new=True)
        with training.guarded():
            store_code(folder.code, settings, code)
            write_json(folder.provenance, new_provenance(resources.machine))
            # Last, because it is what makes the folder a run that can be resumed.
            folder.write_settings(training.settings)
            return training.run(code)


def resume(path: Path, changes: Mapping[str, Any]) -> dict[str, Any]:
    folder = RunFolder(path)
    folder.read_settings()  # So that a folder that is no run gets no lock file.
    with Sitting.opened() as here, folder.locked() as lock:
        stored = folder.read_settings()
        settings = resumed_settings(stored, changes, branching=False)
        trained = [kept.step for seed in stored.seed_list for kept in folder.checkpoints(seed).newest_first()]
        if settings.steps < min(stored.steps, max(trained, default=0)):
            raise InputError(
                f"steps={settings.steps} is the new total, and this run has already made {max(trained):,}. "
                "Give a larger one, or branch from an earlier checkpoint: --from STEP --out DIR."
            )
        training = _Training(here, folder, settings, grant(settings, path), lock, new=False)
        with training.guarded():
            return training.run(*stored_code(folder.code))


def branch(path: Path, changes: Mapping[str, Any], step: int | None, out: Path) -> dict[str, Any]:
    source, folder = RunFolder(path), RunFolder(out)
    settings = resumed_settings(source.read_settings(), changes, branching=True)
    points, passed_over = branch_points(source, settings, step)
    resources = grant(settings, out)
    if any(settings.steps < point.step and not point.answers_to(settings.steps) for point in points.values()):
        raise InputError(f"steps={settings.steps} is the branch's total, and it starts later than that. Raise it.")
    with Sitting.opened() as here, folder.created() as lock:
        training = _Training(here, folder, settings, resources, lock, new=True)
        with training.guarded():
            copy_past(source, folder, points)
            for message in passed_over:
                training.record("damaged_checkpoint", "learner", message)
            origin = {"run": str(path.resolve()), "steps": {seed: point.step for seed, point in points.items()}}
            write_json(folder.provenance, new_provenance(resources.machine) | {"branched_from": origin})
            folder.write_settings(training.settings)
            return training.run(*stored_code(folder.code))


class _Training:
    def __init__(
        self, here: Sitting, folder: RunFolder, settings: Settings, resources: Resources, lock: int, *, new: bool
    ) -> None:
        self._here, self._folder, self._resources, self._lock, self._new = here, folder, resources, lock, new
        self.settings = changed(settings, {"threads": resources.threads})
        self._started = False
        self._edited: list[str] = []

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A run that is refused, or has bad input, before it starts leaves the folder as it was."""
        try:
            try:
                yield
            except OSError as error:
                raise RunError(f"Writing in {self._folder.path} failed: {error}. Free some disk space.") from error
        except SnugError as error:
            if self._started or isinstance(error, FaultError | StoppedError):
                error.details = self._summary(error.status, str(error))
            elif self._new:
                self._folder.discard()
            raise

    def run(self, code: UserCode, edited: Sequence[str] = ()) -> dict[str, Any]:
        self._edited = list(edited)
        for original, copy in code.copies.items():
            self._here.display.say(f"Note: {original} is gone, so its copy is used: {copy}")
        job = TrainJob(self.settings, code, self._resources, self._folder.path.resolve())
        restarts = 0
        while True:
            try:
                result = self._here.run(job, self._resources.environment(), self._listen, (self._lock,))
                break
            except FaultError as fault:
                stopping = bool(self._here.stop.signals)
                again = (
                    fault.retry and self.settings.supervise and restarts < self.settings.max_restarts and not stopping
                )
                finding = {"kind": fault.kind, "source": fault.source, "message": str(fault), "restarted": again}
                with suppress(OSError):
                    append_rows(self._folder.findings, [finding])
                if not again:
                    fault.args = (f"{fault}\nThis came after {restarts} restarts." if restarts else str(fault),)
                    raise
                restarts += 1
                self._here.display.say(f"{fault}\nRestart {restarts} of {self.settings.max_restarts}.")
        if not (result and result["finished"]):
            saved = "with a checkpoint" if result else "with no new checkpoint"
            raise self._here.stopped(f"Stopped {saved}. To go on: snugrl resume {shlex.quote(str(self._folder.path))}")
        return self._summary("finished")

    def record(self, kind: str, source: str, message: str) -> None:
        self._listen("finding", {"kind": kind, "source": source, "message": message})

    def _listen(self, event: str, data: dict[str, Any]) -> None:
        if event == "finding":
            append_rows(self._folder.findings, [data])
        if event != "plan" or not self._started:
            self._here.show(event, data)
        if event == "plan" and not self._started:
            self._start(data)

    def _start(self, plan: dict[str, Any]) -> None:
        folder, self._started = self._folder, True
        write_json(folder.plan, plan)
        if not self._new:
            provenance = read_json(folder.provenance)
            resumes = [*provenance.get("resumes", []), sitting(self._resources.machine)]
            write_json(folder.provenance, provenance | {"resumes": resumes})
            folder.summary.unlink(missing_ok=True)
            folder.write_settings(self.settings)
        for file in self._edited:
            self.record("inexact_resume", "env", f"{file} has changed since the run began. The changed file is used.")
        self._here.display.say(f"Run folder: {folder.path}")

    def _summary(self, status: str, error: str | None = None) -> dict[str, Any]:
        summary = summarize(self._folder, self.settings, status, self._here.peak_bytes)
        summary |= {"error": error} if error else {}
        # A resume that never started leaves the earlier summary. After a failure the disk may be what failed.
        if self._started or self._new:
            with suppress(OSError) if error else nullcontext():
                write_json(self._folder.summary, summary)
        return summary
