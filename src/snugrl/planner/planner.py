"""Makes the Plan: refuses from shapes where it can, and otherwise compiles the real programs and measures."""

from __future__ import annotations

import math
import os
from typing import Any

from snugrl.config.resolve import changed
from snugrl.config.settings import DqnSettings, Settings
from snugrl.config.units import format_size
from snugrl.machine import Limit
from snugrl.machine.usage import address_space_room, biggest_programs, peak_rss, release_freed_memory, tree_rss
from snugrl.planner.estimate import RUNTIME_SHARE, Estimate, Measured, estimate, extra_eval_envs
from snugrl.planner.plan import Disk, GpuUse, Memory, Plan, Process, counted, item_lines
from snugrl.planner.probe import Probe
from snugrl.planner.resources import Resources
from snugrl.planner.suggestions import Shortfall, smaller_settings
from snugrl.runners.blueprint import Blueprint
from snugrl.runners.programs import Programs

# A suggestion is tried by another process at another moment, which measures a little differently.
_SLACK_BYTES = 24 * 2**20
_SLACK_SHARE = 0.01
_MANY_ROWS = 10_000
_WORTH_NAMING = 200 * 2**20


class Planner:
    def __init__(self, probe: Probe, resources: Resources, *, stored_bytes: int = 0) -> None:
        """`stored_bytes` of checkpoints are on disk already. A run that has any cannot be made smaller."""
        self._probe, self._resources, self._started = probe, resources, stored_bytes > 0
        self._disk = resources.machine.disk_bytes + stored_bytes
        self._process: Measured | None = None
        self._compiled: dict[str, Measured] = {}

    def plan(self, settings: Settings) -> tuple[Plan, Programs | None]:
        """The plan, and the programs to train with if it fits."""
        blueprint, programs = self._blueprint(settings), None
        needs = self._estimate(blueprint, self._uncompiled())
        compiled = self._within_reach(needs)
        if compiled:
            programs = Programs(blueprint)
            needs = self._estimate(blueprint, self._measure(programs))
        plan = self._describe(blueprint, needs)
        missing = self._shortfall(needs, self._resources.budget.amount)
        if missing is None:
            return plan, programs
        suggestions = self._suggest(settings, needs if compiled else None)
        error = self._refusal(missing, suggestions, exact=compiled)
        return plan.model_copy(update={"fits": False, "error": error, "suggestions": suggestions}), None

    def _blueprint(self, settings: Settings) -> Blueprint:
        return Blueprint(settings, self._probe.spec, self._probe.jax_env)

    def _estimate(self, blueprint: Blueprint, measured: Measured) -> Estimate:
        return estimate(blueprint, self._probe, self._resources, measured)

    def _within_reach(self, needs: Estimate) -> bool:
        """Whether any memory setting could hold it. Only then is compiling worth the wait."""
        resources = self._resources
        missing = self._shortfall(needs, max(resources.budget.amount, resources.available.amount))
        return missing is None or missing.where == "disk"

    def _uncompiled(self) -> Measured:
        return self._process or Measured(tree_rss(os.getpid()))

    def _measure(self, programs: Programs) -> Measured:
        if self._process is None:
            # Only once: later trials would count the programs of earlier ones.
            release_freed_memory()
            # A caller's own past peak says nothing about this run.
            self._process = Measured(tree_rss(os.getpid()), peak_rss() if programs.blueprint.settings.supervise else 0)
            if (room := address_space_room()) is not None:
                self._resources = self._resources.at_most(Limit(room, "what JAX leaves of ulimit -v"))
        evaluation = programs.evaluator.working_bytes if programs.evaluator else 0
        measured = self._process._replace(training=programs.working_bytes, evaluation=evaluation)
        self._compiled[_program_key(programs.blueprint.settings)] = measured
        return measured

    def _shortfall(self, needs: Estimate, budget: int, *, slack: bool = False) -> Shortfall | None:
        gpu = self._resources.gpu
        limits = {"host": budget, "gpu": gpu.free_bytes if gpu else 0, "disk": self._disk}
        for where, limit in limits.items():
            size = needs.disk_bytes if where == "disk" else needs.total(where)
            size = _with_slack(size, where) if slack and size else size
            if size > limit:
                return Shortfall(
                    where, size - limit, (1 + _SLACK_SHARE) * (1 + RUNTIME_SHARE * (where == "host")), needs
                )
        return None

    def _try(self, settings: Settings) -> Shortfall | None:
        blueprint = self._blueprint(settings)
        measured = self._compiled.get(_program_key(settings))
        if measured is None:
            needs = self._estimate(blueprint, self._uncompiled())
            if missing := self._shortfall(needs, self._resources.budget.amount, slack=True):
                return missing
            measured = self._measure(Programs(blueprint))
        return self._shortfall(self._estimate(blueprint, measured), self._resources.budget.amount, slack=True)

    def _suggest(self, settings: Settings, needs: Estimate | None) -> list[list[str]]:
        suggestions = []
        if needs and self._shortfall(needs, self._resources.available.amount, slack=True) is None:
            suggestions.append([f"memory={math.ceil(_with_slack(needs.total('host'), 'host') / 2**20)}MiB"])
        if needs and settings.checkpoint_keep > 1 and self._try(changed(settings, {"checkpoint_keep": 1})) is None:
            suggestions.append(["checkpoint_keep=1"])
        bare = self._uncompiled().process
        if not self._started and bare < self._resources.budget.amount:
            smaller = smaller_settings(settings, self._try)
            suggestions += [smaller] if smaller else []
        return suggestions

    def _refusal(self, missing: Shortfall, suggestions: list[list[str]], *, exact: bool) -> str:
        resources, needs = self._resources, missing.estimate
        if missing.where == "disk":
            lines = [
                f"This run's checkpoints need up to {format_size(needs.disk_bytes)}, and the disk under its folder "
                f"has {format_size(self._disk)} free. Free some, or give --out a folder on another disk."
            ]
        else:
            size = ("" if exact else "at least ") + format_size(needs.total(missing.where))
            if missing.where == "gpu" and resources.gpu:
                has = f"on GPU {resources.gpu.index} and {format_size(resources.gpu.free_bytes)} is free there"
            else:
                has = f"and may use {format_size(resources.budget.amount)} (limit: {resources.budget.source})"
            items = [item for item in needs.items if item.where == missing.where]
            lines = [f"This run needs {size} {has}.", *item_lines(items)[:5]]
            if missing.where == "host" and resources.budget == resources.available:
                lines += _other_programs()
        lines += [f"{'or with:     ' if i else 'It fits with:'}  {' '.join(s)}" for i, s in enumerate(suggestions)]
        if not suggestions:
            lines.append("No setting makes it fit here. It needs more room than this machine has free.")
        return "\n".join(lines)

    def _describe(self, blueprint: Blueprint, needs: Estimate) -> Plan:
        settings, resources, gpu = blueprint.settings, self._resources, self._resources.gpu
        envs = settings.envs + extra_eval_envs(settings, self._probe)
        seeds = f"seed {settings.seed}" if settings.seeds == 1 else f"each of {settings.seeds} seeds, one at a time"
        processes = [Process(role="trainer", envs=envs, threads=resources.threads, gpu=gpu.index if gpu else None)]
        if settings.supervise:
            processes.append(Process(role="parent", envs=0, threads=1, gpu=None))
        return Plan(
            fits=True,
            title=f"{settings.algo.name} on {settings.env}: {counted(settings.steps, 'step')} for {seeds}",
            device="gpu" if gpu else "cpu",
            loop="fused" if blueprint.fused else "host",
            cores=resources.cores.amount,
            cores_limit=resources.cores.source,
            spaces=blueprint.spec.describe(cnn=settings.net.cnn),
            updates=blueprint.algorithm.describe(),
            memory=Memory(
                budget_bytes=resources.budget.amount,
                peak_bytes=needs.total("host"),
                limit=resources.budget.source,
                items=needs.items,
            ),
            disk=Disk(free_bytes=self._disk, planned_bytes=needs.disk_bytes),
            shm_bytes=resources.machine.shm_bytes,
            processes=processes,
            gpus=[GpuUse(index=gpu.index, free_bytes=gpu.free_bytes, planned_bytes=needs.total("gpu"))] if gpu else [],
            notes=[*resources.notes, *_notes(blueprint, self._probe)],
        )


def _with_slack(size: int, where: str) -> int:
    return int(size * (1 + _SLACK_SHARE)) + (0 if where == "disk" else _SLACK_BYTES)


def _program_key(settings: Settings) -> str:
    """Settings that differ only in these have the same temporaries."""
    unused: Any = {"replay": {"capacity"}, "checkpoint_keep": True}
    return settings.model_dump_json(exclude=unused)


def _other_programs() -> list[str]:
    programs = [program for program in biggest_programs(3, {os.getpid()}) if program[2] >= _WORTH_NAMING]
    listed = ", ".join(f"{name} (pid {pid}) {format_size(size)}" for name, pid, size in programs)
    return [f"Other programs that hold the most memory: {listed}."] if programs else []


def _notes(blueprint: Blueprint, probe: Probe) -> list[str]:
    settings, algo, notes = blueprint.settings, blueprint.settings.algo, []
    if probe.old_api:
        notes.append("The env has the old Gym API, and is adapted. TimeLimit.truncated in its info marks a time limit.")
    if not settings.supervise:
        notes.append("supervise=false: there are no deadlines and no restarts.")
    if algo.schedule_steps != settings.steps and (algo.lr_decay_to < 1 or isinstance(algo, DqnSettings)):
        notes.append(
            f"Schedules run over algo.schedule_steps={algo.schedule_steps}, not over steps. From there the learning "
            f"rate stays at {algo.lr * algo.lr_decay_to:.3g}."
        )
    if settings.log_every and settings.steps // settings.log_every > _MANY_ROWS:
        notes.append(
            f"log_every={settings.log_every} writes up to {settings.steps // settings.log_every:,} rows a seed."
        )
    if blueprint.cadence.idle_rounds * blueprint.cadence.ticks * settings.envs >= settings.steps:
        notes.append("algo.learning_starts is not below steps, so the run may end before its first update.")
    return notes
