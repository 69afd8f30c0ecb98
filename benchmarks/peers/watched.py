"""Other libraries' scripts with troubles planted, for `snugrl watch`: watched.py NAME [ARG]"""

import signal
import socket
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np


class Leaky(gymnasium.Wrapper):
    def __init__(self, leaks, pid_file=None):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.leaks, self.kept, self.since = leaks, [], time.monotonic()
        if leaks and pid_file:
            Path(pid_file).write_text(Path("/proc/self").resolve().name)

    def step(self, action):
        if self.leaks and (now := time.monotonic()) - self.since > 0.1:
            self.kept.append(np.ones(int(10e6 * min(now - self.since, 1)), np.uint8))
            self.since = now
        return self.env.step(action)


def learn_for(model, seconds):
    until = time.monotonic() + seconds
    model.learn(10**9, callback=lambda *_: time.monotonic() < until)


def sb3(pid_file=None):
    """With a file for its pid, the second of three workers leaks."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv

    envs = SubprocVecEnv([lambda n=n: Leaky(bool(pid_file) and n == 1, pid_file) for n in range(3)])
    learn_for(PPO("MlpPolicy", envs, n_steps=64, n_epochs=1), 40)
    envs.close()


def replay():
    """Healthy, with a replay that fills."""
    from stable_baselines3 import DQN

    space = gymnasium.spaces.Box(-np.inf, np.inf, (1000,))
    env = gymnasium.wrappers.TransformObservation(Leaky(False), lambda obs: np.tile(obs, 250), space)
    learn_for(DQN("MlpPolicy", env, buffer_size=200_000), 40)


def rllib():
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        sys.exit(f"Not starting Ray, which could use {', '.join(others)}. Run this through benchmarks/offline.")
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig

    ray.init(address="local", num_cpus=2, include_dashboard=False)
    PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=7).build_algo().train()  # It waits here.


def resumable(path):
    """Trains for 40,000 steps in all, and saves on SIGTERM."""
    from stable_baselines3 import PPO

    stop, env, total = [], Leaky(True), 40_000
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    model = PPO.load(path, env) if Path(path).exists() else PPO("MlpPolicy", env, n_steps=64, n_epochs=1)
    model.learn(total - model.num_timesteps, callback=lambda *_: not stop, reset_num_timesteps=False)
    model.save(path)
    sys.exit(0 if model.num_timesteps >= total else 1)


if __name__ == "__main__":
    {"sb3": sb3, "replay": replay, "rllib": rllib, "resumable": resumable}[sys.argv[1]](*sys.argv[2:])
