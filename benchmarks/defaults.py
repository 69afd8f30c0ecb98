"""Scores the defaults on envs whose names are hidden from the presets, beside Stable-Baselines3 at its defaults.

    python benchmarks/defaults.py FOLDER [ROW ...] [--only snugrl|sb3] [--seeds 101,102,103]

Only the steps are given. A score is the mean return of the final greedy policy over 100 episodes. A time is the whole
of a run up to its last update, with imports and a cold compile cache. Runs train one at a time.

Each run leaves a JSON file in FOLDER, with its training return against steps and seconds. The table is made from those
files, and a run that has one is not trained again. A row holds if snugrl's median reaches the mark and SB3's median
and, but for SAC, takes under half the time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

HERE = Path(__file__).parent
EPISODES = 100
CURVE_POINTS = 40
# For scoring only. Settings that are chosen on these seeds would be scored too high.
FRESH_SEEDS = "101,102,103"


class Row(NamedTuple):
    algo: str
    env: str
    steps: int
    mark: float


ROWS = {
    "ppo-lunarlander": Row("ppo", "LunarLanderContinuous-v3", 500_000, 200),
    "ppo-doublependulum": Row("ppo", "InvertedDoublePendulum-v5", 300_000, 8000),
    "ppo-pendulum": Row("ppo", "Pendulum-v1", 300_000, -250),
    "ppo-reacher": Row("ppo", "Reacher-v5", 300_000, -7),
    "ppo-acrobot": Row("ppo", "Acrobot-v1", 300_000, -90),
    "ppo-frozenlake": Row("ppo", "FrozenLake8x8-v1", 500_000, 0.6),
    "dqn-cartpole": Row("dqn", "CartPole-v1", 100_000, 450),
    "dqn-lunarlander": Row("dqn", "LunarLander-v3", 200_000, 150),
    "dqn-mountaincar": Row("dqn", "MountainCar-v0", 200_000, -150),
    "sac-pendulum": Row("sac", "Pendulum-v1", 20_000, -180),
    "sac-mountaincar": Row("sac", "MountainCarContinuous-v0", 50_000, 90),
}


def binned(steps, seconds, returns, episodes, total: int) -> list[dict]:
    """The mean return of the training episodes that ended in each of equal spans of steps."""
    steps, seconds, returns, episodes = map(np.asarray, (steps, seconds, returns, episodes))
    spans = np.minimum((steps - 1) * CURVE_POINTS // total, CURVE_POINTS - 1)
    return [
        {
            "step": int(steps[inside][-1]),
            "seconds": round(float(seconds[inside][-1]), 2),
            "return": round(float(np.average(returns[inside], weights=episodes[inside])), 3),
        }
        for inside in (spans == span for span in np.unique(spans))
    ]


def run_snugrl(row: Row, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "snugrl", "train", row.algo, f"{HERE / 'envs.py'}:unnamed"]
        command += [f"env_args.id={row.env}", f"steps={row.steps}", f"seed={seed}", f"eval.episodes={EPISODES}"]
        command += ["device=cpu", "--json", "--out", f"{scratch}/run"]
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache"}
        start = time.perf_counter()
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        summary = json.loads(done.stdout)
        seconds = time.perf_counter() - start - summary["seconds"]["evaluation"]
        logged = [json.loads(line) for line in Path(scratch, "run", "metrics.jsonl").read_text().splitlines()]
    # A log's clock starts with training, so all other time is put before it.
    before = seconds - logged[-1]["time"]
    ended = [each for each in logged if each.get("episode_return") is not None]
    steps, times, returns, episodes = (
        np.array([each[key] for each in ended]) for key in ("step", "time", "episode_return", "episodes")
    )
    curve = binned(steps, before + times, returns, np.diff(episodes, prepend=0), row.steps)
    return {"score": summary["eval_return"], "seconds": seconds, "curve": curve}


def run_sb3(row: Row, seed: int) -> dict:
    command = [sys.executable, HERE / "peers" / "defaults_sb3.py", row.algo, row.env, row.steps, seed, EPISODES]
    result = json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)
    episodes = result.pop("episodes")
    steps = np.cumsum(episodes["lengths"])
    return result | {"curve": binned(steps, episodes["seconds"], episodes["returns"], np.ones(len(steps)), row.steps)}


LIBRARIES = {"snugrl": run_snugrl, "sb3": run_sb3}


def median_of(results: list[dict], key: str) -> float:
    return median(each[key] for each in results)


def format_cells(results: list[dict]) -> str:
    if not results:
        return " | "
    scores = [each["score"] for each in results]
    middle, low, high = (
        f"{score:,.{2 if abs(score) < 10 else 0}f}" for score in (median(scores), min(scores), max(scores))
    )
    return f"{middle} ({low} to {high}) | {median_of(results, 'seconds'):,.0f} s"


def holds(row: Row, ours: list[dict], theirs: list[dict]) -> bool | None:
    """None if the mark is reached and there is nothing to compare with, or if snugrl has not run."""
    if ours and median_of(ours, "score") < row.mark:
        return False
    if not (ours and theirs):
        return None
    fast_enough = row.algo == "sac" or median_of(ours, "seconds") < median_of(theirs, "seconds") / 2
    return fast_enough and median_of(ours, "score") >= median_of(theirs, "score")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--only", choices=LIBRARIES, help="train this library alone")
    parser.add_argument("--seeds", default=FRESH_SEEDS, type=lambda text: [int(each) for each in text.split(",")])
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    arguments.folder.mkdir(parents=True, exist_ok=True)

    print("| row | steps | mark | snugrl | time | SB3 | time | holds |\n|" + " --- |" * 8, flush=True)
    missed = False
    for name in arguments.rows or ROWS:
        row, results = ROWS[name], {}
        for library, run in LIBRARIES.items():
            files = {seed: arguments.folder / f"{name}-{library}-{seed}.json" for seed in arguments.seeds}
            for seed, file in files.items():
                if arguments.only in (None, library) and not file.exists():
                    file.write_text(json.dumps(row._asdict() | {"seed": seed} | run(row, seed)) + "\n")
            complete = all(file.exists() for file in files.values())
            results[library] = [json.loads(file.read_text()) for file in files.values()] if complete else []
        verdict = holds(row, *results.values())
        missed |= verdict is False
        cells = " | ".join(map(format_cells, results.values()))
        said = {True: "yes", False: "**no**", None: ""}[verdict]
        print(f"| {name} | {row.steps:,} | {row.mark:,} | {cells} | {said} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
