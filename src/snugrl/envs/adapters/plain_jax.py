"""A JAX env of the user's own, which derives from no library. docs/jax-envs.md has its interface."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any

from snugrl.envs.adapter import Adapter
from snugrl.envs.host_env import has_mask, step_limit
from snugrl.envs.jax_agent_env import JaxAgentEnv, Transition
from snugrl.envs.jax_env import JaxEnv
from snugrl.envs.lazy import jnp
from snugrl.envs.spaces import read_space
from snugrl.envs.spec import MASK_KEY, Spec
from snugrl.errors import InputError

_RETURNS = {"reset": ("obs", "state"), "step": ("obs", "state", "reward", "terminated", "truncated", "info")}


class PlainJaxAdapter(Adapter):
    """The adapter for an env whose `step` needs a `state`, or whose `reset` needs a key."""

    def takes(self, env: Any) -> bool:
        return _needs(env, "step", "state") or _needs(env, "reset", "key", "rng")

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> JaxEnv:
        return PlainJaxEnv(env, params)


class PlainJaxEnv(JaxAgentEnv):
    """Gives each of the env's methods the arguments that it names."""

    def __init__(self, env: Any, params: Any) -> None:
        missing = [name for name in ("observation_space", "action_space", "reset") if not hasattr(env, name)]
        if missing or not _needs(env, "step", "state"):
            lack = ", ".join(missing) or "step with an argument called state"
            raise InputError(f"The env looks like a JAX env, and has no {lack}. Add that.", code="invalid_env")
        if params is not None and not any(
            "params" in inspect.signature(each).parameters for each in (env.reset, env.step)
        ):
            message = "The env came with parameters, and neither reset nor step takes them. Add the argument params."
            raise InputError(message, code="invalid_env")
        self._env, self.renders = env, hasattr(env, "render")
        super().__init__(getattr(env, "default_params", None) if params is None else params)

    def read_spec(self, params: Any) -> Spec:
        members = {name: getattr(self._env, name, None) for name in ("observation_space", "action_space", "max_steps")}
        observations, actions, limit = (
            self._call(name, params=params) if callable(member) else member for name, member in members.items()
        )
        return Spec.of_agent(read_space(observations, "obs"), read_space(actions, "action"), None, step_limit(limit))

    def first(self, key: Any, params: Any) -> tuple[Any, Any]:
        return self._call("reset", key=key, rng=key, params=params)  # type: ignore[no-any-return]

    def transition(self, key: Any, state: Any, action: Any, params: Any) -> Transition:
        result = Transition(*self._call("step", key=key, rng=key, state=state, action=action, params=params))
        if (
            not self.spec.mask
            and any(has_mask(part) for part in (result.obs, result.info))
            and self.spec.actions.choices
        ):
            message = f'The env gives an action mask. Put it in obs["{MASK_KEY}"], and declare it in a Dict space.'
            raise InputError(message, code="missing_mask")
        if jnp.result_type(result.reward).kind == "b" and jnp.result_type(result.terminal).kind == "f":
            message = (
                f"step returned a flag as its reward, and a float as terminated. Return {', '.join(_RETURNS['step'])}."
            )
            raise InputError(message, code="invalid_env_output")
        return result

    def render(self, state: Any) -> tuple[Any, float | None]:
        return self._env.render(state), getattr(self._env, "metadata", {}).get("render_fps")

    def _call(self, name: str, **offered: Any) -> Any:
        method, arguments = getattr(self._env, name), {}
        for parameter in inspect.signature(method).parameters.values():
            if offered.get(parameter.name) is not None:
                arguments[parameter.name] = offered[parameter.name]
            elif parameter.default is parameter.empty and not parameter.kind.name.startswith("VAR"):
                fix = f"Name its arguments from: {', '.join(offered)}."
                fix = "Return (env, params) from a function." if parameter.name == "params" else fix
                message = f"The env's {name} needs the argument {parameter.name}, which snugrl does not have. {fix}"
                raise InputError(message, code="invalid_env")
        result = method(**arguments)
        count = len(result) if isinstance(result, tuple | list) else 1
        if name in _RETURNS and count != len(_RETURNS[name]):
            message = f"{name} returned {count} value{'s' * (count != 1)}. Return {', '.join(_RETURNS[name])}."
            raise InputError(message, code="invalid_env_output")
        return result


def _needs(env: Any, method: str, *names: str) -> bool:
    """Whether the env has such a method, which cannot be called without an argument of one of these names."""
    with suppress(AttributeError, TypeError, ValueError):  # Not all that can be called has a signature.
        found = inspect.signature(getattr(env, method)).parameters
        return any(name in found and found[name].default is inspect.Parameter.empty for name in names)
    return False
