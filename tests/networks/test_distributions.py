import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.networks.distributions import (
    BoundedDistribution,
    TwoHot,
    categorical_projection,
    clipped_gaussian_mean,
    kl,
    sample_one_hot,
    sample_tanh_gaussian,
    unimix,
)
from tests.helpers import (
    probe,
    settings_of,
    train_spec_of,
)
from tests.networks.spaces import KEY

IN_SYMLOG = TwoHot(5, in_symlog=True)


@pytest.mark.parametrize("bounds", [(-1, 1), (0, np.inf), (-np.inf, 0.5), (-np.inf, np.inf), (0, 0)])
@pytest.mark.parametrize("std", [1e-6, 0.6, 3.0])
def test_the_mean_of_a_clipped_gaussian_is_its_integral(bounds, std):
    means, z = np.float32([-50, -1, -0.3, 0, 0.9, 1.7]), np.linspace(-9, 9, 20_001)
    expected = np.average(np.clip(means[:, None] + std * z, *bounds), 1, np.exp(-0.5 * z**2))
    found = clipped_gaussian_mean(jnp.asarray(means), jnp.float32(std), *bounds)
    assert np.asarray(found) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("bins", [63, 254, 255])
def test_the_two_hot_mean_is_that_of_the_encoded_values(bins):
    two_hot = TwoHot(bins)
    probs = np.float32([0.9, 0.1]) @ jax.jit(two_hot.encode)(np.float32([0, 100]))
    mean = jax.jit(two_hot.mean)
    assert mean(jnp.log(probs)) == pytest.approx(10, rel=1e-4)
    assert mean(np.zeros(bins, np.float32)) == 0


def test_the_two_hot_loss_on_worked_numbers_stops_the_targets_gradient():
    logits, targets = jnp.log(jnp.array([0.1, 0.1, 0.5, 0.2, 0.1])), (jnp.array(math.expm1(2.5)), jnp.array(0.0))
    loss, slope = jax.value_and_grad(IN_SYMLOG.loss, 1)(logits, *targets)
    assert loss == pytest.approx(-1.75 * math.log(0.5) - 0.25 * math.log(0.2))
    assert slope == 0


def test_two_hot_in_symlog_splits_a_value_between_two_bins_and_decodes_it():
    # The bins lie at symlogs of -20, -10, 0, 10 and 20.
    values = jnp.array([math.expm1(2.5), -math.expm1(10), 1e30])
    probs = IN_SYMLOG.encode(values)
    np.testing.assert_allclose(probs, [[0, 0, 0.75, 0.25, 0], [0, 1, 0, 0, 0], [0, 0, 0, 0, 1]], atol=1e-6)
    np.testing.assert_allclose(IN_SYMLOG.mean(jnp.log(probs[:2])), values[:2], rtol=1e-4)


def test_straight_through_samples_unimix_and_kl():
    probs = jnp.tile(jnp.array([0.1, 0.6, 0.3]), (20_000, 1))
    np.testing.assert_allclose(jax.jit(sample_one_hot)(probs, KEY).mean(0), probs[0], atol=0.01)
    assert jax.jit(jax.grad(lambda p: sample_one_hot(p, KEY) @ jnp.arange(3.0)))(probs[0]).tolist() == [0, 1, 2]
    np.testing.assert_allclose(unimix(jnp.array([99.0, 0.0])), [0.995, 0.005])
    divergence = kl(jnp.full((3, 2), 0.5), jnp.tile(jnp.array([0.25, 0.75]), (3, 1)))
    assert divergence == pytest.approx(1.5 * math.log(4 / 3))


def test_unimix_goes_only_to_legal_actions():
    spec = train_spec_of(settings_of("dqn", probe("host"), env_args={"rules": "forbidden"})).spec
    probs = jnp.exp(
        BoundedDistribution.of(spec.actions, jnp.array([99.0, 0, 200]), jnp.array([True, True, False])).log_probs[0]
    )
    np.testing.assert_allclose(probs, [0.995, 0.005, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [(0, 1, [0.5, 0.25, 0.25]), (0.5, 0, [0.75, 0.25, 0]), (1, 0.5, [0.25, 0.625, 0.125]), (9, 1, [0, 0, 1])],
    ids=["unmoved", "terminal", "between atoms", "past the end"],
)
def test_categorical_projection_on_worked_numbers(reward, discount, expected):
    moved = categorical_projection(
        jnp.array([[0.5, 0.25, 0.25]]), jnp.float32([reward]), jnp.float32([discount]), (0.0, 2.0, 4.0)
    )
    assert moved[0].tolist() == expected


def test_the_squashed_density_integrates_to_one_and_stays_finite():
    noise = jnp.linspace(-6, 6, 4001)[:, None]
    action, log_prob = sample_tanh_gaussian(jnp.tile(jnp.float32([0.5, -0.7]), (4001, 1)), noise)
    assert np.trapezoid(np.exp(log_prob), action[:, 0]) == pytest.approx(1, abs=1e-3)
    assert jnp.isfinite(sample_tanh_gaussian(jnp.float32([[50, 0]]), jnp.zeros((1, 1)))[1]).all()
