"""A Policy's batches, values, log-probabilities and pickles, and `Run`."""

import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from mpe2 import simple_spread_v4

import snugrl
from tests.errors import raises
from tests.helpers import LEVELS, agent_here, hashes, probe, train_here

QUIET = {"eval": {"episodes": 0}}
OBS = np.random.default_rng(0).normal(size=(5, 4, 2)).astype(np.float32)


def policy_of(algo, env, steps=50, /, **settings):
    with agent_here(algo, env, **QUIET, **settings) as agent:
        return agent.learn(steps).policy


@pytest.fixture(scope="module")
def recurrent():
    return policy_of("ppo", LEVELS["host"], net={"recurrent": "gru"}, algo={"lr": 0.05})


def test_each_row_of_a_batch_has_its_own_memory_which_reset_clears(recurrent):
    def played(observations, resets):
        recurrent.reset()
        for time, obs in enumerate(observations):
            if time in resets:
                recurrent.reset(resets[time])
            yield recurrent.value(obs), recurrent.probabilities(obs), recurrent.act(obs)

    together = list(played(OBS, {2: [False, True, False, False], 3: [2], 4: []}))
    for row, resets in enumerate([{}, {2: None}, {3: None}, {}]):
        for batch, alone in zip(together, played(OBS[:, row], resets), strict=True):
            for many, one in zip(batch, alone, strict=True):
                np.testing.assert_allclose(many[row], one, atol=1e-5)
    assert abs(together[2][0][1] - list(played(OBS, {}))[2][0][1]) > 1e-3
    with raises("invalid_observation", "reset()"):
        recurrent.act(OBS[0, :2])
    with raises("invalid_argument", "4 rows"):
        recurrent.reset([True])


def test_a_pickle_goes_on_with_the_same_memory_and_random_stream(recurrent):
    recurrent.reset()
    recurrent.act(OBS[0])
    again = pickle.loads(pickle.dumps(recurrent))
    for obs in np.tile(OBS, (3, 1, 1)):
        assert again.value(obs).tolist() == recurrent.value(obs).tolist()
        assert again.act(obs, greedy=False).tolist() == recurrent.act(obs, greedy=False).tolist()


def test_a_pickle_holds_nothing_of_the_envs_settings():
    policy = policy_of("ppo", lambda token: gymnasium.make("CartPole-v1"), env_args={"token": "hunter2"})
    assert b"hunter2" not in pickle.dumps(policy)


def test_a_batch_of_dicts_with_masks_may_be_a_dict_of_arrays_or_a_list():
    policy = policy_of("dqn", probe("host"), env_args={"rules": "forbidden", "masked": True})
    obs = {"x": np.eye(4, dtype=np.float32)[:3], "action_mask": np.eye(3, dtype=np.int8)}
    listed = [{key: value[row] for key, value in obs.items()} for row in range(3)]
    assert policy.act(obs).tolist() == policy.act(listed).tolist() == [0, 1, 2]
    assert np.array_equal(np.isneginf(policy.q_values(obs)), np.eye(3) == 0)
    assert policy.value(obs).tolist() == np.diag(policy.q_values(obs)).tolist()
    assert policy.log_prob(obs, [0, 1, 0]).tolist() == [0, 0, -np.inf]
    with raises("invalid_observation", "3 rows"):
        policy.act(obs | {"action_mask": np.ones((2, 3))})
    with raises("invalid_action", "Discrete(3)"):
        policy.log_prob(listed[0], 7)


@pytest.mark.parametrize(("algo", "steps"), [("ppo", 4000), ("dqn", 1500)])
@pytest.mark.slow
@pytest.mark.every_case
def test_values_are_in_the_envs_units(algo, steps):
    own = {"gamma": 0.5, "lr": 0.02, "normalize_reward": True} | ({"target_every": 10} if algo == "dqn" else {})
    wrappers = [lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: 1000 * reward)]
    policy = policy_of(algo, probe("host"), steps, algo=own, wrappers=wrappers)
    assert policy.value([1.0]) == pytest.approx(2000, rel=0.05)


@pytest.mark.parametrize("algo", ["ppo", "sac", pytest.param("dreamer", marks=pytest.mark.slow)])
def test_a_continuous_density_is_that_of_the_samples_in_the_envs_units(algo):
    policy = policy_of(algo, "Pendulum-v1", 1, algo={} if algo == "dreamer" else {"log_std_init": -1})
    grid = np.linspace(-1, 0.5, 301)[:, None]
    mass = np.trapezoid(np.exp(policy.log_prob(np.ones((301, 3)), grid)), grid[:, 0])
    samples = policy.act(np.ones((4000, 3)), greedy=False)
    assert mass == pytest.approx(((samples > -1) & (samples < 0.5)).mean(), abs=0.03)
    policy.reset()
    with raises("not_in_policy", "q_values", "log_prob"):
        policy.q_values(np.ones(3))


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("algo", ["mappo", "qmix"])
def test_a_team_answers_by_agent(algo):
    env = simple_spread_v4.parallel_env()
    policy, (obs, _) = policy_of(algo, simple_spread_v4.parallel_env, 1), env.reset(seed=0)
    batch = {agent: np.stack([own, own]) for agent, own in obs.items()}
    chances = policy.probabilities(obs)
    log_probs = policy.log_prob(batch, {agent: np.array([0, 3]) for agent in obs})
    for agent in obs:
        assert np.exp(log_probs[agent]) == pytest.approx(chances[agent][[0, 3]], abs=1e-6)
    if algo == "mappo":
        with raises("invalid_observation", "world_state"):
            policy.value(obs)
        values = [policy.value(obs | {"world_state": scale * env.state()}) for scale in (1, 0)]
        assert values[0] != values[1]
    else:
        assert {agent: q.argmax() for agent, q in policy.q_values(obs).items()} == policy.act(obs)
    policy.reset()
    assert {agent: actions.shape for agent, actions in policy.act(batch).items()} == dict.fromkeys(obs, (2,))


def test_a_stored_run_opens_and_gives_a_dataframe():
    trained = train_here("ppo", LEVELS["host"], steps=200, seeds=2, log_every=100, out="run")
    run = snugrl.Run("run")
    assert (run.path, run.summary, run.metrics) == (trained.path, trained.summary, trained.metrics)
    table = run.dataframe()
    assert table["seed"].tolist() == [0, 0, 1, 1]
    assert table["eval_return"].isna().tolist() == [True, False, True, False]
    Path("run/summary.json").unlink()
    assert snugrl.Run("run").summary["status"] == "unfinished"
    with raises("not_a_run"):
        snugrl.Run("nowhere")


def test_train_with_resume_starts_a_run_goes_on_with_it_and_leaves_a_finished_one():
    def job(**settings):
        return train_here("ppo", LEVELS["host"], **settings, out="run", resume=True)

    first = job(steps=100).summary
    assert job(steps=100).summary["seeds"] == first["seeds"]
    assert hashes(job(steps=200).summary) == hashes(train_here("ppo", LEVELS["host"], steps=200).summary)
    with raises("folder_taken", "algo.lr"):
        job(steps=200, algo={"lr": 0.5})
    with raises("invalid_argument", "--out"):
        train_here("ppo", LEVELS["host"], resume=True)


def test_a_notebook_shows_an_error_as_its_message(capsys):
    InteractiveShell().run_cell("import snugrl; snugrl.train('ppo', 'CartPole-v1', gama=1)")
    assert capsys.readouterr().out.strip() == "InputError: gama is not a setting. Did you mean algo.gamma?"
