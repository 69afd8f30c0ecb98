"""A batch of JAX envs with its episode statistics: pure functions for the fused loop, and a VectorEnv over them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from snugrl.compiling import compile_program, from_named_arrays, named_arrays, shapes_of, targets_cpu, tree_bytes
from snugrl.envs.info import numbers_in
from snugrl.envs.jax_env import JaxEnv, JaxEnvBatch
from snugrl.envs.script import Script, marked_as_failed
from snugrl.envs.step import Arrays, Episode, Step, add_prefix, strip_prefix
from snugrl.envs.vector.journal import EnvCall
from snugrl.errors import FaultError, InputError
from snugrl.learners import whole
from snugrl.seeding import Role, key_words

_OK, _BAD_ACTION, _BAD_OBS, _BAD_REWARD, _EMPTY_MASK, _OUT_OF_SPACE, _FAILED_SCRIPT = range(7)


class EpisodeStats(NamedTuple):
    """What the host needs to know of one tick, per env."""

    moved: Any
    ended: Any
    total_reward: Any
    length: Any
    fault: Any
    won: Any
    """None for an env that has no wins."""
    returns: Any = None
    """Of each agent of a team."""
    info: Any = None
    """The numbers in each env's `info`. An `EnvBatch` does not keep them."""


class EnvBatch(NamedTuple):
    """The whole state of a batch of JAX envs. Its field names are checkpoint keys."""

    state: Any
    step: Step
    tally: EpisodeStats
    key: Any
    pool: Any = None
    """Of first states, or in self-play of opponents."""


def start_envs(env: JaxEnvBatch, count: int, key_data: Any) -> EnvBatch:
    keys = jax.random.split(jax.random.wrap_key_data(key_data), count + 1)
    with _full_precision():
        state, step, in_space, won, *_ = env.reset(keys[1:])
    no = jnp.zeros(count, bool)
    faults, returns = _faults(env, step, in_space, {}), jnp.zeros_like(step.reward) if env.spec.team else None
    stats = EpisodeStats(no, no, jnp.zeros(count), jnp.zeros(count, jnp.int32), faults, won, returns)
    return EnvBatch(state, step, stats, jax.random.key_data(keys[0]), env.empty_pool(keys[1:]))


def tick_envs(env: JaxEnvBatch, batch: EnvBatch, action: Arrays) -> tuple[EnvBatch, EpisodeStats]:
    # These flags are all that learners have to tell each other in a tick.
    last = whole(batch.step.last)
    moved, keys = whole((~last, jax.random.split(jax.random.wrap_key_data(batch.key), len(last) + 1)))
    with _full_precision():
        output, pool = env.tick(batch.state, last, action, keys[1:], batch.pool)
    state, step, in_space, won, info, payoff = output
    total_reward = jnp.where(moved, batch.tally.total_reward + step.reward.reshape(len(moved), -1).mean(1), 0.0)
    total_reward = total_reward if payoff is None else payoff
    length = jnp.where(moved, batch.tally.length + 1, 0)
    returns = jnp.where(moved[:, None], batch.tally.returns + step.reward, 0.0) if env.spec.team else None
    stats = EpisodeStats(moved, step.last, total_reward, length, _faults(env, step, in_space, action), won, returns)
    return EnvBatch(state, step, stats, jax.random.key_data(keys[0]), pool), stats._replace(info=info)


def _full_precision() -> AbstractContextManager[None]:
    """A GPU would round an env's matmuls to TensorFloat-32, and so simulate other physics than a CPU does."""
    return nullcontext() if targets_cpu() else jax.default_matmul_precision("highest")


def refuse_call(call: EnvCall) -> NoReturn:
    message = f"A JAX env is compiled in, so {call.method} cannot be called on it. Keep what changes in its state."
    raise InputError(message, code="jax_env_call")


def read_episodes(stats: EpisodeStats, steps: int) -> tuple[int, list[Episode]]:
    """The new count of steps and the episodes that ended, from NumPy statistics of [ticks, envs]. Raises any fault."""
    reached = steps + np.cumsum(stats.moved).reshape(stats.moved.shape)
    if stats.fault.any():
        tick, env = np.argwhere(stats.fault)[0]
        fault = stats.fault[tick, env]
        where = f"at step {stats.length[tick, env]} of an episode (step {reached[tick, env]:,} in all)"
        if fault == _EMPTY_MASK:
            message = f"Env {env}'s action mask allows no action {where}. Allow one, or end the episode there."
            raise InputError(message, code="empty_mask")
        if fault == _OUT_OF_SPACE:
            raise InputError(
                f"Env {env}'s observation does not fit its space {where}: a fraction came where integers are "
                "declared, or a category outside its range. Declare a float Box, or widen the range.",
                code="observation_mismatch",
            )
        if fault == _FAILED_SCRIPT and Script.failure:
            raise Script.failure
        if fault in (_BAD_ACTION, _FAILED_SCRIPT):
            message = f"The policy gave env {env} a NaN or infinite action {where}. Lower algo.lr."
            raise FaultError(message, kind="nonfinite", source="learner")
        what = "observation" if fault == _BAD_OBS else "reward"
        message = f"Env {env} returned NaN or infinity in its {what} {where}. Nothing learned from it is kept."
        raise FaultError(message, kind="nonfinite", source="env")
    ended = np.nonzero(stats.ended)
    columns = (reached[ended], ended[1], stats.total_reward[ended], stats.length[ended])
    won = () if stats.won is None else (stats.won[ended],)
    episodes = [Episode(*row) for row in zip(*(column.tolist() for column in columns + won), strict=True)]
    if stats.returns is not None:
        by_agent = (dict(enumerate(returns)) for returns in stats.returns[ended].tolist())
        episodes = [episode._replace(returns=returns) for episode, returns in zip(episodes, by_agent, strict=True)]
    if stats.info:
        rows = zip(*(column[ended].tolist() for column in stats.info.values()), strict=True)
        infos = (numbers_in(dict(zip(stats.info, row, strict=True))) for row in rows)
        episodes = [episode._replace(info=info) for episode, info in zip(episodes, infos, strict=True)]
    return int(reached[-1, -1]), episodes


def read_episode_stats(stats: EpisodeStats, steps: int) -> tuple[int, list[Episode]]:
    """`read_episodes` for a single tick."""
    return read_episodes(jax.tree.map(lambda column: np.asarray(column)[None], stats), steps)


def _faults(env: JaxEnvBatch, step: Step, in_space: Any, action: Arrays) -> Any:
    def nonfinite(arrays: Any) -> Any:
        found = jnp.zeros_like(step.last)
        for array in jax.tree.leaves(arrays):
            if array.dtype.kind == "f":
                found |= ~jnp.isfinite(array).reshape(len(found), -1).all(1)
        return found

    empty = jnp.zeros_like(step.last)
    if step.legal is not None:
        empty = ~env.spec.actions.has_legal_action(step.legal, jnp).reshape(len(empty), -1).all(1)
    faults = {
        **({_FAILED_SCRIPT: marked_as_failed(action)} if env.spec.team and action else {}),
        _BAD_ACTION: nonfinite(action),
        _BAD_OBS: nonfinite((step.obs, step.state)),
        _BAD_REWARD: nonfinite((step.reward, step.shaping)),
        _EMPTY_MASK: empty,
        _OUT_OF_SPACE: ~in_space,
    }
    return jnp.select(list(faults.values()), list(faults), _OK).astype(jnp.int8)


def batch_shapes(env: JaxEnvBatch, count: int) -> EnvBatch:
    return jax.eval_shape(lambda key_data: start_envs(env, count, key_data), key_words(0, "env"))  # type: ignore[no-any-return]


class JaxVectorEnv:
    """A VectorEnv over a JAX env, for evaluation and for runs whose replay buffer lives on the host."""

    def __init__(self, env: JaxEnv, count: int) -> None:
        self._env = env
        self._shapes = self._batch = batch_shapes(env, count)
        action = shapes_of(env.spec.zero_action(), count)
        self._start = compile_program(lambda key_data: start_envs(env, count, key_data), key_words(0, "env"))
        self._tick = compile_program(lambda batch, action: tick_envs(env, batch, action), self._shapes, action)
        self.working_bytes = tree_bytes(self._shapes) + max(self._start.working_bytes, self._tick.working_bytes)
        self.current = env.spec.zero_step(count)
        self.steps = 0
        self.finished: list[Episode] = []
        self.seconds: dict[str, float] = {}

    def start(self, seed: int, role: Role, episode: int = 0) -> None:
        self.steps = 0
        self._set_batch(self._start.run(key_words(seed, role, episode)))
        read_episode_stats(self._batch.tally, 0)

    def step_async(self, action: Arrays, active: Sequence[int] | None = None) -> None:
        self._batch, self._stats = self._tick.run(self._batch, action)

    def step_wait(self) -> Sequence[int]:
        self._set_batch(self._batch)
        self.steps, episodes = read_episode_stats(self._stats, self.steps)
        self.finished += episodes
        return ()

    def returns(self) -> Sequence[float]:
        return np.asarray(self._batch.tally.total_reward).tolist()  # type: ignore[no-any-return]

    def frame(self) -> tuple[Any, float | None]:
        """What the first env renders, if anything, and the frames a second that it declares."""
        if not self._env.renders:
            return None, None
        return self._env.frame(jax.tree.map(lambda x: x[0], self._batch.state))

    def call(self, call: EnvCall) -> list[Any]:
        refuse_call(call)

    def snapshot(self) -> Arrays:
        return {**add_prefix("batch", named_arrays(self._batch)), "steps": np.array(self.steps)}

    def restore(self, seed: int, saved: Arrays) -> list[int]:
        self.steps = int(saved["steps"])
        self._set_batch(from_named_arrays(self._shapes, strip_prefix("batch", saved)))
        return []

    def _set_batch(self, batch: EnvBatch) -> None:
        self._batch = batch
        jax.tree.map(np.copyto, self.current, batch.step)
