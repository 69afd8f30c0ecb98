"""The manual's tables of scores, made from the data files in benchmarks/results."""

import runpy
from collections import defaultdict
from pathlib import Path
from statistics import median

from snugrl.system.files import read_rows

HERE = Path(__file__).parent
RESULTS = HERE.parents[1] / "benchmarks" / "results"
table = runpy.run_path(str(HERE / "tables.py"))["table"]


def read_results(name: str) -> dict[str, dict[str, list[dict]]]:
    """By row and library, each seed's latest result."""
    rows = defaultdict(lambda: defaultdict(dict))
    for line in sorted(read_rows(RESULTS / name), key=lambda line: (line["mark"] is None, line["row"], line["seed"])):
        rows[line["row"]][line["library"]][line["seed"]] = line
    return {row: {library: list(seeds.values()) for library, seeds in own.items()} for row, own in rows.items()}


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.{2 if abs(value) < 10 else 0}f}"


def steps_of(run: dict) -> str:
    return f"{run['steps'] / 1e6:g}M" if run["steps"] >= 1e6 else f"{run['steps'] / 1e3:g}k"


def spread(runs: list[dict]) -> str:
    scores = [run["score"] for run in runs]
    if len(scores) < 2:
        return "".join(map(number, scores))
    return f"{number(median(scores))} ({number(min(scores))} to {number(max(scores))})"


def seconds(runs: list[dict]) -> str:
    times = [run["seconds"] for run in runs if run["seconds"]]
    return f"{median(times):,.0f} s" if times else ""


def scores(algo: str) -> str:
    rows = []
    for name, libraries in read_results("learning.jsonl").items():
        if (run := (runs := libraries["snugrl"])[0])["algo"] == algo:
            env = ", ".join([run["env"].lstrip(":").replace("_", " " if ":" in run["env"] else "_"), *run["given"]])
            env += ", without its preset" if run["hidden"] else ""
            env += "" if run["measure"] == "return" else f": {run['measure']}"
            by_seed = [run["score"] for run in runs]
            figures = "; ".join(map(number, by_seed)), number(median(by_seed)), number(run["mark"])
            rows.append((env, steps_of(run), *figures, f"`{name}`"))
    text = "The final policy on fresh seeds, by its mean return unless a row says otherwise"
    heads = "env", "steps", "by seed", "median", "mark", "benchmark"
    return f"{text} ([method](../performance.md#learning)).\n\n{table(heads, rows)}"


def defaults_scores() -> str:
    rows = []
    for libraries in read_results("defaults.jsonl").values():
        ours, theirs = libraries["snugrl"], libraries.get("sb3", [])
        run, figures = ours[0], (spread(ours), seconds(ours), spread(theirs), seconds(theirs))
        rows.append((f"`{run['algo']}`", run["env"], steps_of(run), number(run["mark"]), *figures, f"`{run['auto']}`"))
    return table(("algorithm", "env", "steps", "mark", "snugrl", "time", "SB3", "time", "`auto` picks"), rows)


TABLES = {each.__name__: each for each in (scores, defaults_scores)}
