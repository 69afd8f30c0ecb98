"""One trainer process, in a process group that cannot outlive the parent."""

from __future__ import annotations

import codecs
import json
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from snugrl import heartbeat
from snugrl.heartbeat import Heartbeat
from snugrl.machine.usage import process_tree

# It leads the group, and kills it once the parent's end of the pipe closes. Unlike a death signal, that also reaches
# the processes that an env started; unlike a thread, it works while an env holds the GIL. Each line that it reads
# lists the processes that have left the group.
_REAPER = "trap '' INT TERM HUP; while read line; do strays=$line; done; kill -KILL $strays 0"
_PACKAGE = Path(__file__).parents[1]
_EXIT_SECONDS = 5.0
_LONGEST_LINE = 2**16


class Child:
    """Use as a context manager: leaving it ends the trainer and all that it started."""

    def __init__(self, job: object, environment: Mapping[str, str], inherit: tuple[int, ...]) -> None:
        """`inherit` are further descriptors that the trainer holds open, such as the run folder's lock."""
        with ExitStack() as stack:
            job_file, beat_file, self._stack_file = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
            pickle.dump((job, sys.path), job_file)
            job_file.seek(0)
            beat_file.truncate(heartbeat.SIZE)
            self.beat = stack.enter_context(Heartbeat(beat_file.fileno()))
            events, events_end = os.pipe()
            stack.callback(os.close, events)
            try:
                quiet = subprocess.DEVNULL
                reaper = subprocess.Popen(
                    ["/bin/sh", "-c", _REAPER], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
                )
                self._group, self._to_reaper = stack.enter_context(reaper).pid, reaper.stdin
                files = (job_file.fileno(), events_end, beat_file.fileno(), self._stack_file.fileno())
                path = [os.environ["PYTHONPATH"]] if os.environ.get("PYTHONPATH") else []
                if str(_PACKAGE.parent) not in path and _PACKAGE.parent.name not in ("site-packages", "dist-packages"):
                    path.append(str(_PACKAGE.parent))
                self._process = subprocess.Popen(
                    # -P: a user's random.py in the working directory must not stand in for the real one.
                    [sys.executable, "-P", "-u", "-m", "snugrl.trainer.main", *map(str, files)],
                    stdin=quiet,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=files + inherit,
                    process_group=self._group,
                    env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(path)},
                )
            finally:
                os.close(events_end)
            self.pid = stack.enter_context(self._process).pid
            self._strays: set[psutil.Process] = set()
            stack.callback(self._kill)
            assert self._process.stdout is not None
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._selector.register(self._process.stdout, selectors.EVENT_READ, _Lines(events=False))
            self._selector.register(events, selectors.EVENT_READ, _Lines(events=True))
            self._stack = stack.pop_all()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def messages(self, seconds: float) -> Iterator[tuple[str, dict[str, Any]]]:
        """The events that arrive within `seconds`. What the trainer or an env prints comes as `output`."""
        for key, _ in self._selector.select(seconds):
            data = os.read(key.fd, 2**16)
            if not data:
                self._selector.unregister(key.fileobj)
            for line in key.data.feed(data):
                yield json.loads(line) if key.data.events else ("output", {"text": line})

    def remaining(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """What is still in the pipes once the trainer has gone."""
        deadline = time.monotonic() + 1
        while self._selector.select(0) and time.monotonic() < deadline:
            yield from self.messages(0)

    def status(self) -> int | None:
        """Its exit status, minus the signal that ended it, or None while it runs."""
        return self._process.poll()

    def send(self, number: int) -> None:
        self._process.send_signal(number)

    def note_strays(self) -> None:
        """Remembers the processes that have left the group, so that they can still be ended."""
        strays = {process for process in self._strays if process.is_running()}
        for pid in process_tree(self.pid) if self.status() is None else ():
            with suppress(psutil.Error, OSError):
                if os.getpgid(pid) != self._group:
                    strays.add(psutil.Process(pid))
        if strays != self._strays and self._to_reaper:
            with suppress(OSError):
                os.write(self._to_reaper.fileno(), f"{' '.join(str(stray.pid) for stray in strays)}\n".encode())
        self._strays = strays

    def let_exit(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Gives a trainer that has reported a moment to run its envs' exit handlers."""
        self.note_strays()
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.status() is None and time.monotonic() < deadline:
            yield from self.messages(0.01)
        yield from self.remaining()

    def stack(self) -> str:
        """Where the trainer is, or was when it crashed, without snugrl's own frames."""
        if self.status() is None:
            self.send(heartbeat.STACK_SIGNAL)
            time.sleep(0.3)
        self._stack_file.seek(0)
        lines = self._stack_file.read().decode(errors="replace").splitlines()
        frames = [line for line in lines if line.startswith("  File") and str(_PACKAGE) not in line]
        return "\n".join(line for line in frames[:12] if "<frozen" not in line)

    def _kill(self) -> None:
        self.note_strays()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._group, signal.SIGKILL)
        for process in self._strays:
            with suppress(psutil.Error):
                process.kill()


class _Lines:
    """Cuts a stream of bytes into lines of text."""

    def __init__(self, *, events: bool) -> None:
        self.events = events
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rest = ""

    def feed(self, data: bytes) -> list[str]:
        *lines, self._rest = (self._rest + self._decoder.decode(data)).split("\n")
        if not self.events and self._rest and (not data or len(self._rest) > _LONGEST_LINE):
            lines.append(self._rest)
            self._rest = ""
        return lines
