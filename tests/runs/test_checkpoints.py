import errno
from pathlib import Path

import numpy as np
import pytest

from snugrl import RunError
from snugrl.runs.checkpoints import Checkpoints
from tests.errors import raises
from tests.helpers import contents


def write(checkpoints, step, files=None):
    files = files or [("state", {"x": np.full(3, step)})]
    checkpoints.write("step", {"step": step, "tick": step, "marks": [step // 10 * 10]}, files, keep=2)


@pytest.fixture
def checkpoints():
    made = Checkpoints(Path("seed-0"))
    for step in (11, 22, 33):
        write(made, step)
    return made


def test_the_newest_checkpoints_are_kept_and_found_by_exact_or_round_step(checkpoints):
    assert [checkpoint.step for checkpoint in checkpoints.newest_first()] == [33, 22]
    assert checkpoints.at(20).read("state")["x"].tolist() == checkpoints.at(22).read("state")["x"].tolist() == [22] * 3
    with raises("no_such_checkpoint", "20, 30"):
        checkpoints.at(11)


def test_a_full_disk_leaves_the_earlier_checkpoints_as_they_were(checkpoints):
    def files():
        yield "state", {"x": np.zeros(3)}
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents("seed-0")
    with raises("write_failed", "No space left", kind=RunError):
        write(checkpoints, 44, files())
    assert contents("seed-0") == before


def flip(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip(path / "state.safetensors"),
        lambda path: (path / "state.safetensors").unlink(),
        lambda path: (path / "manifest.json").write_text("{"),
        lambda path: (path / "manifest.json").write_text((path / "manifest.json").read_text().replace("30", "31", 1)),
    ],
    ids=["a bit", "a file", "cut manifest", "edited manifest"],
)
def test_a_damaged_checkpoint_is_passed_over_for_the_one_before(checkpoints, damage):
    newest, older = checkpoints.newest_first()
    damage(newest.path)
    found, damaged = checkpoints.latest()
    assert found.step == 22
    assert list(damaged) == [newest.path]
    flip(older.path / "state.safetensors")
    with raises("damaged_checkpoint", "seed-0"):
        checkpoints.latest()


def test_writing_a_snapshot_keeps_the_others_without_looking_at_them(monkeypatch):
    """Self-play writes thousands, and would otherwise slow down as it goes."""
    snapshots, listed = Checkpoints(Path("snapshots")), []
    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "newest_first", lambda *arguments: listed.append(arguments) or [])
        for step in (1, 10, 100):
            snapshots.write("pool", {"step": step, "tick": step}, [("policy", {"x": np.full(1, step)})], keep=None)
    assert listed == []
    assert [each.step for each in snapshots.newest_first("pool")] == [100, 10, 1]
    assert [each.read("policy")["x"].item() for each in snapshots.newest_first("pool", 10)] == [10]
