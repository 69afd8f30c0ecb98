"""Trains Stable-Baselines3 on a benchmark workload."""

import argparse

import gymnasium
import stable_baselines3
from common import arguments, log, tune_torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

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
    "sac": {"batch_size": 256, "train_freq": 1, "gradient_steps": 1, "learning_starts": 100},
}
# SB3 counts a step of all 8 envs as one.
SETTINGS["pong"] = SETTINGS["dqn"] | {"batch_size": 32, "train_freq": 1, "gradient_steps": 2, "learning_starts": 400}


class AtariGames(VecEnv):
    """ale-py's vector env, as snugrl has it. It is faster than SB3's own wrappers, which resize in Python."""

    def __init__(self, name: str, count: int) -> None:
        import ale_py

        gymnasium.register_envs(ale_py)
        self.games = gymnasium.make_vec(name, count, autoreset_mode="SameStep")
        super().__init__(count, self.games.single_observation_space, self.games.single_action_space)

    def reset(self):
        return self.games.reset(seed=0)[0]

    def step_async(self, actions):
        self.games.send(actions)

    def step_wait(self):
        obs, reward, terminated, truncated, info = self.games.recv()
        done = terminated | truncated
        infos = [{"terminal_observation": info["final_obs"][env]} if over else {} for env, over in enumerate(done)]
        return obs, reward, done, infos

    def get_attr(self, attr_name, indices=None):
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = None


def train(library, args: argparse.Namespace, **policy) -> None:
    """Runs the workload on `library`, which is SB3 or has its interface."""

    class Logged(getattr(library, "DQN" if args.algo == "pong" else args.algo.upper())):
        due = 0

        def train(self, *positional, **named):
            super().train(*positional, **named)
            if self.num_timesteps >= self.due:
                log(args.metrics, self.num_timesteps)
                self.due = self.num_timesteps + args.steps // 100

    if args.algo == "pong":
        kind, envs = "CnnPolicy", AtariGames("ALE/Pong-v5", 8)
    else:
        # Both libraries default to separate tanh networks for PPO, and to ReLU for the others.
        name, policy["net_arch"] = ("Pendulum-v1", [256, 256]) if args.algo == "sac" else ("CartPole-v1", [64, 64])
        kind, envs = "MlpPolicy", DummyVecEnv([lambda: gymnasium.make(name)] * (8 if args.algo == "ppo" else 1))
    model = Logged(kind, envs, policy_kwargs=policy, seed=0, device="cpu", **SETTINGS[args.algo])
    model.learn(args.steps, log_interval=None)


if __name__ == "__main__":
    args = arguments(*SETTINGS)
    tune_torch(small=args.algo in ("ppo", "dqn"))
    train(stable_baselines3, args, optimizer_kwargs={"fused": True})
