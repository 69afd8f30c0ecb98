"""A JAX env of the user's own, which derives from no library. docs/jax-envs.md has its interface."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any

from snugrl.envs.adapter import Adapter
from snugrl.envs.host_env import step_limit
from snugrl.envs.jax_agent_env import JaxAgentEnv, Transition
from snugrl.envs.jax_env import JaxEnv
from snugrl.envs.lazy import jax
from snugrl.envs.spaces import read_space
from snugrl.envs.spec import Spec
from snugrl.errors import InputError

_RETURNS = {"reset": ("obs", "state"), "step": ("obs", "state", "reward", "terminated", "truncated", "info")}


class PlainJaxAdapter(Adapter):
    """The adapter for an env whose `step` needs a `state`."""

    def takes(self, env: Any) -> bool:
        with suppress(AttributeError, KeyError, TypeError, ValueError):  # Not all that can be called has a signature.
            return inspect.signature(env.step).parameters["state"].default is inspect.Parameter.empty
        return False

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> JaxEnv:
        return PlainJaxEnv(env, params)


class PlainJaxEnv(JaxAgentEnv):
    """Gives each of the env's methods the arguments that it names."""

    def __init__(self, env: Any, params: Any) -> None:
        if missing := [name for name in ("observation_space", "action_space", "reset") if not hasattr(env, name)]:
            message = f"The env's step takes a state, as in a JAX env, and it has no {', '.join(missing)}. Add that."
            raise InputError(message, code="invalid_env")
        if params is not None and not any(
            "params" in inspect.signature(each).parameters for each in (env.reset, env.step)
        ):
            message = "The env came with parameters, and neither reset nor step takes them. Add the argument params."
            raise InputError(message, code="invalid_env")
        self._env, self.renders = env, hasattr(env, "render")
        super().__init__(params)

    def read_spec(self, params: Any) -> Spec:
        observations, actions = (
            self._call(name, params=params) if callable(space := getattr(self._env, name)) else space
            for name in ("observation_space", "action_space")
        )
        limit = step_limit(getattr(self._env, "max_steps", None))
        return Spec.of_agent(read_space(observations, "obs"), read_space(actions, "action"), None, limit)

    def first(self, key: Any, params: Any) -> tuple[Any, Any]:
        return self._call("reset", key=key, rng=key, params=params)  # type: ignore[no-any-return]

    def transition(self, key: Any, state: Any, action: Any, params: Any) -> Transition:
        before = _kinds(state)
        result = Transition(*self._call("step", key=key, rng=key, state=state, action=action, params=params))
        after = _kinds(result.state)
        if name := next((name for name in before | after if before.get(name) != after.get(name)), None):
            raise InputError(
                f"{name} is {before.get(name, 'missing')} after reset, and {after.get(name, 'missing')} after step. "
                "Keep each part of the state in one shape and type. Start a float at 0.0, not 0.",
                code="invalid_env_output",
            )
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


def _kinds(state: Any) -> dict[str, str]:
    found = ((path, jax.typeof(leaf)) for path, leaf in jax.tree.leaves_with_path(state))
    return {f"state{jax.tree_util.keystr(path)}": f"{kind.dtype} {kind.shape}" for path, kind in found}
