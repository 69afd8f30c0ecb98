import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.algorithms.ppo.ppo import clipped_surrogate
from tests.algorithms.batches import KEY, clock, one_transition
from tests.helpers import probe, settings_of, train_spec_of


def test_the_surrogate_is_clipped_only_where_that_lowers_it():
    ratio, advantage = jnp.array([2.0, 2.0, 0.5, 0.5]), jnp.array([1.0, -1.0, 1.0, -1.0])
    assert clipped_surrogate(ratio, advantage, 0.25).tolist() == [1.25, -2, 0.5, -0.75]
    assert clipped_surrogate(ratio, advantage, None).tolist() == [2, -2, 0.5, -0.5]


def test_policy_gradient_losses():
    algo = {"gamma": 0.5, "rollout_steps": 1, "epochs": 1, "minibatches": 1, "normalize_advantage": False}
    train_spec = train_spec_of(settings_of("ppo", probe("host"), envs=2, algo=algo))
    state = jax.jit(train_spec.algorithm.init, static_argnums=1)(KEY, train_spec.spec)
    state = eqx.tree_at(lambda s: s.weights.net.value.bias, state, jnp.array([2.0]))
    state, _, metrics = jax.jit(train_spec.algorithm.update)(state, one_transition(train_spec, 4), clock(), KEY)
    # The advantage is 4 + 2/2 - 2, under a uniform policy.
    expected = {"policy_loss": -3, "value_loss": 9, "entropy": np.log(2), "approx_kl": 0, "value": 2}
    # The value's bias has a gradient of 0.5 x 2 x (2 - 5), and the two logits' of ±3/2.
    expected |= {"clip_fraction": 0, "explained_variance": 0}
    assert metrics.pop("grad_norm") >= np.sqrt(9 + 2 * 1.5**2) - 1e-5
    assert jax.tree.map(float, metrics) == pytest.approx(expected)
    taken, other = state.weights.net.policy.logits.bias
    assert taken > 0 > other
    assert state.weights.net.value.bias[0] > 2
