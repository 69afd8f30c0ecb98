"""gymnax: `gymnax/NAME`, and JAX envs with its API."""

from __future__ import annotations

from typing import Any

from snugrl.envs.adapter import Adapter, require_name
from snugrl.envs.host_env import step_limit
from snugrl.envs.info import numbers_in
from snugrl.envs.jax_env import EnvOutput, JaxEnv, read_mask, read_observation, traced_number
from snugrl.envs.lazy import jnp
from snugrl.envs.observations import select_leaf
from snugrl.envs.spaces import read_space
from snugrl.envs.spec import MASK_KEY, Spec
from snugrl.envs.step import Arrays, Step
from snugrl.errors import InputError


class GymnaxAdapter(Adapter):
    """The adapter for gymnax. An env may come alone, or in a pair with its parameters."""

    prefixes = ("gymnax/",)
    extra = "jaxenvs"
    packages = ("gymnax",)

    def make(self, library: str, name: str, env_args: dict[str, Any]) -> tuple[Any, Any]:
        gymnax = self.require("gymnax", f"gymnax/{name}")
        name = require_name(name, gymnax.registered_envs, "gymnax has no env")
        # gymnax splits its options between the constructor and the parameters.
        _, defaults = gymnax.make(name)
        env, params = gymnax.make(name, **{key: value for key, value in env_args.items() if not hasattr(defaults, key)})
        return env, params.replace(**{key: value for key, value in env_args.items() if hasattr(defaults, key)})

    def takes(self, env: Any) -> bool:
        return hasattr(env, "default_params")

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> JaxEnv:
        return GymnaxEnv(env, env.default_params if params is None else params)


class GymnaxEnv(JaxEnv):
    """A gymnax env with fixed parameters."""

    def __init__(self, env: Any, params: Any) -> None:
        self._env, self._params = env, params
        with self._reading_spec():
            observations = read_space(env.observation_space(params), "obs")
            masked = isinstance(observations, dict) and MASK_KEY in observations
            limit = step_limit(getattr(params, "max_steps_in_episode", None))
            actions = read_space(env.action_space(params), "action")
            self.spec = Spec(observations, actions, "obs" if masked else None, limit)

    def _reset(self, key: Any) -> EnvOutput:
        obs, state = self._env.reset(key, self._params)
        return self._output(state, obs, 0.0, first=True, terminal=False, truncated=False)

    def _step(self, state: Any, action: Arrays, key: Any) -> EnvOutput:
        result = self._env.step(key, state, self.spec.actions.for_env(action, jnp), self._params)
        if len(result) != 6:
            message = f"step returned {len(result)} values, and gymnax 1.1 returns 6. Upgrade gymnax."
            raise InputError(message, code="invalid_env_output")
        _, state, reward, terminal, truncated, info = result
        # gymnax resets in the same step. The final observation gets its own row, and the next tick resets again.
        obs = info["final_observation"]
        output = self._output(state, obs, reward, first=False, terminal=terminal, truncated=truncated)
        own = {key: value for key, value in info.items() if key not in ("discount", "terminated", "truncated")}
        return output._replace(info=numbers_in(own, traced_number))

    def _output(self, state: Any, raw: Any, reward: Any, *, first: bool, terminal: Any, truncated: Any) -> EnvOutput:
        obs, in_space = read_observation(self.spec, raw)
        terminal, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in (terminal, truncated))
        last = terminal | truncated
        legal = None
        if self.spec.mask:
            legal = read_mask(self.spec, select_leaf(self.spec, raw, (MASK_KEY,)))
            legal |= terminal | (truncated & ~self.spec.actions.has_legal_action(legal, jnp))
        reward = jnp.asarray(reward, jnp.float32).reshape(())
        return EnvOutput(state, Step(obs, reward, jnp.asarray(first), last, terminal, legal), in_space | terminal)
