"""What comes before training: probing the env, planning and compiling, and then opening each wave's envs and loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from snugrl.algorithms.build import resolve_for_env
from snugrl.algorithms.resolve import settings_for_game
from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.envs.host_env import HostEnv
from snugrl.envs.importing import read_imported
from snugrl.envs.vector.base import VectorEnv
from snugrl.envs.vector.env_calls import open_envs
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.errors import InputError, RefusedError, SnugError
from snugrl.resources.budget import Resources
from snugrl.resources.device import start_jax
from snugrl.resources.planner import Planner
from snugrl.resources.probe import Probe, probe_env, with_eval_env
from snugrl.resources.storage import VMAP_WIDTH_KEY, StoredRun
from snugrl.resources.workers import choose_workers, extra_eval_envs
from snugrl.runs.checkpoints import Checkpoint
from snugrl.runs.code import with_imported
from snugrl.runs.events import GameFound, Link, Planned
from snugrl.runs.folder import RunFolder
from snugrl.runs.provenance import versions
from snugrl.runs.saving import RunSaver
from snugrl.runs.stored_weights import require_same_spec, write_spec
from snugrl.runs.summary import build_summary
from snugrl.runtime.cluster.connection import connect
from snugrl.runtime.evaluations import Evaluations, keeping_state
from snugrl.runtime.worker_factory import WorkerFactory
from snugrl.system.files import write_json
from snugrl.system.usage import release_freed_memory, reuse_freed_blocks
from snugrl.training.callbacks import Callbacks
from snugrl.training.checkpointer import Checkpointer, LastHealthy
from snugrl.training.evaluation import EvalProgress, Scores
from snugrl.training.fused_loop import FusedPrograms
from snugrl.training.host_loop import HostLoop
from snugrl.training.loop import Position
from snugrl.training.programs import Programs
from snugrl.training.seed_run import SeedRun, Stopwatch
from snugrl.training.selfplay.opponents import Opponents
from snugrl.training.selfplay.setup import SelfPlay
from snugrl.training.video import require_frames
from snugrl.training.warm_start import INIT, WarmStart
from snugrl.training.waves import Wave, make_wave


class Setup:
    """All that the seeds of a run share in one process: the env's probe, the plan and the compiled programs.

    Args:
        path: The run's folder, if it has one.
        given: The keys that the user set. The others take the defaults of self-play if the env is a game.
        restarts: How many the run has left, for replacing workers.
        sends_rows: Whether the calling process has callbacks.
    """

    probe: Probe
    worker_factory: WorkerFactory

    def __init__(
        self,
        settings: Settings,
        code: UserCode,
        resources: Resources,
        path: Path | None,
        link: Link,
        given: Sequence[str] = (),
        restarts: int = 0,
        *,
        sends_rows: bool = False,
    ) -> None:
        self.settings, self.code, self.link, self._path = settings, code, link, path
        self.leaked: int | None = None
        """The env calls that the trainer before had made, if its envs leaked."""
        stored = _stored_run(settings, path)
        with ExitStack() as stack:
            nodes = stack.enter_context(connect(settings.cluster)) if settings.cluster else []
            self._resources, self._device = replace(resources, nodes=tuple(nodes)), start_jax(resources)
            self._probe_env(stored, restarts)
            if self.probe.spec.players and given and not (settings.selfplay or settings.trains_team):
                self._become_a_game(given, restarts)
            settings, resources = self.settings, self._resources
            resolve_for_env(settings, self.probe.spec)  # A wrong algorithm is refused before any worker starts.
            workers = choose_workers(settings, self.probe, resources)
            if workers.workers and not settings.needs_workers:
                self.probe = self.worker_factory.probe(stored.stacks if stored else None, workers.workers)
            # Read now, since by the first checkpoint they may have been edited.
            self._imported = read_imported() | dict(self.probe.imported)
            self.worker_factory.code = with_imported(code, self._imported)
            if stored:
                require_same_spec(self.folder, self.probe.spec)
            self.selfplay = self._self_play() if settings.selfplay else None
            if settings.eval.video:
                require_frames(settings, code, self.probe.eval_env, link.beat)
            # Before the plan, which counts what they import.
            self.callbacks = Callbacks(settings.callbacks, code, link, self.seeds, sends_rows=sends_rows)
            planner = Planner(self.probe, resources, stored, workers, code)
            self.plan, self._programs, self.placements, self.width = planner.plan(settings)
            if self._programs and (seeds := self._without_weights(self.seeds)):
                account = self._warm_start.read(seeds[0])[1]
                self.plan = self.plan.model_copy(update={"notes": [*self.plan.notes, account]})
            self.close = stack.pop_all().close

    @cached_property
    def folder(self) -> RunFolder:
        assert self._path is not None
        return RunFolder(self._path)

    @property
    def seeds(self) -> range:
        """Those of this trainer."""
        return self.settings.seed_list[self._resources.trainer :: self._resources.trainers]

    @property
    def seconds_per_seed(self) -> float:
        """Each seed's share of `stop.time`."""
        return (self.settings.stop.time or math.inf) / len(self.seeds)

    @cached_property
    def evaluations(self) -> Evaluations:
        return Evaluations(self.programs.train_spec, self.link)

    @cached_property
    def _saver(self) -> RunSaver:
        return RunSaver(self.folder, self._resources.machine)

    @cached_property
    def _warm_start(self) -> WarmStart:
        return WarmStart(self.programs.train_spec, self.link.note)

    def _without_weights(self, seeds: Sequence[int]) -> list[int]:
        """The seeds that have yet to take their weights from `init_from`."""
        if not self.settings.init_from:
            return []
        kinds = ("step", INIT) if self._path else ()
        return [seed for seed in seeds if not any(self.folder.checkpoints(seed).newest_first(kind) for kind in kinds)]

    @property
    def programs(self) -> Programs:
        if self._programs is None:
            raise RefusedError(str(self.plan), code="does_not_fit", details=self.plan.as_dict())
        return self._programs

    def start(self, seeds: Sequence[int]) -> dict[int, Checkpoint | None]:
        """Announces the plan, or refuses a run that does not fit. Gives the checkpoint that each seed goes on from."""
        programs, folder = self.programs, self.folder
        # Before anything is written, so that a folder whose checkpoints are all damaged stays as it is.
        latest = {seed: folder.checkpoints(seed).latest(salvage=self.settings.skips_damaged_replay) for seed in seeds}
        for seed in self._without_weights(seeds):
            self._warm_start.store(seed, folder.checkpoints(seed))
        self.link.emit(Planned(self.plan))
        with folder.write_lock():
            write_spec(folder, self.probe.spec)
        if self.settings.supervise and not self._resources.gpu:
            reuse_freed_blocks(programs.working_bytes)
        for seed, (start, damaged) in latest.items():
            self.checkpointer(seed).quarantine(damaged, start)
        return {seed: start for seed, (start, _) in latest.items()}

    def checkpointer(self, seed: int, until: LastHealthy | None = None) -> Checkpointer:
        """With `until`, for a seed that trains again only to save that state."""
        # All that must stay the same for a resumed run to give the same bits.
        resources = self._resources
        platform = {"device": self._device, "processor": resources.machine.processor, "threads": resources.threads}
        platform |= {VMAP_WIDTH_KEY: self.programs.vmap_width, **versions()}
        if self.settings.has_actors:
            platform["actors"] = self.plan.workers
        made = Checkpointer(self.folder, self.settings, seed, platform, self.link, wins=self.probe.spec.wins)
        made.imported, made.until = self._imported, until
        if until is None:
            made.log.listener, made.leaked = self.callbacks, self.leaked
        return made

    def save_seed(self, seed: int, path: Path) -> Path:
        """Copies one seed's newest checkpoint and records to `path`, as a run of its own."""
        settings = with_changes(self.folder.read_settings(), {"seed": seed, "seeds": 1})
        with self._saver.saving(path, settings) as folder:
            write_json(
                folder.summary, build_summary(folder, settings, "saved", None, measured_bytes=0, extra_seconds={})
            )
        return path

    def saves_after(self, fault: SnugError) -> bool:
        """Whether the run ends here, and there is time to save its last healthy state."""
        return not self.worker_factory.restarts.allows(fault) and not self.link.stopping()

    def _probe_env(self, stored: StoredRun | None, restarts: int) -> None:
        settings, stacks = self.settings, stored.stacks if stored else None
        self.worker_factory = WorkerFactory(settings, self.code, self._resources, self.link, restarts)
        if settings.needs_workers:
            self.probe = self.worker_factory.probe(stacks, settings.workers or 1)
        else:
            survey, beat = bool(settings.replay), self.link.beat
            probe = probe_env(settings, self.code, settings.envs, beat, survey=survey, stacks=stacks)
            self.probe = with_eval_env(probe, settings, self.code, beat)

    def _become_a_game(self, given: Sequence[str], restarts: int) -> None:
        if not self.settings.has_actors:
            self.settings, reasons = settings_for_game(self.settings, given)
            self._resources = replace(self._resources, reasons=reasons)
            self.link.ask(GameFound())
            self._probe_env(None, restarts)

    def _self_play(self) -> SelfPlay:
        settings, spec, link = self.settings, self.probe.spec, self.link
        with self.folder.write_lock() if self._path else nullcontext():
            opponents = Opponents(spec, settings.envs, self.code, link.beat, link.note, settings.policy_code)
            return SelfPlay(settings, spec, opponents, self._path, self.code)


class SeedGroup:
    """The seeds that train at once, with their envs and loops. Each group has fresh envs, which it closes.

    Args:
        starts: The checkpoint that each seed goes on from, if any.
        until: Where each ends, if it trains again only to save that state.
    """

    def __init__(
        self, setup: Setup, starts: Mapping[int, Checkpoint | None], until: Mapping[int, LastHealthy] | None = None
    ) -> None:
        self.setup, self.seeds, self.stopwatch = setup, list(starts), Stopwatch()
        self._checkpointers = {seed: setup.checkpointer(seed, until[seed] if until else None) for seed in starts}
        for seed, checkpointer in self._checkpointers.items():
            checkpointer.hooks = setup.callbacks.hooks(seed, again=bool(until))
        self._final_steps: dict[int, int] = {}
        self._total_steps = setup.settings.steps
        self.runs: dict[int, SeedRun] = {}
        """By seed, until the group is closed."""
        self.inline_envs: list[HostEnv] = []
        """The training envs, if they step in this process."""
        self._wave: Wave | None = None
        with ExitStack() as stack:
            self._open(stack, starts)
            self._stack = stack.pop_all()

    @property
    def wave(self) -> Wave:
        assert self._wave is not None
        return self._wave

    def steps(self, seed: int) -> int:
        return self.runs[seed].loop.position.steps if self.runs else self._final_steps[seed]

    def stopped_by(self, seed: int) -> str | None:
        return (self._checkpointers[seed].progress.stopped or {}).get("stopped_by")

    @contextmanager
    def retrained(self) -> Iterator[SeedGroup | None]:
        """A group that trains the failed seeds again, from their checkpoints up to their last healthy states.

        An update overwrites the state in place, and keeping a copy would cost every run time and memory.
        """
        setup, starts, until = self.setup, {}, {}
        ticks = setup.programs.train_spec.schedule.ticks
        for seed, checkpointer in self._checkpointers.items():
            if healthy := checkpointer.last_healthy:
                start = setup.folder.checkpoints(seed).latest(salvage=setup.settings.skips_damaged_replay)[0]
                if healthy.ticks // ticks * ticks > (start.tick if start else 0):
                    setup.link.note(
                        f"Seed {seed} has failed. It trains again up to its last healthy state, to save that."
                    )
                    starts[seed], until[seed] = start, healthy
        release_freed_memory()
        with closing(SeedGroup(setup, starts, until)) if starts else nullcontext() as group:
            for run in group.runs.values() if group else ():
                run.aim_at(self._total_steps, 0)
            yield group

    def close(self) -> None:
        self._total_steps = max([self._total_steps, *(run.total_steps for run in self.runs.values())])
        self._final_steps |= {seed: self.steps(seed) for seed in self.runs}
        self.runs, self.inline_envs, self._wave = {}, [], None
        self._stack.close()

    def _open(self, stack: ExitStack, starts: Mapping[int, Checkpoint | None]) -> None:
        setup, programs, first = self.setup, self.setup.programs, self.seeds[0]
        if isinstance(programs.training, FusedPrograms):
            programs.training.time_parts()
        envs, eval_envs, lends = self._open_envs(stack)
        lent, score_games, progress = envs if lends else None, None, EvalProgress(setup.link)
        if setup.selfplay and envs:
            archive = self._checkpointers[first].archive(programs.train_spec.weights, starts[first])
            envs = seats = setup.selfplay.seat_env(envs, programs, first, archive)
            if eval_envs:
                score_games = setup.selfplay.evaluator(eval_envs, programs, first, archive, progress).score
        self._wave = wave = stack.enter_context(closing(make_wave(programs, self.seeds, envs, setup.folder.path)))
        if setup.selfplay and isinstance(learner := wave.loops[0], HostLoop):
            seats.league.current = lambda: learner.acting_weights
        for loop, (seed, start) in zip(wave.loops, starts.items(), strict=True):
            score = score_games or partial(_score, programs, eval_envs, seed, progress)
            score = partial(_on_lent_envs, score, self.inline_envs) if lent else score
            parts = programs, loop, self._checkpointers[seed], setup.link, self.stopwatch
            run = SeedRun(*parts, score, progress, lent, setup.seconds_per_seed)
            if setup.settings.eval.video:
                run.film = partial(self._film, seed)
            with run.named_in_faults():
                run.begin(start)
            self.runs[seed] = run

    def _film(self, seed: int) -> None:
        """A video that cannot be made does not end the run."""
        setup, run = self.setup, self.runs[seed]
        file = setup.folder.videos / f"seed-{seed}-step-{run.loop.position.steps:09d}.{setup.settings.eval.video}"
        try:
            file.parent.mkdir(exist_ok=True)
            setup.evaluations.evaluate(run, self.inline_envs, {"eval.episodes": 1}, video=file)
        except (InputError, OSError) as error:
            setup.link.finding("video", "env", f"{file.name} was not recorded. {error}")

    def _open_envs(self, stack: ExitStack) -> tuple[VectorEnv | None, VectorEnv | None, bool]:
        """The training envs unless they are JAX's, the evaluation envs, and whether those are the training envs."""
        setup, spec, beat = self.setup, self.setup.probe.spec, self.setup.link.beat
        settings, evaluator = setup.programs.train_spec.settings, setup.programs.evaluator
        if setup.probe.jax_env:
            return None, evaluator.jax_envs if evaluator else None, False
        eval_spec = setup.probe.eval_env.spec
        extra, report_rounding = extra_eval_envs(settings, setup.probe), setup.worker_factory.report_rounding
        if setup.placements:
            served, eval_served = stack.enter_context(
                setup.worker_factory.vector_envs(spec, eval_spec, setup.placements)
            )
            served.rounded.listener = report_rounding
            # Actors are in the middle of later episodes anyway, and play them again after an evaluation.
            return served, eval_served, not extra and not settings.has_actors
        self.inline_envs = built = stack.enter_context(open_envs(settings, setup.code, range(settings.envs), beat))
        numbers = range(settings.envs, settings.envs + extra)
        spare = stack.enter_context(open_envs(settings.for_evaluation(), setup.code, numbers, beat, built))
        envs = InlineVectorEnv(self.inline_envs, spec, beat)
        envs.rounded.listener = report_rounding
        return (
            envs,
            InlineVectorEnv(spare or built[: evaluator.envs], eval_spec, beat) if evaluator else None,
            not extra,
        )


def _stored_run(settings: Settings, path: Path | None) -> StoredRun | None:
    if path is None:
        return None
    folder = RunFolder(path)
    manifests = [manifest for seed in settings.seed_list if (manifest := folder.checkpoints(seed).newest_manifest())]
    under_way = [manifest for manifest in manifests if manifest["step"] < settings.steps]
    if not manifests:
        return None
    return StoredRun.of(folder.checkpoint_bytes(), (under_way or manifests)[0], under_way=bool(under_way))


def _score(
    programs: Programs, envs: VectorEnv | None, seed: int, stopping: Callable[[], bool], weights: Any, _: Position
) -> Scores | None:
    assert programs.evaluator is not None and envs is not None
    return programs.evaluator.score(weights, envs, seed, stopping)


def _on_lent_envs(score: Callable[..., Scores | None], envs: Sequence[HostEnv], *arguments: Any) -> Scores | None:
    with keeping_state(envs):
        return score(*arguments)
