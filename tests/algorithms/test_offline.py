"""Learning from datasets: offline, beside a replay buffer, and from a clone."""

import pickle

import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest

import snugrl
from snugrl.algorithms.common.off_policy import Transitions
from snugrl.algorithms.offline_iql.offline_iql import expectile_loss
from snugrl.networks.actor_critic import Actor, Critics
from tests.datasets import collected, episode, from_episodes, goal_probe
from tests.errors import raises
from tests.goal_probes import Aim, Assorted
from tests.helpers import agent_here, hashes, rows, settings_of, train_here, train_spec_of

QUICK = {"net.hidden": [32], "algo.batch_size": 64, "algo.lr": 1e-2, "supervise": False}
OBS = np.linspace(-0.8, 0.8, 5, dtype=np.float32)[:, None]


def transitions(actions):
    action, valid = {"continuous": jnp.array(actions)}, jnp.array([True, True, False])
    return Transitions({}, action, jnp.zeros(3), jnp.zeros(3), {}, None, valid, None)


class Constant(Actor):
    def __init__(self, output):
        self.torso, self.output = None, output

    def __call__(self, obs):
        return self.output


class Linear(Critics):
    def __init__(self):
        self.torsos, self.outputs = [None], [None]

    def first(self):
        return lambda obs, action: (jnp.array([10.0, -30, 99]) + jnp.array([4, 2, 9]) * action.sum(-1))[None]


def algorithm(name, **algo):
    return train_spec_of(settings_of(name, "Pendulum-v1", data="any-v0", algo=algo)).algorithm


def test_the_expectile_loss_on_worked_numbers():
    assert expectile_loss(jnp.array([2.0, -2.0]), 0.75).tolist() == [3, 1]


def test_advantage_weights_on_worked_numbers():
    iql, advantage = algorithm("offline-iql", beta=2, max_weight=5), jnp.log(jnp.array([2.0, 10, 1]))
    loss = iql.actor_loss(Constant(jnp.zeros((3, 1))), transitions([[0.5], [1.0], [1.0]]), advantage)
    assert loss == pytest.approx((4 * 0.25 + 5 * 1) / 2)


def test_td3bc_weighs_the_q_value_by_its_size_and_takes_no_gradient_through_that():
    def loss(output):
        batch = transitions([[0.5, 0.5], [1.0, 0], [1.0, 1]])
        return algorithm("td3bc", q_weight=2).actor_loss(Constant(jnp.full((3, 2), output)), Linear(), batch)

    value, slope = jax.value_and_grad(loss)(0.0)
    assert value == pytest.approx(-2 / 20 * -10 + (0.25 + 0.5) / 2)
    assert slope == pytest.approx(-2 / 20 * (8 + 4) / 2 - 1)


@pytest.mark.parametrize(
    ("algo", "env", "settings", "says"),
    [
        ("bc", "CartPole-v1", {}, "Give data="),
        ("ppo", "CartPole-v1", {"data": "a-v0"}, "ppo takes none"),
        ("r2d2", "CartPole-v1", {"replay.her": True, "net.recurrent": "gru"}, "no hindsight replay"),
        ("bc", "CartPole-v1", {"data": "a-v0", "workers": 1}, "no use for workers"),
        ("td3bc", "Pendulum-v1", {"data": "a-v0", "algo.learning_starts": 5}, "algo.learning_starts"),
        ("sac", "none", {"data": "a-v0"}, "needs an env"),
    ],
)
def test_settings_that_cannot_work_are_refused(algo, env, settings, says):
    with pytest.raises(snugrl.InputError, match=says):
        settings_of(algo, env, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hides", "cell", "learns"), [(True, "gru", True), (True, "none", False), (False, "none", True)]
)
def test_bc_clones_every_kind_of_action_and_remembers_if_it_is_recurrent(hides, cell, learns):
    data, more = collected(Assorted(hides), 30, Assorted.teach), {"algo.burn_in": 4, "algo.sequence_length": 2}
    settings = {"data": data, "steps": 300, "env_args.hides": hides, "net.recurrent": cell, **more, **QUICK}
    run = snugrl.train("bc", goal_probe("Assorted"), **settings)
    assert (run.summary["eval_return"] == 4) == learns
    assert (rows(run.path)[-1]["accuracy"] > 0.95) == learns


@pytest.mark.slow
def test_bc_needs_no_env_and_its_held_out_loss_shows_overfitting():
    rng = np.random.default_rng(0)
    noise = ({"observations": rng.random((4, 2), np.float32), "actions": rng.integers(2, size=3)} for _ in range(10))
    data = from_episodes([episode(0, **each) for each in noise])
    run = snugrl.train("bc", data=data, steps=1500, **{"algo.held_out": 0.4}, **QUICK)
    last = rows(run.path)[-1]
    assert last["loss"] < 0.3
    assert last["held_out_loss"] > 1
    assert run.summary["eval_return"] is None
    assert pickle.loads(pickle.dumps(snugrl.load(run))).act(np.zeros(2)) in (0, 1)
    with raises("no_env", "env=CartPole-v1"):
        snugrl.evaluate(run, supervise=False)


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "improves"), [("offline-iql", True), ("td3bc", True), ("bc", False)])
def test_offline_rl_beats_the_random_play_that_it_learns_from(algo, improves):
    data = collected(Aim(), 400, lambda env: env.action_space.sample())
    with snugrl.Agent(algo, goal_probe("Aim"), data=data, steps=1500, **QUICK) as agent:
        assert (np.abs(agent.learn().policy.act(OBS) - OBS).max() < 0.35) == improves


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["sac", "bc", "td3bc", "offline-iql"])
def test_a_run_with_data_resumes_exactly(algo):
    settings = {"data": collected(Aim(), 20, Aim.teach), "net.hidden": [8], "algo.batch_size": 8, "supervise": False}
    settings |= {"algo.schedule_steps": 100} | (
        {"algo.learning_starts": 9, "replay.prioritized": True} if algo == "sac" else {}
    )
    half, whole = (snugrl.train(algo, goal_probe("Aim"), steps=steps, **settings) for steps in (51, 100))
    assert hashes(snugrl.resume(half, steps=100).summary) == hashes(whole.summary)


@pytest.mark.slow
def test_a_dataset_keeps_its_share_of_every_batch():
    class Counting(snugrl.algorithms.SAC):
        def update(self, state, windows, clock, key):
            state, errors, metrics = super().update(state, windows, clock, key)
            step = windows.rows.step
            return state, errors, metrics | {"taught": (step.obs["obs"][:, :, 0] > 50).any(0).sum() / 1.0}

    long = episode(77, 5000, observations=np.full((5001, 1), 77, np.float32), actions=np.zeros((5000, 1), np.float32))
    data = from_episodes([long], observation_space=Aim.observation_space, action_space=Aim.action_space)
    run = train_here(Counting, goal_probe("Aim"), data=data, steps=400, replay={"data_share": 0.25})
    assert {row["taught"] for row in rows(run.path) if "taught" in row} == {2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "algo"), [("bc", "sac"), ("bc", "ppo"), ("bc", "td3"), ("td3bc", "td3"), ("offline-iql", "sac")]
)
def test_a_successor_acts_as_the_clone_and_waits_for_its_critic(source, algo):
    clone = snugrl.train(source, goal_probe("Aim"), data=collected(Aim(), 100, Aim.teach), steps=600, **QUICK)
    own = {"algo.rollout_steps": 16, "envs": 2} if algo == "ppo" else {"algo.learning_starts": 20, "algo.batch_size": 8}
    with snugrl.Agent(algo, goal_probe("Aim"), init_from=clone, **own, **{"algo.critic_warmup": 100}) as agent:
        first = agent.policy.act(OBS)
        np.testing.assert_allclose(first, snugrl.load(clone).act(OBS), atol=0.1)
        actor = lambda: jax.tree.leaves(agent.state.weights[0])[0]  # noqa: E731
        before = actor()
        agent.learn(64)
        np.testing.assert_array_equal(actor(), before)
        agent.learn(128)
        assert (actor() != before).any()


@pytest.mark.slow
@pytest.mark.parametrize("env", [goal_probe("Assorted"), "gymnax/CartPole-v1"])
def test_minari_reads_what_record_writes_and_so_does_bc(env):
    run = train_here("ppo", env, steps=32)
    result = snugrl.record(run, "own/played-v0", episodes=3, supervise=False)
    dataset = minari.load_dataset("own/played-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (3, result["steps"])
    assert np.mean([each.rewards.sum() for each in dataset]) == pytest.approx(result["mean_return"])
    policy = snugrl.load(run)
    for each in dataset:
        assert (each.terminations | each.truncations).tolist() == [False] * (len(each) - 1) + [True]
        obs, masks = jax.tree.map(lambda x: x[:-1], (each.observations, (each.infos or {}).get("action_mask")))
        jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-5), policy.act(obs, masks), each.actions)
    assert snugrl.train("bc", env, data="own/played-v0", steps=5, **QUICK).summary["status"] == "finished"
    with raises("bad_output_file", "exists already"):
        snugrl.record(run, "own/played-v0", episodes=1, supervise=False)


@pytest.mark.slow
def test_an_env_that_the_dataset_is_not_of_is_refused():
    with raises("dataset_mismatch", "observations"):
        agent_here("dqn", "CartPole-v1", data=from_episodes([episode(0)]))
