"""Users' subclasses of the built-in algorithms."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import snugrl
from snugrl import algorithms
from snugrl.algorithms.custom import complete_settings
from snugrl.algorithms.registry import ALGORITHMS, CLASS_NAMES
from snugrl.runs.folder import RunFolder
from tests.algorithms.batches import KEY, clock
from tests.datasets import collected, goal_probe
from tests.errors import raises
from tests.goal_probes import Aim
from tests.helpers import EXAMPLES, LEVELS, hashes, roles, settings_of, small, team, train_here, train_spec_of

SMOOTH = f"{EXAMPLES / 'own_loss.py'}:ZLossPPO"


def test_the_example_is_short_and_has_only_public_imports():
    lines = (EXAMPLES / "own_loss.py").read_text().splitlines()
    assert len(lines) < 25
    assert {line.split()[1] for line in lines if "import" in line} == {"jax", "snugrl.algorithms", "snugrl.extend"}


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnax/CartPole-v1"])
@pytest.mark.slow
@pytest.mark.every_case
def test_ppo_with_another_loss_term_keeps_the_defaults_and_resumes(env):
    settings = {"supervise": False, "algo": {"schedule_steps": 1000}, "eval": {"episodes": 0}, "log_every": 500}
    whole, plain = (snugrl.train(algo, env, steps=1000, **settings) for algo in (SMOOTH, "ppo"))
    own, parents = (RunFolder(run.path).read_settings().as_dict()["algo"] for run in (whole, plain))
    assert own == parents | {"name": SMOOTH, "extends": "ppo", "z_coef": 0.01}
    assert (own["epochs"], own["gamma"]) == (10, 0.995)
    assert whole.metrics[0]["z_loss"] == pytest.approx(np.log(2) ** 2, abs=0.02)
    assert hashes(whole.summary) != hashes(plain.summary)
    half = snugrl.train(SMOOTH, env, steps=500, **settings)
    assert hashes(snugrl.resume(half, steps=1000).summary) == hashes(whole.summary)
    policy = pickle.loads(pickle.dumps(snugrl.load(whole, trust_code=True)))
    assert policy.value([0, 0, 0, 0]) == snugrl.load(whole, trust_code=True).value([0, 0, 0, 0])


def case(name):
    marks = [pytest.mark.slow, pytest.mark.every_case] if name == "MASAC" else pytest.mark.slow  # It has two roles.
    return name if name in ("PPO", "DQN") else pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [case(name) for name in CLASS_NAMES])
def test_a_subclass_that_changes_nothing_gives_its_parents_weights(name):
    algo, parent = CLASS_NAMES[name], getattr(algorithms, name)
    env = "Pendulum-v1" if ALGORITHMS[algo].abilities.actions == "continuous" else LEVELS["host"]
    env = team("host") if ALGORITHMS[algo].abilities.multi_agent else env
    settings = small("ppo" if algo in ("a2c", "pg") else algo, steps=100, supervise=False, eval={"episodes": 0})
    if algo == "masac":
        env, settings["env_args"] = roles("host"), {"rules": "signal", "continuous": True}
    if ALGORITHMS[algo].abilities.offline:
        env, settings["data"] = goal_probe("Aim"), collected(Aim(), 20, lambda env: env.action_space.sample())
    runs = [snugrl.train(each, env, **settings) for each in (parent, type("Mine", (parent,), {}))]
    assert RunFolder(runs[0].path).read_settings().algo.name == algo
    assert hashes(runs[0].summary) == hashes(runs[1].summary)


HOOKS = [("PPO", "advantages"), ("DQN", "target"), ("DQN", "loss"), ("MAPPO", "loss"), ("IMPALA", "loss")]
HOOKS += [(name, hook) for name in ("SAC", "TD3") for hook in ("target", "critic_loss", "actor_loss")]
HOOKS += [("R2D2", "loss"), ("QMIX", "loss"), ("Dreamer", "actor_critic_loss")]


@pytest.mark.parametrize(("name", "hook"), HOOKS)
def test_an_update_calls_each_documented_method(name, hook):
    algo, calls = CLASS_NAMES[name], []
    env = "Pendulum-v1" if ALGORITHMS[algo].abilities.actions == "continuous" else LEVELS["host"]
    train_spec = train_spec_of(settings_of(algo, team("host") if name in ("MAPPO", "QMIX") else env, **small(algo)))
    algorithm, inner = train_spec.algorithm, getattr(train_spec.algorithm, hook)
    setattr(algorithm, hook, lambda *arguments: calls.append(1) or inner(*arguments))
    jax.eval_shape(
        lambda state, batch: algorithm.update(state, batch, clock(), KEY), train_spec.state, train_spec.batch
    )
    assert calls


def test_a_subclasss_own_defaults_come_before_the_presets_and_its_floats_take_schedules():
    class Mine(algorithms.PPO):
        defaults = {"net": {"hidden": [5]}}  # noqa: RUF012

        class Settings(algorithms.PPO.Settings):
            epochs: int = 4
            bonus: float = 1.0
            note: str = "linear(1,0,100)"

        def loss(self, *arguments):
            loss, metrics = super().loss(*arguments)
            return loss, metrics | {"bonus": self.settings.bonus}

    with snugrl.Agent(
        Mine, "CartPole-v1", steps=600, algo={"bonus": "steps(0:2,400:3)", "rollout_steps": 32}, out="run"
    ) as agent:
        assert [row["bonus"] for row in agent.learn().metrics] == [2, 3, 3]
    settings = RunFolder(snugrl.Run("run").path).read_settings()
    assert (settings.algo.epochs, settings.algo.gamma, settings.net.hidden) == (4, 0.995, (5,))
    with raises("unknown_setting", "algo.bonus"):
        snugrl.Agent(Mine, "CartPole-v1", algo={"bonsu": 1})


def test_settings_of_another_family_are_refused():
    class Mixed(algorithms.DQN):
        Settings = algorithms.PPO.Settings

    with raises("invalid_algorithm", "DQN.Settings"):
        train_here(Mixed, "CartPole-v1")


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("PPO", f"{EXAMPLES / 'own_env.py'}:Reach", {"net.encoder": f"{EXAMPLES / 'own_network.py'}:InEquinox"}),
        ("SHAQ", team("host"), {"algo.mixer": f"{EXAMPLES / 'own_mixer.py'}:Shapley"}),
        ("MAPPO", team("host"), {"net.recurrent": "gru"}),
    ],
)
def test_a_subclass_takes_a_users_networks_and_a_teams_hidden_state(name, env, settings):
    Path("sub.py").write_text(f"from snugrl.algorithms import {name}\nclass Mine({name}): pass")
    algo, mine = CLASS_NAMES[name], f"{Path('sub.py').resolve()}:Mine"
    train_spec = train_spec_of(settings_of(mine, env, **small(algo, **settings), **{"algo.extends": algo}))
    assert train_spec._traces(train_spec.hyperparameters)
    assert "algo.lr" in train_spec.hyperparameters.values


def test_an_act_that_takes_no_noise_turns_off_the_correlated_exploration_of_the_defaults():
    class Mine(algorithms.DQN):
        def act(self, weights, carry, step, clock, key, greedy):
            return super().act(weights, carry, step, clock, key, greedy)

    assert complete_settings(Mine, {"algo.name": "mine.py:Mine"})["algo.noise_correlation"] == 0
    assert "algo.noise_correlation" not in complete_settings(type("Same", (algorithms.DQN,), {}), {"algo.name": "a:b"})


def test_policies_under_one_mixer_use_a_subclasss_loss_and_refuse_its_update():
    class Loss(algorithms.VDN):
        def loss(self, *arguments):
            total, metrics = super().loss(*arguments)
            return total, metrics | {"mine": 7.0}

    class Update(algorithms.VDN):
        def update(self, *arguments):
            return super().update(*arguments)

    settings = small("vdn", steps=60, env_args={"rules": "signal"}, eval={"episodes": 0})
    with snugrl.Agent(Loss, roles("host"), **settings) as agent:
        row = agent.learn().metrics[-1]
    assert (row["mine/speaker"], row["mine/listener"]) == (7, 7)
    with pytest.raises(snugrl.SnugError, match="policies=shared"):
        snugrl.Agent(Update, roles("host"), **settings).learn()
