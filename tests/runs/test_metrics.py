"""The log of metrics, which all seeds share."""

import shutil
from pathlib import Path

import pytest

import snugrl
from snugrl.runs.folder import RunFolder
from snugrl.runs.metrics import EpisodeTotals, MetricsLog
from snugrl.system.files import read_rows
from tests.helpers import train_here
from tests.projects import kinds


def write(log, step, metrics):
    log.write(log.next_row(step, 0.0, metrics))


def test_adding_to_a_row_parses_no_earlier_one():
    log = MetricsLog(RunFolder(Path()), 0, log_episodes=False)
    Path("metrics.jsonl").write_text("this would not parse\n" * 5000)
    write(log, 10, {"loss": 1})
    write(MetricsLog(RunFolder(Path()), 1, log_episodes=False), 10, {"loss": 2})
    write(log, 10, {"eval_return": 3})
    Path("metrics.jsonl").write_text(Path("metrics.jsonl").read_text().replace("this would not parse\n", ""))
    assert [(row["loss"], row.get("eval_return")) for row in read_rows(Path("metrics.jsonl"))] == [(1, 3), (2, None)]


def test_a_seed_with_nothing_to_drop_leaves_the_log_alone():
    write(MetricsLog(RunFolder(Path()), 10, log_episodes=False), 10, {})
    before = Path("metrics.jsonl").stat()
    MetricsLog(RunFolder(Path()), 1, log_episodes=False).rewind(0, EpisodeTotals())
    assert Path("metrics.jsonl").stat().st_ino == before.st_ino


@pytest.mark.slow
def test_rows_that_are_lost_are_reported_once():
    whole = train_here("ppo", "CartPole-v1", steps=200, log_every=30, log_episodes=True, out="whole")
    for number, (file, keep) in enumerate(
        [("metrics", slice(2)), ("metrics", slice(-1)), ("metrics", slice(1, None)), ("episodes", slice(1))]
    ):
        log = Path(shutil.copytree("whole", f"cut-{number}"), f"{file}.jsonl")
        lines = log.read_text().splitlines(keepends=True)
        log.write_text("".join(lines[keep]))
        (found,) = snugrl.resume(log.parent, steps=260).summary["findings"]
        assert found["kind"] == "lost_rows"
        assert f"{file}.jsonl has lost {len(lines) - len(lines[keep])} of seed 0's rows" in found["message"]
    assert kinds(snugrl.resume("cut-0", steps=320)) == ["lost_rows"]
    assert kinds(snugrl.resume(whole.path, steps=260)) == []
