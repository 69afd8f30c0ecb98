"""Callbacks and loggers that are given as objects run in the calling process."""

import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import snugrl
from snugrl.runtime import run_recorder
from tests.errors import raises
from tests.helpers import odd, small, train_here, without_time


class RowCollector:
    def __init__(self):
        self.rows, self.closed, self.lock = [], False, threading.Lock()  # It cannot be pickled.

    def __call__(self, row):
        self.rows.append(row)

    def close(self):
        self.closed = True


@pytest.mark.slow
def test_every_kind_of_callable_gets_each_row_once_across_a_restart_and_a_resume():
    history, closed_over, instance, logger = [], [], RowCollector(), RowCollector()

    def kill_the_trainer(row):
        if len(history) == 3:
            next(each for each in psutil.Process().children() if "snugrl.runtime.trainer_main" in each.cmdline()).kill()

    given = {"callbacks": [history.append, lambda row: closed_over.append(row), instance], "loggers": [logger]}
    settings = small("ppo", steps=300, log_every=30, workers=0) | given
    run = snugrl.train("ppo", odd("Plain"), **settings | {"callbacks": [*given["callbacks"], kill_the_trainer]})
    assert without_time(history) == without_time(run.metrics)
    assert run.summary["restarts"] == 1
    resumed = snugrl.resume(run.path, steps=400, supervise=False, **given)
    for rows in (history, closed_over, instance.rows, logger.rows):
        assert [row["step"] for row in rows] == [row["step"] for row in resumed.metrics]
    assert logger.closed


@pytest.mark.slow
def test_a_resume_calls_the_stored_copy_of_a_callback():
    def note(row):
        with Path("called").open("a") as file:
            print(row["step"], file=file)

    run = snugrl.resume(train_here("ppo", odd("Plain"), steps=60, log_every=30, callbacks=[note]).path, steps=120)
    assert list(map(int, Path("called").read_text().split())) == [row["step"] for row in run.metrics]


def test_a_callback_that_raises_ends_the_run_with_its_traceback_and_a_checkpoint():
    def broken(row):
        if row["step"] > 50:
            raise ValueError("no more")

    with raises("callback_crash", "callback-0", "ValueError: no more", "in broken", kind=snugrl.RunError) as caught:
        train_here("ppo", odd("Plain"), steps=300, log_every=30, callbacks=[broken], out="run")
    assert isinstance(caught.value.__cause__, ValueError)
    assert 50 < snugrl.load("run").step < 100


@pytest.mark.slow
def test_a_callback_that_hangs_is_abandoned_at_the_timeout():
    def wait(row):
        time.sleep(600)

    settings = small("ppo", steps=60, timeout=2, max_restarts=1, workers=0)
    with raises("callback_hang", "callback-0", "in wait", kind=snugrl.RunError) as caught:
        snugrl.train("ppo", odd("Plain"), **settings, callbacks=[wait])
    assert caught.value.details["restarts"] == 1


@pytest.mark.slow
def test_the_measured_peak_covers_what_the_parent_takes_for_the_report(monkeypatch):
    held = []
    monkeypatch.setattr(run_recorder, "write_report", lambda *_, **__: held.append(np.ones(2**30, np.uint8)))
    run = snugrl.train("ppo", odd("Plain"), **small("ppo", steps=60, workers=0))
    assert run.summary["memory"]["measured_bytes"] > 2**30
