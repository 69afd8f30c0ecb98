"""Makes the plan of a run: its loop, workers, replay storage and wave width, or else a refusal.

It reads sizes from the `TrainSpec`'s shapes, and refuses from those where it can. Otherwise it has the real programs
compiled and reads the compiler's figures. The caller gets those programs to train with.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from snugrl.algorithms.support import resolve_for_env
from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.errors import InputError
from snugrl.learners import ONE_LEARNER, Learners
from snugrl.replay.storage_modes import STORAGES, DataSample, footprint
from snugrl.resources.budget import Resources
from snugrl.resources.describe import describe, refusal
from snugrl.resources.estimate import RUNTIME_SHARE, Estimate, Measured, estimate
from snugrl.resources.probe import Probe
from snugrl.resources.storage import StoredRun, loops_for
from snugrl.resources.suggestions import Shortfall, less_disk, smaller_settings
from snugrl.resources.waves import width_choice, widths_for
from snugrl.resources.workers import WorkerCount, WorkerPlacement, place_on_cluster
from snugrl.runs.plan import ENV_GRANTS_ITEM, Plan
from snugrl.system.machine import Limit
from snugrl.system.usage import address_space_room, peak_rss, release_freed_memory, tree_rss
from snugrl.training.fused_selfplay import why_not_compiled
from snugrl.training.programs import Programs
from snugrl.training.train_spec import TrainSpec

# A suggestion is tried by another process at another moment, which measures a little differently.
_SLACK_BYTES = 24 * 2**20
_SLACK_SHARE = 0.01


class PlannedRun(NamedTuple):
    """A plan, and what a trainer needs to follow it."""

    plan: Plan
    programs: Programs | None
    """None if the run does not fit."""
    placements: list[WorkerPlacement]
    """This trainer's workers."""
    width: int = 1
    """The number of seeds that it trains at once."""


class Planner:
    """Fits a run to the resources that it has been allocated. A `stored` run cannot be made smaller."""

    def __init__(
        self,
        probe: Probe,
        resources: Resources,
        stored: StoredRun | None = None,
        workers: WorkerCount | None = None,
        code: UserCode | None = None,
        learners: Learners = ONE_LEARNER,
    ) -> None:
        self._learners = learners
        self._probe, self._resources, self._stored, self._code = probe, resources, stored, code
        self._workers = workers or WorkerCount(0)
        self._disk = resources.machine.disk_bytes + (stored.bytes if stored else 0)
        self._process: Measured | None = None
        self._compiled: dict[str, Measured] = {}

    @property
    def _budget(self) -> int:
        return self._resources.budget.amount

    def plan(self, settings: Settings) -> PlannedRun:
        settings = resolve_for_env(settings, self._probe.spec)
        fused, *fallbacks = self._loops(settings)
        train_spec, programs = self._train_spec(settings, fused), None
        host_spec = cache(partial(self._train_spec, settings, False)) if fallbacks else None
        needs = self._fit_workers(train_spec, self._uncompiled())
        if not self._host_may_help(needs, host_spec) and self._worth_compiling(needs):
            programs, needs = self._compile(train_spec)
        if (
            host_spec
            and self._host_may_help(needs, host_spec)
            and self._worth_compiling(self._estimate(host_spec(), self._uncompiled()))
        ):
            train_spec, programs, self._process = host_spec(), None, None
            programs, needs = self._compile(train_spec)
        resources = self._resources  # Compiling may have lowered the budget.
        if settings.workers_on_cluster:
            placements = place_on_cluster(settings, needs.placements, needs.worker_bytes, resources.nodes)
            needs = needs._replace(placements=placements)
        wave = width_choice(settings, resources, self._stored, needs.width, fused=train_spec.fused)
        parts = train_spec, self._probe, resources, self._workers, needs, self._disk
        plan = describe(*parts, left_device=fused and not train_spec.fused, wave=wave)
        shortfall = self._shortfall(needs)
        if shortfall is None:
            first = resources.trainer * plan.workers
            return PlannedRun(plan, programs, list(needs.placements[first : first + plan.workers]), needs.width)
        suggestions = self._suggest(settings, needs if programs else None)
        error = refusal(shortfall, suggestions, self._resources, self._disk, exact=programs is not None)
        return PlannedRun(plan.model_copy(update={"fits": False, "error": error, "suggestions": suggestions}), None, [])

    def _loops(self, settings: Settings) -> list[bool]:
        probe, stored = self._probe, self._stored
        why_not = why_not_compiled(settings) if settings.selfplay and probe.spec.players else None
        if why_not and stored and stored.fused:
            message = f"This run's self-play is compiled in, and {why_not} needs the host loop. Start a new run."
            raise InputError(f"{message} init_from=DIR carries the weights over.", code="fixed_setting")
        compiles_game = probe.jax_game and not why_not and (stored is None or stored.fused)
        return loops_for(settings, stored, jax_env=bool(probe.jax_env or compiles_game) and not settings.data)

    def _train_spec(self, settings: Settings, fused: bool) -> TrainSpec:
        probe = self._probe
        return TrainSpec(
            settings,
            probe.spec,
            probe.jax_env,
            fused=fused,
            code=self._code,
            eval_env=probe.eval_env,
            jax_game=probe.jax_game,
            dataset=probe.dataset,
        )

    def _compile(self, train_spec: TrainSpec) -> tuple[Programs, Estimate]:
        """Compiles for the widest wave that fits, or else for one seed."""
        widths = widths_for(train_spec.settings, self._resources, self._stored, fused=train_spec.fused)
        measured = self._uncompiled()
        # A GPU's program has its width built in. Shapes give the first try, and each try's figures give the next.
        while self._resources.gpu and (width := self._widest(train_spec, measured, widths)) > 1:
            programs = Programs(train_spec, width)
            measured = self._measure(programs)
            needs = self._estimate(train_spec, measured, width)
            if self._shortfall(needs) is None:
                return programs, needs
            del programs
            widths, self._process = widths[widths.index(width) + 1 :], None
        programs = Programs(train_spec, learners=self._learners)
        measured = self._measure(programs)
        width = 1 if self._resources.gpu else self._widest(train_spec, measured, widths)
        needs = self._estimate(train_spec, measured, width) if width > 1 else self._fit_workers(train_spec, measured)
        if needs.replay:
            programs.storage_mode = needs.replay.storage_mode
        return programs, needs

    def _widest(self, train_spec: TrainSpec, measured: Measured, widths: list[int]) -> int:
        return next((n for n in widths[:-1] if not self._shortfall(self._estimate(train_spec, measured, n))), 1)

    def _host_may_help(self, needs: Estimate, host_spec: Callable[[], TrainSpec] | None) -> bool:
        """Whether the device's replay buffer is what does not fit, and at least its small columns would on the host."""
        shortfall = self._shortfall(needs)
        if not host_spec or not shortfall or (shortfall.where != "disk" and shortfall.bytes > needs.bytes_of("replay")):
            return False
        return footprint(host_spec().layout, DataSample(), "disk").fixed < self._budget

    def _fit_workers(self, train_spec: TrainSpec, measured: Measured) -> Estimate:
        """The estimate, with fewer workers if they were only chosen for speed and memory is short."""
        needs = self._estimate(train_spec, measured)
        while self._workers.can_shrink and self._workers.workers and needs.total("host") > self._budget:
            fewer = self._workers.workers - 1 if self._workers.workers > 2 else 0
            self._workers = WorkerCount(fewer, "more would be faster, and do not fit in memory", can_shrink=True)
            needs = self._estimate(train_spec, measured)
        return needs

    def _estimate(self, train_spec: TrainSpec, measured: Measured, width: int = 1) -> Estimate:
        """A replay buffer on the host takes the first storage mode that fits, or else the smallest."""
        settings = train_spec.settings
        workers = min(self._workers.workers, settings.envs) if settings.workers is None else settings.workers
        needs_with = partial(estimate, train_spec, self._probe, self._resources, workers, measured)
        if train_spec.fused or not settings.replay:
            return needs_with(None, width)
        storages = [storage for storage in STORAGES if settings.replay.storage in ("auto", storage)]
        options = [
            needs_with(footprint(train_spec.stored_layout, self._probe.survey(), storage)) for storage in storages
        ]
        smallest = min(options, key=lambda needs: needs.total("host"))
        needs = next((needs for needs in options if needs.total("host") <= self._budget), smallest)
        if needs.replay and needs.replay.storage_mode.storage == "disk" and len(storages) > 1:
            room = (self._budget - _with_slack(needs.total("host"), "host")) * (1 - RUNTIME_SHARE - _SLACK_SHARE)
            return needs_with(needs.replay.within(needs.replay.memory + int(room / self._resources.trainers)))
        return needs

    def _worth_compiling(self, needs: Estimate) -> bool:
        """Whether any `memory` setting could hold the run."""
        shortfall = self._shortfall(needs, max(self._budget, self._resources.available.amount))
        return shortfall is None or shortfall.where == "disk"

    def _uncompiled(self) -> Measured:
        return self._process or Measured(tree_rss(os.getpid()))

    def _measure(self, programs: Programs) -> Measured:
        if self._process is None:
            # Only once: later trials would count the programs of earlier ones.
            release_freed_memory()
            # A caller's own past peak says nothing about this run.
            self._process = Measured(tree_rss(os.getpid()), peak_rss() if programs.train_spec.settings.supervise else 0)
            if (room := address_space_room()) is not None and not self._resources.elsewhere:
                self._resources = self._resources.at_most(Limit(room, "what JAX leaves of ulimit -v"))
        evaluation = programs.evaluator.working_bytes if programs.evaluator else 0
        measured = self._process._replace(
            training=-(-programs.working_bytes // programs.vmap_width), evaluation=evaluation
        )
        if programs.vmap_width == 1:
            self._compiled[_program_key(programs.train_spec)] = measured
        return measured

    def _shortfall(self, needs: Estimate, budget: int | None = None, *, slack: bool = False) -> Shortfall | None:
        """The first of host memory, GPU memory and disk that is short. `budget` replaces the run's own."""
        resources, workers = self._resources, len(needs.placements) // self._resources.trainers
        learner = needs._replace(items=[item for item in needs.items if item.name not in (ENV_GRANTS_ITEM, "spare")])
        gpu_free = min((gpu.free_bytes for gpu in resources.gpus), default=0)
        gpu_limit = resources.gpu_cap if resources.gpu_cap and resources.capped_by_user else gpu_free
        limits = {"host": self._budget if budget is None else budget, "gpu": gpu_limit, "disk": self._disk}
        for where, limit in limits.items():
            size = needs.disk_bytes if where == "disk" else learner.total(where)
            size = _with_slack(size, where) if slack and size else size
            if size > limit:
                overhead = (1 + _SLACK_SHARE) * (1 + RUNTIME_SHARE if where == "host" else 1)
                return Shortfall(where, size - limit, overhead, learner, workers)
        excess = sum(max(0, size - gpu.free_bytes) for gpu, size in needs.gpu_bytes.items())
        return Shortfall("gpu", excess, 1.0, needs, workers) if excess else None

    def _try(self, settings: Settings) -> Shortfall | None:
        """The shortfall of a possible suggestion. It compiles only if the shapes alone fit."""
        train_spec = self._train_spec(settings, self._loops(settings)[0])
        measured = self._compiled.get(_program_key(train_spec))
        if measured is None:
            if shortfall := self._shortfall(self._estimate(train_spec, self._uncompiled()), slack=True):
                return shortfall
            measured = self._measure(Programs(train_spec, learners=self._learners))
        return self._shortfall(self._estimate(train_spec, measured), slack=True)

    def _with_resources(self, **changes: Any) -> Planner:
        resources = replace(self._resources, **changes)
        return Planner(self._probe, resources, self._stored, self._workers, self._code, self._learners)

    def _fits_on_cpu(self, settings: Settings) -> bool:
        """For a run whose GPU is too small. This process cannot compile for the CPU, so half the budget stays spare."""
        train_spec = self._train_spec(settings, self._loops(settings)[0])
        shortfall = self._shortfall(self._estimate(train_spec, self._uncompiled()))
        on_cpu = self._with_resources(gpus=(), gpu_cap=None, capped_by_user=False)
        needs = on_cpu._estimate(train_spec, self._uncompiled())
        return bool(shortfall and shortfall.where == "gpu") and not on_cpu._shortfall(needs, self._budget // 2)

    def _suggest(self, settings: Settings, needs: Estimate | None) -> list[list[str]]:
        """Changes that each make the run fit. `needs` is None if nothing was compiled."""
        suggestions = []
        if needs and self._shortfall(needs, self._resources.available.amount, slack=True) is None:
            suggestions.append([f"memory={math.ceil(_with_slack(needs.total('host'), 'host') / 2**20)}MiB"])
        if self._resources.capped_by_user:
            uncapped = self._with_resources(gpu_cap=None)
            uncapped._process, uncapped._compiled = self._process, self._compiled
            if uncapped._try(settings) is None:
                suggestions.append(["gpu_memory=auto"])
        if self._resources.gpus and self._fits_on_cpu(settings):
            suggestions.append(["device=cpu"])
        if needs and needs.disk_bytes > self._disk:
            suggestions += less_disk(settings, self._try)
        can_shrink = not self._stored and self._uncompiled().process < self._budget
        if can_shrink and (smaller := smaller_settings(settings, self._try)):
            suggestions.append(smaller)
        return suggestions


def _with_slack(size: int, where: str) -> int:
    return int(size * (1 + _SLACK_SHARE)) + (0 if where == "disk" else _SLACK_BYTES)


def _program_key(train_spec: TrainSpec) -> str:
    """A key that is equal for settings whose programs have the same temporaries."""
    unused: Any = {"replay": {"capacity"}, "checkpoint_keep": True, "checkpoint_every": True, "workers": True}
    return f"{train_spec.fused} {train_spec.settings.model_dump_json(exclude=unused)}"
