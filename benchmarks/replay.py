"""What the compressed replay takes per Atari step, and how that and sampling grow with its capacity.

python benchmarks/replay.py [games] [scaling]
"""

import argparse
import os
import statistics
import sys
import time
import zlib
from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np

from snugrl.algorithms.resolve import resolve_env
from snugrl.config.references import UserCode
from snugrl.envs.step import step_columns
from snugrl.envs.vector.base import step_envs
from snugrl.envs.vector.env_calls import open_envs
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.replay.host_store import HostStore
from snugrl.replay.layout import Layout, columns_of
from snugrl.replay.storage_modes import StorageMode, footprint
from snugrl.resources.probe import probe_env
from snugrl.system.heartbeat import Heartbeat
from snugrl.system.usage import pss, release_freed_memory

GAMES = ("Pong", "Breakout", "Seaquest", "MsPacman", "Qbert", "Enduro", "BeamRider", "SpaceInvaders")
ENVS, BATCH, STEPS, TARGET = 8, 32, 40_000, 400
CAPACITIES = (100_000, 1_000_000, 10_000_000)


def surveyed(game: str):
    return probe_env(resolve_env({"env": f"ALE/{game}-v5"}), UserCode(), 1, Heartbeat(), survey=True)


def random_play(game: str, spec) -> Iterator[dict]:
    settings, rng = resolve_env({"env": f"ALE/{game}-v5"}), np.random.default_rng(1)
    with open_envs(settings, UserCode(), range(ENVS), Heartbeat()) as envs:
        pool = InlineVectorEnv(envs, spec, Heartbeat())
        pool.start(1, "env")
        while True:
            action = spec.actions.random(rng, ENVS, None)
            yield {name: column.copy() for name, column in (step_columns(pool.current) | action).items()}
            step_envs(pool, action)


def empty_store(probe, capacity: int) -> HostStore:
    columns = columns_of(step_columns(probe.spec.zero_step()) | probe.spec.actions.zeros())
    layout = Layout(columns, capacity // ENVS, ENVS, window=2, prioritized=True)
    return HostStore(layout, StorageMode("compressed", probe.survey().stacks))


def draws(store: HostStore, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(2**32, size=(store.layout.words_per_draw, BATCH), dtype=np.uint32)


def games() -> bool:
    print("| game | bytes a step | as the plan expects | lossless | holds |\n|" + " --- |" * 5)
    holds, rng = True, np.random.default_rng(0)
    for game in GAMES:
        probe = surveyed(game)
        store, sums = empty_store(probe, STEPS), []
        for rows in islice(random_play(game, probe.spec), STEPS // ENVS):
            store.add(rows)
            sums += map(zlib.crc32, rows["obs"])
        out, lossless = store.layout.batch(np.zeros, BATCH), True
        for _ in range(300):
            ids = store.sample(draws(store, rng), out)[0]
            lossless &= all(
                [*map(zlib.crc32, out["obs"][row])] == [sums[i + row * ENVS] for i in ids] for row in (0, 1)
            )
        size, expected = store.stored_bytes / STEPS, footprint(store.layout, probe.survey(), "compressed").row_bytes
        holds &= (good := lossless and size <= TARGET)
        print(f"| {game} | {size:.0f} | {expected:.0f} | {word(lossless)} | {word(good)} |", flush=True)
    return holds


def scaling() -> bool:
    """Recorded Pong is added over and over. No chunk can gain from that, since each is compressed alone."""
    print("| capacity | bytes a step | of the process | sampling a batch | its write-back |\n|" + " --- |" * 5)
    probe, rng, figures = surveyed("Pong"), np.random.default_rng(0), []
    recorded = list(islice(random_play("Pong", probe.spec), 1000))
    for capacity in CAPACITIES:
        release_freed_memory()
        before, store = pss(os.getpid()), empty_store(probe, capacity)
        for rows in islice(cycle(recorded), capacity // ENVS):
            store.add(rows)
        held, out, times = pss(os.getpid()) - before, store.layout.batch(np.zeros, BATCH), []
        for _ in range(2000):
            words, priorities, began = draws(store, rng), 0.5 + rng.random(BATCH, np.float32), time.perf_counter()
            ids = store.sample(words, out)[0]
            sampled = time.perf_counter()
            store.update_priorities(ids, priorities)
            times.append((sampled - began, time.perf_counter() - sampled))
        sampling, writing = (1000 * statistics.median(part) for part in zip(*times, strict=True))
        figures.append((store.stored_bytes / capacity, sampling))
        cells = f"{figures[-1][0]:.1f} | {held / capacity:.1f} | {sampling:.2f} ms | {writing:.2f} ms"
        print(f"| {capacity:,} | {cells} |", flush=True)
        del store
    (size, sampling), (size_after, sampling_after) = figures[-2:]
    return size_after < 1.02 * size and sampling_after < 1.5 * sampling


def word(holds: bool) -> str:
    return "yes" if holds else "**no**"


def main() -> int:
    parts = {"games": games, "scaling": scaling}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="games or scaling; both by default")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    results = [parts[name]() for name in names]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
