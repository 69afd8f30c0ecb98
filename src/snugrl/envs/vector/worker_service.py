"""An env worker's side: it builds its slice of the envs, and steps them as the trainer's own process would."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Episode
from snugrl.envs.tracebacks import user_errors
from snugrl.envs.vector.base import step_envs
from snugrl.envs.vector.env_calls import open_envs
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.envs.vector.journal import EnvCall, Journal
from snugrl.envs.vector.state import shared_columns
from snugrl.errors import InputError
from snugrl.seeding import Role
from snugrl.system.cuda import confirm_visible_gpu
from snugrl.system.heartbeat import Heartbeat

TRAINING, EVALUATION = "training", "evaluation"


class EnvSlice(NamedTuple):
    """The envs of one worker, by their numbers in the training and evaluation vector envs."""

    training: range
    evaluation: range
    separate: bool
    """Whether evaluation has copies of its own. Otherwise it borrows the training envs of the same numbers."""

    @property
    def copies(self) -> int:
        return len(self.training) + len(self.evaluation) * self.separate


def split_envs(envs: int, evaluation_envs: int, workers: int, *, separate: bool) -> list[EnvSlice]:
    edges = [-(-envs * number // workers) for number in range(workers + 1)]
    parts = map(range, edges, edges[1:])
    return [EnvSlice(part, range(part.start, min(part.stop, evaluation_envs)), separate) for part in parts]


class RestorePoint(NamedTuple):
    """A snapshot for a worker to restore, if it is new or its envs have since been stepped for another vector env."""

    seed: int
    role: Role
    saved: Arrays


class WorkerReply(NamedTuple):
    """What a worker answers to each call. The Steps themselves travel through shared memory."""

    steps: int
    finished: list[Episode]
    """Their steps count from the start of this worker's part of the tick."""
    lost: Sequence[int]
    seconds: float = 0.0
    rounded: dict[str, str] | None = None
    journals: dict[int, Journal] | None = None
    """Those that have changed."""
    results: list[Any] | InputError | None = None
    """Of a call to each env."""


@dataclass(frozen=True)
class EnvService:
    """All that a worker process is sent to build its envs."""

    settings: Settings
    code: UserCode
    spec: Spec
    env_slice: EnvSlice
    eval_spec: Spec

    @contextmanager
    def open(self, beat: Heartbeat, shared: Any) -> Iterator[WorkerEnvs]:
        settings, (training, evaluation, separate) = self.settings, self.env_slice
        with ExitStack() as stack:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The probe has shown them once.
                envs = stack.enter_context(open_envs(settings, self.code, training, beat))
                numbers = [settings.envs + number for number in evaluation if separate]
                others = (
                    stack.enter_context(open_envs(settings.for_evaluation(), self.code, numbers, beat, envs)) or envs
                )
            confirm_visible_gpu()
            vector_envs = {
                TRAINING: InlineVectorEnv(envs, self.spec, beat, training.start, settings.envs),
                EVALUATION: InlineVectorEnv(
                    others[: len(evaluation)], self.eval_spec, beat, training.start, settings.envs
                ),
            }
            yield self.serve(vector_envs, shared_columns(self.spec, len(training), shared))

    def serve(self, vector_envs: dict[str, InlineVectorEnv], shared: Arrays) -> WorkerEnvs:
        return WorkerEnvs(vector_envs, shared)


class WorkerEnvs:
    """The methods that the trainer calls in a worker. `name` is TRAINING or EVALUATION."""

    def __init__(self, vector_envs: dict[str, InlineVectorEnv], shared: Arrays) -> None:
        self.vector_envs, self._shared = vector_envs, shared

    def start(self, name: str, seed: int, role: Role, episode: int) -> WorkerReply:
        self.vector_envs[name].start(seed, role, episode)
        return self._publish(name, WorkerReply(0, [], ()))

    def restore(self, name: str, restore_point: RestorePoint) -> WorkerReply:
        return self._publish(name, WorkerReply(0, [], self.maybe_restore(name, restore_point)))

    def advance(
        self, name: str, action: Arrays, active: Sequence[int] | None, restore_point: RestorePoint | None
    ) -> WorkerReply:
        vector_env, lost = self.vector_envs[name], self.maybe_restore(name, restore_point)
        vector_env.steps, vector_env.finished, began = 0, [], perf_counter()
        step_envs(vector_env, action, active)
        seconds, rounded = perf_counter() - began, vector_env.rounded.messages or None
        return self._publish(name, WorkerReply(vector_env.steps, vector_env.finished, lost, seconds, rounded))

    def call_envs(self, name: str, call: EnvCall, restore_point: RestorePoint | None) -> WorkerReply:
        reply = WorkerReply(0, [], self.maybe_restore(name, restore_point))
        try:
            results = self.vector_envs[name].call(call)
            with user_errors(f"Sending what {call.method} returned from a worker", "not_picklable"):
                pickle.dumps(results)
        except InputError as error:  # The caller's mistake, which leaves the worker sound.
            return self._publish(name, reply._replace(results=error))
        return self._publish(name, reply._replace(results=results))

    def maybe_restore(self, name: str, restore_point: RestorePoint | None) -> Sequence[int]:
        if restore_point is None:
            return ()
        return self.vector_envs[name].restore(restore_point.seed, restore_point.saved, restore_point.role)

    def _publish(self, name: str, reply: WorkerReply) -> WorkerReply:
        for key, column in self.vector_envs[name].env_state().columns().items():
            self._shared[key][: len(column)] = column
        changed = self.vector_envs[name].changed_journals()
        return reply._replace(journals=changed) if changed else reply
