"""Takes a sweep's runs through planning and training, a batch at a time, and ranks them."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict, cast

from snugrl.config.references import UserCode
from snugrl.config.secrets import redact
from snugrl.config.settings import Settings
from snugrl.config.units import format_size
from snugrl.errors import InputError, RefusedError, RunError, SnugError
from snugrl.experiments.sweeps.grid import Sweep
from snugrl.experiments.sweeps.packing import Packer, Task, with_slack
from snugrl.experiments.sweeps.run_folders import RunFolders
from snugrl.experiments.sweeps.service import RunService, error_json
from snugrl.resources.budget import PARENT_BYTES
from snugrl.resources.nodes import ResourceRequest
from snugrl.runs.events import Progress
from snugrl.runs.folder import RunFolder
from snugrl.runs.plan import pluralize
from snugrl.runs.records import last_row
from snugrl.runs.report.text import outcome_text, sweep_text
from snugrl.runs.summary import seed_result
from snugrl.runtime.cluster.relay import PackagedService
from snugrl.runtime.session import Session
from snugrl.system.files import read_json, write_json

_PLANNING_BYTES = 1536 * 2**20
# Cores idle while the last runs of a batch end, so batches grow.
_FIRST_BATCH_PER_CORE, _LARGEST_BATCH_PER_CORE = 4, 128


class RunResult(TypedDict):
    """How one run of a sweep ended."""

    status: str
    eval_return: float | None
    eval_cut: int | None
    steps: int | None
    steps_per_second: float | None
    error: str | None


class RankedRun(RunResult):
    """A row of a sweep's ranking."""

    out: str
    label: str
    settings: dict[str, Any]
    """Those that the sweep varies."""


class SweepResult(TypedDict):
    """What a sweep's summary.json holds and `sweep --json` prints."""

    status: str
    out: str
    held_out_return: float | None
    """The first run's return on episodes that did not rank it."""
    runs: list[RankedRun]


class Scheduler:
    """The main loop of a sweep. Its `folder` must be locked."""

    def __init__(
        self, sweep: Sweep, folder: RunFolder, folders: RunFolders, limits: Settings, session: Session, packer: Packer
    ) -> None:
        self._sweep, self._folder, self._run_folders = sweep, folder, folders
        self._limits, self._session, self._packer = limits, session, packer
        self._settings: dict[str, Settings] = {}
        """The settings of the runs that are admitted and have no result yet."""
        self._results: dict[str, RunResult] = {}
        self._exit_codes: dict[str, int | None] = {}
        self._max_cores = max(host.cores for host in packer.hosts)
        self._max_memory = max(host.memory for host in packer.hosts)

    def run(self) -> SweepResult:
        hosts, runs = self._packer.hosts, self._sweep.runs
        cores, memory = int(sum(host.cores for host in hosts)), sum(host.memory for host in hosts)
        resources = f"{pluralize(cores, 'core')} and {format_size(memory)}"
        self._session.display.say(
            f"Sweep folder: {self._folder.location}\nIt has {pluralize(len(runs), 'run')}, for {resources}."
        )
        queue, size = self._unfinished(), _FIRST_BATCH_PER_CORE * max(2, cores)
        batch = self._start_unplanned(queue) if len(runs) > size else []
        while batch := [*batch, *itertools.islice(queue, size)]:
            batch = self._train(self._plan(batch))
            size = min(2 * size, _LARGEST_BATCH_PER_CORE * max(2, cores))
            if self._session.stop.signals:
                break
        return self._rank_runs()

    def _unfinished(self) -> Iterator[str]:
        """Admits runs lazily, first those that have not finished before."""
        for name in sorted(self._sweep.runs, key=lambda name: self._stored_summary(name).get("status") == "finished"):
            if self._session.stop.signals:
                return
            if self._admit(name):
                yield name

    def _admit(self, name: str) -> bool:
        """Prepares a run to train. False if it has finished, or cannot be read."""
        try:
            settings, folder = self._run_folders.prepare(name), self._run_folders.folder(name)
        except SnugError as error:
            self._record(name, error_json(error))
            return False
        with suppress(InputError):
            finished = all(seed_result(folder, settings, seed) for seed in settings.seed_list)
            if finished and (summary := read_json(folder.summary)).get("status") == "finished":
                self._results[name] = _run_result(summary)
                return False
        self._settings[name] = settings
        return True

    def _start_unplanned(self, queue: Iterator[str]) -> list[str]:
        """Fills the machines with unplanned runs, each in an equal share. Gives those that have to be planned."""
        share = int(min(host.memory / max(1, host.cores) for host in self._packer.hosts))
        tasks: list[Task] = []
        for name in queue:
            memory = min(self._max_memory, max(share * self._cores_of(name), _PLANNING_BYTES))
            task = self._task(name, "train", memory, memory, None)
            if not self._packer.all_fit([*tasks, task]):
                return [*self._train(tasks, planned=False), name]
            tasks.append(task)
        return self._train(tasks, planned=False)

    def _plan(self, names: Sequence[str]) -> list[Task]:
        """Plans runs while none trains, so that what a run chooses does not depend on which others are under way."""
        if not names or self._session.stop.signals:
            return []
        self._session.display.say(f"Planning {pluralize(len(names), 'run')}.")
        largest, tasks = self._max_memory, []
        planning = [self._task(name, "plan", largest, min(largest, _PLANNING_BYTES), None) for name in names]
        for name, plan in self._packer.run(planning, lambda _: None):
            if plan.get("fits"):
                memory = min(largest, with_slack(plan["memory"]["peak_bytes"]))
                gpu_bytes = sum(gpu["planned_bytes"] for gpu in plan["gpus"])
                tasks.append(self._task(name, "train", memory, memory, gpu_bytes))
                self._session.display.say(f"{self._sweep.label(name)}: needs {tasks[-1].request}")
            else:
                self._record(name, {"status": "refused"} | plan | {"error": _add_parent_share(plan.get("error", ""))})
        return sorted(tasks, key=lambda task: task.name)

    def _train(self, tasks: Sequence[Task], *, planned: bool = True) -> list[str]:
        """Trains runs. Gives those that were not `planned`, and did not start."""
        again = []
        for name, outcome in self._packer.run(tasks, self._show_progress):
            if not planned and outcome["status"] == "refused":
                again.append(name)
            else:
                self._record(name, outcome)
        return again

    def _cores_of(self, name: str) -> int:
        settings = self._settings[name]
        return int(min(self._max_cores, settings.busy_cores))

    def _task(self, name: str, method: str, budget: int, memory: int, gpu_bytes: int | None) -> Task:
        """Without `gpu_bytes`, a task that may want a GPU gets one to itself."""
        settings, folder, cores = self._settings[name], self._run_folders.folder(name), self._cores_of(name)
        device = self._limits.device.partition(":")[0]
        freest = max((share for host in self._packer.hosts for share in host.gpu_shares), default=0.0)
        wants_gpu = device != "cpu" or settings.env_gpu_memory
        gpu = gpu_bytes if gpu_bytes is not None else freest if wants_gpu else 0.0
        changes = self._sweep.changes | {"cores": cores, "memory": max(1, budget), "device": device if gpu else "cpu"}
        service, packaged = RunService(folder.path, self._run_folders.consent, settings.env_inputs), None
        if self._limits.cluster:
            packaged = PackagedService.of(service.for_node(), settings, UserCode())
        return Task(name, packaged or service, method, changes, ResourceRequest(cores, memory, gpu))

    def _record(self, name: str, outcome: dict[str, Any]) -> None:
        self._results[name], self._exit_codes[name] = _run_result(outcome), outcome.get("exit_code")
        self._settings.pop(name, None)
        self._session.display.drop(self._sweep.label(name))
        self._session.display.say(f"{self._sweep.label(name)}: {outcome_text(outcome)}")

    def _show_progress(self, names: list[str]) -> None:
        training = 0
        for name in names:
            if row := last_row(self._run_folders.folder(name)):
                steps = self._settings[name].steps
                progress = Progress(
                    "training", row["seed"], row["step"], steps, row["time"], row["episode_return"], row
                )
                self._session.display.progress(progress, self._sweep.label(name))
                training += 1
        # Not while a run starts, when it needs all of its core to compile.
        if training == len(names) and not self._session.stop.signals:
            self._run_folders.create_some()

    def _stored_summary(self, name: str = "") -> dict[str, Any]:
        """A run's summary, or without a name the sweep's."""
        with suppress(InputError):
            return read_json(RunFolder(self._folder.path / name).summary)
        return {}

    def _result_of(self, name: str) -> RunResult:
        if name in self._results:
            return self._results[name]
        # A stop has come before its turn. It may have finished in an earlier session.
        summary = {} if name in self._settings else self._stored_summary(name)
        steps = self._limits.steps if "steps" in self._sweep.changes else 0
        finished = summary.get("status") == "finished" and summary.get("steps", 0) >= steps
        return _run_result(summary if finished else {"status": "interrupted"})

    def _held_out_return(self, name: str, row: RankedRun) -> float | None:
        """The highest of many noisy scores is partly luck, so the winner plays other episodes."""
        before = self._stored_summary()
        with suppress(LookupError, TypeError):
            if before["held_out_return"] is not None and before["runs"][0] == row:
                return float(before["held_out_return"])
        self._session.display.say(f"Scoring {self._sweep.label(name)} on held-out episodes.")
        self._settings[name] = self._run_folders.settings(name)
        task = self._task(name, "evaluate", self._max_memory, min(self._max_memory, _PLANNING_BYTES), None)
        outcome = dict(self._packer.run([task], lambda _: None)).get(name, {})
        if error := outcome.get("error"):
            self._session.display.say(f"Note: it was not scored. {error}")
        return outcome.get("eval_return")

    def _rank_runs(self) -> SweepResult:
        location, results = self._folder.location, {name: self._result_of(name) for name in self._sweep.runs}
        ranked = sorted(results, key=lambda name: _sort_key(results[name]))
        runs: list[RankedRun] = []
        for name in ranked:
            label, varied = self._sweep.label(name), redact(self._sweep.runs[name])
            runs.append({"out": str(location / name), "label": label, "settings": varied, **results[name]})
        scored = sum(run["status"] == "finished" and run["eval_return"] is not None for run in runs)
        held_out = self._held_out_return(ranked[0], runs[0]) if scored > 1 and not self._session.stop.signals else None
        result = SweepResult(status="finished", out=str(location), held_out_return=held_out, runs=runs)
        again = f"snugrl resume {shlex.quote(str(location))}"
        error: SnugError | None = None
        if unfinished := [name for name in ranked if results[name]["status"] != "finished"]:
            exit_codes = {self._exit_codes.get(name) or 3 for name in unfinished}
            kind = InputError if exit_codes == {2} else RefusedError if exit_codes == {3} else RunError
            message = f"{sweep_text(result)}\n{len(unfinished)} did not finish. To try them again: {again}"
            error = kind(message, code="sweep_unfinished")
        if self._session.stop.signals:
            error = self._session.stopped(f"{sweep_text(result)}\nStopped. To go on: {again}")
        if error:
            result["status"] = error.status
            error.details = dict(result)
        with suppress(OSError):
            write_json(self._folder.summary, result)
        if error:
            raise error
        return result


def _run_result(outcome: Mapping[str, Any]) -> RunResult:
    """Drops the rest of a summary, since a sweep may have thousands."""
    return cast(RunResult, {key: outcome.get(key) for key in RunResult.__annotations__})


def _sort_key(result: RunResult) -> tuple[bool, bool, float]:
    return result["status"] != "finished", result["eval_return"] is None, -(result["eval_return"] or 0)


def _add_parent_share(refusal: str) -> str:
    """A run's suggestion for `memory`, with what the sweep's own process takes of it."""
    return re.sub(r"memory=(\d+)MiB", lambda found: f"memory={int(found[1]) + PARENT_BYTES // 2**20}MiB", refusal)
