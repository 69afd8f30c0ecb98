"""`sweep` and `tune`, as `snugrl` exports them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snugrl.errors import InputError
from snugrl.experiments.api import Env, Run, as_dataframe
from snugrl.experiments.discovery import kind_of
from snugrl.experiments.sweeps import sweep as sweeps
from snugrl.experiments.tuning.stored import require_optuna, stored_result
from snugrl.runs.folder import RunFolder
from snugrl.runs.objects import Location, given_settings, listed_values, optional_path
from snugrl.runs.trust import Consent
from snugrl.runtime.session import signals_passed_on
from snugrl.system.files import read_json

_COLUMNS = ("number", "status", "steps", "eval_return", "score")


class Search:
    """A stored sweep or study: its folder, its trials and its best run.

    Args:
        path: The folder that `sweep` or `tune` wrote.
    """

    path: Path
    """The folder."""
    summary: dict[str, Any]
    """What `--json` prints. A study that is under way or was killed has the status `unfinished`."""

    def __init__(self, path: Location) -> None:
        self.path = Path(path).expanduser().resolve()
        if (kind := kind_of(self.path)) == "study":
            self.summary = dict(stored_result(self.path))
        elif kind == "sweep" and RunFolder(self.path).summary.exists():
            self.summary = read_json(RunFolder(self.path).summary)
        else:
            what = "has not ended. Resume it" if kind == "sweep" else "is no sweep or study. Give the folder of one"
            raise InputError(f"{self.path} {what}.", code="no_trials")

    def __repr__(self) -> str:
        return f"Search({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def best(self) -> Run:
        """A study's winner on its fresh seeds, or a sweep's first run."""
        finished = (run for run in self.summary.get("runs", ()) if run["status"] == "finished")
        if (best := self.summary.get("best") or next(finished, None)) is None:
            raise InputError(f"{self.path} has no best run yet. Resume it.", code="no_trials")
        return Run(self.path / Path(best["out"]).name)

    def dataframe(self) -> Any:
        """The trials as a pandas DataFrame, with a column for each setting that varies. It needs the `tables` extra."""
        return as_dataframe(
            {key: trial[key] for key in _COLUMNS if key in trial}
            | {f"settings.{key}" if key in _COLUMNS else key: value for key, value in trial["settings"].items()}
            | {"out": str(self.path / Path(trial["out"]).name), "error": trial["error"]}
            for trial in self.summary["trials" if "trials" in self.summary else "runs"]
        )


def sweep(
    algo: Any = None,
    env: Env | None = None,
    /,
    *,
    vary: Mapping[str, Any],
    config: Location | None = None,
    out: Location | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Search:
    """Trains every point of a grid, as many at once as fit, and ranks them. The same call continues it.

    Args:
        algo: As for `train`.
        env: As for `train`.
        vary: The values of each setting, as in `{"algo.lr": [3e-4, 1e-3]}`.
        config: As for `train`.
        out: The sweep's folder. The default is one under `runs/`.
        trust_code: As for `train`.
        **settings: Those that every run has.

    Raises:
        SnugError: Some runs did not finish. `Search(out)` still has all of them.
    """
    paths = optional_path(config), optional_path(out)
    with signals_passed_on():
        result = sweeps.sweep(given_settings(algo, env, settings), listed_values(vary), *paths, Consent(trust_code))
    return Search(result["out"])


def tune(
    algo: Any = None,
    env: Env | None = None,
    /,
    *,
    search: Mapping[str, Any] | None = None,
    trials: int | None = None,
    time: float | str | None = None,
    scheduler: str | None = "asha",
    sampler: str = "tpe",
    metric: str = "eval_return",
    rung: int | None = None,
    finalists: int = 3,
    fresh_seeds: int = 5,
    config: Location | None = None,
    out: Location | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Search:
    """Searches hyperparameters with Optuna, and scores the winner on fresh seeds. The same call continues it.

    It needs the `tune` extra.

    Args:
        algo: As for `train`.
        env: As for `train`.
        search: A range or a list for each setting, as in `{"algo.lr": "log(1e-5,1e-2)", "algo.epochs": [4, 10]}`.
            The default is the algorithm's own space.
        trials: How many. Under `pbt`, the size of the population.
        time: A limit in seconds, or as in `"30m"`, with or without `trials`.
        scheduler: `"asha"` stops poor trials, `"pbt"` is population-based training, and `"none"` or None is neither.
        sampler: `"tpe"` or `"random"`.
        metric: The objective. With `-` before it, lower is better.
        rung: The step at which trials are first compared. Under `pbt`, how often they are.
        finalists: How many of the best trials are compared again on fresh seeds.
        fresh_seeds: The number of seeds on which the winner is scored.
        config: As for `train`.
        out: The study's folder. The default is one under `runs/`.
        trust_code: As for `train`.
        **settings: Those that every trial has.

    Raises:
        InputError: The space, a setting or the env is wrong.
        RunError: No trial has worked, or the study could not go on.
    """
    require_optuna()
    from snugrl.experiments.tuning import tune as studies

    given, paths = given_settings(algo, env, settings), (optional_path(config), optional_path(out))
    options = {"trials": trials, "time": time, "scheduler": scheduler or "none", "sampler": sampler, "metric": metric}
    options |= {"rung": rung, "finalists": finalists, "fresh_seeds": fresh_seeds}
    with signals_passed_on():
        result = studies.tune(given, listed_values(search or {}), options, *paths, Consent(trust_code))
    return Search(result["out"])
