"""The host loop with its acting handed to actors, which run ahead while the learner trains.

Update k takes rollout k of every actor, in the order of their envs, so timing changes nothing. The learner keeps the
envs' state only as of the last rollout that it took: from there a checkpoint or a new actor plays the others again.
"""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, wait
from time import perf_counter
from typing import Any

import jax
import numpy as np

from snugrl.algorithms.base import LaggedAlgorithm
from snugrl.algorithms.common import counters as count
from snugrl.envs.step import Episode
from snugrl.envs.vector.journal import EnvCall
from snugrl.envs.vector.workers import WorkerVectorEnv
from snugrl.errors import SnugError
from snugrl.training.actor import ActorRollout
from snugrl.training.buffers import RolloutBuffer
from snugrl.training.host_learner import HostPrograms
from snugrl.training.host_loop import HostLoop
from snugrl.training.loop import Rollback
from snugrl.training.train_spec import TrainSpec


class ActorLoop(HostLoop):
    """Trains one seed on rollouts that actors collect, as in IMPALA."""

    _envs: WorkerVectorEnv
    _buffer: RolloutBuffer

    def __init__(self, train_spec: TrainSpec, programs: HostPrograms, envs: WorkerVectorEnv, seed: int) -> None:
        super().__init__(train_spec, programs, envs, seed, None)
        assert isinstance(train_spec.algorithm, LaggedAlgorithm)
        self._upcoming = train_spec.algorithm.upcoming
        self._pending: dict[int, deque[Future[ActorRollout]]] = {number: deque() for number in envs.parts}
        self._have_carry: set[int] = set()
        """The actors that have their envs' carry."""
        self._env_share = 1.0

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self._drop_rollouts()

    def call_envs(self, call: EnvCall) -> list[Any]:
        self._drop_rollouts()
        return super().call_envs(call)

    def _drop_rollouts(self) -> None:
        """Takes the actors back to the learner's last rollout. Those under way know nothing of a change."""
        if self._have_carry:
            self._have_carry.clear()
            self._envs.report(self.replay_episodes())

    def advance(self, rounds: int, seconds: float) -> list[Episode]:
        deadline, finished = perf_counter() + seconds, list[Episode]()
        waited = 0.0
        while rounds and (began := perf_counter()) < deadline:
            self._request_rollouts()
            due = {number: pending[0] for number, pending in self._pending.items()}
            late = wait(due.values(), max(0.0, deadline - began)).not_done
            waited += perf_counter() - began
            if late:
                break
            answers: dict[int, Any] = {number: each.exception() or each.result() for number, each in due.items()}
            try:
                replaced = self._envs.worker_group.replace_failed(answers)
            except SnugError:
                self.rollback = Rollback(self.position.ticks, finished)
                raise
            if not replaced:
                finished += self._store_rollout([pending.popleft().result() for pending in self._pending.values()])
                self._learn()
                rounds -= 1
        self.seconds["env"] += waited * self._env_share
        self.seconds["saved"] += waited * self._env_share * (len(self._pending) - 1)
        self.seconds["inference"] += waited * (1 - self._env_share)
        return finished

    def _request_rollouts(self) -> None:
        """Asks every actor for each rollout whose weights are known."""
        upcoming, length = self._upcoming(self.state), self._train_spec.schedule.ticks
        copies: dict[int, list[Any]] = {}
        for number, part in self._envs.parts.items():
            pending, carry = self._pending[number], None
            if (restore_point := self._envs.restore_point(number)) or number not in self._have_carry:
                pending.clear()
                self._have_carry.add(number)
                carry = jax.tree.map(lambda leaf, part=part: np.array(leaf)[part], self._carry)
            for ahead in range(len(pending), len(upcoming)):
                if ahead not in copies:  # The next update overwrites the learner's own.
                    copies[ahead] = [np.array(leaf) for leaf in jax.tree.leaves(upcoming[ahead])]
                arguments = copies[ahead], self._seed, self.position.ticks + ahead * length, carry, restore_point
                pending.append(self._envs.worker_group.submit(number, "rollout", *arguments))
                carry = restore_point = None

    def _store_rollout(self, parts: list[ActorRollout]) -> list[Episode]:
        envs = self._envs
        columns = self._buffer.fill([part.columns for part in parts], self._carry)
        self._carry = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(part.carry for part in parts))
        for name, column in envs.env_state.columns().items():
            np.concatenate([part.env_state[name] for part in parts], out=column)
        for row in range(self._train_spec.schedule.ticks):
            action = {name: columns[name][row] for name in self._train_spec.row.action}
            envs.log.add(action, None, envs.env_state.lengths)
        envs.report([env for part in parts for env in part.lost])
        for part in parts:
            envs.rounded.add(part.rounded)
            envs.journals |= part.journals
        self._env_share = sum(part.env_share for part in parts) / len(parts)

        moved = ~columns["last"][:-1]
        reached = envs.steps + np.cumsum(moved).reshape(moved.shape)
        self._counts[count.TICKS] += len(moved)
        self._counts[count.STEPS] = envs.steps = int(reached[-1, -1])
        ended = (pair for part in parts for pair in part.finished)
        return sorted(episode._replace(step=int(reached[row, episode.env])) for row, episode in ended)
