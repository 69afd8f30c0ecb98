"""Seeds that train at once, and the ids planted in their observations."""

from contextlib import closing

import jax
import numpy as np
import pytest

from snugrl.compiling import named_arrays
from snugrl.training.programs import Programs
from snugrl.training.waves import Chunk, make_wave
from tests.helpers import LOOPS, new_loop, run_to, settings_of, small, team, train_spec_of

PLANTED = {"rules": "planted", "agents": 3, "length": 4}


def settings(algo="qmix", loop="fused", **more):
    return settings_of(algo, team(loop), **small(algo, env_args=PLANTED, eval={"episodes": 0}) | more)


def run_wave(wave, programs, rounds):
    """Brings each loop to the end of its number of `rounds`."""
    ticks = programs.train_spec.schedule.ticks
    while asked := {
        index: Chunk(left, 10.0)
        for index, loop in enumerate(wave.loops)
        if (left := rounds[index] - loop.position.ticks // ticks) > 0
    }:
        for outcome in wave.advance(asked).values():
            assert isinstance(outcome, list)


def stored(loop):
    pieces = [piece.arrays for piece in loop.shards(0) if piece.kind == "rows"]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def saved(loop):
    return jax.tree.map(np.array, loop.snapshot()), [
        piece._replace(arrays=jax.tree.map(np.array, piece.arrays)) for piece in loop.shards(0)
    ]


class Auditor:
    """Checks every batch that an algorithm is given, and learns nothing."""

    def __init__(self, algorithm):
        self.algorithm = algorithm

    def __getattr__(self, name):
        return getattr(self.algorithm, name)

    def update(self, state, batch, clock, key):
        step, action = batch.rows.step, batch.rows.action["discrete"][..., 0]
        tag, agent, time = (step.obs["obs"][..., index] for index in range(3))
        moved = ~step.last[:-1, :, None]
        wrong = {
            "agent": agent != np.arange(3)[None, None],
            "state": tag != step.state[..., :1],
            "episode": moved & ((tag[1:] != tag[:-1]) | (time[1:] != time[:-1] + 1)),
            "reward": moved & (step.reward[1:] != (100 * tag + 10 * agent + action)[:-1]),
            "start": step.last[0, :, None] | (time[0] % (self.data.window - 1) != 0),
        }
        seen = {"envs": (tag[0, 1:] != tag[0, :-1]).mean(), "late": (time[0] > 0).mean()}
        return state, None, {name: flags.mean() for name, flags in wrong.items()} | seen


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(("window", "late"), [(6, False), (2, True)])
def test_replayed_windows_start_with_an_episode_and_never_mix_agents_or_envs(loop, window, late):
    # The ring is as small as it may be, and is gone round many times.
    asked = settings(loop=loop, **{"algo.sequence_length": window, "replay.capacity": 2 * (2 * window + 1)})
    programs = Programs(train_spec_of(asked, Auditor(train_spec_of(asked).algorithm)))
    running = new_loop(programs)
    running.start()
    run_to(running, programs, 60)
    found = running.metrics()
    assert (found.pop("envs") > 0.3, found.pop("late") > 0.2, set(found.values())) == (True, late, {0})


@pytest.fixture(scope="module")
def programs():
    train_spec = train_spec_of(settings("shaq", **{"algo.epsilon_end": 1, "replay.prioritized": True}))
    return Programs(train_spec), Programs(train_spec, 3)


def started(programs, seeds, rounds):
    wave = make_wave(programs, seeds)
    for loop in wave.loops:
        loop.start()
    run_wave(wave, programs, rounds)
    return wave


@pytest.mark.slow
def test_threads_change_no_bit_and_vmap_only_rounds_and_neither_mixes_seeds(programs):
    with closing(started(programs[0], [4, 5], [50, 50])) as threaded:
        vmapped, alone = started(programs[1], [4, 5], [50, 50]), started(programs[0], [5], [50]).loops[0]
        np.testing.assert_equal(threaded.loops[1].snapshot(), alone.snapshot())
        for own, index in zip(threaded.loops, vmapped.loops, strict=True):
            np.testing.assert_equal(stored(index), stored(own))
            for name, array in named_arrays(own.state.weights).items():
                np.testing.assert_allclose(named_arrays(index.state.weights)[name], array, atol=1e-4)
    first, second = (set(stored(index)["obs"][..., 0].flat) for index in vmapped.loops)
    assert (len(first) > 20, first & second) == (True, set())


@pytest.mark.slow
def test_a_seed_resumes_at_another_index_beside_one_that_has_not_begun_to_learn(programs):
    _, vmapped = programs
    unbroken = [saved(loop) for loop in started(vmapped, [4, 5], [30, 30]).loops]
    earlier, wave = saved(started(vmapped, [4], [12]).loops[0]), make_wave(vmapped, [5, 6, 4])
    wave.loops[0].start()
    wave.loops[1].start()
    wave.loops[2].restore(*earlier)
    run_wave(wave, vmapped, [18, 5, 30])
    np.testing.assert_equal(saved(wave.loops[2]), unbroken[0])
    run_wave(wave, vmapped, [30, 0, 0])
    np.testing.assert_equal(saved(wave.loops[0]), unbroken[1])


@pytest.mark.slow
@pytest.mark.parametrize("vmap_width", [1, 3])
def test_a_teams_replay_is_updated_in_place(vmap_width):
    def temporaries(capacity):
        return Programs(
            train_spec_of(settings(**{"replay.capacity": capacity})), vmap_width
        ).training.chunk.working_bytes

    assert temporaries(2_000_000) - temporaries(100_000) < 10_000
