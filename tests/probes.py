"""Tiny envs whose values are known, each written once and built for the host loop or the fused one."""

import dataclasses
from typing import NamedTuple

import gymnasium
import numpy as np


class State(NamedTuple):
    time: int
    cue: int
    total: int


@dataclasses.dataclass(frozen=True)
class Rules:
    """One state, reward 1, and a time limit."""

    length: int = 5
    terminates: bool = False
    masked: bool = False
    declared: str = "float32"
    continuous: bool = False
    actions = 2
    size = 1

    def observe(self, xp, state):
        return xp.ones(1)

    def reward(self, xp, state, action):
        return 1.0

    def ends_early(self, xp, state):
        return False


class Chain(Rules):
    """Shows the time, and pays 1 for the last step only."""

    size = 4

    def observe(self, xp, state):
        return xp.arange(4) == state.time

    def reward(self, xp, state, action):
        return state.time == self.length - 1


class Forbidden(Chain):
    """On the second step, actions pay 0, 0.5 and 10. A mask, if there is one, forbids the last."""

    actions = 3

    def reward(self, xp, state, action):
        return (state.time == 1) * xp.asarray([0.0, 0.5, 10.0])[action]


class Recall(Rules):
    """Shows a cue at the start only, and pays 1 for repeating it on the last step."""

    size = 2

    def observe(self, xp, state):
        return xp.asarray([(state.time == 0) * (2.0 * state.cue - 1), state.time / self.length])

    def reward(self, xp, state, action):
        return (state.time == self.length - 1) & (action == state.cue)


class Sums(Rules):
    """Has no chance in it. It terminates once the actions add up to 3, or else runs into the time limit."""

    size = 2

    def observe(self, xp, state):
        return xp.asarray([state.time, state.total])

    def reward(self, xp, state, action):
        return action + 0.25 * state.time

    def ends_early(self, xp, state):
        return state.total >= 3


class Aim(Chain):
    """Actions run from -2 to 2. The last step pays the most, 1, for an action of 1."""

    def reward(self, xp, state, action):
        return (state.time == self.length - 1) * (1 - (action - 1) ** 2)


class Lottery(Rules):
    """Action 0 pays 0 or 4 by the hidden cue, and action 1 always 1."""

    def reward(self, xp, state, action):
        return xp.where(action == 0, 4.0 * state.cue, 1.0)


RULES = {
    "aim": Aim,
    "lottery": Lottery,
    "steady": Rules,
    "chain": Chain,
    "forbidden": Forbidden,
    "recall": Recall,
    "sums": Sums,
}


def _observation(xp, rules, state):
    obs = xp.asarray(rules.observe(xp, state), xp.float32)
    return {"x": obs, "action_mask": (xp.arange(rules.actions) < 2).astype(xp.int8)} if rules.masked else obs


def _transition(xp, rules, state, action):
    action, count = (action[0], 0) if rules.continuous else (action, action)
    after = State(state.time + 1, state.cue, state.total + count)
    over = after.time >= rules.length
    return after, rules.reward(xp, state, action), rules.ends_early(xp, after) | (over & rules.terminates), over


def _spaces(spaces, rules):
    obs = spaces.Box(-9, 9, (rules.size,), np.dtype(rules.declared))
    mask = spaces.Box(0, 1, (rules.actions,), np.int8)
    actions = spaces.Box(-2, 2, (1,), np.float32) if rules.continuous else spaces.Discrete(rules.actions)
    return spaces.Dict({"x": obs, "action_mask": mask}) if rules.masked else obs, actions


class HostProbe(gymnasium.Env):
    def __init__(self, rules):
        self.rules = rules
        self.observation_space, self.action_space = _spaces(gymnasium.spaces, rules)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = State(0, int(self.np_random.integers(2)), 0)
        return _observation(np, self.rules, self.state), {}

    def step(self, action):
        assert not self.rules.masked or action < 2, "an illegal action"
        self.state, reward, terminal, over = _transition(np, self.rules, self.state, action)
        return _observation(np, self.rules, self.state), float(reward), terminal, over, {}


def host(rules="steady", **options):
    return HostProbe(RULES[rules](**options))


def fused(rules="steady", poison=None, **options):
    """`poison` is the time at which the reward is NaN."""
    import jax
    import jax.numpy as jnp
    from gymnax.environments import environment, spaces

    rules = RULES[rules](**options)

    class JaxProbe(environment.Environment):
        default_params = environment.EnvParams(rules.length)

        def reset_env(self, key, params):
            state = State(jnp.int32(0), jax.random.bernoulli(key).astype(jnp.int32), jnp.int32(0))
            return _observation(jnp, rules, state), state

        def step_env(self, key, state, action, params):
            state, reward, terminal, _ = _transition(jnp, rules, state, action)
            # An illegal action cannot raise here, so it poisons the reward, which stops the run.
            bad = (rules.masked and action >= 2) | (state.time == (poison or -1))
            return _observation(jnp, rules, state), state, jnp.where(bad, jnp.nan, reward), terminal, {}

        def observation_space(self, params):
            return _spaces(spaces, rules)[0]

        def action_space(self, params):
            return _spaces(spaces, rules)[1]

    return JaxProbe()
