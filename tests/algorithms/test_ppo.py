import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.algorithms.common.on_policy import minibatch_indices
from snugrl.algorithms.ppo.ppo import Targets, clipped_surrogate
from snugrl.envs.step import Row
from tests.algorithms.batches import KEY, clock, one_transition
from tests.helpers import probe, settings_of, train_spec_of


def test_the_surrogate_is_clipped_only_where_that_lowers_it():
    ratio, advantage = jnp.array([2.0, 2.0, 0.5, 0.5]), jnp.array([1.0, -1.0, 1.0, -1.0])
    assert clipped_surrogate(ratio, advantage, 0.25).tolist() == [1.25, -2, 0.5, -0.75]
    assert clipped_surrogate(ratio, advantage, None).tolist() == [2, -2, 0.5, -0.5]


def ppo_and_state(**algo):
    algo |= {"gamma": 0.5, "rollout_steps": 1, "epochs": 1, "minibatches": 1}
    train_spec = train_spec_of(settings_of("ppo", probe("host"), envs=2, algo=algo))
    return train_spec, jax.jit(train_spec.algorithm.init, static_argnums=1)(KEY, train_spec.spec)


def test_policy_gradient_losses():
    train_spec, state = ppo_and_state(normalize_advantage=False)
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


def two_actions(**algo):
    """PPO, and the arguments of its loss where actions 0 and 1 pay 2 and 8 under a uniform policy."""
    train_spec, state = ppo_and_state(**algo)
    step = jax.tree.map(jnp.asarray, train_spec.spec.zero_step(1, 2))
    actions = jax.tree.map(lambda x: jnp.asarray(x).at[0, 1].set(1), train_spec.spec.actions.zeros(1, 2))
    zeros, rewards = jnp.zeros((1, 2)), jnp.array([[2.0, 8.0]])
    targets = Targets(zeros + np.log(0.5), zeros, rewards, zeros, zeros == 0, None)
    return train_spec, (*state.weights, (), Row(step, actions, {}), targets)


@pytest.mark.parametrize(("normalize", "gradient"), [(False, 1.5), ("center", 1.5), (True, 0.5)])
def test_advantages_are_centred_and_scaled_as_asked(normalize, gradient):
    """Centred they are -3 and 3, and normalised -1 and 1."""
    train_spec, arguments = two_actions(normalize_advantage=normalize, entropy_coef=0)
    grads, metrics = jax.grad(train_spec.algorithm.loss, has_aux=True)(*arguments)
    assert grads.policy.logits.bias.tolist() == pytest.approx([gradient, -gradient], abs=1e-5)
    assert metrics["policy_loss"] == pytest.approx(0 if normalize else -5, abs=1e-5)


@pytest.mark.parametrize(("normalize", "bonus"), [(False, 0.5), ("center", 1.5), (True, 0.5)])
def test_the_entropy_bonus_keeps_its_weight_against_centred_advantages(normalize, bonus):
    """Their deviation is 3. The bonus is all that the coefficient adds to the loss."""
    with_bonus, without = (
        train_spec.algorithm.loss(*arguments)[0]
        for train_spec, arguments in (two_actions(normalize_advantage=normalize, entropy_coef=c) for c in (0.5, 0))
    )
    assert without - with_bonus == pytest.approx(bonus * np.log(2), abs=1e-5)


@pytest.mark.parametrize(("reward", "evens_out"), [(0, True), (4, False)])
def test_a_rollout_with_no_reward_evens_the_policy_out(reward, evens_out):
    """One transition's centred advantage is 0, so only a bonus that is not scaled by it can move the policy."""
    train_spec, state = ppo_and_state(normalize_advantage="center", entropy_coef=0.01)
    state = eqx.tree_at(lambda s: s.weights.net.policy.logits.bias, state, jnp.array([1.0, 0.0]))
    after, _, _ = jax.jit(train_spec.algorithm.update)(state, one_transition(train_spec, reward), clock(), KEY)
    assert (after.weights.net.policy.logits.bias[0] < 1) == evens_out


def test_nothing_moves_the_policy_before_the_first_reward():
    train_spec, before = ppo_and_state(normalize_advantage=False, entropy_coef=0)
    batch = one_transition(train_spec, 0)
    obs = jax.tree.map(lambda x: jnp.ones_like(x).at[0].set(2), batch.rows.step.obs)
    batch = batch._replace(rows=batch.rows._replace(step=batch.rows.step._replace(obs=obs)))
    after, _, _ = jax.jit(train_spec.algorithm.update)(before, batch, clock(), KEY)
    assert eqx.tree_equal(after.weights.net, before.weights.net)


@pytest.mark.parametrize("name", ["ppo", "impala"])
@pytest.mark.parametrize(("algo", "expected"), [({}, 0.6096), ({"greedy_action": "mode"}, 1)])
def test_the_greedy_action_is_the_mean_of_the_clipped_samples(name, algo, expected):
    """At a mean of 1 and a deviation of 1, the upper bound takes off φ(0) and the lower adds φ(2) - 2Φ(-2)."""
    train_spec = train_spec_of(settings_of(name, "Pendulum-v1", envs=1, algo={"log_std_init": 0, **algo}))
    algorithm = train_spec.algorithm
    weights = algorithm.weights(algorithm.init(KEY, train_spec.spec))
    weights = eqx.tree_at(lambda w: w.net.policy.mean.bias, weights, jnp.ones(1))
    step = jax.tree.map(jnp.asarray, train_spec.spec.zero_step(1))
    _, action, _ = algorithm.act(weights, algorithm.initial_carry(1), step, clock(), KEY, greedy=True)
    assert action["continuous"].item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("samples", [12, 2**16 + 4])
def test_each_epoch_is_a_uniform_shuffle_of_all_samples(samples):
    epochs = 6000 if samples < 100 else 2
    order = np.asarray(minibatch_indices(jax.random.key(0), samples, samples // 4, epochs)).reshape(epochs, samples)
    assert (np.sort(order) == np.arange(samples)).all()
    # Each quarter of the samples is spread evenly over the four minibatches.
    quarters = order.reshape(epochs, 4, -1) * 4 // samples
    shares = [(quarters == quarter).mean((0, 2)) for quarter in range(4)]
    np.testing.assert_allclose(shares, 0.25, atol=0.012)
