"""Several policies learn games whose answers are known."""

import numpy as np
import pytest

import snugrl
from tests.helpers import roles, team

pytestmark = pytest.mark.slow
COMMON = {"preset": "none", "envs": 8, "steps": 6000, "net.hidden": [16], "algo.lr": 0.01, "eval.episodes": 40}
ON_POLICY = {"algo.rollout_steps": 16, "algo.minibatches": 2}
REPLAY = {"algo.learning_starts": 100, "algo.updates_per_step": 0.125, "algo.batch_size": 32}
Q = REPLAY | {"algo.target_every": 10, "algo.epsilon_end": 0.2, "net.recurrent": "none", "algo.mixer_hidden": [8, 16]}
SETTINGS = {"ippo": ON_POLICY, "mappo": ON_POLICY, "pqn": ON_POLICY | {"algo.epsilon_end": 0.2}}
SETTINGS["masac"] = REPLAY | {"algo.entropy_coef": 0.002, "algo.lr": 0.003, "steps": 16_000, "net.hidden": [32, 32]}
DQN = {"name": "dqn", "lr": 0.01, "learning_starts": 100, "updates_per_step": 0.125, "target_every": 10}
SIDES = {"red": {}, "blue": {}}


def learned(algo, loop, env_args, **settings):
    given = COMMON | SETTINGS.get(algo, Q) | settings
    with snugrl.Agent(algo, roles(loop), env_args=env_args, **given) as agent:
        return agent.learn().policy, agent.metrics[-1]


def duel_actions(policy):
    return policy.act({"red_0": np.ones(2), "blue_0": np.ones(3)})


@pytest.mark.parametrize(
    ("algo", "loop", "policies"),
    [
        pytest.param("ippo", "fused", {"red": {}, "blue": {"algo": DQN}}, id="ppo against dqn"),
        ("qmix", "host", SIDES),
        pytest.param(
            "iql",
            "host",
            {"red": {"algo": {"name": "ppo", "lr": 0.01, "rollout_steps": 16}}, "blue": {}},
            id="iql against ppo",
        ),
        *((algo, "fused", "auto") for algo in ("ippo", "mappo", "iql")),
        *((algo, "fused", SIDES) for algo in ("vdn", "shaq", "pqn")),
    ],
)
def test_each_side_of_a_zero_sum_game_learns_its_best_reply(algo, loop, policies):
    policy, row = learned(algo, loop, {"size": 2}, policies=policies)
    assert duel_actions(policy) == {"red_0": 1, "blue_0": 1}
    assert (row["eval_return/red"], row["eval_return/blue"]) == (1, -1)


@pytest.mark.parametrize(("acts", "reply"), [(roles("mostly_first"), 2), ("random", 2)])
def test_a_learner_finds_the_best_reply_to_a_fixed_policy(acts, reply):
    policy, _ = learned("ippo", "fused", {}, policies={"red": {}, "blue": {"acts": acts}}, steps=16_000)
    assert duel_actions(policy)["red_0"] == reply


@pytest.mark.exhaustive
def test_a_speaker_and_a_listener_with_their_own_networks_learn_a_code():
    assert learned("mappo", "fused", {"rules": "signal"}, steps=12_000)[1]["eval_return"] == 1


@pytest.mark.parametrize(("algo", "best"), [("qmix", 8), ("transfqmix", 8), ("vdn", 7), ("pqn", 7)])
def test_one_mixer_over_separate_policies_solves_the_two_step_game_which_a_sum_cannot(algo, best):
    settings = COMMON | SETTINGS.get(algo, Q) | {"algo.epsilon_end": 1, "algo.lr_decay_to": 0.01, "steps": 12_000}
    env_args = {"rules": "twostep", "length": 2, "terminates": True}
    with snugrl.Agent(algo, team("fused"), env_args=env_args, policies="separate", **settings) as agent:
        assert agent.learn().metrics[-1]["eval_return"] == best


@pytest.mark.exhaustive
def test_masac_finds_the_equilibrium_at_which_each_action_depends_on_the_other():
    policy, _ = learned("masac", "fused", {"rules": "chorus"})
    actions = policy.act({"alto": np.ones(1), "bass": np.ones(2)})
    assert [actions["alto"][0], actions["bass"][0]] == pytest.approx([0.5, 0.5], abs=0.1)


@pytest.mark.parametrize(("fraction", "action"), [(0.3, 1), (1.0, 0)])
def test_a_shaped_reward_steers_learning_until_it_has_annealed_and_is_in_no_score(fraction, action):
    settings = {"reward_shaping": fraction, "algo.schedule_steps": 20_000, "steps": 10_000, "algo.entropy_coef": 0.3}
    policy, row = learned("ippo", "fused", {"rules": "lure"}, **settings)
    assert policy.act({"cook_0": np.ones(1)}) == {"cook_0": action}
    assert row["eval_return"] == action
    assert row["episode_return"] <= 1
