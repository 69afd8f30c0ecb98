"""Opens the envs and loops of the seeds that train at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

from snugrl.algorithms.policies.groups import policy_groups, sides_of
from snugrl.envs.goals import GoalFunctions
from snugrl.envs.host_env import HostEnv
from snugrl.envs.vector.base import VectorEnv
from snugrl.envs.vector.env_calls import open_envs
from snugrl.envs.vector.native import vector_env_over
from snugrl.errors import SnugError
from snugrl.resources.workers import extra_eval_envs
from snugrl.runs.checkpoints import Checkpoint
from snugrl.runtime.evaluations import keeping_state
from snugrl.runtime.setup import Setup
from snugrl.system.usage import release_freed_memory, trim_heap
from snugrl.training.checkpointer import LastHealthy
from snugrl.training.evaluation import EvalProgress, Scores
from snugrl.training.fused_loop import FusedPrograms
from snugrl.training.host_loop import HostLoop
from snugrl.training.loop import Position
from snugrl.training.programs import HostParts, Programs
from snugrl.training.seed_run import SeedRun, Stopwatch
from snugrl.training.selfplay.lineups import TeamRater
from snugrl.training.waves import Wave, make_wave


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
        return self._checkpointers[seed].progress.stopped_by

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
                run.stopping.aim_at(self._total_steps, 0)
            yield group

    def close(self) -> None:
        self._total_steps = max([self._total_steps, *(run.stopping.total_steps for run in self.runs.values())])
        self._final_steps |= {seed: self.steps(seed) for seed in self.runs}
        self.runs, self.inline_envs, self._wave = {}, [], None
        self._stack.close()

    def _open(self, stack: ExitStack, starts: Mapping[int, Checkpoint | None]) -> None:
        setup, programs, first = self.setup, self.setup.programs, self.seeds[0]
        if isinstance(programs.training, FusedPrograms):
            programs.training.time_parts()
        envs, eval_envs, lends = self._open_envs(stack)
        lent, archive, progress = envs if lends else None, None, EvalProgress(setup.link)
        if setup.selfplay and envs:
            archive = self._checkpointers[first].archive(programs.train_spec.weights, starts[first])
            envs = seats = setup.selfplay.seat_env(envs, programs, first, archive)
        host = HostParts(setup.folder.path, self._open_goals(stack), setup.link.beat.pulse)
        self._wave = wave = stack.enter_context(closing(make_wave(programs, self.seeds, envs, host)))
        if setup.selfplay and isinstance(learner := wave.loops[0], HostLoop):
            seats.league.current = lambda: learner.acting_weights
        for loop, (seed, start) in zip(wave.loops, starts.items(), strict=True):
            score: Callable[..., Scores | None] = partial(_score, programs, eval_envs, seed, progress)
            if setup.selfplay and eval_envs:
                own = (
                    archive
                    if envs and archive
                    else self._checkpointers[seed].archive(programs.train_spec.weights, start)
                )
                score = setup.selfplay.evaluator(eval_envs, programs, seed, own, progress).score
            if (team := programs.train_spec.spec.team) and setup.settings.selfplay and programs.evaluator and eval_envs:
                sides = sides_of(policy_groups(setup.settings, setup.probe.spec), team)
                archive = self._checkpointers[seed].archive(programs.train_spec.weights, start)
                spec = setup.probe.eval_env.spec
                score = TeamRater(programs.evaluator, eval_envs, spec, seed, progress, sides, archive).score
            score = partial(_on_lent_envs, score, self.inline_envs) if lent else score
            parts = programs, loop, self._checkpointers[seed], setup.link, self.stopwatch
            run = SeedRun(*parts, score, progress, lent, setup.seconds_per_seed)
            if setup.settings.eval.video:
                run.film = partial(self._film, seed)
            with run.named_in_faults():
                run.begin(start)
            if start:
                trim_heap()  # The checkpoint's arrays have been copied and freed, and the plan has no room for both.
            self.runs[seed] = run

    def _film(self, seed: int) -> None:
        """A video that cannot be made does not end the run."""
        setup, run = self.setup, self.runs[seed]
        file = setup.folder.videos / f"seed-{seed}-step-{run.loop.position.steps:09d}.{setup.settings.eval.video}"
        try:
            file.parent.mkdir(exist_ok=True)
            setup.evaluations.evaluate(run, self.inline_envs, {"eval.episodes": 1}, video=file)
        except (SnugError, OSError) as error:
            setup.link.finding("video", "env", f"{file.name} was not recorded. {error}")

    def _open_goals(self, stack: ExitStack) -> GoalFunctions | None:
        """For hindsight replay. Workers step while the learner samples, so with them the trainer has a copy to ask."""
        setup, settings = self.setup, self.setup.settings
        if not (settings.replay and settings.replay.her and setup.probe.goals):
            return None
        number = settings.envs + extra_eval_envs(settings, setup.probe)
        envs = self.inline_envs or stack.enter_context(open_envs(settings, setup.code, [number], setup.link.beat))
        return GoalFunctions(envs[0], setup.probe.spec, setup.probe.goals)

    def _open_envs(self, stack: ExitStack) -> tuple[VectorEnv | None, VectorEnv | None, bool]:
        """The training envs unless they are JAX's, the evaluation envs, and whether those are the training envs."""
        setup, spec, beat = self.setup, self.setup.probe.spec, self.setup.link.beat
        settings, evaluator = setup.programs.train_spec.settings, setup.programs.evaluator
        if setup.probe.jax_env or (evaluator and evaluator.jax_envs):
            return None, evaluator.jax_envs if evaluator else None, False
        eval_spec = setup.probe.eval_env.spec
        if setup.programs.train_spec.fused or settings.algo.abilities.offline:  # Only evaluation has host envs.
            if not evaluator:
                return None, None, False
            played = stack.enter_context(open_envs(settings.for_evaluation(), setup.code, range(evaluator.envs), beat))
            return None, vector_env_over(played, eval_spec, beat, evaluator.envs), False
        extra, report_rounding = extra_eval_envs(settings, setup.probe), setup.worker_factory.report_rounding
        if setup.placements:
            served, eval_served = stack.enter_context(
                setup.worker_factory.vector_envs(spec, eval_spec, setup.placements)
            )
            served.rounded.listener = report_rounding
            # Actors are in the middle of later episodes anyway, and play them again after an evaluation.
            return served, eval_served, not extra and not settings.has_actors
        self.inline_envs = built = stack.enter_context(open_envs(settings, setup.code, range(settings.envs), beat))
        numbers = range(settings.envs, settings.envs + min(extra, evaluator.envs if evaluator else 0))
        spare = stack.enter_context(open_envs(settings.for_evaluation(), setup.code, numbers, beat, built))
        envs = vector_env_over(built, spec, beat, settings.envs)
        envs.rounded.listener = report_rounding
        return (
            envs,
            vector_env_over(spare or built, eval_spec, beat, evaluator.envs) if evaluator else None,
            not extra,
        )


def _score(
    programs: Programs, envs: VectorEnv | None, seed: int, stopping: Callable[[], bool], weights: Any, _: Position
) -> Scores | None:
    assert programs.evaluator is not None and envs is not None
    return programs.evaluator.score(weights, envs, seed, stopping)


def _on_lent_envs(score: Callable[..., Scores | None], envs: Sequence[HostEnv], *arguments: Any) -> Scores | None:
    with keeping_state(envs):
        return score(*arguments)
