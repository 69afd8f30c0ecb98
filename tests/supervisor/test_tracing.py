"""Tracing real allocations in this process."""

import ctypes
import mmap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from snugrl.heartbeat import CALLBACK, OWN_WORK, STEP, Heartbeat
from snugrl.processes.tracing import trace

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


@pytest.mark.parametrize(
    ("call", "allocate", "source"),
    [
        (STEP, in_python, "env"),
        (CALLBACK, in_python, "callback"),
        (OWN_WORK, in_python, "learner"),
        (STEP, by_malloc, "env"),
        (CALLBACK, by_mmap, "callback"),
    ],
)
def test_the_keeper_is_named_with_the_line_where_python_sees_it(call, allocate, source):
    kept = []
    with Heartbeat() as beat, ThreadPoolExecutor(1) as thread:
        traced = thread.submit(trace, beat, 60)
        while not traced.done():
            for each in (STEP, CALLBACK, OWN_WORK):
                beat.enter(each, 0)
                np.ones(5 * SIZE)
                kept += [allocate()] if each == call and beat.meter else []
                beat.leave()
            time.sleep(0.001)
    for address in kept if allocate is by_malloc else ():
        LIBC.free(address)
    line = f"{__file__}:{in_python.__code__.co_firstlineno + 1}" if allocate is in_python else None
    assert traced.result() == {"source": source, "line": line}
