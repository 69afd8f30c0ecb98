"""Envs that are vector envs themselves, in each autoreset mode, and the same rules as a single env."""

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

MODES = ("NextStep", "SameStep", "Disabled")
GOAL, LIMIT = 7, 4


def _observe(position, time):
    return np.stack([position, time], -1).astype(np.float32)


def _info(position):
    return {"action_mask": np.arange(3) != np.asarray(position)[..., None] % 3, "position": position}


class Race(gymnasium.Env):
    """Moves 1 to 3 fields, of which a mask forbids one. It terminates at the goal, or is truncated before."""

    observation_space = gymnasium.spaces.Box(0, 20, (2,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.position = self.time = 0
        return _observe(0, 0), _info(0)

    def step(self, action):
        assert action != self.position % 3
        self.position, self.time = self.position + 1 + action, self.time + 1
        ends = self.position >= GOAL, self.time == LIMIT
        return _observe(self.position, self.time), action + 0.5, *ends, _info(self.position)


class Races(VectorEnv):
    """Race as arrays, with no single form. Only under `Disabled` can it reset some envs alone."""

    single_observation_space, single_action_space = Race.observation_space, Race.action_space

    def __init__(self, num_envs, mode="NextStep", declared=None, gives_final=True, render_mode=None):
        self.num_envs, self._mode, self._gives_final, self.render_mode = num_envs, mode, gives_final, render_mode
        self.metadata = {} if declared == "none" else {"autoreset_mode": AutoresetMode(declared or mode)}
        self._position, self._time = np.zeros((2, num_envs), int)
        self._ended = np.zeros(num_envs, bool)
        self._obs = np.zeros((num_envs, 2), np.float32)
        self.level = 0

    def reset(self, *, seed=None, options=None):
        self._restart(options["reset_mask"] if options and self._mode == "Disabled" else slice(None))
        return self._observe(), _info(self._position.copy())

    def step(self, actions):
        restarting = self._ended.copy()
        assert self._mode == "NextStep" or not restarting.any()
        reward, terminated, truncated = (x * ~restarting for x in self._move(actions, ~restarting))
        self._restart(restarting)
        self._ended, final = terminated | truncated, {}
        if self._mode == "SameStep" and self._ended.any():
            final = {"final_obs": self._observe().copy(), "final_info": _info(self._position.copy())}
            final |= {f"_{key}": self._ended.copy() for key in final}
            self._restart(self._ended.copy())
        info = _info(self._position.copy()) | (final if self._gives_final else {})
        return self._observe(), reward, terminated, truncated, info

    def render(self):
        return tuple(np.full((8, 8, 3), 50 * time, np.uint8) for time in self._time)

    def set_level(self, level):
        self.level = level

    def _move(self, actions, moving):
        assert (actions != self._position % 3)[moving].all()
        self._position, self._time = self._position + 1 + actions, self._time + 1
        return actions + 0.5, self._position >= GOAL, self._time == LIMIT

    def _restart(self, where):
        self._position[where], self._time[where], self._ended[where] = 0, 0, False

    def _observe(self):
        self._obs[:] = _observe(self._position, self._time)  # As fast simulators do, it reuses its array.
        return self._obs


class Wages(Races):
    """1 a step and no clock to observe. Env i ends after `lengths[i]` steps, by truncation unless it `terminates`."""

    def __init__(self, num_envs, mode="NextStep", terminates=False, lengths=(LIMIT,), fails_at=None):
        super().__init__(num_envs, mode)
        self._terminates, self._lengths = terminates, np.resize(lengths, num_envs)
        self._fails_at, self.calls = fails_at, 0

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]

    def _move(self, actions, moving):
        self._time, self.calls = self._time + 1, self.calls + 1
        ended, reward = self._time == self._lengths, np.nan if self.calls == self._fails_at else 1.0
        return np.full(self.num_envs, reward), ended & self._terminates, ended

    def _observe(self):
        return np.ones((self.num_envs, 2), np.float32)


class ResetsAll(Races):
    def reset(self, *, seed=None, options=None):
        obs, info = super().reset()
        return obs + 1, info


class Counting(Race):
    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def counting(num_envs, kind):
    return gymnasium.vector.VectorWrapper(getattr(gymnasium.vector, kind)([Counting] * num_envs))


def three():
    return Races(3)


def ignores_its_size(num_envs):
    return Races(3)


def wrapped_sync(num_envs, mode):
    """Gymnasium's own, which a wrapper keeps from being taken apart."""
    return gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([Race] * num_envs, autoreset_mode=mode))


def cartpoles(num_envs, mode="NextStep", kind="sync"):
    return gymnasium.make_vec("CartPole-v1", num_envs, kind, {"autoreset_mode": mode})


class Foreign(gymnasium.vector.VectorWrapper):
    """Takes and gives only the arrays of `library`."""

    def __init__(self, num_envs, mode, library):
        super().__init__(Races(num_envs, mode))
        self._xp = __import__(library, fromlist=["asarray"])

    def reset(self, **keywords):
        return self._convert(self.env.reset(**keywords))

    def step(self, actions):
        assert type(actions) is type(self._xp.asarray([0]))
        obs, *rest = self._convert(self.env.step(np.asarray(actions)))
        return obs.requires_grad_() if hasattr(obs, "requires_grad_") else obs, *rest

    def _convert(self, tree):
        import jax

        return jax.tree.map(lambda array: self._xp.asarray(array.copy()), tree)


class MaskedByMethod(Race):
    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {}

    def step(self, action):
        return *super().step(action)[:4], {}

    def action_masks(self):
        return _info(self.position)["action_mask"]

    def where(self):
        return self.position


def asynchronous(num_envs, mode):
    return gymnasium.vector.AsyncVectorEnv([MaskedByMethod] * num_envs, autoreset_mode=mode, context="spawn")
