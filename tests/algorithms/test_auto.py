from dataclasses import replace
from pathlib import Path

import gymnasium
import pytest

import snugrl
from snugrl.algorithms.auto import choose_algorithm
from snugrl.algorithms.traits import EnvTraits
from snugrl.runs.folder import RunFolder
from tests.datasets import collected, goal_probe
from tests.errors import raises
from tests.goal_probes import Aim
from tests.helpers import cli, hashes, settings_of, team, train_here

HERE = {"supervise": False, "eval.episodes": 0}


@pytest.mark.parametrize(
    ("traits", "settings", "name"),
    [
        ({}, {}, "dqn"),
        ({}, {"steps": "250k"}, "ppo"),
        ({}, {"steps": 10, "algo.schedule_steps": "1M"}, "ppo"),
        ({}, {"net.recurrent": "gru"}, "ppo"),
        ({"actions": "continuous"}, {}, "sac"),
        ({"actions": "other"}, {}, "ppo"),
        ({"goals": True}, {"steps": "1M"}, "dqn"),
        ({"goals": True, "actions": "continuous"}, {"steps": "1M"}, "sac"),
        ({"agents": "game"}, {}, "ppo"),
        ({"agents": "team"}, {}, "mappo"),
    ],
)
def test_the_choice_follows_the_env_and_the_budget(traits, settings, name):
    assert choose_algorithm(replace(EnvTraits(), **traits), settings_of("ppo", "any.py:Env", **settings)) == name


@pytest.mark.parametrize(
    ("env", "name", "why"),
    [
        ("Pendulum-v1", "sac", "continuous"),
        pytest.param("openspiel/kuhn_poker", "ppo", "turns", marks=[pytest.mark.slow, pytest.mark.every_case]),
        pytest.param(team("host"), "mappo", "several agents", marks=pytest.mark.slow),
        pytest.param("gymnax/CartPole-v1", "dqn", "discrete", marks=pytest.mark.slow),
    ],
)
def test_the_plan_says_which_algorithm_and_why(env, name, why):
    plan = snugrl.plan("AUTO", env, net={"hidden": [4]}, **HERE)
    assert plan.title.startswith(f"{name} on ")
    (chosen,) = (each for each in plan.adjustments if each.key == "algo.name")
    assert why in chosen.why
    assert f"algo.name={name}: {chosen.why}." in str(plan)


@pytest.mark.slow
@pytest.mark.parametrize(("offline", "online"), [("bc", "ppo"), ("td3bc", "sac")])
def test_data_gets_a_replay_buffer_and_an_offline_run_is_continued_in_the_env(offline, online):
    env, data, small = goal_probe("Aim"), collected(Aim(), 20, Aim.teach), {"net.hidden": [4], **HERE}
    assert snugrl.plan("auto", env, data=data, steps="1M", **small).title.startswith("sac on ")
    clone = snugrl.train(offline, env, data=data, steps=2, **small)
    assert snugrl.plan("auto", env, init_from=clone, **HERE).title.startswith(f"{online} on ")


def test_an_agent_takes_auto_with_a_live_env_and_a_run_that_starts_from_it_keeps_its_algorithm():
    with snugrl.Agent(
        "auto", gymnasium.make("CartPole-v1"), steps=40, net={"hidden": [4]}, eval={"episodes": 0}
    ) as agent:
        agent.learn()
        agent.save("first")
    assert agent.plan.title.startswith("dqn on ")
    assert snugrl.plan("auto", "CartPole-v1", steps="1M", init_from="first", **HERE).title.startswith("dqn on ")


def test_auto_never_runs_the_class_that_a_folder_names():
    run = train_here("ppo", "CartPole-v1", steps=32)
    Path("theirs.py").write_text("open('ran', 'w').close()")
    config = run.path / "config.yaml"
    theirs = f"name: {Path('theirs.py').resolve()}:Mine\n  extends: ppo"
    config.write_text(config.read_text().replace("name: ppo", theirs))
    with raises("folder_taken"):
        snugrl.train("auto", "CartPole-v1", out=run.path, **HERE)
    assert not Path("ran").exists()


def test_a_setting_of_another_algorithm_is_answered_with_the_choice():
    with raises("unknown_setting", "auto chose ppo: 300,000 steps"):
        snugrl.plan("auto", "CartPole-v1", steps="300k", algo={"n_step": 5}, **HERE)


def test_auto_is_refused_on_a_cluster():
    with raises("setting_conflict", "Name an algorithm"):
        snugrl.plan("auto", "CartPole-v1", cluster="auto")


@pytest.mark.slow
def test_auto_trains_as_the_algorithm_that_it_names_and_resumes_with_it_past_its_budget():
    common = "CartPole-v1", "net.hidden=[4]", "eval.episodes=0", "workers=0", "--json"
    chosen = cli("train", "auto", *common, "steps=1200", "--out", "chosen")
    assert hashes(chosen.json) == hashes(cli("train", "dqn", *common, "steps=1200").json)
    longer = cli("train", "auto", *common, "steps=1M", "stop.time=1s", "--out", "chosen", "--resume")
    assert longer.code == 0, longer.err
    assert RunFolder(Path("chosen")).read_settings().algo.name == "dqn"


@pytest.mark.slow
def test_a_sweep_chooses_for_each_env():
    vary = {"env": ["CartPole-v1", "Pendulum-v1"]}
    snugrl.sweep("auto", vary=vary, steps=20, net={"hidden": [4]}, eval={"episodes": 0}, out="grid")
    assert [RunFolder(path).read_settings().algo.name for path in sorted(Path("grid").glob("[01]-*"))] == ["dqn", "sac"]
