"""Envs that are vector envs themselves."""

from contextlib import contextmanager

import gymnasium
import imageio_ffmpeg
import jax
import numpy as np
import pytest

import snugrl
from snugrl.config.references import UserCode
from snugrl.envs.step import step_columns
from snugrl.envs.vector.base import step_envs
from snugrl.envs.vector.env_calls import open_envs
from snugrl.envs.vector.journal import EnvCall
from snugrl.envs.vector.native import vector_env_over
from snugrl.runs.folder import RunFolder
from snugrl.system.heartbeat import Heartbeat
from snugrl.training.row_queue import RowQueue
from tests.envs import vector_probes
from tests.envs.vector_envs import open_vector_env, rollout
from tests.envs.vector_probes import MODES
from tests.errors import raises
from tests.helpers import HERE, agent_here, hashes, settings_of, train_here, train_spec_of

ENVS = 5


def vector(name):
    return f"{HERE / 'envs' / 'vector_probes.py'}:{name}"


def scripted(weights, carry, step):
    """A policy with a memory, which is its steps in the episode. Env 0 hurries, and the others differ."""
    age = np.where(np.asarray(step.first), 0, age_of(carry))
    scores = np.sin((1 + np.arange(3))[None] * (age + 3 * np.arange(len(age)))[:, None]) + 2
    scores[0] = [1, 2, 3]
    action = (scores * np.asarray(step.legal)).argmax(1)
    after = jax.tree.map(lambda x: np.broadcast_to(age[:, None] + 1, x.shape), carry)
    return after, {"discrete": action[:, None].astype(np.int32)}, {}


def age_of(carry):
    return jax.tree.leaves(carry)[0][:, 0]


@contextmanager
def training_envs(env, **env_args):
    """The vector env that the host loop steps, and the `act` that it calls."""
    settings = settings_of("ppo", vector(env), envs=ENVS, env_args=env_args, net={"recurrent": "gru", "hidden": [2]})
    train_spec = train_spec_of(settings)
    with open_envs(settings, UserCode(), range(ENVS), Heartbeat()) as built:
        envs = vector_env_over(built, train_spec.spec, Heartbeat(), ENVS)
        envs = RowQueue(envs, train_spec, scripted) if getattr(envs, "resets_at_once", False) else envs
        envs.start(0, "env")
        yield envs, getattr(envs, "act", scripted), jax.tree.map(lambda x: np.zeros(x.shape), train_spec.carry)


def learned_from(env, ticks=60, **env_args):
    """Each env's rows as the buffer gets them, without padding. Then the episodes, the steps and the padding."""
    rows, padding = [[] for _ in range(ENVS)], 0
    with training_envs(env, **env_args) as (envs, act, carry):
        for _ in range(ticks):
            step = envs.current
            after, action, _ = act(None, carry, step)
            assert np.take_along_axis(step.legal, action["discrete"], 1).all()
            padding += np.count_nonzero(step.first & step.last)
            for index in np.flatnonzero(~(step.first & step.last)):
                row = {name: column[index].tolist() for name, column in step_columns(step).items()}
                row |= {} if step.last[index] else {"action": action["discrete"][index, 0]}
                rows[index].append(row | ({} if step.first[index] else {"carry": age_of(carry)[index]}))
            carry = after
            envs.step_async(action)
            envs.step_wait()
        return rows, envs.finished, envs.steps - np.count_nonzero(~envs.current.first), padding


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("env", "more"),
    [
        ("Races", {}),
        ("wrapped_sync", {}),
        ("Foreign", {"library": "jax.numpy"}),
        pytest.param("Foreign", {"library": "torch"}, marks=pytest.mark.slow),
    ],
)
def test_a_vector_env_gives_the_learner_the_transitions_of_the_single_one(env, more, mode):
    expected, expected_episodes, _, _ = learned_from("Race")
    ends = {(row["last"], row["terminal"]) for rows in expected for row in rows}
    assert ends == {(False, False), (True, False), (True, True)}
    found, episodes, steps, _ = learned_from(env, mode=mode, **more)
    for index in range(ENVS):
        assert len(found[index]) >= 45
        assert found[index] == expected[index][: len(found[index])]
        own, single = ([each[1:] for each in both if each.env == index][:9] for both in (episodes, expected_episodes))
        assert own == single
    assert steps == sum(not row["first"] for rows in found for row in rows)


@pytest.mark.parametrize("mode", MODES[1:])
def test_episodes_of_very_unlike_lengths_stay_whole_and_cost_little_padding(mode):
    lengths = [1, 3, 10, 300, 10]
    rows, _, _, padding = learned_from("Wages", 1000, mode=mode, lengths=lengths)
    for own, length in zip(rows, lengths, strict=True):
        starts, ends = (np.flatnonzero([row[flag] for row in own]) for flag in ("first", "last"))
        assert len(ends) >= 3
        assert (ends - starts[: len(ends)] == length).all()
        assert (starts[1:] == ends[: len(starts) - 1] + 1).all()
    assert padding < 0.05 * 1000 * ENVS


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize(("terminates", "value"), [(False, 5), (True, 2.5)])
def test_the_value_under_a_time_limit_is_learned(mode, algo, terminates, value):
    """With no clock to observe, V = 1 + 0.8 V, or 1 + 0.8 x 3/4 V if every fourth step terminates."""
    own = {"gae_lambda": 0, "rollout_steps": 10, "minibatches": 1}
    own = own if algo == "ppo" else {"target_every": 20, "learning_starts": 100, "batch_size": 128}
    settings = {"preset": "none", "envs": 4, "steps": 4000, "net.hidden": [8], "eval.episodes": 0}
    settings |= {"algo": own | {"gamma": 0.8, "lr": 0.03, "lr_decay_to": 0.02}}
    env_args = {"terminates": terminates, "mode": mode}
    with snugrl.Agent(algo, vector("Wages"), env_args=env_args, **settings) as agent:
        found = agent.learn().policy.value(np.ones(2), mask=[0, 1, 1])
    # The Huber loss of DQN leans toward the commoner target.
    assert found == pytest.approx(value, abs=0.7 if algo == "dqn" and terminates else 0.1)


@pytest.mark.parametrize(
    ("env_args", "code"),
    [
        ({"declared": "none"}, "autoreset_mode"),
        ({"mode": "SameStep", "declared": "NextStep"}, "autoreset_mode"),
        ({"mode": "NextStep", "declared": "SameStep"}, "missing_final_obs"),
        ({"mode": "SameStep", "gives_final": False}, "missing_final_obs"),
    ],
)
def test_an_env_that_resets_otherwise_than_it_says_is_refused(env_args, code):
    with raises(code):
        learned_from("Races", **env_args)


def test_a_reset_that_ignores_its_mask_is_refused():
    with raises("autoreset_mode", "outside the mask"):
        learned_from("ResetsAll", mode="Disabled")


@pytest.mark.parametrize("kind", ["SyncVectorEnv", pytest.param("AsyncVectorEnv", marks=pytest.mark.slow)])
def test_a_snapshot_keeps_the_state_of_each_single_env_inside(kind):
    with training_envs("counting", kind=kind) as (envs, act, carry):
        for _ in range(40):
            carry, action, _ = act(None, carry, envs.current)
            step_envs(envs, action)
        saved, states = envs.snapshot(), envs.call(EnvCall("state_dict", (), {}))
    assert len({state["steps"] for state in states}) > 1
    with training_envs("counting", kind=kind) as (fresh, _, _):
        fresh.restore(0, saved)
        assert fresh.call(EnvCall("state_dict", (), {})) == states


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_smaller_vector_env_evaluates_a_run_of_single_envs():
    evaluation = {"env": vector("three"), "episodes": 5}
    assert train_here("ppo", vector("Race"), envs=4, steps=64, eval=evaluation).summary["eval_return"] > 0


def test_an_env_that_ignores_num_envs_is_refused():
    with raises("vector_env_size", "num_envs=1"), open_vector_env(vector("ignores_its_size")):
        pass


def test_an_id_with_no_single_form_is_built_at_the_size_asked_for(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Races-v0", vector_entry_point=vector_probes.Races)
    monkeypatch.setitem(gymnasium.registry, "Races-v0", spec)
    with open_vector_env("Races-v0", range(4)) as (envs, _):
        assert envs.current.obs["obs"].shape == (4, 2)


def test_a_batch_of_dict_and_box_actions_equals_its_rows():
    box = gymnasium.spaces.Box(-2, 4, (2, 1))
    with open_vector_env("CartPole-v1") as (_, spec):
        space = snugrl.envs.spaces.read_space(gymnasium.spaces.Dict(a=box, b=gymnasium.spaces.Discrete(3, start=1)), "")
        layout = type(spec.actions)(space)
    action = layout.random(np.random.default_rng(0), 4, None)
    rows = jax.tree.map(lambda *each: np.stack(each), *layout.for_envs(action))
    jax.tree.map(np.testing.assert_array_equal, layout.for_batch(action), rows)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_sync_vector_env_trains_and_resumes_as_its_single_envs_do(mode):
    half = train_here("ppo", vector("cartpoles"), env_args={"mode": mode}, steps=101)
    resumed = snugrl.resume(half, steps=200).summary
    assert hashes(resumed) == hashes(train_here("ppo", "CartPole-v1", steps=200).summary)
    assert resumed["findings"] == []


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "mode"), [("r2d2", "SameStep"), ("ppo", "NextStep"), ("impala", "Disabled")])
def test_a_resume_restarts_the_episodes_and_keeps_the_rest(algo, mode):
    with agent_here(algo, vector("Wages"), env_args={"mode": mode, "lengths": [7, 50]}, steps=400) as agent:
        assert any("a resume restarts them" in note for note in agent.plan.notes)
        agent.learn(100).call_envs("set_level", 3)
        steps, calls = agent.steps, agent.call_envs("calls")
        agent.save("run")
    with snugrl.Agent.load("run") as agent:
        assert agent.steps == steps
        assert agent.call_envs("calls") == calls
        assert agent.call_envs("level") == [3]
        assert agent.learn().steps >= 400
        assert agent.evaluate(episodes=2)["seeds"][0]["returns"] == [7, 50]


@pytest.mark.slow
def test_an_env_of_a_fixed_size_sets_envs_and_evaluates_films_and_checks():
    settings = {"preset": "none", "net.hidden": [8], "steps": 64, "algo.rollout_steps": 16, "supervise": False}
    run = snugrl.train("ppo", vector("three"), eval={"episodes": 4, "every": 32}, **settings)
    assert RunFolder(run.path).read_settings().envs == 3
    assert len(snugrl.evaluate(run, episodes=2, supervise=False)["seeds"][0]["returns"]) == 2
    assert snugrl.check(vector("three"), supervise=False)["ok"]
    with raises("vector_env_size", "envs=3"):
        snugrl.train("ppo", vector("three"), envs=2, **settings)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_video_shows_the_first_env():
    run = train_here("ppo", vector("Races"), steps=32, **{"eval.video": True})
    frames = list(imageio_ffmpeg.read_frames(str(next((run.path / "videos").iterdir()))))[1:]
    assert [np.frombuffer(frame, np.uint8).mean() for frame in frames[:4]] == pytest.approx([0, 50, 100, 150], abs=3)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["Disabled", "NextStep"])
def test_a_live_vector_env_is_lent_to_evaluation_and_gets_its_state_back(mode):
    env = vector_probes.Wages(2, mode)
    with agent_here("ppo", env, steps=200) as agent:
        calls = agent.learn(50).call_envs("calls")
        assert agent.evaluate(episodes=3)["eval_return"] == 4
        assert [env.calls] == calls
        assert agent.learn().steps >= 200
    with raises("live_env", "eval.env"):
        agent_here("ppo", env, **{"eval.every": 50})


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", MODES)
def test_an_async_vector_env_gives_masks_and_calls_by_method(mode):
    with agent_here("ppo", vector("asynchronous"), env_args={"mode": mode}, steps=100) as agent:
        assert len(agent.learn().call_envs("where")) == 2
        assert agent.evaluate(episodes=2)["eval_return"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_nan_reward_ends_the_run_with_the_steps_before_it_saved(mode):
    with pytest.raises(snugrl.errors.FaultError, match="NaN or infinity in its reward"):
        train_here("dqn", vector("Wages"), env_args={"mode": mode, "fails_at": 41}, steps=200, out="run")
    resumed = snugrl.resume("run")  # The env has counted the call that failed, and goes on after it.
    assert resumed.summary["status"] == "finished"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_workers_are_refused():
    with raises("vector_env_in_workers", "workers=0"):
        snugrl.train("ppo", vector("Races"), workers=2)


def test_envs_beyond_those_asked_for_are_not_shown_or_counted():
    with open_vector_env(vector("Wages"), range(2), num_envs=3) as (envs, spec):
        ones = spec.zero_action(2) | {"discrete": np.ones((2, 1), np.int32)}
        steps = rollout(envs, spec, 4, ones)
    assert steps.last.shape == (4, 2)
    assert envs.steps == 8
    assert [episode.env for episode in envs.finished] == [0, 1]
