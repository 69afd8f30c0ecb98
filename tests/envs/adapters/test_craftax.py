"""Craftax."""

import numpy as np
import pytest

from tests.envs.vector_envs import jax_probe, jax_vector_env, rollout
from tests.errors import raises


def test_a_class_that_resets_itself_still_shows_how_its_episode_ended():
    steps = rollout(*jax_vector_env(jax_probe("craftax"), auto_reset=True, terminates=True), 5)
    assert np.flatnonzero(steps.terminal).tolist() == [3]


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
