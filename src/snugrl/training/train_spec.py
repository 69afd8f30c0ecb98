"""Everything about a run that follows from shapes alone, and the two functions that both loops compile."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from snugrl.algorithms.base import Algorithm, Batch, Clock, LaggedAlgorithm, Replay, Rollout
from snugrl.algorithms.build import make_factory
from snugrl.algorithms.common import counters as count
from snugrl.algorithms.common.counters import Counters
from snugrl.algorithms.common.diagnostics import action_saturation
from snugrl.algorithms.common.noise import NoisyCarry, act_with_noise, inner_carry, with_noise
from snugrl.algorithms.common.optim import linear_schedule
from snugrl.algorithms.custom import MAX_METRICS
from snugrl.algorithms.hyperparameters import Hyperparameters
from snugrl.algorithms.policies.learner import MultiPolicyLearner
from snugrl.algorithms.support import resolve_for_env
from snugrl.compiling import shapes_of
from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.envs.evaluation_env import EvalEnv
from snugrl.envs.jax_env import JaxEnv, JaxEnvBatch
from snugrl.envs.jax_game import JaxGame
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Row, Step
from snugrl.envs.user_code import load_object
from snugrl.errors import InputError
from snugrl.learners import split_batch
from snugrl.networks.matmul import layer_precision
from snugrl.replay.dataset import Dataset
from snugrl.replay.dataset_store import dataset_layout
from snugrl.replay.hindsight import DRAWS
from snugrl.replay.layout import Layout, columns_of
from snugrl.replay.sampler import importance_weights, td_priority
from snugrl.seeding import key_words
from snugrl.training.fused_selfplay import SelfPlayEnv
from snugrl.training.rows import as_carry, as_row, carry_columns, row_columns


class UpdateSchedule(NamedTuple):
    """A round is `ticks` ticks and then `updates` updates, which the first `idle_rounds` go without."""

    ticks: int
    updates: int
    idle_rounds: int


def update_schedule(data: Rollout | Replay, envs: int) -> UpdateSchedule:
    if isinstance(data, Rollout):
        return UpdateSchedule(data.length, 1, 0)
    per_tick = Fraction(data.updates_per_row).limit_denominator(10_000) * envs
    ticks = data.ticks or per_tick.denominator
    if ticks % per_tick.denominator:
        raise InputError(
            f"algo.rollout_steps={ticks} gives {float(per_tick * ticks):g} updates a burst with {envs} envs and "
            f"algo.updates_per_step={data.updates_per_row:g}. Use a multiple of {per_tick.denominator}, or auto.",
            code="setting_conflict",
        )
    first_tick = max(math.ceil(data.learning_starts / envs), data.window)
    return UpdateSchedule(ticks, int(per_tick * ticks), math.ceil(first_tick / ticks) - 1)


class TrainSpec:
    """The algorithm with the shapes of its state, batches and buffer, and `act` and `update` as the loops call them.

    It allocates nothing, so the planner can make one for settings that would never fit.
    """

    def __init__(
        self,
        settings: Settings,
        spec: Spec,
        jax_env: JaxEnv | None = None,
        algorithm: Algorithm | None = None,
        *,
        fused: bool = False,
        code: UserCode | None = None,
        eval_env: EvalEnv | None = None,
        jax_game: JaxGame | None = None,
        dataset: Dataset | None = None,
    ) -> None:
        self._factory = None if algorithm else make_factory(settings, spec, code)
        self.settings = settings = resolve_for_env(settings, spec)
        self.spec, self.jax_env, self.fused, self.dataset = spec, jax_env, fused, dataset
        self.offline = settings.algo.abilities.offline
        self.eval_env, self.code = eval_env or EvalEnv(spec, jax_env), code or UserCode()
        self.algorithm = algorithm = algorithm or self._factory.build()  # type: ignore[union-attr]
        """With its hyperparameters as constants, for all but training."""
        self.joint_keys = self._factory.joint_keys if self._factory else set[str]()
        """The hyperparameters of a policy that must stay equal to its teammates'."""
        self.schedule = update_schedule(algorithm.data, settings.envs)
        self.policies = algorithm if isinstance(algorithm, MultiPolicyLearner) else None
        """The algorithm again, if it has several policies."""
        self.sums = np.zeros(1 + MAX_METRICS * (1 + len(self.policies.learners if self.policies else ())), np.float32)
        """The number of updates since the last row of metrics, then the sum of each metric over them."""

        self.init = jax.jit(lambda words: algorithm.init(jax.random.wrap_key_data(words), spec))
        self.state = self.init.eval_shape(key_words(0, "init"))
        self.weights = algorithm.weights(self.state)
        self.carry = jax.eval_shape(lambda: self.initial_carry(settings.envs))
        self.step: Step = shapes_of(spec.zero_step(), settings.envs)
        self.metric_names: list[str] = []
        """Known once `update` has been traced."""

        acting = self.acting_weights(self.state), self.carry, self.step, count.SHAPE
        self.fused_env: JaxEnvBatch | None = jax_env if fused else None
        if fused and jax_game:
            self.fused_env = SelfPlayEnv(jax_game, spec, settings, self.act, *acting[:2])
        self.row = Row(self.step, *jax.eval_shape(self.act, *acting)[1:])
        columns, data, replay = columns_of(row_columns(self.row), 1), algorithm.data, settings.replay
        self.layout = Layout(columns, self.schedule.ticks + 1, settings.envs)
        """Of the replay buffer, or of one rollout."""
        if replay and isinstance(data, Replay):
            if not self.offline and replay.capacity < (least := data.min_rows_per_env * settings.envs):
                raise InputError(
                    f"replay.capacity: {replay.capacity:,} rows cannot hold a window of {data.window} rows for each "
                    f"of {settings.envs} envs at all times. Use at least replay.capacity={least}.",
                    code="replay_too_small",
                )
            ticks = 1 if self.offline else Layout.ticks_for(replay.capacity, settings.envs, data.stride)
            marks = data.starts and f"extras/{data.starts}"
            carries = {} if marks or not data.stores_carry else columns_of(carry_columns(inner_carry(self.carry)), 1)
            windows = data.window, data.stride, replay.prioritized
            self.layout = Layout(columns, ticks, settings.envs, *windows, carries, marks)

    @property
    def stored_layout(self) -> Layout:
        """For the planner: `layout` with room for the dataset too, which is stored in the same way."""
        if not self.dataset:
            return self.layout
        more = Layout.ticks_for(dataset_layout(self.dataset, self.layout).rows, self.layout.envs)
        return replace(self.layout, ticks=self.layout.ticks + more)

    @property
    def replay_batch_size(self) -> int:
        data = self.algorithm.data
        assert isinstance(data, Replay)
        return data.batch

    @cached_property
    def samples_ahead(self) -> bool:
        """Whether the host may sample a batch during the update before it. Priorities would depend on that update."""
        return not self.layout.prioritized and (self.offline or self.schedule.updates > 1)

    @cached_property
    def hyperparameters(self) -> Hyperparameters:
        """The floats that the programs take as an argument. Of a user's algorithm, those that it lets JAX trace."""
        factory, settings = self._factory, self.settings
        groups = dict(factory.tunable if factory else {})
        groups |= {"replay.": settings.replay} if settings.replay and self.layout.prioritized else {}
        horizon, load = settings.algo.schedule_steps or settings.steps, partial(load_object, code=self.code)
        make = partial(Hyperparameters, groups, horizon, load, factory.follows if factory else {})
        every = make()
        if not factory or not factory.is_custom or self._traces(every):
            return every
        kept = (key for key in every.values if key.startswith("replay.") or key in every.scheduled)
        return make({*kept, *(key for key in every.values if self._traces(make([key])))})

    def _traces(self, hyperparameters: Hyperparameters) -> bool:
        def both(state: Any, carry: Any, step: Step, batch: Batch, counters: Counters, table: Any) -> None:
            algorithm = self._tuned(hyperparameters.at(table, 0.0, jnp))
            self._explore(algorithm, self.acting_weights(state), inner_carry(carry), step, counters)
            clock = count.read_clock(counters)
            algorithm.update(state, self._for_learning(batch, clock), clock, jax.random.key(0))

        with suppress(InputError, jax.errors.JAXTypeError):  # Compiling reports any error that has another cause.
            jax.eval_shape(both, self.state, self.carry, self.step, self.batch, count.SHAPE, hyperparameters.table())
            return True
        return False

    def _tuned(self, floats: Mapping[str, Any]) -> Algorithm:
        """The algorithm built anew, with traced floats in its settings."""
        return self._factory.build(floats) if self._factory and floats else self.algorithm

    def acting_weights(self, state: Any) -> Any:
        """What `act` takes: the policy's weights, and for rival teams their opponent pool too."""
        return self.policies.training_weights(state) if self.policies else self.algorithm.weights(state)

    def initial_carry(self, envs: int) -> Any:
        """What `act` keeps between the steps of training."""
        if self.policies:
            return self.policies.training_carry(envs)
        return with_noise(
            self.algorithm.initial_carry(envs), envs, self.spec, self.settings.algo.exploration_correlation
        )

    @property
    def batch(self) -> Batch:
        """The shapes that `update` takes."""
        data = self.algorithm.data
        if isinstance(data, Replay):
            return self.as_batch(self.layout.batch(jax.ShapeDtypeStruct, data.batch))
        return Batch(shapes_of(self.row, data.length + 1), self.carry)

    @property
    def priorities(self) -> Any:
        """The shape of a batch's priorities, if it has them."""
        return (
            jax.ShapeDtypeStruct(self.batch.rows.step.last.shape[1:], np.float32) if self.layout.prioritized else None
        )

    def as_batch(self, sampled: Arrays) -> Batch:
        return Batch(as_row(sampled, self.row), as_carry(sampled, self.carry) if self.layout.carries else ())

    def act(
        self, weights: Any, carry: Any, step: Step, counters: Counters, table: Any = None, first: Any = 0
    ) -> tuple[Any, Arrays, Arrays]:
        """`table` is of the hyperparameters. `first` numbers the batch's first env, if an actor has a share."""
        with layer_precision(self.settings.net.precision):
            if isinstance(self.algorithm, LaggedAlgorithm):
                return count.act_by_env(self.algorithm, weights, carry, step, counters, first)
            floats = {} if table is None else self.hyperparameters.at(table, count.read_clock(counters).steps, jnp)
            return self._explore(self._tuned(floats), weights, carry, step, counters)

    def _explore(
        self, algorithm: Algorithm, weights: Any, carry: Any, step: Step, counters: Counters
    ) -> tuple[Any, Arrays, Arrays]:
        inputs = weights, carry, step, count.read_clock(counters), count.stream_key(counters, count.ACT)
        if isinstance(algorithm, MultiPolicyLearner):
            return algorithm.collect(*inputs)
        if isinstance(carry, NoisyCarry):
            return act_with_noise(algorithm, *inputs, self.settings.algo.exploration_correlation)
        return algorithm.act(*inputs, False)

    def _for_learning(self, batch: Batch, clock: Clock) -> Batch:
        """With the algorithm's own carry, and with any shaped reward, annealed by now, as a part of the reward."""
        step = batch.rows.step
        if step.shaping is not None:
            weight = linear_schedule(1.0, 0.0, clock, self.settings.algo, self.settings.reward_shaping)
            step = step._replace(reward=step.reward + weight * step.shaping, shaping=None)
        return Batch(batch.rows._replace(step=step), inner_carry(batch.carry), batch.weight)

    def update(
        self, state: Any, sums: Float[Array, " sums"], batch: Batch, priorities: Any, counters: Counters, table: Any
    ) -> tuple[Any, Array, Any]:
        """The next state and sums, and new priorities for a batch that came with some."""
        key, clock = count.stream_key(counters, count.UPDATE), count.read_clock(counters)
        floats, batch = self.hyperparameters.at(table, clock.steps, jnp), self._for_learning(batch, clock)
        if priorities is not None:
            beta = linear_schedule(floats["replay.beta"], 1.0, clock, self.settings.algo)
            batch = batch._replace(weight=importance_weights(priorities, beta))
        batch = Batch(split_batch(batch.rows, 1), *split_batch(batch[1:], 0))
        with layer_precision(self.settings.net.precision):
            state, errors, metrics = self._tuned(floats).update(state, batch, clock, key)
        if priorities is not None:
            # A learner that has diverged is named by its metrics, which a spoilt store must not get ahead of.
            priorities = jnp.where(jnp.isfinite(errors), td_priority(errors, floats["replay.alpha"]), priorities)
        if self.spec.actions.continuous and self.spec.actions.bounded and len(metrics) + 1 < len(sums):
            metrics = {**metrics, "action_saturation": action_saturation(batch.rows)}
        self.metric_names = list(metrics)
        values = jnp.array([1.0, *metrics.values()])
        return state, sums + jnp.pad(values, (0, len(sums) - len(values))), priorities

    def draws(self, counters: Counters) -> UInt32[Array, "words batch"]:
        """The random words that pick this update's windows."""
        relabels = bool(self.settings.replay and self.settings.replay.her)
        shape = self.layout.words_per_draw + DRAWS * relabels, self.replay_batch_size
        return jax.random.bits(count.stream_key(counters, count.SAMPLE), shape, jnp.uint32)

    def means(self, sums: Any) -> dict[str, float]:
        """Each metric's mean over the updates in `sums`; nothing if there were none."""
        updates, *totals = np.asarray(sums).tolist()
        return {name: total / updates for name, total in zip(self.metric_names, totals, strict=False) if updates}
