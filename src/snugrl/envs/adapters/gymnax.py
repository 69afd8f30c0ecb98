"""gymnax: `gymnax/NAME`, and JAX envs with its API."""

from __future__ import annotations

from typing import Any

from snugrl.envs.adapter import Adapter, require_name
from snugrl.envs.host_env import step_limit
from snugrl.envs.jax_agent_env import JaxAgentEnv, Transition
from snugrl.envs.jax_env import JaxEnv
from snugrl.envs.spaces import read_space
from snugrl.envs.spec import MASK_KEY, Spec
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
        return hasattr(env, "default_params") and callable(getattr(env, "observation_space", None))

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> JaxEnv:
        return GymnaxEnv(env, env.default_params if params is None else params)


class GymnaxEnv(JaxAgentEnv):
    """A gymnax env with its parameters."""

    truncates_itself = True
    pools_resets = False  # Each of its steps computes a reset anyway.

    def __init__(self, env: Any, params: Any) -> None:
        self._env = env
        super().__init__(params)

    def read_spec(self, params: Any) -> Spec:
        observations = read_space(self._env.observation_space(params), "obs")
        masked = isinstance(observations, dict) and MASK_KEY in observations
        limit = step_limit(getattr(params, "max_steps_in_episode", None))
        return Spec(
            observations, read_space(self._env.action_space(params), "action"), "obs" if masked else None, limit
        )

    def first(self, key: Any, params: Any) -> tuple[Any, Any]:
        return self._env.reset(key, params)  # type: ignore[no-any-return]

    def transition(self, key: Any, state: Any, action: Any, params: Any) -> Transition:
        result = self._env.step(key, state, action, params)
        if len(result) != 6:
            raise InputError(
                f"The env has default_params, as gymnax's have, and its step returned {len(result)} values. Derive it "
                "from the Environment of gymnax 1.1, whose step returns 6, or write a plain JAX env without them.",
                code="invalid_env_output",
            )
        _, state, reward, terminal, truncated, info = result
        own = {key: value for key, value in info.items() if key not in ("discount", "terminated", "truncated")}
        # gymnax resets in the same step. The final observation gets its own row, and the next tick resets again.
        return Transition(info["final_observation"], state, reward, terminal, truncated, own)
