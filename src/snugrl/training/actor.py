"""An actor's side: a worker that collects whole rollouts from its envs, with the weights that it is sent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import jax
import numpy as np

from snugrl.algorithms.common import counters as count
from snugrl.compiling import Program, compile_program, disable_async_dispatch, flatten_tree, shapes_of, zero_copy
from snugrl.envs.step import Arrays, Episode, Step
from snugrl.envs.vector.base import step_envs
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.envs.vector.journal import Journal
from snugrl.envs.vector.worker_service import TRAINING, EnvService, RestorePoint, WorkerEnvs
from snugrl.training.buffers import RolloutBuffer
from snugrl.training.host_loop import host_action
from snugrl.training.train_spec import TrainSpec


class ActorRollout(NamedTuple):
    """One rollout of an actor's envs."""

    columns: Arrays
    """Of the rollout's rows. The last is where its envs now stand."""
    env_state: Arrays
    carry: Any
    """After the rollout."""
    finished: list[tuple[int, Episode]]
    """With the tick of each."""
    lost: Sequence[int]
    env_share: float
    """Of the actor's time. The rest went to inference."""
    rounded: dict[str, str]
    journals: dict[int, Journal]
    """Those that have changed."""


def compile_actor(train_spec: TrainSpec, envs: int) -> Program:
    disable_async_dispatch()
    leaves, unflatten = flatten_tree(train_spec.weights)

    def act(leaves: list[Any], carry: Any, step: Step, counters: Any, first: Any) -> Any:
        return train_spec.act(unflatten(leaves), carry, step, counters, None, first)

    carry = jax.eval_shape(lambda: train_spec.algorithm.initial_carry(envs))
    step = shapes_of(train_spec.spec.zero_step(), envs)
    return compile_program(act, leaves, carry, step, count.SHAPE, np.int32(0))


@dataclass(frozen=True)
class ActorService(EnvService):
    """What a worker needs to become an actor."""

    def serve(self, vector_envs: dict[str, InlineVectorEnv], shared: Arrays) -> Actor:
        return Actor(vector_envs, shared, TrainSpec(self.settings, self.spec, code=self.code), self.env_slice.training)


class Actor(WorkerEnvs):
    """A worker's envs, with a copy of the policy that acts in them."""

    def __init__(self, hosted: dict[str, InlineVectorEnv], shared: Arrays, spec: TrainSpec, envs: range) -> None:
        super().__init__(hosted, shared)
        self._act, self._length = compile_actor(spec, len(envs)).run, spec.schedule.ticks
        self._buffer = RolloutBuffer(spec, hosted[TRAINING].current, len(envs))
        self._first = envs.start
        self._carry: Any = ()

    def rollout(
        self, weights: list[Any], seed: int, tick: int, carry: Any, restore_point: RestorePoint | None
    ) -> ActorRollout:
        """Goes on from its last rollout, unless it is given a `carry` or a `restore_point`."""
        vector_env = self.vector_envs[TRAINING]
        counts = count.training_counts(seed)
        lost = self.maybe_restore(TRAINING, restore_point)
        step, words = zero_copy((vector_env.current, count.as_words(counts)))
        weights, first, carry = jax.device_put(
            (weights, np.int32(self._first), self._carry if carry is None else carry)
        )
        finished: list[tuple[int, Episode]] = []
        began, in_envs = perf_counter(), 0.0
        for row in range(self._length):
            counts[count.TICKS] = tick + row
            after, action, extras = self._act(weights, carry, step, words, first)
            action = host_action(action, tick + row, "that env", self._first)
            self._buffer.add(carry, action, extras)
            carry, acted = after, perf_counter()
            step_envs(vector_env, action)
            in_envs += perf_counter() - acted
            finished += [(row, episode) for episode in vector_env.finished]
            vector_env.finished.clear()
        self._carry = carry = jax.tree.map(np.asarray, carry)
        share = in_envs / (perf_counter() - began)
        env_state = vector_env.env_state().columns()
        noted = vector_env.rounded.messages, vector_env.changed_journals()
        return ActorRollout(self._buffer.closed(), env_state, carry, finished, lost, share, *noted)
