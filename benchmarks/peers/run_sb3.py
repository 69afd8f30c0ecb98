"""Trains Stable-Baselines3 on a benchmark workload."""

import argparse

import gymnasium
import stable_baselines3
from common import arguments, log, tune_torch
from stable_baselines3.common.vec_env import DummyVecEnv

SETTINGS = {
    "ppo": {"n_steps": 128, "n_epochs": 4, "batch_size": 256},
    "dqn": {
        "batch_size": 128,
        "train_freq": 4,
        "gradient_steps": 1,
        "buffer_size": 100_000,
        "learning_starts": 1000,
        "target_update_interval": 500,
        "exploration_fraction": 0.1,
        "exploration_final_eps": 0.05,
    },
}


def train(library, args: argparse.Namespace, **policy) -> None:
    """Runs the workload on `library`, which is SB3 or has its interface."""

    class Logged(getattr(library, args.algo.upper())):
        due = 0

        def train(self, *positional, **named):
            super().train(*positional, **named)
            if self.num_timesteps >= self.due:
                log(args.metrics, self.num_timesteps)
                self.due = self.num_timesteps + args.steps // 100

    envs = DummyVecEnv([lambda: gymnasium.make("CartPole-v1")] * (8 if args.algo == "ppo" else 1))
    # Both libraries default to separate tanh networks for PPO, and to ReLU for DQN.
    policy["net_arch"] = [64, 64]
    model = Logged("MlpPolicy", envs, policy_kwargs=policy, seed=0, device="cpu", **SETTINGS[args.algo])
    model.learn(args.steps, log_interval=None)


if __name__ == "__main__":
    tune_torch()
    train(stable_baselines3, arguments("ppo", "dqn"), optimizer_kwargs={"fused": True})
