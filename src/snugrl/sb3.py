"""snugrl's replay for Stable-Baselines3: `DQN(..., replay_buffer_class=snugrl.sb3.ReplayBuffer)`."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from snugrl.errors import InputError, needs_extra
from snugrl.replay import Buffer

try:
    from stable_baselines3.common import buffers
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
except ModuleNotFoundError as error:
    raise ImportError(needs_extra("snugrl.sb3", "sb3")) from error

__all__ = ["ReplayBuffer"]


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """For DQN, DDPG, TD3 and SAC, with plain or Dict observations.

    `replay_buffer_kwargs` takes `n_steps` and `gamma` as SB3's own n-step buffer does, and a Buffer's `storage`,
    `memory` and `folder`. `optimize_memory_usage` changes nothing, since each frame is stored once anyway.
    """

    buffer: Buffer

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        storage: str = "auto",
        memory: float | str | None = None,
        folder: str = ".",
    ) -> None:
        if n_steps > 1 and gamma is None:
            raise InputError(f"n_steps={n_steps} needs the model's discount too. Add gamma to replay_buffer_kwargs.")
        # Not the parent's own, which allocates all the arrays that this is here to avoid.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage, self.handle_timeout_termination = False, handle_timeout_termination
        self._options: dict[str, Any] = {"envs": n_envs, "n_step": n_steps, "gamma": 1 if gamma is None else gamma}
        self._options |= {"storage": storage, "memory": memory, "folder": folder}
        self.dones: dict[int, bool] = {}
        """SB3 marks here where it cut an episode short. The Buffer sees that for itself."""
        self.reset()

    def reset(self) -> None:
        self.pos, self.full = 0, False
        # SB3 seeds NumPy's global generator before it makes its buffer.
        self.buffer = Buffer(self.buffer_size * self.n_envs, seed=np.random.randint(2**31), **self._options)
        """The Buffer that holds the steps."""

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        done = np.asarray(done, bool)
        cut = done & [self.handle_timeout_termination and bool(info.get("TimeLimit.truncated")) for info in infos]
        action = np.asarray(action, self._maybe_cast_dtype(self.action_space.dtype)).reshape(self.n_envs, -1)
        self.buffer.add(self._as_declared(obs), action, reward, self._as_declared(next_obs), done & ~cut, cut)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        if not self.buffer.can_sample:
            least = self._options["n_step"] * self.n_envs
            raise InputError(f"The replay has too few steps to sample. Use learning_starts={least} or more.")
        batch = self.buffer.sample(batch_size)
        obs, next_obs = (self._tensors(self._normalize_obs(each, env)) for each in (batch.obs, batch.next_obs))
        dones, rewards = (
            batch.terminated[:, None].astype(np.float32),
            self._normalize_reward(batch.reward[:, None], env),
        )
        discounts = self._tensors(batch.discount[:, None]) if self._options["n_step"] > 1 else None
        samples = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return samples(
            obs, self._tensors(batch.action), next_obs, self._tensors(dones), self._tensors(rewards), discounts
        )

    def _as_declared(self, obs: Any) -> Any:
        space = self.observation_space
        if isinstance(space, spaces.Dict):
            return {key: np.asarray(obs[key], space[key].dtype).reshape(-1, *self.obs_shape[key]) for key in space}
        return np.asarray(obs, space.dtype).reshape(-1, *self.obs_shape)

    def _tensors(self, arrays: Any) -> Any:
        if isinstance(arrays, dict):
            return {key: self._tensors(array) for key, array in arrays.items()}
        return self.to_torch(arrays, copy=False)
