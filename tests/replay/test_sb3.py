"""`snugrl.sb3.ReplayBuffer` against Stable-Baselines3's own."""

import gymnasium
import numpy as np
import pytest
import stable_baselines3
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from snugrl.sb3 import ReplayBuffer
from tests.errors import raises
from tests.odd_envs import Film


def as_dict(env):
    space = gymnasium.spaces.Dict({"x": env.observation_space, "side": gymnasium.spaces.Discrete(2)})
    return gymnasium.wrappers.TransformObservation(env, lambda obs: {"x": obs, "side": int(obs[0] > 0)}, space)


def vector(make):
    return DummyVecEnv([make] * 2)


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=13)


def transitions(samples):
    parts = [leaf for part in samples for leaf in (part.values() if isinstance(part, dict) else [part])]
    parts = [part.numpy() for part in parts if part is not None]
    rounded = [np.round(part, 4) + 0.0 if part.dtype.kind == "f" else part for part in parts]
    dtypes_and_shapes = [(part.dtype, part.shape) for part in parts]
    return dtypes_and_shapes, {b"".join(part[row].tobytes() for part in rounded) for row in range(len(parts[0]))}


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("algo", "policy", "make", "theirs"),
    [
        ("DQN", "MlpPolicy", lambda: vector(cartpole), buffers.ReplayBuffer),
        ("DQN", "MultiInputPolicy", lambda: vector(lambda: as_dict(cartpole())), buffers.DictReplayBuffer),
        ("DQN", "CnnPolicy", lambda: VecFrameStack(vector(lambda: Film(shape=(40, 40, 1), noise=True)), 4), None),
        ("SAC", "MlpPolicy", lambda: VecNormalize(vector(lambda: gymnasium.make("Pendulum-v1"))), None),
    ],
    ids=["time limits", "dict", "stacked frames", "normalised"],
)
def test_the_adapter_stores_the_same_transitions_as_sb3s_buffer_and_trains(algo, policy, make, theirs):
    def model_with(buffer):
        options = {"buffer_size": 60, "learning_starts": 100, "batch_size": 8, "seed": 0, "device": "cpu"}
        return getattr(stable_baselines3, algo)(policy, make(), replay_buffer_class=buffer, **options).learn(96)

    def stored(model):
        return transitions(model.replay_buffer.sample(1500, model.get_vec_normalize_env()))

    ours = model_with(ReplayBuffer)
    expected = stored(model_with(theirs))
    assert stored(ours) == expected
    ours.save_replay_buffer("replay.pkl")
    ours.load_replay_buffer("replay.pkl")
    assert stored(ours) == expected
    if policy == "CnnPolicy":
        assert ours.replay_buffer.buffer.nbytes < 60 * 4 * 40 * 40
    assert ours.learn(16, reset_num_timesteps=False)._n_updates > 0


def test_n_step_returns_come_with_their_discounts():
    options = {"replay_buffer_class": ReplayBuffer, "learning_starts": 50, "device": "cpu"}
    model = stable_baselines3.DQN("MlpPolicy", cartpole(), replay_buffer_kwargs={"n_steps": 2, "gamma": 0.5}, **options)
    samples = model.learn(100).replay_buffer.sample(500)
    live = samples.dones == 0
    assert set(zip(samples.rewards[live].tolist(), samples.discounts[live].tolist(), strict=True)) == {
        (1.5, 0.25),
        (1, 0.5),
    }
    with raises("invalid_argument", "gamma"):
        stable_baselines3.DQN("MlpPolicy", cartpole(), replay_buffer_kwargs={"n_steps": 2}, **options)


def test_optimize_memory_usage_does_no_harm():
    model = stable_baselines3.DQN("MlpPolicy", cartpole(), replay_buffer_class=ReplayBuffer, optimize_memory_usage=True)
    with pytest.warns(UserWarning, match="last trajectory"):
        assert len(model.learn(120).learn(20).replay_buffer.buffer) == 140
