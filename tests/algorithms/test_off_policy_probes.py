"""Off-policy algorithms on probe envs. The two loops give the same batches, so the cases alternate between them."""

import jax
import numpy as np
import pytest

from snugrl.algorithms.r2d2.r2d2 import signed_parabolic
from tests.algorithms.batches import clock
from tests.algorithms.test_probes import RECALL, SETTLING, late_return
from tests.helpers import probe, trained

BASE = {"envs": 8, "steps": 12_000, "algo.learning_starts": 100, "algo.batch_size": 64, "algo.updates_per_step": 0.25}
Q = {"algo.target_every": 10, "algo.epsilon_start": 0.5, "algo.epsilon_end": 0.5}
CONTROL = {"algo.tau": 0.1, "algo.lr": 0.005}
FAST = {
    "rainbow": Q | {"algo.v_min": 0, "algo.v_max": 12, "algo.atoms": 25, "algo.clip_reward": "none"},
    "r2d2": Q | {"algo.sequence_length": 4, "algo.burn_in": 2, "algo.n_step": 2, "algo.batch_size": 16},
    "ddpg": CONTROL,
    "td3": CONTROL | {"algo.target_noise": 0},
    "sac": CONTROL | {"algo.entropy_coef": 1e-3},
}
FAST["tqc"] = FAST["sac"] | {"algo.quantiles": 5, "algo.drop_quantiles": 0}
FAST["r2d2"] |= {"algo.rescale_values": True}
pytestmark = pytest.mark.slow


def learn(algo, loop, env_args, **settings):
    env_args = env_args | {"continuous": algo in ("ddpg", "td3", "sac", "tqc")}
    return trained(algo, probe(loop), env_args=env_args, whole_state=True, **BASE | SETTLING | FAST[algo] | settings)


def at_episode_start(learned, obs):
    """The greedy action at an episode's start, and its value."""
    train_spec, state, _ = learned
    algorithm, step = train_spec.algorithm, train_spec.spec.zero_step(1)
    next(iter(step.obs.values()))[:], step.first[:] = obs, True
    if step.legal is not None:
        step.legal[:, :2] = True

    @jax.jit
    def forward(state, step):
        carry = algorithm.initial_carry(1)
        action = algorithm.act(state.weights, carry, step, clock(), jax.random.key(0), True)[1]
        if "continuous" in action:
            return action["continuous"][0, 0], state.learning.critics(step.obs, action["continuous"]).mean()
        index = action["discrete"][0, 0]
        if carry:
            return index, signed_parabolic(state.weights.forward(carry, step)[1])[0, index]
        return index, state.weights.net(state.weights.normalizer, step.obs)[0, index]

    return tuple(map(float, forward(state, step)))


@pytest.mark.parametrize(
    ("algo", "loop"), [("rainbow", "fused"), ("r2d2", "host"), ("td3", "fused"), ("sac", "host"), ("tqc", "host")]
)
def test_a_time_limit_is_not_a_termination(algo, loop):
    assert at_episode_start(learn(algo, loop, {"length": 5}), [1])[1] == pytest.approx(10, abs=0.3)
    if loop == "host":
        assert at_episode_start(learn(algo, loop, {"length": 5, "terminates": True}), [1])[1] < 8


@pytest.mark.parametrize(
    ("algo", "loop"),
    [("ddpg", "host"), ("td3", "host"), ("sac", "fused"), pytest.param("tqc", "fused", marks=pytest.mark.every_case)],
)
def test_the_actor_finds_the_best_action_and_the_critic_discounts_it(algo, loop):
    learned = learn(algo, loop, {"rules": "aim", "length": 2, "terminates": True}, **{"net.hidden": [64]})
    assert at_episode_start(learned, np.eye(4)[1]) == pytest.approx((0.5, 1), abs=0.1)
    assert at_episode_start(learned, np.eye(4)[0])[1] == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(("algo", "loop"), [("rainbow", "host"), ("r2d2", "fused")])
def test_a_masked_action_is_neither_taken_nor_counted_on(algo, loop):
    env = {"rules": "forbidden", "length": 2, "terminates": True}
    learned = learn(algo, loop, env | {"masked": True}, **{"algo.n_step": 1})
    assert at_episode_start(learned, np.eye(4)[0])[1] == pytest.approx(0.45, abs=0.05)
    if loop == "host":
        assert at_episode_start(learn(algo, loop, env, **{"algo.n_step": 1}), np.eye(4)[0])[1] == pytest.approx(
            9, abs=0.3
        )


def test_rainbow_learns_the_whole_distribution_though_it_draws_by_priority():
    lottery = {"rules": "lottery", "length": 1, "terminates": True}
    _, state, _ = learn("rainbow", "host", lottery)
    outputs = jax.jit(lambda obs: state.weights.net.outputs(state.weights.normalizer, obs))({"obs": np.ones((1, 1))})
    probs = np.asarray(jax.nn.softmax(outputs[0]))
    assert [probs[0, 0], probs[0, 8], probs[1, 2]] == pytest.approx([0.5, 0.5, 1], abs=0.06)


@pytest.mark.parametrize(("algo", "loop"), [("r2d2", "fused")])
def test_r2d2_recalls_a_cue(algo, loop):
    short = {"algo.epsilon_end": 0, "algo.exploration_fraction": 0.7, "algo.lr": 0.01}
    assert late_return(learn(algo, loop, RECALL, **short)) > 0.95
