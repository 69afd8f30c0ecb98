"""The parent's end of a trainer process: starts it, and reads its events and its output."""

from __future__ import annotations

import codecs
import os
import pickle
import selectors
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress

from snugrl.runs.events import Event, Output, decode
from snugrl.runtime.processes.process import NO, YES, Process

_EXIT_SECONDS = 5.0
_MAX_OUTPUT_LINE = 2**16


class TrainerProcess(ExitStack):
    """A trainer, started on a job. As a context manager, it kills the trainer and its descendants on exit."""

    def __init__(self, job: object, environment: Mapping[str, str], inherit: tuple[int, ...]) -> None:
        """`inherit` are further descriptors that the trainer holds open, such as the run folder's lock."""
        super().__init__()
        with ExitStack() as stack, ExitStack() as child_ends:
            self._selector = stack.enter_context(selectors.DefaultSelector())

            def listen(ours: int, theirs: int, parse: Callable[[str], Event]) -> tuple[int, int]:
                stack.callback(os.close, ours)
                child_ends.callback(os.close, theirs)
                self._selector.register(ours, selectors.EVENT_READ, _LineParser(parse))
                return ours, theirs

            ours, theirs = socket.socketpair()
            self._socket, child_socket = listen(ours.detach(), theirs.detach(), decode)
            _, output = listen(*os.pipe(), Output)
            process = Process("snugrl.runtime.trainer_main", job, environment, (child_socket, *inherit), output)
            self.process = stack.enter_context(process)
            self.enter_context(stack.pop_all())

    def events(self, timeout: float) -> Iterator[Event]:
        """The events that arrive within `timeout` seconds. What the trainer or an env prints comes as `Output`."""
        for key, _ in self._selector.select(timeout):
            data = b""
            with suppress(ConnectionResetError):  # It died with an answer unread.
                data = os.read(key.fd, 2**16)
            if not data:
                self._selector.unregister(key.fileobj)
            yield from key.data.feed(data)

    def start_next(self, job: object, environment: Mapping[str, str], inherit: tuple[int, ...]) -> None:
        """Gives another job to a trainer that has ended its last."""
        with tempfile.TemporaryFile() as file:
            pickle.dump(dict(environment), file)
            pickle.dump(job, file)
            file.seek(0)
            with suppress(OSError), self._connection() as connection:  # Its status tells how it ended.
                socket.send_fds(connection, [YES], [file.fileno(), *inherit])

    def _connection(self) -> socket.socket:
        connection = socket.socket(fileno=os.dup(self._socket))
        connection.setblocking(True)  # Whatever default timeout the caller has set.
        return connection

    def answer(self, yes: bool) -> None:
        """Answers an event that the trainer has sent with `Link.ask`."""
        with suppress(OSError):
            os.write(self._socket, YES if yes else NO)

    def drain(self) -> Iterator[Event]:
        """The events that are still in the pipes once the trainer has exited, or ended its job."""
        deadline = time.monotonic() + 1
        while self._selector.select(0) and time.monotonic() < deadline:
            yield from self.events(0)

    def wait_for_exit(self) -> Iterator[Event]:
        """Gives a trainer that has sent its result a moment to run its envs' exit handlers."""
        self.process.track_escaped()
        with suppress(OSError), self._connection() as connection:
            connection.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.process.status() is None and time.monotonic() < deadline:
            yield from self.events(0.01)
        yield from self.drain()


class _LineParser:
    """A parser that turns a stream of bytes into one event for each line."""

    def __init__(self, parse: Callable[[str], Event]) -> None:
        self._parse, self._partial = parse, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, data: bytes) -> Iterator[Event]:
        *lines, self._partial = (self._partial + self._decoder.decode(data)).split("\n")
        if self._parse is Output and self._partial and (not data or len(self._partial) > _MAX_OUTPUT_LINE):
            lines.append(self._partial)
            self._partial = ""
        return map(self._parse, lines)
