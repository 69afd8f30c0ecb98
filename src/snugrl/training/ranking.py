"""Compares a seed's evaluations: which is the best, and whether a stop rule is met."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from snugrl.config.settings import Settings, StopSettings
from snugrl.runs.summary import score_settings


def metric_of(best_by: str) -> str:
    """The key in a row of metrics that `eval.best_by` names."""
    name = best_by.removeprefix("-")
    return f"eval_{name}" if name.startswith("info/") else name


def score_of(metrics: Mapping[str, Any], best_by: str) -> float | None:
    """The score by which an evaluation is ranked, where higher is better. None if it lacks that."""
    value = metrics.get(metric_of(best_by))
    return None if value is None else float(-value if best_by.startswith("-") else value)


def with_score(history: Mapping[str, Any], score: float | None, settings: Settings) -> dict[str, Any]:
    """The best score so far and the evaluations since it, after one more. Other settings begin a new history."""
    terms = {**score_settings(settings), "best_by": settings.eval.best_by}
    best, since = (history["best"], history["since"]) if history.get("terms") == terms else (None, 0)
    if score is None or (best is not None and score <= best):
        return {"terms": terms, "best": best, "since": since + (best is not None)}
    return {"terms": terms, "best": score, "since": 0}


def rule_met(stop: StopSettings, metrics: Mapping[str, Any], history: Mapping[str, Any]) -> str | None:
    """The first setting whose rule the latest evaluation meets."""
    reached = {"eval_return": metrics["eval_return"], "success_rate": metrics.get("success_rate")}
    for rule, value in {**reached, "patience": history["since"]}.items():
        if (target := getattr(stop, rule)) is not None and value is not None and value >= target:
            return f"stop.{rule}"
    return None


def missing_scores(settings: Settings, metrics: Mapping[str, Any]) -> list[str]:
    """A message for each setting that reads a score which this evaluation lacks."""
    needs = {"eval.best_by": metric_of(settings.eval.best_by)}
    needs |= {"stop.success_rate": "success_rate"} if settings.stop.success_rate else {}
    return [
        f"{key} reads {name}, and the evaluation has only {', '.join(metrics)}. It does nothing until the env puts "
        "that in the info of an episode's last step."
        for key, name in needs.items()
        if name not in metrics
    ]
