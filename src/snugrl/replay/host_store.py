"""The replay buffer in host memory. Every storage mode gives the same samples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugrl.envs.step import Arrays, add_prefix, strip_prefix
from snugrl.replay import layout as layouts
from snugrl.replay.columns import ChunkedColumn, PlainColumn
from snugrl.replay.frame_stacks import FrameStack
from snugrl.replay.layout import Layout
from snugrl.replay.paged_log import PagedLog
from snugrl.replay.sampler import prioritize_new_windows, sample_windows
from snugrl.replay.shards import Shard
from snugrl.replay.storage_modes import StorageMode


class HostStore:
    """A ring buffer of rows in NumPy, with large columns in chunks that may be compressed and spilled to `folder`."""

    def __init__(self, layout: Layout, mode: StorageMode, folder: Path = Path()) -> None:
        self.layout, self.storage_mode = layout, mode
        self._ticks, self._chunk = mode.ring_ticks(layout), mode.chunk_ticks
        self._log = PagedLog(mode.cap_bytes, folder)
        ring, compress = (self._ticks, layout.envs), mode.storage != "memory"
        self._chunked = {
            name: ChunkedColumn(
                layout.columns[name],
                mode.stacks.get(name, FrameStack()),
                *ring,
                self._chunk,
                self._log,
                compress=compress,
            )
            for name in mode.chunked(layout)
        }
        self._plain = {
            name: PlainColumn(column, *ring) for name, column in layout.columns.items() if name not in self._chunked
        }
        self._starts = self._ticks // layout.stride + 1
        self._carries = {
            name: PlainColumn(column, self._starts, layout.envs) for name, column in layout.carries.items()
        }
        self._tree = np.zeros(layout.tree.shape if layout.tree else 0, np.float32)
        self._max_priority = np.ones((), np.float32)
        self._window = np.arange(layout.window)[:, None]
        self.added = 0
        """Ticks written so far."""

    @property
    def filled(self) -> int:
        return min(self.added, self.layout.ticks)

    @property
    def oldest(self) -> int:
        """The first tick that is still needed: the oldest row's stack may begin in the chunk before its own."""
        return max(0, ((self.added - self.filled) // self._chunk - 1) * self._chunk)

    @property
    def stored_bytes(self) -> int:
        """All that the stored rows take, in memory and on the disk."""
        layout = self.layout
        resident = self.storage_mode.resident_row_bytes(layout) + layout.tree_bytes / layout.rows
        unsealed = sum(column.open_bytes for column in self._chunked.values())
        return round(self.filled * layout.envs * resident) + self._log.live_bytes + unsealed

    @property
    def spilled_bytes(self) -> int:
        return self._log.spilled_bytes

    def add(self, rows: Arrays) -> None:
        """Copies in one row per env. Carries are read only where a window starts."""
        layout, tick = self.layout, self.added
        for name, plain in self._plain.items():
            plain.add(tick, rows[name])
        for name, chunked in self._chunked.items():
            chunked.add(tick, rows[name], rows["first"])
        if self._carries and tick % layout.stride == 0:
            for name, carry in self._carries.items():
                carry.add(tick // layout.stride, rows[name])
        if layout.tree:
            start = (tick - layout.window + 1) % self._ticks * layout.envs
            marked = self._plain[layout.marks].flat[start : start + layout.envs] if layout.marks else True
            prioritize_new_windows(layout, np, self._tree, self._max_priority, tick % layout.ticks, self.filled, marked)
        self.added += 1
        if self._chunked and self.added % self._chunk == 0:
            self._log.forget_before(min(column.offset_of(self.oldest) for column in self._chunked.values()))
            self._log.spill()

    def end_episodes(self, envs: Sequence[int]) -> None:
        """Makes the newest row of these envs a final one. No save may have come since it was added."""
        self._plain["last"].flat[(self.added - 1) % self._ticks * self.layout.envs + np.array(envs)] = True

    def sample(self, draws: NDArray[np.uint32], out: Arrays) -> tuple[NDArray[np.int64], NDArray[np.float32] | None]:
        """Fills `out`, from `Layout.batch`, with the windows that `draws` pick. Gives their ids and priorities."""
        layout, filled = self.layout, self.filled
        offsets, envs, priorities = sample_windows(layout, np, draws, self.added % layout.ticks, filled, self._tree)
        starts = offsets + (self.added - filled)
        self.read(starts, envs, out)
        return starts * layout.envs + envs, priorities

    def read(self, starts: NDArray[np.int64], envs: NDArray[np.int64], out: Arrays) -> None:
        """Fills `out` with the windows of these envs that begin at these ticks."""
        layout = self.layout
        rows = (starts + self._window) % self._ticks * layout.envs + envs
        for name, plain in self._plain.items():
            plain.flat.take(rows, 0, out[name], "clip")  # The default mode would gather into a buffer first.
        for name, chunked in self._chunked.items():
            chunked.gather(starts, envs, out[name])
        for name, carry in self._carries.items():
            carry.flat.take(starts // layout.stride % self._starts * layout.envs + envs, 0, out[name], "clip")

    def gather(self, name: str, ticks: NDArray[np.int64], envs: NDArray[np.int64]) -> Any:
        """One column's value in each of these rows."""
        if name in self._plain:
            return self._plain[name].flat[ticks % self._ticks * self.layout.envs + envs]
        column = self.layout.columns[name]
        out = np.zeros((1, len(ticks), *column.shape), column.dtype)
        if len(ticks):
            self._chunked[name].gather(ticks, envs, out)
        return out[0]

    def update_priorities(self, ids: NDArray[np.int64], priorities: NDArray[np.float32]) -> None:
        """Sets the priorities of those windows that have not been overwritten since they were sampled."""
        layout = self.layout
        assert layout.tree
        starts, envs = np.divmod(ids, layout.envs)
        leaves = starts % layout.ticks // layout.stride * layout.envs + envs
        current = starts >= self.added - self.filled
        layout.tree.update(np, self._tree, leaves, priorities, current)
        self._max_priority = np.array(priorities.max(initial=float(self._max_priority), where=current), np.float32)

    def rows(self, name: str, ticks: range) -> NDArray[Any]:
        """A copy of one column, as [ticks, envs, ...]."""
        return (self._plain[name] if name in self._plain else self._chunked[name]).rows(ticks)

    def copy_from(self, source: HostStore) -> None:
        """Fills a new store from a shorter one of plain columns, which has not yet overwritten a row."""
        self.refill((shard for shard in source.shards(0) if shard.kind != "priorities"), source.added)
        if self.layout.tree:
            leaves = np.arange(source.layout.rows // source.layout.stride)
            self.layout.tree.update(np, self._tree, leaves, source._tree.reshape(-1)[leaves], leaves >= 0)
            self._max_priority = source._max_priority

    def shards(self, since: int) -> Iterator[Shard]:
        """All that is stored, but for the rows before tick `since`, where an earlier save's `rows` shards stopped."""
        start, sealed = max(since, self.oldest), self.added // self._chunk * self._chunk
        while start < sealed:
            shard = self._rows_shard(start, sealed)
            start = shard.stop
            yield shard
        if recent := range(sealed, self.added):
            chunked = {name: column.rows(recent) for name, column in self._chunked.items()}
            yield Shard("recent", sealed, self.added, self._plain_rows(recent) | chunked)
        step = max(1, layouts.SHARD_BYTES // (self._tree[:1].nbytes or 1))
        for start in range(0, len(self._tree), step):
            part = self._tree[start : start + step]
            yield Shard("priorities", start, start + len(part), {"priorities": part, "highest": self._max_priority})

    def refill(self, shards: Iterable[Shard], added: int) -> None:
        """Fills a new store from the shards of one with the same layout and stacks, in whatever storage."""
        self.added = added
        for kind, start, stop, arrays in shards:
            if kind == "priorities":
                self._tree[start:stop], self._max_priority = arrays["priorities"], arrays["highest"]
            else:
                self._load(range(start, stop), arrays)

    def _rows_shard(self, start: int, sealed: int) -> Shard:
        """Whole chunks from `start`, until they are worth a file."""
        layout, stop, size = self.layout, start, 0
        plain = round(self._chunk * layout.envs * self.storage_mode.resident_row_bytes(layout))
        chunks: dict[str, list[bytes]] = {name: [] for name in self._chunked}
        while stop < sealed and size < layouts.SHARD_BYTES:
            for name, column in self._chunked.items():
                compressed = column.compressed_chunks(stop)
                chunks[name] += compressed
                size += sum(map(len, compressed))
            stop, size = stop + self._chunk, size + plain
        arrays = self._plain_rows(range(start, stop))
        for name, column in self._chunked.items():
            arrays |= add_prefix(f"{name}/zstd", column.to_arrays(range(start, stop), chunks[name]))
        return Shard("rows", start, stop, arrays)

    def _plain_rows(self, ticks: range) -> Arrays:
        starts = self.layout.starts_within(ticks.start, ticks.stop)
        carries = {name: carry.rows(starts) for name, carry in self._carries.items()}
        return {name: plain.rows(ticks) for name, plain in self._plain.items()} | carries

    def _load(self, ticks: range, arrays: Arrays) -> None:
        start = ticks.start
        for name, carry in self._carries.items():
            carry.load_rows(self.layout.starts_within(start, start).start, arrays[name])
        for name, plain in self._plain.items():
            if name in arrays:
                plain.load_rows(start, arrays[name])
            else:
                plain.load_chunks(start, strip_prefix(f"{name}/zstd", arrays))
        for name, chunked in self._chunked.items():
            if name in arrays:
                rows = arrays[name].view(self.layout.columns[name].dtype)
                for tick in range(max(start, self.oldest), ticks.stop):
                    chunked.add(tick, rows[tick - start], arrays["first"][tick - start])
                self._log.spill()
            else:
                chunked.load_chunks(start, strip_prefix(f"{name}/zstd", arrays), self.oldest)
