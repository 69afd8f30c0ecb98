"""Real worker processes against the same envs stepped in this one."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from snugrl import RunError
from snugrl.config.references import UserCode
from snugrl.envs.step import step_columns
from snugrl.envs.vector.base import step_envs
from snugrl.envs.vector.worker_service import split_envs
from snugrl.resources.budget import allocate_resources
from snugrl.resources.workers import WorkerPlacement
from snugrl.runs.events import Link
from snugrl.runtime.worker_factory import WorkerFactory
from snugrl.system.heartbeat import Heartbeat
from tests.errors import raises
from tests.helpers import alive, odd, pool_of, settings_of, wait_for, workers_of


@contextmanager
def inline_and_workers(env, envs=3, workers=2, restarts=3, timeout=300, **arguments):
    """An inline vector env, the training and evaluation vector envs of some workers, and their findings."""
    settings, events = settings_of("ppo", odd(env), envs=envs, timeout=timeout, env_args=arguments), []
    inline = pool_of(settings)
    link = Link(lambda event: events.append(event.finding), Heartbeat(), lambda: False)
    posts = [WorkerPlacement(share, 1, None, 0) for share in split_envs(envs, 2, workers, separate=False)]
    with WorkerFactory(settings, UserCode(), allocate_resources(settings, Path()), link, restarts).vector_envs(
        inline._spec, inline._spec, posts
    ) as vector_envs:
        inline.start(5, "env")
        vector_envs[0].start(5, "env")
        yield inline, *vector_envs, events


def play(vector_env, ticks, seed=0):
    rng, seen = np.random.default_rng(seed), []
    for _ in range(ticks):
        step_envs(
            vector_env, vector_env._spec.actions.random(rng, len(vector_env.current.last), vector_env.current.legal)
        )
        seen.append({name: column.tolist() for name, column in step_columns(vector_env.current).items()})
    return seen, vector_env.steps, list(vector_env.finished), list(vector_env.returns())


def listed(snapshot):
    return {name: array.tolist() for name, array in snapshot.items()}


def test_envs_are_shared_out_evenly_and_evaluation_borrows_the_first():
    shares = split_envs(8, 4, 3, separate=False)
    assert [list(share.training) for share in shares] == [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert [list(share.evaluation) for share in shares] == [[0, 1, 2], [3], []]


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("env", "arguments"), [("Nested", {}), ("Masked", {"where": "info"}), ("by_index", {"index": "{index}"})]
)
def test_workers_give_the_steps_episodes_and_snapshots_of_the_trainer(env, arguments):
    with inline_and_workers(env, **arguments) as (inline, vector_env, _, events):
        assert play(vector_env, 22) == play(inline, 22)
        assert vector_env.finished
        assert listed(saved := vector_env.snapshot()) == listed(inline.snapshot())
        play(vector_env, 5)
        assert vector_env.restore(5, saved) == inline.restore(5, saved) == []
        assert play(vector_env, 12, seed=1) == play(inline, 12, seed=1)
    assert events == []
    assert workers_of(os.getpid()) == []


def test_training_goes_on_where_it_was_after_evaluation_has_borrowed_its_envs():
    with inline_and_workers("Plain") as (inline, vector_env, evaluation, _):
        assert play(vector_env, 4) == play(inline, 4)
        evaluation.start(5, "eval env")
        play(evaluation, 7)
        assert play(vector_env, 12) == play(inline, 12)


def test_a_killed_worker_is_replaced_and_nothing_changes():
    with inline_and_workers("Plain") as (inline, vector_env, _, events):
        assert play(vector_env, 4) == play(inline, 4)
        workers_of(os.getpid())[1].kill()
        assert play(vector_env, 12) == play(inline, 12)
    assert [("SIGKILL" in event["message"], event["kind"]) for event in events] == [(True, "crash")]


@pytest.mark.slow
def test_a_worker_that_freezes_between_env_calls_is_replaced_too():
    with inline_and_workers("Plain", timeout=1) as (inline, vector_env, _, events):
        workers_of(os.getpid())[1].suspend()
        assert play(vector_env, 4) == play(inline, 4)
    assert [event["message"].partition(" s,")[0] for event in events] == ["Worker 1 did not answer within 1"]


def test_workers_outlast_the_signal_that_a_scheduler_sends_to_all():
    with inline_and_workers("Plain") as (inline, vector_env, _, events):
        for worker in workers_of(os.getpid()):
            worker.send_signal(signal.SIGTERM)
        assert play(vector_env, 4) == play(inline, 4)
        assert events == []


@pytest.mark.parametrize(
    ("fault", "kind", "expected"),
    [
        ("raise", "crash", "ValueError: the simulator broke"),
        pytest.param(
            "segfault", "crash", "Worker 0 was ended by SIGSEGV while env 0 was in step", marks=pytest.mark.slow
        ),
        pytest.param("fork and segfault", "crash", "SIGSEGV", marks=pytest.mark.slow),
        pytest.param("hang", "hang", "Env 0, in step, did not return within 2 s", marks=pytest.mark.slow),
    ],
)
def test_a_workers_fault_is_reported_and_survived_until_no_restart_is_left(fault, kind, expected):
    with inline_and_workers("Faulty", restarts=1, timeout=2, fault=fault, at=15) as (_, vector_env, _, events):
        sound = pool_of(settings_of("ppo", odd("Plain"), envs=3))
        sound.start(5, "env")
        assert play(vector_env, 20) == play(sound, 20)
        assert [event["kind"] for event in events] == [kind]
        assert expected in events[0]["message"]
        assert "odd_envs.py" in events[0]["message"]
        with raises(f"env_{kind}", expected, kind=RunError):
            play(vector_env, 20)
    assert workers_of(os.getpid()) == []


@pytest.mark.slow
def test_a_worker_is_not_restarted_for_nan_or_bad_input():
    with (
        inline_and_workers("Faulty", fault="nan", at=2) as (_, vector_env, _, events),
        raises("env_nonfinite", "Env 0", kind=RunError),
    ):
        play(vector_env, 3)
    assert events == []
    with raises("empty_mask"), inline_and_workers("Masked", where="info", legal=0):
        pass


@pytest.mark.slow
def test_an_episode_that_cannot_be_replayed_in_a_new_worker_is_dropped_and_reported():
    with inline_and_workers("Unseeded") as (_, vector_env, _, events):
        play(vector_env, 4)
        workers_of(os.getpid())[1].kill()
        assert step_envs(vector_env, vector_env._spec.actions.zeros(3)) == [2]
        assert vector_env.current.first.tolist() == [False, False, True]
        assert vector_env.steps == 14
    assert [event["kind"] for event in events] == ["crash", "inexact_resume"]


@pytest.mark.parametrize("detached", [False, True])
@pytest.mark.slow
def test_what_a_lost_worker_had_started_ends_with_it(detached):
    with inline_and_workers("Spawning", envs=2, detached=detached) as (inline, vector_env, _, _):
        for env in inline._envs:
            env._env.child.kill()
        worker = workers_of(os.getpid())[0]
        (child,) = worker.children()
        worker.kill()
        play(vector_env, 1)
        wait_for(lambda: not alive(child.pid), 10)
        others = [each for worker in workers_of(os.getpid()) for each in psutil.Process(worker.pid).children()]
        assert len(others) == 2
    wait_for(lambda: not any(alive(other.pid) for other in others), 10)
