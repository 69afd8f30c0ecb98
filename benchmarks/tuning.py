"""Measures `snugrl.tune`: against Optuna with Stable-Baselines3, with and without each scheduler, and on pure noise."""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import snugrl

HERE = Path(__file__).resolve().parent
UNNAMED = f"{HERE / 'envs.py'}:unnamed"
LANDER = {"env_args": {"id": "LunarLander-v3"}, "steps": 200_000}
PENDULUM = {"env_args": {"id": "Pendulum-v1"}, "steps": 100_000}
CARTPOLE = {"env_args": {"id": "CartPole-v1"}, "steps": 40_000}
MINUTES = 30
NOISE_STUDIES = 10


def study(out, env=UNNAMED, **arguments):
    """From PPO's plain defaults, so that the search has to find what the rules would give it."""
    plain = {"preset": "none", "algo.normalize_obs": True, "algo.normalize_reward": True}
    began = time.monotonic()
    result = snugrl.tune("ppo", env, out=out, **plain, **arguments).summary
    best, counts = result["best"], dict(Counter(trial["status"] for trial in result["trials"]))
    print(
        f"{out.name}: {len(result['trials'])} trials {counts}, {result['total_steps']:,} steps and "
        f"{result['retraining_steps']:,} on fresh seeds, {time.monotonic() - began:.0f} s. The winner scores "
        f"{best['score']:.2f} ({best['interval'][0]:.2f} to {best['interval'][1]:.2f}), "
        f"and scored {result['trials'][best['trial']]['score']:.2f} in the search.",
        flush=True,
    )
    return result


def held_out(run):
    """Each seed's mean over 100 episodes that nothing was chosen on."""
    return [round(seed["eval_return"], 2) for seed in snugrl.evaluate(run, episodes=100)["seeds"]]


def lander(folder, seed):
    best = study(folder / "lander", **LANDER, time=60 * MINUTES, seed=seed)["best"]
    each = held_out(best["out"])
    print(f"  {best['settings']}\n  Over 100 episodes: {each}, median {statistics.median(each)}")


def peer(folder, seed):
    command = [sys.executable, HERE / "peers" / "tune_sb3.py", "--seconds", str(60 * MINUTES)]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, check=True)
    print("Optuna with Stable-Baselines3:", json.loads(done.stdout))


def asha(folder, seed):
    for scheduler in ("asha", "none"):
        best = study(folder / scheduler, **PENDULUM, trials=40, seed=seed, scheduler=scheduler)["best"]
        print(f"  Over 100 episodes: {held_out(best['out'])}")


def pbt(folder, seed):
    """The same seed draws the same members. The rules give ten times their learning rate."""
    slow = {"search": {"algo.lr": "log(8e-5,1.25e-4)"}, "sampler": "random", "trials": 8, "finalists": 1, "seed": seed}
    for name, env, gamma in (("lander", LANDER, 0.995), ("pendulum", PENDULUM, 0.9), ("cartpole", CARTPOLE, 0.98)):
        for scheduler in ("pbt", "none"):
            result = study(folder / f"{name}-{scheduler}", **env, **slow, algo={"gamma": gamma}, scheduler=scheduler)
            member = result["trials"][result["ranking"][0]]
            print(f"  Its best member, with {member['settings']}, over 100 episodes: {held_out(member['out'])}")


def bandit(folder, seed):
    """As `pbt`, where the score shows at once which learning rate is better. The default is ten times theirs."""
    slow = {"search": {"algo.lr": "log(2.4e-5,3.75e-5)"}, "sampler": "random", "trials": 8, "finalists": 1}
    given = {"steps": 20_480, "eval": {"greedy": False, "episodes": 1000}, "seed": seed}
    for scheduler in ("pbt", "none"):
        result = study(
            folder / f"bandit-{scheduler}", f"{HERE / 'envs.py'}:Bandit", **slow, **given, scheduler=scheduler
        )
        member = result["trials"][result["ranking"][0]]
        print(f"  Its best member, with {member['settings']}, over 100 episodes: {held_out(member['out'])}")


def noise(folder, seed):
    given = {"search": {"algo.lr": "log(1e-4,1e-2)"}, "trials": 20, "scheduler": "none", "steps": 1024}
    seeds = (seed + 100_000 * n for n in range(NOISE_STUDIES))
    results = [study(folder / f"noise-{each}", f"{HERE / 'envs.py'}:Noise", **given, seed=each) for each in seeds]
    searched = statistics.fmean(each["trials"][each["ranking"][0]]["score"] for each in results)
    reported = statistics.fmean(each["best"]["score"] for each in results)
    above = sum(each["best"]["interval"][0] > 0 for each in results)
    print(f"The true mean is 0. Best trials average {searched:.2f}, and winners {reported:.2f}.")
    print(f"In {above} of {len(results)} studies the winner's interval lies above 0.")


def main():
    rows = {row.__name__: row for row in (lander, peer, asha, pbt, bandit, noise)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=rows)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--out", type=Path, help="keep the studies in this folder")
    options = parser.parse_args()
    logging.getLogger("snugrl").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.rows:
            rows[name](options.out or Path(scratch), options.seed)


if __name__ == "__main__":
    main()
