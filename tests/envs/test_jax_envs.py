"""What all JAX envs with one agent share: time limits, the reset pool, batches of parameters and videos."""

import imageio_ffmpeg
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import snugrl
from snugrl.envs.adapters.registry import adapt_env
from snugrl.envs.vector.jax_vector import JaxVectorEnv
from snugrl.extend import ParamBatch
from tests.envs.jax_probes import LIMIT, Lottery
from tests.envs.vector_envs import jax_probe, jax_vector_env, rollout
from tests.errors import raises
from tests.helpers import hashes, train_here

LIBRARIES = ("Plain", "brax", "playground", "jumanji", "craftax")


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_time_limit_is_a_truncation_unless_the_episode_also_terminates_there(library, terminates):
    vector_env, spec = jax_vector_env(jax_probe(library), terminates=terminates)
    steps = rollout(vector_env, spec, 2 * LIMIT + 1)
    assert steps.reward[:, 0].tolist() == [1, 1, 1, 1, 0, 1, 1, 1, 1]
    assert np.flatnonzero(steps.last).tolist() == [3, 8]
    assert np.flatnonzero(steps.first).tolist() == [4]
    assert np.flatnonzero(steps.terminal).tolist() == ([3, 8] if terminates else [])


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("terminates", "value"), [(False, 5), (True, 2.5)])
def test_the_value_under_a_time_limit_is_learned(library, terminates, value):
    """With no clock to observe, V = 1 + 0.8 V, or 1 + 0.8 x 3/4 V if every fourth step terminates."""
    algo = {"gamma": 0.8, "gae_lambda": 0, "lr": 0.03, "lr_decay_to": 0.05, "rollout_steps": 10, "minibatches": 1}
    settings = {"preset": "none", "envs": 4, "steps": 4000, "net.hidden": [8], "eval.episodes": 0}
    with snugrl.Agent("ppo", jax_probe(library), env_args={"terminates": terminates}, algo=algo, **settings) as agent:
        obs = {"state": np.ones(1)} if library == "playground" else np.ones(1)
        assert agent.learn().policy.value(obs) == pytest.approx(value, abs=0.1)


@pytest.mark.parametrize("envs", [1, 16])
def test_each_state_of_the_reset_pool_starts_one_episode_and_none_is_favoured(envs):
    vector_env, spec = jax_vector_env(jax_probe("Lottery"), envs)
    steps = rollout(vector_env, spec, 4800 // envs)
    starts = np.sort(steps.obs["obs"][steps.first].ravel())
    assert len(np.unique(starts)) > max(500, len(starts) - 3)  # Two float32 draws may meet by chance.
    assert np.abs(starts - np.linspace(0, 1, len(starts))).max() < 1.63 / len(starts) ** 0.5  # Kolmogorov's 1% bound


def test_a_reset_is_computed_about_once_for_each_episode():
    calls = []

    class Counted(Lottery):
        def reset(self, key):
            jax.debug.callback(calls.append, jax.random.bits(key))
            return super().reset(key)

    env = adapt_env(Counted(), None, False)
    vector_env = JaxVectorEnv(env, 32)
    vector_env.start(0, "env")
    episodes = rollout(vector_env, env.spec, 100).first.sum()
    jax.effects_barrier()
    assert episodes < len(calls) < 1.3 * episodes


def test_a_snapshot_holds_the_pool_and_the_keys_in_a_state():
    for name in ("Lottery", "Plain"):
        vector_env, spec = jax_vector_env(jax_probe(name), 4)
        rollout(vector_env, spec, 7)
        saved = jax.tree.map(np.copy, vector_env.snapshot())
        rollout(vector_env, spec, 9)
        expected = jax.tree.map(np.copy, vector_env.snapshot())
        vector_env.restore(0, saved)
        rollout(vector_env, spec, 9)
        np.testing.assert_equal(vector_env.snapshot(), expected)


def returns_of(env, **env_args):
    vector_env, spec = jax_vector_env(env, 2, **env_args)
    rollout(vector_env, spec, 100)
    return {(episode.env, episode.total_reward) for episode in vector_env.finished}


def test_each_episode_of_each_env_draws_one_set_of_parameters_and_keeps_it():
    assert returns_of(jax_probe("randomised")) == {(env, total) for env in (0, 1) for total in (44, 48, 52)}


def test_a_batch_of_mjx_models_is_drawn_from_likewise():
    assert {total for _, total in returns_of(jax_probe("playground"), masses=[2, 5])} == {8, 20}


def test_a_batch_of_gymnax_parameters_is_drawn_from_likewise():
    import gymnax

    env, params = gymnax.make("CartPole-v1")
    batch = ParamBatch(jax.vmap(lambda limit: params.replace(max_steps_in_episode=limit))(jnp.array([2, 3])))
    adapted = adapt_env(env, batch, False)
    vector_env = JaxVectorEnv(adapted, 2)
    vector_env.start(0, "env")
    rollout(vector_env, adapted.spec, 50)
    assert {episode.length for episode in vector_env.finished} == {2, 3}
    assert adapted.spec.max_steps == 3, "evaluation would cut the longer episodes"


@pytest.mark.parametrize(
    "params", [{"a": np.ones(2), "b": np.ones(3)}, {"a": np.ones(2), "b": 1.0}, np.ones(0), [np.ones(2)] * 3]
)
def test_a_batch_without_a_row_for_each_set_is_refused(params):
    with raises("invalid_env", "ParamBatch"):
        ParamBatch(params)


def test_sets_of_parameters_with_different_action_spaces_are_refused():
    import gymnax

    env, params = gymnax.make("Pendulum-v1")
    batch = ParamBatch(jax.vmap(lambda torque: params.replace(max_torque=torque))(jnp.array([1.0, 2.0, 1.0])))
    with raises("invalid_env", "different action spaces"):
        adapt_env(env, batch, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env", "more"),
    [
        ("ppo", jax_probe("Lottery"), {"seeds": 2}),
        ("dqn", jax_probe("randomised"), {}),
        ("dqn", jax_probe("Plain"), {"replay.storage": "memory"}),
        ("sac", "playground/CartpoleBalance", {"env_args.episode_length": 20}),
        ("ppo", "jumanji/Snake-v1", {"eval.max_steps": 20}),
        ("ppo", "craftax/Craftax-Classic-Symbolic-v1", {"env_args.max_timesteps": 20}),
        ("sac", "dm_control/cartpole-swingup", {"env_args.time_limit": 0.3}),
    ],
)
def test_a_run_resumes_exactly(algo, env, more, rank_promotion):
    half, whole = (train_here(algo, env, steps=steps, **more) for steps in (101, 200))
    assert hashes(snugrl.resume(half, steps=200).summary) == hashes(whole.summary)


@pytest.mark.slow
def test_a_video_shows_what_the_env_renders():
    run = train_here("ppo", jax_probe("Plain"), steps=32, **{"eval.video": True})
    frames = list(imageio_ffmpeg.read_frames(str(next((run.path / "videos").iterdir()))))[1:]
    assert [np.frombuffer(frame, np.uint8).mean() for frame in frames] == pytest.approx([0, 50, 100, 150, 200], abs=3)
