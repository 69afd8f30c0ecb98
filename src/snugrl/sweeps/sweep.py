"""The work of `snugrl sweep`: lays out the runs, plans them all, trains those that fit, and ranks them."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from snugrl.api.commands import with_own_settings
from snugrl.api.sitting import Sitting
from snugrl.cluster.connection import joined, require_visible
from snugrl.cluster.nodes import Ask, free_lines
from snugrl.cluster.shipping import Shipped
from snugrl.config.references import UserCode
from snugrl.config.resolve import AS_A_GAME, anchored, changed, layered
from snugrl.config.settings import Settings
from snugrl.config.units import format_size
from snugrl.errors import InputError, RefusedError, RunError, SnugError
from snugrl.files import read_json, to_json, write_json
from snugrl.machine import choose_gpus, inspect_machine, jax_has_cuda
from snugrl.planner.plan import counted
from snugrl.planner.resources import PARENT_SHARE, gpu_for_envs, host_limits
from snugrl.report.text import outcome_text, sweep_text
from snugrl.runs.code import stored_code
from snugrl.runs.folder import RunFolder
from snugrl.runs.provenance import begin_run
from snugrl.runs.summary import seed_result
from snugrl.sweeps.grid import SHARED, Sweep, label_of, read_grid, settings_at
from snugrl.sweeps.packing import Host, Packer, Task
from snugrl.sweeps.service import RunService

_PLANNING_BYTES = 1536 * 2**20
# The run plans again as it starts, and measures a little differently.
_SLACK_BYTES = 48 * 2**20
_SLACK_SHARE = 0.02
_TAIL_BYTES = 8192


def sweep(given: Mapping[str, Any], vary: Sequence[str], config: Path | None, out: Path | None) -> dict[str, Any]:
    """Goes on with the sweep in `out`, if that is the same one."""
    try:
        return _sweep(given, vary, config, out)
    except InputError as error:
        if not error.details.get("game"):
            raise
    return _sweep({**given, **AS_A_GAME}, vary, config, out)


def _sweep(given: Mapping[str, Any], vary: Sequence[str], config: Path | None, out: Path | None) -> dict[str, Any]:
    grid, fixed = read_grid(vary, given), layered(given, config)
    shared = {key: fixed.pop(key, default) for key, default in SHARED.items()}
    whole = with_own_settings([fixed | anchored(varied, Path.cwd()) for varied in grid], UserCode())
    points = [settings_at(flat, varied) for flat, varied in zip(whole, grid, strict=True)]
    new = Sweep.of(*json.loads(to_json([fixed, grid, shared])))
    if out and Sweep.is_at(out):
        if (stored := Sweep.read(out)).fixed not in (new.fixed, new.fixed | AS_A_GAME) or stored.runs != new.runs:
            raise InputError(f"{out} holds another sweep. Go on with it by `snugrl resume`, or pick another folder.")
        return resume(out, shared)
    bounds = new.bounds(points)
    folder = RunFolder(out) if out else RunFolder.named_for(points[0], "sweep")
    with folder.created():
        try:
            with _opened(bounds, points, folder.path) as (here, packer):
                # With fewer runs than cores, each gets several. That is fixed now, because it changes rounding.
                cores = [host.cores for host in packer.hosts]
                threads = int(max(1, min(sum(cores) // len(points), min(cores))))
                machine = inspect_machine(folder.path)
                for name, settings in zip(new.runs, points, strict=True):
                    settings = changed(settings, {"threads": settings.threads or threads})
                    with (run := RunFolder(folder.path / name)).created():
                        begin_run(run, settings, UserCode(), machine)
                new.write(folder.path)
                return _Sitting(new, folder.path, bounds, here, packer).run()
        except SnugError as error:
            if error.details.get("game"):
                new.remove(folder.path)
            if not Sweep.is_at(folder.path):
                folder.discard()
            raise


def resume(path: Path, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Finished runs stay as they are, unless `changes` extend them. Failed ones are tried again."""
    with RunFolder(path).locked():
        stored = Sweep.read(path)
        for key, value in anchored(changes, Path.cwd()).items():
            if any(key in varied for varied in stored.runs.values()):
                raise InputError(f"This sweep varies {key}. To change it for one run, resume that run's folder.")
            (stored.shared if key in SHARED else stored.changes)[key] = value
        points = [stored.settings(RunFolder(path / name)) for name in stored.runs]
        bounds = stored.bounds(points)
        with _opened(bounds, points, path) as (here, packer):
            stored.write(path)
            return _Sitting(stored, path, bounds, here, packer).run()


@contextmanager
def _opened(bounds: Settings, points: Sequence[Settings], path: Path) -> Iterator[tuple[Sitting, Packer]]:
    granting = next((each for each in points if each.env_gpu_memory), None)
    if bounds.cluster:
        if bounds.cores or bounds.memory or ":" in bounds.device:
            raise InputError("On a cluster a sweep takes what Ray has free. Leave out cores, memory and GPU numbers.")
        with Sitting.opened() as here, joined(bounds.cluster) as nodes:
            usable = [node for node in nodes if node.cores >= 1]
            on_gpus = bounds.device == "gpu" or granting is not None
            if not usable or (on_gpus and not any(node.gpus for node in usable)):
                asked = (
                    f"A run asks for 1 CPU{' and a GPU' * on_gpus}, and cluster={bounds.cluster} has no room for it."
                )
                raise RefusedError("\n".join([asked, *free_lines(nodes)]))
            require_visible(path.resolve(), usable)
            hosts = [Host(node.cores, node.memory, list(node.gpus), node.cards, node) for node in usable]
            yield here, Packer(hosts, here.stop, here.display.say)
        return
    machine, notes = inspect_machine(path), list[str]()
    named, note = choose_gpus(bounds.device, machine, jax_has_cuda=jax_has_cuda())
    cards = named if ":" in bounds.device else machine.gpus if named or granting else ()
    if granting:
        gpu_for_envs(granting, machine)
    _, budget, cores = host_limits(bounds, machine, notes)
    host = Host(cores.amount, budget.amount - PARENT_SHARE, [gpu.free_bytes / gpu.usable_bytes for gpu in cards], cards)
    with Sitting.opened(bounds.cores) as here:
        for text in filter(None, [note, *notes]):
            here.display.say(f"Note: {text}")
        yield here, Packer([host], here.stop, here.display.say)


def _for_the_sweep(refusal: str) -> str:
    """A run's suggestion for `memory`, with what the sweep's own process takes of it."""
    return re.sub(r"memory=(\d+)MiB", lambda found: f"memory={int(found[1]) + PARENT_SHARE // 2**20}MiB", refusal)


class _Sitting:
    def __init__(self, stored: Sweep, path: Path, bounds: Settings, here: Sitting, packer: Packer) -> None:
        self._sweep, self._path, self._bounds, self._here, self._packer = stored, path, bounds, here, packer
        self._folders = {name: RunFolder(path.resolve() / name) for name in stored.runs}
        self._settings = {name: stored.settings(folder) for name, folder in self._folders.items()}
        self._outcomes: dict[str, dict[str, Any]] = {}
        self._most_cores = max(host.cores for host in packer.hosts)

    def run(self) -> dict[str, Any]:
        say, hosts = self._here.display.say, self._packer.hosts
        for name, folder in self._folders.items():
            settings = self._settings[name]
            with suppress(InputError):
                finished = all(seed_result(folder, settings, seed) for seed in settings.seed_list)
                if finished and (summary := read_json(folder.summary)).get("status") == "finished":
                    self._outcomes[name] = summary
        left = [name for name in self._folders if name not in self._outcomes]
        room = f"{counted(int(sum(h.cores for h in hosts)), 'core')} and {format_size(sum(h.memory for h in hosts))}"
        say(
            f"Sweep folder: {self._path}\nPlanning {len(left)} of its {counted(len(self._folders), 'run')}, for {room}."
        )

        # All first, so that what a run chooses does not depend on which others are under way.
        largest, tasks = max(host.memory for host in hosts), []
        planning = [self._task(name, "plan", largest, min(largest, _PLANNING_BYTES), None) for name in left]
        for name, plan in self._packer.run(planning, lambda _: None):
            if plan.get("game") and not self._outcomes:
                raise InputError(plan["error"], details={"game": True})
            if not plan.get("fits"):
                self._record(name, {"status": "refused"} | plan | {"error": _for_the_sweep(plan.get("error", ""))})
                continue
            memory = min(largest, int(plan["memory"]["peak_bytes"] * (1 + _SLACK_SHARE)) + _SLACK_BYTES)
            tasks.append(self._task(name, "train", memory, memory, sum(gpu["planned_bytes"] for gpu in plan["gpus"])))
            say(f"{self._label(name)}: needs {tasks[-1].ask}")
        tasks.sort(key=lambda task: task.name)
        for name, outcome in self._packer.run(tasks, self._show):
            self._record(name, outcome)
        return self._conclude()

    def _task(self, name: str, method: str, budget: int, memory: int, gpu_bytes: int | None) -> Task:
        """Without `gpu_bytes`, a task that may want a GPU gets one to itself."""
        settings, folder, device = self._settings[name], self._folders[name], self._bounds.device.partition(":")[0]
        cores = int(min(self._most_cores, max(settings.threads or 1, settings.workers or 0)))
        freest = max((share for host in self._packer.hosts for share in host.shares), default=0.0)
        gpu = gpu_bytes if gpu_bytes is not None else freest * bool(device != "cpu" or settings.env_gpu_memory)
        device = device if gpu else "cpu"
        changes = self._sweep.changes | {"cores": cores, "memory": max(1, budget), "device": device}
        service = RunService(folder.path)
        shipped = Shipped.of(service, settings, stored_code(folder.code)[0]) if self._bounds.cluster else None
        return Task(name, shipped or service, method, changes, Ask(cores, memory, gpu))

    def _label(self, name: str) -> str:
        return label_of(self._sweep.runs[name])

    def _record(self, name: str, outcome: dict[str, Any]) -> None:
        self._outcomes[name] = outcome
        self._here.display.drop(self._label(name))
        self._here.display.say(f"{self._label(name)}: {outcome_text(outcome)}")

    def _show(self, names: list[str]) -> None:
        for name in names:
            with suppress(OSError, ValueError, IndexError), self._folders[name].metrics.open("rb") as metrics:
                metrics.seek(max(0, metrics.seek(0, 2) - _TAIL_BYTES))
                row = json.loads(metrics.read().split(b"\n")[-2])
                progress = {"eval_return": None, **row, "phase": "training", "steps": self._settings[name].steps}
                self._here.display.progress(progress, self._label(name))

    def _conclude(self) -> dict[str, Any]:
        runs: list[dict[str, Any]] = []
        for name, varied in self._sweep.runs.items():
            outcome = self._outcomes.get(name, {"status": "interrupted"})
            kept = {key: outcome.get(key) for key in ("status", "eval_return", "steps", "steps_per_second", "error")}
            runs.append({"out": str(self._path / name), "label": label_of(varied), "settings": varied, **kept})
        runs.sort(key=lambda run: (run["status"] != "finished", run["eval_return"] is None, -(run["eval_return"] or 0)))
        result: dict[str, Any] = {"status": "finished", "out": str(self._path), "runs": runs}
        again, error = f"snugrl resume {shlex.quote(str(self._path))}", None
        if unfinished := [run for run in runs if run["status"] != "finished"]:
            codes = {each.get("exit_code", 3) for each in self._outcomes.values() if each["status"] != "finished"}
            kind = {(2,): InputError, (3,): RefusedError}.get(tuple(codes), RunError)
            error = kind(f"{sweep_text(result)}\n{len(unfinished)} did not finish. To try them again: {again}")
            if self._here.stop.signals:
                error = self._here.stopped(f"{sweep_text(result)}\nStopped. To go on: {again}")
            error.details = result = result | {"status": error.status}
        with suppress(OSError):
            write_json(self._path / "summary.json", result)
        if error:
            raise error
        return result
