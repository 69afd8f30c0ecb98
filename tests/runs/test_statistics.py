import numpy as np
import pytest
from scipy import stats

from snugrl.envs.step import Episode
from snugrl.runs.statistics import curve, interquartile_mean, interval, t_95
from snugrl.training.selfplay.matches import GameResult, match_record


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([900, 1, 2, 3, 6, -50, 40, 0]) == 3
    assert interquartile_mean([1, 2, 6]) == 3


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 6, 7, 8, 10, 20, 50])
@pytest.mark.parametrize(("shape", "least", "most"), [("normal", 0.935, 0.975), ("exponential", 0.91, 0.985)])
def test_the_interval_holds_the_true_interquartile_mean_about_95_times_in_100(seeds, shape, least, most):
    draw = getattr(np.random.default_rng(seeds), shape)
    true = stats.trim_mean(draw(size=200_000), 0.25)
    intervals = map(interval, draw(size=(2000, seeds)).tolist())
    assert least < np.mean([low < true < high for low, high in intervals]) < most


def test_the_interval_of_few_seeds_is_students():
    assert interval([3.0]) is None
    for scores in ([1.0, 3.0], [1.0, 2.0, 6.0]):
        expected = stats.t.interval(0.95, len(scores) - 1, np.mean(scores), stats.sem(scores))
        assert interval(scores) == pytest.approx(expected)
    for degrees in (*range(1, 40), 10**6):
        assert t_95(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), abs=2e-4)


def test_one_failed_seed_widens_the_interval_though_the_middle_ones_agree():
    low, high = interval([500.0, 500.0, 20.0, 500.0])
    assert low < 400 < 500 < high


@pytest.mark.parametrize("games", [2, 4, 10, 200])
def test_the_interval_of_a_payoff_holds_the_true_one_about_95_times_in_100(games):
    records = (
        match_record([GameResult(0, Episode(0, 0, payoff, 1, payoff > 0, False), False) for payoff in payoffs])
        for payoffs in np.random.default_rng(games).normal(size=(1000, games)).tolist()
    )
    assert 0.93 < np.mean([each["return_interval"][0] < 0 < each["return_interval"][1] for each in records]) < 0.97


def test_a_curve_lines_up_seeds_that_logged_at_other_steps():
    rows = [(0, 5, None), (0, 10, 1), (1, 8, 0), (1, 12, 8), (0, 20, 2), (1, 20, 4)]
    points = curve([{"seed": seed, "step": step, "x": x} for seed, step, x in rows], "x")
    assert [(point["step"], point["seeds"]) for point in points] == [(10, {0: 1, 1: 4}), (20, {0: 2, 1: 4})]
    assert points[0]["iqm"] == pytest.approx(2.5)
    assert points[0]["interval"] == interval([1, 4])
    late = curve([{"seed": seed, "step": step, "x": step} for seed, step in [(0, 1), (0, 9), (1, 5), (1, 9)]], "x")
    assert [(point["step"], point["iqm"]) for point in late] == [(5, 5), (9, 9)]


def test_a_rates_interval_stays_between_0_and_1():
    assert interval([0.1, 0.9], "success_rate") == [0, 1]
    assert interval([0.1, 0.9], "episode_return")[1] > 1
