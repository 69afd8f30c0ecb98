"""One scripted game in each API. A seat sees (its number, the move's, its turns so far), and one action is legal."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv

VIEW = Box(0, 99, (3,), np.float32)


class Script:
    """`movers` lists who makes each move. Move n pays seat s `(n + 1) * 10 ** s`, so that every sum can be told."""

    def __init__(self, movers=(0, 0, 1, 2, 1, 0), seats=3, cut=False, out=None):
        self.movers, self.seats, self.cut = movers, seats, cut
        self.out = out or {}
        """The seats that leave early, by the move that ends them."""

    def deal(self):
        self.move = 0

    def view(self, seat):
        return np.array([seat, self.move, self.movers[: self.move].count(seat)], np.float32)

    def mask(self):
        return (np.arange(4) == self.move % 4).astype(np.int8)

    def play(self, action, seats):
        assert action == self.move % 4, "an illegal action"
        self.move += 1
        return {seat: self.move * 10**seat for seat in seats}

    @property
    def over(self):
        return self.move == len(self.movers)


class TurnBased(Script, AECEnv):
    @property
    def possible_agents(self):
        return list(range(self.seats))

    def observation_space(self, agent):
        return Dict(view=VIEW, action_mask=Box(0, 1, (4,), np.int8))

    def action_space(self, agent):
        return Discrete(4)

    def observe(self, agent):
        return {"view": self.view(agent), "action_mask": self.mask()}

    def reset(self, seed=None, options=None):
        self.deal()
        self.agents, self.agent_selection = self.possible_agents, self.movers[0]
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            return self._was_dead_step(action)
        self.rewards = self.play(action, self.agents)
        self._accumulate_rewards()  # And never cleared, as in many a first env.
        ended = self.truncations if self.cut else self.terminations
        ended |= {agent: True for agent in self.agents if self.over or self.out.get(str(self.move)) == agent}
        self.agent_selection = self.movers[self.move % len(self.movers)]
        return self._deads_step_first()


class MultiAgentEnv:
    """RLlib's base class is known by its name."""


class Rllib(Script, MultiAgentEnv):
    def __init__(self, config):
        super().__init__(**config)
        self._agent_ids = set(range(self.seats))
        self.observation_space, self.action_space = Dict(view=VIEW), Discrete(4)

    def _shown(self, seats):
        return {s: {"view": self.view(s)} for s in seats}, {s: {"action_mask": self.mask()} for s in seats}

    def reset(self, *, seed=None, options=None):
        self.deal()
        return self._shown(self.movers[:1])

    def step(self, actions):
        assert list(actions) == [self.movers[self.move]]
        rewards = self.play(*actions.values(), range(self.seats))
        obs, infos = self._shown(range(self.seats * self.cut) if self.over else [self.movers[self.move]])
        return obs, rewards, {"__all__": self.over and not self.cut}, {"__all__": self.over and self.cut}, infos


class Cards(Script):
    """RLCard's API, which pays only at the end. Seat 1 has a longer observation."""

    num_actions = 4

    def __init__(self, config):
        assert config["allow_step_back"] is False and config["seed"] is None
        super().__init__(**config)
        self.num_players, self.state_shape = self.seats, [[3 + (seat == 1)] for seat in range(self.seats)]

    def seed(self, seed):
        pass

    def _state(self):
        seat = self.movers[self.move] if not self.over else 0
        return {"obs": [*self.view(seat), *[7] * (seat == 1)], "legal_actions": {self.move % 4: None}}, seat

    def reset(self):
        self.deal()
        return self._state()

    def step(self, action):
        self.play(action, ())
        return self._state()

    def is_over(self):
        return self.over

    def get_payoffs(self):
        return [seat - 1 for seat in range(self.seats)]


class Pennies:
    """A simultaneous game of one round, in which the second seat has one more action. The first wins on a match."""

    possible_agents = ("even", "odd")

    def observation_space(self, agent):
        return Discrete(2)

    def action_space(self, agent):
        return Discrete(2) if agent == "even" else Discrete(3, start=5)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {"even": 0, "odd": 1}, {}

    def step(self, actions):
        assert all(self.action_space(agent).contains(actions[agent]) for agent in self.agents)
        won, self.agents = 1 if actions["even"] == actions["odd"] - 5 else -1, []
        return {}, {"even": won, "odd": -won}, dict.fromkeys(self.possible_agents, True), {}, {}


def first_legal(obs, mask):
    return int(np.argmax(mask))


def first_illegal(obs, mask):
    return int(np.argmin(mask))
