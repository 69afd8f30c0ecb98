"""Workers and GPUs on fake machines, for an env whose costs are given."""

from dataclasses import replace
from pathlib import Path

import pytest

from snugrl.config.validation import parse_assignments, with_changes
from snugrl.resources import variables
from snugrl.resources.budget import CUDA_CONTEXT, allocate_resources
from snugrl.resources.planner import Planner
from snugrl.resources.workers import choose_workers
from tests.errors import raises
from tests.resources.machines import GIB, GPUS, MIB, items, machine, ppo, probe_of


def planner_inputs(settings, on, step=1e-5):
    probe = replace(probe_of(settings), step_seconds=step, worker_bytes=100 * MIB, copy_bytes=0)
    resources = allocate_resources(settings, Path(), on, cuda=True)
    return probe, resources, None, choose_workers(settings, probe, resources)


def plan_of(settings, on, step=1e-5):
    return Planner(*planner_inputs(settings, on, step)).plan(settings).plan


def processes(plan):
    return [(each.role, each.envs, each.threads, each.gpu, each.gpu_bytes) for each in plan.processes]


@pytest.mark.parametrize(
    ("step", "settings", "workers", "why"),
    [
        (2e-5, {"envs": 8}, 0, "cost more than they save"),
        # In benchmarks/workers.py, two workers slow 32 CartPoles down and speed 128 up. The break-even lies between.
        (1.7e-5, {"envs": 48, "cores": 2, "steps": "1M"}, 0, "cost more than they save"),
        (1.7e-5, {"envs": 128, "cores": 2, "steps": "1M"}, 2, "128 envs take 2.2 ms"),
        (2e-3, {"envs": 8}, 4, "a step takes 2.0 ms"),
        (2e-3, {"envs": 6}, 3, "6 envs take 12.0 ms"),
        (2e-3, {"envs": 8, "cores": 2}, 2, "2.0 ms"),
        (2e-3, {"envs": 1}, 0, "one env"),
        (2e-3, {"envs": 8, "steps": 100}, 0, "so short a run"),
        (2e-3, {"envs": 8, "supervise": False}, 0, "supervise=false"),
        (2e-5, {"envs": 8, "env_gpu_memory": 0.01}, 2, "one for each GPU"),
    ],
)
def test_auto_workers_follow_the_envs_step_time(step, settings, workers, why):
    count = planner_inputs(ppo(device="cpu", **settings), machine(gpus=GPUS), step)[-1]
    assert count.workers == workers
    assert why in count.why


def test_workers_share_the_cores_and_more_than_there_are_get_a_note():
    plan = plan_of(ppo(workers=2), machine())
    assert processes(plan) == [("trainer", 0, 4, None, 0), *[("worker", 1, 2, None, 0)] * 2, ("parent", 0, 1, None, 0)]
    assert items(plan)["workers"].bytes == pytest.approx(208 * MIB, rel=0.01)
    assert not any("share" in note for note in plan.notes)
    assert any("2 workers share 1 core" in note for note in plan_of(ppo(workers=2), machine(cores=1)).notes)


def test_workers_that_do_not_fit_are_dropped_if_they_were_chosen_and_else_suggested_away():
    plan = plan_of(ppo(), machine(memory=500 * MIB), step=2e-3)
    assert plan.fits
    assert plan.workers == 0
    assert "do not fit" in plan.adjustments[0].why
    assert plan_of(ppo(), machine(), step=2e-3).workers == 2
    assert plan_of(ppo(workers=2, memory="500MiB"), machine()).suggestions[-1] == ["workers=0"]


def test_workers_are_not_suggested_away_if_the_trainer_has_no_room_for_the_envs_libraries():
    probe, *rest = planner_inputs(settings := ppo(workers=2, memory="500MiB"), machine())
    assert ["workers=0"] not in Planner(replace(probe, import_bytes=200 * MIB), *rest).plan(settings).plan.suggestions


def test_a_small_dev_shm_is_announced():
    plan = plan_of(ppo(workers=2), replace(machine(), shm_bytes=64 * 10**6))
    assert any("/dev/shm has only 61.0 MiB" in note for note in plan.notes)


def test_grants_are_spread_over_the_gpus_by_what_is_free():
    plan = plan_of(ppo(envs=4, workers=4, env_gpu_memory=0.25, device="cpu"), machine(gpus=GPUS))
    assert [(gpu, size) for role, _, _, gpu, size in processes(plan) if role == "worker"] == [
        (card, 2 * GIB) for card in (1, 1, 1, 0)
    ]
    assert {gpu.index: gpu.planned_bytes for gpu in plan.gpus} == {0: 2 * GIB, 1: 6 * GIB}
    assert processes(plan)[0][3] is None


@pytest.mark.slow
def test_grants_beyond_what_is_free_beside_the_learner_are_refused_with_envs_that_fit():
    settings, on = ppo(envs=4, workers=2, env_gpu_memory="2GiB"), machine(gpus=GPUS[1:])
    assert plan_of(with_changes(settings, {"device": "cpu"}), on).fits
    plan = plan_of(settings, on)
    assert not plan.fits
    assert "8.9 GiB asked, 8.0 GiB free" in plan.error
    assert plan_of(with_changes(settings, parse_assignments(plan.suggestions[-1])), on).fits


def test_envs_in_the_trainer_get_its_gpu_or_the_freest_and_without_a_grant_none():
    def view(**settings):
        resources = allocate_resources(ppo(**settings), Path(), machine(gpus=GPUS), cuda=True)
        return resources.environment()["CUDA_VISIBLE_DEVICES"]

    assert view(device="cpu", workers=0, env_gpu_memory="1GiB") == "1"
    assert view(device="gpu:0", workers=0, env_gpu_memory="1GiB") == "0"
    assert view(device="cpu", workers=0) == view(device="cpu", workers=1, env_gpu_memory="1GiB") == ""
    assert variables.for_worker(1, None, 0, actor=False)["CUDA_VISIBLE_DEVICES"] == ""
    plan = plan_of(ppo(device="cpu", workers=0, env_gpu_memory="1GiB"), machine(gpus=GPUS))
    assert processes(plan)[0] == ("trainer", 2, 4, 1, 2 * GIB)


@pytest.mark.parametrize("share", [0.25, "2GiB"])
def test_gpu_memory_is_the_learners_whole_share(share, monkeypatch):
    on, settings = machine(gpus=GPUS), ppo(gpu_memory=share)
    assert plan_of(settings, on).gpus[0].planned_bytes == 2 * GIB
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.setenv(name, "0.9")
        environment = allocate_resources(settings, Path(), on, cuda=True).environment(reserve=True)
        shares = {key: float(value) * 8 * GIB for key, value in environment.items() if "FRACTION" in key}
        assert shares == {name: pytest.approx(2 * GIB - CUDA_CONTEXT)}


def test_a_gpu_memory_cap_that_is_too_small_is_refused():
    plan = plan_of(ppo(gpu_memory="100MiB"), machine(gpus=GPUS))
    assert "limit: gpu_memory" in plan.error
    assert plan.suggestions == [["gpu_memory=auto"], ["device=cpu"]]


def test_each_of_several_gpus_has_a_trainer_with_its_share_of_the_cores_and_the_memory():
    one, two = (plan_of(ppo(seeds=3, device=device), machine(gpus=GPUS)) for device in ("gpu", "gpu:0,1"))
    assert [line[:4] for line in processes(two)] == [("trainer", 2, 2, 0), ("trainer", 2, 2, 1), ("parent", 0, 1, None)]
    assert items(two)["trainer"].bytes == 2 * items(one)["trainer"].bytes
    assert "device=gpu:0,1 would train 2 seeds at once." in one.notes
    with raises("setting_conflict", "supervise=false"):
        allocate_resources(ppo(seeds=2, device="gpu:0,1", supervise=False), Path(), machine(gpus=GPUS), cuda=True)
