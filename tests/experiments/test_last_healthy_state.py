"""After a fault, the newest checkpoint is the last healthy state, and a resume from it is exact."""

from pathlib import Path

import numpy as np
import pytest

import snugrl
from snugrl.runs.checkpoints import STATE
from snugrl.runs.folder import RunFolder
from snugrl.training.programs import Programs
from tests.errors import raises
from tests.helpers import HERE, hashes, probe, rows, small

UNRULY = HERE / "runtime" / "unruly_envs.py"
slow = pytest.mark.slow


def train(algo, env, out, **settings):
    return snugrl.train(algo, env, out=out, **small(algo, **{"supervise": False, "log_every": 40, **settings}))


def newest(seed=0):
    (checkpoint, *_) = RunFolder(Path("run")).checkpoints(seed).newest_first() or [None]
    assert checkpoint, "there is no checkpoint"
    assert all(np.isfinite(array).all() for array in checkpoint.read(STATE).values())
    return checkpoint


def assert_resumes_exactly(algo, env, settings, least_step):
    unbroken = train(algo, env, "unbroken", **settings)
    Path("trouble").touch()
    with pytest.raises(snugrl.SnugError, match="Env"):
        train(algo, env, "run", **settings)
    assert newest().step >= max(least_step, rows("run")[-1]["step"])
    Path("trouble").unlink()
    assert hashes(snugrl.resume("run").summary) == hashes(unbroken.summary)
    assert rows("run") == rows("unbroken")


@pytest.mark.parametrize(
    ("algo", "fault", "more"),
    [
        ("ppo", "nan", {}),
        ("dqn", "raise", {}),
        pytest.param("ppo", "shape", {"env_args.at": 153}, marks=slow),
        pytest.param("rainbow", "inf", {"replay.storage": "compressed"}, marks=slow),
        pytest.param("dqn", "nan", {"workers": 2}, marks=slow),
        pytest.param("impala", "nan", {"workers": 1}, marks=slow),
    ],
)
def test_a_fault_of_a_host_env_loses_no_finished_tick(algo, fault, more):
    settings = {"steps": 400, "env_args.fault": fault, "env_args.index": "{index}", **more}
    assert_resumes_exactly(algo, f"{UNRULY}:Failing", settings, 260 if algo == "impala" else 290)


@slow
@pytest.mark.parametrize("simulator", [False, True])
def test_a_fault_of_a_game_keeps_what_self_play_has_learned(simulator):
    settings = {"steps": 500, "env_args.simulator": simulator, "selfplay.snapshot_every": 100}
    assert_resumes_exactly("ppo", f"{UNRULY}:failing_game", settings, 250)


@pytest.mark.parametrize(("algo", "seeds"), [("ppo", 1), pytest.param("dqn", 2, marks=slow)])
def test_nan_in_the_fused_loop_saves_the_round_before_it(algo, seeds):
    settings = {"env_args": {"length": 500, "poison": 200}, "seeds": seeds, "eval.episodes": 0, "log_every": 1000}
    with raises("env_nonfinite", kind=snugrl.RunError):
        train(algo, probe("fused"), "run", steps=1000, **settings)
    for seed in range(seeds):
        assert 200 - 16 <= newest(seed).tick < 200


DIVERGING = """
import jax
import jax.numpy as jnp
from snugrl import extend

class Diverging:
    class Settings(extend.AlgoSettings):
        pass

    def __init__(self, settings, net, spec, envs):
        self.data = extend.Rollout(4)

    def init(self, key, spec):
        return jnp.zeros(1)

    def weights(self, state):
        return state

    def act(self, weights, carry, step, clock, key, greedy):
        return carry, {"discrete": jnp.zeros((len(step.last), 1), jnp.int32)}, {}

    def update(self, state, batch, clock, key):
        return jnp.where(state < 50, state + 1, jnp.nan), None, {"loss": state[0]}
"""


def test_a_learner_that_diverges_is_saved_before_that_and_keeps_its_earlier_checkpoint():
    Path("mine.py").write_text(DIVERGING)
    settings = {"envs": 2, "log_every": 40, "checkpoint_every": 200, "checkpoint_keep": 1, "supervise": False}
    with raises("learner_nonfinite", kind=snugrl.RunError):
        snugrl.train("mine.py:Diverging", f"{UNRULY}:Walk", out="run", steps=1000, **settings)
    assert 4 * 42 <= newest().tick <= 4 * 50
    assert len(RunFolder(Path("run")).checkpoints(0).newest_first()) == 2


@slow
def test_the_failed_replay_buffer_is_freed_before_its_seed_trains_again(monkeypatch):
    loops, buffers_held, make = [], [], Programs.loop

    def counting(*arguments):
        buffers_held.append(sum(loop._buffer.store is not None for loop in loops))
        loops.append(make(*arguments))
        return loops[-1]

    monkeypatch.setattr(Programs, "loop", counting)
    settings = {"env_args": {"length": 500, "poison": 200}, "eval.episodes": 0, "log_every": 1000}
    with raises("env_nonfinite", kind=snugrl.RunError):
        train("dqn", probe("fused"), "run", steps=1000, **settings)
    assert buffers_held == [0, 0]
