import jax
import numpy as np
import pytest

from snugrl.envs.step import Row, Step
from snugrl.replay import layout as layout_module
from snugrl.replay.device_store import DeviceStore, StoreTransfer
from snugrl.replay.host_store import HostStore
from snugrl.replay.layout import Layout

ENVS, TICKS, WINDOW = 3, 7, 3
DRAWS = np.random.default_rng(0).integers(0, 2**32, (2, 3000), np.uint32)


def row_at(tick):
    """Every column tells which tick and env it came from."""
    ids = 10 * tick + np.arange(ENVS)
    step = Step({"obs": np.stack([ids, ids], 1).astype(np.uint8)}, np.float32(ids), ids % 2 == 0, ids < 0, ids < 0)
    return Row(step, {"discrete": np.int32(ids[:, None])}, {"note": np.float32(-ids)})


LAYOUT = Layout(jax.tree.map(lambda x: x[0], row_at(0)), TICKS, ENVS)


def host_windows(ticks, reload):
    store = HostStore(LAYOUT)
    for tick in range(ticks):
        store.add(row_at(tick))
    if reload:
        pieces, store = store.pieces(), HostStore(LAYOUT)
        store.refill(pieces, ticks)
    out = LAYOUT.allocate(np.zeros, (WINDOW, DRAWS.shape[1]))
    store.sample(DRAWS, out)
    return LAYOUT.as_row(out)


def device_windows(ticks, reload):
    transfer, add = StoreTransfer(LAYOUT), jax.jit(lambda store, row: store.add(LAYOUT, row))
    store = transfer.empty()
    for tick in range(ticks):
        store = add(store, row_at(tick))
    if reload:
        store = transfer.refill(transfer.pieces(store), ticks)
    return jax.tree.map(np.asarray, jax.jit(lambda store: store.sample(LAYOUT, DRAWS, WINDOW))(store))


@pytest.mark.parametrize("windows", [host_windows, device_windows])
@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.parametrize("ticks", [3, 5, 7, 18])
def test_windows_are_consecutive_rows_drawn_evenly_from_what_is_kept(windows, reload, ticks, monkeypatch):
    monkeypatch.setattr(layout_module, "PIECE_BYTES", 3 * ENVS * LAYOUT.row_bytes)
    rows = windows(ticks, reload)
    ids = rows.action["discrete"][..., 0]
    assert (np.diff(ids, axis=0) == 10).all()
    for column in (rows.step.obs["obs"][..., 1], rows.step.reward, -rows.extras["note"]):
        assert (column == ids).all()
    starts, counts = np.unique(ids[0], return_counts=True)
    kept = range(max(0, ticks - TICKS), ticks - WINDOW + 1)
    assert starts.tolist() == [10 * tick + env for tick in kept for env in range(ENVS)]
    assert counts == pytest.approx(counts.mean(), rel=0.25)


def test_the_planned_size_is_what_is_allocated():
    assert LAYOUT.total_bytes == sum(column.nbytes for column in HostStore(LAYOUT)._columns.values())
    assert LAYOUT.total_bytes == sum(column.nbytes for column in DeviceStore.empty(LAYOUT).columns.values())
