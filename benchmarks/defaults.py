"""Scores the defaults on envs whose names are hidden from the presets, beside Stable-Baselines3 at its defaults.

    python benchmarks/defaults.py [ROW ...] [--only snugrl|sb3] [--untimed] [--plot FILE.png]
                                  [--results FILE --seeds 0,1,2 --set KEY=VALUE ...]

Only the steps are given. Results go to results/defaults.jsonl, and a seed that has one there is not trained again.
A row holds if snugrl's median reaches the mark and SB3's median and, but for SAC, takes under half the time.
Rows with no mark are envs that no default was chosen on, and so hold whatever they score.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from scoreboard import (
    EPISODES,
    HERE,
    Row,
    Scoreboard,
    arguments_of,
    binned,
    median_of,
    parse_arguments,
    run_snugrl,
    snugrl,
)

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
    "ppo-humanoid": Row("ppo", "Humanoid-v5", 300_000, None),
    "ppo-invertedpendulum": Row("ppo", "InvertedPendulum-v5", 100_000, None),
    "ppo-pusher": Row("ppo", "Pusher-v5", 300_000, None),
    "ppo-swimmer": Row("ppo", "Swimmer-v5", 300_000, None),
    "ppo-taxi": Row("ppo", "Taxi-v4", 300_000, None),
    "dqn-blackjack": Row("dqn", "Blackjack-v1", 100_000, None),
    "dqn-taxi": Row("dqn", "Taxi-v4", 200_000, None),
    "sac-invertedpendulum": Row("sac", "InvertedPendulum-v5", 20_000, None),
}
ROWS = {name: row._replace(hidden=True) for name, row in ROWS.items()}


def run_ours(row: Row, seed: int, changes: list[str]) -> dict:
    """With the algorithm that `auto` picks. Where that is the row's, its run is this one."""
    picked = snugrl("plan", *arguments_of(row._replace(algo="auto")))["title"].split()[0]
    return run_snugrl(row, seed, changes) | {"auto": picked}


def run_sb3(row: Row, seed: int, _: list[str]) -> dict:
    command = [sys.executable, HERE / "peers" / "defaults_sb3.py", row.algo, row.env, row.steps, seed, EPISODES]
    result = json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)
    episodes = result.pop("episodes")
    steps = np.cumsum(episodes["lengths"])
    return result | {"curve": binned(steps, episodes["seconds"], episodes["returns"], np.ones(len(steps)), row.steps)}


LIBRARIES = {"snugrl": run_ours, "sb3": run_sb3}


def holds(row: Row, ours: list[dict], theirs: list[dict]) -> bool | None:
    """None until all that it depends on has been measured."""
    if row.mark is None or not ours:
        return None
    score, times = median_of(ours, "score"), [median_of(each, "seconds") for each in (ours, theirs)]
    if score < row.mark or (theirs and score < median_of(theirs, "score")):
        return False
    if row.algo == "sac":
        return True if theirs else None
    return None if None in times else times[0] < times[1] / 2


def format_cells(results: list[dict]) -> str:
    seconds = median_of(results, "seconds")
    return ", ".join(f"{each['score']:.4g}" for each in results) + " | " + (f"{seconds:,.0f} s" if seconds else "")


def draw(results: dict[str, dict[str, list[dict]]], file: Path) -> None:
    """Each seed's training return against steps, and where it was timed, against seconds."""
    import matplotlib.pyplot as plt
    from matplotlib.ticker import EngFormatter

    timed = {name for name, row in results.items() if any(run["seconds"] for runs in row.values() for run in runs)}
    panels = [(name, x) for name, row in results.items() if any(row.values()) for x in range(1 + (name in timed))]
    lines = -(-len(panels) // 4)
    figure, grid = plt.subplots(lines, 4, figsize=(11, 2 * lines), layout="constrained", squeeze=False)
    handles = {}
    for axes, (name, column) in zip(grid.flat, panels, strict=False):
        for (library, runs), color in zip(results[name].items(), ("#2f74d0", "#d0782f"), strict=True):
            for curve in (np.array(run["curve"], float) for run in runs):
                (handles[library],) = axes.plot(curve[:, column], curve[:, 2], color=color, linewidth=1)
        axes.set_title(f"{ROWS[name].algo}, {ROWS[name].env}", fontsize=9)
        axes.set(xlabel=("env steps", "seconds")[column], xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    figure.supylabel("training return")
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(file, dpi=90, metadata={"Software": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=[*LIBRARIES, "none"], help="train this library alone, or nothing")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the curves")
    arguments = parse_arguments(parser, ROWS, "defaults.jsonl")
    board, results, missed = Scoreboard(arguments), {}, False
    print("| row | steps | mark | snugrl | time | SB3 | time | holds |\n|" + " --- |" * 8, flush=True)
    for name in arguments.rows:
        row = ROWS[name]
        results[name] = own = {
            library: board.results(name, row, library, run if arguments.only in (None, library) else None)
            for library, run in LIBRARIES.items()
        }
        verdict = holds(row, *own.values())
        missed |= verdict is False
        cells, said = " | ".join(map(format_cells, own.values())), {True: "yes", False: "**no**", None: ""}[verdict]
        print(f"| {name} | {row.steps:,} | {row.mark or ''} | {cells} | {said} |", flush=True)
    if arguments.plot:
        draw(results, arguments.plot)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
