"""Traces a leak in this process: to the calls that it happens in and, for Python's allocations, to a line."""

from __future__ import annotations

import ctypes
import sysconfig
import time
import tracemalloc
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from snugrl.system.heartbeat import NO_CALL, Heartbeat, source_of

_FRAMES = 12
_CONCLUSIVE_BYTES = 2 * 2**20
_MIN_BYTES = 2**19
_RSS_DISCOUNT = 4
"""RSS is divided by this, since it is less exact than the other measures."""
_PACKAGE = str(Path(__file__).parents[2])
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<")
_LEARNER = source_of(NO_CALL)
Retained = Counter[tuple[int, str]]
"""Retained bytes, by measure and source."""


@dataclass(frozen=True)
class LeakTrace:
    """The `source` that leaks, such as "env", and the `line` that allocates the memory, if Python can see one."""

    source: str
    line: str | None = None

    @property
    def found_nothing(self) -> bool:
        """The learner is blamed for whatever no other source explains."""
        return self.source == _LEARNER and self.line is None


class _Mallinfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("gap", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


class _Meter:
    """A count of the bytes that each source retains, by three measures, the most exact first: tracemalloc, malloc, RSS.

    RSS alone would blame whoever next needs the free blocks that a leak has used up.
    """

    def __init__(self) -> None:
        self._mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
        if self._mallinfo:
            self._mallinfo.restype = _Mallinfo
        self._process, self._source = psutil.Process(), ""
        self._sizes = self._measure()
        self.retained: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0, 0])

    def __call__(self, call: int) -> None:
        if (source := source_of(call)) != self._source:
            sizes = self._measure()
            for index, (before, after) in enumerate(zip(self._sizes, sizes, strict=True)):
                self.retained[self._source][index] += after - before
            self._source, self._sizes = source, sizes

    def _measure(self) -> tuple[int, int, int]:
        heap = self._mallinfo() if self._mallinfo else _Mallinfo()
        rss = self._process.memory_info().rss
        return tracemalloc.get_traced_memory()[0], heap.used + heap.mapped, rss // _RSS_DISCOUNT


def _evidence(retained: Mapping[str, list[int]]) -> Retained:
    """No source counts for more than the whole process has grown, since one may free what another allocates.

    The learner's RSS is left out, since it grows with the replay buffer.
    """
    sizes = {source: list(own) for source, own in list(retained.items())}
    totals = [sum(each) for each in zip(*sizes.values(), strict=True)]
    measures = ((measure, source) for source in sizes if source for measure in range(2 if source == _LEARNER else 3))
    return Counter({(measure, source): min(sizes[source][measure], totals[measure]) for measure, source in measures})


def trace_leak(beat: Heartbeat, seconds: float) -> LeakTrace:
    """Takes up to `seconds`. Only growth in two laps in a row counts, so a buffer in use is not taken for a leak."""
    started_here, deadline = not tracemalloc.is_tracing(), time.monotonic() + seconds
    if started_here:
        tracemalloc.start(_FRAMES)
    retained, last_lap = Retained(), Retained()
    lines, last_lap_lines, traced = Counter[str](), Counter[str](), _bytes_by_line()
    while max(retained.values(), default=0) < _CONCLUSIVE_BYTES and time.monotonic() < deadline:
        meter = beat.meter = _Meter()
        ends = min(deadline, time.monotonic() + seconds / 2)
        while time.monotonic() < ends:
            time.sleep(0.1)
            if max(_evidence(meter.retained).values(), default=0) >= _CONCLUSIVE_BYTES:
                break
        beat.meter = None  # A snapshot's own memory must not count for any source.
        lap, before, traced = _evidence(meter.retained), traced, _bytes_by_line()
        retained, last_lap = last_lap & lap, lap
        lines, last_lap_lines = last_lap_lines & (traced - before), traced - before
    if started_here:
        tracemalloc.stop()
    largest = max(_MIN_BYTES, *retained.values(), 0)
    suspects = sorted((measure, -size, source) for (measure, source), size in retained.items() if size >= largest / 3)
    line = next((line for line, size in lines.most_common(1) if size >= largest / 3), None)
    return LeakTrace(suspects[0][2] if suspects else _LEARNER, line or None)


def _bytes_by_line() -> Counter[str]:
    lines: Counter[str] = Counter()
    for statistic in tracemalloc.take_snapshot().statistics("traceback"):
        lines[_line_of(statistic.traceback)] += statistic.size
    return lines


def _line_of(traceback: tracemalloc.Traceback) -> str:
    """The innermost frame of the user's own code, or else of a library's."""
    if any(frame.filename == __file__ for frame in traceback):
        return ""
    frames = [frame for frame in reversed(traceback) if not frame.filename.startswith(_PACKAGE)]
    own = (frame for frame in frames if not frame.filename.startswith(_LIBRARIES))
    frame = next(own, frames[0] if frames else None)
    return f"{frame.filename}:{frame.lineno}" if frame else ""
