"""`call_envs`, and the state that an env keeps between episodes."""

import os
import pickle
import random
import signal
from collections import Counter, defaultdict, deque
from fractions import Fraction

import gymnasium
import numpy as np
import pytest

import snugrl
from snugrl.system.plain_state import dump_state, load_state
from tests.errors import raises
from tests.helpers import LEVELS, agent_here, hashes, small, steering, train_here, weights_of, without_time, workers_of
from tests.steering_envs import Curriculum

SETTINGS = {"steps": 900, "log_every": 100}


def test_plain_data_comes_back_with_its_types():
    state = {
        1: deque([np.float32(2)], 5),
        "set": {(1, None)},
        "counts": Counter("aab"),
        "by": defaultdict(list, a=[1.5]),
    }
    state |= {"rng": random.Random(0).getstate(), "numpy": np.random.default_rng(0).bit_generator.state}
    back = load_state(dump_state(state | {"array": np.eye(2, dtype=np.int8)}, "It"))
    assert repr(back.pop("array")) == repr(np.eye(2, dtype=np.int8))
    assert repr(back) == repr(state)


@pytest.mark.parametrize("value", [print, object(), np.array([object()]), np.random.default_rng(0)])
def test_other_objects_are_refused(value):
    with raises("state_not_plain", "Mine"):
        dump_state({"x": value}, "Mine")


def test_a_stored_state_cannot_name_code():
    with raises("damaged_checkpoint", "getcwd"):
        load_state(pickle.dumps(os.getcwd))


def steered(agent, pause=lambda agent: agent):
    """Calls come in the middle of episodes."""
    agent.learn(300).call_envs("set_level", 20)
    agent = pause(agent)
    agent = pause(agent.learn(300))
    with agent:
        return agent.learn().call_envs("level"), weights_of(agent), without_time(agent.metrics)


def saved_and_loaded(agent, **changes):
    with agent:
        agent.save(f"at-{agent.steps}")
    return snugrl.Agent.load(f"at-{agent.steps}", **changes)


@pytest.mark.parametrize("env", ["Curriculum", "Levels"])
def test_the_level_is_kept_across_a_save(env):
    whole = steered(agent_here("ppo", steering(env), **SETTINGS))
    assert steered(agent_here("ppo", steering(env), **SETTINGS), saved_and_loaded) == whole
    assert min(whole[0]) >= (24 if env == "Curriculum" else 20)


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("algo", ["ppo", "impala"])
def test_the_level_is_kept_by_a_worker_that_replaces_another(algo):
    class Killer(snugrl.Callback):
        def on_metrics(self, agent, row):
            if row["step"] // 100 == 3:
                agent.call_envs("set_level", 20)
            if self.kills and row["step"] // 100 in (3, 6):
                os.kill(workers_of(os.getpid())[-1].pid, signal.SIGKILL)
            row["levels"] = sum(agent.call_envs("level")) if row["step"] // 100 == 8 else None

    runs = []
    for kills in (False, True):
        (killer := Killer()).kills = kills
        runs.append(
            snugrl.train(algo, steering("Curriculum"), **small(algo, **SETTINGS), workers=2, callbacks=[killer])
        )
    assert [each["kind"] for each in runs[1].summary["findings"]] == ["crash", "crash"]
    assert hashes(runs[0].summary) == hashes(runs[1].summary)
    assert runs[0].metrics[-2]["levels"] == runs[1].metrics[-2]["levels"] > 44


@pytest.mark.parametrize("envs", [1, 2])
def test_evaluation_plays_the_env_as_it_was_built_and_changes_nothing(envs):
    settings = SETTINGS | {"envs": envs}
    plain = train_here("ppo", steering("Curriculum"), **settings)
    evaluated = train_here("ppo", steering("Curriculum"), **settings, eval={"every": 200})
    assert hashes(plain.summary) == hashes(evaluated.summary)
    assert plain.metrics[-1]["info/level"] > 5
    assert {row["eval_info/level"] for run in (plain, evaluated) for row in run.metrics if "eval_return" in row} == {1}


def test_a_live_env_keeps_its_level_through_an_evaluation_and_is_not_advanced_by_the_probe():
    env = Curriculum()
    with snugrl.Agent("ppo", env, **small("ppo", **SETTINGS) | {"envs": 1}) as agent:
        assert (env.level, len(env.wins)) == (1, 0)
        level = agent.learn(400).call_envs("level")[0]
        assert agent.evaluate()["seeds"][0]["info"]["level"] == 1
        assert env.level == level > 1
        env.level = 50
        agent.learn()
    assert env.level > 50


def test_a_call_that_fails_says_why_and_leaves_the_agent_usable():
    with agent_here("ppo", LEVELS["host"], wrappers=["gymnasium.wrappers:TimeLimit(max_episode_steps=2)"]) as agent:
        with raises("unknown_method", "set_level"):
            agent.call_envs("set_levl", 2)
        with raises("user_code_failed", "no such thing", "steering_envs.py"):
            agent.call_envs("fail")
        assert agent.call_envs("set_level", level=4) == [None, None]
        assert agent.learn(1000).metrics[-1]["episode_return"] == 2 * 4
    with agent_here("ppo", LEVELS["fused"]) as agent, raises("jax_env_call", "set_level"):
        agent.call_envs("set_level", 2)


def test_calls_to_a_layer_without_a_state_are_kept_beside_one_that_has_a_state():
    class Counting(gymnasium.Wrapper):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    agent = agent_here("ppo", LEVELS["host"], wrappers=[Counting], **SETTINGS)
    for name, value in (("level", 5), ("bonus", 2)):
        agent.call_envs("set_wrapper_attr", name, value)
    with saved_and_loaded(agent.learn(100)) as loaded:
        assert loaded.call_envs("level") + loaded.call_envs("bonus") == [5, 5, 2, 2]


def test_a_call_that_cannot_be_stored_is_a_finding():
    with agent_here("ppo", LEVELS["host"], out="run") as agent:
        for _ in range(2):
            agent.call_envs("set_level", Fraction(2))
    assert [each["kind"] for each in snugrl.Run("run").summary["findings"]] == ["inexact_resume"]
