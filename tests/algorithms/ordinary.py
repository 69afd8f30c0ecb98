"""Small envs that no preset knows, for the tests of what the defaults learn."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Wager(gym.Env):
    """One step. A sure choice pays `unit`, and the other 20 units one time in five. A flag shows which is which.

    The flag stands beside a large number. The step numbered `spike_at` pays `reward`, or the next shows `obs`.
    If it is `easy`, the flag is always 0 and the other choice always pays 4 units. `shift` is added to both.
    """

    def __init__(self, unit=1.0, continuous=False, spike_at=None, reward=None, obs=None, easy=False, shift=0):
        self.shift, self.observation_space = shift, Box(shift, shift + np.array([1, 50_000]), (2,), np.int32)
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)
        self.flags, self.chance = (1, 1.0) if easy else (2, 0.2)
        self.unit, self.spike_at, self.reward, self.obs, self.steps = unit, spike_at, reward, obs, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = np.int32([self.np_random.integers(self.flags), self.np_random.integers(50_001)])
        spiked = self.steps == self.spike_at and self.obs
        return np.int32([self.obs, 0]) if spiked else self.shown + self.shift, {}

    def step(self, action):
        self.steps += 1
        wagered = (np.ravel(action)[0] > 0) == self.shown[0]
        reward = self.unit * (4 / self.chance * (self.np_random.random() < self.chance) if wagered else 1.0)
        return self.shown + self.shift, (self.steps == self.spike_at and self.reward) or reward, True, False, {}


class Cliff(gym.Env):
    """One step. Action 0 pays 1. Action 1 pays 2, but once in 300 steps costs 100,000."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        falls = action and self.np_random.random() < 1 / 300
        return np.ones(1, np.float32), -1e5 if falls else 1.0 + action, True, False, {}


class Salaried(gym.Env):
    """Episodes of 200 steps. Each pays 10, and 1 more for naming which of four cues is shown."""

    observation_space, action_space = Discrete(4), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, self.np_random.integers(4)
        return self.cue, {}

    def step(self, action):
        reward = 10.0 + (action == self.cue)
        self.time, self.cue = self.time + 1, self.np_random.integers(4)
        return self.cue, reward, False, self.time == 200, {}


class Pair:
    """A PettingZoo parallel env of two agents and one step, in which each sees a coin."""

    metadata: ClassVar = {}
    possible_agents = ("cat", "mouse")

    def __init__(self, rules, unit=1.0, shift=0):
        self.rules, self.unit, self.shift = rules, unit, shift

    def observation_space(self, agent):
        return Box(self.shift, self.shift + 1, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng, self.agents = np.random.default_rng(seed), list(self.possible_agents)
        self.coin = self.rng.integers(2)
        return self.each(np.float32([self.coin + self.shift])), self.each({})

    def step(self, actions):
        matched = float(actions["mouse"] == self.coin)
        paid = {
            "rivals": (5 * matched, -matched),
            "tag": (5 * matched, 1 - matched),
            "partners": (matched, matched),
            "turns": (matched * self.coin - 0.01, matched * (1 - self.coin) - 0.01),
            "noise": self.rng.normal(size=2),
        }[self.rules]
        rewards, self.agents = dict(zip(self.agents, self.unit * np.array(paid), strict=True)), []
        return (
            self.each(np.float32([self.coin + self.shift])),
            rewards,
            self.each(True),
            self.each(False),
            self.each({}),
        )

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)
