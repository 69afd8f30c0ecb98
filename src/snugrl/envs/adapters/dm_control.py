"""The DeepMind Control Suite: `dm_control/DOMAIN-TASK`, from its state or from pixels."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from snugrl.envs.adapter import Adapter, EnvBuilder, as_gymnasium_env, require_name
from snugrl.envs.host_env import step_limit
from snugrl.envs.lazy import gymnasium, np
from snugrl.errors import InputError

_VIDEO_SIDE = 256


class DmControlAdapter(Adapter):
    """The adapter for the suite's names. What it builds has Gymnasium's API, so Gymnasium's wrappers fit."""

    prefixes = ("dm_control/",)
    extra = "dm-control"
    packages = ("dm_control",)

    def builder(self, name: str, registration: Any) -> EnvBuilder | None:
        # With a version, it is an id that Shimmy registers with Gymnasium.
        return None if re.search(r"-v\d+$", name) else super().builder(name, registration)

    def make(self, library: str, name: str, env_args: dict[str, Any]) -> Any:
        self.require("dm_control", f"dm_control/{name}")
        suite = importlib.import_module("dm_control.suite")
        name = require_name(name, ["-".join(task) for task in suite.ALL_TASKS], "The Control Suite has no task")
        stack = env_args.pop("frame_stack", 3 if env_args.get("pixels") else 1)
        env = as_gymnasium_env(ControlSuite)(partial(suite.load, *name.split("-")), **env_args)
        return env if stack == 1 else gymnasium.wrappers.FrameStackObservation(env, stack)


class ControlSuite:
    """One task with Gymnasium's API. Arguments that it does not name go to the task."""

    def __init__(
        self,
        load: Callable[..., Any],
        pixels: bool = False,
        size: int = 84,
        camera: int | str = 0,
        action_repeat: int | None = None,
        render_mode: str | None = None,
        **task_arguments: Any,
    ) -> None:
        self._repeat = (2 if pixels else 1) if action_repeat is None else action_repeat
        if not isinstance(self._repeat, int) or self._repeat < 1:
            message = f"env_args.action_repeat is {action_repeat!r}. Give a whole number from 1 up."
            raise InputError(message, code="invalid_env_args")
        self._suite_env = env = load(task_kwargs={"random": 0} | task_arguments)
        self._size, self._camera, self.render_mode = size if pixels else None, camera, render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 1 / (env.control_timestep() * self._repeat)}
        self._max_episode_steps = step_limit(round(env._step_limit / self._repeat, 6))
        spaces, actions = gymnasium.spaces, env.action_spec()
        self.action_space = spaces.Box(np.float32(actions.minimum), np.float32(actions.maximum), actions.shape)
        sensors: dict[str, Any] = {
            name: spaces.Box(-np.inf, np.inf, each.shape, each.dtype) for name, each in env.observation_spec().items()
        }
        self.observation_space = spaces.Box(0, 255, (size, size, 3), np.uint8) if pixels else spaces.Dict(sensors)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._suite_env.task.random.seed(seed % 2**32)
        return self._observe(self._suite_env.reset()), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = 0.0
        for _ in range(self._repeat):
            timestep = self._suite_env.step(action)
            reward += float(timestep.reward)
            if timestep.last():
                break
        terminal = timestep.last() and timestep.discount == 0
        return self._observe(timestep), reward, terminal, timestep.last() and not terminal, {}

    def render(self) -> Any:
        return self._suite_env.physics.render(_VIDEO_SIDE, _VIDEO_SIDE, self._camera)

    def close(self) -> None:
        self._suite_env.physics.free()

    def _observe(self, timestep: Any) -> Any:
        if self._size:
            return self._suite_env.physics.render(self._size, self._size, self._camera)
        return dict(timestep.observation)
