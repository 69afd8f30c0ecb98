"""The DeepMind Control Suite."""

import numpy as np
import pytest

from snugrl.envs.adapters.dm_control import DmControlAdapter
from tests.envs.vector_envs import learned_value, open_vector_env, rollout, steps_of
from tests.errors import raises
from tests.helpers import cli

CARTPOLE = "dm_control/cartpole-swingup"


def test_a_time_limit_is_a_truncation_and_repeated_actions_add_up_their_rewards():
    single = steps_of("dm_control/cartpole-balance", 5, time_limit=0.05)
    with open_vector_env("dm_control/cartpole-balance", time_limit=0.05, action_repeat=2) as (vector_env, spec):
        repeated = rollout(vector_env, spec, 3)
    assert spec.max_steps == 3
    assert repeated.last.ravel().tolist() == [False, False, True]
    assert not repeated.terminal.any()
    np.testing.assert_allclose(repeated.reward.ravel(), np.add.reduceat(single.reward.ravel(), [0, 2, 4]), rtol=1e-6)
    np.testing.assert_array_equal(repeated.obs["obs.position"][-1], single.obs["obs.position"][-1])


def test_episodes_differ_and_each_is_replayed_from_its_seed():
    with open_vector_env(CARTPOLE, time_limit=0.03) as (vector_env, spec):
        steps = rollout(vector_env, spec, 9)
        saved = vector_env.snapshot()
    assert len(np.unique(steps.obs["obs.position"][steps.first], axis=0)) == 2
    with open_vector_env(CARTPOLE, time_limit=0.03) as (fresh, _):
        assert fresh.restore(0, saved) == []


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_value_under_a_time_limit_is_learned():
    """With 1 a step and no clock to observe, V = 1 + 0.8 V."""
    assert learned_value("dm_control/cartpole-balance", time_limit=0.04) == pytest.approx(5, abs=0.1)


def test_an_unknown_task_gets_the_nearest():
    with raises("unknown_env", "cartpole-swingup"), open_vector_env("dm_control/cartpole_swingup"):
        pass


def test_shimmys_ids_stay_with_gymnasium():
    assert DmControlAdapter().builder(f"{CARTPOLE}-v0", None) is None


@pytest.mark.slow
@pytest.mark.exhaustive
def test_pixels_come_as_a_stack_of_images_that_repeat_from_the_seed(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.delenv("PYOPENGL_PLATFORM", raising=False)  # Importing dm_control here may have set it.
    result = cli("check", CARTPOLE, "env_args.pixels=true", "env_args.size=32", "--json").json
    assert result["spaces"]["obs"] == "uint8 (3, 32, 32, 3): image, stacked, channels last"
    assert result["repeats"]
