"""The settings that people bring from other libraries, and the diagnostics."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import snugrl
from snugrl.algorithms.common.continuous_control import warm_up
from snugrl.algorithms.common.noise import next_noise
from snugrl.algorithms.common.optim import Optimizer
from snugrl.algorithms.common.q_learning import explore
from snugrl.algorithms.common.returns import explained_variance
from snugrl.algorithms.ppo.ppo import Targets, squared_error
from snugrl.compiling import named_arrays
from snugrl.networks.layers import LayerNorm
from snugrl.networks.torso import ACTIVATIONS
from tests.algorithms.batches import clock
from tests.errors import raises
from tests.helpers import LEVELS, agent_here, hashes, probe, settings_of, team, train_here

QUIET = {"eval": {"episodes": 0}}
X = np.linspace(-4, 4, 12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_pytorchs(name):
    np.testing.assert_allclose(ACTIVATIONS[name](X), getattr(torch.nn.functional, name)(torch.tensor(X)), atol=1e-6)


def test_layer_norm_is_pytorchs():
    np.testing.assert_allclose(
        LayerNorm(4)(jnp.square(X)), torch.nn.functional.layer_norm(torch.tensor(X**2), [4]), atol=1e-5
    )


def test_adamw_is_pytorchs_and_leaves_biases_alone():
    algo = {"optimizer": "adamw", "lr": 0.1, "weight_decay": 0.5, "adam_eps": 0.3, "adam_betas": [0.5, 0.7]}
    optimizer = Optimizer(settings_of("ppo", "CartPole-v1", algo=algo | {"max_grad_norm": 2}).algo)
    ours, theirs = [jnp.asarray(X), jnp.ones(2)], [torch.tensor(X), torch.ones(2)]
    groups = [{"params": theirs[:1]}, {"params": theirs[1:], "weight_decay": 0}]
    reference, state = torch.optim.AdamW(groups, 0.1, (0.5, 0.7), 0.3, 0.5), optimizer.init(ours)
    for _ in range(3):
        for each in theirs:
            each.grad = each.clone() ** 2
        norm = torch.nn.utils.clip_grad_norm_(theirs, 2)
        reference.step()
        assert optimizer.grad_norm([each**2 for each in ours]) == pytest.approx(float(norm), rel=1e-5)
        ours, state = optimizer.step(ours, state, [each**2 for each in ours], clock())
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, other, atol=1e-5)


def test_value_clipping_keeps_the_larger_error():
    zeros, value = jnp.zeros((1, 3)), jnp.array([[3.0, -3.0, 0.5]])
    targets = Targets(zeros, zeros, zeros, zeros + 4, zeros == 0, None)
    assert squared_error(value, targets, 1.0).tolist() == [[9, 49, 12.25]]
    assert squared_error(value, targets, None).tolist() == [[1, 49, 12.25]]


def test_explained_variance_counts_only_valid_rows():
    returns, valid = jnp.array([0.0, 2, 4, 1e6]), jnp.array([True, True, True, False])
    assert explained_variance(returns / 2, returns, valid) == pytest.approx(0.75)
    assert explained_variance(returns + 7, returns, valid) == pytest.approx(1)
    assert explained_variance(returns, jnp.ones(4), valid) == 0


@pytest.mark.slow
@pytest.mark.every_case
def test_target_kl_ends_a_rollouts_updates():
    def after(epochs, target_kl):
        algo = {"lr": 0.05, "epochs": epochs, "target_kl": target_kl, "clip": 0.001}
        run = train_here("ppo", LEVELS["host"], steps=1, algo=algo, **QUIET)
        return hashes(run.summary), run.metrics[0]

    (guarded, row), (loose, loose_row) = after(4, 1e-6), after(4, 1e3)
    assert guarded == after(1, 1e3)[0] != loose
    assert (row["stopped_early"], loose_row["stopped_early"]) == (1, 0)
    assert loose_row["clip_fraction"] == pytest.approx(0.75, abs=0.1)


@pytest.mark.parametrize(("algo", "critic"), [("ppo", ("torsos/1", "net/value")), ("sac", ("learning/critics",))])
@pytest.mark.slow
@pytest.mark.every_case
def test_a_critic_has_its_own_size_and_rate(algo, critic):
    settings = {"net": {"critic_hidden": [5, 3], "layer_norm": True}, **QUIET}
    rates = {"lr": 1e-30, "critic_lr": 0.01, "log_std_init": -2}
    with agent_here(algo, "Pendulum-v1", algo=rates, **settings) as agent:
        before = named_arrays(agent.state)
        after = named_arrays(agent.learn(60).state)
        spread = np.std(agent.policy.act(np.zeros((2000, 3), np.float32), greedy=False))
    own = [name for name in before if any(part in name for part in critic)]
    moved = [name for name in before if name.startswith("weights") and abs(after[name] - before[name]).max() > 1e-9]
    assert {before[name].shape for name in own if "layers/1/weight" in name} == {(5, 3)}
    assert all((after[name] != before[name]).any() for name in own)
    assert set(moved) <= set(own)
    assert spread == pytest.approx(2 * np.exp(-2), rel=0.1)


def test_a_setting_that_an_algorithm_would_ignore_is_refused():
    with raises("invalid_setting", "net.critic_hidden"):
        settings_of("dqn", "CartPole-v1", net={"critic_hidden": [4]})
    with raises("invalid_setting", "net.shared"):
        settings_of("ppo", "CartPole-v1", net={"critic_hidden": [4], "shared": True})
    with raises("needs_continuous_actions", "algo.noise_correlation"):
        agent_here("ppo", "CartPole-v1", algo={"noise_correlation": 0.5})


@pytest.mark.parametrize(("algo", "rho"), [("ppo", 0), ("ppo", 0.8), ("td3", 0.8), ("sac", 0.8)])
@pytest.mark.slow
@pytest.mark.every_case
def test_exploration_noise_is_correlated_within_an_episode_and_keeps_its_size(algo, rho):
    actions = []

    class Still(gymnasium.Env):
        observation_space, action_space = (gymnasium.spaces.Box(-1, 1, (n,)) for n in (1, 50))

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return np.zeros(1, np.float32), {}

        def step(self, action):
            actions.append(action)
            self.time += 1
            return np.zeros(1, np.float32), 0.0, False, self.time == 5, {}

    own = {"action_noise": np.exp(-3)} if algo == "td3" else {"log_std_init": -3}
    own |= {"lr": 1e-30, "noise_correlation": rho} | ({} if algo == "ppo" else {"learning_starts": 0})
    with agent_here(algo, Still(), algo=own, envs=1, **QUIET) as agent:
        actions.clear()
        agent.learn(300)
    noise = np.array(actions[:300]).reshape(60, 5, 50)
    assert noise.std((0, 2)) == pytest.approx([np.exp(-3)] * 5, rel=0.06)
    assert np.corrcoef(noise[:, :-1].ravel(), noise[:, 1:].ravel())[0, 1] == pytest.approx(rho, abs=0.03)
    assert np.corrcoef(noise[:-1, -1].ravel(), noise[1:, 0].ravel())[0, 1] == pytest.approx(0, abs=0.06)


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("algo", "env", "more"),
    [
        ("td3", probe("fused"), {}),
        ("dqn", probe("host"), {"env_args": {}}),
        ("pqn", probe("fused"), {"env_args": {}}),
        ("ppo", probe("host"), {"net": {"recurrent": "lstm", "critic_hidden": [4], "activation": "gelu"}}),
        (
            "mappo",
            team("Comers"),
            {"algo": {}, "policies": {"early": {}, "steady": {}, "late": {"algo": {"noise_correlation": 0.9}}}},
        ),
    ],
)
def test_a_run_with_correlated_noise_resumes_exactly(algo, env, more):
    settings = {"algo": {"noise_correlation": 0.9}, "env_args": {"continuous": True}, **more}
    half, whole = (train_here(algo, env, steps=steps, **settings) for steps in (101, 200))
    assert hashes(snugrl.resume(half, steps=200).summary) == hashes(whole.summary)


@pytest.mark.parametrize(("rho", "repeats"), [(0.0, 1 / 3), (0.9, 0.78)])
def test_correlated_draws_hold_a_random_action_and_keep_the_probabilities_of_epsilon_greedy(rho, repeats):
    keys, values = jax.random.split(jax.random.key(0), 2), jnp.tile(jnp.float32([0, 0, 1]), (20_000, 1))
    before = jax.random.normal(keys[0], (20_000, 4))
    after = next_noise(before, jnp.zeros(20_000, bool), rho, keys[1])
    shares = np.bincount(explore(values, jnp.float32(0.3), keys[1], after).argmax(1)) / 20_000
    assert shares == pytest.approx([0.1, 0.1, 0.8], abs=0.01)
    first, second = (explore(values, jnp.float32(1), keys[1], noise).argmax(1) for noise in (before, after))
    assert (first == second).mean() == pytest.approx(repeats, abs=0.02)


def test_a_correlated_warm_up_is_uniform():
    noise = jax.random.normal(jax.random.key(0), (20_000, 1))
    action = warm_up(jnp.zeros_like(noise), clock(), jax.random.key(1), 10, noise)
    assert np.quantile(action, [0, 0.25, 0.5, 0.75, 1]) == pytest.approx([-1, -0.5, 0, 0.5, 1], abs=0.03)
    assert np.corrcoef(action.ravel(), noise.ravel())[0, 1] > 0.95
