"""One suite for the device store and every storage mode of the host store."""

import tempfile
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from snugrl.replay.storage_modes import STORAGES
from tests.replay.model import (
    STACKS,
    Device,
    Host,
    allowed_starts,
    assert_windows_are_what_was_added,
    draws_for,
    layout_of,
    play,
    store_of,
)

pytestmark = pytest.mark.usefixtures("tiny_pages")
KINDS = (*STORAGES, "device")
# (ticks, envs, window, stride, prioritized). Few, because the device compiles each.
PLAIN, SEQUENCES, PRIORITIZED = (7, 3, 3, 1, False), (21, 2, 10, 3, False), (36, 3, 4, 2, True)
quick = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
STEPS = st.lists(st.tuples(st.integers(0, 45), st.sampled_from([None, *STORAGES])), min_size=1, max_size=6)


def check_against_a_list(store, steps, seed):
    """Adds and reloads by turns, and checks every sample against a plain list."""
    layout, rows, added = store.layout, play(store.layout.envs, seed), []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for count, reload_as in steps:
            for row in islice(rows, count):
                added.append(row)
                store.add(row)
            if reload_as:
                store.reload(folder, reload_as)
            if len(added) >= layout.window:
                batch = store.sample(draws_for(layout, 60, len(added)))[0]
                assert_windows_are_what_was_added(layout, batch, added)


@pytest.mark.slow
@settings(quick, max_examples=60)
@given(st.data(), STEPS, st.sampled_from(STORAGES), st.sampled_from([STACKS, {}]), st.integers(0, 99))
def test_the_host_store_gives_back_every_bit_through_wrapping_spilling_and_reloading(
    data, steps, storage, stacks, seed
):
    window, stride = data.draw(st.integers(1, 12)), data.draw(st.integers(1, 5))
    ticks = stride * (data.draw(st.integers(0, 12)) + -(-(window + stride - 1) // stride))
    layout = layout_of(ticks, data.draw(st.integers(1, 3)), window, stride, data.draw(st.booleans()))
    check_against_a_list(Host(layout, storage, stacks), steps, seed)


@pytest.mark.slow
@settings(quick, max_examples=25)
@given(st.sampled_from([PLAIN, SEQUENCES, PRIORITIZED]), STEPS, st.integers(0, 99))
def test_the_device_store_gives_back_every_bit_through_wrapping_and_reloading(shape, steps, seed):
    check_against_a_list(Device(layout_of(*shape)), steps, seed)


def filled(kind, shape, ticks):
    store = store_of(kind, layout_of(*shape))
    for rows in islice(play(store.layout.envs), ticks):
        store.add(rows)
    return store


def starts_drawn(store, count=6000):
    return Counter(store.sample(draws_for(store.layout, count))[0]["id"][0].tolist())


@pytest.mark.parametrize("kind", ["memory", "device"])
@pytest.mark.parametrize("shape", [PLAIN, SEQUENCES, PRIORITIZED])
@pytest.mark.parametrize("ticks", [10, 21, 50])
def test_every_whole_window_is_drawn_evenly_and_no_other(kind, shape, ticks):
    store = filled(kind, shape, ticks)
    drawn = starts_drawn(store)
    assert sorted(drawn) == allowed_starts(store.layout, ticks)
    assert list(drawn.values()) == pytest.approx([6000 / len(drawn)] * len(drawn), rel=0.35)


@pytest.mark.parametrize("shape", [SEQUENCES, PRIORITIZED])
def test_all_storage_modes_give_the_same_batches(shape):
    stores = [filled(kind, shape, 70) for kind in KINDS]
    assert [store.store.spilled_bytes > 0 for store in stores[:3]] == [False, False, True]
    first, *others = (store.sample(draws_for(store.layout, 60))[0] for store in stores)
    for other in others:
        np.testing.assert_equal(other, first)


@pytest.mark.parametrize("kind", ["compressed", "device"])
def test_samples_follow_the_priorities_also_after_a_reload(kind):
    store = filled(kind, PRIORITIZED, 50)
    batch, ids, _ = store.sample(draws_for(store.layout, 6000))
    store.update_priorities(ids, 1 + 3 * (batch["id"][0] % 1000) + batch["id"][0] // 1000 % 4)
    store.reload("saved")
    wanted = {start: 1 + 3 * (start % 1000) + start // 1000 % 4 for start in allowed_starts(store.layout, 50)}
    drawn = starts_drawn(store)
    expected = {start: 6000 * priority / sum(wanted.values()) for start, priority in wanted.items()}
    assert sum((drawn[start] - count) ** 2 / count for start, count in expected.items()) < 2 * len(expected)

    # A new window gets the highest priority so far.
    for rows in islice(play(3), 50, 52):
        store.add(rows)
    batch, _, priorities = store.sample(draws_for(store.layout, 6000))
    assert priorities.tolist() == [wanted.get(start, 9) for start in batch["id"][0].tolist()]


@pytest.mark.parametrize("kind", ["memory", "device"])
def test_a_priority_update_for_an_overwritten_window_is_dropped(kind):
    store = filled(kind, PRIORITIZED, 40)
    _, ids, _ = store.sample(draws_for(store.layout, 6000))
    for rows in islice(play(3), 40, 60):
        store.add(rows)
    store.update_priorities(ids, np.full(6000, 0.25))
    batch, _, priorities = store.sample(draws_for(store.layout, 6000))
    assert sorted(set(batch["id"][0].tolist())) == allowed_starts(store.layout, 60)
    assert priorities.tolist() == [0.25 if start < 37_000 else 1 for start in batch["id"][0].tolist()]
