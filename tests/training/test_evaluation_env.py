"""Evaluating on another env, videos of evaluations, and wrappers with arguments."""

from pathlib import Path

import gymnasium
import imageio_ffmpeg
import pytest

import snugrl
from tests.errors import raises
from tests.helpers import FUSED_IS_SLOW, LEVELS, agent_here, cli, contents, hashes, probe, small, steering, train_here
from tests.steering_envs import Levels


def level(result):
    return result["seeds"][0]["info"]["level"]


@pytest.mark.parametrize("loop", FUSED_IS_SLOW)
def test_evaluation_takes_its_own_arguments_and_training_does_not_change(loop):
    settings = {"steps": 200, "env_args": {"level": 2}}
    run = train_here("ppo", LEVELS[loop], **settings, eval={"env_args": {"level": 9}, "every": 100})
    assert (run.metrics[-1]["info/level"], level(run.summary)) == (2, 9)
    assert hashes(run.summary) == hashes(train_here("ppo", LEVELS[loop], **settings).summary)
    assert level(snugrl.evaluate(run)) == 9
    assert level(snugrl.evaluate(run, env_args={"level": 5})) == 5
    assert level(snugrl.evaluate(run, env=LEVELS["host" if loop == "fused" else "fused"])) == 1
    assert level(snugrl.resume(run, eval={"env_args": {"level": 4}}).summary) == 4


def test_an_agent_evaluates_on_a_name_a_function_or_a_live_env(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Hard-v0", gymnasium.envs.registration.EnvSpec("Hard-v0", lambda: Levels(8))
    )
    with agent_here("ppo", LEVELS["host"], env_args={"level": 2}) as agent:
        assert level(agent.evaluate(env_args={"level": 3})) == 3
        assert [level(agent.evaluate(env=lambda n=n: Levels(n))) for n in (4, 5)] == [4, 5]
        assert level(agent.evaluate(env=Levels(6))) == 6
        assert level(agent.evaluate(env="Hard-v0")) == 8
        assert level(agent.evaluate()) == 2
        assert agent.learn(50).evaluate(env=lambda: Levels(silent=None))["success_rate"] is None


def test_an_env_that_the_policy_cannot_play_is_refused_before_the_run_starts():
    for env in (steering("Wider"), LEVELS["fused"]):
        with raises("eval_env_mismatch"):
            train_here("ppo", LEVELS["host"], eval={"env": env}, out="run")
    assert not Path("run").exists()


@pytest.mark.slow
def test_workers_build_the_evaluations_env_and_its_secrets_stay_hidden():
    Path("other.py").write_text(
        Path(steering("").rstrip(":")).read_text() + "\ndef make(level, token):\n    return Levels(level)\n"
    )
    elsewhere = {"env": "other.py:make", "env_args": {"level": 9, "token": "hunter2-secret"}}
    run = snugrl.train("ppo", LEVELS["host"], **small("ppo", steps=100, eval=elsewhere), workers=2, out="run")
    assert level(run.summary) == 9
    assert [Path(name).name for name, data in contents("run").items() if b"hunter2" in data] == ["config.yaml"]
    assert level(cli("eval", "run", "env_args.level=3", "--json").json) == 3


@pytest.mark.slow
@pytest.mark.every_case
def test_each_evaluation_is_filmed():
    run = train_here("ppo", LEVELS["host"], steps=200, eval={"every": 100, "video": True})
    steps = [row["step"] for row in run.metrics if "eval_return" in row]
    videos = sorted((run.path / "videos").iterdir())
    assert [video.name for video in videos] == [f"seed-0-step-{step:09d}.mp4" for step in steps]
    assert 4 <= imageio_ffmpeg.count_frames_and_secs(videos[0])[0] <= 8
    assert hashes(run.summary) == hashes(train_here("ppo", LEVELS["host"], steps=200).summary)

    class Blind(Levels):
        def step(self, action):
            assert not self.render_mode, "no screen"
            return super().step(action)

    failing = train_here("ppo", Blind, steps=200, eval={"every": 100, "video": True})
    assert [each["kind"] for each in failing.summary["findings"]] == ["video", "video"]
    with raises("nothing_to_record"):
        train_here("ppo", probe("host"), eval={"video": True})


def test_a_wrapper_gets_its_arguments_wherever_the_env_is_built(monkeypatch):
    monkeypatch.setenv("FACTOR", "10")
    Path("wrap.py").write_text(
        "import gymnasium\ndef scaled(env, by, note=''):\n"
        "    return gymnasium.wrappers.TransformReward(env, lambda reward: int(by) * reward)\n"
    )
    wrappers = ["wrap.py:scaled('${env:FACTOR}', note='a.py:b')", "gymnasium.wrappers:TimeLimit(max_episode_steps=2)"]
    run = train_here("ppo", LEVELS["host"], steps=100, wrappers=wrappers)
    Path("wrap.py").unlink()
    assert run.summary["eval_return"] == snugrl.evaluate(run)["eval_return"] == 20
    assert snugrl.resume(run, steps=200).metrics[-1]["episode_return"] == 20
    with raises("env_build_failed", "stack"):
        train_here("ppo", LEVELS["host"], wrappers=["gymnasium.wrappers:FrameStackObservation(stack=4)"])
