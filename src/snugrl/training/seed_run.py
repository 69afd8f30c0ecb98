"""Decides when one seed checkpoints, evaluates and logs.

All that is counted in steps happens at the end of the first round at or past its step, so it does not depend on
timing. Checkpoints by the clock or for a signal can fall inside a round. So can an evaluation that borrows the only
env: it waits for the episode's end, where borrowing costs training nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import perf_counter
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from snugrl.envs.step import Episode
from snugrl.envs.vector.base import VectorEnv
from snugrl.envs.vector.journal import EnvCall
from snugrl.envs.vector.state import NOT_REPLAYED
from snugrl.errors import FaultError, InputError, SnugError
from snugrl.runs.checkpoints import Checkpoint
from snugrl.runs.events import Link, Progress
from snugrl.runs.policy import Policy
from snugrl.runs.summary import seed_result
from snugrl.training.callbacks import episode_record
from snugrl.training.checkpointer import Checkpointer, LastHealthy, diverged
from snugrl.training.data_checks import DataChecks
from snugrl.training.evaluation import EvalProgress, Scores, eval_result
from snugrl.training.host_loop import HostLoop
from snugrl.training.learning_checks import LearningChecks
from snugrl.training.loop import Loop, Position
from snugrl.training.offline_loop import OfflineLoop
from snugrl.training.programs import Programs
from snugrl.training.ranking import missing_scores, rule_met, score_of, with_score
from snugrl.training.steering import LiveHyperparameters, checked_state
from snugrl.training.stopping import Stopping
from snugrl.training.waves import Chunk, Outcome

_CHUNK_SECONDS = 0.25
_CHECKPOINT_SECONDS = 180.0
_EPISODES_EVERY = 128  # Steps. Callbacks get episodes at fixed steps, so that what they do does not depend on timing.


class _Due(NamedTuple):
    """The steps of the next checkpoint, evaluation, row of metrics, and episodes for the callbacks."""

    checkpoint: float
    evaluation: float
    log: float
    episodes: float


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
        score: Evaluates weights, or with None for them random play. It gives None if it is asked to stop first.
        lent: The training envs, if `score` plays on them too.
        seconds: This seed's share of `stop.time`.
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
        seconds: float = math.inf,
    ) -> None:
        self._programs, self._train_spec, self._evaluator = programs, programs.train_spec, programs.evaluator
        self._settings = programs.train_spec.settings
        self.loop, self._checkpointer, self._link, self._score, self._lent = loop, checkpointer, link, score, lent
        self._stopwatch, self._eval_progress = stopwatch, eval_progress
        self.stopping = Stopping(self._settings, loop, checkpointer, seconds)
        self.seed, self.hooks = checkpointer.seed, checkpointer.hooks
        self.film: Callable[[], None] = lambda: None
        """Records the current policy, for `eval.video`."""
        self._steered = bool(self.hooks) or any(rule is not None for _, rule in self._settings.stop)
        """Whether evaluating and logging can change what is trained next."""
        self._edited = False
        """Whether its user has changed it since it last learned."""
        self._saved_by_hook = False
        self._said: set[str] = set()
        self.envs_lent = False
        """Whether an evaluation, or the owner of a live env, has left the training envs in other episodes."""
        self._finished, self._assignments = False, 0
        self._scores: Scores | None = None
        self._intact = True
        """Whether the loop stands at a state that may be saved."""
        self._last_finite_tick = 0
        """The last tick whose weights are known to have given finite losses."""
        self._saved_at = self._shown_at = perf_counter()

    @contextmanager
    def named_in_faults(self) -> Iterator[None]:
        try:
            yield
        except FaultError as error:
            steps = self.loop.position.steps + (self.loop.rollback.steps_past if self.loop.rollback else 0)
            error.args = (f"Seed {self.seed}, after {steps:,} steps: {error}",)
            raise

    def begin(self, start: Checkpoint | None) -> None:
        self._checkpointer.begin(self.loop, self._train_spec, start)
        progress = self._checkpointer.progress
        self._hyperparameters = LiveHyperparameters(self._train_spec, progress.changes)
        self.stopping.forget_other_rules()
        self._data = DataChecks(self._programs, self.loop, self._link, self.seed, self._checkpointer.folder.path)
        where = self._link, self.seed, self.loop.position.steps
        self._learning = LearningChecks(self._settings, self._train_spec.spec, *where, progress.learning)
        progress.learning = vars(self._learning.evidence)
        self._finished = bool(seed_result(self._checkpointer.folder, self._settings, self.seed))
        self._saved_at = perf_counter()

    @property
    def version(self) -> object:
        """Changes whenever the weights may have."""
        return self.loop.position, self._assignments

    @property
    def reports_success(self) -> bool:
        return self._checkpointer.log.totals.reports_success

    def prepare_to_learn(self) -> None:
        """Takes in what was done to an Agent since it last learned. One that has stopped early goes on."""
        self._take_envs_back()
        if self.stopping.go_on():
            self._finished = False
        if self._edited:  # After a fault, training goes back to the last checkpoint.
            self.save_now()

    def next_chunk(self) -> Chunk:
        """How far the loop may go next."""
        settings, steps, due = self._settings, self.loop.position.steps, self._due()
        self._take_envs_back()
        if settings.checkpoint_every is None and perf_counter() - self._saved_at > _CHECKPOINT_SECONDS:
            self.save()
        # A round adds at most one step a row, so this many never run past what is due next.
        rows = self._train_spec.schedule.ticks * settings.envs
        rounds = 1 if self.stopping.imminent else max(1, int(min(self.stopping.goal, *due) - steps) // rows)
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
        self._count(outcome)
        for name, value in loop.metrics().items():
            if not math.isfinite(value):
                raise diverged(name)
        self._data.check()
        self._intact, self._last_finite_tick = True, loop.position.ticks - self._train_spec.schedule.ticks
        if self._count_time() - self._shown_at > _CHUNK_SECONDS / 2:
            self._show("training")

    def checkpoint_evaluate_and_log(self) -> bool:
        """Does whichever of these is due. True once the seed has reached its goal."""
        checkpointer, progress, due = self._checkpointer, self._checkpointer.progress, self._due()
        steps, between_rounds = self.loop.position.steps, self.loop.between_rounds
        every = self._settings.checkpoint_every
        self.stopping.check()
        # The checkpoint comes first, so that a fault while evaluating loses no training.
        marks = [steps - steps % every] if every and between_rounds and steps >= due.checkpoint else []
        if marks := marks + self._final_marks():
            progress.saved_step = steps
            self.save(marks, provisional=self._steered)
        envs_free = self._lent.current.last.all() if self._lent else between_rounds
        evaluates, logs = envs_free and steps >= due.evaluation, between_rounds and steps >= due.log
        if evaluates or logs or self._ending or (between_rounds and steps >= due.episodes):
            self._hand_over_episodes()
        if (evaluates or logs or self._ending) and not self._evaluate_and_log(evaluates=evaluates):
            return False
        if self._ending:
            progress.saved_step = steps
        if checkpointer.outdated and (marks or self._ending or self._saved_by_hook):
            self._saved_by_hook = False
            self.save(marks + self._final_marks())
        if self._ending:
            self._finished = True
            checkpointer.write_result(steps, self._latest_scores())
            self._show("finished")
            return True
        if checkpointer.until and self._rounds_to(checkpointer.until) <= 0:
            self.save()
            return True
        return between_rounds and steps >= self.stopping.goal

    def save(self, marks: Sequence[int] = (), *, provisional: bool = False) -> None:
        """Writes a checkpoint. `marks` are the round step numbers that it also answers to."""
        began = self._count_time()
        self._checkpointer.save(self._programs, self.loop, marks, provisional=provisional)
        self._edited = False
        self._saved_at = self._count_time(logging_since=began)

    def save_now(self) -> None:
        """Writes a checkpoint for a callback, or between two calls of `learn`, whose time is not the run's."""
        if self.hooks.running:
            self._checkpointer.outdated = self._saved_by_hook = True
            self.save(provisional=True)
            return
        self._stopwatch.lap()
        self.save([self.stopping.goal] if self.loop.position.steps >= self.stopping.goal else ())

    def rescue(self, fault: SnugError, *, restarting: bool) -> bool:
        """Saves the last healthy state if the loop still has it, and otherwise notes where it lay."""
        loop, source = self.loop, fault.source if isinstance(fault, FaultError) else "env"
        # A callback that fails gets its row again only if the restart goes back to before it.
        if not isinstance(fault, FaultError | InputError) or (source == "callback" and restarting):
            return False
        if isinstance(fault, FaultError) and fault.code == "learner_crash":  # It has taken its part of the state along.
            return False
        rollback, finite = loop.rollback, all(map(math.isfinite, loop.metrics().values()))
        if source != "learner" and rollback and rollback.episodes is None:
            self._checkpointer.last_healthy = LastHealthy(rollback.ticks, diverged=False)
            return False
        if source != "learner" and finite:
            if not (self._intact or rollback):
                return False
            self._count(rollback.episodes or [] if rollback else [])
            self._checkpointer.keep_last_callback_state()
            with suppress(FaultError):  # The weights have diverged too.
                self.save(provisional=self._steered)
                return True
        self._checkpointer.last_healthy = LastHealthy(self._last_finite_tick, diverged=True)
        return False

    def copy_state(self) -> Any:
        """The loop's own arrays are overwritten by its next update."""
        return jax.tree.map(jnp.array, self.loop.state)

    def replace_state(self, state: Any) -> None:
        self.loop.set_state(checked_state(state, self._train_spec.state))
        self._checkpointer.state_replaced, self._finished = True, False
        self._assignments += 1
        self._mark_edited()

    def set_hyperparameters(self, changes: Mapping[str, Any]) -> None:
        self._hyperparameters.change(changes)
        self.loop.set_hyperparameters(self._hyperparameters.table)
        self._mark_edited()

    def call_envs(self, call: EnvCall) -> list[Any]:
        self._take_envs_back()
        if not call.stored():
            self._report_once(
                "inexact_resume",
                f"The arguments of {call.method} are not plain data, so the call cannot be made again. "
                "A resume or a new worker keeps its effect only if the env's state_dict holds that.",
            )
        try:
            return self.loop.call_envs(call)
        finally:
            self._mark_edited()

    def policy(self, like: Policy | None) -> Policy:
        """With a copy of the current weights. It shares the compiled functions of `like`."""
        train_spec, steps = self._train_spec, self.loop.position.steps
        weights = jax.tree.map(jnp.array, train_spec.algorithm.weights(self.loop.state))
        if like:
            return like._with_weights(weights, steps)
        parts = self._settings, train_spec.code, train_spec.spec, train_spec.algorithm
        return Policy(*parts, weights, self.seed, steps)

    @property
    def _ending(self) -> bool:
        return self.stopping.has_ended and self.loop.between_rounds and not self._finished

    def _final_marks(self) -> list[int]:
        return [min(self.stopping.total_steps, self.loop.position.steps)] if self._ending else []

    def _mark_edited(self) -> None:
        self._checkpointer.outdated = True
        self._edited |= not self.hooks.running

    def _take_envs_back(self) -> None:
        if self.envs_lent and isinstance(self.loop, HostLoop) and (lost := self.loop.replay_episodes()):
            where = f"At step {self.loop.position.steps:,}, the episodes of envs {lost}"
            self._link.finding("inexact_resume", "env", f"{where} {NOT_REPLAYED}")
        self.envs_lent = False

    def _count(self, episodes: Sequence[Episode]) -> None:
        self._checkpointer.log.count(episodes)
        self._learning.count(episodes)
        if self.hooks.wants_episodes:
            roster = self._checkpointer.log.roster
            self._checkpointer.progress.pending_episodes += (episode_record(each, roster) for each in episodes)

    def _hand_over_episodes(self) -> None:
        progress, began = self._checkpointer.progress, perf_counter()

        def episodes() -> Iterator[dict[str, Any]]:
            while progress.pending_episodes:
                yield progress.pending_episodes[0]
                del progress.pending_episodes[0]  # Only now, so that one at which a callback fails comes again.

        if self.hooks.wants_episodes or progress.pending_episodes:
            self.hooks.call("on_episode", episodes())
            progress.episodes_step = self.loop.position.steps
            self._count_time(logging_since=began)

    def _evaluate_and_log(self, *, evaluates: bool) -> bool:
        """Writes a row, after an evaluation if one is due or the seed ends here. False if a signal came first."""
        log, (_, steps, updates) = self._checkpointer.log, self.loop.position
        evaluates = bool(self._evaluator) and (evaluates or self._ending)
        with self._checkpointer.handling_row():
            if evaluates and not self._evaluate():
                return False
            began, scores = perf_counter(), self._latest_scores() if evaluates else {}
            metrics = {"updates": updates, **self._hyperparameters.as_metrics(steps), **self.loop.metrics(), **scores}
            metrics |= self.loop.held_out_metrics() if isinstance(self.loop, OfflineLoop) else {}
            self._learning.check_metrics(steps, metrics)
            row = self.hooks.edited(log.next_row(steps, self._checkpointer.progress.time, metrics))
            if self._evaluator and self._ending and not evaluates:  # A callback has stopped it on seeing this row.
                self._count_time(logging_since=began)
                if not self._evaluate():
                    return False
                began, row = perf_counter(), row | self._latest_scores()
        self.loop.metrics(reset=True)
        self._checkpointer.outdated |= self._steered
        log.write(row)
        self._count_time(logging_since=began)
        return True

    def _due(self) -> _Due:
        settings, progress = self._settings, self._checkpointer.progress
        return _Due(
            _next_multiple(settings.checkpoint_every, progress.saved_step),
            _next_multiple(settings.eval.every if self._evaluator else None, progress.evaluated_step),
            _next_multiple(settings.log_every, self._checkpointer.log.totals.logged_step),
            _next_multiple(_EPISODES_EVERY if self.hooks.wants_episodes else None, progress.episodes_step),
        )

    def _rounds_to(self, until: LastHealthy) -> int:
        ticks = self._train_spec.schedule.ticks
        return until.ticks // ticks - self.loop.position.ticks // ticks

    def _evaluate(self) -> bool:
        assert self._evaluator is not None
        progress, weights = self._checkpointer.progress, self._train_spec.algorithm.weights(self.loop.state)
        self._count_time()
        self._show("evaluating")
        self._eval_progress.begin(self.seed)
        self.envs_lent |= self._lent is not None
        same_env = self._settings.eval.env in (None, self._settings.env)
        if scores := self._score(weights, self.loop.position):
            self._scores = scores = scores._replace(reports_success=self.reports_success and same_env)
            progress.evaluated_step = self.loop.position.steps
            self._rank(weights, scores)
            self._learning.check_evaluation(
                progress.evaluated_step, scores, partial(self._score, None, self.loop.position)
            )
            self.film()
            entry = scores.of_seed(self.seed, progress.evaluated_step)
            self.hooks.call("on_evaluation", [eval_result([entry])])
            if self._ending and scores.cut:
                self._link.note(self._evaluator.cut_note(scores))
        progress.seconds["evaluation"] = progress.seconds.get("evaluation", 0.0) + self._stopwatch.lap()
        return scores is not None

    def _rank(self, weights: Any, scores: Scores) -> None:
        """Keeps the best policy, and applies the stop rules."""
        settings, progress, metrics = self._settings, self._checkpointer.progress, scores.as_metrics()
        if (score := score_of(metrics, settings.eval.best_by)) is not None:
            self._checkpointer.keep_if_best(self.loop, weights, score, scores.mean)
        progress.history = with_score(progress.history, score, settings)
        if rule := rule_met(settings.stop, metrics, progress.history):
            self.stopping.stop(rule)
        for message in missing_scores(settings, metrics):
            self._report_once("missing_score", message)

    def _report_once(self, kind: str, message: str) -> None:
        if (cause := message.partition(",")[0]) not in self._said:
            self._said.add(cause)
            self._link.finding(kind, "env", message)

    def _latest_scores(self) -> dict[str, Any]:
        return self._scores.as_metrics() if self._scores else {"eval_return": None}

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
            self.stopping.total_steps,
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
