"""The adapter for gymnax envs: a batch of them as two pure functions that emit Steps."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from snugrl.envs.observations import mismatch, pick
from snugrl.envs.spaces import read_space
from snugrl.envs.spec import MASK_KEY, Spec
from snugrl.envs.step import Arrays, Step
from snugrl.envs.user_code import user_traceback
from snugrl.errors import InputError, SnugError


class Arrival(NamedTuple):
    state: Any
    step: Step
    fits: Any
    """Whether the observation's integers and categories are what its space declares."""


class JaxEnv:
    """A gymnax env with its parameters. It is stateless, so one object serves every copy and seed."""

    def __init__(self, env: Any, params: Any) -> None:
        self._env, self._params = env, params
        try:
            observations = read_space(env.observation_space(params), "obs")
            masked = isinstance(observations, dict) and MASK_KEY in observations
            limit = getattr(params, "max_steps_in_episode", None)
            actions = read_space(env.action_space(params), "action")
            self.spec = Spec(observations, actions, "obs" if masked else None, int(limit) if limit else None)
            jax.eval_shape(self._try_once)
        except SnugError:
            raise
        except Exception as error:
            raise InputError(f"Tracing the env failed.\n{user_traceback(error)}") from error

    def reset(self, keys: PRNGKeyArray) -> Arrival:
        """Starts an episode for each key."""
        return jax.vmap(self._reset)(keys)

    def tick(self, state: Any, last: Any, action: Arrays, keys: PRNGKeyArray) -> Arrival:
        """Steps each env, or resets it if its step was the `last`."""
        return jax.vmap(self._tick)(state, last, action, keys)

    def _try_once(self) -> None:
        keys = jax.random.split(jax.random.key(0), 1)
        state, step, _ = self.reset(keys)
        self.tick(state, step.last, jax.tree.map(jnp.asarray, self.spec.actions.zeros(1)), keys)

    def _reset(self, key: PRNGKeyArray) -> Arrival:
        obs, state = self._env.reset(key, self._params)
        # Weak types would make the state's type differ between a reset and a step.
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
        return self._arrive(state, obs, 0.0, first=True, terminal=False, truncated=False)

    def _tick(self, state: Any, last: Any, action: Arrays, key: PRNGKeyArray) -> Arrival:
        result = self._env.step(key, state, self.spec.actions.for_env(action, jnp), self._params)
        if len(result) != 6:
            raise InputError(f"step returned {len(result)} values, and gymnax 1.1 returns 6. Upgrade gymnax.")
        _, stepped, reward, terminal, truncated, info = result
        # gymnax resets in the same step. The final observation gets its own row, and the next tick resets again.
        moved = self._arrive(
            stepped, info["final_observation"], reward, first=False, terminal=terminal, truncated=truncated
        )
        return jax.tree.map(  # type: ignore[no-any-return]
            lambda fresh, old: jnp.where(last, fresh, old).astype(fresh.dtype), self._reset(key), moved
        )

    def _arrive(self, state: Any, raw: Any, reward: Any, *, first: bool, terminal: Any, truncated: Any) -> Arrival:
        obs, fits = {}, jnp.asarray(True)
        for name, (path, leaf) in self.spec.paths.items():
            value = pick(self.spec, raw, path)
            if not hasattr(value, "shape") or (value.shape != leaf.shape and (value.size, leaf.size) != (1, 1)):
                example = jax.tree.map(lambda x: np.zeros(jnp.shape(x), jnp.result_type(x)), raw)
                raise mismatch(self.spec, f"{name} is declared as {leaf}, and something else came.", example)
            value = jnp.reshape(value, leaf.shape)
            obs[name] = value.astype(leaf.stored_dtype)
            if leaf.stored_dtype.kind != "f":
                fits &= (obs[name] == value).all()
            if leaf.kind != "Box":
                fits &= ((value >= leaf.low) & (value <= leaf.high)).all()
        terminal, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in (terminal, truncated))
        last, legal = terminal | truncated, None
        if self.spec.mask:
            legal = jnp.ravel(pick(self.spec, raw, (MASK_KEY,))).astype(bool) | last
            self.spec.actions.read_mask(np.ones(legal.shape, bool))  # Its size is all that is known while tracing.
        reward = jnp.asarray(reward, jnp.float32).reshape(())
        return Arrival(state, Step(obs, reward, jnp.asarray(first), last, terminal, legal), fits)
