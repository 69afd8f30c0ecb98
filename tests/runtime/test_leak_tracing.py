"""Tracing real allocations in this process."""

import ctypes
import mmap
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from snugrl.runtime.leaks import Leak, LeakDetector
from snugrl.runtime.processes.control_channel import Mailbox, TraceRequest
from snugrl.runtime.processes.leak_tracing import LeakTrace, trace_leak
from snugrl.runtime.supervisor.monitored_process import MonitoredProcess
from snugrl.system.heartbeat import CALLBACK, NO_CALL, STEP, Heartbeat

LIBC = ctypes.CDLL(None)
LIBC.malloc.restype, LIBC.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
SIZE = 100_000


def in_python():
    return np.ones(SIZE, np.uint8)


def by_malloc():
    return LIBC.malloc(SIZE)


def by_mmap():
    (pages := mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE)).write(bytes(SIZE))
    return pages


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("call", "allocate", "source"),
    [
        (STEP, in_python, "env"),
        (CALLBACK, in_python, "callback"),
        (NO_CALL, in_python, "learner"),
        (STEP, by_malloc, "env"),
        (CALLBACK, by_mmap, "callback"),
    ],
)
def test_a_trace_names_the_leaking_source_and_the_line_if_python_sees_it(call, allocate, source):
    leaked = []
    with Heartbeat() as beat, ThreadPoolExecutor(1) as thread:
        traced = thread.submit(trace_leak, beat, 60)
        while not traced.done():
            for each in (STEP, CALLBACK, NO_CALL):
                beat.enter(each, 0)
                np.ones(5 * SIZE)
                if each == call and beat.meter:
                    leaked.append(allocate())
                beat.leave()
            time.sleep(0.001)
    for address in leaked if allocate is by_malloc else ():
        LIBC.free(address)
    line = f"{__file__}:{in_python.__code__.co_firstlineno + 1}" if allocate is in_python else None
    assert traced.result() == LeakTrace(source, line)


def test_each_lap_of_a_trace_lasts_as_long_as_the_leak_took_to_detect(tmp_path):
    trainer = MonitoredProcess(
        "trainer", 1, Mailbox(tmp_path, 1), 0.0, members=[SimpleNamespace(pid=1, memory=LeakDetector())]
    )
    trainer.leak = Leak(rate=20 * 2**20, seconds=12.0)
    assert not trainer.request_trace(0.0)
    assert trainer.mailbox.receive(TraceRequest) == TraceRequest(seconds=24)


@pytest.mark.parametrize(("found", "is_reported"), [(LeakTrace("learner"), False), (LeakTrace("env"), True)])
def test_a_trace_of_one_burst_that_found_nothing_is_made_again_once_the_leak_is_detected(tmp_path, found, is_reported):
    """A callback that leaks every three seconds would otherwise be reported as the learner."""
    trainer = MonitoredProcess(
        "trainer", 1, Mailbox(tmp_path, 1), 0.0, members=[SimpleNamespace(pid=1, memory=LeakDetector())]
    )
    trainer.memory.add(0.0, 0)
    trainer.memory.add(0.1, 40 * 2**20)
    assert not trainer.request_trace(0.1)
    assert trainer.mailbox.receive(TraceRequest) == TraceRequest(seconds=3)

    trainer.trace, trainer.leak = found, Leak(rate=10 * 2**20, seconds=9.0)
    assert trainer.request_trace(9.0) == is_reported
    assert trainer.mailbox.receive(TraceRequest) == (None if is_reported else TraceRequest(seconds=18))

    trainer.trace = found
    assert trainer.request_trace(27.0), "the long trace stands, whatever it has found"
