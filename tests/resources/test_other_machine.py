"""Plans for a machine that is not this one."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

import snugrl
from snugrl.resources.other_machine import other_machine_notes, resources_elsewhere
from tests.errors import raises
from tests.helpers import cli, probe, small, words
from tests.resources.machines import GIB, GPU, dqn, machine


def doctors_file(encoding="utf-8", **changes):
    Path("there.json").write_text(json.dumps({"ok": True, "machine": asdict(machine(**changes))}), encoding)
    return "there.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_doctors_file_gives_that_machines_limits_and_nothing_runs_on_its_gpu(encoding):
    resources = resources_elsewhere(dqn(), doctors_file(encoding, memory=900 * GIB, cores=96, gpus=(GPU,)))
    assert resources.gpus == (GPU,)
    assert resources.cores.amount == 96
    assert resources.budget.amount == pytest.approx(0.95 * 900 * GIB, rel=1e-3)
    assert resources.environment()["JAX_PLATFORMS"] == "cpu"
    assert "Nothing was measured there" in other_machine_notes(resources)[0]


def test_a_gpus_name_gives_as_many_as_the_run_asks_for():
    assert len(resources_elsewhere(dqn(learners=4), "H100").own_gpus) == 4
    assert resources_elsewhere(dqn(device="gpu:0,1", seeds=2), "t4").trainers == 2


@pytest.mark.parametrize("text", [None, "", "[]", "{}", '{"machine": {"cores": 2}}', "[" * 10**5])
def test_what_describes_no_machine_is_refused_with_the_choices(text):
    if text is not None:
        Path("h1000").write_text(text)
    with raises("unknown_machine", "h1000", "h100, h200", "doctor --json"):
        resources_elsewhere(dqn(), "h1000")


def test_only_plan_takes_a_machine():
    with raises("unknown_setting", "Only `snugrl plan`"):
        snugrl.train("ppo", "CartPole-v1", machine="h100")


@pytest.mark.slow
def test_a_buffer_is_planned_on_the_gpu_that_holds_it_and_on_the_host_of_one_that_does_not():
    Path("here.json").write_text(cli("doctor", "--json").out)
    settings = small("dqn", replay={"capacity": "1500M"})
    on = {
        name: cli("plan", "dqn", probe("fused"), *words(settings), f"machine={name}", "device=gpu", "--json").json
        for name in ("h100", doctors_file(memory=200 * GIB, gpus=(GPU,)), "here.json")
    }
    where = {name: {item["name"]: item["where"] for item in on[name]["memory"]["items"]} for name in list(on)[:2]}
    assert where["h100"]["replay"] == "gpu"
    assert where["there.json"]["replay"] == "host"
    assert "those of the CPU's compiler" in " ".join(on["there.json"]["notes"])
    assert on["here.json"]["code"] == "gpu_unavailable"
