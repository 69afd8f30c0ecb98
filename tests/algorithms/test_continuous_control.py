import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

from snugrl.networks.distributions import sample_tanh_gaussian
from tests.algorithms.batches import KEY, clock, initialized, one_transition


def control(name, **algo):
    """Critics that say 1 and 3 whatever the action, and targets that say 8 and 4."""
    train_spec, state = initialized(name, continuous=True, algo={"gamma": 0.5, "tau": 0.25, "lr": 1e-4, **algo})
    nets = state.learning.critics, state.learning.target
    nets = [
        eqx.tree_at(
            lambda net: [leaf for output in net.outputs for leaf in (output.weight, output.bias)],
            net,
            [leaf for bias in biases[: len(net.outputs)] for leaf in (jnp.zeros((4, 1)), jnp.float32([bias]))],
        )
        for net, biases in zip(nets, ([1, 3], [8, 4]), strict=True)
    ]
    state = state._replace(learning=state.learning._replace(critics=nets[0], target=nets[1]))
    return jax.jit(train_spec.algorithm.update), state, one_transition(train_spec, 3)


@pytest.mark.parametrize(
    ("name", "algo", "loss"),
    # The target is 3 + 4/2 under two critics, and 3 + 8/2 under one.
    [("td3", {}, (16 + 4) / 2), ("ddpg", {}, 36), ("sac", {"entropy_coef": 0}, (16 + 4) / 2)],
)
def test_critics_move_towards_the_lowest_target(name, algo, loss):
    update, state, batch = control(name, **algo)
    after, _, metrics = update(state, batch, clock(), KEY)
    assert metrics["loss"] == loss
    assert after.learning.critics.outputs[0].bias[0] > 1
    # TD3 leaves its targets until the second update.
    assert after.learning.target.outputs[0].bias[0] == pytest.approx(8 if name == "td3" else 6.25, abs=1e-3)
    if name == "td3":
        later = update(after, batch, clock()._replace(updates=jnp.uint32(1)), KEY)[0]
        assert later.learning.target.outputs[0].bias[0] == pytest.approx(6.25, abs=1e-3)


def test_the_temperature_starts_where_it_is_told_to():
    update, state, batch = control("sac", entropy_coef_init=0.25)
    assert update(state, batch, clock(), KEY)[2]["entropy_coef"] == pytest.approx(0.25)


@pytest.mark.parametrize(("wanted", "rises"), [(5, True), (-50, False)])
def test_sac_adds_entropy_to_its_target_and_tunes_its_temperature(wanted, rises):
    update, state, batch = control("sac", target_entropy=wanted)
    after, errors, _ = update(state, batch, clock(), KEY)
    log_prob = sample_tanh_gaussian(jnp.zeros((2, 2)), jax.random.normal(KEY, (2, 2, 1))[0])[1][0]
    assert errors[0] == pytest.approx(3 + (4 - float(log_prob)) / 2 - 2, rel=1e-5)
    assert (after.log_coef > 0) == rises
