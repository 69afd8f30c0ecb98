"""Tiny games for agents with different roles, whose answers are known, each built for PettingZoo or for JaxMARL."""

import dataclasses
from typing import NamedTuple

import gymnasium
import numpy as np
from pettingzoo import ParallelEnv

# Red's payoff. Its saddle point is (1, 1): red's best on average is 2, and the team's sum is 0 everywhere.
SADDLE = np.array([[-3.0, -1.0], [2.0, 1.0], [6.0, -2.0]], np.float32)
ROCK_PAPER_SCISSORS = np.array([[0.0, -1.0, 1.0], [1.0, 0.0, -1.0], [-1.0, 1.0, 0.0]], np.float32)


class State(NamedTuple):
    time: int
    bit: int
    """Drawn for each episode."""
    said: float
    """The first agent's last action."""


@dataclasses.dataclass(frozen=True)
class Duel:
    """A zero-sum matrix game between the first red agent and the first blue one. Their teammates share the payoff."""

    size: int = 1
    length = 1

    @property
    def agents(self):
        """Each one's observation size, and its number of actions, or minus its continuous dimensions."""
        sides = {"red": (2, 3), "blue": (3, 2)}
        return {f"{side}_{index}": spaces for index in range(self.size) for side, spaces in sides.items()}

    def observe(self, xp, state, agent):
        return xp.ones(self.agents[agent][0])

    def reward(self, xp, state, actions, agent):
        return xp.asarray(SADDLE)[actions["red_0"], actions["blue_0"]] * (1 if agent.startswith("red") else -1)


class Mirror(Duel):
    """Rock, paper, scissors, in which both players have the same role."""

    agents = dict.fromkeys(("player_0", "player_1"), (2, 3))

    def reward(self, xp, state, actions, agent):
        return xp.asarray(ROCK_PAPER_SCISSORS)[actions["player_0"], actions["player_1"]] * (1 - 2 * int(agent[-1]))


@dataclasses.dataclass(frozen=True)
class Signal:
    """Only the speaker sees a bit. Both are paid 1 if the listener, who hears it a step later, then gives that bit."""

    continuous: bool = False
    length = 2

    @property
    def agents(self):
        return {"speaker_0": (1, -1 if self.continuous else 2), "listener_0": (2, -2 if self.continuous else 3)}

    def observe(self, xp, state, agent):
        return xp.asarray([2.0 * state.bit - 1] if agent == "speaker_0" else [state.time, state.said])

    def reward(self, xp, state, actions, agent):
        answer = actions["listener_0"]
        score = 1 - (answer[1] - (state.bit - 0.5)) ** 2 * 4 if self.continuous else answer == 1 + state.bit
        return (state.time == 1) * score


class Chorus(Duel):
    """Each is paid for its own continuous action being half of the other's plus a quarter, which holds at 0.5."""

    agents = {"alto": (1, -1), "bass": (2, -1)}  # noqa: RUF012

    def reward(self, xp, state, actions, agent):
        other = actions["bass" if agent == "alto" else "alto"]
        return -((actions[agent][0] - 0.5 * other[0] - 0.25) ** 2)


class Lure(Duel):
    """Action 1 pays 1. The shaped reward pays 3 for action 0."""

    agents = dict.fromkeys(("cook_0", "cook_1"), (1, 2))

    def reward(self, xp, state, actions, agent):
        return actions[agent]

    def shaped(self, actions, agent):
        return 3.0 * (1 - actions[agent])


RULES = {kind.__name__.lower(): kind for kind in (Duel, Mirror, Signal, Chorus, Lure)}


def _after(xp, state, actions):
    return State(state.time + 1, state.bit, xp.asarray(next(iter(actions.values())), np.float32).ravel()[0])


def _space(spaces, size):
    return spaces.Discrete(size) if size > 0 else spaces.Box(-1, 1, (-size,))


class HostGame(ParallelEnv):
    def __init__(self, rules):
        self.rules, self.max_cycles, self.possible_agents = rules, rules.length, list(rules.agents)

    def observation_space(self, agent):
        return gymnasium.spaces.Box(-2, 2, (self.rules.agents[agent][0],))

    def action_space(self, agent):
        return _space(gymnasium.spaces, self.rules.agents[agent][1])

    def reset(self, seed=None, options=None):
        self.agents, self.now = list(self.possible_agents), State(0, int(np.random.default_rng(seed).integers(2)), 0.0)
        return self._shown(), {}

    def step(self, actions):
        assert all(self.action_space(agent).contains(actions[agent]) for agent in self.agents)
        rewards = {agent: float(self.rules.reward(np, self.now, actions, agent)) for agent in self.agents}
        self.now = _after(np, self.now, actions)
        obs, over = self._shown(), self.now.time >= self.rules.length
        self.agents = [] if over else self.agents
        return obs, rewards, dict.fromkeys(obs, over), dict.fromkeys(obs, False), {}

    def _shown(self):
        return {agent: np.asarray(self.rules.observe(np, self.now, agent), np.float32) for agent in self.agents}


def host(rules="duel", **options):
    return HostGame(RULES[rules](**options))


def fused(rules="duel", **options):
    import jax
    import jax.numpy as jnp
    from jaxmarl.environments import spaces
    from jaxmarl.environments.multi_agent_env import MultiAgentEnv

    rules = RULES[rules](**options)

    def shown(state):
        return {agent: jnp.float32(rules.observe(jnp, state, agent)) for agent in rules.agents}

    class JaxGame(MultiAgentEnv):
        def __init__(self):
            super().__init__(len(rules.agents))
            self.agents, self.max_steps = list(rules.agents), rules.length

        def observation_space(self, agent):
            return spaces.Box(-2, 2, (rules.agents[agent][0],))

        def action_space(self, agent):
            return _space(spaces, rules.agents[agent][1])

        def reset(self, key):
            state = State(jnp.int32(0), jax.random.randint(key, (), 0, 2), jnp.float32(0))
            return shown(state), state

        def step_env(self, key, before, actions):
            state, info = _after(jnp, before, actions), {"truncated": False}
            rewards = {agent: rules.reward(jnp, before, actions, agent) for agent in rules.agents}
            if hasattr(rules, "shaped"):
                info["shaped_reward"] = {agent: rules.shaped(actions, agent) for agent in rules.agents}
            dones = dict.fromkeys([*rules.agents, "__all__"], state.time >= rules.length)
            return shown(state), state, rewards, dones, info

    return JaxGame()


def first(obs, mask):
    return 0


def mostly_first(obs, mask):
    return int(np.random.random() < 0.1)


def fails_now_and_then(obs, mask):
    return 1 // int(np.random.random() > 0.002)


def out_of_range(obs, mask):
    return 7
