"""A dataset in a host store, from which windows are sampled as from a replay buffer."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays
from snugrl.errors import InputError
from snugrl.replay.dataset import Dataset
from snugrl.replay.host_store import HostStore
from snugrl.replay.layout import Layout, columns_of
from snugrl.replay.shards import Shard
from snugrl.replay.storage_modes import MIN_CHUNKED_BYTES, DataSample, StorageMode, measure_sample

_SAMPLE_ROWS, _SAMPLE_BYTES, _SAMPLE_EPISODES = 2048, 16 * 2**20, 16
_DIGEST = "data_sha256"


def dataset_layout(dataset: Dataset, like: Layout) -> Layout:
    """Its episodes end to end, as those of one env. Padding parts those held out, and lets any row start a window."""
    return Layout(like.columns, dataset.rows + 4 * like.window, 1, like.window)


def dataset_samples(batch: int, share: float) -> int:
    """How many of a batch come from the dataset. The replay buffer gives at least one."""
    return min(batch - 1, max(1, round(share * batch)))


def survey_dataset(dataset: Dataset, spec: Spec) -> DataSample:
    """How its observations stack and compress, from the start of some episodes that are spread over it."""
    order = sorted({*np.linspace(0, len(dataset.lengths) - 1, _SAMPLE_EPISODES).astype(int).tolist()})
    large = {name: x for name, x in columns_of(spec.zero_step().obs).items() if x.nbytes >= MIN_CHUNKED_BYTES}
    rows = min(_SAMPLE_ROWS, _SAMPLE_BYTES // max(1, sum(x.nbytes for x in large.values()))) // len(order) + 8
    names = *large, "first"
    parts = [{name: episode[name][:rows].copy() for name in names} for episode in dataset.episodes(spec, order)]
    sample = {name: np.concatenate([part[name] for part in parts])[:, None] for name in names}
    return measure_sample(large, sample) if large else DataSample()


class DatasetStore:
    """Streams a dataset into a HostStore. A `held_out` share of its episodes, evenly spread, is sampled apart.

    Args:
        pulse: Called after each episode, since loading may take longer than a trainer may be silent.
    """

    def __init__(
        self,
        dataset: Dataset,
        spec: Spec,
        like: Layout,
        mode: StorageMode,
        folder: Path,
        held_out: float,
        pulse: Callable[[], None],
    ) -> None:
        self._dataset, self._digest, layout = dataset, hashlib.sha256(), dataset_layout(dataset, like)
        count = len(dataset.lengths)
        held = min(count - 1, max(round(held_out * count), held_out > 0))
        apart = {*((np.arange(held) + 0.5) * count / max(held, 1)).astype(int).tolist()}
        self._parts = [number for number in range(count) if number not in apart], sorted(apart)
        self._starts: list[range] = []
        """For training and then for the held-out episodes, the ticks at which windows start."""
        self.has_held_out = bool(held)
        self.store = HostStore(layout, mode, folder)
        self.store.refill(self._shards(spec, layout, pulse), layout.ticks)

    def sample(self, draws: Any, out: Arrays, *, held_out: bool = False) -> tuple[Any, Any]:
        """Fills `out` with the windows that `draws` pick, and gives their ticks and envs."""
        span = self._starts[held_out]
        starts = span.start + ((draws[0].astype(np.int64) << 30) + (draws[1] >> 2)) % len(span)
        self.store.read(starts, np.zeros_like(starts), out)
        return starts, np.zeros_like(starts)

    def snapshot(self) -> Arrays:
        """A checkpoint holds only this of the dataset, which is read again on resume."""
        return {_DIGEST: np.frombuffer(self._digest.digest(), np.uint8)}

    def require_same(self, saved: Mapping[str, Any]) -> None:
        if not np.array_equal(saved[_DIGEST], self.snapshot()[_DIGEST]):
            raise InputError(
                f"The dataset {self._dataset.name} has changed since this run began. Put it back as it was, or start "
                "a new run on it with init_from=DIR.",
                code="dataset_changed",
            )

    def _shards(self, spec: Spec, layout: Layout, pulse: Callable[[], None]) -> Iterator[Shard]:
        padding = {name: np.zeros((layout.window, *x.shape), x.dtype) for name, x in layout.columns.items()}
        padding |= {name: ~padding[name] for name in ("first", "last", "legal") if name in padding}
        tick = 0
        for part in self._parts:
            began = tick
            with closing(self._dataset.episodes(spec, part)) as episodes:  # type: ignore[type-var]
                for columns in (each for rows in ([padding], episodes, [padding]) for each in rows):
                    stop = tick + len(columns["first"])
                    for name in sorted(columns):
                        self._digest.update(np.ascontiguousarray(columns[name]).data)
                    yield Shard("recent", tick, stop, {name: column[:, None] for name, column in columns.items()})
                    tick = stop
                    pulse()
            # A recurrent network learns from a window's later rows too, so some start in the padding.
            self._starts.append(range(began + 1, tick - layout.window))
