"""Decides when one seed checkpoints, evaluates, logs and stops.

All that is counted in steps happens at the end of the first round at or past its step, so it does not depend on
timing. Checkpoints by the clock or for a signal can fall inside a round. So can an evaluation that borrows the only
env: it waits for the episode's end, where borrowing costs training nothing.
"""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from snugrl.algorithms.common.diagnostics import has_diagnostics, require_no_rivals, spike_messages
from snugrl.compiling import named_arrays
from snugrl.config.units import format_size
from snugrl.envs.vector.base import VectorEnv
from snugrl.envs.vector.state import NOT_REPLAYED
from snugrl.errors import FaultError, InputError, SnugError
from snugrl.runs.checkpoints import Checkpoint
from snugrl.runs.events import Link, Progress
from snugrl.runs.policy import Policy
from snugrl.runs.summary import seed_result
from snugrl.training.checkpointer import Checkpointer, LastHealthy, diverged
from snugrl.training.evaluation import EvalProgress, Scores
from snugrl.training.host_loop import HostLoop
from snugrl.training.loop import Loop, Position
from snugrl.training.programs import Programs
from snugrl.training.waves import Chunk, Outcome

_CHUNK_SECONDS = 0.25
_CHECKPOINT_SECONDS = 180.0


class _Due(NamedTuple):
    """The steps of the next checkpoint, evaluation and row of metrics."""

    checkpoint: float
    evaluation: float
    log: float


class Stopwatch:
    """A clock that the seeds of a wave share, so that each second goes to one of them."""

    def __init__(self) -> None:
        self._since = perf_counter()

    def lap(self) -> float:
        before, self._since = self._since, perf_counter()
        return self._since - before


class SeedRun:
    """One seed's training loop, with its checkpoints, evaluations and metrics.

    Args:
        score: Evaluates weights. It gives None if it is asked to stop first.
        lent: The training envs, if `score` plays on them too.
    """

    def __init__(
        self,
        programs: Programs,
        loop: Loop,
        checkpointer: Checkpointer,
        link: Link,
        stopwatch: Stopwatch,
        score: Callable[[Any, Position], Scores | None],
        eval_progress: EvalProgress,
        lent: VectorEnv | None = None,
    ) -> None:
        self._programs, self._train_spec, self._evaluator = programs, programs.train_spec, programs.evaluator
        self._settings = programs.train_spec.settings
        self.loop, self._checkpointer, self._link, self._score, self._lent = loop, checkpointer, link, score, lent
        self._stopwatch, self._eval_progress = stopwatch, eval_progress
        self.total_steps = self._goal = self._settings.steps
        """Where the run finishes, with a checkpoint and an evaluation. It may pause earlier, at its goal."""
        self.envs_lent = False
        """Whether an evaluation, or the owner of a live env, has left the training envs in other episodes."""
        self._finished, self._assignments = False, 0
        self._scores: Scores | None = None
        self._spills = programs.storage_mode.storage == "disk"
        self._intact = True
        """Whether the loop stands at a state that may be saved."""
        self._last_finite_tick = 0
        """The last tick whose weights are known to have given finite losses."""
        self._checks_data = has_diagnostics(programs.train_spec.state)
        self._spikes: set[str] = set()
        """The reward and the leaves in which a spike has been reported."""
        self._saved_at = self._shown_at = perf_counter()

    @contextmanager
    def named_in_faults(self) -> Iterator[None]:
        try:
            yield
        except FaultError as error:
            steps = self.loop.position.steps + (self.loop.rollback.steps_past if self.loop.rollback else 0)
            error.args = (f"Seed {self._checkpointer.seed}, after {steps:,} steps: {error}",)
            raise

    def begin(self, start: Checkpoint | None) -> None:
        self._checkpointer.begin(self.loop, self._train_spec.layout, start)
        self._spikes = set(spike_messages(self.loop.state))
        self._finished = bool(seed_result(self._checkpointer.folder, self._settings, self._checkpointer.seed))
        self._saved_at = perf_counter()

    @property
    def version(self) -> object:
        """Changes whenever the weights may have."""
        return self.loop.position, self._assignments

    def goal_after(self, steps: int | None) -> tuple[int, int]:
        """The step that is `steps` further on, and the sum of the steps that have then been asked for.

        Each call ends a little past its goal, at the end of a round. Calls that add up to the total still end there.
        """
        if steps is None:
            return self.total_steps, self.total_steps
        done = self.loop.position.steps
        requested = min(self._checkpointer.progress.requested_steps or done, done) + steps
        if requested > self.total_steps:
            return done + steps, done + steps
        return min(done + steps, self.total_steps), requested

    def aim_at(self, goal: int, requested: int) -> None:
        self._goal, self.total_steps = goal, max(goal, self.total_steps)
        self._checkpointer.progress.requested_steps = requested

    def prepare_to_learn(self) -> None:
        """Takes in what was done to an Agent since it last learned."""
        if self.envs_lent and isinstance(self.loop, HostLoop) and (lost := self.loop.replay_episodes()):
            where = f"At step {self.loop.position.steps:,}, the episodes of envs {lost}"
            self._link.finding("inexact_resume", "env", f"{where} {NOT_REPLAYED}")
        self.envs_lent = False
        if self._checkpointer.state_replaced:  # After a fault, training goes back to the last checkpoint.
            self.save_now()

    def next_chunk(self) -> Chunk:
        """How far the loop may go next."""
        settings, steps, due = self._settings, self.loop.position.steps, self._due()
        if settings.checkpoint_every is None and perf_counter() - self._saved_at > _CHECKPOINT_SECONDS:
            self.save()
        # A round adds at most one step a row, so this many never run past what is due next.
        rows = self._train_spec.schedule.ticks * settings.envs
        rounds = max(1, int(min(self._goal, *due) - steps) // rows)
        if until := self._checkpointer.until:
            rounds = min(rounds, self._rounds_to(until))
        # With no time the host loop makes one tick, so an episode's end that an evaluation waits for is not missed.
        waits_for_episode = self._lent is not None and due.evaluation - steps < rows
        return Chunk(rounds, 0.0 if waits_for_episode else _CHUNK_SECONDS)

    def record(self, outcome: Outcome, seconds: float) -> None:
        """Counts a chunk's episodes and checks its losses. `seconds` are this seed's share of the wave's."""
        loop, self._intact, self._finished = self.loop, False, False
        self._checkpointer.progress.time += seconds
        if isinstance(outcome, SnugError):
            raise outcome
        self._checkpointer.log.count(outcome)
        for name, value in loop.metrics().items():
            if not math.isfinite(value):
                raise diverged(name)
        if self._checks_data:
            self._check_data()
        self._intact, self._last_finite_tick = True, loop.position.ticks - self._train_spec.schedule.ticks
        if not self._spills and loop.replay_usage.spilled_bytes:
            self._spills = True
            self._warn_of_spilling()
        if self._count_time() - self._shown_at > _CHUNK_SECONDS / 2:
            self._show("training")

    def checkpoint_evaluate_and_log(self) -> bool:
        """Does whichever of these is due. True once the seed has reached its goal."""
        settings, checkpointer, due = self._settings, self._checkpointer, self._due()
        _, steps, updates = self.loop.position
        between_rounds = self.loop.between_rounds
        envs_free = self._lent.current.last.all() if self._lent else between_rounds
        final = between_rounds and steps >= self.total_steps and not self._finished
        # The checkpoint comes first, so that a fault while evaluating loses no training.
        marks = [self.total_steps] if final else []
        if between_rounds and steps >= due.checkpoint and settings.checkpoint_every:
            marks.insert(0, steps - steps % settings.checkpoint_every)
        if marks:
            checkpointer.progress.saved_step = steps
            self.save(marks)
        scores: dict[str, Any] = {}
        if self._evaluator and (final or (envs_free and steps >= due.evaluation)):
            if not self._evaluate(final=final):
                return False
            scores = self._latest_scores()
        if final or scores or (between_rounds and steps >= due.log):
            began, metrics = perf_counter(), {"updates": updates, **self.loop.metrics(reset=True), **scores}
            checkpointer.log.write(steps, checkpointer.progress.time, metrics)
            self._count_time(logging_since=began)
        if final:
            self._finished = True
            checkpointer.write_result(steps, self._latest_scores())
            self._show("finished")
        elif checkpointer.until and self._rounds_to(checkpointer.until) <= 0:
            self.save()
            return True
        return between_rounds and steps >= self._goal

    def save(self, marks: Sequence[int] = ()) -> None:
        """Writes a checkpoint. `marks` are the round step numbers that it also answers to."""
        began = self._count_time()
        self._checkpointer.save(self._programs, self.loop, marks)
        self._saved_at = self._count_time(logging_since=began)

    def save_now(self) -> None:
        """Writes a checkpoint between two calls of `learn`, whose time is not the run's."""
        self._stopwatch.lap()
        self.save([self._goal] if self.loop.position.steps >= self._goal else ())

    def rescue(self, fault: SnugError, *, restarting: bool) -> bool:
        """Saves the last healthy state if the loop still has it, and otherwise notes where it lay."""
        loop, source = self.loop, fault.source if isinstance(fault, FaultError) else "env"
        # A callback that fails gets its row again only if the restart goes back to before it.
        if not isinstance(fault, FaultError | InputError) or (source == "callback" and restarting):
            return False
        rollback, finite = loop.rollback, all(map(math.isfinite, loop.metrics().values()))
        if source != "learner" and rollback and rollback.episodes is None:
            self._checkpointer.last_healthy = LastHealthy(rollback.ticks, diverged=False)
            return False
        if source != "learner" and finite:
            if not (self._intact or rollback):
                return False
            self._checkpointer.log.count(rollback.episodes or [] if rollback else [])
            with suppress(FaultError):  # The weights have diverged too.
                self.save()
                return True
        self._checkpointer.last_healthy = LastHealthy(self._last_finite_tick, diverged=True)
        return False

    def copy_state(self) -> Any:
        """The loop's own arrays are overwritten by its next update."""
        return jax.tree.map(jnp.array, self.loop.state)

    def replace_state(self, state: Any) -> None:
        like = self._train_spec.state
        structure: object = jax.tree.structure(like)
        if structure != jax.tree.structure(state):
            message = "The new state has another structure. Start from agent.state, and change its leaves."
            raise InputError(message, code="bad_state")
        for (path, old), new in zip(jax.tree.leaves_with_path(like), jax.tree.leaves(state), strict=True):
            if jnp.shape(new) != old.shape:
                message = f"state{jax.tree_util.keystr(path)} has shape {jnp.shape(new)}. Give it shape {old.shape}."
                raise InputError(message, code="bad_state")
        state = jax.tree.map(lambda old, new: jnp.array(new, old.dtype), like, state)
        if bad := [name for name, array in named_arrays(state).items() if not jnp.isfinite(array).all()]:
            raise InputError(f"The new state has NaN or infinity in {bad[0]}. Give finite values.", code="bad_state")
        self.loop.set_state(state)
        self._checkpointer.state_replaced, self._finished = True, False
        self._assignments += 1

    def policy(self, like: Policy | None) -> Policy:
        """With a copy of the current weights. It shares the compiled functions of `like`."""
        train_spec, steps = self._train_spec, self.loop.position.steps
        weights = jax.tree.map(jnp.array, train_spec.algorithm.weights(self.loop.state))
        if like:
            return like._with_weights(weights, steps)
        return Policy(self._settings, train_spec.spec, train_spec.algorithm, weights, self._checkpointer.seed, steps)

    def _due(self) -> _Due:
        settings, progress = self._settings, self._checkpointer.progress
        return _Due(
            _next_multiple(settings.checkpoint_every, progress.saved_step),
            _next_multiple(settings.eval.every if self._evaluator else None, progress.evaluated_step),
            _next_multiple(settings.log_every, self._checkpointer.log.totals.logged_step),
        )

    def _rounds_to(self, until: LastHealthy) -> int:
        ticks = self._train_spec.schedule.ticks
        return until.ticks // ticks - self.loop.position.ticks // ticks

    def _evaluate(self, *, final: bool) -> bool:
        assert self._evaluator is not None
        checkpointer, progress = self._checkpointer, self._checkpointer.progress
        self._count_time()
        self._show("evaluating")
        weights = self._train_spec.algorithm.weights(self.loop.state)
        self._eval_progress.begin(checkpointer.seed)
        self.envs_lent |= final and self._lent is not None
        scores = self._score(weights, self.loop.position)
        if scores is not None:
            self._scores, progress.evaluated_step = scores, self.loop.position.steps
            checkpointer.keep_if_best(self.loop, weights, scores.mean)
            if final and scores.cut:
                self._link.note(self._evaluator.cut_note(scores))
        progress.seconds["evaluation"] = progress.seconds.get("evaluation", 0.0) + self._stopwatch.lap()
        return scores is not None

    def _latest_scores(self) -> dict[str, Any]:
        if self._scores is None:
            return {"eval_return": None}
        wins = self._scores.win_rate
        return {"eval_return": self._scores.mean, **self._scores.more} | ({} if wins is None else {"win_rate": wins})

    def _check_data(self) -> None:
        state = self.loop.state
        require_no_rivals(state, self._train_spec.spec, self._settings.algo.name)
        for name, message in spike_messages(state).items():
            if name not in self._spikes:
                self._spikes.add(name)
                where = f"Seed {self._checkpointer.seed}, by step {self.loop.position.steps:,}"
                self._link.finding("spike", "env", f"{where}: {message}")

    def _warn_of_spilling(self) -> None:
        most, free = self._train_spec.layout.total_bytes, shutil.disk_usage(self._checkpointer.folder.path).free
        message = (
            "The replay buffer takes more than the env's first steps suggested, so its oldest part now spills to the "
            "disk, where it may pass the plan. At the very most, the spill and each checkpoint take "
            f"{format_size(most)}; {format_size(free)} is free."
        )
        self._link.finding("spill", "env", message)

    def _count_time(self, logging_since: float | None = None) -> float:
        """Moves the time since the last call into the seed's totals, and gives the present."""
        progress, now = self._checkpointer.progress, perf_counter()
        progress.time += self._stopwatch.lap()
        parts = {**self.loop.seconds, "logging": now - logging_since if logging_since else 0.0}
        for part, seconds in parts.items():
            progress.seconds[part] = progress.seconds.get(part, 0.0) + seconds
        self.loop.seconds = dict.fromkeys(self.loop.seconds, 0.0)
        return now

    def _show(self, phase: Literal["training", "evaluating", "finished"]) -> None:
        checkpointer, usage, self._shown_at = self._checkpointer, self.loop.replay_usage, perf_counter()
        event = Progress(
            phase,
            checkpointer.seed,
            self.loop.position.steps,
            self.total_steps,
            checkpointer.progress.time,
            checkpointer.log.totals.recent_return,
            self._latest_scores(),
            checkpointer.progress.seconds,
            self.loop.position.ticks,
            usage.bytes - usage.spilled_bytes,
        )
        self._link.emit(event)


def _next_multiple(every: int | None, after: int) -> float:
    return math.inf if every is None else (after // every + 1) * every
