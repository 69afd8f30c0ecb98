"""Jumanji: `jumanji/NAME`, and envs with its API."""

from __future__ import annotations

import math
import warnings
from typing import Any

from snugrl.envs.adapter import Adapter, require_name
from snugrl.envs.host_env import step_limit
from snugrl.envs.jax_agent_env import JaxAgentEnv, Transition, require_bare
from snugrl.envs.jax_env import JaxEnv
from snugrl.envs.lazy import jax, jnp, np
from snugrl.envs.spaces import ABSENT, Leaf, Space, make_leaf, part_of
from snugrl.envs.spec import MASK_KEY, Spec
from snugrl.errors import InputError

_MASK_SOURCE = "field"


class JumanjiAdapter(Adapter):
    """The adapter for Jumanji."""

    prefixes = ("jumanji/",)
    extra = "jumanji"
    packages = ("jumanji",)
    mask_source = _MASK_SOURCE

    def make(self, library: str, name: str, env_args: dict[str, Any]) -> Any:
        jumanji = self.require("jumanji", f"jumanji/{name}")
        return jumanji.make(require_name(name, jumanji.registered_environments(), "Jumanji has no env"), **env_args)

    def takes(self, env: Any) -> bool:
        # The specs of a dm_env env are methods.
        return hasattr(getattr(env, "action_spec", None), "generate_value") and not hasattr(env, "action_space")

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> JaxEnv:
        if params is not None:
            raise InputError("A Jumanji env takes no parameters. Give it alone.", code="invalid_env")
        return JumanjiEnv(env)

    def policy_input(self, spec: Spec, obs: Any, mask: Any) -> tuple[Any, Any]:
        own = part_of(obs, MASK_KEY)
        fits = own is not ABSENT and np.size(own) % spec.actions.mask_size == 0
        return obs, _never_empty(spec, own, np) if mask is None and fits else mask


class JumanjiEnv(JaxAgentEnv):
    """A Jumanji env. If its mask has an entry for each combination of choices, those become one Discrete choice."""

    truncates_itself = renders = True

    def __init__(self, env: Any) -> None:
        require_bare(env, "Leave that out.")
        self._env, self._joint = env, False
        super().__init__()

    def read_spec(self, params: Any) -> Spec:
        observations, actions = (
            _read_spec(self._env.observation_spec, "obs"),
            _read_spec(self._env.action_spec, "action"),
        )
        mask = observations.pop(MASK_KEY, None) if isinstance(observations, dict) else None
        if isinstance(mask, Leaf) and isinstance(actions, Leaf) and actions.dtype.kind != "f":
            self._joint = actions.kind != "Box" and mask.size != actions.options.sum()
            if self._joint:
                self._choices, actions = mask.shape, make_leaf("Discrete", actions.dtype, (), 0, mask.size - 1)
            elif actions.kind == "Box":
                actions = make_leaf("MultiDiscrete", actions.dtype, actions.shape, 0, mask.shape[-1] - 1)
        return Spec.of_agent(
            observations, actions, _MASK_SOURCE if mask else None, step_limit(getattr(self._env, "time_limit", None))
        )

    def first(self, key: Any, params: Any) -> tuple[Any, Any]:
        state, timestep = self._env.reset(jax.random.key_data(key))
        return timestep.observation, state

    def transition(self, key: Any, state: Any, action: Any, params: Any) -> Transition:
        if self._joint:
            action = jnp.stack(jnp.unravel_index(action, self._choices)).astype(action.dtype)
        state, timestep = self._env.step(state, action)
        if jnp.size(timestep.reward) > 1:
            raise InputError(
                f"The env has a reward for each of {timestep.reward.size} agents. To train one policy that controls "
                "them all, add wrappers=[jumanji.wrappers:MultiToSingleWrapper].",
                code="invalid_reward",
            )
        last = timestep.last()
        terminal = last & (timestep.discount == 0).all()
        return Transition(timestep.observation, state, timestep.reward, terminal, last, timestep.extras)

    def render(self, state: Any) -> tuple[Any, float | None]:
        from matplotlib import pyplot

        with warnings.catch_warnings(action="ignore"):  # It tries to show its figure, also where there is no screen.
            if (frame := self._env.render(state)) is not None:
                return frame, None
        canvas: Any = pyplot.gcf().canvas
        canvas.draw()
        return np.array(canvas.buffer_rgba()), None

    def mask_in(self, obs: Any, state: Any) -> Any:
        return _never_empty(self.spec, obs[MASK_KEY], jnp)


def _never_empty(spec: Spec, mask: Any, xp: Any) -> Any:
    """A choice with no legal option gets them all. A trapped snake has none, and dies only with its next move."""
    rows = xp.reshape(mask, (-1, spec.actions.choices[0])).astype(bool)
    return (rows | ~rows.any(-1, keepdims=True)).reshape(xp.shape(mask))


def _read_spec(spec: Any, name: str) -> Space:
    if not hasattr(spec, "shape"):
        return {key: _read_spec(part, f"{name}.{key}") for key, part in spec._specs.items()}
    if spec.dtype == bool:
        return make_leaf("MultiBinary", bool, spec.shape, 0, 1)
    low, high = getattr(spec, "minimum", -math.inf), getattr(spec, "maximum", math.inf)
    # A count of steps is declared as a category, which would give it an input for each of thousands of values.
    if not hasattr(spec, "num_values") or name == "obs.step_count":
        return make_leaf("Box", spec.dtype, spec.shape, low, high)
    # Observations use -1 for "none yet" without declaring it, as TSP does for its position.
    low = -1 if name.startswith("obs") and spec.dtype.kind == "i" else low
    return make_leaf("MultiDiscrete" if spec.shape else "Discrete", spec.dtype, spec.shape, low, high)
