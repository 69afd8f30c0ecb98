"""Schedules and `Agent.set`."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import snugrl
from snugrl.algorithms.registry import ALGORITHMS
from snugrl.compiling import named_arrays
from tests.errors import raises
from tests.helpers import (
    EXAMPLES,
    FUSED_IS_SLOW,
    LEVELS,
    agent_here,
    compilations,
    hashes,
    roles,
    settings_of,
    small,
    team,
    train_here,
    train_spec_of,
    weights_of,
)

QUIET = {"eval": {"episodes": 0}, "steps": 400, "log_every": 100}


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (0.5, [0.5] * 5),
        ("linear(1,0.2)", [1, 0.8, 0.6, 0.2, 0.2]),
        ("cosine(1,0)", [1, 0.5 + 0.5**1.5, 0.5, 0, 0]),
        ("steps(0:0.02,250:0.5,501:1)", [0.02, 0.5, 0.5, 1, 1]),
        ("linear(0:0,500:1,2k:0.25)", [0, 0.5, 1, 0.75, 0.25]),
    ],
)
def test_a_schedule_has_its_values(schedule, expected, xp):
    settings = settings_of("ppo", LEVELS["host"], steps=1000, algo={"entropy_coef": schedule})
    floats = train_spec_of(settings).hyperparameters
    table = xp.asarray(floats.table())
    found = [float(floats.at(table, xp.float32(step), xp)["algo.entropy_coef"]) for step in (0, 250, 500, 1000, 1e12)]
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("loop", FUSED_IS_SLOW)
def test_setting_a_rate_or_a_schedule_compiles_nothing_and_trains_as_that_schedule_does(loop):
    with compilations() as at_the_start, agent_here("ppo", LEVELS[loop], **QUIET) as agent:
        switch = agent.learn(100).steps
        with compilations() as events:
            agent.set(algo={"lr": "linear(1e-2,1e-2)"})
            second = agent.learn(100).steps
            agent.set(algo={"lr": np.float64(0.125)})
            agent.learn()
        assert events == []
        assert [row["lr"] for row in agent.metrics] == pytest.approx([3e-4, 1e-2, 0.125, 0.125])
    assert at_the_start
    schedule = f"steps(0:3e-4,{switch + 1}:1e-2,{second + 1}:0.125)"
    assert hashes(train_here("ppo", LEVELS[loop], algo={"lr": schedule}, **QUIET).summary) == [weights_of(agent)]
    assert hashes(train_here("ppo", LEVELS[loop], **QUIET).summary) != [weights_of(agent)]


def test_a_change_is_saved_and_gives_way_to_a_branchs_own():
    with agent_here("dqn", LEVELS["host"], **QUIET) as agent:
        agent.learn(100).save("run")
        agent.set(algo={"lr": 0.01, "epsilon_end": 0.5})
        agent.save("run")
        agent.learn()
    assert agent.metrics[-1]["algo.epsilon_end"] == agent.metrics[-1]["epsilon"] == 0.5
    with snugrl.Agent.load("run", algo={"lr": 3e-4}) as branch:
        assert branch.learn().metrics[-1]["lr"] == pytest.approx(3e-4)
    assert hashes(snugrl.resume("run", supervise=False).summary) == [weights_of(agent)]


def test_a_change_that_cannot_be_made_changes_nothing():
    with agent_here("ppo", LEVELS["host"], **QUIET) as agent:
        for changes in ({"epochs": 2}, {"clip": None}, {"target_kl": 0.1}, {"lr": optax.constant_schedule(1.0)}):
            with raises("not_settable", f"algo.{next(iter(changes))}"):
                agent.set(algo={"gamma": 0.1, **changes})
        with raises("invalid_setting", "algo.lr"):
            agent.set(algo={"gamma": 0.1, "lr": -1})
        agent.learn()
    assert hashes(train_here("ppo", LEVELS["host"], **QUIET).summary) == [weights_of(agent)]


@pytest.mark.slow
@pytest.mark.every_case
def test_an_optax_schedule_counts_env_steps_and_is_stored_with_the_run():
    stairs = optax.piecewise_constant_schedule(2**-6, {150: 0.25})
    run = train_here("ppo", LEVELS["host"], algo={"lr": stairs}, **QUIET | {"steps": 200})
    resumed = snugrl.resume(run, steps=400)
    plain = train_here("ppo", LEVELS["host"], algo={"lr": f"steps(0:{2**-6},150:{2**-8})"}, **QUIET)
    assert hashes(resumed.summary) == hashes(plain.summary)
    assert [row["lr"] for row in plain.metrics] == [2**-6, 2**-8, 2**-8, 2**-8]
    assert snugrl.load(run).act([3, 1]) in (0, 1)
    with raises("invalid_setting", "algo.gamma"):
        agent_here("ppo", LEVELS["host"], algo={"gamma": optax.linear_schedule(0.5, 2, 500)})
    with raises("user_code_failed", "algo.lr"):
        agent_here("ppo", LEVELS["host"], algo={"lr": lambda step: 0.1 if step < 5 else 0.01})


@pytest.mark.slow
@pytest.mark.every_case
def test_a_run_is_not_extended_past_a_rate_that_has_reached_zero():
    run = train_here("ppo", LEVELS["host"], algo={"lr": "linear(1e-3,0)", "schedule_steps": 400}, **QUIET)
    with raises("schedule_ended", "algo.schedule_steps=600"):
        snugrl.resume(run, steps=600)
    assert snugrl.resume(run, steps=600, algo={"schedule_steps": 600}).metrics[-2]["lr"] > 0


def test_a_users_algorithm_takes_changes_to_the_floats_that_it_lets_jax_trace():
    source = (EXAMPLES / "own_algorithm.py").read_text()
    Path("own.py").write_text(
        f"{source}\nclass Fussy(Munchausen):\n"
        "    def update(self, *arguments):\n        assert self.settings.gamma < 1\n"
        "        return super().update(*arguments)\n"
    )
    with snugrl.Agent("own.py:Fussy", LEVELS["host"], **small("dqn", **QUIET)) as agent:
        agent.set(algo={"lr": 1e-30, "temperature": 0.5})
        with raises("not_settable", "plain Python"):
            agent.set(algo={"gamma": 0.5})
        before = named_arrays(agent.policy._parts[1])
        after = named_arrays(agent.learn().policy._parts[1])
    assert max(abs(after[name] - before[name]).max() for name in before if "normalizer" not in name) < 1e-20
    assert agent.metrics[-1]["algo.temperature"] == 0.5


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.slow
@pytest.mark.every_case
def test_every_float_of_an_algorithm_is_an_argument_or_is_declared_constant(algo):
    abilities = ALGORITHMS[algo].abilities
    env = "Pendulum-v1" if abilities.actions == "continuous" else LEVELS["host"]
    env, more = team("host") if abilities.multi_agent else env, {}
    if algo == "masac":
        env, more = roles("host"), {"env_args": {"rules": "signal", "continuous": True}}
    train_spec = train_spec_of(settings_of(algo, env, **small("ppo" if algo in ("a2c", "pg") else algo, **more)))
    assert {"algo.lr", "algo.adam_eps", *["algo.gamma"] * (algo != "bc")} <= set(train_spec.hyperparameters.values)
    assert train_spec._traces(train_spec.hyperparameters)
