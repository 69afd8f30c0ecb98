"""Each finding about learning on a planted fault, beside a healthy run that looks like it."""

import json
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import snugrl
from snugrl.envs.step import Episode
from snugrl.runs.events import Link
from snugrl.training.evaluation import Scores
from snugrl.training.learning_checks import LearningChecks
from tests.helpers import probe, settings_of, train_spec_of

slow = [pytest.mark.slow, pytest.mark.every_case]
RISING, FLAT = np.linspace(0, 10, 2000), np.random.default_rng(0).normal(size=2000)


def findings_of(
    returns, last_metrics=None, evaluation=None, algo="ppo", continuous=False, length=10, began=0, **settings
):
    """From 2,000 episodes over 20,000 steps, with the evidence stored and read back at each row."""
    settings = settings_of(algo, probe("host"), steps=20_000, env_args={"continuous": continuous}, **settings)
    spec, found, stored = train_spec_of(settings).spec, [], {}
    link = Link(lambda event: found.append(event.finding), None, lambda: False)
    for row, returns_of_row in enumerate(np.split(np.asarray(returns, float), 20)):
        checks = LearningChecks(settings, replace(spec, max_steps=10), link, 0, began + 1000 * row, stored)
        checks.count([Episode(1000 * row + 10 * n, 0, float(each), length) for n, each in enumerate(returns_of_row)])
        checks.check_metrics(1000 * (row + 1), {"value": 0.0, "entropy": 0.69} | ((row and last_metrics) or {}))
        stored = json.loads(json.dumps(vars(checks.evidence)))
    if evaluation:
        policy, random = (Scores(each, [], 0) for each in evaluation)
        checks.check_evaluation(20_000, policy, lambda: random)
    return [(each["kind"], each["message"]) for each in found]


@pytest.mark.parametrize(
    ("arguments", "kind", "evidence"),
    [
        ({"returns": 0 * FLAT}, "no_reward", "by step 10,000: No reward has been seen: every"),
        ({"returns": 0 * FLAT - 10, "algo": "dqn"}, "no_reward", "return of -10. Explore further"),
        ({"evaluation": ([1, 2, 3], [0, 1, 2])}, "no_better_than_random", "averages 2, and random actions 1."),
        ({"last_metrics": {"entropy": 0.001}}, "entropy_collapsed", "from 0.69 to 0.001"),
        ({"last_metrics": {"action_std": 0.001}, "continuous": True}, "entropy_collapsed", "from 1 to 0.001"),
        ({"last_metrics": {"action_saturation": 0.9}, "continuous": True}, "actions_at_bounds", "90% are"),
        ({"last_metrics": {"value": -3000}, "returns": RISING}, "values_diverging", "add up to about 50."),
    ],
)
def test_a_fault_is_reported_once_with_its_evidence(arguments, kind, evidence):
    ((found, message),) = findings_of(**{"returns": FLAT} | arguments)
    assert found == kind
    assert evidence in message


@pytest.mark.parametrize(
    "arguments",
    [
        {"returns": [0] * 900 + [1] + [0] * 1099},
        {"returns": 0 * FLAT + 1, "length": 3},
        {"evaluation": ([5, 6, 7], [0, 1, 2])},
        {"returns": RISING, "evaluation": ([1, 2, 3], [0, 1, 2])},
        {"returns": [-1e5, *FLAT[1:]], "evaluation": ([1, 1, 1], [1, 2, 2])},
        {"returns": RISING, "last_metrics": {"entropy": 0.001}},
        {"returns": [-2000, *RISING[1:]], "last_metrics": {"entropy": 0.001}},
        {"returns": RISING - 1e9 * (np.arange(2000) % 200 == 0), "last_metrics": {"entropy": 0.001}},
        {"returns": [1e9, *RISING[1:]], "last_metrics": {"entropy": 0.001}},
        {"returns": RISING, "last_metrics": {"action_saturation": 1.0}, "continuous": True},
        {"returns": RISING, "last_metrics": {"value": 900}},
        {"last_metrics": {"entropy": 0.001}, "init_from": "trained"},
        {"returns": 0 * FLAT + 10, "init_from": "trained"},
        {"returns": 0 * FLAT + 10, "last_metrics": {"entropy": 0.001}, "began": 5000},
        {"returns": RISING / 1e3, "last_metrics": {"value": 8, "entropy_coef": 0.2}},
    ],
)
def test_a_healthy_run_has_no_finding(arguments):
    assert findings_of(**{"returns": FLAT} | arguments) == []


class Planted(gymnasium.Env):
    """Episodes of 10 steps that show noise. `pays` gives the reward of an action."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, pays, continuous=False, shift=0):
        self.pays, self.shift, self.action_space = pays, shift, Box(-1, 1) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.normal(self.shift, size=2).astype(np.float32), {}

    def step(self, action):
        self.time += 1
        reward = {"nothing": 0.0, "noise": self.np_random.normal(), "action": float(np.ravel(action)[0])}[self.pays]
        return self.np_random.normal(self.shift, size=2).astype(np.float32), reward, False, self.time == 10, {}


UNSTABLE = {"algo.gamma": 1, "algo.double": False, "algo.target_every": 1, "net.layer_norm": False, "algo.lr": 0.03}
UNSTABLE |= {"algo.lr_decay_to": 1, "algo.n_step": 1, "algo.updates_per_step": 0.5, "algo.batch_size": 4}
UNSCALED = {"algo.normalize_obs": False, "envs": 8, "algo.updates_per_step": 0.125}


@pytest.mark.parametrize(
    ("algo", "env_args", "settings", "kinds"),
    [
        ("ppo", {"pays": "noise"}, {}, {"no_better_than_random"}),
        pytest.param("ppo", {"pays": "action"}, {}, set(), marks=slow),
        pytest.param("ppo", {"pays": "nothing"}, {}, {"no_reward"}, marks=slow),
        pytest.param("ppo", {"pays": "noise"}, {"algo.lr": 1, "eval.episodes": 0}, {"entropy_collapsed"}, marks=slow),
        pytest.param("dqn", {"pays": "noise"}, UNSTABLE | {"eval.episodes": 0}, {"values_diverging"}, marks=slow),
        pytest.param(
            "td3",
            {"pays": "noise", "continuous": True, "shift": 10_000},
            UNSCALED | {"eval.episodes": 0},
            {"actions_at_bounds"},
            marks=slow,
        ),
    ],
)
def test_a_run_reports_what_was_planted(algo, env_args, settings, kinds):
    given = {"steps": 12_000, "net.hidden": [16], "supervise": False} | settings
    run = snugrl.train(algo, Planted, env_args=env_args, **given)
    assert {each["kind"] for each in run.summary["findings"]} == kinds
