"""Jumanji."""

import jax
import jumanji
import numpy as np
import pytest

from snugrl.envs.vector.base import step_envs
from tests.envs.vector_envs import jax_vector_env
from tests.errors import raises
from tests.helpers import agent_here

AS_ONE = ["jumanji.wrappers:MultiToSingleWrapper"]
SEVERAL_REWARDS = ("Connector-v3", "LevelBasedForaging-v0", "SearchAndRescue-v0")
pytestmark = pytest.mark.usefixtures("rank_promotion")


def test_a_mask_over_pairs_of_choices_makes_them_one_choice():
    vector_env, spec = jax_vector_env("jumanji/Minesweeper-v0")
    assert spec.actions.choices == (100,)
    step_envs(vector_env, {"discrete": np.int32([[27]])})
    assert np.argwhere(vector_env.current.obs["obs.board"][0] >= 0).tolist() == [[2, 7]]


def test_a_reward_for_each_agent_is_refused_with_the_wrapper_that_joins_them():
    with raises("invalid_reward", *AS_ONE):
        jax_vector_env("jumanji/LevelBasedForaging-v0")


@pytest.mark.parametrize("wrapper", ["AutoResetWrapper", "VmapWrapper"])
def test_an_env_that_resets_or_batches_itself_is_refused(wrapper):
    with raises("invalid_env", wrapper):
        jax_vector_env("jumanji/Snake-v1", wrappers=[f"jumanji.wrappers:{wrapper}"])


@pytest.mark.slow
def test_a_policy_takes_jumanjis_own_observations_and_obeys_their_masks():
    env, masks = jumanji.make("Snake-v1"), np.eye(4, dtype=bool)
    batch = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 4))[1].observation._replace(action_mask=masks)
    one = jax.tree.map(lambda x: x[2], batch)
    with agent_here("ppo", "jumanji/Snake-v1", steps=32, eval={"episodes": 0}) as agent:
        policy = agent.policy
    assert policy.act(batch).tolist() == [0, 1, 2, 3]
    assert policy.act(one) == 2
    assert (policy.probabilities(one._replace(action_mask=np.zeros(4, bool))) > 0).all(), "a trapped snake must move"


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(jumanji.registered_environments() - {"Sokoban-v0"}))  # That one downloads.
def test_every_env_plays_at_random(name):
    vector_env, spec = jax_vector_env(f"jumanji/{name}", 2, AS_ONE if name in SEVERAL_REWARDS else ())
    rng = np.random.default_rng(0)
    for _ in range(250):
        step_envs(vector_env, spec.random_action(rng, vector_env.current))
    assert vector_env.finished or spec.max_steps is None or spec.max_steps > 250
    assert vector_env.steps > 100
