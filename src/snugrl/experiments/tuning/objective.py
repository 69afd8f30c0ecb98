"""Reads the score of a trial from its run folder."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from snugrl.config.settings import GAME_SCORES
from snugrl.envs.step import add_prefix
from snugrl.errors import InputError
from snugrl.runs.folder import RunFolder
from snugrl.runs.records import is_finite_number, read_metrics, read_result

_LAST_SHARE = 0.1
_OF_EVALUATIONS = ("eval_", "success_rate", "win_rate", *GAME_SCORES)


@dataclass(frozen=True)
class Objective:
    """The metric that a study optimises."""

    metric: str
    """Its name, after a `-` if lower is better."""

    @property
    def name(self) -> str:
        return self.metric.removeprefix("-")

    @property
    def sign(self) -> int:
        """A score times this is higher the better it is."""
        return -1 if self.metric.startswith("-") else 1

    def score(self, folder: RunFolder) -> float | None:
        """The mean over the run's seeds. None if one of them has no value."""
        scores = self.seed_scores(folder)
        return None if scores is None else fmean(scores)

    def seed_scores(self, folder: RunFolder) -> list[float] | None:
        """Each seed's value in its last evaluation, or for a metric of training its mean over the last tenth."""
        results = {seed: read_result(folder.result(seed)) for seed in folder.read_settings().seed_list}
        values = {seed: [result.get(self.name)] for seed, result in results.items()}
        if not self.name.startswith(_OF_EVALUATIONS) and self.name != "step":
            for row in read_metrics(folder.metrics):
                if row["step"] >= (1 - _LAST_SHARE) * results[row["seed"]].get("step", 0):
                    values[row["seed"]].append(row.get(self.name))
        return self._means(values.values())

    def held_out_scores(self, result: Mapping[str, Any]) -> list[float] | None:
        """Each seed's value in what `eval --json` prints. None if the metric is not there."""
        if not self.name.startswith(_OF_EVALUATIONS):
            return None
        seeds = [seed | add_prefix("eval_info", seed["info"]) for seed in result["seeds"]]
        return self._means([seed.get(self.name)] for seed in seeds)

    def _means(self, by_seed: Iterable[Iterable[object]]) -> list[float] | None:
        scores = [self._mean(values) for values in by_seed]
        return None if None in scores else [score for score in scores if score is not None]

    def _mean(self, values: Iterable[object]) -> float | None:
        if numbers := list(filter(is_finite_number, values)):
            return fmean(numbers)
        # An env may speak of success only when there has been one.
        return 0.0 if self.name.endswith("success_rate") else None

    def missing(self, folder: RunFolder) -> InputError:
        """The error for a run that has no score. Its code is `no_such_metric` if no row even has the key."""
        rows = list(read_metrics(folder.metrics))
        if any(self.name in row for row in rows):
            return InputError(f"It has no recent value of {self.name}. Train it for more steps.", code="missing_score")
        names = sorted({name for row in rows for name, value in row.items() if is_finite_number(value)} - {"seed"})
        return InputError(f"The trial has no metric {self.name!r}. It has: {', '.join(names)}.", code="no_such_metric")
