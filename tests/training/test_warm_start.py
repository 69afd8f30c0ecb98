"""`init_from`."""

import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import snugrl
from snugrl.algorithms import DQN
from snugrl.compiling import named_arrays
from tests.errors import raises
from tests.helpers import (
    EXAMPLES,
    FUSED_IS_SLOW,
    LEVELS,
    agent_here,
    hashes,
    small,
    steering,
    team,
    train_here,
    weights_of,
)

NORMALISED = {"normalize_obs": True, "normalize_reward": True}


def warm(algo, env, source, /, **settings):
    """It names no network, so that is taken from the source."""
    given = {key: value for key, value in small(algo, **settings).items() if key != "net.hidden"}
    return snugrl.Agent(algo, env, **given, init_from=source)


@pytest.mark.parametrize(("algo", "loop"), [("ppo", "host"), ("ppo", "fused"), ("impala", "host")])
def test_a_new_run_starts_with_the_weights_normalisers_and_network_of_another(algo, loop):
    source = train_here("ppo", LEVELS["host"], steps=200, algo=NORMALISED, net={"activation": "elu"})
    with warm(algo, LEVELS[loop], source, env_args={"level": 3}) as agent:
        assert [weights_of(agent)] == hashes(source.summary)
        assert agent.policy.value([3, 1]) == pytest.approx(snugrl.load(source).value([3, 1]))
        assert not any(np.any(leaf) for leaf in jax.tree.leaves(agent.state.optimizer))
        (account,) = (note for note in agent.plan.notes if note.startswith("init_from"))
        loaded, fresh = account.split("Fresh")
        assert (f"step {source.summary['steps']}" in loaded, "optimizer" in fresh) == (True, True)
        for weights in getattr(agent.state, "queue", ()):
            assert named_arrays(weights)["net/value/bias"] == named_arrays(agent.policy._parts[1])["net/value/bias"]


def test_the_best_policy_gives_the_target_network_too():
    source = train_here("dqn", LEVELS["host"], steps=200)
    with warm("dqn", LEVELS["host"], f"{source.path}@best") as agent:
        assert [weights_of(agent)] == hashes(source.summary)
        assert jax.tree.all(jax.tree.map(np.array_equal, agent.state.target, agent.state.weights.net))


@pytest.mark.slow
@pytest.mark.every_case
def test_critics_and_the_temperature_come_from_a_whole_checkpoint():
    with agent_here("sac", "Pendulum-v1", eval={"episodes": 0}) as source:
        source.learn(100).save("source")
        before = named_arrays(source.state)
    with warm("sac", "Pendulum-v1", "source@100", eval={"episodes": 0}, env_args={"g": 5}) as agent:
        after = named_arrays(agent.state)
    assert before["log_coef"] != 0
    assert {name for name in before if np.array_equal(before[name], after[name])} == {
        name for name in before if "optimizer" not in name
    }


def test_what_does_not_fit_is_refused_by_name():
    source = train_here("ppo", LEVELS["host"], steps=50)
    with raises("weights_do_not_fit", "net/torsos/0/layers/0/weight", "(2, 8)", "(3, 8)"):
        warm("ppo", steering("Wider"), source)
    with raises("weights_do_not_fit", "net/policy/logits"):
        warm("dqn", LEVELS["host"], source)
    with raises("weights_do_not_fit", "net.activation=tanh"):
        warm("ppo", LEVELS["host"], source, net={"activation": "relu"})
    with raises("no_such_checkpoint", "init_from"):
        warm("ppo", LEVELS["host"], f"{source.path}@7")
    with raises("not_a_run", "init_from"):
        warm("ppo", LEVELS["host"], "nowhere")


@pytest.mark.parametrize("loop", FUSED_IS_SLOW)
@pytest.mark.slow
@pytest.mark.every_case
def test_each_seed_takes_its_own_and_needs_the_source_only_at_the_start(loop):
    source = train_here("ppo", LEVELS[loop], steps=50, seeds=2)
    still = {"steps": 1, "algo": {"lr": 1e-30}}
    run = train_here("ppo", LEVELS[loop], **still, seeds=3, init_from=source, out="run")
    values = [
        [snugrl.load(each, seed=seed).value([3, 1]) for seed in seeds]
        for each, seeds in ((source, (0, 1, 0)), (run, (0, 1, 2)))
    ]
    assert values[0] == pytest.approx(values[1])
    shutil.rmtree(source.path)
    for checkpoint in run.path.glob("checkpoints/*/step-*"):
        shutil.rmtree(checkpoint)
    assert hashes(snugrl.resume("run").summary) == hashes(run.summary)


@pytest.mark.slow
def test_a_teams_q_network_carries_over_to_another_mixer():
    source = train_here("iql", team("host"), steps=100)
    with warm("qmix", team("host"), source) as agent:
        loaded, fresh = agent.plan.notes[-1].split("Fresh")
        assert ("weights/net" in loaded, "mixer" in fresh) == (True, True)


def test_a_subclass_takes_its_parents_network_settings_and_a_variant_keeps_its_own():
    source = train_here("dqn", LEVELS["host"], steps=30, algo={"dueling": True})
    with snugrl.Agent(type("Mine", (DQN,), {}), LEVELS["host"], **small("dqn"), init_from=source) as agent:
        assert [weights_of(agent)] == hashes(source.summary)
    with raises("weights_do_not_fit", "net/head/output"):
        warm("rainbow", LEVELS["host"], source)


@pytest.mark.slow
@pytest.mark.every_case
def test_a_job_script_goes_on_once_the_source_is_gone():
    source = train_here("ppo", LEVELS["host"], steps=30, net={"activation": "elu"})
    train_here("ppo", LEVELS["host"], steps=30, init_from=source, out="run", resume=True)
    shutil.rmtree(source.path)
    assert train_here("ppo", LEVELS["host"], steps=90, init_from=source, out="run", resume=True).summary["steps"] >= 90


@pytest.mark.slow
@pytest.mark.every_case
def test_a_users_optimiser_starts_afresh_under_any_name():
    Path("own.py").write_text(
        re.sub(r"(state\.|\n    )optimizer\b(?! =)", r"\1moments", (EXAMPLES / "own_algorithm.py").read_text())
    )
    source = train_here("own.py:Munchausen", LEVELS["host"], steps=60)
    with warm("own.py:Munchausen", LEVELS["host"], source) as agent:
        assert not any(np.any(leaf) for leaf in jax.tree.leaves(agent.state.moments))
