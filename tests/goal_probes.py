"""Goal envs, envs with a privileged key, and envs whose teachers are known."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

KEYS = "observation", "achieved_goal", "desired_goal"


class Bits(gymnasium.Env):
    """Flips one bit a step until all match the goal. It has no `compute_terminated`."""

    def __init__(self, bits=4, continuous=False):
        self.observation_space = Dict({key: MultiBinary(bits) for key in KEYS})
        self.action_space = Box(0, bits - 1e-3, (1,)) if continuous else Discrete(bits)
        self._max_episode_steps = bits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self._max_episode_steps), dtype=np.int8)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.state[int(np.squeeze(action))] ^= 1
        self.time += 1
        won = bool((self.state == self.goal).all())
        return self._observe(), won - 1.0, won, self.time == self._max_episode_steps, {"is_success": won}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def _observe(self):
        return dict(zip(KEYS, (self.state.copy(), self.state.copy(), self.goal), strict=True))


class OneAtATime(Bits):
    """Given a batch, it answers for the whole of it at once."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal) - 1.0


class NeedsInfo(Bits):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["is_success"] - 1.0


class PaysMore(Bits):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward - 0.1 * self.time, *rest


def inverted():
    def invert(obs):
        return {key: 1 - bits for key, bits in obs.items()}

    return gymnasium.wrappers.TransformObservation(Bits(), invert, None)


class Privileged(gymnasium.Env):
    """Pays its `secret`, whatever the action."""

    observation_space = Dict(sensors=Dict(angle=Box(-1, 1, (2,)), mode=Discrete(2, start=1)), secret=Box(0, 1, (1,)))

    def __init__(self, continuous=True):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.secret = self.np_random.random(1, np.float32)
        return self._observe(), {}

    def step(self, action):
        return self._observe(), float(self.secret[0]), True, False, {}

    def _observe(self):
        return {"sensors": {"angle": self.np_random.random(2, np.float32), "mode": 1}, "secret": self.secret}


class Assorted(gymnasium.Env):
    """Has every kind of space, and a mask that forbids the cue. `teach` answers the cue that the first step showed."""

    observation_space = Dict(cue=Discrete(3), more=Tuple([Box(0, 9, (1,), np.float64), MultiBinary(2)]))
    action_space = Dict(push=Box(2, 6, (1,)), pick=MultiDiscrete([3, 2], start=[1, 0]))
    _max_episode_steps = 4

    def __init__(self, hides=False):
        self._hides = hides

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self._observe()

    def step(self, action):
        right = self.teach()
        reward = float((action["pick"] == right["pick"]).all() and abs(action["push"] - right["push"])[0] < 0.5)
        self.time += 1
        obs, info = self._observe()
        return obs, reward, False, self.time == 4, info

    def teach(self):
        return {"push": np.float32([3 + 2 * self.cue]), "pick": np.array([1 + (self.time + 1) % 3, self.cue])}

    def _observe(self):
        cue = 2 if self._hides and self.time else self.cue
        mask = np.append(np.arange(3) != self.time % 3, [True, True])
        return {"cue": cue, "more": (np.array([self.time], float), np.ones(2, np.int8))}, {"action_mask": mask}


class Aim(gymnasium.Env):
    """One step, which pays less the further the action is from the observation."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.target, {}

    def step(self, action):
        return self.target, -float(abs(action - self.target)[0]), True, False, {}

    def teach(self):
        return self.target
