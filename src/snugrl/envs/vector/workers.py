"""Steps host envs in worker processes."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from time import perf_counter
from typing import Any, Protocol

from snugrl.envs.precision import RoundedLeaves
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Episode, strip_prefix
from snugrl.envs.tracebacks import user_errors
from snugrl.envs.vector.action_log import ActionLog
from snugrl.envs.vector.journal import EnvCall, Journal, journal_arrays, read_journals
from snugrl.envs.vector.state import VectorEnvState, drop_long_episodes, shared_columns
from snugrl.envs.vector.worker_service import TRAINING, EnvSlice, RestorePoint, WorkerReply
from snugrl.errors import InputError
from snugrl.seeding import Role

Request = Callable[[int], tuple[Any, ...]]
"""Gives the method and arguments for a worker. It is asked again for one that takes its place."""


class Workers(Protocol):
    """What a vector env needs from a group of worker processes, each known by its number."""

    workers: dict[int, Any]
    """Each has its shared memory as `channel.shared_memory`."""
    env_owners: list[dict[str, object]]
    """For each worker, the vector env that last stepped each set of its envs."""
    leaked_calls: dict[int, int]
    """The env calls that a worker had made when it was replaced for a leak."""

    def send(self, number: int, method: str, /, *arguments: Any) -> None: ...
    def submit(self, number: int, method: str, /, *arguments: Any) -> Future[Any]: ...
    def collect(self, numbers: Iterable[int], /) -> dict[int, Any]: ...
    def replace_failed(self, replies: Mapping[int, Any], /) -> list[int]: ...


class WorkerVectorEnv:
    """A VectorEnv whose envs live in workers. It keeps all that a new worker needs to go on where a lost one was."""

    def __init__(
        self,
        workers: Workers,
        spec: Spec,
        slices: Sequence[EnvSlice],
        name: str,
        on_loss: Callable[[Sequence[int]], None],
    ) -> None:
        """`on_loss` is told of the envs whose episodes a new worker could not replay."""
        self._on_loss = on_loss
        self.worker_group, self._spec, self._slices, self._name = workers, spec, slices, name
        parts = (each.training if name == TRAINING else each.evaluation for each in slices)
        self.parts = {number: slice(part.start, part.stop) for number, part in enumerate(parts) if part}
        """The envs of each worker that has any."""
        self._env_set = name if slices[0].separate else TRAINING
        envs = max(part.stop for part in self.parts.values())
        # A tick is copied here only once every worker has made it, so this is always a state to go back to.
        self.env_state = VectorEnvState.zeros(spec, envs)
        self.log = ActionLog(spec, envs)
        self.current = self.env_state.step
        self.rounded = RoundedLeaves()
        self.journals: dict[int, Journal] = {}
        self._replies: dict[int, WorkerReply] = {}
        self.steps = 0
        self.finished: list[Episode] = []
        self.seconds = {"transport": 0.0, "saved": 0.0}
        self._begun = self._sent = 0.0
        self._busy = [0.0]
        self._seed = 0
        self._role: Role = "env"
        self._views: dict[int, tuple[object, list[tuple[Any, Any]]]] = {}
        self._last_action: tuple[Arrays, Sequence[int] | None] = {}, None
        self._request: Request = lambda number: ()

    def start(self, seed: int, role: Role, episode: int = 0) -> None:
        self._seed, self._role, self.journals = seed, role, {}
        self._send(lambda number: ("start", self._name, seed, role, episode))
        self._collect()

    def step_async(self, action: Arrays, active: Sequence[int] | None = None) -> None:
        def request(number: int) -> tuple[Any, ...]:
            part = self.parts[number]
            own = None if active is None else [env - part.start for env in active if part.start <= env < part.stop]
            actions = {name: column[part] for name, column in action.items()}
            return "advance", self._name, actions, own, self.restore_point(number)

        self._last_action, self._begun = (action, active), perf_counter()
        self._send(request)
        self._sent = perf_counter()

    def step_wait(self) -> Sequence[int]:
        waiting, lost = perf_counter(), self._collect()
        self.log.add(*self._last_action, self.env_state.lengths)
        now = perf_counter()
        # The learner may have worked in between, and only what was waited for counts.
        spent = self._sent - self._begun + now - waiting
        transport = min(spent, max(0.0, now - self._begun - max(self._busy)))
        self.seconds["transport"] += transport
        self.seconds["saved"] += sum(self._busy) - (spent - transport)
        self.report(lost)
        return lost

    def call(self, call: EnvCall) -> list[Any]:
        with user_errors(f"Sending the arguments of {call.method} to a worker", "not_picklable"):
            pickle.dumps(call)
        self._send(lambda number: ("call_envs", self._name, call, self.restore_point(number)))
        self.report(self._collect())
        results: list[Any] = []
        for number in self.parts:
            if isinstance(answer := self._replies[number].results, InputError):
                raise answer
            results += answer or []
        return results

    def report(self, lost: Sequence[int]) -> None:
        if lost:
            self._on_loss(lost)

    def returns(self) -> Sequence[float]:
        return self.env_state.returns.tolist()  # type: ignore[no-any-return]

    def snapshot(self) -> Arrays:
        return self.env_state.snapshot(self.log, self.steps) | journal_arrays(self.journals)

    def restore(self, seed: int, saved: Arrays) -> list[int]:
        self._seed, self._role, self.steps, self.finished = seed, "env", int(saved["steps"]), []
        self.journals = read_journals(saved)
        self.log.refill(strip_prefix("actions", saved))
        for name, column in self.env_state.columns().items():
            column[...] = saved[name]
        self._send(lambda number: ("restore", self._name, self._handover(number)))
        return self._collect()

    def restore_point(self, number: int) -> RestorePoint | None:
        """What the worker must restore first, if another vector env or none last stepped its envs. It claims them."""
        holders = self.worker_group.env_owners[number]
        if holders.get(self._env_set) is self:
            return None
        holders[self._env_set] = self
        return self._handover(number)

    def _handover(self, number: int) -> RestorePoint:
        part = self.parts[number]
        journals = {env: journal for env, journal in self.journals.items() if part.start <= env < part.stop}
        saved = self.env_state.snapshot(self.log, 0, part) | journal_arrays(journals)
        if self._name == TRAINING and (calls := self.worker_group.leaked_calls.pop(number, None)) is not None:
            saved = drop_long_episodes(saved, calls, len(self._slices[number].training))
        return RestorePoint(self._seed, self._role, saved)

    def _send(self, request: Request, numbers: Sequence[int] | None = None) -> None:
        self._request = request
        for number in numbers or self.parts:
            self.worker_group.send(number, *request(number))
            self.worker_group.env_owners[number][self._env_set] = self

    def _collect(self) -> list[int]:
        replies: dict[int, WorkerReply] = self.worker_group.collect(self.parts)
        while replaced := self.worker_group.replace_failed(replies):
            self._send(self._request, replaced)
            replies |= self.worker_group.collect(replaced)
        lost: list[int] = []
        self._replies, self._busy = replies, [reply.seconds for reply in replies.values()]
        for number, reply in replies.items():
            for own, shared in self._columns(number):
                own[...] = shared
            self.finished += [episode._replace(step=self.steps + episode.step) for episode in reply.finished]
            self.steps += reply.steps
            lost += reply.lost
            if reply.journals:
                self.journals |= reply.journals
            if reply.rounded:
                self.rounded.add(reply.rounded)
        return lost

    def _columns(self, number: int) -> list[tuple[Any, Any]]:
        """Pairs of this vector env's rows for a worker, and the same rows in its shared memory."""
        memory, part = self.worker_group.workers[number].channel.shared_memory, self.parts[number]
        if number not in self._views or self._views[number][0] is not memory:
            shared = shared_columns(self._spec, len(self._slices[number].training), memory)
            columns = self.env_state.columns().items()
            self._views[number] = memory, [(own[part], shared[name][: len(own[part])]) for name, own in columns]
        return self._views[number][1]
