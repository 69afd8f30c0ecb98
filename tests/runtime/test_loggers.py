"""A logger's process: what it is given, and what happens when it fails."""

from contextlib import closing
from pathlib import Path

import pytest

from snugrl.config.references import UserCode
from snugrl.runs.loggers.sinks import LoggerJob
from snugrl.runtime.supervisor import loggers
from snugrl.runtime.supervisor.loggers import LoggerProcess
from snugrl.system.files import append_rows, as_lines, write_atomically
from tests.helpers import settings_of, wait_for

SOURCE = """
import time

def note(row):
    print(row["step"], file=open("seen", "a"))

def picky(row):
    note(row)
    assert row["step"] != 2, "not this one"

def broken(row):
    raise ValueError("no")

def stuck(row):
    note(row)
    time.sleep(600 * (row["step"] == 2))

def buffered(row, files=[]):
    files += [] if files else [open("seen", "a")]
    files[0].write(f"{row['step']} ")
"""


def rows_of(*steps):
    return [{"seed": 0, "step": step} for step in steps]


def logged_steps():
    return list(map(int, Path("seen").read_text().split())) if Path("seen").exists() else []


def follow(name, until, timeout=300):
    Path("mine.py").write_text(SOURCE)
    findings, settings = [], settings_of("ppo", "CartPole-v1", timeout=timeout)
    job = LoggerJob(f"{Path('mine.py').resolve()}:{name}", Path.cwd(), settings, UserCode())
    logger = LoggerProcess(job, {}, findings.append)
    try:
        for condition in until:
            wait_for(lambda: logger.poll() or condition())  # noqa: B023
        logger.finish()
        wait_for(lambda: logger.poll() or not logger.process)
    finally:
        logger.close()
    return findings


def test_a_logger_gets_each_step_once_across_a_rewind_and_a_new_process():
    metrics = Path("metrics.jsonl")
    append_rows(metrics, rows_of(1, 2, 3))

    def rewind():
        write_atomically(metrics, as_lines(rows_of(1, 2, 3, 4)))
        return True

    assert follow("note", [lambda: len(logged_steps()) == 3, rewind]) == []
    append_rows(metrics, rows_of(5))
    assert follow("note", []) == []
    assert logged_steps() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("name", "kinds", "message", "steps"),
    [
        ("picky", ["crash"], "not this one", [1, 2, 3, 4]),
        pytest.param("broken", ["crash", "crash"], "line 12, in broken", [], marks=pytest.mark.slow),
        pytest.param("stuck", ["hang"], "line 16 in stuck", [1, 2, 3, 4], marks=pytest.mark.slow),
    ],
)
def test_a_logger_that_fails_or_blocks_is_reported_and_restarted(name, kinds, message, steps, monkeypatch):
    monkeypatch.setattr(loggers, "_MIN_TIMEOUT", 0)
    append_rows(Path("metrics.jsonl"), rows_of(1, 2, 3, 4))
    findings = follow(name, [], timeout=2)
    assert [each["kind"] for each in findings] == kinds
    assert logged_steps() == steps
    assert message in findings[0]["message"]


def test_a_logger_that_has_idled_is_not_stuck_and_its_files_are_flushed(monkeypatch):
    monkeypatch.setattr(loggers, "_LAST_ROW_SECONDS", 0.5)
    Path("mine.py").write_text(SOURCE)
    append_rows(Path("metrics.jsonl"), rows_of(1, 2))
    job = LoggerJob(f"{Path('mine.py').resolve()}:buffered", Path.cwd(), settings_of("ppo", "CartPole-v1"), UserCode())
    with closing(LoggerProcess(job, {}, print)) as logger:
        wait_for(lambda: logger.poll() or (logger.ready and logger.stuck_on_a_row))
        logger.finish()
        assert not logger.stuck_on_a_row
        wait_for(lambda: logger.poll() or not logger.process)
    assert logged_steps() == [1, 2]
