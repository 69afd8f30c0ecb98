"""The base class of envs that step in Python on the host. It reads Gymnasium's API and old Gym's."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from snugrl.envs.env_state import EnvState
from snugrl.envs.info import Info, numbers_in
from snugrl.envs.lazy import np
from snugrl.envs.spaces import ABSENT, read_space
from snugrl.envs.spec import MASK_KEY, MaskSource, Spec
from snugrl.envs.tracebacks import user_errors
from snugrl.errors import InputError

_SEQUENCES = (tuple, list)


class HostEnv:
    """One live env, with the differences between APIs smoothed over."""

    old_api = False
    """Whether it has shown the old Gym API."""
    owns_env = True
    """False for an instance that the caller built, and closes."""
    begin_step: Callable[[Any], None] | None = None
    """For an env with a thread of its own: starts the next `step` there."""
    ends_for_learner: Callable[[], bool] | None = None
    """Asked after each step: whether no value is to be bootstrapped from there, although the episode goes on."""
    kept_state = EnvState()
    """Set once it is built."""
    trained_on = called = False
    """Whether training has used this copy, and whether `call` has."""

    def __init__(self, env: Any) -> None:
        missing = [name for name in ("observation_space", "action_space", "reset", "step") if not hasattr(env, name)]
        if missing:
            raise InputError(
                f"The env is a {type(env).__name__}, which has no {', '.join(missing)}. "
                "Give a Gymnasium, Gym, gymnax, Brax, Jumanji, PettingZoo, JaxMARL, RLCard, OpenSpiel or RLlib env.",
                code="invalid_env",
            )
        if hasattr(env, "num_envs") and hasattr(env, "step_wait"):
            message = (
                f"The env is a {type(env).__name__}, a vector env without Gymnasium's API. Give a "
                "gymnasium.vector.VectorEnv, or a single env, whose number of copies is envs=N."
            )
            raise InputError(message, code="vector_env_given")
        self._env = env
        self._first_obs: Any = ABSENT
        parameters = inspect.signature(env.reset).parameters.values()
        self._takes_seed = any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)
        self.old_api = not self._takes_seed
        self._mask_method = wrapper_attr(env, "action_masks")
        self.ends_for_learner = wrapper_attr(env, "ends_for_learner")

    def reset(self, seed: int) -> tuple[Any, Any]:
        seeded = self.old_api and hasattr(self._env, "seed")
        if seeded:
            self._env.seed(seed)
        try:
            result = self._env.reset(seed=seed) if self._takes_seed else self._env.reset()
        except TypeError as error:
            # Old Gym's wrappers take any keyword, and pass it to an env that takes none.
            if not self._takes_seed or "unexpected keyword argument 'seed'" not in str(error):
                raise
            self._takes_seed, self.old_api = False, True
            return self.reset(seed)
        if not self._has_info(result):
            self.old_api = True
            if not seeded and hasattr(self._env, "seed"):
                return self.reset(seed)  # It may have swallowed the keyword, so this is done again the old way.
            result = result, {}
        self._first_obs = result[0]
        return result[0], result[1]

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        result = self._env.step(action)
        count = len(result) if isinstance(result, _SEQUENCES) else 1
        if count == 5:
            return result  # type: ignore[no-any-return]
        if count != 4:
            message = f"step returned {count} values. Return obs, reward, terminated, truncated and info."
            raise InputError(message, code="invalid_env_output")
        self.old_api = True
        obs, reward, done, info = result
        truncated = bool(done and info and info.get("TimeLimit.truncated"))
        return obs, reward, done and not truncated, truncated, info

    def mask(self, source: MaskSource, obs: Any, info: Any) -> Any:
        if source == "method":
            return self._mask_method() if callable(self._mask_method) else self._mask_method
        holder = obs if source == "obs" else info
        if not isinstance(holder, Mapping) or MASK_KEY not in holder:
            message = f'{source}["{MASK_KEY}"] came with the first reset, and is missing now. Give it always.'
            raise InputError(message, code="missing_mask")
        return holder[MASK_KEY]

    def final_mask(self, source: MaskSource, obs: Any, info: Any) -> Any:
        """The mask of an episode's last step, or None: many envs have none to give by then, and some raise."""
        with suppress(Exception):
            return self.mask(source, obs, info)
        return None

    def spec(self, info: Any) -> Spec:
        """The env's Spec, given the info of a reset."""
        observations = read_space(self._env.observation_space, "obs", self._first_obs)
        actions = read_space(self._env.action_space, "action")
        method: MaskSource | None = None if self._mask_method is None else "method"
        mask = "info" if has_mask(info) else method
        return Spec.of_agent(observations, actions, mask, step_limit(wrapper_attr(self._env, "_max_episode_steps")))

    def episode_info(self, info: Any) -> Info:
        """The numbers that an episode reports, given the info of its last step."""
        return numbers_in(info)

    def call(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Calls a method of the outermost layer that has it, or reads an attribute."""
        layers = wrapper_chain(self._env)
        if (layer := next((each for each in layers if hasattr(each, method)), None)) is None:
            names = [name for name in vars(type(layers[-1])) if not name.startswith("_")]
            message = f"The env has no method {method!r}. Its class defines: {', '.join(names) or 'none'}."
            raise InputError(message, code="unknown_method")
        self.called = True
        with user_errors(f"Calling the env's {method}", "user_code_failed"):
            value = getattr(layer, method)
            return value(*arguments, **keywords) if callable(value) or arguments or keywords else value

    def frame(self) -> tuple[Any, float | None]:
        """What it renders, if anything, and the frames a second that it declares."""
        metadata = getattr(self._env, "metadata", None)
        fps = metadata.get("render_fps") if isinstance(metadata, Mapping) else None
        renders = callable(getattr(self._env, "render", None)) and getattr(self._env, "render_mode", True)
        return self._env.render() if renders else None, fps

    def close(self) -> None:
        if self.owns_env and hasattr(self._env, "close"):
            self._env.close()

    def _has_info(self, result: Any) -> bool:
        """Tells (obs, info) from an old-style observation that happens to be a pair ending in a dict."""
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            return False
        parts = getattr(self._env.observation_space, "spaces", None)
        if not isinstance(parts, tuple | list) or len(parts) != 2:
            return True
        keys = getattr(parts[1], "spaces", None)
        return not (isinstance(keys, Mapping) and keys and set(keys) == set(result[1]))


def has_mask(obs_or_info: Any) -> bool:
    return isinstance(obs_or_info, Mapping) and MASK_KEY in obs_or_info


def wrapper_attr(env: Any, name: str) -> Any:
    """An attribute of the env or of any env that it wraps, or None. Wrappers seldom pass them through."""
    while env is not None:
        if hasattr(type(env), name) or name in getattr(env, "__dict__", ()):
            return getattr(env, name)
        env = getattr(env, "__dict__", {}).get("env")
    return None


def wrapper_chain(env: Any) -> list[Any]:
    """The env and all that it wraps, outermost first."""
    chain = [env]
    for layer in chain:
        for name in ("env", "_env", "aec_env"):
            inner = getattr(layer, "__dict__", {}).get(name)
            if is_stateful(inner) and not any(inner is each for each in chain):
                chain.append(inner)
    return chain


def is_stateful(env: Any) -> bool:
    """Whether it is an env that keeps its own state. A JAX env does not, and neither do a game's bare rules."""
    kind = type(env)
    return hasattr(kind, "step") and hasattr(kind, "reset") and not hasattr(kind, "step_env")


def step_limit(declared: Any, ceiling: float = math.inf) -> int | None:
    """An env's time limit. For no limit, envs write None, 0, -1, infinity, or a number past `ceiling`."""
    try:
        return math.ceil(declared) if 0 < declared < ceiling else None
    except (TypeError, ValueError):
        return None


def read_reward(reward: Any) -> float:
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        hint = " If it has one for each agent, train a team: ippo, mappo or qmix." if array.size > 1 else ""
        raise InputError(f"the reward is {reward!r:.80}. Return one number.{hint}", code="invalid_reward")
    return float(array.item())
