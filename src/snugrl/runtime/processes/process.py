"""Spawns a Python process in a process group that cannot outlive its parent."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from snugrl.runtime.processes import tags
from snugrl.runtime.processes.control_channel import ControlChannel
from snugrl.system import heartbeat
from snugrl.system.heartbeat import Heartbeat
from snugrl.system.signals import signal_all
from snugrl.system.usage import process_tree

# The reaper leads the group, and kills it once the parent's end of the pipe closes. Unlike a death signal, it reaches
# processes that an env started; unlike a thread, it works while an env holds the GIL. Each line that it reads
# lists the processes that have left the group. Daemons leave unnoticed, and are found by their tag, which is $1.
_REAPER = """trap '' INT TERM HUP USR1 USR2 XCPU; while read line; do escaped=$line; done
for round in 1 2 3; do
  tagged=$(grep -ls "^Max file locks  *$1 " /proc/[0-9]*/limits | cut -d/ -f3)
  [ "$1" != 0 ] && [ -n "$tagged" ] && kill -s KILL $tagged
done
kill -s KILL -- $escaped 0"""
_REAPER_NAME = "snugrl-reaper"
_KILL_ROUNDS = 3
YES, NO = b"y", b"n"
"""A parent's answers to its trainer."""
CLOSE = "close"
"""A trainer's last call to its worker."""
_PACKAGE = Path(__file__).parents[2]
_open_processes: set[Process] = set()


class Process(ExitStack):
    """A child process with a heartbeat. As a context manager, it kills the process and its descendants on exit."""

    def __init__(
        self,
        module: str,
        job: object,
        environment: Mapping[str, str],
        descriptors: tuple[int, ...],
        output: int | None = None,
    ) -> None:
        """Runs `module`, which gets the job and the descriptors from a ChildContext. It prints to `output`."""
        super().__init__()
        with ExitStack() as stack:
            job_file, beat_file, self._stack_file = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
            self._tag = tags.new_tag()
            pickle.dump((self._tag, sys.path), job_file)
            pickle.dump(job, job_file)
            job_file.seek(0)
            beat_file.truncate(heartbeat.SIZE)
            self.beat = stack.enter_context(Heartbeat(beat_file.fileno()))
            devnull = subprocess.DEVNULL
            reaper = subprocess.Popen(
                ["/bin/sh", "-c", _REAPER, _REAPER_NAME, str(self._tag)],
                stdin=subprocess.PIPE,
                stdout=devnull,
                stderr=devnull,
                process_group=0,
                env={"PATH": f"{os.defpath}{os.pathsep}{os.environ.get('PATH', '')}"},
            )
            tags.set_tag(reaper.pid, tags.NO_TAG)  # It must outlive its parent, to clean up after it.
            self._group, self._to_reaper = stack.enter_context(reaper).pid, reaper.stdin
            files = (job_file.fileno(), beat_file.fileno(), self._stack_file.fileno(), *descriptors)
            path = [os.environ["PYTHONPATH"]] if os.environ.get("PYTHONPATH") else []
            if str(_PACKAGE.parent) not in path and _PACKAGE.parent.name not in ("site-packages", "dist-packages"):
                path.append(str(_PACKAGE.parent))
            # XLA has at least a thread for each device, so the caller's number of them would change a run's rounding.
            variables = {**os.environ, "JAX_NUM_CPU_DEVICES": "1", **environment, "PYTHONPATH": os.pathsep.join(path)}
            self._process = subprocess.Popen(
                # -P: a user's random.py in the working directory must not stand in for the real one.
                [sys.executable, "-P", "-u", "-m", module, *map(str, files)],
                stdin=devnull,
                stdout=output,
                stderr=output,
                pass_fds=files,
                process_group=self._group,
                env=variables,
            )
            self.pid = stack.enter_context(self._process).pid
            self._escaped: set[psutil.Process] = set()
            self._tracked_at = time.monotonic()
            stack.callback(self.kill)
            _open_processes.add(self)
            stack.callback(_open_processes.discard, self)
            self.enter_context(stack.pop_all())

    def status(self, timeout: float = 0.0) -> int | None:
        """Its exit status, minus the signal that ended it, or None if it still runs after `timeout` seconds."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout) if timeout else self._process.poll()
        return None

    def is_alone(self) -> bool:
        """Whether all that it has started has ended, daemons too."""
        return process_tree(self.pid) | tags.tagged_pids([self._tag]) == {self.pid}

    def send(self, number: int) -> None:
        self._process.send_signal(number)

    def track_escaped(self, every: float = 0.0) -> None:
        """Records the descendants that have left the group, which cannot be found once the process has died."""
        if (now := time.monotonic()) - self._tracked_at < every:
            return
        self._tracked_at = now
        escaped = {process for process in self._escaped if process.is_running()}
        for pid in process_tree(self.pid) if self.status() is None else ():
            with suppress(psutil.Error, OSError):
                if os.getpgid(pid) != self._group and not _is_reaper(pid):
                    escaped.add(psutil.Process(pid))
        if escaped != self._escaped and self._to_reaper:
            with suppress(OSError):
                os.write(self._to_reaper.fileno(), f"{' '.join(map(str, _with_their_groups(escaped)))}\n".encode())
        self._escaped = escaped

    def stack(self) -> str:
        """Where the process is, or was when it crashed, without snugrl's own frames."""
        if self.status() is None:
            self.send(heartbeat.STACK_SIGNAL)
            time.sleep(0.3)
        self._stack_file.seek(0)
        lines = self._stack_file.read().decode(errors="replace").splitlines()
        frames = [line for line in lines if line.startswith("  File") and str(_PACKAGE) not in line]
        return "\n".join(line for line in frames[:12] if "<frozen" not in line)

    def kill(self) -> None:
        self.track_escaped()
        signal_all([-self._group, *_with_their_groups(self._escaped)], signal.SIGKILL)
        for _ in range(_KILL_ROUNDS):  # One may start another meanwhile.
            signal_all(tags.tagged_pids([self._tag]), signal.SIGKILL)


def descendant_pids() -> set[int]:
    """The pids of every open Process and its descendants, except for the reapers."""
    running = [process for process in list(_open_processes) if process.status() is None]
    trees = {pid for process in running for pid in process_tree(process.pid)}
    child_tags = set(map(tags.tag_of, trees)) - {tags.tag_of(os.getpid())}
    return {pid for pid in trees | tags.tagged_pids(child_tags) if not _is_reaper(pid)}


def _is_reaper(pid: int) -> bool:
    with suppress(psutil.Error, OSError):
        return os.getpgid(pid) == pid and _REAPER_NAME in psutil.Process(pid).cmdline()
    return False


def _with_their_groups(escaped: set[psutil.Process]) -> list[int]:
    """Each process, and any group that it leads, which has the children that it has started since it was tracked."""
    return [target for process in escaped for target in (-process.pid, process.pid)]


class ChildContext:
    """The child's end of a Process: its job, descriptors, heartbeat and control channel."""

    def __init__(self) -> None:
        self._job_file, beat_file, stack_file, *self.descriptors = map(int, sys.argv[1:])
        del sys.argv[1:]  # An env may parse them.
        # JAX warns of every fork, but only a child that uses JAX can hang, and the deadline reports that.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
        # These write from C, so they work while an env holds the GIL.
        faulthandler.enable(stack_file, all_threads=False)
        faulthandler.register(heartbeat.STACK_SIGNAL, stack_file, all_threads=False)
        for descriptor in self.descriptors:
            os.set_inheritable(descriptor, False)
        self.beat = Heartbeat(beat_file)
        self.control = ControlChannel(self.beat)

    def job(self) -> Any:
        with os.fdopen(self._job_file, "rb") as source:
            tag, sys.path[:] = pickle.load(source)
            if tag:
                tags.set_tag(os.getpid(), tag)
            return pickle.load(source)
