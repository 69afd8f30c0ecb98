"""Sweeps: the grid, packing runs onto a machine, and the ranking."""

import signal
from pathlib import Path

import pytest

from snugrl import RefusedError
from snugrl.config.validation import parse_distinct
from snugrl.experiments.sweeps.packing import Host, Packer, Task
from snugrl.experiments.sweeps.sweep import sweep
from snugrl.resources.nodes import ResourceRequest
from snugrl.system.files import read_json
from snugrl.system.signals import StopRequests
from tests.errors import raises
from tests.experiments.napping import Napping
from tests.helpers import cli, contents, finish, hashes, odd, rows, small, start, wait_for, words

PPO = words(small("ppo"))


@pytest.mark.parametrize(
    ("vary", "code", "named"),
    [
        ([], "invalid_grid", "--vary"),
        (["algo.lr=0.1"], "invalid_grid", "algo.lr=[A,B]"),
        (["algo.lr=[1,1]"], "invalid_grid", "seeds=N"),
        (["steps=[1,2]"], "duplicate_key", "steps"),
        (["cores=[1,2]"], "invalid_grid", "cores=VALUE"),
        (["algo.lr=[0.1,-1]"], "invalid_setting", "With algo.lr=-1"),
        (["lr=[0.1]"], "unknown_setting", "algo.lr"),
    ],
)
def test_a_bad_grid_is_named_before_anything_is_made(vary, code, named):
    with raises(code, named):
        sweep({"algo.name": "ppo", "env": "CartPole-v1", "steps": 10}, parse_distinct(vary), None, None)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("cores", "memory", "together"), [(4, 100, 3), (2, 100, 2), (4, 25, 2), (4, 15, 1)])
def test_tasks_run_side_by_side_as_far_as_cores_and_memory_go(cores, memory, together):
    tasks = [Task(name, Napping(), "nap", {}, ResourceRequest(1, 10)) for name in "abc"]
    tasks.append(Task("huge", Napping(), "nap", {}, ResourceRequest(1, 1000)))
    running = []
    outcomes = dict(Packer([Host(cores, memory, [])], StopRequests(), print).run(tasks, running.append))
    assert max(map(len, running)) == together
    assert [outcomes[name]["status"] for name in "abc"] == ["finished"] * 3
    assert outcomes["huge"]["code"] == "does_not_fit"


@pytest.mark.slow
def test_a_sweep_outlasts_a_signal_and_a_failed_run_and_ranks_the_rest():
    command = ["ppo", odd("Slow"), *PPO, "steps=2500"]
    grid = ["--vary", "env_args.length=[3,broken,7]", "max_restarts=0", "--out", "grid", "--json"]
    process = start("sweep", *command, *grid)
    wait_for(lambda: any(rows(folder) for folder in Path("grid").glob("*-*")))
    process.send_signal(signal.SIGINT)
    stopped = finish(process)
    assert stopped.code == 130
    assert stopped.json["status"] == "interrupted"
    assert list(Path("grid").glob("*/checkpoints/seed-0/step-*"))

    done = cli("resume", "grid", "--json")
    ranked = [(run["settings"]["env_args.length"], run["status"], run["eval_return"]) for run in done.json["runs"]]
    assert done.code == 4
    assert ranked == [(7, "finished", 7), (3, "finished", 3), ("broken", "failed", None)]
    assert done.json["held_out_return"] == 7
    assert "TypeError" in done.json["runs"][2]["error"]
    best = Path(done.json["runs"][0]["out"])
    alone = cli("train", "--config", best / "config.yaml", "memory=auto", "--json")
    assert hashes(alone.json) == hashes(read_json(best / "summary.json"))

    before = contents(best)
    assert cli("sweep", *command, *grid).code == 4
    assert contents(best) == before
    assert cli("resume", "grid", "env_args.length=4", "--json").json["code"] == "setting_conflict"
    assert cli("sweep", *command, "seed=1", *grid).json["code"] == "folder_taken"


def test_a_sweep_that_asks_for_a_part_of_a_gpu_is_refused_without_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with raises("gpu_unavailable", kind=RefusedError):
        sweep({"algo.name": "ppo", "env": "CartPole-v1"}, {"gpu_memory": [0.1, 0.2]}, None, None)
    assert not list(Path().iterdir())
