"""Trains the shipped settings for games, and holds them to their targets.

    python benchmarks/selfplay.py [ROW ...] [--out DIR] [--set KEY=VALUE ...]

Exploitability is OpenSpiel's own, of a table filled from `policy.probabilities`. Games against random play are sampled,
500 in each seat. With --out, run folders are kept, and a row that was stopped goes on from its checkpoint.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pyspiel
from open_spiel.python.algorithms.exploitability import exploitability
from open_spiel.python.policy import TabularPolicy

import snugrl
from snugrl.config.validation import parse_assignments

GAMES = 1000


def exploitabilities(run: snugrl.Run, env: str) -> list[float]:
    game, figures = pyspiel.load_game(env.removeprefix("openspiel/")), []
    for seed in run.summary["seeds"]:
        table, policy = TabularPolicy(game), snugrl.load(run.path, seed=seed["seed"])
        for row, state in zip(table.action_probability_array, table.states, strict=True):
            row[:] = policy.probabilities(state.information_state_tensor(), state.legal_actions_mask())
        figures.append(exploitability(game, table))
    return figures


def wins_by_seat(run: snugrl.Run, env: str) -> list[float]:
    return [seat["win_rate"] for seat in snugrl.evaluate(run.path, episodes=GAMES)["seats"]]


def payoff_interval(run: snugrl.Run, env: str) -> list[float]:
    return snugrl.evaluate(run.path, episodes=GAMES)["return_interval"]


class Row(NamedTuple):
    env: str
    steps: int
    stages: int
    """It stops at the first of these that reaches the target."""
    seeds: int
    measure: Callable[[snugrl.Run, str], list[float]]
    target: str
    holds: Callable[[list[float]], bool]


ROWS = {
    "kuhn": Row(
        "openspiel/kuhn_poker",
        500_000,
        1,
        3,
        exploitabilities,
        "median at most 0.10",
        lambda x: statistics.median(x) <= 0.1,
    ),
    "leduc": Row("openspiel/leduc_poker", 3_000_000, 6, 1, exploitabilities, "at most 0.9", lambda x: x[0] <= 0.9),
    "connect-four": Row(
        "pettingzoo/classic/connect_four-v3",
        1_000_000,
        10,
        1,
        wins_by_seat,
        "each at least 0.95",
        lambda x: min(x) >= 0.95,
    ),
    "gin-rummy": Row("rlcard/gin-rummy", 1_000_000, 10, 1, payoff_interval, "above 0", lambda x: x[0] > 0),
}


def figures_of(row: Row, folder: Path, changes: dict) -> tuple[int, list[float]]:
    made = max((int(path.name.split("-")[1]) for path in folder.glob("checkpoints/*/step-*")), default=0)
    stage = row.steps // row.stages
    for steps in range(min(made // stage * stage + stage, row.steps), row.steps + 1, stage):
        if (folder / "config.yaml").exists():
            run = snugrl.resume(folder, steps=steps)
        else:
            settings = {"steps": steps, "seeds": row.seeds, "eval.episodes": 0, "algo.schedule_steps": row.steps}
            settings |= dict.fromkeys(("log_every", "selfplay.snapshot_every"), row.steps // 100)
            run = snugrl.train("ppo", row.env, out=folder, **settings | changes)
        figures = row.measure(run, row.env)
        print(f"{steps:,} steps: {figures}", file=sys.stderr)
        if row.holds(figures):
            break
    return steps, figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--out", type=Path, help="keep the run folders here")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="depart from the shipped settings")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")

    print("| row | steps | measure | figures | target | holds |\n|" + " --- |" * 6, flush=True)
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.rows or ROWS:
            row = ROWS[name]
            steps, figures = figures_of(row, (arguments.out or Path(scratch)) / name, parse_assignments(arguments.set))
            missed |= not row.holds(figures)
            listed, holds = ", ".join(f"{figure:.3f}" for figure in figures), "yes" if row.holds(figures) else "**no**"
            print(f"| {name} | {steps:,} | {row.measure.__name__} | {listed} | {row.target} | {holds} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
