"""What the default settings learn on envs that no preset knows. Only sizes and rates are given, to save time."""

import numpy as np
import pytest

import snugrl
from tests.errors import raises
from tests.helpers import HERE

WAGER, CLIFF, PAIR, SALARIED = (
    f"{HERE / 'algorithms' / 'ordinary.py'}:{name}" for name in ("Wager", "Cliff", "Pair", "Salaried")
)
ROLLOUT = {"steps": 12_000, "algo.rollout_steps": 16, "algo.lr": 0.003}
REPLAY = {"steps": 3000, "envs": 4, "algo.learning_starts": 1000, "algo.batch_size": 64, "algo.lr": 0.003}
REPLAY |= {"algo.updates_per_step": 0.25}
SHORT = {"algo.sequence_length": 2, "algo.batch_size": 32}
QUICK = dict.fromkeys(("ppo", "a2c", "pg", "impala", "pqn", "ippo", "mappo"), ROLLOUT) | {
    "ppo": {"steps": 20_000, "algo.lr": 0.001},
    "r2d2": REPLAY | SHORT | {"algo.burn_in": 0, "algo.n_step": 1},
    "dreamer": REPLAY
    | SHORT
    | {"algo.horizon": 1, "steps": 1200, "algo.actor_lr": 1e-3, "algo.memory_size": 16, "algo.latents": 4},
    **dict.fromkeys(("iql", "vdn", "qmix"), REPLAY | SHORT | {"steps": 1200}),
}
CONTINUOUS = ("sac", "td3", "ddpg", "tqc")
slow = pytest.mark.slow


def train(algo, env, settings=None, **env_args):
    given = {"net.hidden": [32], "algo.lr_decay_to": 0.05, "eval.episodes": 0, **QUICK.get(algo, REPLAY)}
    env_args |= {"continuous": True} if algo in CONTINUOUS else {}
    return snugrl.train(algo, env, env_args=env_args, supervise=False, **given | (settings or {}))


def wagers(run, flags=2, shift=0):
    policy = snugrl.load(run.path)

    def wagered(flag, cash):
        policy.reset()
        return bool((np.ravel(policy.act(np.int32([flag, cash]) + shift))[0] > 0) == flag)

    return {wagered(flag, cash) for flag in range(flags) for cash in (10_000, 40_000)}


def drawn_unit(algo):
    """From a ten-millionth to ten million, and never near 1."""
    rng = np.random.default_rng(list(algo.encode()))
    return float(rng.choice([-1, 1]) * 10 ** (rng.choice([-1, 1]) * rng.uniform(3, 7)))


@slow
@pytest.mark.parametrize(
    "algo", ["ppo", "a2c", "pg", "impala", "dqn", "rainbow", "pqn", "r2d2", "sac", "td3", "dreamer"]
)
@pytest.mark.every_case
def test_the_best_action_is_learned_whatever_the_unit_and_sign_of_the_reward(algo):
    unit, easy = drawn_unit(algo), algo == "dreamer"  # Its model would need minutes to learn the flag and the odds.
    assert wagers(train(algo, WAGER, unit=unit, easy=easy), 1 if easy else 2) == {unit > 0}, unit


@slow
@pytest.mark.parametrize(
    "algo", ["tqc", "ppo", "a2c", "impala", "dqn", "rainbow", "pqn", "r2d2", "sac", "td3", "dreamer"]
)
@pytest.mark.parametrize("units", [{"shift": 1000}, {"unit": 1e-3}, {"unit": 1e3}], ids=str)
def test_the_best_action_is_learned_from_shifted_observations_and_scaled_rewards(algo, units):
    easy = algo == "dreamer"
    assert wagers(train(algo, WAGER, easy=easy, **units), 1 if easy else 2, units.get("shift", 0)) == {True}


@slow
@pytest.mark.parametrize("algo", ["qmix", "mappo"])
@pytest.mark.parametrize("units", [{"shift": 1000}, {"unit": 1e-3}, {"unit": 1e3}], ids=str)
def test_a_team_learns_from_shifted_observations_and_scaled_rewards(algo, units):
    assert matches(train(algo, PAIR, rules="partners", **units), units.get("shift", 0)) == {True}


@slow
@pytest.mark.parametrize("algo", ["qmix", "mappo"])
def test_a_team_learns_its_best_action_whatever_the_unit_and_sign_of_the_reward(algo):
    unit = drawn_unit(algo)
    assert matches(train(algo, PAIR, rules="partners", unit=unit)) == {unit > 0}, unit


@slow
@pytest.mark.parametrize(
    ("algo", "spike", "named"),
    [
        ("ppo", {"reward": -1e9}, "-1e+09 came in the reward"),
        ("ppo", {"obs": 10**9}, "1e+09 came in obs[0]"),
        ("dqn", {"reward": 1e9}, "1e+09 came in the reward"),
        ("sac", {"obs": 10**9}, "1e+09 came in obs[0]"),
    ],
)
def test_a_spike_is_named_once_and_learning_goes_on(algo, spike, named):
    run = train(algo, WAGER, {} if algo == "ppo" else {"envs": 1}, spike_at=30, **spike)
    assert wagers(run) == {True}
    (finding,) = snugrl.resume(run.path, steps=run.summary["steps"] + 100).summary["findings"]
    assert finding["kind"] == "spike"
    assert finding["source"] == "env"
    assert named in finding["message"]


@slow
def test_a_large_penalty_that_recurs_is_not_taken_for_a_spike():
    # Clipped, the penalty would leave the value above 0. At the very end the policy may have learned to avoid it.
    assert np.mean([row["value"] for row in train("ppo", CLIFF).metrics[-40:]]) < -20


@slow
@pytest.mark.parametrize("seed", range(3))
def test_ppo_avoids_an_action_that_pays_more_but_for_a_rare_disaster(seed):
    run = snugrl.train("ppo", CLIFF, steps=60_000, seed=seed, supervise=False, **{"eval.episodes": 0})
    assert snugrl.load(run.path).probabilities(np.ones(1, np.float32))[0] > 0.8


@slow
def test_ppo_commits_to_a_small_gain_beside_a_large_constant_reward():
    policy = snugrl.load(snugrl.train("ppo", SALARIED, steps=60_000, supervise=False, **{"eval.episodes": 0}).path)
    assert np.mean([policy.probabilities(cue)[cue] for cue in range(4)]) > 0.6


def matches(run, shift=0):
    """Whether the mouse plays what its coin shows."""
    policy = snugrl.load(run.path)

    def matched(coin):
        policy.reset()
        return policy.act(dict.fromkeys(("cat", "mouse"), np.float32([coin + shift])))["mouse"] == coin

    return {matched(0), matched(1)}


@slow
@pytest.mark.parametrize("algo", ["ippo", "mappo", "iql"])
def test_an_agent_does_not_learn_to_lose_for_a_rivals_gain(algo):
    assert matches(train(algo, PAIR, {"steps": 1500}, rules="rivals")) == {False}


@slow
def test_a_mixer_refuses_rivals_unless_their_sum_is_asked_for():
    with raises("rival_agents", "cat and mouse", "algo.team_reward=true"):
        train("vdn", PAIR, rules="rivals")
    with raises("rival_agents"):
        train("vdn", PAIR, rules="tag")
    assert matches(train("vdn", PAIR, {"algo.team_reward": True}, rules="rivals")) == {True}


@slow
@pytest.mark.parametrize("rules", ["turns", "noise"])
def test_partners_whose_rewards_differ_are_not_taken_for_rivals(rules):
    assert train("vdn", PAIR, rules=rules).summary["status"] == "finished"
