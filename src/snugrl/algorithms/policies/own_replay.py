"""A replay buffer inside the learner's state, for an off-policy policy that cannot share the batches of the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, UInt32

from snugrl.algorithms.base import Batch, Clock, Replay
from snugrl.algorithms.common.optim import linear_schedule
from snugrl.compiling import flatten_tree, leaf_names
from snugrl.config.settings import Settings
from snugrl.envs.step import Arrays, Row
from snugrl.errors import InputError
from snugrl.learners import split_batch
from snugrl.replay.device_store import DeviceStore
from snugrl.replay.layout import Layout, columns_of
from snugrl.replay.sampler import importance_weights, td_priority

Update = Callable[[Any, Batch, Clock, PRNGKeyArray], tuple[Any, Any, Arrays]]


class ReplayState(NamedTuple):
    """A policy's replay buffer, and its count of updates."""

    store: DeviceStore
    updates: UInt32[Array, ""]


class OwnReplay:
    """Takes in each rollout of `length` ticks, and then makes the updates that those are worth.

    Args:
        settings: The policy's.
        data: What its algorithm asks for. `starts` names an extra of all the policies together.
    """

    def __init__(self, settings: Settings, data: Replay, length: int) -> None:
        assert settings.replay is not None
        self._settings, self._replay, self._data = settings, settings.replay, data
        self.updates = max(1, round(data.updates_per_row * settings.envs * length))
        if self._replay.capacity < (least := data.min_rows_per_env * settings.envs):
            message = f"replay.capacity cannot hold a window for each env. Use at least replay.capacity={least}."
            raise InputError(message, code="replay_too_small")

    def init(self, row: Row) -> ReplayState:
        """`row` has the shapes of one tick."""
        return ReplayState(DeviceStore.empty(self._layout(row, 1)), jnp.zeros((), jnp.uint32))

    def learn(
        self, update: Update, learner: Any, state: ReplayState, rollout: Row, clock: Clock, key: PRNGKeyArray
    ) -> tuple[Any, ReplayState, Arrays]:
        """Gives the next `learner` and state, and the mean metrics, which are 0 until learning starts."""
        layout, data, replay, algo = self._layout(rollout, 2), self._data, self._replay, self._settings.algo
        leaves, unflatten = flatten_tree(rollout)
        ticks = {name: leaf[:-1] for name, leaf in zip(layout.columns, leaves, strict=True)}
        store = jax.lax.scan(lambda store, tick: (store.add(layout, tick), None), state.store, ticks)[0]

        def one_update(index: Any, learner: Any, store: DeviceStore) -> tuple[Any, DeviceStore, Arrays]:
            sample_key, update_key = jax.random.split(jax.random.fold_in(key, index))
            draws = jax.random.bits(sample_key, (layout.words_per_draw, data.batch), jnp.uint32)
            sampled, ids, priorities = store.sample(layout, draws)
            batch = Batch(split_batch(unflatten(sampled[name] for name in layout.columns), 1))
            if layout.prioritized:
                batch = batch._replace(
                    weight=importance_weights(priorities, linear_schedule(replay.beta, 1.0, clock, algo))
                )
            own_clock = clock._replace(updates=state.updates + jnp.asarray(index, jnp.uint32))
            learner, errors, metrics = update(learner, batch, own_clock, update_key)
            if layout.prioritized:
                priorities = jnp.where(jnp.isfinite(errors), td_priority(errors, replay.alpha), priorities)
                store = store.update_priorities(layout, ids, priorities)
            return learner, store, metrics

        def body(index: Any, carried: Any) -> Any:
            learner, store, metrics = one_update(index, *carried[:2])
            return learner, store, {name: total + metrics[name] / self.updates for name, total in carried[2].items()}

        added = store.laps.astype(jnp.float32) * layout.ticks + store.cursor
        count = jnp.where(added >= max(data.learning_starts / layout.envs, data.window), self.updates, 0)
        zeros = dict.fromkeys(jax.eval_shape(one_update, 0, learner, store)[2], jnp.zeros(()))
        learner, store, metrics = jax.lax.fori_loop(0, count, body, (learner, store, zeros))
        return learner, ReplayState(store, state.updates + count.astype(jnp.uint32)), metrics

    def _layout(self, rows: Row, lead: int) -> Layout:
        columns = columns_of(dict(zip(leaf_names(rows), jax.tree.leaves(rows), strict=True)), lead)
        data, envs = self._data, self._settings.envs
        ticks, marks = (
            Layout.ticks_for(self._replay.capacity, envs, data.stride),
            data.starts and f"extras/{data.starts}",
        )
        return Layout(columns, ticks, envs, data.window, data.stride, self._replay.prioritized, marks=marks)
