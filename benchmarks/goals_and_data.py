"""Scores hindsight replay and learning from datasets, each beside its control, and measures a dataset's memory.

    python benchmarks/goals_and_data.py [ROW ...] --work DIR [--seeds 1,2 --set KEY=VALUE ...]

Teachers, datasets and runs are kept in DIR, and none that is there is made again. A score is the final greedy policy's
over 100 episodes. A share is of the way from random play to the teacher.
"""

import argparse
import hashlib
import json
import os
import statistics
import time
import warnings
from functools import cache, partial
from pathlib import Path

import gymnasium
import numpy as np
from scoreboard import EPISODES, HERE, snugrl

BITS, MAZE, MUJOCO = f"{HERE / 'envs.py'}:BitFlip", "PointMaze_UMaze-v3", "HalfCheetah-v5"
TEACHERS = {"CartPole-v1": ("ppo", 100_000), "Pendulum-v1": ("sac", 20_000), MUJOCO: ("sac", 100_000)}
TEACHER_SEED = 100


def run(*arguments):
    """The run's summary, with its folder as `out`."""
    out = options.work / hashlib.sha256(repr(arguments).replace(str(HERE), "").encode()).hexdigest()[:12]
    if not (summary := out / "summary.json").exists() or json.loads(summary.read_text())["status"] != "finished":
        snugrl("train", *arguments, f"eval.episodes={EPISODES}", "device=cpu", "--out", str(out), "--resume")
    return json.loads(summary.read_text()) | {"out": str(out)}


def scores(*arguments, key="eval_return", seeds=3):
    return [run(*arguments, *options.set, f"seed={seed}")[key] for seed in options.seeds[:seeds]]


def teacher(env):
    algo, steps = TEACHERS[env]
    return run(algo, env, f"steps={steps}", f"seed={TEACHER_SEED}")


def recorded(env, *settings):
    """50 episodes of the teacher."""
    if not (out := options.work / "minari" / f"{env.lower()}_teacher-v0").exists():
        snugrl("record", teacher(env)["out"], *settings, "--episodes", "50", "--out", str(out))
    return out


def play_at_random(env, episodes):
    env.action_space.seed(0)
    returns = []
    for seed in range(episodes):
        env.reset(seed=seed)
        returns.append(0.0)
        while True:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            returns[-1] += float(reward)
            if terminated or truncated:
                break
    return statistics.fmean(returns)


@cache
def random_return(env):
    return play_at_random(gymnasium.make(env), EPISODES)


def half_random():
    """50,000 steps of the teacher, who samples its actions, and as many at random. Minari itself writes them."""
    import minari

    expert = recorded(MUJOCO, "eval.greedy=false")
    if not (out := options.work / "minari" / "mixed-v0").exists():
        collector = minari.DataCollector(gymnasium.make(MUJOCO))
        play_at_random(collector, 50)
        with warnings.catch_warnings(action="ignore"):  # It asks for an author and the like.
            both = collector.create_dataset("random-v0")
            both.storage.update_from_storage(minari.MinariDataset(expert / "data").storage)
        out.with_name("random-v0").rename(out)
    return out


def shares(env, returns):
    low, high = random_return(env), teacher(env)["eval_return"]
    return f"{listed(returns)}: {(statistics.median(returns) - low) / (high - low):.0%} of {low:.4g} to {high:.4g}"


def listed(values):
    return ", ".join(f"{value:.4g}" for value in values)


def hindsight(algo, env, steps, seeds):
    rates = partial(scores, algo, env, f"steps={steps}", key="success_rate", seeds=seeds)
    return f"success {listed(rates())}; without, {listed(rates('replay.her=false'))}"


def cloning(env):
    return shares(env, scores("bc", env, f"data={recorded(env)}"))


def offline(algo):
    return shares(MUJOCO, scores(algo, MUJOCO, f"data={half_random()}", seeds=1))


def sac_with_data():
    data, steps = recorded(MUJOCO, "eval.greedy=false"), f"steps={TEACHERS[MUJOCO][1] // 2}"
    with_data, without = (scores("sac", MUJOCO, steps, *more, seeds=1) for more in ([f"data={data}"], []))
    return f"{shares(MUJOCO, with_data)}; without, {shares(MUJOCO, without)}"


def from_clone(algo, steps):
    """The return of a clone, and then of each tenth of a run that starts from it."""
    clone = run("bc", MUJOCO, f"data={recorded(MUJOCO, 'eval.greedy=false')}", f"seed={options.seeds[0]}")
    given = f"steps={steps}", f"init_from={clone['out']}", f"eval.every={steps // 10}", f"seed={options.seeds[0]}"
    rows = map(
        json.loads, Path(run(algo, MUJOCO, *given, *options.set)["out"], "metrics.jsonl").read_text().splitlines()
    )
    return f"{clone['eval_return']:.4g}, then {listed(row['eval_return'] for row in rows if 'eval_return' in row)}"


def noise(rows):
    """A dataset of observations that do not compress, of 4 KiB each."""
    from minari import create_dataset_from_buffers
    from minari.data_collector import EpisodeBuffer

    if not (out := options.work / "minari" / f"noise{rows}-v0").exists():
        rng, spaces, no = np.random.default_rng(0), gymnasium.spaces, np.zeros(999, bool)
        steps = {"actions": no.astype(int), "rewards": 1.0 * no, "terminations": no, "truncations": no}
        episodes = (
            EpisodeBuffer(observations=rng.integers(256, size=(1000, 4096), dtype=np.uint8), infos={}, **steps)
            for _ in range(rows // 1000)
        )
        declared = {"observation_space": spaces.Box(0, 255, (4096,), np.uint8), "action_space": spaces.Discrete(2)}
        with warnings.catch_warnings(action="ignore"):
            create_dataset_from_buffers(out.name, episodes, **declared)
    return out


def large_dataset():
    summary = snugrl("train", "bc", f"data={noise(400_000)}", "memory=780MiB", "steps=1000", "--out", fresh("large"))
    peak = summary["memory"]["measured_bytes"] / 2**20
    return f"{400_000 * 4096 / 2**20:,.0f} MiB trained under memory=780MiB, with a peak of {peak:,.0f} MiB"


def loading():
    from snugrl.replay.dataset import Dataset
    from snugrl.replay.dataset_store import DatasetStore
    from snugrl.replay.layout import Layout, columns_of
    from snugrl.replay.storage_modes import StorageMode

    def seconds(path, mode):
        with (path / "data" / "main_data.hdf5").open() as file:  # Or only the small one is read from the page cache.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began, dataset = time.perf_counter(), Dataset.open(str(path))
        layout = Layout(columns_of(next(dataset.episodes(dataset.spec, [0])), 1), 1, 1)
        DatasetStore(dataset, dataset.spec, layout, mode, options.work, 0.1, lambda: None)
        return time.perf_counter() - began

    paths, modes = (noise(40_000), noise(400_000)), (StorageMode(), StorageMode("disk", cap_bytes=2**24))
    times = {mode.storage: [min(seconds(path, mode) for _ in range(2)) for path in paths] for mode in modes}
    return "; ".join(
        f"{name}: {few:.2f} s and {many:.2f} s, {many / few:.1f} times" for name, (few, many) in times.items()
    )


def fresh(name):
    return str(options.work / f"{name}-{time.time_ns()}")


ROWS = {
    "bits": partial(hindsight, "dqn", BITS, 200_000, 3),
    "maze": partial(hindsight, "sac", MAZE, 100_000, 1),
    "bc-cartpole": partial(cloning, "CartPole-v1"),
    "bc-pendulum": partial(cloning, "Pendulum-v1"),
    **{f"mixed-{algo}": partial(offline, algo) for algo in ("bc", "td3bc", "offline-iql")},
    "sac-with-data": sac_with_data,
    "clone-to-ppo": partial(from_clone, "ppo", 200_000),
    "clone-to-sac": partial(from_clone, "sac", 30_000),
    "large-dataset": large_dataset,
    "loading": loading,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), required=True, metavar="DIR")
    parser.add_argument("--seeds", type=lambda text: text.split(","), default=["201", "202", "203"])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="depart from the shipped settings")
    options = parser.parse_args()
    os.environ["MINARI_DATASETS_PATH"] = str(options.work / "minari")
    for row in options.rows or ROWS:
        print(f"{row}: {ROWS[row]()}", flush=True)
