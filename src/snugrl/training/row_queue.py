"""Turns a vector env that resets within a step into one that gives the final observation a tick of its own.

An episode of n steps has n + 1 rows, and such an env steps all its copies at once, so one that ends gets a row ahead of
the others. Each env's rows therefore wait in a queue, with the actions that the policy took there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from snugrl.compiling import zero_copy
from snugrl.envs.step import Arrays, Episode, step_columns
from snugrl.envs.vector.journal import EnvCall
from snugrl.envs.vector.native import NativeVectorEnv
from snugrl.seeding import Role
from snugrl.training.train_spec import TrainSpec

_LEVEL = 4
"""Between two episodes, a queue is padded to the longest one's length, or to this. So the envs stay close."""
_LONGEST = 8
"""An env that is further ahead plays its next episode unrecorded. That is decided before it starts, and has no bias."""
QUEUE_ROWS = _LONGEST + 3


class RowQueue:
    """A VectorEnv that shows the head of each queue. Padding rows are both first and last, and start no transition.

    The host loop calls `act` in place of the compiled one, which runs only when an env has nothing more in its queue.
    """

    def __init__(self, envs: NativeVectorEnv, train_spec: TrainSpec, act: Callable[..., Any]) -> None:
        count, self._spec = train_spec.settings.envs, train_spec.spec
        self._envs, self._act, self._all = envs, act, np.arange(count)
        self.current, self._live = self._spec.zero_step(count), self._spec.zero_step(count)
        self._live_view, self._final_view = zero_copy((self._live, envs.current))
        self._rows = {name: _ring(column) for name, column in step_columns(self.current).items()}
        shapes, self._structure = jax.tree.flatten((train_spec.carry, train_spec.row.action, train_spec.row.extras))
        self._chosen = [_ring(shape) for shape in shapes]
        """What `act` returned for each row."""
        self._head, self._size = np.zeros(count, np.int64), np.ones(count, np.int64)
        self._recorded = np.ones(count, bool)
        self._unchosen: list[tuple[Any, Any]] = []
        """The places and envs of final rows and their padding, on which the policy has yet to act."""
        self._carry: Any = None
        self._action: Arrays = {}
        self._stepping = False
        self._rng = np.random.default_rng(0)
        self.steps = 0
        self.finished: list[Episode] = []
        self.seconds = envs.seconds

    def start(self, seed: int, role: Role, episode: int = 0) -> None:
        self._envs.start(seed, role, episode)
        self._start_queues()

    def act(self, weights: Any, carry: Any, _: Any, *inputs: Any) -> Any:
        """The next carry, the action and the extras of each env's current row."""
        self._carry = carry if self._carry is None else self._carry
        if self._unchosen:
            self._choose_at_final_rows(weights, inputs)
        if (self._size == 1).any():
            chosen = self._act(weights, self._carry, self._live_view, *inputs)
            self._carry, self._action = chosen[0], {name: np.asarray(array) for name, array in chosen[1].items()}
            envs = self._all[self._recorded]
            self._store_chosen([(self._place(envs, -1), envs)], chosen)
        return jax.tree.unflatten(self._structure, [ring[self._head, self._all] for ring in self._chosen])

    def step_async(self, action: Arrays, active: Sequence[int] | None = None) -> None:
        self._stepping = bool((self._size == 1).any())
        self._envs.send(self._action)

    def step_wait(self) -> Sequence[int]:
        if self._stepping:
            self._envs.step_wait()
            self.steps += int(np.count_nonzero(~self._recorded))  # They were made, and so count toward the budget.
            self._add_rows()
        self._head, self._size = (self._head + 1) % QUEUE_ROWS, self._size - 1
        for name, column in step_columns(self.current).items():
            column[...] = self._rows[name][self._head, self._all]
        self.steps += int(np.count_nonzero(~self.current.first))
        self.finished += [episode._replace(step=self.steps) for episode in self._envs.finished]
        self._envs.finished.clear()
        return ()

    def returns(self) -> Sequence[float]:
        return self._envs.returns()

    def call(self, call: EnvCall) -> list[Any]:
        return self._envs.call(call)

    def snapshot(self) -> Arrays:
        """Rows that are still waiting are left out, with the rest of their episodes."""
        rows = {f"step/{name}": column.copy() for name, column in step_columns(self.current).items()}
        return self._envs.snapshot() | rows | {"steps": np.array(self.steps)}

    def restore(self, seed: int, saved: Arrays) -> list[int]:
        lost = self._envs.restore(seed, saved)
        self.steps, self.finished = self._envs.steps, []
        self._start_queues()
        return lost

    def _start_queues(self) -> None:
        self._head[:], self._size[:], self._recorded[:], self._unchosen = 0, 1, True, []
        current, live = step_columns(self.current), step_columns(self._live)
        for name, column in step_columns(self._envs.current).items():
            current[name][...] = live[name][...] = self._rows[name][0] = column

    def _place(self, envs: Any, offset: int = 0) -> Any:
        """Where the next row of these envs goes."""
        return (self._head[envs] + self._size[envs] + offset) % QUEUE_ROWS

    def _push(self, envs: Any, columns: Arrays) -> None:
        place = self._place(envs)
        for name, ring in self._rows.items():
            ring[place, envs] = columns[name][envs]
        self._size[envs] += 1

    def _pad(self, envs: Any) -> tuple[Any, Any]:
        """Repeats the last row of these envs, which is a final one."""
        place, before = self._place(envs), self._place(envs, -1)
        for ring in (*self._rows.values(), *self._chosen):
            ring[place, envs] = ring[before, envs]
        for name, value in (("first", True), ("terminal", False), ("reward", 0.0)):
            self._rows[name][place, envs] = value
        self._size[envs] += 1
        return place, envs

    def _add_rows(self) -> None:
        stepped, live, last = step_columns(self._envs.current), step_columns(self._live), self._envs.current.last
        for name, column in stepped.items():
            live[name][...] = column
        self._push(self._all[self._recorded], stepped)
        if len(ended := self._all[last]):
            finals = ended[self._recorded[ended]]
            self._unchosen.append((self._place(finals, -1), finals))
            level = min(self._size.max() - 1, _LEVEL)
            while len(behind := finals[self._size[finals] < level]):
                self._unchosen.append(self._pad(behind))
            for name, column in step_columns(self._envs.restarts).items():
                live[name][ended] = column[ended]
            self._recorded[ended] = self._size[ended] <= _LONGEST
            self._push(ended[self._recorded[ended]], live)
        if not self._recorded.all():
            self._pad(self._all[self._size == 1])

    def _choose_at_final_rows(self, weights: Any, inputs: Sequence[Any]) -> None:
        """The action is never played, and only has to be legal. Extras may be read, so they are the policy's own."""
        _, _, extras = jax.tree.unflatten(self._structure, self._chosen)
        if extras:
            self._store_chosen(self._unchosen, self._act(weights, self._carry, self._final_view, *inputs))
        elif (legal := self._envs.current.legal) is not None:
            action = self._spec.actions.random(self._rng, len(legal), legal)
            self._store_chosen(self._unchosen, (self._carry, action, extras))
        self._unchosen = []

    def _store_chosen(self, places: Sequence[tuple[Any, Any]], chosen: Any) -> None:
        for ring, leaf in zip(self._chosen, map(np.asarray, jax.tree.leaves(chosen)), strict=True):
            for place, envs in places:
                ring[place, envs] = leaf[envs]


def _ring(like: Any) -> Any:
    return np.zeros((QUEUE_ROWS, *like.shape), like.dtype)
