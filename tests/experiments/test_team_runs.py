"""Whole runs of teams, and of seeds in waves."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest

import snugrl
from snugrl.config.references import UserCode
from snugrl.envs.factory import build_env
from snugrl.envs.vector.jax_vector import start_envs
from snugrl.seeding import key_words
from snugrl.system.files import read_rows
from tests.errors import raises
from tests.helpers import (
    cli,
    finish,
    hashes,
    rows,
    settings_of,
    small,
    start,
    team,
    train_here,
    wait_for,
    with_fake_gpus,
    words,
)
from tests.team_probes import Comers

slow = pytest.mark.slow


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "continuous"), [("qmix", False), ("mappo", True)])
def test_unlike_agents_that_come_and_go_train_resume_and_load(algo, continuous):
    settings = {"env_args": {"continuous": continuous}, "algo.normalize_obs": True, "seeds": 2}
    settings |= {"algo.sequence_length": 4} if algo == "qmix" else {"net.recurrent": "gru"}
    unbroken = train_here(algo, team("Comers"), steps=200, **settings)
    run = snugrl.resume(train_here(algo, team("Comers"), steps=90, **settings).path, steps=200)
    summary, each = run.summary, (1 + 4 + 2) / 3
    assert (hashes(summary), summary["findings"], summary["win_rate"]) == (hashes(unbroken.summary), [], None)
    assert [summary["eval_return"], summary["eval_iqm"], *summary["eval_interval"]] == pytest.approx([each] * 4)
    assert run.curve()[-1]["seeds"] == pytest.approx({0: each, 1: each})

    policy, env = snugrl.load(run.path, seed=1), Comers(continuous=continuous)
    obs = env.reset()[0]
    chances = policy.probabilities(obs)
    assert {agent: (own > 0).tolist() for agent, own in chances.items()} == {"early": [1, 1], "steady": [1, 0, 1, 0]}
    assert [own.sum() for own in chances.values()] == pytest.approx([1, 1])
    assert policy.act({"early": obs["early"]}, {"early": [0, 1]}) == {"early": 6}
    for _ in range(4):  # The env checks who acts, and how.
        obs = env.step(policy.act(obs, greedy=False))[0]
    for given, *error in [
        ([0, 0], "invalid_observation"),
        ({"who": 1}, "unknown_agent", "'who'"),
        ({"late": 7}, "observation_mismatch", "late"),
    ]:
        with raises(*error):
            policy.act(given)
    with raises("no_such_metric", "'reward'", "episode_return"):
        run.curve("reward")


@slow
@pytest.mark.exhaustive
def test_workers_and_the_form_of_the_replay_change_no_weight_of_a_team():
    command = ["train", "shaq", "pettingzoo/mpe/simple_speaker_listener-v4", *words(small("shaq", steps=300)), "--json"]
    plain, other = cli(*command, "workers=0"), cli(*command, "workers=2", "replay.storage=compressed")
    assert hashes(plain.json) == hashes(other.json)


@slow
@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.exhaustive
def test_a_run_that_is_stopped_in_a_later_wave_ends_as_an_unbroken_one(device):
    settings = small("qmix", steps=10_000, seeds=5, device=device, log_every=200)
    command = ["train", "qmix", team("fused"), "env_args.rules=secrets", *words(settings), "--json", "--out"]
    options = {"env": with_fake_gpus()} if device == "gpu" else {}
    unbroken = cli(*command, "unbroken", f"seeds_per_wave={5 if device == 'cpu' else 2}", **options).json
    process = start(*command, "run", "seeds_per_wave=2", **options)
    wait_for(lambda: any(row["seed"] == 3 for row in rows("run")))
    process.send_signal(signal.SIGINT)
    stopped = finish(process)
    assert (stopped.code, [seed["eval_return"] is None for seed in stopped.json["seeds"]]) == (130, [0, 0, 1, 1, 1])
    assert all(0 < seed["steps"] < 10_000 for seed in stopped.json["seeds"][2:4])
    resumed = cli("resume", "run", f"seeds_per_wave={1 if device == 'cpu' else 'auto'}", "--json", **options).json
    assert (hashes(resumed), len(set(hashes(resumed)))) == (hashes(unbroken), 5)
    found, expected = (sorted(finding["message"] for finding in each["findings"]) for each in (resumed, unbroken))
    assert found == expected, "a run this short is no better than random play, and says so once for each seed"
    assert rows("run") == rows("unbroken")
    assert json.loads(Path("run/plan.json").read_text())["seeds_per_wave"] == (1 if device == "cpu" else 2)


@slow
def test_a_seed_that_meets_nan_does_not_cost_the_rest_of_its_wave():
    env = build_env(settings_of("ippo", team("fused")), UserCode(), 0)
    first_tag = int(start_envs(env, 2, key_words(0, "env", 0)).state.inner.tag[0])
    settings = small("ippo", steps=100, seeds=2, seeds_per_wave=2, env_args={"poison": first_tag})
    done = cli("train", "ippo", team("fused"), *words(settings), "--json")
    assert (done.code, "Seed 0" in done.json["error"]) == (4, True)
    assert [seed["eval_return"] for seed in done.json["seeds"]] == [None, 5]


@slow
@pytest.mark.exhaustive
def test_smax_reports_wins_everywhere_and_its_policy_asks_for_masks():
    # Against enemies that hold their fire, even an untrained team wins some battles.
    settings = small("mappo", steps=4000, envs=8, log_episodes=True, env_args={"enemy_shoots": False})
    settings |= {"env_args.map_width": 12, "env_args.map_height": 12, "env_args.walls_cause_death": False}
    settings |= {"eval.episodes": 32, "eval.greedy": False, "log_every": 10_000}
    run = snugrl.train("mappo", "smax/3m", **settings)
    episodes = list(read_rows(run.path / "episodes.jsonl"))
    assert all(episode["won"] == (episode["episode_return"] > 1.5) for episode in episodes)
    assert 0 < run.metrics[-1]["episode_win_rate"] == np.mean([episode["won"] for episode in episodes])
    scored = snugrl.evaluate(run.path)
    wins = np.mean(np.array(scored["seeds"][0]["returns"]) > 1.5)
    assert 0 < wins == scored["win_rate"]
    assert run.summary["seeds"][0]["win_rate"] == run.metrics[-1]["win_rate"]
    policy, obs = snugrl.load(run.path), {"ally_1": np.zeros(75), "world_state": None}
    assert policy.act(obs, {"ally_1": np.arange(8) == 4}) == {"ally_1": 4}
    with raises("missing_mask", "get_avail_actions"):
        policy.act(obs)
