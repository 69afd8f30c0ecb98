"""`snugrl ls`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from snugrl.cli.main import run as command
from snugrl.runs.folder import RunFolder
from tests.helpers import HERE, contents
from tests.runs.report.folders import write_run, write_sweep
from tests.stored.keys import require_released_keys

STORED = HERE / "stored" / "format-2"


def listed(capfd, *arguments):
    assert command(["ls", *arguments, "--json"]) == 0
    printed = json.loads(capfd.readouterr().out)
    if printed["runs"]:
        require_released_keys("ls", printed)
    return {entry["out"]: entry for entry in printed["runs"]}


def test_it_lists_runs_and_sweeps_and_nothing_else(capfd):
    shutil.copytree(STORED / "ppo", "runs/old/a")
    write_sweep("runs/grid", [{"algo.name": name} for name in ("ppo", "dqn", "a2c")], [-5, -2, -9])
    Path("runs/figures").mkdir()
    Path("runs/notes.txt").touch()
    before = contents("runs")
    sweep, run = listed(capfd).values()
    assert list(run.values()) == ["runs/old/a", "run", "finished", "ppo", "CartPole-v1", 123, 38.75, 0, None]
    assert list(sweep.values()) == [
        "runs/grid",
        "sweep",
        "unfinished",
        "ppo, dqn, a2c",
        "CartPole-v1",
        200,
        -2,
        0,
        None,
    ]
    assert [entry["algo"] for entry in listed(capfd, "runs/grid").values()] == ["ppo", "dqn", "a2c"]
    assert command(["ls", "runs/old/a"]) == 0
    assert capfd.readouterr().out.split()[-7:] == ["runs/old/a", "run", "finished", "ppo", "CartPole-v1", "123", "38.8"]
    assert contents("runs") == before


def test_a_run_without_a_summary_is_running_or_unfinished_at_its_checkpoint(capfd):
    Path(shutil.copytree(STORED / "ppo", "runs/a"), "summary.json").unlink()
    with RunFolder(Path("runs/a")).locked():
        assert listed(capfd)["runs/a"]["status"] == "running"
    entry = listed(capfd)["runs/a"]
    assert entry["status"] == "unfinished"
    assert entry["steps"] == 123


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("config.yaml", "env: ["),
        ("config.yaml", None),
        ("summary.json", "{"),
        ("summary.json", '{"status": "finished", "steps": "many"}'),
        ("sweep.json", "{}"),
    ],
)
def test_a_damaged_folder_is_listed_and_so_are_those_after_it(file, text, capfd):
    path = write_run("runs/a") / file
    write_run("runs/b")
    if text:
        path.write_text(text)
    else:
        path.unlink()
    damaged, intact = listed(capfd).values()
    assert damaged["status"] == "damaged"
    assert "runs/a" in damaged["error"]
    assert intact["status"] == "finished"


def test_only_a_folder_that_is_named_has_to_exist(capfd):
    assert listed(capfd) == {}
    assert command(["ls", "nowhere", "--json"]) == 2
    assert json.loads(capfd.readouterr().out)["code"] == "file_not_found"


def test_it_runs_no_code_and_imports_no_jax():
    Path("mine.py").write_text("open('ran', 'w')")
    write_run("runs/a", settings={"env": "mine.py:make"})
    script = "import sys; from snugrl.cli.main import run; sys.exit(run(['ls']) or 'jax' in sys.modules)"
    assert " mine.py:make" in subprocess.check_output([sys.executable, "-c", script], text=True)
    assert not Path("ran").exists()
