"""Whole runs of self-play."""

import re
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pyspiel
import pytest
import rlcard
from open_spiel.python.algorithms.exploitability import exploitability
from open_spiel.python.policy import TabularPolicy

import snugrl
from snugrl.runs.folder import RunFolder
from snugrl.system.files import read_json, write_json
from tests.errors import raises
from tests.game_probes import first_legal
from tests.helpers import (
    HERE,
    cli,
    finish,
    game,
    hashes,
    rows,
    settings_of,
    small,
    start,
    train_here,
    wait_for,
    words,
    workers_of,
)

slow = pytest.mark.slow
KUHN = "openspiel/kuhn_poker"
LEAGUE = {"selfplay.snapshot_every": 20, "selfplay.pool_size": 3, "selfplay.sampling": "hardest", "eval.every": 100}
LEAGUE |= {"log_every": 50}


def openspiel_exploitability(policy):
    rules = pyspiel.load_game("kuhn_poker")
    table = TabularPolicy(rules)
    for row, state in zip(table.action_probability_array, table.states, strict=True):
        player, earlier = state.current_player(), rules.new_initial_state()
        policy.reset()
        for action in state.history():
            if earlier.current_player() >= 0:
                view = earlier.information_state_tensor(), earlier.legal_actions_mask()
                policy.act(*view, player=earlier.current_player())
            earlier.apply_action(action)
        row[:] = policy.probabilities(state.information_state_tensor(), state.legal_actions_mask(), player=player)
    return exploitability(rules, table)


@pytest.mark.parametrize(
    ("algo", "more"),
    [("ppo", {"net.recurrent": "gru", "algo.lr": 0.03}), pytest.param("dqn", {"seeds": 2}, marks=slow)],
)
def test_a_run_resumes_and_branches_with_its_pool_and_is_scored_as_openspiel_scores_it(algo, more):
    settings = LEAGUE | more | {"checkpoint_every": 130, "checkpoint_keep": 9}
    run = train_here(algo, KUHN, steps=400, **settings)
    branch = snugrl.resume(run.path, from_step=130, out="branch")
    assert hashes(branch.summary) == hashes(run.summary)
    assert rows("branch") == rows(run.path)
    assert branch.summary["findings"] == []

    first, *_, last = (row for row in run.metrics if "rating" in row and not row["seed"])
    assert first["past_win_rate"] is None
    assert last["past_win_rate"] is not None
    assert run.summary["seeds"][0]["exploitability"] == last["exploitability"] != first["exploitability"]
    for row in (first, last):
        policy = snugrl.load(run.path, step=row["step"])
        assert row["exploitability"] == pytest.approx(openspiel_exploitability(policy), abs=1e-5)
    assert 60 <= snugrl.load(run.path, step=60).step < 62
    assert "opponents" in {item["name"] for item in read_json(run.path / "plan.json")["memory"]["items"]}


@pytest.mark.slow
def test_a_saved_run_and_a_function_are_opponents_and_the_run_keeps_its_own_copy():
    env = "rlcard/leduc-holdem"
    other = train_here("ppo", env, steps=20, out="other").path
    opponents = {other: 1, first_legal: 1, "current": 1}
    unbroken = train_here("ppo", env, steps=200, selfplay={"opponents": opponents})
    run = train_here("ppo", env, steps=90, selfplay={"opponents": opponents})

    result = snugrl.evaluate(run.path, episodes=39, opponent=other)
    assert result["opponent"] == str(other)
    assert result["games"] == 40
    assert [seat["games"] for seat in result["seats"]] == [20] * 2
    assert result["eval_return"] == pytest.approx(np.mean([seat["eval_return"] for seat in result["seats"]]))
    assert snugrl.evaluate(run.path, episodes=39, opponent=first_legal)["eval_return"] != result["eval_return"]
    with raises("spaces_changed", str(other)):
        train_here("ppo", KUHN, selfplay={"opponents": other}, out="refused")
    assert not Path("refused").exists()

    shutil.rmtree(other)
    assert hashes(snugrl.resume(run.path, steps=200).summary) == hashes(unbroken.summary)

    policy, table = snugrl.load(run.path), rlcard.make("leduc-holdem", config={"seed": 0})
    for _ in range(20):
        state = table.reset()[0]
        while not table.is_over():
            action = policy.act(state, greedy=False)
            assert action in state["legal_actions"]
            state = table.step(action)[0]


@pytest.mark.slow
def test_an_env_that_turns_out_to_be_a_game_gets_a_games_defaults():
    run = train_here("ppo", game("Pennies"), steps=40)
    assert "greedy: false" in (run.path / "config.yaml").read_text()
    assert "rating" in run.metrics[-1]
    policy = snugrl.load(run.path)
    assert {policy.act(1, player="odd", greedy=False) for _ in range(50)} == {5, 6, 7}
    assert [len(policy.probabilities(0, player=player)) for player in ("even", "odd")] == [2, 3]
    with raises("unknown_agent", "['even', 'odd']"):
        policy.act(0)


@pytest.mark.parametrize(
    ("algo", "env", "settings", "code", "named"),
    [
        ("qmix", game("TurnBased"), {}, "self_play_unsupported", "ppo or dqn"),
        ("impala", KUHN, {}, "self_play_unsupported", "actors"),
        ("ppo", "CartPole-v1", {"selfplay.pool_size": 3}, "not_a_game", "CartPole-v1"),
        ("ppo", KUHN, {"selfplay.opponents": "nobody"}, "unknown_opponent", "nobody"),
        ("ppo", KUHN, {"selfplay.opponents": {"pool": 0}}, "invalid_setting", "above 0"),
        ("ppo", KUHN, {"selfplay.opponents": {"pool:1": None}}, "invalid_setting", "a space after each colon"),
        ("ppo", "openspiel/kuhn", {}, "unknown_env", "kuhn_poker"),
        ("ppo", "rlcard/leduc", {}, "unknown_env", "leduc-holdem"),
    ],
)
def test_a_self_play_setup_that_cannot_work_is_refused(algo, env, settings, code, named):
    with raises(code, named):
        train_here(algo, env, out="run", **settings)
    assert not Path("run").exists()


def test_a_games_defaults_follow_the_length_of_the_run():
    settings = settings_of("ppo", KUHN, steps=5000, selfplay={"opponents": ["Random", "pool"]})
    assert settings.selfplay.opponents == {"random": 1, "pool": 1}
    assert settings.selfplay.snapshot_every == 50
    assert settings.eval.every == 500
    assert settings.eval.episodes == 200
    assert not settings.eval.greedy
    assert settings_of("ppo", "CartPole-v1").selfplay is None


@slow
@pytest.mark.exhaustive
def test_workers_a_lost_worker_and_a_stop_change_no_weight():
    settings = small("ppo", envs=4, steps=3000, **LEAGUE | {"selfplay.snapshot_every": 200, "eval.every": 1000})
    command = ["train", "ppo", "pettingzoo/classic/tictactoe-v3", *words(settings), "net.recurrent=lstm", "--json"]
    plain, process = cli(*command, "workers=0", "--out", "plain"), start(*command, "workers=2", "--out", "run")
    wait_for(lambda: len(rows("run")) > 3)
    workers_of(process.pid)[0].kill()
    wait_for(lambda: len(rows("run")) > 25)
    process.terminate()
    assert finish(process).code == 128 + signal.SIGTERM
    done = cli("resume", "run", "--json")
    assert done.json["restarts"] == 1
    assert hashes(done.json) == hashes(plain.json)
    assert rows("run") == rows("plain")


@slow
@pytest.mark.exhaustive
def test_the_self_play_guide_runs_as_written_but_for_its_length():
    guide = (HERE.parent / "docs" / "selfplay.md").read_text().partition("## Train on your own card game")[2]
    guide = guide.partition("\n## ")[0].replace("steps=400k", "steps=3k")
    shutil.copytree(HERE.parent / "examples", "examples")
    commands = [shlex.split(line, comments=True)[1:] for line in guide.splitlines() if line.startswith("snugrl ")]
    checked, trained, scored = (cli(*command, "--json").json for command in commands)
    assert checked["ok"]
    assert trained["findings"] == []
    assert scored["games"] == 1000
    assert scored["opponent"].endswith(":thrifty")
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], names := {})
    assert np.sum(names["game"].taken) == 4


@slow
def test_a_sweep_finds_out_that_its_env_is_a_game():
    command = ["sweep", "ppo", game("Pennies"), *words(small("ppo", steps=40)), "--vary", "seed=[0]", "--out", "grid"]
    for done in (cli(*command, "--json"), cli(*command, "--json")):
        assert done.code == 0, done.err
        assert done.json["runs"][0]["status"] == "finished", done.err
    swept = Path(done.json["runs"][0]["out"])
    alone = train_here("ppo", game("Pennies"), steps=40, threads=RunFolder(swept).read_settings().threads)
    assert rows(swept) == rows(alone.path)
    assert "rating" in alone.metrics[-1]


@pytest.mark.slow
def test_a_sweeps_run_that_did_not_record_what_it_was_given_becomes_a_game_too():
    given = {"algo.name": "ppo", "env": game("Pennies"), **small("ppo", steps=40), "memory": "100MiB"}
    assert cli("sweep", *words(given), "--vary", "seed=[0]", "--out", "grid").code == 3
    (path,) = Path("grid").glob("*/provenance.json")
    write_json(path, {key: value for key, value in read_json(path).items() if key != "given"})
    done = cli("resume", "grid", "memory=auto", "--json")
    assert done.code == 0, done.err
    assert "rating" in rows(path.parent)[-1]
