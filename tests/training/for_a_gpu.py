"""Every algorithm's programs, compiled for an H100 that is not here. `make test-gpu-programs` runs this file."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.algorithms.registry import ALGORITHMS
from snugrl.compiling import compile_program, tree_bytes
from snugrl.resources.gpu_compiler import compiling_for_gpu
from snugrl.resources.other_machine import named_gpu
from snugrl.training.programs import Programs
from tests.errors import raises
from tests.helpers import cli, probe, roles, settings_of, small, team, train_spec_of
from tests.training.hlo import Module

H100 = named_gpu("h100")
KERNELS = Path(__file__).with_name("kernels.json")
"""For each algorithm, the launches in a round of the fused loop, or in an offline update."""
AIM = {"env_args": {"rules": "aim", "continuous": True}}
ENVS = dict.fromkeys(("ddpg", "td3", "sac", "tqc"), (probe("fused"), AIM))
ENVS |= dict.fromkeys(("td3bc", "offline-iql", "bc"), (probe("host"), AIM))
ENVS["masac"] = roles("fused"), {"env_args": {"rules": "signal", "continuous": True}}


def programs_for_h100(algo, env, /, learners=1, width=1, **settings):
    with compiling_for_gpu(H100, learners) as devices:
        train_spec = train_spec_of(settings_of(algo, env, **small(algo, eval={"episodes": 0}, **settings)))
        return Programs(train_spec, width, devices).training


def copies_its_store(programs):
    return programs.chunk.working_bytes > tree_bytes(programs.transfer.shapes.columns) / 8


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_an_algorithm_compiles_stays_on_the_gpu_and_launches_no_more_kernels_than_before(algo):
    abilities = ALGORITHMS[algo].abilities
    env, settings = ENVS.get(algo) or ((team if abilities.multi_agent else probe)("fused"), {})
    replay = abilities.off_policy and not abilities.offline
    programs = programs_for_h100(algo, env, **settings, **{"replay.capacity": "8M"} if replay else {})
    module = Module((programs.update if abilities.offline else programs.chunk).compiled)
    assert module.transfers_in_loops() == []
    assert not (replay and copies_its_store(programs))
    assert module.waits(depth=2) == (algo == "td3")  # Its actor learns at every other update.
    kernels = module.kernels(depth=0 if abilities.offline else 1)
    if os.environ.get("RECORD_KERNELS"):
        KERNELS.write_text(json.dumps(json.loads(KERNELS.read_text()) | {algo: kernels}, indent=2) + "\n")
    expected = json.loads(KERNELS.read_text())[algo]
    assert kernels == pytest.approx(expected, rel=0.05), "If that is meant: RECORD_KERNELS=1 make test-gpu-programs"


def looped(body):
    store = jax.ShapeDtypeStruct((2**24,), jnp.float32)
    return compile_program(lambda x, n: jax.lax.fori_loop(0, n, body, x), store, np.int32(0), donate=(0,))


def test_the_checks_see_a_branch_and_a_store_that_is_copied():
    with compiling_for_gpu(H100):
        program = looped(lambda _, store: jax.lax.cond(store[0] > 1, lambda: store * store[::-1], lambda: store))
    assert Module(program.compiled).waits(depth=1) == 1
    assert program.working_bytes >= 4 * 2**24


def test_a_callback_is_seen_and_does_not_even_compile_without_a_card():
    def body(index, store):
        jax.debug.callback(print, index)
        return store

    assert len(Module(looped(body).compiled).transfers_in_loops()) == 1
    with raises("setting_conflict", "calls back into Python"), compiling_for_gpu(H100):
        looped(body)


@pytest.mark.parametrize("more", [{"learners": 2}, {"width": 2}], ids=["learners", "seeds"])
def test_a_prioritized_store_stays_in_place_when_it_is_split_or_vmapped(more):
    programs = programs_for_h100("rainbow", probe("fused"), **more, **{"replay.capacity": "8M"})
    assert not copies_its_store(programs)
    assert ("all-reduce" in programs.chunk.compiled.as_text()) == ("learners" in more)


def test_in_bfloat16_every_product_of_the_host_loops_update_is(rank_promotion):
    settings = {"replay.storage": "memory", "net.precision": "bfloat16", "net.hidden": [64], "algo.batch_size": 64}
    text = programs_for_h100("dqn", "gymnax/Breakout-MinAtar", **settings).update.compiled.as_text()
    products = [line for line in text.splitlines() if 'custom_call_target="__cu' in line]
    assert len(products) >= 6
    for line in products:
        first = line.partition("custom-call(")[2].partition(",")[0]
        assert f"{first} = bf16[" in text, line


def test_an_envs_products_are_in_full_float32_and_a_networks_are_not():
    Path("physics.py").write_text(PHYSICS)
    module = Module(programs_for_h100("ppo", f"{Path('physics.py').resolve()}:Linear", envs=64).chunk.compiled)
    products = [each for each, *_ in module.executed() if "__cublas" in each.rest]
    full = [each for each in products if "HIGHEST" in each.rest]
    assert [each.shape.partition("{")[0] for each in full] == ["(f32[64,96]"]
    assert len(products) > 1


PHYSICS = """
import gymnasium, jax, jax.numpy as jnp, numpy as np

class Linear:
    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (96,)), gymnasium.spaces.Discrete(2)

    def reset(self, key):
        state = jax.random.normal(key, (96,))
        return state, state

    def step(self, key, state, action):
        state = jnp.tanh(state @ np.tri(96, dtype=np.float32) + action)
        return state, state, 0.0, False, False, {}
"""


def test_a_plan_for_an_h100_says_that_it_was_compiled_for_one():
    done = cli("plan", "ppo", "gymnax/CartPole-v1", "steps=10M", "machine=h100", "--json")
    assert done.code == 0, done.err
    assert done.json["device"] == "gpu"
    assert done.json["processes"][0]["envs"] == 1024
    assert "compiled for the NVIDIA H100 80GB, and not run" in " ".join(done.json["notes"])
