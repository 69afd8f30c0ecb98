"""Several learners against one. test_learners.py runs this file in a process whose JAX has four CPU devices."""

import re

import jax
import numpy as np
import pytest

from snugrl.compiling import named_arrays
from snugrl.learners import Learners
from snugrl.training.programs import Programs
from tests.helpers import new_loop, probe, roles, run_to, settings_of, small, team, train_spec_of

# A large ε keeps Adam from turning the rounding of a gradient near 0 into a whole step.
COMMON = {"envs": 4, "algo.adam_eps": 1e-3, "algo.normalize_obs": True, "eval.episodes": 0}
SUMS, AIM = {"env_args": {"rules": "sums"}}, {"env_args": {"rules": "aim", "continuous": True}}
EPOCHS = {"algo.epochs": 2, "algo.minibatches": 3}  # Which do not divide the rollout.
PRIORITIZED = {"replay.prioritized": True, "algo.n_step": 2}
RIVALS = {"policies": {"red": {}, "blue": {"algo": {"name": "dqn", "batch_size": 8, "learning_starts": 20}}}}
CASES = {
    "ppo": ("ppo", probe, SUMS | EPOCHS),
    "dqn": ("dqn", probe, SUMS | PRIORITIZED),
    "qmix": ("qmix", team, {}),
    "ppo-lstm": ("ppo", probe, AIM | EPOCHS | {"net.recurrent": "lstm", "algo.sequence_length": 4}),
    "impala": ("impala", probe, SUMS),
    "pqn": ("pqn", probe, SUMS | EPOCHS),
    "rainbow": ("rainbow", probe, SUMS),
    "r2d2": ("r2d2", probe, SUMS),
    "sac": ("sac", probe, AIM),
    "td3": ("td3", probe, AIM),
    "tqc": ("tqc", probe, AIM),
    "dreamer": ("dreamer", probe, SUMS),
    "mappo": ("mappo", team, EPOCHS),
    "pqn-team": ("pqn", team, EPOCHS),
    "shaq": ("shaq", team, {}),
    "two-algorithms": ("ippo", roles, RIVALS),
}


def programs_of(algo, env, learners, /, **settings):
    train_spec = train_spec_of(settings_of(algo, env, **small(algo, **COMMON | settings)))
    return Programs(train_spec, learners=Learners(jax.devices()[:learners]))


def after(programs, learning_rounds):
    loop = new_loop(programs)
    loop.start()
    episodes = run_to(loop, programs, programs.train_spec.schedule.idle_rounds + learning_rounds)
    return loop, episodes


def assert_same_to_rounding(loop, other):
    assert loop.position == other.position
    assert loop.metrics() == pytest.approx(other.metrics(), rel=1e-3, abs=1e-5)
    expected = named_arrays(other.state)
    for name, array in named_arrays(loop.state).items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-3, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("loop", ["host", "fused"])
@pytest.mark.parametrize("case", CASES)
def test_a_round_of_updates_equals_one_learners(case, loop):
    algo, env, settings = CASES[case]
    one, two = (programs_of(algo, env(loop), learners, **settings) for learners in (1, 2))
    (alone, episodes), (shared, shared_episodes) = after(one, 1), after(two, 1)
    assert alone.position.updates > 0
    assert [each[:2] for each in shared_episodes] == [each[:2] for each in episodes]
    assert_same_to_rounding(shared, alone)


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", probe("host"), {"algo.rollout_steps": 256, "algo.minibatches": 2}),
        ("ppo", "gymnax/Breakout-MinAtar", {"algo.rollout_steps": 64, "net.recurrent": "gru"}),
        ("sac", probe("fused"), AIM | {"algo.batch_size": 512}),
        ("qmix", team("fused"), {"algo.batch_size": 64}),
        ("dreamer", probe("host"), {"algo.batch_size": 64}),
    ],
    ids=["minibatches", "sequences", "sac", "qmix", "dreamer"],
)
def test_each_learner_does_half_the_arithmetic(algo, env, settings, rank_promotion):
    def flops(learners):
        programs = programs_of(algo, env, learners, **settings, **{"net.hidden": [64, 64]}).training
        return getattr(programs, "chunk", None) or programs.update

    one, two = (flops(learners).compiled.cost_analysis()["flops"] for learners in (1, 2))
    assert 0.45 < two / one < 0.6


def test_a_tick_and_a_gradient_step_of_ppo_each_wait_for_the_other_learners_once():
    text = programs_of("ppo", "gymnax/CartPole-v1", 2, **EPOCHS).training.chunk.compiled.as_text()
    bodies = [re.search(rf"^%{name} .*?^}}", text, re.M | re.S)[0] for name in re.findall(r"body=%([\w.]+)", text)]
    waits = [re.findall(r" (all-\w+|collective-\w+)\(", body) for body in bodies]
    *inner, _round = sorted(filter(None, waits), key=len)[:3]
    assert sorted(inner) == [["all-gather"], ["all-reduce"]]


def test_each_learner_holds_its_own_envs_and_their_rows():
    programs = programs_of("dqn", probe("fused"), 4, envs=8, **SUMS)
    loop, _ = after(programs, 2)
    assert {shard.data.shape for shard in loop.runner.envs.step.reward.addressable_shards} == {(2,)}
    rewards, ticks = loop._buffer.store.columns["reward"], programs.train_spec.layout.ticks
    assert {shard.data.shape for shard in rewards.addressable_shards} == {(ticks, 2)}


@pytest.mark.parametrize(("before", "now"), [(2, 1), (1, 4), (2, 3)])
def test_a_checkpoint_goes_on_with_other_learners(before, now):
    first, second = (programs_of("dqn", probe("fused"), learners, **SUMS, **PRIORITIZED) for learners in (before, now))
    unbroken, _ = after(first, 40)
    resumed = new_loop(second)
    resumed.restore({name: np.array(x) for name, x in unbroken.snapshot().items()}, list(unbroken.shards(0)))
    for loop in (unbroken, resumed):
        loop.advance(3, 10.0)
        run_to(loop, first, first.train_spec.schedule.idle_rounds + 45)
    assert_same_to_rounding(resumed, unbroken)
