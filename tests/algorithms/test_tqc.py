import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.algorithms.tqc.tqc import quantile_huber_loss
from snugrl.networks.distributions import sample_tanh_gaussian
from tests.algorithms.batches import KEY, clock, initialized, one_transition
from tests.errors import raises
from tests.helpers import settings_of


def test_the_quantile_loss_and_its_gradient():
    # The fractions are 1/4 and 3/4. From 0 the errors are 0.5 and 3, and from 2 they are -1.5 and 1.
    loss, gradient = jax.value_and_grad(quantile_huber_loss)(jnp.float32([0, 2]), jnp.float32([0.5, 3]))
    assert loss == pytest.approx((0.125 / 4 + 2.5 / 4 + 1 / 4 + 0.5 * 3 / 4) / 4)
    assert gradient == pytest.approx([-(0.5 + 1) / 4 / 4, (1 / 4 - 3 / 4) / 4])


def updated(**algo):
    """Critics whose quantiles are [1, 3] and [0, 8] whatever the action, and targets that say [2, 20] and [10, 4]."""
    train_spec, state = initialized("tqc", continuous=True, algo={"gamma": 0.5, "quantiles": 2, "lr": 1e-9, **algo})
    critics, target = (
        eqx.tree_at(
            lambda net: [leaf for output in net.outputs for leaf in (output.weight, output.bias)],
            state.learning.critics,
            [leaf for bias in biases for leaf in (jnp.zeros((4, 2)), jnp.float32(bias))],
        )
        for biases in ([[1, 3], [0, 8]], [[2, 20], [10, 4]])
    )
    state = state._replace(learning=state.learning._replace(critics=critics, target=target))
    return jax.jit(train_spec.algorithm.update)(state, one_transition(train_spec, 3), clock(), KEY)


@pytest.mark.parametrize(("dropped", "atoms"), [(1, [4, 5]), (0, [4, 5, 8, 13])])
def test_targets_drop_the_largest_quantiles_of_all_critics_together(dropped, atoms):
    _, errors, metrics = updated(drop_quantiles=dropped, entropy_coef=0)
    losses = [quantile_huber_loss(jnp.float32(each), jnp.float32(atoms)) for each in ([1, 3], [0, 8])]
    assert metrics["loss"] == pytest.approx(np.mean(losses))
    assert errors.tolist() == pytest.approx([np.mean(atoms) - 3, 0])


def test_the_actor_climbs_the_mean_of_all_quantiles_and_the_target_has_the_entropy():
    _, errors, metrics = updated(drop_quantiles=1, entropy_coef=0.5)
    noise = jax.random.normal(KEY, (2, 2, 1))
    next_log_prob, log_prob = (float(sample_tanh_gaussian(jnp.zeros((2, 2)), each)[1][0]) for each in noise)
    assert metrics["policy_loss"] == pytest.approx(0.5 * log_prob - 3, rel=1e-5)
    assert errors[0] == pytest.approx(3 + (3 - 0.5 * next_log_prob) / 2 - 3, rel=1e-5)


def test_dropping_every_quantile_is_refused():
    with raises("invalid_setting", "algo.drop_quantiles"):
        settings_of("tqc", "Pendulum-v1", algo={"quantiles": 2})
