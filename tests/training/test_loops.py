import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl import RunError
from snugrl.algorithms.base import Replay
from snugrl.algorithms.common import counters
from snugrl.compiling import named_arrays, shapes_of
from snugrl.training.programs import Programs
from snugrl.training.train_spec import update_schedule
from tests.errors import raises
from tests.helpers import LOOPS, new_loop, odd, pool_of, probe, run_to, settings_of, small, train_spec_of, trained

KEPT = 6
SLOW = [pytest.mark.slow, pytest.mark.every_case]


class Recorder:
    """The real algorithm, which also keeps its newest batches and clocks in its state."""

    def __init__(self, settings):
        train_spec = train_spec_of(settings)
        self._real, self._batch = train_spec.algorithm, train_spec.batch

    def __getattr__(self, name):
        return getattr(self._real, name)

    def init(self, key, spec):
        kept = shapes_of((self._batch, np.float32(0)), KEPT)
        return self._real.init(key, spec), jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), kept)

    def weights(self, state):
        return self._real.weights(state[0])

    def update(self, state, batch, clock, key):
        real, feedback, metrics = self._real.update(state[0], batch, clock, key)
        kept = jax.tree.map(
            lambda old, new: jnp.concatenate([old[1:], new[None]]), state[1], (batch._replace(weight=None), clock.steps)
        )
        return (real, kept), feedback, metrics


def small_settings(algo, env, /, **settings):
    return settings_of(algo, env, **small(algo, eval={"episodes": 0}, **settings))


@pytest.mark.parametrize(
    ("algo", "rounds", "extra"),
    [
        pytest.param("ppo", KEPT, {"net.recurrent": "gru"}, marks=SLOW),
        ("dqn", 60, {"algo.n_step": 2, "algo.epsilon_end": 0.9}),
        pytest.param("r2d2", 60, {"algo.epsilon_end": 0.9}, marks=SLOW),
    ],
)
def test_one_deterministic_env_gives_both_loops_the_same_batches(algo, rounds, extra):
    def record(loop, **more):
        settings = small_settings(algo, probe(loop), env_args={"rules": "sums"}, **extra, **more)
        programs = Programs(train_spec_of(settings, Recorder(settings)))
        running = new_loop(programs)
        running.start()
        episodes = run_to(running, programs, rounds)
        return running.state, episodes, running.position

    (learner, (batches, clocks)), episodes, position = record("host")
    step = batches.rows.step
    assert step.terminal.any()
    assert (np.asarray(step.last) & ~np.asarray(step.terminal)).any()
    others = [record("fused")] + ([record("fused", replay={"storage": "memory"})] if algo == "dqn" else [])
    for (other_learner, (other_batches, other_clocks)), *rest in others:
        assert rest == [episodes, position]
        jax.tree.map(np.testing.assert_array_equal, (batches.rows, clocks), (other_batches.rows, other_clocks))
        ours, theirs = (
            jax.tree.leaves(tree) for tree in ((batches.carry, learner), (other_batches.carry, other_learner))
        )
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-4)


def test_a_rollout_has_no_transition_out_of_a_lost_episode():
    settings = small_settings("ppo", probe("host"), env_args={"length": 100})
    programs, pool = Programs(train_spec_of(settings, Recorder(settings))), pool_of(settings)
    step_wait, losses = pool.step_wait, iter([[], [], [1]])
    pool.step_wait = lambda: step_wait() or next(losses, [])
    loop = programs.loop(0, pool)
    loop.start()
    run_to(loop, programs, 1)
    assert np.argwhere(loop.state[1][0].rows.step.last[-1]).tolist() == [[2, 1]]


def test_a_rollout_ends_on_the_next_ones_first_row_and_starts_from_the_carry_that_acted():
    settings = small_settings("ppo", probe("host"), env_args={"rules": "sums"}, **{"net.recurrent": "gru"})
    programs = Programs(train_spec_of(settings, Recorder(settings)))
    loop, carries = new_loop(programs), []
    loop.start()
    for rounds in range(1, KEPT + 1):
        carries.append(loop.snapshot()["carry/0"].copy())
        run_to(loop, programs, rounds)
    batches = loop.state[1][0]
    obs = np.asarray(batches.rows.step.obs["obs"])
    assert (obs[:-1, -1] == obs[1:, 0]).all()
    assert np.any(carries[-1])
    np.testing.assert_array_equal(batches.carry[0], carries)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    ("algo", "rounds", "extra"), [("ppo", 3, {"net.recurrent": "lstm"}), pytest.param("r2d2", 50, {}, marks=SLOW)]
)
def test_stopping_anywhere_and_restoring_changes_no_bit(algo, rounds, extra, loop):
    env = "CartPole-v1" if loop == "host" else "gymnax/CartPole-v1"
    normalized = {"normalize_obs": True, "normalize_reward": True}
    programs = Programs(train_spec_of(small_settings(algo, env, algo=normalized, **extra)))
    unbroken, broken = new_loop(programs), new_loop(programs)
    unbroken.start()
    run_to(unbroken, programs, rounds)
    broken.start()
    while broken.position.ticks < unbroken.position.ticks:
        broken.advance(1, 0.0)  # With no time, the host loop makes one tick.
        saved, pieces, broken = broken.snapshot(), list(broken.shards(0)), new_loop(programs)
        assert broken.restore(saved, pieces) == []
    assert broken.position == unbroken.position
    np.testing.assert_equal(named_arrays(broken.state), named_arrays(unbroken.state))
    assert broken.metrics() == unbroken.metrics()


@pytest.mark.parametrize("loop", LOOPS)
def test_a_sequence_comes_with_the_carry_that_acted_on_its_first_row(loop):
    # With weights that never move, running a sequence from its stored carry must give the next sequence's.
    algo = {"lr": 1e-30, "stride": 2}
    settings = small_settings("r2d2", probe(loop), env_args={"rules": "sums", "length": 9}, algo=algo)
    programs = Programs(train_spec_of(settings))
    running = new_loop(programs)
    running.start()
    run_to(running, programs, 15)
    pieces = [piece.arrays for piece in running.shards(0) if piece.kind != "priorities"]
    columns = {name: np.concatenate([arrays[name] for arrays in pieces]) for name in pieces[0]}
    rows, carries = programs.train_spec.as_batch(columns)[:2]
    before = np.concatenate([carries.action[:1], rows.action["discrete"][:-1, :, 0]])
    assert (carries.action == before[::2]).all()
    net, normalizer = running.state.weights
    after_ten = jax.jit(lambda *a: net(normalizer, *a))(
        carries.memory[0], *jax.tree.map(lambda x: x[:10], (rows.step, before))
    )[0]
    assert np.any(carries.memory[5])
    np.testing.assert_allclose(after_ten, carries.memory[5], atol=1e-6)


@pytest.mark.slow
def test_the_fused_loops_temporaries_do_not_grow_with_the_replay():
    small_one, large_one = (
        Programs(train_spec_of(small_settings("r2d2", probe("fused"), replay={"capacity": capacity}))).training.chunk
        for capacity in (10_000_000, 100_000_000)
    )
    assert large_one.working_bytes == pytest.approx(small_one.working_bytes, abs=4096)


@pytest.mark.parametrize(
    ("envs", "per_row", "expected"), [(1, 0.25, (4, 1, 24)), (8, 0.25, (1, 2, 12)), (3, 0.1, (10, 3, 3))]
)
def test_updates_keep_their_ratio_to_rows(envs, per_row, expected):
    assert update_schedule(Replay(2, 8, 100, per_row), envs) == expected


def test_a_burst_that_would_change_the_ratio_is_refused():
    with raises("setting_conflict", "multiple of 4"):
        update_schedule(Replay(2, 8, 100, 0.25, ticks=6), 1)


def test_counters_carry_past_32_bits():
    counts = counters.training_counts(0)
    counts[counters.STEPS] = 2**32 - 1
    words = counters.increment(jnp.array(counters.as_words(counts)), counters.STEPS, 3)
    assert counters.as_counts(words)[counters.STEPS] == 2**32 + 2
    assert counters.read_clock(words).steps == pytest.approx(2**32)


def test_a_minibatch_of_one_gives_finite_weights():
    settings = small("ppo", steps=320, algo={"batch_size": 31})
    del settings["eval.episodes"]
    weights = trained("ppo", odd("Plain"), **settings)[1]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(weights))


def test_nan_from_a_jax_env_is_named_with_its_env_and_step():
    with raises("env_nonfinite", "Env 0", "reward", "step 3", "step 5", kind=RunError):
        trained("ppo", probe("fused"), envs=2, steps=256, env_args={"poison": 3})
