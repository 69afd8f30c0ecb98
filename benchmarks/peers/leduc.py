"""OpenSpiel's Leduc poker as an env for RLlib, whose learner takes each seat in turn."""

import random

import numpy as np
import pyspiel
from gymnasium.spaces import Box, Discrete
from ray.rllib.env.multi_agent_env import MultiAgentEnv

CALL = 1


class Leduc(MultiAgentEnv):
    """An illegal action becomes a call, which spares RLlib the cost of masks."""

    def __init__(self, config=None):
        super().__init__()
        self.game = pyspiel.load_game("leduc_poker")
        self.agents = self.possible_agents = ["learner", "opponent"]
        view = Box(-np.inf, np.inf, (self.game.information_state_tensor_size(),), np.float32)
        self.observation_spaces = dict.fromkeys(self.agents, view)
        self.action_spaces = dict.fromkeys(self.agents, Discrete(3))
        self.seats = list(self.agents)

    def reset(self, *, seed=None, options=None):
        self.state, self.seats = self.game.new_initial_state(), self.seats[::-1]
        return self.observe(), {}

    def step(self, actions):
        (action,) = actions.values()
        self.state.apply_action(action if action in self.state.legal_actions() else CALL)
        obs, over = self.observe(), self.state.is_terminal()
        rewards = dict(zip(self.seats, self.state.returns(), strict=True))
        return obs, rewards, {"__all__": over}, {"__all__": False}, {}

    def observe(self):
        while self.state.is_chance_node():
            self.state.apply_action(random.choice(self.state.legal_actions()))
        seats = range(2) if self.state.is_terminal() else [self.state.current_player()]
        return {self.seats[seat]: np.array(self.state.information_state_tensor(seat), np.float32) for seat in seats}
