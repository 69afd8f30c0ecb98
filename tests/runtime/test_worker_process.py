"""What a worker process inherits, and its deadlines."""

import os
import time
from contextlib import closing, nullcontext

import pytest

from snugrl.errors import FaultError
from snugrl.runtime.processes import watchdog, worker
from snugrl.runtime.processes.worker import LocalChannel, Worker, WorkerConfig


class Chores:
    def open(self, beat, shared_memory):
        return nullcontext(self)

    def variable(self, name):
        return os.environ.get(name)

    def compute(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass
        return "computed"

    def sleep(self, seconds):
        time.sleep(seconds)


def started(environment=None, timeout=60.0, **options):
    return LocalChannel(WorkerConfig("Learner 1", Chores(), environment or {}, timeout, **options))


@pytest.mark.parametrize(("environment", "expected"), [({}, "1"), ({"JAX_NUM_CPU_DEVICES": "2"}, "2")])
def test_the_callers_cpu_devices_are_not_inherited_since_each_would_add_a_thread(monkeypatch, environment, expected):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
    with closing(started(environment)) as channel:
        assert Worker(channel, lambda _: None).call("variable", "JAX_NUM_CPU_DEVICES") == expected


@pytest.mark.slow
def test_a_learner_may_compile_for_longer_than_the_timeout_but_not_idle(monkeypatch):
    with closing(started(timeout=1.0, learns=True)) as channel:
        learner = Worker(channel, lambda _: None)
        learner.call("sleep", 0)
        for module, name in (worker, "_STARTUP_SECONDS"), (watchdog, "_STARTUP_SECONDS"):
            monkeypatch.setattr(module, name, 0.0)
        monkeypatch.setattr(watchdog, "_MIN_STALL_SECONDS", 2.0)
        assert learner.call("compute", 3) == "computed"
        with pytest.raises(FaultError, match="Learner 1 has done nothing"):
            learner.call("sleep", 60)
