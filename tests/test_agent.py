import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest

import snugrl
from snugrl.system.files import read_json
from tests.errors import raises
from tests.helpers import (
    LOOPS,
    agent_here,
    cli,
    contents,
    game,
    hashes,
    probe,
    rows,
    small,
    team,
    train_here,
    weights_of,
    without_time,
)

ENVS = {"host": "CartPole-v1", "fused": "gymnax/CartPole-v1"}
CONTINUOUS = {"host": "Pendulum-v1", "fused": "gymnax/Pendulum-v1"}
OBS = np.array([0.1, -0.2, 0.05, 0.3], np.float32)
TEAMS = ("iql", "vdn", "qmix", "shaq", "ippo", "mappo")
OTHERS = ("a2c", "pg", "impala", "rainbow", "pqn", "r2d2", "ddpg", "td3", "sac", "tqc", "dreamer", *TEAMS)


def cases(algos, loops, **marks):
    return [pytest.param(algo, loop, **marks) for algo in algos for loop in loops]


@pytest.mark.parametrize(
    ("algo", "loop"),
    [
        ("ppo", "host"),
        ("dqn", "host"),
        *cases(("ppo", "dqn"), ["fused"], marks=pytest.mark.slow),
        *cases(OTHERS, LOOPS, marks=pytest.mark.slow),
    ],
)
def test_learning_in_parts_and_across_a_save_gives_the_weights_and_metrics_of_train(algo, loop):
    env = team(loop) if algo in TEAMS else (CONTINUOUS if algo in ("ddpg", "td3", "sac", "tqc") else ENVS)[loop]
    settings = {"steps": 300, "log_every": 50, "seed": 3, "eval": {"episodes": 2, "max_steps": 20}}
    whole = train_here(algo, env, **settings)
    with agent_here(algo, env, **settings) as agent:
        agent.learn(70).learn(30).evaluate(episodes=1)
        assert 100 <= agent.steps < 300
        assert [weights_of(agent)] != hashes(whole.summary)
        agent.save("run")
    with snugrl.Agent.load("run") as loaded:
        loaded.learn(100).learn(100)
        assert [weights_of(loaded)] == hashes(whole.summary)
        assert without_time(loaded.metrics) == without_time(whole.metrics)


@pytest.mark.slow
def test_a_saved_agent_resumes_by_command_to_the_weights_of_a_supervised_run():
    whole = snugrl.train("dqn", "CartPole-v1", **small("dqn", steps=200))
    with agent_here("dqn", "CartPole-v1", steps=200) as agent:
        agent.learn(90).save("run")
    assert "supervise: true" in Path("run/config.yaml").read_text()
    assert hashes(cli("resume", "run", "--json").json) == hashes(whole.summary)
    assert rows("run") == rows(whole.path)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "impala"])
def test_an_agent_with_workers_gives_the_weights_of_train(algo):
    whole = train_here(algo, "CartPole-v1", steps=200, workers=2)
    with agent_here(algo, "CartPole-v1", steps=200, workers=2) as agent:
        agent.learn(100).evaluate(episodes=1)
        agent.state = agent.state
        assert [weights_of(agent.learn())] == hashes(whole.summary)


@pytest.mark.slow
def test_an_agent_plays_a_game_of_ones_own_against_itself_as_train_does():
    settings = {"steps": 120, "eval": {"every": 60}}
    whole = train_here("ppo", game("Pennies"), **settings)
    with agent_here("ppo", game("Pennies"), **settings) as agent:
        assert agent.learn(50).evaluate(episodes=4, opponent="random")["opponent"] == "random"
        agent.save("run")
    with snugrl.Agent.load("run") as loaded:
        assert [weights_of(loaded.learn())] == hashes(whole.summary)


@pytest.mark.slow
def test_learning_past_the_total_extends_the_run_as_a_resume_does():
    train_here("ppo", "CartPole-v1", steps=60, out="whole")
    extended = snugrl.resume("whole", steps=200)
    with agent_here("ppo", "CartPole-v1", steps=60, out="run") as agent:
        agent.learn()
        assert agent.metrics[-1]["eval_return"] > 0
        agent.learn(200 - agent.steps)
    assert [weights_of(agent)] == hashes(extended.summary)
    assert without_time(agent.metrics) == without_time(extended.metrics)
    assert read_json(Path("run/summary.json"))["status"] == "finished"
    assert hashes(snugrl.resume("run", supervise=False).summary) == hashes(extended.summary)


def test_learning_past_a_learning_rate_of_zero_is_refused():
    with agent_here("ppo", "CartPole-v1", steps=60, algo={"lr_decay_to": 0}) as agent:
        with raises("schedule_ended", "algo.schedule_steps=2000"):
            agent.learn(2000)
        assert agent.learn().steps >= 60


def test_evaluate_and_the_policy_match_those_of_the_saved_run():
    with agent_here("ppo", "CartPole-v1", steps=200) as agent:
        early = agent.policy
        before = early.probabilities(OBS)
        assert agent.policy is early
        agent.learn(100).save("run")
        assert agent.evaluate(episodes=3) == snugrl.evaluate("run", episodes=3, supervise=False)
    assert agent.policy.probabilities(OBS).tolist() == snugrl.load("run").probabilities(OBS).tolist()
    assert agent.policy.probabilities(OBS).tolist() != before.tolist()
    assert early.probabilities(OBS).tolist() == before.tolist()
    assert agent.plan.fits


@pytest.mark.parametrize("loop", ["host", pytest.param("fused", marks=pytest.mark.slow)])
def test_an_assigned_state_is_what_acts_learns_and_is_saved(loop):
    with agent_here("ppo", ENVS[loop], steps=200) as agent:
        kept = agent.learn(30).state
        agent.save("run")
        agent.state = jax.tree.map(lambda leaf: leaf * 0, kept)
        assert agent.policy.probabilities(OBS).tolist() == [0.5, 0.5]
        agent.save("run")
        assert snugrl.load("run").probabilities(OBS).tolist() == [0.5, 0.5]
        agent.state = kept
        agent.learn()
        assert [weights_of(agent)] == hashes(train_here("ppo", ENVS[loop], steps=200).summary)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(kept))
        for spoil in (lambda leaf: leaf[None], lambda leaf: leaf * np.nan, lambda leaf: (leaf, leaf)):
            with raises("bad_state"):
                agent.state = jax.tree.map(spoil, kept)


def test_save_overwrites_only_the_agents_own_past():
    with agent_here("dqn", "CartPole-v1", steps=400) as first:
        first.learn(50).save("run")
        first.learn(50).save("run")
        saved = contents("run")
        with snugrl.Agent.load("run") as second:
            second.learn(100)
            assert contents("run") == saved
            second.save("run")
        saved = contents("run")
        with raises("folder_taken", "run"):
            first.save("run")
        assert contents("run") == saved
        assert [weights_of(first.learn())] == hashes(snugrl.resume("run", supervise=False).summary)


@pytest.mark.slow
def test_one_seed_of_a_run_loads_and_cannot_overwrite_the_others():
    run = train_here("ppo", "CartPole-v1", steps=60, seeds=2, out="run")
    with snugrl.Agent.load("run", seed=1) as agent:
        assert weights_of(agent) == hashes(run.summary)[1]
        with raises("folder_taken"):
            agent.save("run")
        assert snugrl.load(agent.save("one")).seed == 1


class Closable(gymnasium.Wrapper):
    closed, steps = False, 0

    def step(self, action):
        self.steps += 1
        return super().step(action)

    def close(self):
        self.closed = True


@pytest.mark.slow
def test_a_live_env_trains_as_one_copy_does_although_its_owner_uses_it_in_between():
    whole = train_here("ppo", "CartPole-v1", steps=200, envs=1)
    env, settings = Closable(gymnasium.make("CartPole-v1")), small("ppo", steps=200)
    del settings["envs"]
    with snugrl.Agent("ppo", env, **settings) as agent:
        before = env.steps
        assert agent.learn(10).learn(10).steps == env.steps - before
        agent.evaluate(episodes=2)
        env.step(agent.learn(40).policy.act(env.reset(seed=5)[0]))
        agent.learn(40).save("run")
    assert not env.closed
    assert not {"reset", "step"} & set(vars(env))
    with raises("object_not_found", "env="):
        snugrl.Agent.load("run")
    with snugrl.Agent.load("run", env=env) as loaded:
        assert [weights_of(loaded.learn())] == hashes(whole.summary)


def test_ctrl_c_leaves_an_agent_that_goes_on_exactly():
    seen = []

    def interrupt(row):
        seen.append(row["step"])
        if len(seen) == 2:
            os.kill(os.getpid(), signal.SIGINT)

    whole = train_here("ppo", "CartPole-v1", steps=200, log_every=30)
    with agent_here("ppo", "CartPole-v1", steps=200, log_every=30, callbacks=[interrupt]) as agent:
        with pytest.raises(KeyboardInterrupt):
            agent.learn()
        assert agent.steps == seen[-1] < 200
        assert [weights_of(agent.learn())] == hashes(whole.summary)


def test_after_a_fault_the_last_healthy_state_can_still_be_saved():
    def fail(row):
        if row["step"] > 80:
            raise ValueError("planted")

    with agent_here("ppo", "CartPole-v1", steps=200, log_every=30, callbacks=[fail]) as agent:
        with raises("callback_crash", "planted", kind=snugrl.RunError):
            agent.learn()
        with raises("agent_closed"):
            agent.learn()
        assert snugrl.load(agent.save("run")).step == agent.steps > 80
    assert agent.policy.step == agent.steps


def test_a_callback_that_reads_the_policy_sees_each_new_one():
    seen = []
    with agent_here("ppo", "CartPole-v1", steps=90, callbacks=[lambda row: seen.append(agent.policy.step)]) as agent:
        steps = [row["step"] for row in agent.learn().metrics]
        assert seen == steps
        assert agent.policy.step == agent.steps


@pytest.mark.slow
def test_a_fault_past_the_total_goes_back_to_the_assigned_state_and_the_round_before_it():
    settings = {"env_args": {"length": 500, "poison": 200}, "eval.episodes": 0, "algo.lr": 1e-6}
    with agent_here("ppo", probe("fused"), steps=64, **settings) as agent:
        agent.state = jax.tree.map(lambda leaf: leaf * 0, agent.state)
        with raises("env_nonfinite", kind=snugrl.RunError):
            agent.learn(900)
        assert 2 * (200 - 16) <= agent.policy.step < 2 * 200
        assert max(abs(leaf).max() for leaf in jax.tree.leaves(agent.policy._parts[1])) < 0.01


def test_a_saved_result_goes_with_its_weights():
    with agent_here("ppo", "CartPole-v1", steps=30) as agent:
        finished = read_json(agent.learn().save("run") / "summary.json")
    with snugrl.Agent.load("run") as loaded:
        assert read_json(loaded.save("copy") / "summary.json")["eval_return"] == finished["eval_return"] > 0
        loaded.state = jax.tree.map(lambda leaf: leaf * 0, loaded.state)
        assert read_json(loaded.save("run") / "summary.json")["eval_return"] is None
    with raises("folder_taken", "Agent.load"):
        agent_here("ppo", "CartPole-v1", steps=30, out="run")


def test_an_exception_does_not_lose_unsaved_steps(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(ZeroDivisionError), agent_here("ppo", "CartPole-v1", steps=200) as agent:
        agent.learn(30).steps / 0
    (kept,) = tmp_path.glob("snugrl-agent-*/run")
    assert str(kept) in capsys.readouterr().err
    assert snugrl.load(kept).step == agent.steps


def test_an_agent_without_a_folder_leaves_no_files_and_no_handlers(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    handler, variables = signal.getsignal(signal.SIGINT), dict(os.environ)
    with agent_here("ppo", "CartPole-v1", steps=30) as agent:
        agent.learn()
        assert list(tmp_path.iterdir())
        assert signal.getsignal(signal.SIGINT) is handler
        assert dict(os.environ) == variables
    assert not list(tmp_path.iterdir())
    assert agent.metrics[-1]["step"] == agent.steps
    with raises("agent_closed"):
        agent.evaluate()


@pytest.mark.parametrize("setting", [{"seeds": 2}, {"supervise": True}])
def test_what_needs_a_supervisor_is_refused_by_name(setting):
    with raises("not_for_agent", *setting):
        snugrl.Agent("ppo", "CartPole-v1", **setting)


def test_a_live_env_is_refused_for_other_processes():
    with raises("live_env", "snugrl.Agent"):
        snugrl.Agent("ppo", gymnasium.make("CartPole-v1"), workers=2)


def test_naming_the_agent_does_not_import_jax():
    subprocess.run(
        [sys.executable, "-c", "import sys, snugrl; snugrl.Agent; assert 'jax' not in sys.modules"], check=True
    )


def test_each_call_past_the_total_learns_as_many_steps_as_it_is_asked_for():
    with agent_here("ppo", "CartPole-v1", steps=100, eval={"episodes": 0}) as agent:
        agent.learn(10).save("run")
    snugrl.resume("run", supervise=False)
    with snugrl.Agent.load("run") as loaded:
        for steps in (50, 5, 5, 5):
            before = loaded.steps
            assert loaded.learn(steps).steps >= before + steps
