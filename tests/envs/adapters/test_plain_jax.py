"""What a JAX env of the user's own is told when it does not fit the interface."""

import jax.numpy as jnp
import pytest

from snugrl.envs.adapters.registry import adapt_env
from snugrl.envs.host_env import HostEnv
from tests.envs.jax_probes import Paid, Plain
from tests.envs.vector_envs import jax_probe, jax_vector_env, rollout
from tests.errors import raises


def test_the_numbers_in_the_last_info_are_reported():
    vector_env, spec = jax_vector_env(jax_probe("Plain"))
    rollout(vector_env, spec, 4)
    assert vector_env.finished[0].info == {"time": 4}


@pytest.mark.parametrize(
    ("method", "code", "words"),
    [
        ({"step": lambda self, state, action: (jnp.ones(1), state, 1, False, {})}, "invalid_env_output", "5 values"),
        ({"reset": lambda self, key: jnp.ones(2)}, "invalid_env_output", "Return obs, state"),
        ({"reset": lambda self, seed: 0}, "invalid_env", "argument seed"),
        ({"reset": lambda self, key: (jnp.ones(1), object())}, "invalid_env_output", "register_dataclass"),
        ({"step": lambda self, env_state, action: 0}, "invalid_env", "called state"),
        ({"step": lambda self, state: (jnp.ones(1), state, True, 0.5, 0, {})}, "invalid_env_output", "flag"),
        ({"step": lambda self, state: (jnp.ones(1), state, 1, 0, 0, {"action_mask": 1})}, "missing_mask", "declare"),
        ({"step": Paid.step}, "invalid_env", "(env, params)"),
        ({"step": lambda self, state: (jnp.ones(1), state, jnp.ones(2), 0, 0, {})}, "invalid_env_output", "reward"),
        ({"step": lambda self, state: (jnp.ones(1), state["time"], 1, 0, 0, {})}, "invalid_env_output", "state"),
        ({"step": lambda self, state: (jnp.ones(1), state | {"time": 0.5}, 1, 0, 0, {})}, "invalid_env_output", "time"),
        ({"reset": lambda self, key: ({"time": 0}, jnp.ones(1))}, "observation_mismatch", "declared"),
    ],
)
def test_a_method_that_does_not_fit_is_refused_with_the_fix(method, code, words):
    with raises(code, words):
        adapt_env(type("Changed", (Plain,), method)(), None, False)


def test_parameters_that_no_method_takes_are_refused():
    with raises("invalid_env", "params"):
        adapt_env(Plain(), {"wage": 1}, False)


def test_an_env_whose_step_may_take_a_state_is_no_jax_env():
    env = type("Changed", (Plain,), {"step": lambda self, action, state=None: None, "reset": lambda self: None})()
    assert isinstance(adapt_env(env, None, False), HostEnv)


def test_a_method_may_give_the_time_limit_from_the_default_parameters():
    members = {"default_params": 7, "max_steps": lambda self, params: params}
    assert adapt_env(type("Changed", (Plain,), members)(), None, False).spec.max_steps == 7
