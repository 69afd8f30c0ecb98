"""Trials that are drawn one after another, of which ASHA (Li et al. 2020) stops the poor ones at rungs."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Sequence
from statistics import fmean

from snugrl.errors import RefusedError, RunError
from snugrl.experiments.tuning.record import MAX_TRIALS, StudyRecord
from snugrl.experiments.tuning.search import Search
from snugrl.experiments.tuning.storage import Trial

_FIRST_RUNG = 1 / 6
_REDUCTION = 3
"""ASHA's η: one trial in so many passes a rung, and the next rung is at so many times the steps."""
_SAME_FAILURES = 8
_CLOCK_SECONDS = 10.0


def asha_rungs(record: StudyRecord) -> list[int]:
    """The steps at which a trial may be stopped. Without a scheduler there are none."""
    rungs, rung = [], record.options.rung or math.ceil(record.steps * _FIRST_RUNG)
    while record.options.scheduler == "asha" and rung < record.steps:
        rungs.append(rung)
        rung *= _REDUCTION
    return rungs


def passes(score: float, scores: Sequence[float]) -> bool:
    """Whether `score` is in the best third of a rung's `scores`, which include it. Higher is better.

    Optuna's pruner has this rule, but marks the trial as it answers, and so would answer otherwise after a kill.
    """
    return sum(other > score for other in scores) < max(1, len(scores) // _REDUCTION)


class Asha:
    """Runs a study's trials until it has had as many, or as much time, as it may."""

    def __init__(self, search: Search) -> None:
        self._search, self._study, self._options = search, search.study, search.record.options
        self._rungs = asha_rungs(search.record)
        self._began = time.monotonic() - self._study.attribute("seconds", 0.0)
        """As if no command before this one had ended."""
        self._saved_at = time.monotonic()
        self._out_of_time = bool(self._options.time) and self._study.attribute("used_up") == self._options.time
        self._failed: list[Trial] = []
        """Since a trial last trained without a fault."""

    def run(self) -> None:
        search, waiting = self._search, [trial for trial in self._study.trials if trial.status == "running"]

        def fill() -> None:
            while search.runner.has_room and (waiting or self._wants_another()):
                self._advance(waiting.pop(0) if waiting else self._study.ask())

        search.runner.on_poll.append(self._save_clock_if_due)
        fill()
        for trial, score in search.outcomes():
            self._judge(trial, score)
            self._save_clock()
            fill()
        search.runner.on_poll.remove(self._save_clock_if_due)

    def _next_rung(self, trial: Trial) -> int | None:
        return next((rung for rung in self._rungs if rung > trial.notes.rung), None)

    def _advance(self, trial: Trial) -> None:
        steps = self._next_rung(trial) or (self._search.record.steps if self._rungs else None)
        if not self._search.start(trial, steps):
            self._fail(trial)

    def _judge(self, trial: Trial, score: float | None) -> None:
        search, rung = self._search, self._next_rung(trial)
        if not trial.notes.error and score is None and rung is None:
            search.note_missing_score(trial)
        if trial.notes.error:
            self._fail(trial)
            return
        self._failed.clear()
        if score is not None:
            self._study.report(trial, rung or search.record.steps, score)
        if rung is None:
            search.end(trial, "finished")
        elif score is not None and not self._passes(trial, rung):
            search.end(trial, "pruned")
        else:
            trial.notes.rung = rung
            self._study.save(trial)
            self._advance(trial)

    def _passes(self, trial: Trial, rung: int) -> bool:
        sign = self._study.objective.sign
        scores = [sign * each.scores[rung] for each in self._study.trials if rung in each.scores]
        return passes(sign * trial.scores[rung], scores)

    def _fail(self, trial: Trial) -> None:
        """The search ends only if the error is the same whatever the settings are."""
        self._search.end(trial, "failed")
        self._failed.append(trial)
        last, space = self._failed[-_SAME_FAILURES:], self._search.record.space
        varying = (key for key in space if len(space[key].probes) > 1)
        varied = all(any(each.point[key] != trial.point[key] for each in last) for key in varying)
        if len(last) == _SAME_FAILURES and varied and are_alike(each.notes.error or "" for each in last):
            message = f"{_SAME_FAILURES} trials in a row have failed alike.\n{trial.notes.error}"
            raise (RefusedError if trial.notes.refused else RunError)(message, code="no_winner")

    def _wants_another(self) -> bool:
        limit, count = self._options.time, len(self._study.trials)
        if self._out_of_time or count >= (self._options.trials or MAX_TRIALS):
            return False
        if limit and count and time.monotonic() - self._began + min(self._seconds_to_end(), limit / 2) > limit:
            self._out_of_time = True
            self._study.set_attribute("used_up", limit)
            self._search.say("The time for new trials is up.")
        return not self._out_of_time

    def _seconds_to_end(self) -> float:
        """An estimate of what the trials under way and the runs on fresh seeds will take, from the best trials."""
        record, at_once = self._search.record, self._search.runner.most_at_once
        best = [trial for trial in self._study.ranked() if trial.status == "finished"][: self._options.finalists]
        if not best:
            return 0.0
        runs = len(best) * len(record.choosing_seeds) * (len(best) > 1), len(record.scoring_seeds)
        in_turn = sum(math.ceil(count / at_once) for count in runs) / record.seeds
        return fmean(trial.notes.seconds for trial in best) * (1 + in_turn)

    def _save_clock_if_due(self) -> None:
        if time.monotonic() - self._saved_at > _CLOCK_SECONDS:
            self._save_clock()

    def _save_clock(self) -> None:
        self._saved_at = time.monotonic()
        self._study.set_attribute("seconds", self._saved_at - self._began)


def are_alike(errors: Iterable[str]) -> bool:
    """Whether these messages differ only in their numbers."""
    return len({re.sub(r"-?\d[\d,.]*(e[-+]?\d+)?", "", error) for error in errors}) == 1
