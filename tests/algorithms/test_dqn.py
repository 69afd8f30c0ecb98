import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.algorithms.common import counters
from snugrl.algorithms.dqn.dqn import make_support
from snugrl.networks.distributions import (
    categorical_projection,
)
from tests.algorithms.batches import KEY, clock, initialized, one_transition, q_biases
from tests.helpers import probe, settings_of, train_spec_of


@pytest.mark.parametrize(
    ("algo", "legal", "loss"),
    [
        # Online values are [1, 2] and the target's [8, 4]. The errors are 3 + 4/2 - 1, 3 + 8/2 - 1 and 1 + 4/2 - 1.
        ({"double": True}, None, 8),
        ({"double": False}, None, 18),
        ({"clip_reward": 1}, None, 2),
        ({"huber_delta": 1}, None, 3.5),
        # A mask takes away the action that each would have picked.
        ({"double": True}, [True, False], 18),
        ({"double": False}, [False, True], 8),
    ],
)
def test_dqn_targets(algo, legal, loss):
    train_spec = train_spec_of(settings_of("dqn", probe("host"), algo={"gamma": 0.5, "target_every": 2, **algo}))
    state = jax.jit(train_spec.algorithm.init, static_argnums=1)(KEY, train_spec.spec)
    biases = (jnp.array([1.0, 2]), jnp.array([8.0, 4]))
    state = eqx.tree_at(lambda s: (s.weights.net.head.output.bias, s.target.head.output.bias), state, biases)
    update, batch = jax.jit(train_spec.algorithm.update), one_transition(train_spec, 3, legal)
    state, _, metrics = update(state, batch, clock(), KEY)
    assert metrics["loss"] == loss
    assert metrics["value"] == 1
    assert state.target.head.output.bias.tolist() == [8, 4]
    state = update(state, batch, clock(), KEY)[0]
    assert state.target.head.output.bias.tolist() == state.weights.net.head.output.bias.tolist()


def test_the_automatic_support_keeps_the_mean_of_a_target_of_either_sign():
    atoms = make_support(settings_of("rainbow", "any.py:Env").algo)
    probs, reward = np.eye(51)[[10, 25, 40]], np.array([-7, 0.03, 12])
    moved = categorical_projection(jnp.float32(probs), jnp.float32(reward), jnp.full(3, 0.5), atoms)
    np.testing.assert_allclose(np.asarray(moved) @ atoms, reward + 0.5 * probs @ atoms, rtol=1e-5)
    assert -atoms[0] == atoms[-1] > 1 / (1 - 0.99**3)


def test_the_categorical_loss_is_the_divergence_from_the_projected_target():
    algo = {"gamma": 0.5, "atoms": 3, "v_min": 0, "v_max": 4}
    online, target = np.log([0.5, 0.25, 0.25, 0.1, 0.1, 0.8]), np.log([0.1, 0.1, 0.8, 0.5, 0.25, 0.25])
    train_spec, state = initialized("dqn", q_biases, (online, target), algo=algo)
    _, errors, metrics = jax.jit(train_spec.algorithm.update)(state, one_transition(train_spec, 1), clock(), KEY)
    # The online net picks action 1, whose target is projected as above, to [0.25, 0.625, 0.125].
    divergence = 0.25 * math.log(0.5) + 0.625 * math.log(2.5) + 0.125 * math.log(0.5)
    assert metrics["loss"] == pytest.approx(divergence, abs=1e-6)
    assert metrics["value"] == pytest.approx(1.5, abs=1e-6)
    assert errors.tolist() == pytest.approx([divergence, 0], abs=1e-6)


def test_priorities_weigh_the_loss_and_come_back_as_a_power_of_the_error():
    replay = {"prioritized": True, "alpha": 0.5, "beta": 0.5}
    train_spec, state = initialized(
        "dqn", q_biases, ([1, 2], [8, 4]), algo={"gamma": 0.5, "huber_delta": 1}, replay=replay
    )
    update, counts = jax.jit(train_spec.update), counters.training_counts(0)
    # The error is 4 and its Huber loss 3.5. The window was drawn 16 times as often as the other.
    for steps, weight in ((0, 1 / 4), (10**6, 1 / 16)):
        counts[counters.STEPS] = steps
        batch, words = one_transition(train_spec, 3), counters.as_words(counts.copy())
        _, sums, priorities = update(
            state, train_spec.sums, batch, jnp.float32([16, 1]), words, train_spec.hyperparameters.table()
        )
        assert train_spec.means(sums)["loss"] == pytest.approx(3.5 * weight)
        assert priorities.tolist() == pytest.approx([2, 0.001], rel=1e-4)


def test_a_noisy_net_explores_without_epsilon_as_its_probabilities_say_and_learns_its_noise():
    train_spec, state = initialized("rainbow", envs=1, algo={"atoms": 1})
    algorithm, step = train_spec.algorithm, jax.tree.map(jnp.asarray, train_spec.spec.zero_step(1))

    def share_of_ones(greedy):
        act = jax.vmap(lambda key: algorithm.act(state.weights, (), step, clock(), key, greedy)[1]["discrete"])
        return float(jax.jit(act)(jax.random.split(KEY, 2000)).mean())

    assert share_of_ones(greedy=True) in (0, 1)
    assert share_of_ones(greedy=False) == pytest.approx(0.5, abs=0.05)
    assert jax.jit(algorithm.probabilities)(state.weights, (), step)[0, 1] == pytest.approx(0.5, abs=0.1)
    batch = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), train_spec.batch)
    after = jax.jit(algorithm.update)(state, batch, clock(), KEY)[0]
    assert (after.weights.net.noise[1].bias != state.weights.net.noise[1].bias).any()
