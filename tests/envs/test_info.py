"""Numbers in `info`, and success rates."""

import numpy as np
import pytest

import snugrl
from snugrl.envs.info import numbers_in, success_rate, team_numbers
from snugrl.system.files import read_rows
from tests.helpers import FUSED_IS_SLOW, LEVELS, rows, small, train_here

SETTINGS = {"steps": 300, "log_every": 100, "log_episodes": True, "env_args": {"level": 3}}


def test_only_finite_numbers_and_flags_are_read():
    info = {"a": 1, "b": np.bool_(True), 3: np.array([[2.5]]), "deep": {"x": np.float16(4)}, "action_mask": np.ones(1)}
    info |= {"nan": float("nan"), "huge": 10**400, "text": "1", "list": [1], "image": np.ones(2), "loop": {}}
    info["loop"]["loop"] = info["loop"]
    assert numbers_in(info) == {"a": 1, "b": 1, "3": 2.5, "deep/x": 4}


def test_a_teams_numbers_are_means_over_the_agents_that_give_them():
    infos = {"red": {"x": 1, "success": True}, "blue": {"x": 4}, "green": {}, "round": 7}
    assert team_numbers(infos, ("red", "blue", "green")) == {"x": 2.5, "success": 1, "round": 7}


def test_an_episode_that_does_not_say_has_failed_unless_none_says():
    assert success_rate([{"success": 1}, {"is_success": 0}, {"other": 1}, None]) == 0.25
    assert success_rate([{"other": 1}, None]) is None


@pytest.mark.parametrize("loop", FUSED_IS_SLOW)
def test_the_last_steps_info_reaches_the_metrics_and_every_evaluation(loop):
    run = train_here("ppo", LEVELS[loop], **SETTINGS, eval={"episodes": 8, "greedy": False})
    episodes, before = list(read_rows(run.path / "episodes.jsonl")), 0
    for row in run.metrics:
        own = [each["info/is_success"] for each in episodes if before < each["step"] <= row["step"]]
        assert 0 < row["episode_success_rate"] == pytest.approx(np.mean(own))
        logged = {key: value for key, value in row.items() if key.startswith("info/") and key != "info/is_success"}
        assert logged == {"info/level": 3, "info/left": 0, "info/cost/fuel": 2.5}
        before = row["step"]
    assert 0 < run.summary["success_rate"] == row["success_rate"] == row["eval_info/is_success"] < 1
    scored = snugrl.evaluate(run, episodes=16)
    assert 0 < scored["success_rate"] == scored["seeds"][0]["info"]["is_success"] < 1
    assert scored["seeds"][0]["info"]["level"] == 3


def test_an_env_that_speaks_only_of_success_has_the_same_rates():
    loud, silent = (train_here("ppo", LEVELS["host"], steps=300, env_args={"silent": each}) for each in (False, True))
    rates = [[row.get("episode_success_rate") or 0 for row in run.metrics] for run in (loud, silent)]
    assert rates[0] == rates[1]
    assert loud.summary["success_rate"] == silent.summary["success_rate"]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "impala"])
def test_workers_give_the_same_info(algo):
    for workers in (0, 2):
        snugrl.train(algo, LEVELS["host"], **small(algo, **SETTINGS), workers=workers, out=f"w{workers}")
    logged = [
        [{key: row[key] for key in row if "info/" in key or "success" in key} for row in rows(out)]
        for out in ("w0", "w2")
    ]
    assert logged[0] == logged[1]
    assert logged[1][0]["info/level"] == 3
