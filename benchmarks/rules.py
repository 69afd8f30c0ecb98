"""Searches with `snugrl tune` for one set of defaults that suits several envs.

    python benchmarks/rules.py ROW ... --out DIR --trials N --search KEY=SPACE ... [--set KEY=VALUE ...]

The rows are those of defaults.py. Each gets a study in DIR, which the same command continues or extends. The studies
draw the same random points, and a point is ranked by its mean progress: how far it got from an env's worst trial
towards that env's mark, up to 1. So no env's units count, and excelling on one does not make up for failing another.
"""

import argparse
from pathlib import Path
from statistics import mean

from defaults import ROWS
from scoreboard import Row, arguments_of, snugrl

from snugrl.system.files import read_json

STUDY = "--sampler", "random", "--scheduler", "none", "--finalists", "1", "--fresh-seeds", "2"


def progress(trials: list[dict], row: Row) -> list[float]:
    """A trial that failed has none. `tune` has stopped with an error if all did."""
    scores = [trial["score"] if trial["status"] == "finished" else None for trial in trials]
    worst = min(score for score in scores if score is not None)
    return [
        0.0 if score is None else 1.0 if score >= row.mark else (score - worst) / (row.mark - worst) for score in scores
    ]


def seconds(trial: dict) -> float:
    """Those of training, without start-up or evaluation."""
    spent = read_json(Path(trial["out"], "summary.json"))["seconds"]
    return sum(spent[part] for part in ("env", "inference", "learner", "replay", "transport"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", metavar="ROW", choices=[name for name, row in ROWS.items() if row.mark])
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--trials", required=True, metavar="N")
    parser.add_argument("--search", nargs="+", required=True, metavar="KEY=SPACE")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="the same in every trial")
    arguments = parser.parse_args()
    options = [*STUDY, "--trials", arguments.trials, *(f"--search={each}" for each in arguments.search), *arguments.set]
    studies = {
        name: snugrl("tune", *arguments_of(ROWS[name]), *options, "--out", str(arguments.out / name))["trials"]
        for name in arguments.rows
    }
    by_point = zip(*(progress(trials, ROWS[name]) for name, trials in studies.items()), strict=True)
    points = zip(map(mean, by_point), zip(*studies.values(), strict=True), strict=True)
    print("| progress |", " | ".join(studies), "| seconds | settings |\n|" + " --- |" * (len(studies) + 3))
    for made, trials in sorted(points, key=lambda point: -point[0]):
        assert all(trial["settings"] == trials[0]["settings"] for trial in trials)
        scores = (f"{trial['score']:.4g}" if trial["status"] == "finished" else trial["status"] for trial in trials)
        settings = " ".join(f"{key}={value}" for key, value in trials[0]["settings"].items())
        print(f"| {made:.2f} | {' | '.join(scores)} | {sum(map(seconds, trials)):.0f} | {settings} |")


if __name__ == "__main__":
    main()
