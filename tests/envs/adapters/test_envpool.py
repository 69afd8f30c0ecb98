"""EnvPool. Importing it takes seconds, so these are slow."""

import numpy as np
import pytest

import snugrl
from snugrl.envs.adapters.registry import canonical_name
from tests.envs.vector_envs import open_vector_env, rollout
from tests.errors import raises
from tests.helpers import hashes, train_here

pytestmark = [pytest.mark.slow, pytest.mark.every_case]


def test_a_time_limit_is_a_truncation_and_a_fall_is_a_termination():
    with open_vector_env("envpool/cartpole-v1", range(2), max_episode_steps=4) as (envs, spec):
        steps = rollout(envs, spec, 9)
    assert spec.max_steps == 4
    assert steps.reward[:, 0].tolist() == [1, 1, 1, 1, 0, 1, 1, 1, 1]
    assert np.flatnonzero(steps.last[:, 0]).tolist() == [3, 8]
    assert not steps.terminal.any()
    assert [episode.info for episode in envs.finished] == [None] * 4
    with open_vector_env("envpool/CartPole-v1", range(2)) as (envs, spec):
        steps = rollout(envs, spec, 30)
    assert steps.terminal.any()
    assert (abs(steps.obs["obs"][steps.terminal][:, 2]) > 0.2).all()


def test_only_its_atari_games_get_the_presets_of_atari():
    assert canonical_name("envpool/SpaceInvaders-v5") == "ale/spaceinvaders-v5"
    assert canonical_name("envpool/Ant-v5") == "envpool/ant-v5"


def test_an_env_with_no_time_limit_declares_none():
    with open_vector_env("envpool/CliffWalking-v0") as (_, spec):
        assert spec.max_steps is None


def test_a_wrapped_pool_is_refused_as_a_bare_one_is():
    def pool(num_envs):
        import envpool
        from gymnasium.vector import VectorWrapper

        return VectorWrapper(envpool.make("Breakout-v5", "gymnasium", num_envs=num_envs, reward_clip=True))

    with raises("invalid_env_args", "reward_clip"):
        snugrl.check(pool, supervise=False)


def test_episodes_follow_the_seed():
    with open_vector_env("envpool/CartPole-v1", range(2)) as (envs, _):
        firsts = [envs.start(seed, "env") or envs.current.obs["obs"].tolist() for seed in (1, 2, 1)]
    assert firsts[0] == firsts[2] != firsts[1]
    assert firsts[0][0] != firsts[0][1]


def test_the_value_under_a_time_limit_is_learned():
    """No pole falls within 4 steps, and with no clock to observe, V = 1 + 0.8 V."""
    algo = {"gamma": 0.8, "gae_lambda": 0, "lr": 0.03, "lr_decay_to": 0.05, "rollout_steps": 10, "minibatches": 1}
    settings = {"preset": "none", "envs": 4, "steps": 4000, "net.hidden": [8], "eval.episodes": 0}
    with snugrl.Agent("ppo", "envpool/CartPole-v1", env_args={"max_episode_steps": 4}, algo=algo, **settings) as agent:
        assert agent.learn().policy.value(np.zeros(4)) == pytest.approx(5, abs=0.1)


def test_a_pool_of_the_users_own_trains_as_the_named_one():
    def pool(num_envs):
        import envpool

        return envpool.make("CartPole-v1", "gymnasium", num_envs=num_envs, seed=7)

    assert hashes(train_here("ppo", pool, steps=64).summary) == hashes(
        train_here("ppo", "envpool/CartPole-v1", steps=64).summary
    )


@pytest.mark.parametrize(
    ("env", "env_args", "code"),
    [
        ("Pong-v5", {"episodic_life": True}, "invalid_env_args"),
        ("CartPole-v1", {"batch_size": 1}, "invalid_env_args"),
        ("TicTacToe-v1", {}, "invalid_env"),
        ("CartPol-v1", {}, "unknown_env"),
    ],
)
def test_what_would_spoil_a_run_is_refused(env, env_args, code):
    with raises(code), open_vector_env(f"envpool/{env}", range(2), **env_args):
        pass
