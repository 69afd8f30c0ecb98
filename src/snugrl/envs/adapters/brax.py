"""Envs with Brax's interface, and MuJoCo Playground's, which have it: `playground/NAME`."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from snugrl.envs.adapter import Adapter, require_name
from snugrl.envs.host_env import wrapper_attr, wrapper_chain
from snugrl.envs.jax_agent_env import JaxAgentEnv, Transition, require_bare
from snugrl.envs.jax_env import JaxEnv
from snugrl.envs.lazy import jax, jnp
from snugrl.envs.spaces import make_leaf
from snugrl.envs.spec import Spec
from snugrl.errors import InputError

_EPISODE_LENGTH = 1000  # Brax's own default
_PRIVILEGED = "privileged_state"


class BraxAdapter(Adapter):
    """The adapter for Brax's interface. An env may come in a pair with a model, which then replaces its own."""

    prefixes = ("playground/",)
    extra = "playground"
    packages = ("playground", "mujoco-mjx", "brax")

    def make(self, library: str, name: str, env_args: dict[str, Any]) -> Any:
        registry = self.require("mujoco_playground", f"playground/{name}").registry
        name = require_name(name, registry.ALL_ENVS, "MuJoCo Playground has no env")
        return registry.load(name, config_overrides={"impl": "jax"} | env_args)

    def takes(self, env: Any) -> bool:
        return hasattr(env, "action_size") and not hasattr(env, "action_space") and hasattr(env, "step")

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> JaxEnv:
        return BraxEnv(env, params)


class BraxEnv(JaxAgentEnv):
    """An env whose `reset` and `step` return a state with `obs`, `reward` and `done`."""

    spec_reads_params = False

    def __init__(self, env: Any, model: Any) -> None:
        require_bare(env, "Use brax.envs.get_environment(NAME), or create(NAME, auto_reset=False).")
        config = getattr(env, "_config", {})
        if config.get("impl", "jax") != "jax":
            message = f"The env's impl is {config['impl']!r}, whose state snugrl cannot batch. Set it to 'jax'."
            raise InputError(message, code="invalid_env")
        self._withheld = {_PRIVILEGED}
        self._env, self.renders = env, hasattr(env, "render")
        self._model_home = None if model is None else _model_home(env)
        # Brax's EpisodeWrapper repeats actions itself. Playground leaves its config's to the trainer.
        wrapped = wrapper_attr(env, "action_repeat")
        self._repeat = 1 if wrapped else config.get("action_repeat", 1)
        length = wrapper_attr(env, "episode_length") or config.get("episode_length", _EPISODE_LENGTH)
        self._limit = math.ceil(length / (wrapped or self._repeat))
        super().__init__(model)

    def reveal(self, keys: Collection[str]) -> None:
        if self._withheld & {*keys}:
            self._withheld = set()
            super().__init__(self._params)

    def read_spec(self, params: Any) -> Spec:
        obs = jax.eval_shape(lambda key: self.first(key, params)[0], jax.random.key(0))
        observations = jax.tree.map(lambda x: make_leaf("Box", x.dtype, x.shape, *_bounds(x.dtype)), obs)
        return Spec(observations, make_leaf("Box", "float32", self._env.action_size, -1, 1), None, self._limit)

    def first(self, key: Any, params: Any) -> tuple[Any, Any]:
        with self._model(params):
            state = self._env.reset(jax.random.key_data(key))
        return self._sensed(state.obs), state

    def transition(self, key: Any, state: Any, action: Any, params: Any) -> Transition:
        with self._model(params):
            state = self._env.step(state, action)
            reward = state.reward
            for _ in range(self._repeat - 1):
                # A step changes its argument's dicts, so it gets a copy.
                after, ended = self._env.step(jax.tree.map(lambda x: x, state), action), state.done > 0
                state = jax.tree.map(partial(jnp.where, ended), state, after)
                reward += jnp.where(ended, 0, after.reward)
        done, truncated = state.done > 0, getattr(state, "info", {}).get("truncation", 0) > 0
        terminal = jnp.logical_and(done, jnp.logical_not(truncated))
        return Transition(self._sensed(state.obs), state, reward, terminal, truncated, getattr(state, "metrics", None))

    def render(self, state: Any) -> tuple[Any, float | None]:
        shown = [state.pipeline_state] if hasattr(state, "pipeline_state") else state
        frames = self._env.render(shown)
        seconds = float(getattr(self._env, "dt", 0)) * self._repeat
        return frames[0] if isinstance(frames, list) else frames, 1 / seconds if seconds else None

    def _sensed(self, obs: Any) -> Any:
        """An observation without what only the simulator knows, on which no policy may depend unasked."""
        return {key: x for key, x in obs.items() if key not in self._withheld} if isinstance(obs, Mapping) else obs

    @contextmanager
    def _model(self, model: Any) -> Iterator[None]:
        """The env keeps its model in an attribute. Both libraries randomise it by swapping that while they trace."""
        if self._model_home is None:
            yield
            return
        own = getattr(*self._model_home)
        setattr(*self._model_home, model)
        try:
            yield
        finally:
            setattr(*self._model_home, own)


def _model_home(env: Any) -> tuple[Any, str]:
    """The object and the attribute that hold the env's model."""
    layers = wrapper_chain(env)
    innermost = getattr(env, "unwrapped", layers[-1])
    name = next((name for name in ("_mjx_model", "sys") if name in vars(innermost)), None)
    if name is None or any(
        hasattr(method, "lower") for each in (*layers, innermost) for method in (each.reset, each.step)
    ):
        raise InputError(
            "The env came with a model, which cannot replace its own. Keep that as sys or _mjx_model on "
            "env.unwrapped, and do not jit reset or step, which would keep the first one.",
            code="invalid_env",
        )
    return innermost, name


def _bounds(dtype: Any) -> tuple[float, float]:
    return (0, 255) if dtype == "uint8" else (-math.inf, math.inf)
