"""The host loop: steps a vector env, and calls the compiled `act` and `update` in between."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from snugrl.algorithms.common import counters as count
from snugrl.compiling import zero_copy
from snugrl.envs.goals import GoalFunctions
from snugrl.envs.script import Script, marked_as_failed
from snugrl.envs.step import Arrays, Episode, add_prefix, strip_prefix
from snugrl.envs.vector.base import VectorEnv, step_envs
from snugrl.envs.vector.journal import EnvCall
from snugrl.errors import FaultError, SnugError
from snugrl.replay.dataset_store import DatasetStore
from snugrl.replay.host_store import HostStore
from snugrl.replay.shards import Shard
from snugrl.training.buffers import ReplaySampler, RolloutBuffer
from snugrl.training.host_learner import HostLearner, HostPrograms
from snugrl.training.loop import Position, ReplayUsage, Rollback
from snugrl.training.rollback import envs_marker, roll_back_envs
from snugrl.training.row_queue import RowQueue
from snugrl.training.train_spec import TrainSpec


def host_action(action: Arrays, step: int, of: str, first_env: int = 0) -> Arrays:
    """A policy's action as NumPy arrays, if it is finite. `step` and `of` say when it was chosen."""
    action = {name: np.asarray(array) for name, array in action.items()}
    if Script.failure and marked_as_failed(action).any():
        raise Script.failure
    if "continuous" in action and not np.isfinite(action["continuous"]).all():
        env = first_env + np.argwhere(~np.isfinite(action["continuous"]))[0, 0]
        message = (
            f"The policy gave env {env} a NaN or infinite action at step {step:,} of {of}. "
            "Lower algo.lr, or set algo.normalize_obs=true."
        )
        raise FaultError(message, kind="nonfinite", source="learner")
    return action


class HostLoop(HostLearner):
    """Trains one seed on envs that step outside JAX, or whose replay buffer is on the host."""

    def __init__(
        self,
        train_spec: TrainSpec,
        programs: HostPrograms,
        envs: VectorEnv,
        seed: int,
        store: HostStore | None,
        data: DatasetStore | None = None,
        goals: GoalFunctions | None = None,
    ) -> None:
        super().__init__(train_spec, programs, seed)
        self._envs, self._step = envs, zero_copy(envs.current)
        if store and programs.draws:
            self._buffer = ReplaySampler(train_spec, envs.current, store, self._draw_ahead, data, goals)
        else:
            self._buffer = RolloutBuffer(train_spec, envs.current)
        self._seconds_per_tick, self._seconds_per_step = math.inf, 0.0
        self._unfinished: Arrays = {}
        """The action of a tick whose row is stored and learned from, but which the envs have yet to make."""
        self._envs_before: Arrays | None = None

    @property
    def position(self) -> Position:
        ticks = int(self._counts[count.TICKS]) - bool(self._unfinished)
        return Position(ticks, self._envs.steps, int(self._counts[count.UPDATES]))

    @property
    def between_rounds(self) -> bool:
        return not self._unfinished and self.position.ticks % self._train_spec.schedule.ticks == 0

    def call_envs(self, call: EnvCall) -> list[Any]:
        return self._envs.call(call)

    @property
    def replay_usage(self) -> ReplayUsage:
        return self._buffer.replay_usage

    def start(self, edit: Callable[[Any], Any] | None = None) -> None:
        self._start_learner(edit)
        self._envs.start(self._seed, "env")

    def advance(self, rounds: int, seconds: float) -> list[Episode]:
        envs, counts, words, spent = self._envs, self._counts, self._words, self.seconds
        act: Callable[..., Any] = envs.act if isinstance(envs, RowQueue) else self._programs.act.run
        add, schedule = self._buffer.add, self._train_spec.schedule
        end = (self.position.ticks // schedule.ticks + rounds) * schedule.ticks
        mark = envs_marker(envs, self._seconds_per_tick)
        if self._unfinished:
            self._finish_tick(mark())
            end = end if seconds else 0
        first = ticks = int(counts[count.TICKS])
        began = now = perf_counter()
        envs.seconds.update(dict.fromkeys(envs.seconds, 0.0))
        deadline = now + seconds
        weights, table = self.acting_weights, self._table
        off_policy, last = isinstance(self._buffer, ReplaySampler), envs.current.last
        while ticks < end:
            carry, action, extras = act(weights, self._carry, self._step, words, table)
            action = host_action(action, envs.steps, "the run")
            acted = perf_counter()
            add(self._carry, action, extras)
            self._carry = carry
            stored = perf_counter()
            before = mark()
            envs.step_async(action)
            counts[count.TICKS] = ticks = ticks + 1
            due = ticks % schedule.ticks == 0 and ticks // schedule.ticks > schedule.idle_rounds
            learning = 0.0
            if due and off_policy:
                # Off-policy updates have no use yet for the step that is under way, so they need not wait for it.
                counts[count.STEPS] = envs.steps + len(last) - np.count_nonzero(last)
                learning = self._start_updates(self._seconds_per_step)
            try:
                lost = envs.step_wait()
            except SnugError:
                self._finish_update()
                self._roll_back(action, before)
                raise
            if learning:
                self._seconds_per_step = perf_counter() - stored - learning
                learning += self._finish_update()
            if lost:
                self._buffer.end_episodes(lost)
            counts[count.STEPS] = envs.steps
            spent["inference"] += acted - now
            spent["replay"] += stored - acted
            now = perf_counter()
            spent["env"] += now - stored - learning
            if due:
                now += 0.0 if off_policy else self._learn()
                weights = self.acting_weights
            if now > deadline:
                break
        if ticks > first:
            self._seconds_per_tick = (now - began) / (ticks - first)
        for part, seconds in envs.seconds.items():
            spent[part] += seconds
            spent["env"] -= seconds * (part != "saved")
        finished, envs.finished = envs.finished, []
        return finished

    def snapshot(self) -> Arrays:
        envs = add_prefix("pool", self._envs_before or self._envs.snapshot())
        return self._learner_snapshot() | envs | add_prefix("unfinished", self._unfinished)

    def shards(self, since: int) -> Iterator[Shard]:
        return self._buffer.shards(since)

    def restore(self, saved: Arrays, shards: Iterable[Shard]) -> list[int]:
        self._restore_learner(saved)
        self._buffer.refill(shards, int(self._counts[count.TICKS]))
        self._unfinished = strip_prefix("unfinished", saved)
        return self._restore_envs(strip_prefix("pool", saved))

    def replay_episodes(self) -> list[int]:
        """Puts the envs back where training left them. Gives those whose episodes could not be reproduced."""
        return self._restore_envs({name: np.array(array) for name, array in self._envs.snapshot().items()})

    def _restore_envs(self, saved: Arrays) -> list[int]:
        lost = self._envs.restore(self._seed, saved)
        if lost and self._unfinished:
            self._buffer.end_episodes(lost)
        return lost

    def _roll_back(self, action: Arrays, before: Any) -> None:
        ticks, episodes, steps = int(self._counts[count.TICKS]) - 1, None, self._envs.steps
        if before is not None:
            self._unfinished, self._envs_before = action, roll_back_envs(self._envs, before, self._buffer.newest)
            episodes, self._envs.finished = self._envs.finished, []
        self.rollback = Rollback(ticks, episodes, steps - self._envs.steps)

    def _finish_tick(self, before: Any) -> None:
        """The rest of the tick in which a checkpoint was written, as `step_envs` would have made it."""
        action, self._unfinished, schedule = self._unfinished, {}, self._train_spec.schedule
        try:
            lost = step_envs(self._envs, action)
        except SnugError:
            self._roll_back(action, before)
            raise
        if lost:
            self._buffer.end_episodes(lost)
        self._counts[count.STEPS] = self._envs.steps
        learns = self.between_rounds and self.position.ticks // schedule.ticks > schedule.idle_rounds
        if learns and isinstance(self._buffer, RolloutBuffer):
            self._learn()
