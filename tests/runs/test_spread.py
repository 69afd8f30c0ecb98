import numpy as np
import pytest

from snugrl.runs.spread import curve, interquartile_mean, interval


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([900, 1, 2, 3, 6, -50, 40, 0]) == 3
    assert interquartile_mean([1, 2, 6]) == 3


def test_the_interval_holds_the_true_value_about_95_times_in_100():
    samples = np.random.default_rng(0).normal(7, 1, (200, 20))
    assert 0.88 < np.mean([low < 7 < high for low, high in map(interval, samples)]) < 0.985
    assert (interval([3.0]), interval([1.0, 3.0])) == (None, [1, 3])
    assert interval(samples[0]) == interval(samples[0][::-1])


def test_a_curve_lines_up_seeds_that_logged_at_other_steps():
    rows = [(0, 5, None), (0, 10, 1), (1, 8, 0), (1, 12, 8), (0, 20, 2), (1, 20, 4)]
    points = curve([{"seed": seed, "step": step, "x": x} for seed, step, x in rows], "x")
    assert [(point["step"], point["seeds"]) for point in points] == [(10, {0: 1, 1: 4}), (20, {0: 2, 1: 4})]
    assert (points[0]["iqm"], points[0]["interval"]) == (pytest.approx(2.5), [1, 4])
    late = curve([{"seed": seed, "step": step, "x": step} for seed, step in [(0, 1), (0, 9), (1, 5), (1, 9)]], "x")
    assert [(point["step"], point["iqm"]) for point in late] == [(5, 5), (9, 9)]
