"""Optuna tunes Stable-Baselines3's PPO on LunarLander-v3, in two processes, and prints the result as JSON.

The ranges are RL Baselines3 Zoo's, as are the 16 envs, TPE with 10 random trials, and the median pruner.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
import warnings

import optuna
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

ENV, ENVS, EVALUATIONS, EPISODES = "LunarLander-v3", 16, 4, 5
FRESH_SEEDS = (1001, 1002, 1003)
WIDTHS = {"64": [64], "64x64": [64, 64], "256x256": [256, 256]}


def build(trial, seed):
    network = {
        "net_arch": WIDTHS[trial.suggest_categorical("hidden", list(WIDTHS))],
        "activation_fn": getattr(torch.nn, trial.suggest_categorical("activation", ["Tanh", "ReLU"])),
    }
    return PPO(
        "MlpPolicy",
        make_vec_env(ENV, ENVS, seed=seed * ENVS),
        learning_rate=trial.suggest_float("lr", 1e-5, 2e-3, log=True),
        n_steps=trial.suggest_categorical("n_steps", [2**n for n in range(5, 12)]),
        batch_size=trial.suggest_categorical("batch_size", [2**n for n in range(5, 10)]),
        n_epochs=trial.suggest_categorical("epochs", [1, 5, 10, 20]),
        gamma=1 - trial.suggest_float("1-gamma", 1e-4, 0.03, log=True),
        gae_lambda=1 - trial.suggest_float("1-lambda", 1e-4, 0.1, log=True),
        clip_range=trial.suggest_categorical("clip", [0.1, 0.2, 0.3, 0.4]),
        ent_coef=trial.suggest_float("entropy", 1e-8, 0.1, log=True),
        max_grad_norm=trial.suggest_float("max_grad_norm", 0.3, 2),
        policy_kwargs=network,
        seed=seed * ENVS,
    )


def score(model, episodes, seed):
    return float(evaluate_policy(model, make_vec_env(ENV, 5, seed=10**6 + seed * 5), episodes)[0])


def open_study(path, seed=None):
    return optuna.create_study(
        study_name="sb3",
        storage=optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(path)),
        sampler=optuna.samplers.TPESampler(n_startup_trials=10, multivariate=True, seed=seed),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=10, n_warmup_steps=EVALUATIONS // 3),
        direction="maximize",
        load_if_exists=True,
    )


def search(path, process, steps, deadline):
    def objective(trial):
        model = build(trial, trial.number)
        for part in range(1, EVALUATIONS + 1):
            more = steps * part // EVALUATIONS - model.num_timesteps
            model.learn(more, lambda *_: time.time() < deadline, reset_num_timesteps=False)
            if time.time() >= deadline:
                raise TimeoutError
            trial.report(value := score(model, EPISODES, trial.number), part)
            if part < EVALUATIONS and trial.should_prune():
                raise optuna.TrialPruned
        return value

    open_study(path, process).optimize(objective, timeout=deadline - time.time(), catch=(TimeoutError, ValueError))


def retrain(params, steps, seed):
    return score(build(optuna.trial.FixedTrial(params), seed).learn(steps), 100, seed)


def quiet():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    optuna.logging.set_verbosity(optuna.logging.ERROR)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--steps", type=int, default=200_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(2, quiet) as pool:
        path, deadline = f"{folder}/study.log", time.time() + options.seconds
        study = open_study(path)
        pool.starmap(search, [(path, process, options.steps, deadline) for process in range(2)])
        returns = pool.starmap(retrain, [(study.best_params, options.steps, seed) for seed in FRESH_SEEDS], 1)
        states = [trial.state.name.lower() for trial in study.trials]
        counts = {state: states.count(state) for state in set(states)}
        print(json.dumps({"trials": counts, "params": study.best_params, "search": study.best_value, "fresh": returns}))


if __name__ == "__main__":
    main()
