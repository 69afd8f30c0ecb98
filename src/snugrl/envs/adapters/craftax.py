"""Craftax: `craftax/NAME`, and envs that derive from its base classes."""

from __future__ import annotations

import importlib
from functools import cached_property
from typing import Any

from snugrl.envs.adapter import Adapter, require_name
from snugrl.envs.host_env import step_limit
from snugrl.envs.jax_agent_env import JaxAgentEnv, Transition
from snugrl.envs.jax_env import JaxEnv
from snugrl.envs.lazy import jax
from snugrl.envs.spaces import read_space
from snugrl.envs.spec import Spec

_NAMES = [f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")]
_PIXELS_PER_BLOCK = 16


class CraftaxAdapter(Adapter):
    """The adapter for Craftax. An env may come alone, or in a pair with its parameters."""

    prefixes = ("craftax/",)
    extra = "craftax"
    packages = ("craftax",)

    def make(self, library: str, name: str, env_args: dict[str, Any]) -> tuple[Any, Any]:
        self.require("craftax", f"craftax/{name}")
        name = require_name(name, _NAMES, "Craftax has no env")
        env = importlib.import_module("craftax.craftax_env").make_craftax_env_from_name(name, auto_reset=False)
        return env, env.default_params.replace(**env_args)

    def takes(self, env: Any) -> bool:
        return hasattr(env, "default_params") and hasattr(env, "static_env_params") and hasattr(env, "is_terminal")

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> JaxEnv:
        return CraftaxEnv(env, env.default_params if params is None else params)


class CraftaxEnv(JaxAgentEnv):
    """A Craftax env with its parameters."""

    truncates_itself = renders = True

    def __init__(self, env: Any, params: Any) -> None:
        self._env = env
        super().__init__(params)

    def read_spec(self, params: Any) -> Spec:
        observations, actions = self._env.observation_space(params), self._env.action_space(params)
        return Spec(
            read_space(observations, "obs"), read_space(actions, "action"), None, step_limit(params.max_timesteps)
        )

    def first(self, key: Any, params: Any) -> tuple[Any, Any]:
        return self._env.reset(key, params)  # type: ignore[no-any-return]

    def transition(self, key: Any, state: Any, action: Any, params: Any) -> Transition:
        # The `step` of a class that resets itself would make a new world each time, and drop the final observation.
        resets = any(base.__name__ == "EnvironmentAutoReset" for base in type(self._env).__mro__)
        obs, state, reward, done, info = (self._env.step_env if resets else self._env.step)(key, state, action, params)
        # It has one flag. An ending that would not have come without the time limit is a truncation.
        terminal = done & self._env.is_terminal(state, params.replace(max_timesteps=state.timestep + 1))
        return Transition(obs, state, reward, terminal, done, {key: info[key] for key in info if key != "discount"})

    def render(self, state: Any) -> tuple[Any, float | None]:
        return self._renderer(state), None

    @cached_property
    def _renderer(self) -> Any:
        game = type(self._env.default_params).__module__.split(".")[1]
        return jax.jit(
            importlib.import_module(f"craftax.{game}.renderer").make_craftax_pixel_renderer(_PIXELS_PER_BLOCK)
        )
