"""A sweep's folder: after a kill, with many runs, when it moves, and with secrets."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import snugrl
from snugrl.experiments.sweeps.packing import Packer
from snugrl.experiments.sweeps.sweep import resume, sweep
from snugrl.runs.code import read_stored_code
from snugrl.runs.trust import Consent
from snugrl.system.files import read_json, write_json
from tests.errors import raises
from tests.helpers import HERE, cli, contents, finish, odd, rows, small, start, wait_for, words

ENVS = HERE / "runs" / "envs.py"
GIVEN = {"algo.name": "ppo", "env": f"{ENVS}:Lottery", "steps": 10, "cores": 1}
FITS = {"fits": True, "memory": {"peak_bytes": 2**20}, "gpus": []}


class Reached(Exception):
    """The sweep has come as far as starting its first tasks."""


def first_tasks(monkeypatch, command):
    """Runs `command` up to its first training tasks, which it gives. Planning is taken to succeed."""
    planned = []

    def run(self, tasks, on_poll):
        if tasks and tasks[0].method == "train":
            raise Reached(tasks, planned)
        planned.extend(tasks)
        return [(task.name, FITS) for task in tasks]

    monkeypatch.setattr(Packer, "run", run)
    with pytest.raises(Reached) as reached:
        command()
    return reached.value.args


def configs(folder):
    return {path.parent.name: path.read_text() for path in Path(folder).glob("[0-9]*/config.yaml")}


# It forks for each operation in turn, and the child kills itself just before that one.
KILLER = """
import itertools, os, signal, sys
from pathlib import Path
from snugrl.experiments.sweeps.packing import Packer
from snugrl.experiments.sweeps.sweep import sweep

Packer.run = lambda *_: os._exit(0)
given, exists = eval(sys.argv[1]), sys.argv[2] == "True"
# Only the first operations differ in a folder that exists.
for number in [*range(14), 10**6] if exists else itertools.count():
    Path(str(number), "grid" * exists).mkdir(parents=True)
    if not (child := os.fork()):
        os.chdir(str(number))
        left = itertools.count(number, -1)

        def hook(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if (writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")) and not next(left):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
        sweep(given, {"seed": [3]}, None, Path("grid"))
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(status)
"""


@pytest.mark.slow
@pytest.mark.parametrize("exists", [False, True], ids=["a new folder", "an empty folder"])
def test_a_sweep_goes_on_after_a_kill_at_any_file_operation_of_its_layout(exists, monkeypatch):
    subprocess.run([sys.executable, "-B", "-c", KILLER, repr(GIVEN), str(exists)], check=True, capture_output=True)
    *killed, whole = sorted(Path().iterdir(), key=lambda path: int(path.name))
    expected = configs(whole / "grid")
    assert len(killed) > 12
    assert len(expected) == 1
    for place in killed:
        again, resumed = place / "grid", shutil.copytree(place, f"{place}-copy") / Path("grid")
        first_tasks(monkeypatch, lambda: sweep(GIVEN, {"seed": [3]}, None, again))  # noqa: B023
        assert configs(again) == expected
        # In a folder that was there before, nothing tells of the sweep until its first file is written.
        if (resumed / "sweep.json").exists() or (resumed.exists() and not exists):
            first_tasks(monkeypatch, lambda: resume(resumed, {}))  # noqa: B023
            assert configs(resumed) == expected


def test_the_first_of_a_thousand_runs_starts_before_the_others_are_planned_or_made(monkeypatch):
    grid = {"seed": list(range(100)), "envs": list(range(1, 11))}
    for command in (lambda: sweep(GIVEN, grid, None, Path("grid")), lambda: resume(Path("grid"), {})):
        (task,), planned = first_tasks(monkeypatch, command)
        assert task.name == "000-seed=0_envs=1"
        assert not planned
        assert len(configs("grid")) <= 2


def test_code_that_a_sweeps_file_names_needs_a_signature_or_trust(monkeypatch):
    first_tasks(monkeypatch, lambda: sweep(GIVEN, {"seed": [0]}, None, Path("grid")))
    own = read_json(Path("grid/sweep.json"))
    for part in ("fixed", "changes"):
        write_json(Path("grid/sweep.json"), own | {part: own[part] | {"callbacks": ["/theirs.py:run"]}})
        with raises("untrusted_code", "theirs.py", "--trust-code"):
            resume(Path("grid"), {})
    write_json(Path("grid/sweep.json"), own)
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("colleague").resolve()))
    with raises("untrusted_code", "--trust-code"):
        resume(Path("grid"), {})
    (task,), _ = first_tasks(monkeypatch, lambda: resume(Path("grid"), {}, Consent(trust_code=True)))
    assert task.service.consent.trust_code


@pytest.mark.slow
def test_an_edit_reaches_no_run_of_a_sweep_under_way_and_is_refused_on_resume():
    source = ENVS.read_text().replace("float(action)", "1.0")
    Path("own.py").write_text(source)
    grid = ["--vary", "seed=[0,1]", "cores=1", "--out", "grid", "--json"]
    process = start("sweep", "ppo", "own.py:PaysItsAction", *words(small("ppo", steps=30)), *grid)
    wait_for(lambda: configs("grid") or process.poll() is not None)
    Path("own.py").write_text(source.replace("1.0, True", "2.0, True"))
    done = finish(process)
    assert [done.json["held_out_return"], *(run["eval_return"] for run in done.json["runs"])] == [1, 1, 1], done.err
    with raises("experiment_changed", "own.py", "--allow-changes"):
        resume(Path("grid"), {"steps": 60})


def test_runs_that_have_not_started_take_a_fixed_file_on_resume(monkeypatch):
    Path("own.py").write_text("broken")
    first_tasks(monkeypatch, lambda: sweep(GIVEN | {"env": "own.py:Lottery"}, {"seed": [0]}, None, Path("grid")))
    shutil.copy(ENVS, "own.py")
    (task,), _ = first_tasks(monkeypatch, lambda: resume(Path("grid"), {}))
    assert [each.text for each in read_stored_code(Path("grid", task.name, "code")).code.sources.values()] == [
        ENVS.read_bytes()
    ]


@pytest.mark.parametrize("damage", [{"runs": {}}, {"runs": {"../x": {}}}, {"runs": {"x": 1}}, {"fixed": None}])
def test_a_damaged_sweep_file_is_refused(damage):
    Path("grid").mkdir()
    write_json(Path("grid/sweep.json"), {"fixed": {}, "runs": {"0": {}}, "shared": {}, "changes": {}} | damage)
    with raises("damaged_record", "sweep.json"):
        resume(Path("grid"), {})


def test_a_run_that_is_a_link_is_refused(monkeypatch):
    first_tasks(monkeypatch, lambda: sweep(GIVEN, {"seed": [0]}, None, Path("grid")))
    Path("grid/0-seed=0").symlink_to(Path("grid/0-seed=0").rename("elsewhere").resolve())
    with raises("link_in_folder", "0-seed=0"):
        resume(Path("grid"), {})


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_large_sweep_makes_all_its_folders_stops_and_writes_only_where_its_folder_has_moved():
    grid = ["--vary", f"seed={list(range(20))}", "cores=1", "--out", "grid", "--json"]
    process = start("sweep", "ppo", odd("Slow"), *words(small("ppo", steps=10**6, log_every=32)), *grid)
    wait_for(lambda: (len(configs("grid")) == 20 and rows("grid/00-seed=0")) or process.poll() is not None)
    Path("grid").rename("moved")
    Path("grid").mkdir()
    process.send_signal(signal.SIGTERM)
    done = finish(process)
    assert done.code == 143, done.err
    assert Path(done.json["out"]).name == "moved"
    assert not list(Path("grid").iterdir())
    assert len(read_json(Path("moved/summary.json"))["runs"]) == 20
    assert list(Path("moved").glob("00-*/checkpoints/seed-0/step-*"))


@pytest.mark.slow
def test_a_secret_reaches_the_env_and_no_file_that_others_can_read():
    grid = ["--vary", "env_args.token=[swordfish,'${env:SIM_TOKEN}']", "env_args.fail_at=30", "max_restarts=0"]
    command = ["sweep", "ppo", f"{ENVS}:Guarded", *words(small("ppo", steps=100)), *grid, "--out", "grid", "--json"]
    done = cli(*command, env=os.environ | {"SIM_TOKEN": "jellyfish"})
    assert "403 for ***" in done.json["runs"][0]["error"]
    assert "403 for ${env:SIM_TOKEN}" in done.json["runs"][1]["error"]
    assert cli("report", "grid").code == 0
    assert "fish" not in done.out + done.err + " ".join(contents("grid"))
    holding = [Path(name) for name, data in contents("grid").items() if b"swordfish" in data or b"jellyfish" in data]
    assert sorted(path.name for path in holding) == ["config.yaml", "sweep.json"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in holding} == {0o600}

    by_variable = next(Path(run["out"]) for run in done.json["runs"] if "${env:" in run["label"])
    with raises("variable_not_set", "SIM_TOKEN"):
        snugrl.resume(by_variable, supervise=False, memory="auto")
