"""What the probe measures of an env, and that the plan counts no memory that is not there."""

import random
import time
from pathlib import Path

import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from snugrl.config.references import UserCode
from snugrl.envs import rng_isolation
from snugrl.envs.global_generators import PYTHON
from snugrl.resources.probe import probe_env
from snugrl.system.heartbeat import Heartbeat
from snugrl.system.usage import tree_pss
from tests.helpers import HERE, cli, finish, odd, settings_of, small, start, words
from tests.resources.machines import MIB, dqn

ATLAS, WALKER = (f"{HERE / 'resources/sharing_envs.py'}:{name}" for name in ("Atlas", "Walker"))


def write_tables(mebibytes, *names):
    for name in names:
        Path(name).write_bytes(bytes(mebibytes * MIB))


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("how", "copies", "each", "shared"),
    [
        ("mapped", 4, 20, 48),
        ("mapped", 1, 20, 48),
        ("child", 4, 24, 54),
        ("child", 1, 24, 54),
        ("one each", 4, 68, 0),
        ("written", 4, 68, 0),
    ],
)
def test_the_probe_tells_what_copies_share_from_what_each_adds(how, copies, each, shared):
    write_tables(48, *(["table0", "table1"] if how == "one each" else ["table"]))
    settings = settings_of("ppo", ATLAS, env_args={"how": how, "own": 20, "index": "{index}"})
    found = probe_env(settings, UserCode(), copies, Heartbeat())
    assert found.copy_bytes / MIB == pytest.approx(each, abs=16)
    assert found.shared_bytes / MIB == pytest.approx(shared, abs=16)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "workers"), [("mapped", 4), ("mapped", 0), ("fork", 0)])
def test_four_copies_of_a_300_mib_table_fit_in_1_gib_and_stay_within_the_plan(how, workers):
    write_tables(300, "table")
    settings = small("ddpg", envs=4, workers=workers, memory="1GiB", steps=400, env_args={"how": how})
    process, peak = start("train", "ddpg", ATLAS, *words(settings), "--out", "run", "--json"), 0
    while process.poll() is None:
        peak = max(peak, tree_pss(process.pid))
        time.sleep(0.2)
    done = finish(process)
    assert done.code == 0, done.err
    assert 400 * MIB * (how != "fork") < peak <= done.json["memory"]["planned_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_4096_envs_with_17_actions_and_no_declared_limit_fit_in_2_gib(workers):
    done = cli("plan", "ppo", WALKER, "envs=4096", f"workers={workers}", "memory=2GiB")
    assert done.code == 0, done.err


def test_the_probe_measures_what_a_copy_of_the_env_holds():
    Path("heavy.py").write_text(
        "import gymnasium, numpy\n"
        "def make():\n    env = gymnasium.make('CartPole-v1')\n"
        "    env.scene = numpy.ones(40 * 2**20, 'u1')\n    return env"
    )
    found = probe_env(dqn("heavy.py:make"), UserCode(), 4, Heartbeat())
    assert found.copy_bytes == pytest.approx(40 * MIB, rel=0.2)


def test_the_probe_counts_a_slow_reset_into_its_steps():
    settings = settings_of("ppo", odd("SlowReset"), env_args={"length": 4})
    assert probe_env(settings, UserCode(), 1, Heartbeat()).step_seconds >= 0.02 / 5


@pytest.mark.parametrize(
    ("tick", "draws", "step"),
    [
        (3e-5, False, 1e-5),
        (1e-4, False, 6.5e-5),
        # A generator that the env uses is read twice at every step of the run, so that counts.
        (1e-4, True, 2.065e-3),
    ],
)
def test_a_steps_time_leaves_out_the_first_calls_checks_and_the_ticks_overhead(monkeypatch, tick, draws, step):
    elapsed = []

    def taking(seconds, function):
        return lambda *arguments: (elapsed.append(seconds), function(*arguments))[1]

    def env_step(*arguments, real=CartPoleEnv.step):
        if draws:
            random.random()
        return real(*arguments)

    monkeypatch.setattr(rng_isolation, "perf_counter", lambda: sum(elapsed))
    monkeypatch.setattr(rng_isolation._tracker, "checking_seconds", 0.0)
    monkeypatch.setattr(CartPoleEnv, "step", taking(tick, env_step))
    monkeypatch.setattr(PYTHON, "get", taking(1e-3, PYTHON.get))
    found = probe_env(settings_of("ppo", "CartPole-v1"), UserCode(), 1, Heartbeat())
    assert 1e-3 in elapsed
    assert found.step_seconds == pytest.approx(step)


@pytest.mark.parametrize(("game", "apart"), [("markov_soccer", True), ("kuhn_poker", False), ("tic_tac_toe", False)])
def test_by_default_seats_are_told_apart_where_they_see_the_same(game, apart):
    settings = settings_of("ppo", f"openspiel/{game}", selfplay={"pool_size": 2})
    assert probe_env(settings, UserCode(), 1, Heartbeat()).spec.players.apart == apart
