"""Tiny games for a team whose answers are known, each written once and built for PettingZoo or for JaxMARL."""

import dataclasses
from typing import NamedTuple

import gymnasium
import numpy as np
from pettingzoo import ParallelEnv


class State(NamedTuple):
    time: int
    tag: int
    """Drawn for each episode."""
    opening: tuple
    """The first joint action."""


@dataclasses.dataclass(frozen=True)
class Rules:
    """Shows the time, and pays each agent 1 a step until a time limit."""

    length: int = 5
    terminates: bool = False
    masked: bool = False
    death: int = -1
    """The time at which the last agent dies."""
    agents: int = 2
    actions = 2

    def observe(self, xp, state, agent):
        return xp.arange(3) == state.time

    def world(self, xp, state):
        return self.observe(xp, state, 0)

    def reward(self, xp, state, actions, agent):
        return 1.0


class Steady(Rules):
    def observe(self, xp, state, agent):
        return xp.ones(3)


class TwoStep(Rules):
    """Rashid et al. 2018. The first agent picks a game that always pays 7, or one that pays 8 if both then play 1."""

    def observe(self, xp, state, agent):
        return xp.arange(3) == (state.time > 0) * (1 + state.opening[0])

    def reward(self, xp, state, actions, agent):
        risky = xp.asarray([[0.0, 1.0], [1.0, 8.0]])[actions[0], actions[1]]
        return (state.time == 1) * xp.where(state.opening[0] == 0, 7.0, risky)


class Forbidden(Rules):
    """On the second step, the first agent's actions pay 0, 0.5 and 10. A mask, if there is one, forbids the last."""

    actions = 3

    def reward(self, xp, state, actions, agent):
        return (state.time == 1) * xp.asarray([0.0, 0.5, 10.0])[actions[0]]


class Legacy(Rules):
    """The last agent's first action, if it is 1, costs it 0.5 and earns the other 2 on the last step."""

    def observe(self, xp, state, agent):
        return xp.asarray([state.time == 0, state.time == 1, state.opening[-1]])

    def reward(self, xp, state, actions, agent):
        if agent:
            return (state.time == 0) * -0.5 * actions[agent]
        return (state.time == self.length - 1) * 2.0 * state.opening[-1]


class Secrets(Rules):
    """Shows each agent its own bit of the tag at the start only, and pays it 1 for repeating that on the last step."""

    def observe(self, xp, state, agent):
        return xp.asarray([(state.time == 0) * (2.0 * (state.tag >> agent & 1) - 1), state.time / self.length, 0])

    def reward(self, xp, state, actions, agent):
        return (state.time == self.length - 1) & (actions[agent] == state.tag >> agent & 1)


class Overseen(Rules):
    """Pays a bit of the tag, which only the global state shows."""

    def world(self, xp, state):
        return xp.asarray([state.tag & 1, state.time, 0])

    def reward(self, xp, state, actions, agent):
        return state.tag & 1


class Planted(Rules):
    """Everything that an agent is shown or paid says whose it is."""

    def observe(self, xp, state, agent):
        return xp.asarray([state.tag, agent, state.time])

    def reward(self, xp, state, actions, agent):
        return 100 * state.tag + 10 * agent + actions[agent]


RULES = {kind.__name__.lower(): kind for kind in (Steady, TwoStep, Forbidden, Legacy, Secrets, Overseen, Planted)}
_TAGS = 2**16


def _after(xp, state, actions):
    opening = tuple(xp.where(state.time == 0, new, old) for new, old in zip(actions, state.opening, strict=True))
    return State(state.time + 1, state.tag, opening)


def _dead(rules, state, agent):
    return (agent == rules.agents - 1) & (rules.death > 0) & (state.time >= rules.death)


class HostGame(ParallelEnv):
    def __init__(self, rules):
        self.rules, self.max_cycles = rules, rules.length
        self.possible_agents = [f"agent_{index}" for index in range(rules.agents)]

    def observation_space(self, agent):
        return gymnasium.spaces.Box(-_TAGS, _TAGS, (3,))

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(self.rules.actions)

    def state(self):
        return np.asarray(self.rules.world(np, self.now), np.float32)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.now = State(0, int(np.random.default_rng(seed).integers(_TAGS)), (0,) * self.rules.agents)
        return self._shown()

    def step(self, given):
        rules, before, acted = self.rules, self.now, {name: int(name[6:]) for name in self.agents}
        assert list(given) == self.agents, "an action for an agent that is not there, or none for one that is"
        actions = [given.get(name, 0) for name in self.possible_agents]
        assert not rules.masked or max(actions) < 2, "an illegal action"
        self.now = _after(np, before, actions)
        (obs, infos), over = self._shown(), self.now.time >= rules.length
        rewards = {name: float(rules.reward(np, before, actions, agent)) for name, agent in acted.items()}
        dead = {name: _dead(rules, self.now, agent) or (over and rules.terminates) for name, agent in acted.items()}
        self.agents = [name for name in acted if not dead[name] and not over]
        return obs, rewards, dead, dict.fromkeys(acted, over), infos

    def _shown(self):
        mask = {"action_mask": np.arange(self.rules.actions) < 2} if self.rules.masked else {}
        obs = {name: np.asarray(self.rules.observe(np, self.now, int(name[6:])), np.float32) for name in self.agents}
        return obs, dict.fromkeys(self.agents, mask)


def host(rules="steady", **options):
    return HostGame(RULES[rules](**options))


def fused(rules="steady", poison=-1, **options):
    """`poison` is the tag of an episode whose rewards are NaN."""
    import jax
    import jax.numpy as jnp
    from jaxmarl.environments import spaces
    from jaxmarl.environments.multi_agent_env import MultiAgentEnv

    rules = RULES[rules](**options)
    names = [f"agent_{index}" for index in range(rules.agents)]

    def shown(state):
        obs = {name: rules.observe(jnp, state, agent) for agent, name in enumerate(names)}
        return jax.tree.map(jnp.float32, obs | {"world_state": rules.world(jnp, state)})

    class JaxGame(MultiAgentEnv):
        agents, max_steps = names, rules.length

        def observation_space(self, agent):
            return spaces.Box(-_TAGS, _TAGS, (3,))

        def action_space(self, agent):
            return spaces.Discrete(rules.actions)

        def get_avail_actions(self, state):
            if not rules.masked:
                raise NotImplementedError
            return dict.fromkeys(names, jnp.arange(rules.actions) < 2)

        def reset(self, key):
            state = State(jnp.int32(0), jax.random.randint(key, (), 0, _TAGS), (jnp.int32(0),) * rules.agents)
            return shown(state), state

        def step_env(self, key, before, given):
            actions = [given[name] for name in names]
            state = _after(jnp, before, actions)
            # An illegal action cannot raise here, so it poisons the reward, which stops the run.
            bad = jnp.where((rules.masked and jnp.array(actions).max() >= 2) | (state.tag == poison), jnp.nan, 0)
            rewards = {
                name: bad + ~_dead(rules, before, agent) * rules.reward(jnp, before, actions, agent)
                for agent, name in enumerate(names)
            }
            dones = {name: _dead(rules, state, agent) for agent, name in enumerate(names)}
            dones["__all__"] = state.time >= rules.length
            return shown(state), state, rewards, dones, {"truncated": dict.fromkeys(names, not rules.terminates)}

    return JaxGame(rules.agents)


class Comers(ParallelEnv):
    """Four steps of three unlike agents: `early` dies on the first, and `late` joins on the second.

    Each is paid 1 for each of its own steps. `flaw` names a way of breaking the API.
    """

    possible_agents = ("early", "steady", "late")

    def __init__(self, flaw=None, continuous=False):
        spaces, self.flaw = gymnasium.spaces, flaw
        masked = spaces.Dict({"x": spaces.Box(0, 9, (1,)), "action_mask": spaces.MultiBinary(4)})
        self.sees = {"early": spaces.Box(0, 9, (2,)), "steady": masked, "late": spaces.Discrete(5)}
        late = spaces.Box(3, 4, (2,)) if continuous else spaces.MultiDiscrete([2, 3])
        self.does = {"early": spaces.Discrete(2, start=5), "steady": spaces.Discrete(4), "late": late}

    def observation_space(self, agent):
        return self.sees[agent]

    def action_space(self, agent):
        return self.does[agent]

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["early", "steady"]
        return self._shown(), {}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.does[agent].contains(action) for agent, action in actions.items())
        assert actions["steady"] % 2 == self.time % 2, "an illegal action"
        self.time += 1
        self.agents = ["steady", "late"] if self.time > 1 else ["steady"]
        obs, cut = self._shown(), dict.fromkeys(self.agents, self.time == 4)
        infos = {"late": {"action_mask": np.ones(5)}} if self.flaw == "late mask" else {}
        self.agents = {"stranger": ["steady", "who"], "blind": ["early", "late"]}.get(self.flaw, self.agents)
        return obs, dict.fromkeys(actions, 1.0), {"early": self.time == 1}, cut, infos

    def _shown(self):
        mask = (np.arange(4) % 2 == self.time % 2) & (self.flaw != "stuck")
        obs = {"early": np.ones(3 if self.flaw == "shape" else 2), "steady": {"x": [self.time], "action_mask": mask}}
        return {agent: (obs | {"late": self.time})[agent] for agent in self.agents}
