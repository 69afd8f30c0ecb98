"""Craftax."""

import pytest

from snugrl.envs.adapters.registry import adapt_env
from snugrl.envs.vector.jax_vector import JaxVectorEnv
from tests.envs.jax_probes import craftax
from tests.envs.vector_envs import jax_vector_env, rollout
from tests.errors import raises


class EndsEarly:
    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def step(self, *arguments):
        obs, state, reward, done, info = self._env.step(*arguments)
        return obs, state, reward, done | (state.timestep == 2), info


class AsGymnax(EndsEarly):
    def step(self, *arguments):
        obs, state, reward, done, _ = super().step(*arguments)
        return obs, state, reward, False, done, {"final_observation": obs}


@pytest.mark.parametrize("wrapper", [lambda env: env, EndsEarly])
def test_an_env_that_resets_itself_is_refused(wrapper):
    with raises("invalid_env", "auto_reset=False"):
        adapt_env(wrapper(craftax(auto_reset=True)), None, False)


@pytest.mark.parametrize(("wrapper", "terminal"), [(EndsEarly, True), (AsGymnax, False)])
def test_a_wrappers_own_ending_is_a_termination_unless_it_says_otherwise(wrapper, terminal):
    env = adapt_env(wrapper(craftax()), None, False)
    vector_env = JaxVectorEnv(env, 1)
    vector_env.start(0, "env")
    steps = rollout(vector_env, env.spec, 2)
    assert steps.last[-1]
    assert steps.terminal[-1] == terminal


def test_an_unknown_name_gets_the_nearest():
    with raises("unknown_env", "Craftax-Classic-Symbolic-v1"):
        jax_vector_env("craftax/Craftax-Classic-Symbolic")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("limit", "dies"), [(5, False), (10_000, True)])
def test_a_player_who_stands_still_dies_unless_time_runs_out_first(limit, dies):
    vector_env, spec = jax_vector_env("craftax/Craftax-Classic-Symbolic-v1", max_timesteps=limit)
    steps = rollout(vector_env, spec, min(limit, 500))
    assert steps.terminal[steps.last][0] == dies
    assert vector_env.finished[0].info["Achievements/collect_wood"] == 0
