"""Trains and scores one seed of a row, and keeps the results in the data files that the manual's tables are made from.

A score is the mean return of the final greedy policy over 100 episodes, unless its row has another measure. A time is
the whole of a run up to its last update, with imports and a cold compile cache.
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
from measures import MEASURES, RETURN

from snugrl.algorithms.traits import EnvTraits
from snugrl.runs.folder import RunFolder
from snugrl.runs.stored_policies import read_spec
from snugrl.system.files import append_rows, as_lines, read_json, read_rows, write_atomically
from snugrl.system.limits import inspect_machine

HERE = Path(__file__).parent
RESULTS = HERE / "results"
EPISODES = 100
CURVE_POINTS = 25
# For scoring only. A row or an algorithm whose defaults are changed in the light of its scores needs new ones.
_FIRST_SEEDS = {"ppo": 301, "dqn": 301, "dreamer": 301, ("ppo", "FrozenLake8x8-v1"): 401, ("dqn", "ALE/Pong-v5"): 201}
_CONTINUOUS = (
    *("Ant-v5", "HalfCheetah-v5", "Hopper-v5", "Humanoid-v5", "InvertedDoublePendulum-v5", "InvertedPendulum-v5"),
    *("Pusher-v5", "Reacher-v5", "Swimmer-v5", "BipedalWalker-v3", "LunarLanderContinuous-v3", "Pendulum-v1"),
)
_FIRST_SEEDS |= {("ppo", env): 501 for env in _CONTINUOUS}
_FIRST_SEEDS |= {("ppo", env): 401 for env in ("playground/CartpoleBalance", "pgx/connect_four")}
_FIRST_SEEDS["ppo", ":hidden_velocity_cartpole"] = 401


class Row(NamedTuple):
    """A run with the shipped settings. An `env` that starts with a colon is a function in envs.py."""

    algo: str
    env: str
    steps: int
    mark: float | None
    given: tuple[str, ...] = ()
    """KEY=VALUE arguments that say what the row is of, such as a recurrent network."""
    seeds: int = 3
    measure: str = RETURN
    hidden: bool = False
    """Whether the env gets a name that no preset matches."""


def fresh_seeds(algo: str, env: str) -> range:
    first = _FIRST_SEEDS.get((algo, env)) or _FIRST_SEEDS.get(algo, 201)
    return range(first, first + 3)


def binned(steps, seconds, returns, episodes, total: int) -> list[list[float]]:
    """The step, the time and the mean return of the training episodes that ended in each of equal spans of steps."""
    steps, seconds, returns, episodes = map(np.asarray, (steps, seconds, returns, episodes))
    spans = np.minimum((steps - 1) * CURVE_POINTS // total, CURVE_POINTS - 1)
    return [
        [
            int(steps[inside][-1]),
            round(float(seconds[inside][-1]), 1),
            float(f"{np.average(returns[inside], weights=episodes[inside]):.4g}"),
        ]
        for inside in (spans == span for span in np.unique(spans))
    ]


def arguments_of(row: Row) -> list[str]:
    env = [f"{HERE / 'envs.py'}{row.env}" if row.env.startswith(":") else row.env]
    env = [f"{HERE / 'envs.py'}:unnamed", f"env_args.id={row.env}"] if row.hidden else env
    return [row.algo, *env, f"steps={row.steps}", *row.given, "device=cpu"]


def snugrl(*arguments: str, **variables: str) -> dict:
    command = [sys.executable, "-m", "snugrl", *arguments, "--json"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def run_snugrl(row: Row, seed: int, changes: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        run, start = RunFolder(Path(scratch, "run")), time.perf_counter()
        arguments = *arguments_of(row), f"seed={seed}", f"eval.episodes={EPISODES}", *changes
        summary = snugrl("train", *arguments, "--out", str(run.path), JAX_COMPILATION_CACHE_DIR=f"{scratch}/cache")
        seconds = time.perf_counter() - start - summary["seconds"]["evaluation"]
        logged, plan, spec = list(read_rows(run.metrics)), read_json(run.plan), read_spec(run)
        score = MEASURES[row.measure](run.path, row.env)
    ended = [each for each in logged if each.get("episode_return") is not None]
    steps, times, returns, episodes = (
        np.array([each[key] for each in ended]) for key in ("step", "time", "episode_return", "episodes")
    )
    # A log's clock starts with training, so all other time is put before it.
    times += seconds - logged[-1]["time"]
    return {
        "score": score,
        "seconds": round(seconds, 1),
        "findings": [each["kind"] for each in summary["findings"]],
        "traits": vars(EnvTraits.of(spec, jax=plan["loop"] == "fused")),
        "defaults": {key: value for each in plan["defaults"] for key, value in each["settings"].items()},
        "curve": binned(steps, times, returns, np.diff(episodes, prepend=0), row.steps),
    }


class Scoreboard:
    """A data file, with a line for each seed of each row and library."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._file, self._seeds, self._timed = arguments.results, arguments.seeds, not arguments.untimed
        self._changes = arguments.set

    def results(self, name: str, row: Row, library: str, run=None) -> list[dict]:
        """Those of the row's seeds. `run` trains each one that is missing, or that lacks a time which is wanted."""
        seeds = (self._seeds or fresh_seeds(row.algo, row.env))[: row.seeds]
        for seed in seeds if run else ():
            if seed not in (found := self._read(name, library)) or (self._timed and not found[seed]["seconds"]):
                result = run(row, seed, self._changes)
                if not self._timed:
                    result |= {"seconds": None, "curve": [[step, None, mean] for step, _, mean in result["curve"]]}
                line = {"row": name, "library": library, "seed": seed, **row._asdict(), "changes": self._changes}
                if seed in found:
                    write_atomically(
                        self._file, as_lines([each for each in read_rows(self._file) if each != found[seed]])
                    )
                append_rows(self._file, [line | {"processor": inspect_machine(HERE).processor} | result])
        found = self._read(name, library)
        return [found[seed] for seed in seeds if seed in found]

    def _read(self, name: str, library: str) -> dict[int, dict]:
        lines = read_rows(self._file) if self._file.exists() else ()
        return {each["seed"]: each for each in lines if (each["row"], each["library"]) == (name, library)}


def parse_arguments(parser: argparse.ArgumentParser, rows: dict[str, Row], results: str) -> argparse.Namespace:
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; all by default")
    parser.add_argument("--results", type=Path, default=RESULTS / results, metavar="FILE", help="another data file")
    parser.add_argument("--seeds", type=lambda text: tuple(map(int, text.split(","))), help="the fresh ones by default")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="depart from the shipped settings")
    parser.add_argument("--untimed", action="store_true", help="keep no times, since the machine is not idle")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    learns_the_same = all(each.partition("=")[0] in ("cores", "threads", "workers") for each in arguments.set)
    arguments.rows = arguments.rows or list(rows)
    chosen = [rows[name] for name in arguments.rows]
    fresh = all(seed in fresh_seeds(row.algo, row.env) for row in chosen for seed in arguments.seeds or ())
    if arguments.results.parent == RESULTS and not (learns_the_same and fresh):
        parser.error("the published results are of the shipped settings on fresh seeds. Add --results FILE")
    return arguments


def median_of(results: list[dict], key: str) -> float | None:
    values = [each[key] for each in results if each[key] is not None]
    return median(values) if values else None
