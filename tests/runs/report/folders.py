"""Run and sweep folders made from written rows, with no training."""

import csv
import json
from pathlib import Path

from snugrl.algorithms.resolve import resolve
from snugrl.experiments.reporting import report
from snugrl.experiments.sweeps.grid import Sweep
from snugrl.runs.folder import RunFolder
from snugrl.runs.summary import build_summary
from snugrl.system.files import FORMAT, append_rows, write_json

BASE = {"algo.name": "ppo", "env": "CartPole-v1", "steps": 200}


def rows_of(*seeds, metric="episode_return", first=0):
    """Each of `seeds` has its values at steps 100, 200 and so on."""
    return [
        {"seed": seed, "step": 100 * place, metric: value}
        for seed, values in enumerate(seeds, first)
        for place, value in enumerate(values, 1)
    ]


def write_run(path, rows=(), settings=(), **summary):
    folder, settings = RunFolder(Path(path)), resolve(BASE | dict(settings))
    folder.path.mkdir(parents=True)
    folder.config.write_text(json.dumps(settings.as_dict()))  # JSON is YAML, and quicker to write.
    write_json(folder.provenance, {"format": FORMAT})
    append_rows(folder.metrics, rows)
    empty = build_summary(folder, settings, "finished", None, measured_bytes=1, extra_seconds={})
    write_json(folder.summary, empty | summary)
    return folder.path


def write_seed(path, seed, values, settings=()):
    return write_run(path, rows_of(values, first=seed), {"seed": seed, **dict(settings)})


def write_sweep(path, grid, finals):
    """Each run goes from 0 to its number in `finals`."""
    sweep = Sweep.from_grid(BASE, grid, {})
    Path(path).mkdir(parents=True)
    sweep.write(Path(path))
    for (name, varied), final in zip(sweep.runs.items(), finals, strict=True):
        rows = rows_of([0, final], first=varied.get("seed", 0))
        write_run(Path(path, name), rows, varied, steps=200, eval_return=final)
    return Path(path)


def written(name, *paths, metrics=()):
    return report(list(map(Path, paths)), Path(name), metrics).read_text()


def csv_rows(*paths, metrics=()):
    return list(csv.DictReader(written("out.csv", *paths, metrics=metrics).splitlines()))


def final_points(*paths):
    """The last interquartile mean and the number of seeds, by label."""
    return {row["label"]: (float(row["iqm"]), int(row["seeds"])) for row in csv_rows(*paths)}
