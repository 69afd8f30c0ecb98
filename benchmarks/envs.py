"""Envs that the benchmarks need and no library ships."""

import time

import gymnasium
import numpy as np


def hidden_velocity_cartpole() -> gymnasium.Env:
    """CartPole-v1 showing only the cart's position and the pole's angle, so that a policy needs memory."""
    env = gymnasium.make("CartPole-v1")
    space = env.observation_space
    shown = gymnasium.spaces.Box(space.low[::2], space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[::2], shown)


def unnamed(id: str):
    """A library's env under a name that no preset matches."""
    from snugrl.envs.adapters.registry import find_builder

    return find_builder(id, None)({})


class Noise(gymnasium.Env):
    """Episodes of one step, whose return is standard normal whatever the agent does."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.np_random.normal(), True, False, {}


class Bandit(Noise):
    """Pays 1 for action 1, so that a sampling policy's return rises with every update."""

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {}


class Pixels(gymnasium.Env):
    """Random frames of Atari's size, for memory measurements."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._frame(), {}

    def step(self, action):
        self.time += 1
        return self._frame(), float(action == 0), False, self.time == 200, {}

    def _frame(self):
        return np.frombuffer(self.np_random.bytes(4 * 84 * 84), np.uint8).reshape(4, 84, 84)


class Heavy(gymnasium.Wrapper):
    """CartPole with 60 MiB of its own, as a simulator has."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.scene = np.ones(60 * 2**20, np.uint8)


class Burning(gymnasium.Wrapper):
    """CartPole that keeps a core busy for 2 ms a step."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass
        return self.env.step(action)


class Informative(gymnasium.Wrapper):
    """CartPole whose every `info` has a success flag and eight numbers, or with `report=False` is empty."""

    def __init__(self, report: bool):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.info = {"is_success": True, **{f"number{n}": np.float32(n) for n in range(8)}} if report else {}

    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, self.info


class BitFlip(gymnasium.Env):
    """Flip one bit a step until all match a goal (Andrychowicz et al. 2017, Section 3.1)."""

    def __init__(self, bits: int = 15):
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = gymnasium.spaces.Dict({key: gymnasium.spaces.MultiBinary(bits) for key in keys})
        self.action_space, self._max_episode_steps = gymnasium.spaces.Discrete(bits), bits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state, self._goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        self._state[action] ^= 1
        self._steps += 1
        reward = float(self.compute_reward(self._state, self._goal, {}))
        return self._observe(), reward, reward == 0, self._steps == self._max_episode_steps, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def _observe(self):
        return {"observation": self._state.copy(), "achieved_goal": self._state.copy(), "desired_goal": self._goal}
