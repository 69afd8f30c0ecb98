"""Craftax: `craftax/NAME`, and envs that derive from its base classes."""

from __future__ import annotations

import importlib
from functools import cached_property
from typing import Any

from snugrl.envs.adapter import Adapter, require_name
from snugrl.envs.adapters.gymnax import GymnaxEnv
from snugrl.envs.host_env import step_limit
from snugrl.envs.jax_agent_env import JaxAgentEnv, Transition
from snugrl.envs.jax_env import JaxEnv
from snugrl.envs.lazy import jax
from snugrl.envs.spaces import read_space
from snugrl.envs.spec import Spec
from snugrl.envs.tracebacks import user_errors
from snugrl.errors import InputError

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
        return bool(_bases(_innermost(env)) & {"EnvironmentAutoReset", "EnvironmentNoAutoReset"})

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> JaxEnv:
        params = env.default_params if params is None else params
        if env is not _innermost(env) and _step_length(env) == 6:  # Its wrapper gives it gymnax's API.
            return GymnaxEnv(env, params)
        if "EnvironmentAutoReset" in _bases(_innermost(env)):
            message = (
                "This Craftax env resets itself, and so drops its final observations. Make it with auto_reset=False."
            )
            raise InputError(message, code="invalid_env")
        return CraftaxEnv(env, params)


def _innermost(env: Any) -> Any:
    own = getattr(env, "__dict__", {})
    inner = own.get("_env", own.get("env"))
    return env if inner is None or not hasattr(env, "default_params") else _innermost(inner)


def _bases(env: Any) -> set[str]:
    return {base.__name__ for base in type(env).__mro__}


def _step_length(env: Any) -> int:
    def step(key: Any, params: Any = env.default_params) -> Any:
        return env.step(key, env.reset(key, params)[1], env.action_space(params).sample(key), params)

    with user_errors("Tracing the env", "env_trace_failed"):
        return len(jax.eval_shape(step, jax.random.key(0)))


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
        obs, state, reward, done, info = self._env.step(key, state, action, params)
        # It has one flag. An ending that would not have come without the time limit is a truncation.
        ends_anyway = self._env.is_terminal(state, params.replace(max_timesteps=state.timestep + 1))
        terminal = done & ((state.timestep < params.max_timesteps) | ends_anyway)
        return Transition(obs, state, reward, terminal, done, {key: info[key] for key in info if key != "discount"})

    def render(self, state: Any) -> tuple[Any, float | None]:
        return self._renderer(state), None

    @cached_property
    def _renderer(self) -> Any:
        game = type(self._env.default_params).__module__.split(".")[1]
        return jax.jit(
            importlib.import_module(f"craftax.{game}.renderer").make_craftax_pixel_renderer(_PIXELS_PER_BLOCK)
        )
