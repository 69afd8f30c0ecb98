"""Which runs make one line of a report, and its label."""

from pathlib import Path

import pytest

from tests.errors import raises
from tests.runs.report.folders import final_points, write_seed, write_sweep, written


def test_a_sweeps_runs_are_labelled_by_what_varies_and_pooled_over_seeds():
    write_sweep("grid", [{"algo.lr": lr, "seed": seed} for lr in (0.1, 0.2) for seed in (0, 1)], [1, 3, 10, 20])
    assert final_points("grid") == {"algo.lr=0.1": (2, 2), "algo.lr=0.2": (15, 2)}
    assert final_points(*sorted(Path("grid").glob("[01]-*"))) == {"algo.lr=0.1": (2, 2)}
    assert written("out.html", "grid").count(' band"') == 2


def test_beside_other_runs_a_sweeps_labels_name_it():
    write_sweep("runs/grid", [{"algo.lr": 0.1}], [1])
    write_seed("runs/base", 0, [0, 5])
    assert final_points("runs") == {"base": (5, 1), "grid: algo.lr=0.1": (1, 1)}


def test_a_setting_of_the_machine_counts_only_if_a_sweep_varies_it():
    write_seed("a", 0, [0, 1], {"workers": 1, "memory": "1GiB"})
    write_seed("b", 1, [0, 3], {"workers": 2})
    write_sweep("grid", [{"workers": 1, "seed": 0}, {"workers": 2, "seed": 1}], [1, 3])
    assert final_points("a", "b") == {"ppo": (2, 2)}
    assert final_points("grid") == {"workers=1": (1, 1), "workers=2": (3, 1)}


@pytest.mark.parametrize(
    ("other", "labels"),
    [
        ({"algo.clip": 0.1}, ["ppo algo.clip=0.2", "ppo algo.clip=0.1"]),
        ({"steps": 100}, ["ppo steps=200", "ppo steps=100"]),
        ({"eval.greedy": False}, ["ppo eval.greedy=true", "ppo eval.greedy=false"]),
        ({"algo.name": "dqn"}, ["ppo", "dqn"]),
        ({"env": "Acrobot-v1"}, ["ppo CartPole-v1", "ppo Acrobot-v1"]),
    ],
)
def test_pooled_runs_are_labelled_by_what_sets_them_apart(other, labels):
    runs = [write_seed(f"run{seed}", seed, [0, seed], other if seed > 1 else {}) for seed in range(4)]
    assert final_points(*runs) == dict(zip(labels, [(0.5, 2), (2.5, 2)], strict=True))


def test_no_seed_counts_twice():
    for folder, seed, final in (("before", 0, 1), ("before", 1, 3), ("after", 0, 10), ("after", 1, 20)):
        write_seed(f"{folder}/{seed}", seed, [0, final])
    assert final_points("before", "after") == {"before": (2, 2), "after": (15, 2)}
    assert final_points("before/0", "after/0") == {"0 (before/0)": (1, 1), "0 (after/0)": (10, 1)}
    assert final_points("before", Path("before").absolute()) == {"before": (2, 2)}
    write_seed("before/copy", 0, [0, 1])
    assert final_points("before") == {"0": (1, 1), "1": (3, 1), "copy": (1, 1)}


def test_a_run_that_cannot_be_read_is_not_left_out_in_silence():
    write_seed("runs/a", 0, [0, 1])
    (write_seed("runs/b", 1, [0, 1]) / "config.yaml").unlink()
    with raises("not_a_run", "runs/b"):
        final_points("runs")
