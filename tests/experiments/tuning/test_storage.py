"""Drawing, pruning and ranking trials, on scores that are given by hand."""

import math
import random
from pathlib import Path

import optuna
import pytest

from snugrl.experiments.tuning.asha import asha_rungs, passes
from snugrl.experiments.tuning.pbt import neighbours, pairings, pbt_rungs
from snugrl.experiments.tuning.space import Choices, Range
from snugrl.experiments.tuning.storage import Notes, open_study
from snugrl.runs.statistics import mean_interval
from tests.errors import raises
from tests.experiments.tuning.studies import record_of

SPACE = {"algo.gamma": "uniform(0,1)", "algo.clip": "uniform(0.1,0.3)", "net.hidden": [[8], [8, 8]]}


def finish(study, score_of, count):
    for _ in range(count):
        trial = study.ask()
        if (score := score_of(trial.point)) is not None:
            study.report(trial, 600, score)
        study.end(trial, "failed" if score is None else "finished")


def test_a_study_that_is_opened_again_draws_what_an_unbroken_one_does_and_optuna_reads_it():
    record = record_of(SPACE)
    for name, counts in (("whole", [12]), ("broken", [3, 8, 1])):
        Path(name).mkdir()
        for count in counts:
            with open_study(record, Path(name)) as study:
                finish(study, lambda point: point["algo.gamma"], count)
    whole, broken = (optuna.load_study(study_name=None, storage=f"sqlite:///{n}/study.db") for n in ("whole", "broken"))
    assert [trial.params for trial in whole.trials] == [trial.params for trial in broken.trials]
    assert len({trial.params["algo.gamma"] for trial in broken.trials}) == 12
    assert broken.best_value == max(trial.point["algo.gamma"] for trial in study.trials)
    assert {tuple(trial.point["net.hidden"]) for trial in study.trials} == {(8,), (8, 8)}


@pytest.mark.parametrize(
    ("sampler", "metric", "learns"), [("tpe", "x", True), ("tpe", "-x", True), ("random", "x", False)]
)
def test_tpe_closes_in_on_the_best_value_and_that_setting_matters_most(sampler, metric, learns):
    sign = -1 if metric.startswith("-") else 1
    with open_study(record_of(SPACE, sampler=sampler, metric=metric), Path()) as study:
        finish(study, lambda point: -sign * abs(point["algo.gamma"] - 0.8), 40)
        assert (sum(abs(trial.point["algo.gamma"] - 0.8) < 0.15 for trial in study.trials[20:]) > 11) == learns
        assert study.ranked()[0].point["algo.gamma"] == pytest.approx(0.8, abs=0.05)
        shares = study.importances()
        assert max(shares, key=shares.get) == "algo.gamma"


def test_tpe_keeps_away_from_where_trials_fail():
    with open_study(record_of({"algo.gamma": "uniform(0,1)"}), Path()) as study:
        finish(study, lambda point: None if point["algo.gamma"] > 0.5 else -abs(point["algo.gamma"] - 0.2), 40)
    assert sum(trial.status == "failed" for trial in study.trials[10:]) <= 4


def test_asha_stops_a_trial_that_is_not_in_the_best_third_so_far():
    scores = [5, 3, 7, 1, 9, 7, 6, 0, 6]
    assert [score for n, score in enumerate(scores, 1) if passes(score, scores[:n])] == [5, 7, 9, 7]


@pytest.mark.parametrize("notes", [{"schedules": {"algo.lr": "/theirs.py:run"}}, {"perturbed": {"env": 1}}])
def test_a_strangers_database_cannot_bring_in_a_setting(notes):
    with open_study(record := record_of(), Path()) as study:
        trial = study.ask()
        trial.notes = Notes(**notes)
        study.save(trial)
    with raises("damaged_record", "study.db"), open_study(record, Path()):
        pass


def test_a_trial_that_got_further_ranks_higher_whatever_its_score():
    with open_study(record_of(), Path()) as study:
        for rung, score, status in ((300, 99, "failed"), (100, 50, "pruned"), (300, 9, "pruned"), (600, 1, "finished")):
            study.report(trial := study.ask(), rung, score)
            study.end(trial, status)
        assert [trial.number for trial in study.ranked()] == [3, 2, 1, 0]


def test_rungs():
    assert asha_rungs(record_of()) == [100, 300]
    assert asha_rungs(record_of(rung=50)) == [50, 150, 450]
    assert asha_rungs(record_of(scheduler="none")) == []
    assert pbt_rungs(record_of(scheduler="pbt", rung=250)) == [250, 500]


def test_no_seed_serves_twice():
    record = record_of(given={"seed": 3, "seeds": 4}, fresh_seeds=100)
    assert record.trial_seed(1) == 7
    assert record_of(given={"seed": 3}, scheduler="pbt").trial_seed(1) == 3
    assert record.trial_seed(9999) + 4 <= record.choosing_seeds.start < record.choosing_seeds.stop
    assert record.choosing_seeds.stop <= record.scoring_seeds.start


def test_the_interval_of_a_mean_is_students():
    assert mean_interval([1, 2, 3, 4, 10]) == pytest.approx([4 - 4.38995, 4 + 4.38995], abs=1e-4)
    assert mean_interval([0.9, 1.0], "success_rate")[1] == 1


def test_the_worst_quarter_and_the_failed_copy_the_best_quarter():
    scores = dict(enumerate([3, 8, 1, 5, 7, 2, 4, 6]))
    pairs = pairings(scores, random.Random(0))
    assert pairs.keys() == {2, 5}
    assert set(pairs.values()) <= {1, 4}
    assert pairings(scores | {1: math.nan}, random.Random(0)).keys() == {1, 2}
    assert pairings({0: math.nan, 1: math.nan, 2: 0.0}, random.Random(0)) == {0: 2, 1: 2}
    assert pairings({0: math.nan, 1: math.nan}, random.Random(0)) == {}


def test_only_a_logarithmic_range_can_be_left():
    assert neighbours(Range("log", 1, 4), 4, 2) == [1, 16]
    assert neighbours(Range("uniform", 0.5, 1), 0.96, 0.5) == pytest.approx([0.91, 1])
    assert neighbours(Choices([0.99, 0.9, 0.999]), 0.9, 1) == [0.99]
