"""The trainer's end of a worker: a process that answers calls in turn, and writes its steps to shared memory."""

from __future__ import annotations

import math
import mmap
import os
import pickle
import select
import signal
import socket
import struct
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, BinaryIO, NamedTuple, Protocol

from snugrl.errors import FaultError, SnugError
from snugrl.runtime.processes.faults import crash_fault, deserialize_error, error_reply
from snugrl.runtime.processes.process import CLOSE, Process
from snugrl.runtime.processes.watchdog import BUSY_TIMEOUTS, Watchdog
from snugrl.system.heartbeat import Heartbeat

POLL_SECONDS = 0.1
_EXIT_SECONDS = 5.0
_STARTUP_SECONDS = 300.0
"""For imports and compiling, on top of the deadline."""


class Service(Protocol):
    """The work that is sent to a worker. Calls go to the methods of the object that `open` gives."""

    def open(self, beat: Heartbeat, shared_memory: Any, /) -> AbstractContextManager[Any]: ...


class WorkerConfig(NamedTuple):
    """The arguments to start a worker, on this machine or another."""

    name: str
    service: Service
    environment: Mapping[str, str]
    timeout: float
    shared_bytes: int = 1
    learns: bool = False
    """Whether it compiles and updates as a trainer does. It may then take longer, as long as it is busy."""


class Channel(Protocol):
    """A connection to a worker. Requests and replies are pickles, so a relay passes them on unread."""

    shared_memory: Any
    """The worker's shared memory, as of its last reply."""

    def send(self, request: bytes) -> None: ...

    def receive(self, timeout: float) -> bytes | None:
        """None if there is none after `timeout` seconds. A crash or a hang comes as a reply too."""

    def interrupt(self) -> None:
        """Sends the worker SIGTERM."""

    def close(self) -> None: ...


class Worker:
    """A client that calls the methods of a worker's service. As a context manager, it ends the worker on exit."""

    def __init__(self, channel: Channel, on_wait: Callable[[float], None] = lambda seconds: None) -> None:
        """`on_wait` is called whenever a reply has not come yet, with the seconds waited so far."""
        self.channel, self._on_wait = channel, on_wait
        self._reply: bytes | None = None
        self._fault_reply: bytes | None = None
        self._waiting, self._waited = False, 0.0

    def send(self, method: str, *arguments: Any) -> None:
        # After a crash or a hang its envs cannot be trusted, so every later call fails the same way.
        self._reply, self._waiting, self._waited = self._fault_reply, True, 0.0
        if not self._fault_reply:
            self.channel.send(pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL))

    def ready(self, timeout: float) -> bool:
        self._reply = self._reply or self.channel.receive(timeout)
        if self._reply is None:
            self._waited += timeout
            self._on_wait(self._waited)
        return self._reply is not None

    def receive(self) -> Any:
        while not self.ready(POLL_SECONDS):
            pass
        assert self._reply is not None
        reply, self._reply, self._waiting = self._reply, None, False
        succeeded, result = pickle.loads(reply)
        if succeeded:
            return result
        error = deserialize_error(result)
        self._fault_reply = reply if isinstance(error, FaultError) and error.retry else None
        raise error

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Has the worker close its envs if it still can, and ends it."""
        # A fault that is known already says more than a failure to close a broken env.
        ignored = (SnugError,) if error_type or self._fault_reply else ()
        try:
            with suppress(*ignored):
                if not self._waiting:
                    self._fault_reply = None
                    self.call(CLOSE)
        finally:
            self.channel.close()


class LocalChannel:
    """A Channel to a worker process that it starts on this machine."""

    def __init__(self, config: WorkerConfig) -> None:
        self._name, self._learns = config.name, config.learns
        self._fault_reply: bytes | None = None
        ours, theirs = socket.socketpair()
        self._timeout, self._requests, self._replies = config.timeout, 0, 0
        if math.isfinite(longest := config.timeout + _STARTUP_SECONDS):
            # For a worker that stops halfway through a long message.
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", min(int(longest), 2**30), 0))
        with ExitStack() as stack, theirs, _anonymous_file() as shared:
            self._connection = stack.enter_context(Connection(ours.detach()))
            shared.truncate(config.shared_bytes)
            self.shared_memory = mmap.mmap(shared.fileno(), config.shared_bytes)
            job, descriptors = (config.name, config.service), (theirs.fileno(), shared.fileno())
            self._process = stack.enter_context(
                Process("snugrl.runtime.processes.worker_main", job, config.environment, descriptors)
            )
            self._stack = stack.pop_all()
        self._watchdog = Watchdog(self._process, config.timeout, config.name)
        self._poll = select.poll()
        self._poll.register(self._connection, select.POLLIN)

    def send(self, request: bytes) -> None:
        startup = _STARTUP_SECONDS if self._learns or not self._requests else 0.0
        self._watchdog.expect_reply(self._timeout * (BUSY_TIMEOUTS if self._learns else 1) + startup)
        self._requests += 1
        with suppress(OSError):  # `receive` tells how it ended.
            self._connection.send_bytes(request)

    def receive(self, timeout: float) -> bytes | None:
        if self._fault_reply:
            return self._fault_reply
        try:
            if not self._poll.poll(timeout * 1000):
                # A process that an env forked from C may keep the connection open after the worker has died.
                if (status := self._process.status()) is not None:
                    raise crash_fault(self._process, status, self._name, "env")
                self._watchdog.poll()
                if self._learns:
                    self._watchdog.poll_learner(training=False)
                return None
            try:
                # The first reply follows the envs' constructors, which start most of their processes.
                self._process.track_escaped(every=1.0 if self._replies else 0.0)
                self._replies += 1
                return self._connection.recv_bytes()
            except (EOFError, OSError):
                if (status := self._process.status(_EXIT_SECONDS)) is None:
                    raise self._watchdog.no_reply() from None
                raise crash_fault(self._process, status, self._name, "env") from None
        except FaultError as fault:
            self._process.kill()
            self._fault_reply = error_reply(fault, self._name)
            return self._fault_reply

    def interrupt(self) -> None:
        self._process.send(signal.SIGTERM)

    def close(self) -> None:
        with self._stack:
            self._process.track_escaped()
            # An idle worker exits when its connection closes, and this gives its envs' exit handlers a moment.
            self._connection.close()
            if self._replies == self._requests:
                self._process.status(_EXIT_SECONDS)


def _anonymous_file() -> BinaryIO:
    """Memory that the size of /dev/shm does not limit, and that no kill can leave behind."""
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create("snugrl"), "r+b")
    return tempfile.TemporaryFile()
