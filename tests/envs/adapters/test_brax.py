"""Brax's interface, and MuJoCo Playground."""

import jax
import numpy as np
import pytest

from snugrl.envs.adapters.registry import adapt_env
from snugrl.envs.vector.base import step_envs
from tests.envs.jax_probes import brax, playground
from tests.envs.vector_envs import jax_probe, jax_vector_env, rollout
from tests.errors import raises


@pytest.mark.parametrize("library", ["brax", "playground"])
def test_an_action_is_repeated_and_its_rewards_are_summed(library):
    vector_env, spec = jax_vector_env(jax_probe(library), action_repeat=2)
    assert rollout(vector_env, spec, 3).reward.ravel().tolist() == [2, 2, 0]
    assert spec.max_steps == 2


def test_an_action_is_not_repeated_past_a_termination():
    steps = rollout(*jax_vector_env(jax_probe("playground"), action_repeat=3, length=99, terminates=True), 2)
    assert steps.reward.ravel().tolist() == [3, 1]
    assert steps.terminal[-1]


def test_the_policy_does_not_see_the_privileged_state():
    assert list(jax_vector_env(jax_probe("playground"))[1].obs) == ["obs.state"]


def test_an_env_that_resets_itself_is_refused():
    with raises("invalid_env", "AutoResetWrapper", "auto_reset=False"):
        jax_vector_env(jax_probe("brax"), auto_reset=True)


def test_an_unknown_name_gets_the_nearest():
    with raises("unknown_env", "CartpoleBalance"):
        jax_vector_env("playground/CartpoleBalanse")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_step_of_cartpole_is_playgrounds_own(rank_promotion):
    from mujoco_playground import registry

    vector_env, spec = jax_vector_env("playground/cartpolebalance")
    before = jax.tree.map(lambda x: x[0], vector_env._batch.state.own)
    step_envs(vector_env, {"continuous": np.float32([[0.5]])})
    expected = jax.jit(registry.load("CartpoleBalance", config_overrides={"impl": "jax"}).step)(
        before, np.float32([0.5])
    )
    np.testing.assert_allclose(vector_env.current.obs["obs"][0], expected.obs, atol=1e-6)
    assert vector_env.current.reward[0] == pytest.approx(expected.reward)
    assert spec.max_steps == 1000


def test_a_batch_of_models_that_could_not_take_effect_is_refused():
    env, batch = playground(masses=[1, 2])
    env.reset = jax.jit(env.reset)
    with raises("invalid_env", "do not jit"):
        adapt_env(env, batch, False)
    with raises("invalid_env", "_mjx_model"):
        adapt_env(brax(), batch, False)
