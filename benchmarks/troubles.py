"""Envs, callbacks, loggers and scripts that leak or are slow on purpose."""

import ctypes
import subprocess
import sys
import time

import gymnasium
import numpy as np

MB = 10**6


class Drip:
    """Keeps so many megabytes for each second that it is in use."""

    def __init__(self, rate, native=False):
        self.rate, self.native, self.kept, self.since = rate * MB, native, [], time.monotonic()
        self.malloc = ctypes.CDLL(None).malloc
        self.malloc.restype = ctypes.c_void_p

    def __call__(self):
        now = time.monotonic()
        if (size := int(self.rate * min(now - self.since, 5))) < 20_000:
            return
        self.since = now
        if self.native:
            ctypes.memset(self.malloc(size), 1, size)
        else:
            self.kept.append(np.ones(size, np.uint8))  # The leak.


class Leaky(gymnasium.Wrapper):
    """All copies in a process leak at `rate` together, from their step number `after`."""

    drip = None

    def __init__(self, rate=10, native=False, delay=0.002, after=50):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.delay, self.after = delay, after
        Leaky.drip = Leaky.drip or Drip(rate, native)

    def step(self, action):
        time.sleep(self.delay)
        self.after -= 1
        if self.after < 0:
            self.drip()
        return self.env.step(action)


class LeakyCallback:
    def __init__(self):
        self.drip = Drip(10)

    def __call__(self, row):
        self.drip()


class LeakyLogger:
    """Its helper process leaks, as an uploader might."""

    def __init__(self):
        self.helper = subprocess.Popen([sys.executable, __file__, "drip"])

    def __call__(self, row):
        pass

    def close(self):
        self.helper.kill()


def slow_logger(row):
    time.sleep(0.3)


if __name__ == "__main__":
    drip = Drip(10)
    while True:
        drip()
        time.sleep(0.01)
