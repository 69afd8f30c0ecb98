"""Runs with several policies, as a user meets them: resumed, loaded, reused and played against each other."""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import snugrl
from snugrl.errors import InputError
from tests.helpers import agent_here, cli, hashes, roles, rows, small, train_here, words
from tests.policy_probes import SADDLE

slow = pytest.mark.slow
OBS = {"red_0": np.ones(2), "blue_0": np.ones(3)}
DQN = {"algo": {"name": "dqn", "learning_starts": 20, "batch_size": 4}, "replay": {"capacity": 60, "prioritized": True}}


def always(state, action):
    bias = state.weights.net.policy.logits.bias
    return jax.tree.map(lambda x: 99.0 * (jnp.arange(len(x)) == action) if x is bias else x, state)


@pytest.fixture(scope="module")
def duels(tmp_path_factory):
    """Two runs whose actions are known: red 0 and blue 1, then red 2 and blue 0."""
    folder = tmp_path_factory.mktemp("duels")
    with agent_here("ippo", roles("host"), steps=32) as agent:
        agent.learn()
        start = agent.state
        for name, actions in (("first", (0, 1)), ("second", (2, 0))):
            agent.state = {
                side: always(start[side], action) for side, action in zip(("red", "blue"), actions, strict=True)
            }
            agent.save(folder / name)
    return folder / "first", folder / "second"


def test_returns_are_by_agent_and_by_policy_wherever_scores_are():
    episodes = []

    class Listener(snugrl.Callback):
        def on_episode(self, agent, episode):
            episodes.append(episode)

    policies = {"red": {}, "blue": {"acts": roles("first")}}
    run = train_here(
        "ippo", roles("fused"), policies=policies, steps=64, log_episodes=True, callbacks=[Listener()], out="run"
    )
    logged = [json.loads(line) for line in Path("run/episodes.jsonl").read_text().splitlines()]
    assert {row["returns/red_0"] for row in logged} == set(SADDLE[:, 0].tolist())
    assert [{"red_0": row["returns/red_0"], "blue_0": -row["returns/red_0"]} for row in logged] == [
        each["returns"] for each in episodes
    ]
    first = run.metrics[0]
    assert first["episode_return/red"] == pytest.approx(
        np.mean([row["returns/red_0"] for row in logged if row["step"] <= first["step"]])
    )
    assert first["episode_return/blue"] == -first["episode_return/red"]
    payoff = float(SADDLE[snugrl.load("run", policy="red").act(OBS)["red_0"], 0])
    assert run.summary["returns"] == {"red_0": payoff, "blue_0": -payoff}
    assert run.summary["policy_returns"] == {"red": payoff, "blue": -payoff}
    assert f"(red {payoff:.3g}, blue {-payoff:.3g})" in Path("run/report.html").read_text()
    assert json.loads(Path("run/plan.json").read_text())["spaces"]["policy blue"].startswith("blue_0: acts by ")
    with pytest.raises(InputError, match="trust_code"):
        snugrl.load("run")
    with pytest.raises(InputError, match="--policy NAME"):
        snugrl.export("run", "all.onnx")


def test_a_run_loads_whole_or_one_policy_at_a_time(duels):
    whole, blue = snugrl.load(duels[0]), snugrl.load(duels[0], policy="blue")
    assert whole.act(OBS) == {"red_0": 0, "blue_0": 1}
    assert blue.act(OBS) == blue.act({"blue_0": OBS["blue_0"]}) == {"blue_0": 1}
    assert {agent: each.round(3).tolist() for agent, each in whole.probabilities(OBS).items()} == {
        "red_0": [1, 0, 0],
        "blue_0": [0, 1],
    }
    assert [pickle.loads(pickle.dumps(each)).act(OBS) for each in (whole, blue)] == [whole.act(OBS), blue.act(OBS)]
    with pytest.raises(InputError, match=r"no policy 'green'\. Its policies are red, blue"):
        snugrl.load(duels[0], policy="green")


def test_the_cross_play_table_has_each_sides_payoff_for_every_pair(duels):
    result = snugrl.evaluate(duels[0], cross_play=[duels[1], roles("first")], supervise=False)
    assert result["returns"] == {"red_0": -1, "blue_0": 1}
    table = result["cross_play"]
    assert table["entrants"] == ["seed 0", f"{duels[1]}, seed 0", roles("first")]
    expected = SADDLE[[0, 2, 0]][:, [1, 0, 0]]
    assert table["returns"] == {"red": expected.tolist(), "blue": (-expected.T).tolist()}


def test_a_frozen_policy_acts_as_it_did_and_its_hash_never_changes(duels):
    policies = {
        "red": {"init_from": duels[0]},
        "rival": {"agents": "blue*", "init_from": f"{duels[1]}#blue", "train": False},
    }
    settings = {"algo.normalize_obs": True, "policies": policies, "algo.lr": 0.1}
    source = snugrl.Run(duels[1]).summary["seeds"][0]["policy_sha256"]["blue"]
    early = train_here("ippo", roles("host"), steps=32, out="run", **settings).summary["seeds"][0]["policy_sha256"]
    late = snugrl.resume("run", steps=128).summary["seeds"][0]["policy_sha256"]
    assert early["rival"] == late["rival"] == source
    assert early["red"] != late["red"]
    assert {row["episode_return/red"] for row in rows("run")} == {SADDLE[0, 0]}


def test_set_changes_one_policys_learning_rate_or_that_of_all_which_follow_the_run():
    with agent_here(
        "ippo", roles("host"), policies={"red": {"algo": {"lr": 0.5}}, "blue": {}}, steps=128, log_every=32
    ) as agent:
        agent.set(algo={"lr": 0.25})
        assert agent.learn(32).metrics[-1]["lr/red"] == 0.5
        assert agent.metrics[-1]["lr/blue"] == 0.25
        before = agent.state
        agent.set(policies={"blue": {"algo": {"lr": 1e-30}}})
        after = agent.learn(32).state
    assert np.array_equal(before["blue"].weights.net.value.bias, after["blue"].weights.net.value.bias)
    assert not np.array_equal(before["red"].weights.net.value.bias, after["red"].weights.net.value.bias)


@slow
def test_a_run_starts_from_another_with_its_policies_and_each_ones_network():
    policies = {"first": {"agents": "red*", "net": {"hidden": [5]}}, "second": {"agents": "blue*", "team": "first"}}
    train_here("vdn", roles("host"), policies=policies, steps=64, out="source")
    settings = {key: value for key, value in small("vdn").items() if key != "net.hidden"}
    with snugrl.Agent("vdn", roles("host"), init_from="source", **settings) as agent:
        assert agent.state["first"].weights.net.head.output.weight.shape == (5, 3)
        assert agent.policy.q_values(OBS)["blue_0"].tolist() == snugrl.load("source").q_values(OBS)["blue_0"].tolist()
        with pytest.raises(InputError, match="the same for its whole team"):
            agent.set(policies={"second": {"algo": {"gamma": 0.1}}})


def test_a_loaded_script_that_fails_raises_its_error():
    with agent_here("ippo", roles("host"), policies={"red": {}, "blue": {"acts": roles("out_of_range")}}) as agent:
        policy = agent.policy
    with pytest.raises(InputError, match="chose 7") as error:
        policy.act(OBS)
    assert error.value.code == "illegal_action"


def test_ranking_by_a_policy_that_the_run_lacks_is_refused():
    with pytest.raises(InputError, match=r"no eval_return/green\. Name one of red, blue"):
        agent_here("ippo", roles("host"), **{"eval.best_by": "eval_return/green"})


RESUMED = {
    "pool and own replay": (
        "ippo",
        roles("fused"),
        {"policies": {"red": {}, "blue": DQN}, "selfplay.opponents": ["pool", "random"], "eval.every": 64},
    ),
    "script": ("qmix", roles("host"), {"policies": {"red": {}, "blue": {"acts": roles("mostly_first")}}}),
    "seats": ("ppo", "openspiel/kuhn_poker", {"policies": {"first": {"agents": 0}, "second": {"agents": 1, **DQN}}}),
    "recurrent": (
        "mappo",
        roles("fused"),
        {"policies": "separate", "net.recurrent": "gru", "env_args.size": 2, "seeds": 2},
    ),
    "mixer": ("shaq", "pettingzoo/mpe/simple_speaker_listener-v4", {"replay.prioritized": True}),
    "masac": ("masac", roles("fused"), {"env_args.rules": "chorus", "algo.noise_correlation": 0.5}),
    "pqn": ("pqn", roles("host"), {"env_args.rules": "signal", "algo.noise_correlation": 0.5}),
    "transfqmix": ("transfqmix", roles("fused"), {"env_args.rules": "signal"}),
    "shaping": ("vdn", roles("fused"), {"env_args.rules": "lure"}),
    "recurrent seats": ("r2d2", "openspiel/kuhn_poker", {"policies": "separate"}),
}


@slow
@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.every_case] * (name == "seats")) for name in RESUMED]
)
def test_a_resumed_run_has_the_weights_and_the_returns_of_an_unbroken_one(case):
    algo, env, settings = RESUMED[case]
    settings = (
        {"log_every": 64, "selfplay.snapshot_every": 40} | settings if "kuhn" in env or "pool" in case else settings
    )
    settings = {"log_every": 64, **settings}
    unbroken = train_here(algo, env, steps=256, out="unbroken", **settings)
    first = hashes(train_here(algo, env, steps=128, out="run", **settings).summary)
    resumed = snugrl.resume("run", steps=256)
    assert hashes(resumed.summary) == hashes(unbroken.summary) != first
    assert resumed.summary["policy_returns"] == unbroken.summary["policy_returns"]
    assert resumed.summary["findings"] == []


@slow
def test_workers_change_nothing_and_the_command_prints_the_table():
    command = [
        "train",
        "mappo",
        roles("host"),
        *words(small("mappo", steps=128)),
        "policies={red: {}, blue: {}}",
        "--json",
    ]
    alone, served = (cli(*command, f"workers={workers}", "threads=1", "--out", workers).json for workers in (0, 2))
    assert hashes(served) == hashes(alone)
    assert rows("2") == rows("0")
    done = cli("eval", "0", "--with", "2", "--with", "random")
    assert "3  random" in done.out
    assert "The return of blue" in done.out


@slow
@pytest.mark.parametrize("loop", ["fused", "host"])
def test_a_script_that_fails_ends_the_run_with_its_own_error_and_nothing_wrong_is_kept(loop):
    policies = {"red": {}, "blue": {"acts": roles("fails_now_and_then")}}
    with pytest.raises(InputError, match=r"(?s)The policy blue.*ZeroDivisionError") as error:
        train_here("ippo", roles(loop), policies=policies, steps=20_000, log_episodes=True, out="run")
    assert error.value.code == "user_code_failed"
    logged = [json.loads(line)["returns/red_0"] for line in Path("run/episodes.jsonl").read_text().splitlines()]
    assert set(logged) == set(SADDLE[:, 1].tolist())


@slow
def test_a_policy_that_has_learned_to_beat_its_past_is_rated_above_it():
    settings = {"selfplay.opponents": ["current", "pool"], "algo.lr": 0.02, "eval.episodes": 30, "eval.greedy": False}
    run = train_here("ippo", roles("fused"), steps=3000, envs=8, out="run", **settings, **{"eval.every": 128})
    rated = [row for row in run.metrics if "rating" in row]
    assert rated[0]["past_win_rate"] is None
    assert rated[-1]["rating"] > rated[0]["rating"] + 50
    assert rated[-1]["random_win_rate"] > 0.5


@slow
def test_each_seat_of_a_game_acts_and_learns_by_its_own_policy():
    policies = {"first": {"agents": 0}, "second": {"agents": 1, "train": False}}
    with agent_here("ppo", "openspiel/kuhn_poker", policies=policies, steps=128, **{"eval.episodes": 20}) as agent:
        state = agent.state
        agent.state = {"first": always(state["first"], 1), "second": always(state["first"], 0).weights}
        agent.save("run")
        frozen = agent.state["second"]
        assert agent.learn().metrics[-1]["episode_return/first"] == 1
        assert jax.tree.all(jax.tree.map(np.array_equal, frozen, agent.state["second"]))
    policy, obs = snugrl.load("run"), np.zeros(11)
    assert [policy.act(obs, [True, True], player=seat) for seat in (0, 1)] == [1, 0]
    assert snugrl.load("run", policy="second").act(obs, [True, True]) == 0
    result = snugrl.evaluate("run", cross_play=True, supervise=False)
    assert result["cross_play"]["returns"] == {"0": [[1]], "1": [[-1]]}
    # Always betting from the first seat and always passing from the second, as OpenSpiel scores it.
    assert result["seeds"][0]["exploitability"] == pytest.approx((1 + 1 / 3) / 2, abs=1e-4)
