"""Run folders that earlier releases stored must open whole. make.py stores them."""

import json
import shutil
from pathlib import Path

import pytest

import snugrl
from snugrl.api import commands
from snugrl.files import FORMAT, read_json
from snugrl.machine import inspect_machine
from snugrl.runs.provenance import new_provenance
from tests.helpers import rows
from tests.stored.make import HERE, RUNS, behaviour

STORED = sorted(config.parent for config in HERE.glob("format-*/*/config.yaml"))


def keys(data):
    """Scripts read these. Those inside a verdict, a finding or an adjustment come and go with the run."""
    if isinstance(data, list):
        return set().union(*map(keys, data))
    if not isinstance(data, dict):
        return set()
    passing = ("verdict", "findings", "adjustments", "gpus")
    return {*data, *(f"{key}.{each}" for key, value in data.items() if key not in passing for each in keys(value))}


def test_every_format_has_its_runs():
    assert {folder.parent.name for folder in STORED} == {f"format-{n}" for n in range(1, FORMAT + 1)}
    assert {folder.name for folder in STORED if folder.parent.name == f"format-{FORMAT}"} == set(RUNS)


@pytest.mark.slow
@pytest.mark.parametrize("stored", STORED, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_it_acts_as_it_did_and_goes_on_with_all_that_it_had(stored):
    run = Path(shutil.copytree(stored, stored.name))
    assert behaviour(run) == pytest.approx(json.loads(stored.with_suffix(".json").read_text()), abs=1e-4)
    before, logged = read_json(run / "summary.json"), rows(run)
    assert "Learning" in commands.report([run], None).read_text()

    after = snugrl.resume(run, steps=before["steps"] + 30).summary
    # Another processor or library makes a resume inexact. Anything else means that a part was not read.
    assert [each for each in after["findings"] if not each["message"].startswith("Since the checkpoint")] == []
    assert [row for row in rows(run) if row in logged] == logged
    assert rows(run)[-1]["updates"] > logged[-1]["updates"]
    assert after["replay"]["steps"] >= before["replay"]["steps"]
    assert after["steps"] > before["steps"]
    assert keys(before) <= keys(after)
    assert keys(read_json(stored / "plan.json")) <= keys(read_json(run / "plan.json"))
    assert keys(read_json(stored / "provenance.json")) <= keys(new_provenance(inspect_machine(run)))
    assert logged[-1].keys() <= rows(run)[-1].keys()
