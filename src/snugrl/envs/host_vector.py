"""A `gymnasium.vector.VectorEnv`: one object on the host that steps many envs in a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from snugrl.envs.dlpack import converter_like, to_numpy
from snugrl.envs.env_state import EnvState
from snugrl.envs.host_env import HostEnv, has_mask, step_limit, wrapper_attr, wrapper_chain
from snugrl.envs.lazy import gymnasium, np
from snugrl.envs.spaces import read_space
from snugrl.envs.spec import MaskSource, Spec
from snugrl.errors import InputError

NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"
DECLARE_MODE = (
    'Set metadata["autoreset_mode"] to the gymnasium.vector.AutoresetMode that it follows: NEXT_STEP if the step after '
    "an episode's end resets, SAME_STEP if the last step does, or DISABLED if only reset does."
)


def is_vector_env(env: Any) -> bool:
    return all(hasattr(env, name) for name in ("num_envs", "single_observation_space", "single_action_space", "step"))


class HostVector(HostEnv):
    """A vector env, whose `reset` and `step` take and give batches of NumPy arrays."""

    resizable = False
    """Whether it was built with as many envs as were asked for. Otherwise it chose `num_envs` itself."""
    state_before_lending = b""
    """Its `kept_state` in training, while an evaluation has borrowed it."""

    def __init__(self, env: Any) -> None:
        self._env, self.num_envs = env, int(env.num_envs)
        self._inner = getattr(env, "unwrapped", env)
        self._to_env: Callable[[Any], Any] | None = None
        metadata = getattr(env, "metadata", {})
        # Gymnasium's vector envs write their mode into a dict that they share, so their attribute comes first.
        mode = getattr(self._inner, "autoreset_mode", None) if metadata is getattr(self._inner, "metadata", 0) else None
        mode = mode or metadata.get("autoreset_mode") or getattr(self._inner, "autoreset_mode", None)
        self.mode = getattr(mode, "value", mode)
        if self.mode not in (NEXT_STEP, SAME_STEP, DISABLED):
            raise InputError(f"The vector env does not say how it resets. {DECLARE_MODE}", code="autoreset_mode")
        self._mask_method = wrapper_attr(env, "action_masks")
        if self._mask_method is None and self._each_has("action_masks"):
            self._mask_method = lambda: list(self._inner.call("action_masks"))

    @property
    def replays(self) -> bool:
        """Whether it only loops over single envs, which can as well be stepped, seeded and replayed one by one."""
        return type(self._env) is gymnasium.vector.SyncVectorEnv

    def stateful_layers(self) -> list[Any]:
        """All that may have a `state_dict`: itself with its wrappers, and any single envs inside."""
        layers = wrapper_chain(self._env)
        if isinstance(self._inner, gymnasium.vector.SyncVectorEnv):
            return layers + [layer for env in self._inner.envs for layer in wrapper_chain(env)]
        return layers + [_RemoteStates(self._inner)] * (
            self._each_has("state_dict") and self._each_has("load_state_dict")
        )

    def singles(self) -> list[HostEnv]:
        """The envs of one that `replays`."""
        singles = [HostEnv(env) for env in self._env.envs]
        for env in singles:
            env.owns_env, env.kept_state = self.owns_env, EnvState(wrapper_chain(env)[1:])
        return singles

    def reset(self, seed: int) -> tuple[Any, Any]:
        # Envs count their seeds up from this one, and hand them on to C ints.
        result = self._env.reset(seed=seed % (2**31 - self.num_envs))
        obs, info = self._read_reset(result)
        self._to_env, self._first_obs = converter_like(result[0]), row_of(obs, 0)
        return obs, info

    def reset_ended(self, ended: Any) -> tuple[Any, Any]:
        return self._read_reset(self._env.reset(options={"reset_mask": ended.copy()}))

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        """`info` is left as it came, since most steps do not read it."""
        result = self._env.step(self._to_env(action) if self._to_env else action)
        if not isinstance(result, tuple | list) or len(result) != 5:
            message = "step must return obs, rewards, terminations, truncations and info."
            raise InputError(message, code="invalid_env_output")
        obs, reward, terminated, truncated, info = result
        return (
            obs if type(obs) is np.ndarray else to_numpy(obs),
            self._column(reward, "reward", float),
            self._column(terminated, "terminated", bool),
            self._column(truncated, "truncated", bool),
            info,
        )

    def spec(self, info: Any) -> Spec:
        env = self._env
        observations = read_space(env.single_observation_space, "obs", self._first_obs)
        method: MaskSource | None = None if self._mask_method is None else "method"
        mask = "info" if has_mask(info) else method
        return Spec.of_agent(observations, read_space(env.single_action_space, "action"), mask, self._time_limit())

    def call(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        """The result of each env's method, or else the one result of the vector env's own."""
        if not self._each_has(method):
            return [super().call(method, arguments, keywords)]
        return list(super().call("call", (method, *arguments), keywords))

    def frame(self) -> tuple[Any, float | None]:
        frames, fps = super().frame()
        return frames[0] if isinstance(frames, tuple | list) or np.ndim(frames) == 4 else frames, fps

    def _time_limit(self) -> int | None:
        if self._each_has("_max_episode_steps"):
            return step_limit(max(self._inner.call("_max_episode_steps")))
        registered = getattr(getattr(self._inner, "spec", None), "max_episode_steps", None)
        return step_limit(wrapper_attr(self._env, "max_episode_steps")) or step_limit(registered)

    def _each_has(self, name: str) -> bool:
        """Whether it holds single envs with this attribute. Asking for one that is missing would end its workers."""
        holders = gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv
        return isinstance(self._inner, holders) and all(self._inner.call("has_wrapper_attr", name))

    def _read_reset(self, result: Any) -> tuple[Any, Any]:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise InputError("reset must return obs and an info dict.", code="invalid_env_output")
        return to_numpy(result[0]), result[1]

    def _column(self, values: Any, what: str, dtype: type) -> Any:
        if type(values) is np.ndarray and values.shape == (self.num_envs,) and values.dtype.kind in "bf":
            return values.astype(dtype)
        array = np.asarray(to_numpy(values))
        if array.size != self.num_envs or array.dtype.kind not in "biuf":
            message = f"{what} is {array.dtype} {array.shape}. Return one number for each of {self.num_envs} envs."
            raise InputError(message, code="invalid_env_output")
        return array.astype(dtype).reshape(-1)


class _RemoteStates:
    """The states of the single envs in an AsyncVectorEnv's workers."""

    def __init__(self, envs: Any) -> None:
        self._envs = envs

    def state_dict(self) -> list[Any]:
        return list(self._envs.call("state_dict"))

    def load_state_dict(self, states: list[Any]) -> None:
        """`call` gives all envs the same arguments, so each is sent its own, as `call` would send them."""
        for pipe, state in zip(self._envs.parent_pipes, states, strict=True):
            pipe.send(("_call", ("load_state_dict", (state,), {})))
        self._envs._raise_if_errors([pipe.recv()[1] for pipe in self._envs.parent_pipes])


def row_of(batch: Any, index: int) -> Any:
    """One env's part of a batch. In an `info`, `_KEY` flags the envs that have `KEY`."""
    if isinstance(batch, Mapping):
        flags = {key: batch.get(f"_{key}") for key in batch if not (str(key)[:1] == "_" and key[1:] in batch)}
        return {key: row_of(batch[key], index) for key, has in flags.items() if has is None or has[index]}
    if isinstance(batch, tuple):
        return tuple(row_of(part, index) for part in batch)
    is_column = isinstance(batch, list) or getattr(batch, "ndim", 0) > 0
    return batch[index] if is_column and index < len(batch) else batch
