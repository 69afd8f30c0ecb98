"""Measures the memory of processes, in bytes. A process that has exited has none."""

from __future__ import annotations

import ctypes
import gc
import os
import resource
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from snugrl.config.units import format_size
from snugrl.system.kernel_files import read_fields, read_text

_PROC = Path("/proc")
_MIN_LISTED_BYTES = 200 * 2**20
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MIN_BLOCK_BYTES = -1, -3, 2**20


def pss(pid: int) -> int:
    """Resident memory, with each shared page split among its users. Where the system has no PSS, RSS bounds it."""
    if size := read_fields(_PROC / str(pid) / "smaps_rollup").get("Pss"):
        return size
    if sys.platform == "linux":
        with suppress(psutil.Error):
            return psutil.Process(pid).memory_full_info().pss
    return _rss(pid)


def private_and_shared() -> tuple[int, int]:
    """This process's private memory, which each copy would add, and its PSS of the files that all copies map."""
    fields = read_fields(_PROC / "self/smaps_rollup")
    own = fields.get("Anonymous") or _rss(os.getpid())
    return own, max(0, fields.get("Pss", 0) - own)


def tree_pss(pid: int) -> int:
    """The PSS of a process and its descendants. The kernel walks every page for it, so ask sparingly."""
    return sum(map(pss, process_tree(pid)))


def tree_rss(pid: int) -> int:
    """A cheap upper bound on `tree_pss`: a shared page counts once for each process that maps it."""
    return sum(map(_rss, process_tree(pid)))


def peak_rss() -> int:
    """The most memory that this process has held."""
    # ru_maxrss survives exec on Linux, so a child would report the peak of its parent.
    if peak := read_fields(_PROC / "self/status").get("VmHWM"):
        return peak
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_rss() -> None:
    """Resets `peak_rss` to the current RSS."""
    with suppress(OSError):
        (_PROC / "self/clear_refs").write_text("5")


def address_space_room() -> int | None:
    """The most that this process could hold under `ulimit -v`, which also counts what is only reserved."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    memory = psutil.Process().memory_info()
    return None if limit == resource.RLIM_INFINITY else max(0, limit - (memory.vms - memory.rss))


def release_freed_memory() -> None:
    """Collects garbage, and returns the freed pages."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Has glibc return the freed pages that it would otherwise keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def reuse_freed_blocks(size: int) -> None:
    """Has glibc keep freed blocks of up to this size for the next call.

    It hands back any above 32 MiB at once, so each update would fault its temporaries in again: a quarter of its time.
    """
    if size > _MIN_BLOCK_BYTES and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        size = min(size, 2**29)
        mallopt(_MMAP_THRESHOLD, size + 2**20)
        mallopt(_TRIM_THRESHOLD, 2 * size)


def biggest_programs(count: int, exclude: Collection[int]) -> list[tuple[str, int, int]]:
    """The name, pid and resident bytes of the largest processes whose pids are not in `exclude`, largest first."""
    programs = [
        (process.info["name"] or "unknown", process.pid, process.info["memory_info"].rss)
        for process in psutil.process_iter(["name", "memory_info"])
        if process.pid not in exclude and process.info["memory_info"] and process.info["memory_info"].rss
    ]
    return sorted(programs, key=lambda program: -program[2])[:count]


def other_programs(own: Collection[int] = ()) -> list[str]:
    """A line for a message, if any program but this one and its `own` holds enough to be worth closing."""
    programs = [program for program in biggest_programs(3, {os.getpid(), *own}) if program[2] >= _MIN_LISTED_BYTES]
    listed = ", ".join(f"{name} (pid {pid}) {format_size(size)}" for name, pid, size in programs)
    return [f"Other programs that hold the most memory: {listed}."] if programs else []


def _rss(pid: int) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


def process_tree(pid: int) -> set[int]:
    """The ids of a process and its descendants."""
    # psutil reads every process on the machine to find children, so prefer the kernel's own lists.
    if not (_PROC / f"self/task/{os.getpid()}/children").exists():
        try:
            return {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
        except psutil.Error:
            return {pid}
    found, waiting = set(), {pid}
    while waiting:
        parent = waiting.pop()
        found.add(parent)
        with suppress(OSError):
            for thread in (_PROC / str(parent) / "task").iterdir():
                waiting |= set(map(int, read_text(thread / "children").split())) - found
    return found


def child_pids() -> set[int]:
    """The processes that this one's main thread has started."""
    return set(map(int, read_text(_PROC / f"self/task/{os.getpid()}/children").split()))
