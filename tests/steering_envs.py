"""Envs and callbacks for the tests of steering."""

import collections
import os
import signal
from pathlib import Path

import gymnasium
import numpy as np

import snugrl


class Levels(gymnasium.Env):
    """Episodes have 3 to 7 steps, each of which pays the level. One succeeds if its last action is 1."""

    observation_space = gymnasium.spaces.Box(-99, 99, (2,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, level=1, silent=False, render_mode=None, bonus=0):
        self.bonus = bonus
        self.level, self.silent, self.render_mode = level, silent, render_mode

    def set_level(self, level):
        self.level = level

    def fail(self):
        raise ValueError("no such thing")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(3, 8))
        return np.array([self.left, self.level], np.float32), {"level": -1}

    def step(self, action):
        self.left -= 1
        info = {"level": self.level, "left": np.int64(self.left), "name": "text", "cost": {"fuel": np.array([2.5])}}
        info |= {"is_success": action == 1} if self.silent is False or (self.silent and action == 1) else {}
        reward = float(self.level + self.bonus * action)
        return np.array([self.left, self.level], np.float32), reward, self.left == 0, False, info

    def render(self):
        return np.full((16, 16, 3), 30 * self.left, np.uint8)


class Curriculum(Levels):
    """It also raises its own level after every fifth success."""

    def __init__(self, level=1, rises=True):
        super().__init__(level)
        self.wins, self.rises = collections.deque(maxlen=9), rises

    def step(self, action):
        *result, info = super().step(action)
        if result[2] and action == 1 and self.rises:
            self.wins.append(np.float32(1))
            if len(self.wins) == 5:
                self.level, self.wins = self.level + 1, collections.deque(maxlen=9)
        return *result, info

    def state_dict(self):
        return {"level": self.level, "wins": self.wins}

    def load_state_dict(self, state):
        self.level, self.wins = state["level"], state["wins"]


class Wider(Levels):
    observation_space = gymnasium.spaces.Box(-99, 99, (3,), np.float32)

    def reset(self, **options):
        return np.append(super().reset(**options)[0], np.float32(0)), {}

    def step(self, action):
        obs, *rest = super().step(action)
        return np.append(obs, np.float32(0)), *rest


def jax_levels(level=1, bonus=0):
    import jax
    import jax.numpy as jnp
    from gymnax.environments import environment, spaces

    State = collections.namedtuple("State", "time length")

    class JaxLevels(environment.Environment):
        default_params = environment.EnvParams(99)

        def reset_env(self, key, params):
            state = State(jnp.int32(0), jax.random.randint(key, (), 3, 8))
            return jnp.array([state.length, level], jnp.float32), state

        def step_env(self, key, state, action, params):
            state = state._replace(time=state.time + 1)
            left = state.length - state.time
            info = {"level": level, "left": left, "cost": {"fuel": jnp.array([2.5])}, "is_success": action == 1}
            return (
                jnp.array([left, level], jnp.float32),
                state,
                jnp.float32(level + bonus * action),
                left == 0,
                info | {"map": jnp.ones(3)},
            )

        def observation_space(self, params):
            return spaces.Box(-99, 99, (2,), np.float32)

        def action_space(self, params):
            return spaces.Discrete(2)

    return JaxLevels()


class Steer(snugrl.Callback):
    """After every twentieth episode it raises the level and lowers the learning rate. It can die once, at a step."""

    def __init__(self, envs=True, dies_at=None):
        self.episodes, self.envs, self.dies_at = 0, envs, dies_at

    def on_episode(self, agent, episode):
        self.episodes += 1
        if self.episodes % 20 == 0:
            agent.set(algo={"lr": 0.1 / self.episodes})
            if self.envs:
                agent.call_envs("set_level", self.episodes // 20)

    def on_metrics(self, agent, row):
        row["seen"] = np.int64(self.episodes)
        if self.dies_at and row["step"] >= self.dies_at and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]
