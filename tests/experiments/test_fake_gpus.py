"""Real processes on the fake cards of tests/fake_gpus."""

import json
import re
from pathlib import Path

import pytest

from snugrl.resources.budget import CUDA_CONTEXT
from tests.helpers import cli, hashes, odd, rows, small, with_fake_gpus, words

pytestmark = pytest.mark.slow
PPO = words(small("ppo", steps=100))


def seen():
    return set(Path("seen").read_text().split())


@pytest.mark.parametrize("workers", ["0", "2", "auto"])
def test_an_env_that_needs_a_gpu_fails_by_name_without_a_grant_and_trains_with_one(workers):
    command = ["train", "ppo", odd("Rendering"), *PPO, "device=cpu", f"workers={workers}", "--json"]
    variables = with_fake_gpus("8000,6000,6000", CUDA_VISIBLE_DEVICES="2,1")
    denied = cli(*command, env=variables)
    assert denied.code == 2
    assert "no CUDA-capable device" in denied.err
    assert "env_gpu_memory=" in denied.err
    assert cli(*command, "env_gpu_memory=1GiB", "--out", "run", env=variables).code == 0
    assert seen() == ({"2"} if workers == "0" else {"1", "2"})
    assert cli("eval", "run", "device=cpu", env=variables).code == 0


def test_a_process_that_does_not_see_its_gpu_is_refused_before_the_first_step():
    variables = with_fake_gpus("8000,6000", FAKE_CUDA_COUNTS_BACKWARDS="1")
    done = cli("train", "ppo", odd("Rendering"), *PPO, "device=cpu", "env_gpu_memory=0.1", "--json", env=variables)
    assert done.code == 3
    assert done.json["code"] == "gpu_not_visible"
    assert "GPU 0" in done.err
    assert not Path("runs").exists()
    done = cli(
        "check", odd("Rendering"), "env_gpu_memory=0.1", "env_args.takes=1", "--json", env=with_fake_gpus("8000,6000")
    )
    assert done.code == 3
    assert done.json["code"] == "gpu_variable_changed"
    assert "'1'" in done.err


def test_each_gpu_takes_whole_seeds_within_what_the_plan_needs():
    command = ["train", "ppo", odd("Plain"), *PPO, "seeds=3", "threads=1", "--json", "--out"]
    alone = cli(*command, "alone", "device=cpu")
    spread = cli(*command, "run", "device=gpu:0,1", env=with_fake_gpus())
    assert spread.json["device"] == "gpu"
    assert hashes(spread.json) == hashes(alone.json)
    assert rows("run") == rows("alone")
    taken = sorted((each["card"], each["limit"]) for each in map(json.loads, Path("taken").read_text().splitlines()))
    planned = json.loads(Path("run/plan.json").read_text())["gpus"]
    assert [card for card, _ in taken] == [gpu["index"] for gpu in planned] == [0, 1]
    assert [limit + CUDA_CONTEXT for _, limit in taken] == pytest.approx([gpu["planned_bytes"] for gpu in planned])


def test_two_learners_each_take_what_the_plan_needs_of_their_gpu():
    done = cli("train", "ppo", odd("Plain"), *PPO, "learners=2", "--out", "run", "--json", env=with_fake_gpus())
    assert done.code == 0, done.err
    taken = [json.loads(line) for line in Path("taken").read_text().splitlines()]
    planned = json.loads(Path("run/plan.json").read_text())["gpus"]
    assert [each["card"] for each in taken] == [gpu["index"] for gpu in planned] == [0, 1]
    assert taken[0]["limit"] + CUDA_CONTEXT + 2**30 == pytest.approx(planned[1]["planned_bytes"])
    swept = cli("sweep", "ppo", odd("Plain"), *PPO, "learners=2", "--vary", "seed=[0,1]", env=with_fake_gpus())
    assert "learners=2: each run of a search gets a part of one GPU" in swept.err


def test_a_sweep_gives_each_run_a_gpu():
    command = ["sweep", "ppo", odd("Plain"), *PPO, "device=gpu", "--vary", "seed=[0,1]", "--json"]
    done = cli(*command, env=with_fake_gpus("7900,8000"))
    assert done.code == 0
    assert sorted(json.loads(line)["card"] for line in Path("taken").read_text().splitlines()) == [0, 1]


HOLD_THE_CARD = """
import os, pathlib, sys, time
def hold(row):
    pathlib.Path("users").write_text(str(os.getpid()))
    while not pathlib.Path("users.read").exists():
        time.sleep(0.05)
def tell(env):
    if "snugrl.runtime.processes.worker_main" in sys.orig_argv:
        told = f"{os.environ['JAX_PLATFORMS']} {os.environ['CUDA_VISIBLE_DEVICES']!r}"
        pathlib.Path(f"worker-{os.getpid()}").write_text(told)
    return env
"""


def test_a_gpu_run_reports_memory_and_utilization_apart_and_its_workers_say_nothing():
    Path("mine.py").write_text(HOLD_THE_CARD)
    variables = with_fake_gpus(FAKE_GPU_USERS=str(Path("users").resolve()))
    command = ["train", "ppo", odd("Plain"), *PPO, "device=gpu:1", "workers=2", "callbacks=mine.py:hold"]
    done = cli(*command, "wrappers=[mine.py:tell]", env=variables)
    assert done.code == 0
    assert "257 MiB of its memory held, and busy 3% of the time" in done.out
    # JAX looks for a card, and complains, unless it is told that there is none.
    assert {file.read_text() for file in Path().glob("worker-*")} == {"cpu ''"}
    assert not re.search("warning|error|no CUDA|nan", done.out + done.err, re.IGNORECASE)
