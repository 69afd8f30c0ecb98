"""The host loop: steps a pool of envs, and calls the compiled `act` and `update` in between."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from snugrl.algos.algorithm import Batch, Replay
from snugrl.compiling import compile_program, flat, from_named, in_place, named_arrays
from snugrl.envs.step import Arrays, Episode, Row, Step, aligned_zeros, under, within
from snugrl.errors import FaultError
from snugrl.pools.pool import Pool
from snugrl.replay.host_store import HostStore
from snugrl.runners import counters as count
from snugrl.runners.blueprint import SUMS, Blueprint
from snugrl.runners.counters import Counters
from snugrl.runners.loop import Position
from snugrl.runners.rollout import RolloutBuffer
from snugrl.seeding import key_words

_DRAWS_AHEAD = 64


def host_action(action: Arrays) -> Arrays:
    """A policy's action as NumPy arrays, if it is fit to give to an env."""
    action = {name: np.asarray(array) for name, array in action.items()}
    if "continuous" in action and not np.isfinite(action["continuous"]).all():
        env = np.argwhere(~np.isfinite(action["continuous"]))[0, 0]
        message = f"The policy gave env {env} a NaN or infinite action. Lower algo.lr, or set algo.normalize_obs=true."
        raise FaultError(message, kind="nonfinite", source="learner")
    return action


class HostPrograms:
    def __init__(self, blueprint: Blueprint) -> None:
        leaves, self.whole = flat(blueprint.state)
        self._picked, whole_weights = flat(blueprint.algorithm.weights(self.whole(range(len(leaves)))))

        def init(words: Any) -> tuple[list[Any], Any]:
            return jax.tree.leaves(blueprint.init(words)), blueprint.algorithm.initial_carry(blueprint.settings.envs)

        def act(weights: list[Any], carry: Any, step: Step, counters: Counters) -> Any:
            return blueprint.act(whole_weights(weights), carry, step, counters)

        def update(leaves: list[Any], sums: Any, batch: Batch, counters: Counters) -> Any:
            state, sums = blueprint.update(self.whole(leaves), sums, batch, counters)
            return jax.tree.leaves(state), sums

        def draws(counters: Counters) -> Any:
            ahead = jnp.arange(_DRAWS_AHEAD)
            return jax.vmap(lambda n: blueprint.draws(count.added(counters, count.UPDATES, n)))(ahead)

        self.init = compile_program(init, key_words(0, "init"))
        self.act = compile_program(act, self.weights(leaves), blueprint.carry, blueprint.step, count.SHAPE)
        self.update = compile_program(update, leaves, SUMS, blueprint.batch, count.SHAPE, donate=(0, 1))
        self.draws = compile_program(draws, count.SHAPE) if isinstance(blueprint.algorithm.data, Replay) else None
        self.working_bytes = max(self.act.working_bytes, self.update.working_bytes)
        self.working_bytes += self.draws.working_bytes if self.draws else 0

    def weights(self, leaves: list[Any]) -> list[Any]:
        return [leaves[index] for index in self._picked]


class HostLoop:
    def __init__(self, blueprint: Blueprint, programs: HostPrograms, pool: Pool, seed: int) -> None:
        self._blueprint, self._programs, self._pool, self._seed = blueprint, programs, pool, seed
        self._counts = count.training_counts(seed)
        data = blueprint.algorithm.data
        self._sampled = (
            blueprint.layout.allocate(aligned_zeros, (data.window, data.batch)) if isinstance(data, Replay) else None
        )
        self._store: Any = (
            HostStore(blueprint.layout) if self._sampled else RolloutBuffer(blueprint.layout, pool.current)
        )
        rows = blueprint.layout.as_row(self._sampled or self._store.columns)
        self._words, self._step, self._rows = in_place((count.as_words(self._counts), pool.current, rows))
        self._sums = jax.device_put(SUMS, may_alias=False)
        self._draws: list[Any] = []
        self._leaves: list[Any] = []
        self._carry: Any = ()
        self._first_carry: Any = ()
        self.seconds = dict.fromkeys(("env", "inference", "learner", "replay"), 0.0)

    @property
    def position(self) -> Position:
        return Position(int(self._counts[count.TICKS]), self._pool.steps, int(self._counts[count.UPDATES]))

    @property
    def between_rounds(self) -> bool:
        return self.position.ticks % self._blueprint.cadence.ticks == 0

    @property
    def state(self) -> Any:
        return self._programs.whole(self._leaves)

    @property
    def stored_ticks(self) -> int:
        return self._store.filled if self._sampled else 0

    def start(self) -> None:
        self._leaves, self._carry = self._programs.init.run(key_words(self._seed, "init"))
        self._first_carry = self._carry
        self._pool.start(self._seed, "env")

    def advance(self, rounds: int, seconds: float) -> list[Episode]:
        pool, counts, words, spent = self._pool, self._counts, self._words, self.seconds
        act, cadence = self._programs.act.run, self._blueprint.cadence
        add = self._add if self._sampled else self._store.add
        ticks = int(counts[count.TICKS])
        end = (ticks // cadence.ticks + rounds) * cadence.ticks
        now = perf_counter()
        deadline = now + seconds
        weights = self._programs.weights(self._leaves)
        while ticks < end:
            self._carry, action, extras = act(weights, self._carry, self._step, words)
            action = host_action(action)
            acted = perf_counter()
            add(action, extras)
            stored = perf_counter()
            pool.advance(action)
            counts[count.TICKS] = ticks = ticks + 1
            counts[count.STEPS] = pool.steps
            spent["inference"] += acted - now
            spent["replay"] += stored - acted
            now = perf_counter()
            spent["env"] += now - stored
            if ticks % cadence.ticks == 0 and ticks // cadence.ticks > cadence.idle_rounds:
                for _ in range(cadence.updates):
                    self._update()
                weights = self._programs.weights(self._leaves)
                now = perf_counter()
            if now > deadline:
                break
        finished, pool.finished = pool.finished, []
        return finished

    def metrics(self, *, reset: bool = False) -> dict[str, float]:
        means = self._blueprint.means(self._sums)
        if reset:
            self._sums = jax.device_put(SUMS, may_alias=False)
        return means

    def snapshot(self) -> Arrays:
        learner = named_arrays(self._learner(self.state, self._carry, self._first_carry, self._sums))
        counts = {"counts": self._counts, "added": np.array(self._store.added)}
        return learner | counts | under("pool", self._pool.snapshot())

    def pieces(self) -> Iterator[Arrays]:
        return self._store.pieces()

    def restore(self, saved: Arrays, pieces: Iterable[Arrays]) -> list[int]:
        blueprint = self._blueprint
        learner = from_named(self._learner(blueprint.state, blueprint.carry, blueprint.carry, SUMS), saved)
        self._leaves, self._sums = jax.tree.leaves(learner["state"]), learner["sums"]
        self._carry, self._first_carry = learner["carry"], learner["first_carry"]
        self._counts[:] = saved["counts"]
        self._store.refill(pieces, int(saved["added"]))
        return self._pool.restore(self._seed, within("pool", saved))

    @staticmethod
    def _learner(state: Any, carry: Any, first_carry: Any, sums: Any) -> dict[str, Any]:
        return {"state": state, "carry": carry, "first_carry": first_carry, "sums": sums}

    def _add(self, action: Arrays, extras: Arrays) -> None:
        self._store.add(Row(self._pool.current, action, extras))

    def _update(self) -> None:
        began = perf_counter()
        batch = self._next_batch()
        sampled = perf_counter()
        self._leaves, self._sums = self._programs.update.run(self._leaves, self._sums, batch, self._words)
        # The batch and the counts are read in place, so the update must be done before they change.
        self._sums.block_until_ready()
        self._counts[count.UPDATES] += 1
        self.seconds["replay"] += sampled - began
        self.seconds["learner"] += perf_counter() - sampled

    def _next_batch(self) -> Batch:
        store = self._store
        if self._sampled:
            if not self._draws:
                assert self._programs.draws is not None
                self._draws = list(np.asarray(self._programs.draws.run(self._words))[::-1])
            store.sample(self._draws.pop(), self._sampled)
            return Batch(self._rows)
        store.close()
        carry, self._first_carry = self._first_carry, self._carry
        return Batch(self._rows, carry)
