"""Real signals, kills and faults, through the real command."""

import random
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest

import snugrl
from tests.errors import raises
from tests.helpers import alive, cli, finish, hashes, odd, rows, small, start, train_here, trainer_of, wait_for, words

PPO = words(small("ppo"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_sigint_and_sigterm_write_a_checkpoint_that_resumes_exactly():
    command = ["train", "ppo", odd("Slow"), *PPO, "steps=2500", "--json"]
    unbroken = train_here("ppo", odd("Plain"), steps=2500, out="unbroken").summary
    process, steps = start(*command, "--out", "run"), 0
    for number, logged in ((signal.SIGINT, 5), (signal.SIGTERM, 50)):
        wait_for(lambda: len(rows("run")) > logged)  # noqa: B023
        process.send_signal(number)
        done = finish(process)
        assert done.code == 128 + number
        assert done.json["status"] == "interrupted"
        assert done.json["steps"] >= rows("run")[-1]["step"] > steps
        process, steps = start("resume", "run", "--json"), done.json["steps"]
    assert hashes(finish(process).json) == hashes(unbroken)
    assert rows("run") == rows("unbroken")


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("algo", "env", "steps", "kills"),
    [
        ("dqn", "CartPole-v1", 8_000, 5),
        ("dqn", "gymnax/CartPole-v1", 8_000, 3),
        ("ppo", "gymnax/CartPole-v1", 15_000, 3),
    ],
)
def test_sigkill_at_any_moment_changes_no_weight_and_no_row(algo, env, steps, kills):
    # Checkpoints so close together that many kills land inside one, and layers wide enough for threads to matter.
    settings = words(small(algo, steps=steps, seeds=2, checkpoint_every=100, net={"hidden": [256, 256]}))
    unbroken = cli("train", algo, env, *settings, "--out", "unbroken", "--json").json
    rng, process = random.Random(0), start("train", algo, env, *settings, "--out", "run")
    wait_for(Path("run/config.yaml").exists)
    for kill in range(kills):
        if kill < kills - 1:  # The last lands in the start-up.
            goal = len(rows("unbroken")) * (kill + 0.5) / (kills + 1)
            wait_for(lambda: len(rows("run")) > goal)  # noqa: B023
        time.sleep(rng.uniform(0, 0.05) if kill < kills - 1 else rng.uniform(0.5, 4))
        tree = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert finish(process).code == -signal.SIGKILL
        wait_for(lambda: not any(alive(child.pid) for child in tree))  # noqa: B023
        process = start("resume", "run", "--json")
    resumed = finish(process).json
    assert hashes(resumed) == hashes(unbroken)
    assert resumed["findings"] == []
    assert rows("run") == rows("unbroken")


BREAK_THE_LEARNER = """
import pathlib
from snugrl.training.host_loop import HostLoop
def once(row):
    if row["step"] > 1200 and not pathlib.Path("broken").exists():
        pathlib.Path("broken").touch()
        HostLoop._learn = lambda loop: 1 / 0
"""


@pytest.mark.slow
def test_a_trainer_that_is_killed_or_whose_learner_raises_is_restarted_from_its_checkpoint():
    Path("mine.py").write_text(BREAK_THE_LEARNER)
    command = ["train", "ppo", odd("Slow"), *PPO, "steps=2000", "checkpoint_every=300", "workers=1", "--json"]
    unbroken = train_here("ppo", odd("Plain"), steps=2000, out="unbroken").summary
    process = start(*command, "callbacks=mine.py:once", "--out", "run")
    wait_for(lambda: len(rows("run")) > 15)
    trainer_of(process).kill()
    wait_for(lambda: len(rows("run")) > 40)
    raising = [trainer := trainer_of(process), *trainer.children(recursive=True)]
    summary = finish(process).json
    assert summary["restarts"] == 2
    assert hashes(summary) == hashes(unbroken)
    killed, raised = summary["findings"]
    assert "SIGKILL" in killed["message"]
    assert raised["source"] == "learner"
    assert "ZeroDivisionError" in raised["message"]
    assert rows("run") == rows("unbroken")
    assert not any(alive(each.pid) for each in raising)


@pytest.mark.parametrize(
    ("fault", "kind", "expected"),
    [
        ("raise", "crash", "ValueError: the simulator broke"),
        ("segfault", "crash", "SIGSEGV while env 0 was in step"),
        ("hang", "hang", "Env 0, in step, did not return within 4 s"),
    ],
)
@pytest.mark.slow
def test_an_env_that_keeps_failing_is_restarted_and_then_exits_4(fault, kind, expected):
    done = cli("train", "ppo", odd("Faulty"), *PPO, f"env_args.fault={fault}", "timeout=4", "max_restarts=1", "--json")
    assert done.code == 4
    assert done.json["status"] == "failed"
    assert done.json["restarts"] == 1
    assert [(finding["kind"], finding["source"]) for finding in done.json["findings"]] == [(kind, "env")] * 2
    assert done.json["code"] == f"env_{kind}"
    assert expected in done.json["error"]
    assert "odd_envs.py" in done.json["error"]
    assert "inline.py" not in done.err


def simulator(*more):
    arguments = [f"env_args.port={free_port()}", f"env_args.pids={Path('pids').resolve()}"]
    return start("train", "ppo", odd("Simulator"), *PPO, "envs=1", *arguments, *more, "--out", "run", "--json")


def survivors():
    return [pid for pid in map(int, Path("pids").read_text().split()) if alive(pid)]


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["auto", 1])
def test_a_simulator_that_can_exist_once_trains_evaluates_and_leaves_no_process(workers):
    done = finish(simulator("steps=100", "seeds=2", "eval.every=40", f"workers={workers}"))
    assert done.code == 0
    assert done.json["eval_return"] == 9
    assert done.json["findings"] == []
    wait_for(lambda: not survivors(), 10)


@pytest.mark.parametrize("supervise", ["true", pytest.param("false", marks=pytest.mark.slow)])
def test_an_env_can_terminate_a_process_that_it_forked(supervise):
    assert cli("check", odd("Forking"), "timeout=20", f"supervise={supervise}", "--json").json["ok"]


@pytest.mark.slow
def test_killing_the_parent_leaves_no_orphan_and_until_then_the_folder_is_locked():
    process = simulator("steps=1e9", "log_every=10", "env_args.detached=true")
    try:
        wait_for(lambda: rows("run"))
        with raises("folder_locked"):
            snugrl.resume("run")
        assert survivors()
    finally:
        process.kill()
    finish(process)
    wait_for(lambda: not survivors(), 10)
