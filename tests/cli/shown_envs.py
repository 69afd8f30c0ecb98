"""Envs for `snugrl play`."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from tests.game_probes import Pennies


class Corridor(gymnasium.Env):
    """Three steps of reward 1. Its window is a line of output."""

    observation_space, action_space = Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None, modes=("human", "ansi"), deaf=False, text=True):
        self.render_mode, self.metadata, self.text = None if deaf else render_mode, {"render_modes": modes}, text

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place += 1
        if self.render_mode == "human":
            print("window", self.place)
        return np.float32([self.place]), 1.0, self.place == 3, False, {}

    def render(self):
        return f"text {self.place}" if self.text else None


def without_arguments():
    return Corridor()


class Bids(Pennies):
    def action_space(self, agent):
        return Box(0, 1, (1,))

    def step(self, actions):
        self.agents = []
        return {}, {"even": 0, "odd": 0}, dict.fromkeys(self.possible_agents, True), {}, {}
