import numpy as np
import pytest

import snugrl
from snugrl.config.references import UserCode
from snugrl.envs.factory import build_env
from snugrl.envs.vector.base import step_envs
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.replay.frame_stacks import FrameStack
from snugrl.resources.probe import probe_env
from snugrl.system.heartbeat import Heartbeat
from tests.envs.vector_envs import learned_value, open_vector_env, steps_of
from tests.errors import raises
from tests.helpers import hashes, pool_of, settings_of, train_here


def play(vector_env, ticks, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(ticks):
        step_envs(vector_env, vector_env._spec.actions.random(rng, len(vector_env.current.last), None))
        yield vector_env.current.obs["obs"].tobytes(), float(vector_env.current.reward[0])


def start_vector_env(game="SpaceInvaders", **arguments):
    vector_env = pool_of(settings_of("dqn", f"ALE/{game}-v5", envs=1, env_args=arguments))
    vector_env.start(0, "env")
    return vector_env


def test_an_atari_episode_is_a_whole_game_with_its_raw_score():
    env = build_env(settings_of("dqn", "ale/spaceinvaders-v5"), UserCode(), 0)
    obs, info = env.reset(0)
    assert obs.shape == (4, 84, 84)
    assert obs.dtype == np.uint8
    assert env.spec(info).max_steps == 27_000
    lives, rewards, over, rng = set(), set(), False, np.random.default_rng(0)
    while not over:
        _, reward, over, _, info = env.step(int(rng.integers(6)))
        lives.add(info["lives"]), rewards.add(reward)
    assert lives >= {1, 2, 3}
    assert max(rewards) >= 5


def test_atari_actions_are_sticky_a_quarter_of_the_time():
    default, quarter, never = (
        list(play(start_vector_env(**arguments), 120))
        for arguments in ({}, {"repeat_action_probability": 0.25}, {"repeat_action_probability": 0.0})
    )
    assert default == quarter != never


@pytest.mark.slow
def test_a_fresh_atari_copy_goes_on_exactly_from_a_later_game():
    vector_env, fresh = start_vector_env("Breakout"), start_vector_env("Breakout")
    list(play(vector_env, 500))
    assert vector_env.finished
    assert fresh.restore(0, vector_env.snapshot()) == []
    assert list(play(fresh, 200, seed=1)) == list(play(vector_env, 200, seed=1))


@pytest.mark.slow
def test_threaded_atari_games_give_the_steps_of_sequential_ones():
    def rows(threaded):
        slow = pool_of(settings_of("dqn", "ALE/Breakout-v5", envs=3))
        for env in () if threaded else slow._envs:
            env.begin_step = None
        vector_env = InlineVectorEnv(slow._envs, slow._spec, Heartbeat())
        vector_env.start(0, "env")
        return list(play(vector_env, 300)), vector_env.finished

    together, episodes = rows(True)
    assert episodes
    assert (together, episodes) == rows(False)


def test_an_atari_frame_stack_is_detected_and_compresses():
    found = probe_env(settings_of("dqn", "ALE/Pong-v5"), UserCode(), 1, Heartbeat(), survey=True).survey()
    assert found.stacks == {"obs": FrameStack(1, 4)}
    assert found.packed["obs"] < found.raw["obs"] / 20


@pytest.mark.parametrize("key", ["episodic_life", "reward_clipping", "life_loss_info", "autoreset_mode"])
def test_an_atari_argument_that_would_change_the_score_is_refused(key):
    with raises("invalid_env_args", f"env_args.{key}"):
        start_vector_env(**{key: True})


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "env"), [("rainbow", "ALE/Pong-v5"), ("sac", "HalfCheetah-v5")])
@pytest.mark.exhaustive
def test_real_games_and_simulators_resume_exactly(algo, env):
    options = {"eval": {"max_steps": 20}}
    unbroken = train_here(algo, env, steps=300, **options)
    train_here(algo, env, steps=110, out="run", **options)
    resumed = snugrl.resume("run", steps=300).summary
    assert hashes(resumed) == hashes(unbroken.summary)
    assert resumed["findings"] == []


@pytest.mark.parametrize(("name", "sticky"), [("PongNoFrameskip-v4", 0), ("pongnoframeskip-v0", 0.25)])
def test_an_older_atari_id_plays_as_the_new_one_with_its_own_sticky_actions(name, sticky):
    def frames(env, **env_args):
        built = build_env(settings_of("dqn", env, env_args=env_args), UserCode(), 0)
        built.reset(0)
        return np.stack([built.step(2 + step % 2)[0] for step in range(30)])

    np.testing.assert_array_equal(frames(name), frames("ALE/Pong-v5", repeat_action_probability=sticky))


def test_an_atari_id_with_a_random_frame_skip_keeps_it_and_repeats():
    first, again = (steps_of("Pong-v4", 30, max_num_frames_per_episode=60, noop_max=0) for _ in range(2))
    assert first.obs["obs"].shape[2:] == (4, 84, 84)
    assert 15 < first.last.argmax() + 1 < 30
    np.testing.assert_array_equal(first.obs["obs"], again.obs["obs"])


def test_an_older_atari_id_under_its_module_stays_raw():
    with open_vector_env("ale_py:PongNoFrameskip-v4") as (_, spec):
        assert spec.obs["obs"].shape == (210, 160, 3)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_value_under_a_time_limit_is_learned():
    """With 1 a step and no clock to observe, V = 1 + 0.8 V."""
    env_args = {"max_num_frames_per_episode": 16, "noop_max": 0, "img_height": 4, "img_width": 4}
    assert learned_value("ALE/Breakout-v5", **env_args) == pytest.approx(5, abs=0.1)


class Seeds:
    """Notes the seeds that an emulator is given."""

    def __init__(self, game):
        self.game, self.given = game, []

    def __getattr__(self, name):
        return getattr(self.game, name)

    def reset(self, seed=None):
        self.given += [] if seed is None else [seed]
        return self.game.reset(seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("ticks", [75, 61, 100, 130])
def test_games_between_two_seeds_differ_and_resume_exactly(ticks, monkeypatch):
    monkeypatch.setattr("snugrl.envs.adapters.atari._STEPS_PER_SEED", 90)
    vector_env, fresh = (start_vector_env(max_num_frames_per_episode=120) for _ in range(2))
    atari = vector_env._envs[0]._env
    atari._game = seeds = Seeds(atari._game)
    list(play(vector_env, ticks))
    assert fresh.restore(0, vector_env.snapshot()) == []
    assert list(play(fresh, 150, seed=1)) == list(play(vector_env, 150, seed=1))
    assert len(vector_env.finished) >= 6
    assert 1 <= len(seeds.given) <= 3


@pytest.mark.slow
def test_under_the_classic_protocol_a_lost_life_ends_a_return_and_a_score_is_a_whole_game():
    vector_env = start_vector_env("Breakout", protocol="classic")
    step, ends, score = vector_env.current, [], 0
    for _, reward in play(vector_env, 2000):
        ends, score = ends + [bool(step.last[0])] * bool(step.terminal[0]), score + reward
        if vector_env.finished:
            break
    assert ends == [False] * 4 + [True]
    assert vector_env.finished[0].total_reward == score


@pytest.mark.slow
def test_a_protocol_stands_for_its_arguments_and_one_that_is_given_wins():
    def frames(**arguments):
        return list(play(start_vector_env(**arguments), 60))

    assert frames(protocol="classic") == frames(repeat_action_probability=0)
    assert frames(protocol="Machado", full_action_space=False) == frames(noop_max=0, use_fire_reset=False)
    assert start_vector_env(protocol="machado")._spec.actions.choices == (18,)
    with raises("invalid_env_args", "classic, machado"):
        start_vector_env(protocol="nature")
