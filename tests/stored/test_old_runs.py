"""Run folders that earlier releases stored must open whole. make.py stores them."""

import json
import math
import pickle
import platform
import shutil
from pathlib import Path

import pytest

import snugrl
from snugrl.algorithms.resolve import merge_config, resolve
from snugrl.algorithms.traits import EnvTraits
from snugrl.experiments import reporting
from snugrl.replay import Buffer
from snugrl.runs.folder import RunFolder
from snugrl.runs.provenance import new_provenance
from snugrl.system.files import FORMAT, read_json
from snugrl.system.limits import inspect_machine
from tests.helpers import cli, rows
from tests.stored.keys import keys, require_released_keys
from tests.stored.make import HERE, RUNS, behaviour

STORED = sorted(config.parent for config in HERE.glob("format-*/*/config.yaml"))
RELEASED = ("format-1",)
CASES = [pytest.param(run, marks=pytest.mark.every_case) if run.parent.name in RELEASED else run for run in STORED]


def lasting(data):
    """The keys inside these come and go with the run."""
    return keys(data, passing=("verdict", "findings", "adjustments", "gpus"))


def test_every_format_has_its_runs():
    assert {folder.parent.name for folder in STORED} == {f"format-{n}" for n in range(1, FORMAT + 1)}
    assert {folder.name for folder in STORED if folder.parent.name == f"format-{FORMAT}"} == set(RUNS)


@pytest.mark.parametrize("name", ["integers", "sac", "selfplay"])
def test_its_config_trains_with_its_own_settings_and_not_todays_defaults(name):
    run = Path(shutil.copytree(HERE / "format-1" / name, name))
    (config := run / "config.yaml").write_text(config.read_text().replace("preset: none", "preset: auto"))
    assert resolve(merge_config({}, config)) == RunFolder(run).read_settings()


@pytest.mark.slow
@pytest.mark.parametrize("stored", CASES, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_it_acts_as_it_did_and_goes_on_with_all_that_it_had(stored, rank_promotion):
    made_by = read_json(stored / "provenance.json")["versions"]["python"].split(".")[:2]
    if any(stored.glob("code/*.pkl")) and made_by != list(platform.python_version_tuple()[:2]):
        pytest.skip("a pickled function holds the bytecode of one version of Python")
    run = Path(shutil.copytree(stored, stored.name))
    assert behaviour(run) == pytest.approx(json.loads(stored.with_suffix(".json").read_text()), abs=1e-4)
    before, logged = read_json(run / "summary.json"), rows(run)
    assert "Learning" in reporting.report([run], None).read_text()

    assert math.isfinite(snugrl.evaluate(run, episodes=2, supervise=False, trust_code=True)["eval_return"])

    after = snugrl.resume(run, steps=before["steps"] + 60, trust_code=True).summary
    # Another processor or library makes a resume inexact. Anything else means that a part was not read.
    assert [each for each in after["findings"] if not each["message"].startswith("Since the checkpoint")] == []
    assert [row for row in rows(run) if row in logged] == logged
    assert rows(run)[-1]["updates"] > logged[-1]["updates"]
    assert after["replay"]["steps"] >= before["replay"]["steps"]
    assert after["steps"] > before["steps"]
    assert lasting(before) <= lasting(after)
    assert lasting(read_json(stored / "plan.json")) <= lasting(read_json(run / "plan.json"))
    provenance = new_provenance(inspect_machine(run), RunFolder(run).read_settings())
    provenance["env_traits"] = vars(EnvTraits())  # Added once the env is built.
    assert lasting(read_json(stored / "provenance.json")) - {"given"} <= lasting(provenance)
    then = json.loads(stored.with_suffix(".resumed.json").read_text())
    then = {key: value for key, value in then.items() if value is not None}
    if getattr(RunFolder(run).read_settings().algo, "two_hot_mean", None) == "values":
        # These are means over bins of up to 5e8, so they change with the last bit of a probability.
        then = {key: value for key, value in then.items() if key not in ("value", "policy_loss")}
    assert {key: rows(run)[-1][key] for key in then} == pytest.approx(then, rel=1e-3, abs=1e-5)
    if stored.name == "python":
        assert Path("called.txt").read_text().split()[-1] == str(after["steps"])


@pytest.mark.slow
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.every_case
def test_a_sweep_goes_on(version):
    shutil.copytree(HERE / f"format-{version}" / "sweep", "sweep")
    done = cli("resume", "sweep", "steps=200", "--json")
    assert [(run["settings"], run["status"]) for run in done.json["runs"]] == [({"algo.lr": 0.01}, "finished")]
    steps = [row["step"] for row in rows(done.json["runs"][0]["out"])]
    assert steps[0] < 120 < 200 <= steps[-1]
    require_released_keys("sweep", done.json)


@pytest.mark.slow
@pytest.mark.parametrize("version", range(2, FORMAT + 1))
@pytest.mark.every_case
def test_a_study_opens_and_keeps_its_winner(version):
    stored = snugrl.Search(shutil.copytree(HERE / f"format-{version}" / "study", "study"))
    assert len(stored.best.summary["seeds"]) == 2
    done = cli("resume", "study", "--json")
    assert done.json["trials"] == stored.summary["trials"]
    assert done.json["best"] == stored.summary["best"]
    require_released_keys("tune", done.json)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("pickled", [False, True])
def test_a_stored_buffer_gives_its_steps_and_priorities(version, pickled):
    stored = HERE / f"format-{version}" / "buffer"
    if pickled:
        buffer = pickle.loads(stored.with_suffix(".pkl").read_bytes())
    else:
        buffer = Buffer.load(shutil.copytree(stored, "buffer"))
    batch = buffer.sample(200)
    assert (len(buffer), set(batch.reward.tolist()) <= set(range(20, 60))) == (40, True)
    assert (batch.obs["picture"] == batch.reward[:, None, None]).all()
    assert (batch.next_obs["picture"] == batch.reward[:, None, None] + 1).all()
    assert 0.5 < (batch.reward == 30).mean() < 1
