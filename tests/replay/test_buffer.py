"""`snugrl.replay.Buffer`, as a user's training loop calls it."""

import pickle
import pickletools
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from snugrl import RefusedError
from snugrl.replay import Buffer, capacity
from tests.errors import raises
from tests.helpers import HERE, contents
from tests.replay.model import play


def steps(count, envs=2):
    """Keyword arguments for `add`. The action tells which tick and env a step came from."""
    rng, source, made = np.random.default_rng(1), play(envs), []

    def observe(row):
        text = np.array([f"é{each}" for each in row["id"]], "U8")
        return {"film": np.tile(row["obs.planes"], 8), "parts": (row["obs.odd"], row["id"] * 1j, text)}

    before = next(source)
    for tick in range(count):
        after = next(source)
        ended, terminal = after["first"], rng.random(envs) < 0.5
        final = {name: np.where(ended.reshape(-1, *[1] * (x.ndim - 1)), x[::-1], x) for name, x in after.items()}
        flags = {"terminated": ended & terminal, "truncated": ended & ~terminal}
        step = {"obs": observe(before), "next_obs": observe(final), "action": 1000 * tick + np.arange(envs)}
        made.append(step | flags | {"reward": rng.integers(0, 9, envs), "carry": (before["carry/0"],)})
        before = after
    return made


def bits(obs, *index):
    return [leaf[index].tobytes() for leaf in (obs["film"], *obs["parts"][:2])] + [str(obs["parts"][2][index])]


def filled(added, capacity=100, **options):
    buffer = Buffer(capacity, envs=2, **options)
    for step in added:
        buffer.add(**step)
    return buffer


@pytest.mark.parametrize("storage", ["memory", "compressed", "disk"])
@pytest.mark.parametrize(("length", "stride", "n_step"), [(None, 1, 1), (None, 1, 3), (5, 2, 2)])
@pytest.mark.parametrize("ticks", [7, 333])
def test_samples_are_what_a_list_would_give(tiny_pages, storage, length, stride, n_step, ticks):
    added = steps(ticks)
    buffer = filled(added, storage=storage, length=length, stride=stride, n_step=n_step, gamma=0.5)
    buffer.save("saved")
    batch = Buffer.load("saved").sample(100)
    assert len(buffer) == 2 * min(ticks, 50)
    starts = batch.action[:, 0] if length else batch.action
    ticks_drawn = range(max(0, ticks - 50), ticks - (length or 1) - n_step + 2)
    assert set(starts // 1000) <= {tick for tick in ticks_drawn if tick % stride == 0}
    for window, (start, env) in enumerate(divmod(each, 1000) for each in starts):
        assert batch.carry[0][window].tolist() == added[start]["carry"][0][env].tolist()
        for tick in range(start, start + (length or 1)):
            at, reward = (window, tick - start) if length else (window,), 0
            for count, step in enumerate(added[tick : tick + n_step]):
                reward += 0.5**count * step["reward"][env]
                if step["terminated"][env] or step["truncated"][env]:
                    break
            assert bits(batch.obs, *at) == bits(added[tick]["obs"], env)
            assert bits(batch.next_obs, *at) == bits(step["next_obs"], env)
            assert batch.reward[at] == reward
            assert batch.discount[at] == 0.5 ** (count + 1) * ~step["terminated"][env]
            assert batch.terminated[at] == step["terminated"][env]
            assert batch.truncated[at] == step["truncated"][env]
            assert batch.first[at] == (tick == 0 or (added[tick - 1]["terminated"] | added[tick - 1]["truncated"])[env])


def stacked(buffer, ticks, side=32):
    frames = np.random.default_rng(0).integers(0, 256, (ticks + 4, side, side), np.uint8)
    for tick in range(ticks):
        buffer.add(frames[tick : tick + 4], 0, 0.0, frames[tick + 1 : tick + 5], False, False)
    return buffer


def test_a_frame_is_stored_once_for_both_observations():
    assert stacked(Buffer(1000), 1000).nbytes / 1000 == pytest.approx(1024, rel=0.03)


def test_sampling_and_saving_from_the_first_step_do_not_hurry_the_choice_of_storage_mode():
    buffer, still = Buffer(1000, prioritized=True, alpha=1), np.zeros((4, 32, 32), np.uint8)
    buffer.add(still, 7, 0.0, still, False, True)
    buffer.update_priorities(buffer.sample(2).ids, (np.float16(50), 50.0))
    buffer.save("saved")
    buffer = stacked(Buffer.load("saved"), 999)
    assert buffer.nbytes / 1000 == pytest.approx(1024, rel=0.04)
    # The first step kept its priority, and the others got the same as the highest so far.
    batch = buffer.sample(5000, beta=1)
    assert 7 in batch.action
    assert batch.weight.min() == 1
    buffer.save("saved")
    np.testing.assert_equal(Buffer.load("saved").sample(9), buffer.sample(9))


def test_no_window_joins_the_steps_around_an_unannounced_reset():
    buffer = Buffer(10, n_step=2, gamma=1)
    buffer.add(0.0, 0, 1, 1.0, False, False)
    buffer = pickle.loads(pickle.dumps(buffer))
    buffer.add(100.0, 0, 50, 101.0, False, False)
    buffer.add(101.0, 0, 5, 102.0, False, False)
    batch = buffer.sample(50)
    drawn = set(zip(batch.obs, batch.reward, batch.next_obs, batch.discount, batch.first, strict=True))
    assert drawn == {(0, 1, 1, 1, True), (100, 55, 102, 1, True)}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ">f4", "datetime64[s]"])
def test_unusual_dtypes_survive_a_save(dtype):
    buffer, obs = Buffer(4), np.arange(3).astype(dtype)
    for _ in range(6):
        buffer.add(obs, 0, 0, obs, False, False)
        buffer.save("saved")
        buffer = Buffer.load("saved")
    drawn = buffer.sample(1).obs[0]
    assert drawn.dtype == obs.dtype
    assert drawn.tobytes() == obs.tobytes()


@pytest.mark.slow
def test_auto_takes_the_fastest_storage_mode_that_fits():
    def mode(memory, scale):
        buffer = Buffer("100k", memory=memory)
        for frame in np.random.default_rng(0).integers(0, 256, (300, 32, 32), np.uint8) // scale:
            buffer.add(frame, 0, 0, frame, False, False)
        return buffer.storage

    assert [mode("1GiB", 1), mode("60MiB", 255), mode("60MiB", 1)] == ["memory", "compressed", "disk"]


def test_a_buffer_that_cannot_fit_is_refused_with_a_capacity_that_does(monkeypatch):
    real = capacity.inspect_machine
    monkeypatch.setattr(capacity, "inspect_machine", lambda *a, **k: replace(real(*a, **k), disk_bytes=2**20))
    with raises("does_not_fit", "1,000,000 steps x 1,0", "disk", kind=RefusedError) as refusal:
        stacked(Buffer(1e6, memory="100MiB"), 300)
    fits = int(re.search(r"capacity of (\d+)", str(refusal.value))[1])
    assert 80_000 < fits < 100_000
    assert stacked(Buffer(fits, memory="100MiB"), 300).storage == "memory"


def test_priorities_steer_the_draws_and_the_weights():
    buffer = filled(steps(10), prioritized=True, alpha=0.5)
    batch = buffer.sample(500)
    buffer.update_priorities(batch.ids, np.where(batch.action == 3001, -361.0, 1.0))
    batch = buffer.sample(2000, beta=1)
    assert (batch.action == 3001).mean() == pytest.approx(0.5, abs=0.04)
    assert batch.weight == pytest.approx(np.where(batch.action == 3001, 1 / 19, 1), rel=1e-4)


@pytest.mark.parametrize("through", ["folder", "pickle"])
def test_a_copy_goes_on_to_draw_the_same_batches(through):
    added = steps(90)
    buffer = filled(added[:61], prioritized=True, storage="compressed")
    buffer.update_priorities(buffer.sample(9).ids, np.arange(9))
    buffer.save("saved")
    copy = Buffer.load("saved", storage="memory") if through == "folder" else pickle.loads(pickle.dumps(buffer))
    for step in added[61:]:
        buffer.add(**step), copy.add(**step)
    np.testing.assert_equal(copy.sample(50), buffer.sample(50))


@pytest.mark.parametrize("ticks", [0, 300])
def test_a_pickle_names_no_private_module(ticks):
    strings = {argument for _, argument, _ in pickletools.genops(pickle.dumps(stacked(Buffer(300), ticks, side=16)))}
    assert {text for text in strings if str(text).startswith("snugrl")} == {"snugrl.replay"}


def test_a_damaged_save_and_a_folder_of_other_things_are_refused():
    buffer = filled(steps(20))
    buffer.save("saved")
    next(Path("saved").glob("rows-*")).write_bytes(b"rot")
    with raises("damaged_shard", "rows-"):
        Buffer.load("saved")
    before = contents(".")
    with raises("folder_taken"):
        buffer.save(".")
    assert contents(".") == before
    buffer.save("saved")
    assert len(Buffer.load("saved")) == 40


@pytest.mark.parametrize(
    ("change", "code", "named"),
    [
        ({"obs": np.zeros(4)}, "shape_mismatch", "(3,)"),
        ({"next_obs": np.zeros(4)}, "shape_mismatch", "next_obs"),
        ({"next_obs": {"x": np.zeros(3)}}, "structure_mismatch", "obs['x']"),
        ({"action": 0.5}, "dtype_mismatch", "action"),
        ({"obs": np.full(3, 2**53 + 1)}, "dtype_mismatch", "int64"),
        ({"reward": [1, 2]}, "shape_mismatch", "envs=N"),
        ({"extras": {"log_prob": 0.0}}, "structure_mismatch", "log_prob"),
        ({"action": object()}, "invalid_data", "action"),
    ],
)
def test_a_step_that_does_not_match_the_first_is_named_and_adds_nothing(change, code, named):
    step = {"obs": np.zeros(3), "action": 0, "reward": 1, "next_obs": np.ones(3), "terminated": 0, "truncated": 0}
    buffer = Buffer(10)
    buffer.add(**step)
    with raises(code, named):
        buffer.add(**step | change)
    assert len(buffer) == 1
    assert buffer.sample(2).next_obs.tolist() == [[1, 1, 1]] * 2


@pytest.mark.parametrize(
    ("misuse", "code", "named"),
    [
        (lambda: Buffer.load("nope"), "not_a_buffer", "nope"),
        (lambda: filled(steps(3)).sample(1, beta=None), "invalid_argument", "beta"),
        (lambda: filled(steps(3), prioritized=True).update_priorities([0], None), "invalid_data", "errors"),
        (lambda: Buffer(1.5), "invalid_argument", "capacity=1.5"),
        (lambda: Buffer(10, storage="cloud"), "invalid_argument", "storage='cloud'"),
        (lambda: Buffer(10, envs=4, length=5), "invalid_argument", "20"),
        (lambda: Buffer(10).sample(1), "too_few_steps", "1 step"),
        (lambda: filled(steps(3)).update_priorities([0], [1]), "not_prioritized", "prioritized=True"),
        (lambda: filled(steps(3), prioritized=True).update_priorities([0], [np.nan]), "invalid_argument", "finite"),
        (lambda: filled(steps(3), prioritized=True).update_priorities([6], [1]), "invalid_argument", "ids"),
    ],
)
def test_a_misused_buffer_names_the_argument_or_the_fix(misuse, code, named):
    with raises(code, named):
        misuse()


@pytest.mark.slow
def test_the_pytorch_example_runs_without_jax():
    program = (
        "import runpy, sys; sys.argv[1:] = ['800']; "
        f"runpy.run_path({str(HERE.parent / 'examples/pytorch_dqn.py')!r}); import snugrl.sb3; "
        "assert 'jax' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "800 of 100,000 steps" in done.stdout
