"""Whole runs, for what the replay's forms and files promise."""

import errno
import gc
import json
import os
import weakref
from pathlib import Path

import pytest

import snugrl
from snugrl.replay import layout, paged_log
from snugrl.replay import shards as pieces
from snugrl.replay import storage_modes as forms
from snugrl.replay.paged_log import PagedLog
from snugrl.runs.folder import RunFolder
from snugrl.training.programs import Programs
from tests.errors import raises
from tests.helpers import FUSED_IS_SLOW, agent_here, contents, hashes, odd, probe, train_here

STORE = Path("run/checkpoints/seed-0/store")


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(paged_log, "PAGE_BYTES", 10_000)
    monkeypatch.setattr(forms, "PAGE_BYTES", 10_000)
    monkeypatch.setattr(layout, "SHARD_BYTES", 20_000)


def train(storage, steps=400, **settings):
    env = {"env_args": {"noise": True}, "net": {"cnn": False}}
    return train_here("rainbow", odd("stacked_film"), steps=steps, replay={"storage": storage}, **env, **settings)


@pytest.mark.slow
def test_one_seed_gives_the_same_weights_in_every_form_and_when_the_form_changes():
    runs = [train(storage).summary for storage in ("memory", "compressed", "disk")]
    train("disk", 130, out="run")
    snugrl.resume("run", steps=270, replay={"storage": "memory"})
    runs.append(snugrl.resume("run", steps=400, replay={"storage": "compressed"}).summary)
    assert len({hashes(summary)[0] for summary in runs}) == 1
    assert [summary["findings"] for summary in runs] == [[]] * 4
    # 150 rows of 4,096 bytes, of which a frame of 1,024 is new, and three more in every tenth row.
    assert runs[0]["replay"]["steps"] == 150
    assert 1.3 * 1024 < runs[0]["replay"]["bytes"] / 150 < 2 * 1024


@pytest.mark.slow
def test_checkpoints_write_each_chunk_once_and_keep_only_what_they_need(monkeypatch):
    written, write = [], pieces.write_atomically
    monkeypatch.setattr(pieces, "write_atomically", lambda path, data: (written.append(path.name), write(path, data)))
    run = train("compressed", checkpoint_every=40, out="run")
    starts = [name.split("-")[1] for name in written if name.startswith("rows")]
    assert starts == sorted(set(starts))
    kept = RunFolder(Path("run")).checkpoints(0).newest_first()
    assert set(STORE.iterdir()) == {path for checkpoint in kept for path in checkpoint.store.paths}
    assert len(list(STORE.glob("rows-*"))) < 0.7 * len(starts)
    assert (
        sum(map(len, contents("run").values())) < json.loads(Path("run/plan.json").read_text())["disk"]["planned_bytes"]
    )
    branch = snugrl.resume("run", from_step=360, out="branch")
    assert hashes(branch.summary) == hashes(run.summary)


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("fault", ["spilling", "saving", "damage"])
@pytest.mark.slow
def test_a_bad_disk_stops_the_run_and_leaves_the_last_checkpoint_usable(monkeypatch, fault):
    unbroken = train("disk")
    train("disk", 200, out="run")
    before, write, spill = contents("run/checkpoints"), pieces.write_atomically, PagedLog._spill
    with monkeypatch.context() as patch:
        if fault == "spilling":
            patch.setattr(os, "pwrite", no_space)
        elif fault == "saving":
            patch.setattr(pieces, "write_atomically", lambda path, data: (write(path, data), no_space()))
        else:
            patch.setattr(PagedLog, "_spill", lambda log, page: (spill(log, page), os.pwrite(log._file, b"rot", 99)))
        with pytest.raises(snugrl.RunError, match="is damaged" if fault == "damage" else "No space left on device"):
            snugrl.resume("run", steps=400)
    after = contents("run/checkpoints")
    # After damage the disk still takes a checkpoint, so the last healthy state is saved beside the old one.
    assert before.items() <= after.items() if fault == "damage" else after == before
    assert hashes(snugrl.resume("run").summary) == hashes(unbroken.summary)


@pytest.mark.slow
def test_a_damaged_chunk_that_every_checkpoint_needs_is_named_and_can_be_gone_without():
    train("memory", 100, checkpoint_every=50, out="run")
    damaged = min(STORE.glob("rows-*"))
    damaged.write_bytes(b"rot")
    before = contents("run")
    with raises("damaged_checkpoint", damaged.name, "replay.skip_damaged=true"):
        snugrl.resume("run", steps=200)
    assert contents("run") == before
    assert snugrl.load("run").step >= 100
    findings = snugrl.resume("run", steps=120, replay={"skip_damaged": True}).summary["findings"]
    assert [(each["kind"], "goes on without" in each["message"]) for each in findings] == [("inexact_resume", True)]
    assert snugrl.resume("run", steps=140, replay={"skip_damaged": False}).summary["findings"] == findings


@pytest.mark.slow
@pytest.mark.parametrize("step", [None, 100])
def test_a_branch_can_go_without_a_lost_chunk_too(step):
    train("memory", 100, checkpoint_every=50, out="run")
    min(STORE.glob("rows-*")).unlink()
    with raises("damaged_checkpoint"):
        snugrl.resume("run", from_step=step, out="branch", steps=120)
    branch = snugrl.resume("run", from_step=step, out="branch", steps=120, replay={"skip_damaged": True})
    assert ["goes on without" in each["message"] for each in branch.summary["findings"]] == [True]


@pytest.mark.slow
def test_a_replay_that_outgrows_the_estimate_spills_and_that_is_said(monkeypatch):
    monkeypatch.setattr(forms, "_COMPRESSED_MARGIN", 0.1)
    assert [finding["kind"] for finding in train("compressed").summary["findings"]] == ["spill"]


@pytest.mark.parametrize("loop", FUSED_IS_SLOW)
def test_a_finished_seeds_replay_buffer_is_freed_before_the_next_seeds_is_made(loop, monkeypatch):
    loops, others_alive, make = [], [], Programs.loop

    def counting(*arguments):
        others_alive.append(sum(earlier() is not None for earlier in loops))
        loops.append(weakref.ref(made := make(*arguments)))
        return made

    monkeypatch.setattr(Programs, "loop", counting)
    train_here("dqn", probe(loop), steps=40, seeds=2, seeds_per_wave=1)
    assert others_alive == [0, 0]


def test_closing_an_agent_frees_its_replay_buffer_without_a_garbage_collection():
    agent = agent_here("dqn", probe("host")).learn(40)
    buffer = weakref.ref(agent._run.loop._buffer)
    gc.disable()
    try:
        agent.close()
        assert buffer() is None
    finally:
        gc.enable()
