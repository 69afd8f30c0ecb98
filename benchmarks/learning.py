"""Trains the shipped presets and holds their scores to a mark.

    python benchmarks/learning.py [ROW ...] [--out DIR] [--set KEY=VALUE ...]

A score is the final greedy policy's mean return over 100 episodes, and a row's figure is the median over its seeds.
With --out, run folders are kept, and a row that was stopped goes on from its checkpoint.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import snugrl
from snugrl.config.resolve import parse_assignments

HIDDEN_VELOCITY = f"{Path(__file__).with_name('envs.py')}:hidden_velocity_cartpole"


class Row(NamedTuple):
    algo: str
    env: str
    steps: int
    mark: float
    seeds: int = 3
    recurrent: str = "none"


ROWS = {
    "ppo-cartpole": Row("ppo", "CartPole-v1", 100_000, 475),
    "ppo-acrobot": Row("ppo", "Acrobot-v1", 500_000, -95),
    "ppo-lunarlander": Row("ppo", "LunarLander-v3", 1_000_000, 200),
    "ppo-breakout": Row("ppo", "gymnax/Breakout-MinAtar", 10_000_000, 20, seeds=1),
    "ppo-gru": Row("ppo", HIDDEN_VELOCITY, 300_000, 400, recurrent="gru"),
    "ppo-lstm": Row("ppo", HIDDEN_VELOCITY, 300_000, 400, recurrent="lstm"),
    "a2c-cartpole": Row("a2c", "CartPole-v1", 500_000, 450),
    "pg-cartpole": Row("pg", "CartPole-v1", 500_000, 400),
    "dqn-cartpole": Row("dqn", "CartPole-v1", 100_000, 450),
    "dqn-acrobot": Row("dqn", "Acrobot-v1", 100_000, -95),
}


def scores_of(row: Row, folder: Path, changes: dict) -> list[float]:
    if (folder / "config.yaml").exists():
        run = snugrl.resume(folder, **changes)
    else:
        settings = {"steps": row.steps, "seeds": row.seeds, "net.recurrent": row.recurrent, "eval.episodes": 100}
        run = snugrl.train(row.algo, row.env, out=folder, **settings | changes)
    return [seed["eval_return"] for seed in run.summary["seeds"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--out", type=Path, help="keep the run folders here")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="depart from the presets")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")

    print("| row | steps | by seed | median | mark | holds |\n| --- | --- | --- | --- | --- | --- |", flush=True)
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.rows or ROWS:
            row = ROWS[name]
            scores = scores_of(row, (arguments.out or Path(scratch)) / name, parse_assignments(arguments.set))
            median = statistics.median(scores)
            missed |= median < row.mark
            listed, holds = ", ".join(f"{score:.1f}" for score in scores), "yes" if median >= row.mark else "**no**"
            print(f"| {name} | {row.steps:,} | {listed} | {median:.1f} | {row.mark} | {holds} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
