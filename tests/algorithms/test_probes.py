"""PPO, DQN and PQN, in each loop, on probe envs whose values are known. Each result has a negative control."""

import jax
import numpy as np
import pytest

from tests.helpers import probe, trained

FAST = {
    "ppo": {"envs": 8, "steps": 30_000, "algo.rollout_steps": 16, "algo.epochs": 4, "algo.minibatches": 1},
    "dqn": {"envs": 8, "steps": 12_000, "algo.learning_starts": 100, "algo.target_every": 10, "algo.epsilon_end": 0.5},
}
FAST["pqn"] = FAST["ppo"] | {"algo.epsilon_end": 0.5, "algo.q_lambda": 0}
SETTLING = {"net.hidden": [16], "algo.gamma": 0.9, "algo.lr": 0.02, "algo.lr_decay_to": 0.01}
everywhere = pytest.mark.parametrize(
    ("algo", "loop"),
    [
        ("ppo", "host"),
        ("dqn", "host"),
        pytest.param("ppo", "fused", marks=pytest.mark.slow),
        pytest.param("dqn", "fused", marks=pytest.mark.slow),
        pytest.param("pqn", "host", marks=pytest.mark.slow),
        pytest.param("pqn", "fused", marks=[pytest.mark.slow, pytest.mark.every_case]),
    ],
)


def learn(algo, loop, env_args, **settings):
    return trained(algo, probe(loop), env_args=env_args, **FAST[algo] | SETTLING | settings)


def values(learned, observations):
    train_spec, weights, _ = learned
    step = train_spec.spec.zero_step(len(observations))
    next(iter(step.obs.values()))[:] = observations
    if not train_spec.settings.algo.abilities.critic:
        return np.asarray(jax.jit(lambda obs: weights.net(weights.normalizer, obs))(step.obs)).max(1)
    return np.asarray(jax.jit(weights.forward)((), step)[2])


def late_return(learned):
    return np.mean([episode.total_reward for episode in learned[2][-300:]])


@everywhere
def test_values_bootstrap_through_a_time_limit(algo, loop):
    assert values(learn(algo, loop, {"length": 5}), [[1]]) == pytest.approx([10], abs=0.3)


@everywhere
def test_values_do_not_bootstrap_through_a_termination(algo, loop):
    assert values(learn(algo, loop, {"length": 5, "terminates": True}), [[1]]) < 8


@pytest.mark.slow
@everywhere
def test_rewards_are_discounted_once_per_step(algo, loop):
    chain, settings = {"rules": "chain", "length": 3, "terminates": True}, {"algo.n_step": 2} if algo == "dqn" else {}
    assert values(learn(algo, loop, chain, **settings), np.eye(4)[:3]) == pytest.approx([0.81, 0.9, 1], abs=0.02)
    if loop == "host":
        undiscounted = learn(algo, loop, chain, **settings, **{"algo.gamma": 1})
        assert values(undiscounted, np.eye(4)[:3]) == pytest.approx([1, 1, 1], abs=0.02)


@pytest.mark.slow
@everywhere
def test_a_masked_action_is_neither_taken_nor_counted_on(algo, loop):
    env = {"rules": "forbidden", "length": 2, "terminates": True}
    train_spec, weights, _ = learned = learn(algo, loop, env | {"masked": True})
    step = train_spec.spec.zero_step(1)
    step.obs["obs.x"][0, 0], step.legal[0] = 1, [True, True, False]
    assert jax.jit(train_spec.algorithm.probabilities)(weights, (), step)[0, 2] == 0
    if algo != "ppo":
        start = jax.jit(lambda obs: weights.net(weights.normalizer, obs))(step.obs)[0, :2].max()
    else:
        start = values(learned, np.eye(4)[:1])[0]
    assert start == pytest.approx(0.45, abs=0.03)
    if loop == "host":
        assert values(learn(algo, loop, env), np.eye(4)[:1]) == pytest.approx([9], abs=0.3)


RECALL = {"rules": "recall", "length": 4, "terminates": True}


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "loop"), [("gru", "host"), ("lstm", "fused")])
def test_a_recurrent_policy_recalls_a_cue(cell, loop):
    settings = {"net.recurrent": cell, "algo.sequence_length": 8, "algo.minibatches": 2, "algo.lr": 0.01}
    assert late_return(learn("ppo", loop, RECALL, **settings)) > 0.95


@pytest.mark.slow
def test_a_feed_forward_policy_cannot_recall_a_cue():
    assert late_return(learn("ppo", "host", RECALL)) < 0.6
