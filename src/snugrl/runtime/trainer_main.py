"""The trainer process: runs the jobs that its parent gives it, one at a time, and reports as lines of JSON."""

from __future__ import annotations

import gc
import os
import pickle
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from snugrl.runtime.hangs import abandoning_stuck_calls
from snugrl.runtime.processes.control_channel import ControlChannel
from snugrl.runtime.processes.faults import serialize_error
from snugrl.runtime.processes.process import YES, ChildContext
from snugrl.system.signals import StopRequests

_MAX_FILES = 8


@contextmanager
def _without_gc() -> Iterator[None]:
    """For imports. Their objects are never garbage, and scanning them again and again slows every start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _first_job(child: ChildContext) -> Any:
    with _without_gc():
        job = child.job()
        if hasattr(job, "import_modules"):
            job.import_modules()
    return job


def _next_job(child: ChildContext, job_file: int) -> Any:
    """Reads a later job, once what the last one has left is gone."""
    from snugrl.envs.importing import unload
    from snugrl.system.usage import release_freed_memory, reset_peak_rss

    unload()
    release_freed_memory()
    reset_peak_rss()
    with os.fdopen(job_file, "rb") as source:
        os.environ.update(pickle.load(source))
        child.control = ControlChannel(child.beat)
        return pickle.load(source)


def _wait_for_files(channel: int) -> list[int]:
    """The next job's file and the descriptors to hold during it. Empty once the parent has hung up."""
    files: list[int] = []
    with suppress(OSError), socket.socket(fileno=os.dup(channel)) as parent:
        parent.setblocking(True)  # Whatever default timeout an env has set.
        files = socket.recv_fds(parent, 1, _MAX_FILES)[1]
    for file in files:
        os.set_inheritable(file, False)
    return files


def main() -> None:
    child, stop = ChildContext(), StopRequests()
    channel, *held = child.descriptors
    with stop.listening(), stop.guarded(), os.fdopen(channel, "w", buffering=1) as events:

        def signalled() -> bool:
            return stop.requested() or child.beat.stop_asked

        def stopping() -> bool:
            return signalled() or child.control.exit_requested

        def ask(event: Event) -> bool:
            emit(event)
            return os.read(channel, 1) == YES

        def emit(event: Event) -> None:
            events.write(encode(event) + "\n")

        # These imports are slow, so they wait until the signal handlers are installed.
        with _without_gc():
            from snugrl.runs.events import Ended, Event, Link, encode

        def run(read_job: Callable[[], Any], held: list[int]) -> None:
            result = error = None
            try:
                job = read_job()
                with abandoning_stuck_calls(stop, child.beat):
                    result = job.run(Link(emit, child.beat, stopping, ask, signalled))
            except Exception as failure:
                error = serialize_error(failure)
            for descriptor in held:
                os.close(descriptor)
            emit(Ended(result, error, next(iter(stop.signals), None)))

        run(partial(_first_job, child), held)
        while files := _wait_for_files(channel):
            run(partial(_next_job, child, files[0]), files[1:])


if __name__ == "__main__":
    main()
