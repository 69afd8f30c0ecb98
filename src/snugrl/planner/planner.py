"""Makes the Plan: refuses from shapes where it can, and otherwise compiles the real programs and measures."""

from __future__ import annotations

import math
import os
from functools import partial
from typing import Any

from snugrl.config.algorithms import QSettings
from snugrl.config.resolve import changed
from snugrl.config.settings import Settings
from snugrl.config.units import format_size
from snugrl.machine import Limit
from snugrl.machine.usage import address_space_room, peak_rss, release_freed_memory, tree_rss
from snugrl.planner.estimate import RUNTIME_SHARE, Estimate, Measured, estimate, extra_eval_envs
from snugrl.planner.plan import Disk, GpuUse, Memory, Plan, Process, counted, item_lines
from snugrl.planner.probe import Probe
from snugrl.planner.resources import Resources
from snugrl.planner.storage import Past, loops_for, storage_choice, storages_for
from snugrl.planner.suggestions import Shortfall, smaller_settings
from snugrl.replay.capacity import other_programs
from snugrl.replay.forms import Survey, footprint
from snugrl.runners.blueprint import Blueprint
from snugrl.runners.programs import Programs

# A suggestion is tried by another process at another moment, which measures a little differently.
_SLACK_BYTES = 24 * 2**20
_SLACK_SHARE = 0.01
_MANY_ROWS = 10_000


class Planner:
    def __init__(self, probe: Probe, resources: Resources, past: Past | None = None) -> None:
        """A run that has a `past` cannot be made smaller."""
        self._probe, self._resources, self._past = probe, resources, past
        self._disk = resources.machine.disk_bytes + (past.bytes if past else 0)
        self._process: Measured | None = None
        self._compiled: dict[str, Measured] = {}

    def plan(self, settings: Settings) -> tuple[Plan, Programs | None]:
        """The plan, and the programs to train with if it fits."""
        first, *others = (self._blueprint(settings, fused) for fused in self._loops(settings))
        blueprint, programs = first, None
        needs = self._estimate(first, self._uncompiled())
        if not self._host_may_help(needs, others) and self._within_reach(needs):
            programs, needs = self._compile(first)
        if self._host_may_help(needs, others):
            on_host = self._estimate(others[0], self._uncompiled())
            if self._within_reach(on_host):
                blueprint, programs, self._process = others[0], None, None
                programs, needs = self._compile(blueprint)
        plan = self._describe(blueprint, needs, left_device=blueprint is not first)
        missing = self._shortfall(needs, self._resources.budget.amount)
        if missing is None:
            return plan, programs
        suggestions = self._suggest(settings, needs if programs else None)
        error = self._refusal(missing, suggestions, exact=programs is not None)
        return plan.model_copy(update={"fits": False, "error": error, "suggestions": suggestions}), None

    def _loops(self, settings: Settings) -> list[bool]:
        return loops_for(settings, self._past, jax_env=self._probe.jax_env is not None)

    def _blueprint(self, settings: Settings, fused: bool) -> Blueprint:
        return Blueprint(settings, self._probe.spec, self._probe.jax_env, fused=fused)

    def _compile(self, blueprint: Blueprint) -> tuple[Programs, Estimate]:
        programs = Programs(blueprint)
        needs = self._estimate(blueprint, self._measure(programs))
        programs.form = needs.stored.form if needs.stored else programs.form
        return programs, needs

    def _host_may_help(self, needs: Estimate, others: list[Blueprint]) -> bool:
        """Whether the device's replay is what does not fit, and at least its small columns would on the host."""
        budget = self._resources.budget.amount
        missing = self._shortfall(needs, budget)
        if not others or missing is None or (missing.where != "disk" and missing.bytes > needs.bytes_of("replay")):
            return False
        return footprint(others[0].layout, Survey(), "disk").fixed < budget

    def _estimate(self, blueprint: Blueprint, measured: Measured) -> Estimate:
        """With a replay on the host in the first form that the memory allows, or else in the smallest."""
        needs_with = partial(estimate, blueprint, self._probe, self._resources, measured)
        if blueprint.fused or not blueprint.settings.replay:
            return needs_with(None)
        budget, storages = self._resources.budget.amount, storages_for(blueprint.settings)
        options = [needs_with(footprint(blueprint.layout, self._probe.survey(), storage)) for storage in storages]
        smallest = min(options, key=lambda needs: needs.total("host"))
        needs = next((needs for needs in options if needs.total("host") <= budget), smallest)
        if needs.stored and needs.stored.form.storage == "disk" and len(storages) > 1:
            room = (budget - _with_slack(needs.total("host"), "host")) * (1 - RUNTIME_SHARE - _SLACK_SHARE)
            return needs_with(needs.stored.within(needs.stored.memory + int(room)))
        return needs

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
        self._compiled[_program_key(programs.blueprint)] = measured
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
        blueprint = self._blueprint(settings, self._loops(settings)[0])
        measured = self._compiled.get(_program_key(blueprint))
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
        fewer: list[dict[str, int]] = [{"checkpoint_keep": 1}]
        if settings.replay:
            # Checkpoints that lie close together share most of their replay.
            fewer.append({"checkpoint_every": math.ceil(settings.replay.capacity / 20)})
        for change in fewer if needs and needs.disk_bytes > self._disk else ():
            if self._try(changed(settings, change)) is None:
                suggestions.append([f"{key}={value}" for key, value in change.items()])
        bare = self._uncompiled().process
        if not self._past and bare < self._resources.budget.amount:
            smaller = smaller_settings(settings, self._try)
            suggestions += [smaller] if smaller else []
        return suggestions

    def _refusal(self, missing: Shortfall, suggestions: list[list[str]], *, exact: bool) -> str:
        resources, needs = self._resources, missing.estimate
        if missing.where == "disk":
            spills = " and spilled replay" if needs.stored and needs.stored.spill else ""
            lines = [
                f"This run's checkpoints{spills} need up to {format_size(needs.disk_bytes)}, and the disk under its "
                f"folder has {format_size(self._disk)} free. Free some, or give --out a folder on another disk.",
                *(f"  replay  {item.detail}" for item in needs.items if item.name == "replay"),
            ]
            if spills:
                budget = resources.budget
                lines.append(f"It spills because it may use {format_size(budget.amount)} (limit: {budget.source}).")
                lines += other_programs() if resources.budget == resources.available else []
        else:
            size = ("" if exact else "at least ") + format_size(needs.total(missing.where))
            if missing.where == "gpu" and resources.gpu:
                has = f"on GPU {resources.gpu.index} and {format_size(resources.gpu.free_bytes)} is free there"
            else:
                has = f"and may use {format_size(resources.budget.amount)} (limit: {resources.budget.source})"
            items = [item for item in needs.items if item.where == missing.where]
            lines = [f"This run needs {size} {has}.", *item_lines(items)[:5]]
            if missing.where == "host" and resources.budget == resources.available:
                lines += other_programs()
        lines += [f"{'or with:     ' if i else 'It fits with:'}  {' '.join(s)}" for i, s in enumerate(suggestions)]
        if not suggestions:
            lines.append("No setting makes it fit here. It needs more room than this machine has free.")
        return "\n".join(lines)

    def _describe(self, blueprint: Blueprint, needs: Estimate, *, left_device: bool) -> Plan:
        settings, resources, gpu = blueprint.settings, self._resources, self._resources.gpu
        envs = settings.envs + extra_eval_envs(settings, self._probe)
        seeds = f"seed {settings.seed}" if settings.seeds == 1 else f"each of {settings.seeds} seeds, one at a time"
        processes = [Process(role="trainer", envs=envs, threads=resources.threads, gpu=gpu.index if gpu else None)]
        if settings.supervise:
            processes.append(Process(role="parent", envs=0, threads=1, gpu=None))
        chosen = settings.replay is not None and settings.replay.storage == "auto"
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
            adjustments=[storage_choice(blueprint.layout, needs.stored, left_device=left_device)] if chosen else [],
            notes=[*resources.notes, *_notes(blueprint, self._probe)],
        )


def _with_slack(size: int, where: str) -> int:
    return int(size * (1 + _SLACK_SHARE)) + (0 if where == "disk" else _SLACK_BYTES)


def _program_key(blueprint: Blueprint) -> str:
    """Settings that differ only in these have the same temporaries."""
    unused: Any = {"replay": {"capacity"}, "checkpoint_keep": True, "checkpoint_every": True}
    return f"{blueprint.fused} {blueprint.settings.model_dump_json(exclude=unused)}"


def _notes(blueprint: Blueprint, probe: Probe) -> list[str]:
    settings, algo, notes = blueprint.settings, blueprint.settings.algo, []
    if probe.old_api:
        notes.append("The env has the old Gym API, and is adapted. TimeLimit.truncated in its info marks a time limit.")
    if not settings.supervise:
        notes.append("supervise=false: there are no deadlines and no restarts.")
    if algo.schedule_steps != settings.steps and (algo.lr_decay_to < 1 or isinstance(algo, QSettings)):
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
