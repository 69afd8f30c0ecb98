"""A trial's score, from worked rows."""

from pathlib import Path

import pytest

from snugrl.experiments.tuning.objective import Objective
from snugrl.runs.folder import RunFolder
from snugrl.system.files import append_rows, write_json
from tests.helpers import settings_of


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("eval_return", 15),
        ("-loss", (2 + 3) / 2 + 0.5),
        ("success_rate", 0.25),  # The seed that never spoke of success has had none.
        ("eval_info/rare", None),  # An earlier evaluation does not stand in for the last.
        ("episode_return", None),  # Nor does an episode from long ago.
    ],
)
def test_a_score_is_the_mean_over_seeds_of_the_last_evaluation_or_the_last_tenth(metric, expected):
    folder = RunFolder(Path())
    write_json(folder.provenance, {"format": 2})
    folder.write_settings(settings_of("ppo", "CartPole-v1", seeds=2))
    for seed, final in enumerate([{"eval_return": 10, "success_rate": 0.5}, {"eval_return": 20}]):
        early = {"step": 80, "loss": 100, "eval_return": 99, "eval_info/rare": 1, "episode_return": 7}
        rows = [early, {"step": 90, "loss": 2 + seed}, {"step": 100, "loss": 3 + seed, "episode_return": None, **final}]
        append_rows(folder.metrics, ({"seed": seed, **row} for row in rows))
        folder.result(seed).parent.mkdir(parents=True)
        write_json(folder.result(seed), {"step": 100, "eval": {}, **final})
    assert Objective(metric).score(folder) == expected
