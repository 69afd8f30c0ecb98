"""Envs whose returns are known functions of their arguments, for testing a search."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Dial(gym.Env):
    """Each episode is one step, and pays `pay` plus normal noise, whatever the agent does."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, pay=0.0, noise=0.0, fault=None, seconds=0.0):
        self.pay, self.noise, self.fault, self.seconds = pay, noise, fault, seconds
        if fault == "build":
            raise ValueError("it cannot be built")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.fault == "crash":
            os._exit(7)
        time.sleep(self.seconds)
        reward = np.nan if self.fault == "nan" else self.pay + self.noise * self.np_random.normal()
        return np.zeros(1, np.float32), reward, True, False, {"cost": 10 - self.pay}


class Bandit(Dial):
    """Pays 1 for action 1."""

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {}


BUILT = []


class Spy(Dial):
    """Logs its process, how many copies its module has seen, and each program that XLA had to compile."""

    def __init__(self, log):
        import jax

        super().__init__()
        self.log = Path(log)
        if not hasattr(jax, "spied_on"):
            jax.spied_on = True
            jax.monitoring.register_event_listener(
                lambda name, **_: name.endswith("cache_misses") and self.write("miss")
            )
        self.write("build" if BUILT else "first")
        BUILT.append(None)

    def write(self, word):
        with self.log.open("a") as log:
            print(os.getpid(), word, file=log)


class OncePerProcess(Dial):
    """Like a simulator that cannot start again in a process in which an earlier run has had it."""

    def __init__(self):
        super().__init__()
        if vars(gym).setdefault("started_by", OncePerProcess) is not OncePerProcess:
            raise RuntimeError("the simulator has been started already")
