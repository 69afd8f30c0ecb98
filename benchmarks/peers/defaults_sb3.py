"""Trains Stable-Baselines3 at its defaults, and prints the score, the time and the training episodes as JSON."""

import argparse
import json
import time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algo", choices=["ppo", "dqn", "sac"])
    parser.add_argument("env")
    parser.add_argument("steps", type=int)
    parser.add_argument("seed", type=int)
    parser.add_argument("episodes", type=int, help="that the final greedy policy is scored on")
    args = parser.parse_args()

    start = time.perf_counter()  # Imports count, as they do for snugrl.
    import gymnasium
    import stable_baselines3
    from common import tune_torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    def make_env() -> gymnasium.Env:
        env = gymnasium.make(args.env)
        is_tuple = isinstance(env.observation_space, gymnasium.spaces.Tuple)  # Stable-Baselines3 does not take one.
        return gymnasium.wrappers.FlattenObservation(env) if is_tuple else env

    tune_torch()
    env = Monitor(make_env())
    env_start = time.perf_counter() - start
    model = getattr(stable_baselines3, args.algo.upper())("MlpPolicy", env, seed=args.seed, device="cpu")
    model.learn(args.steps)
    seconds = time.perf_counter() - start
    score, _ = evaluate_policy(model, make_vec_env(make_env, 10, seed=10_000 * args.seed), args.episodes)
    episodes = {
        "lengths": env.get_episode_lengths(),
        "returns": env.get_episode_rewards(),
        "seconds": [env_start + each for each in env.get_episode_times()],
    }
    print(json.dumps({"score": float(score), "seconds": seconds, "episodes": episodes}))


if __name__ == "__main__":
    main()
