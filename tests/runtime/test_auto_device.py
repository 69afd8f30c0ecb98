"""Which runs `device=auto` leaves on the CPU."""

import json
from pathlib import Path

import pytest

from snugrl.algorithms.resolve import resolve_with_reasons
from snugrl.algorithms.traits import EnvTraits
from snugrl.runtime.auto_device import why_too_small, work_per_tick
from tests.helpers import cli, hashes, odd, settings_of, small, with_fake_gpus, words

DQN = {"net.hidden": [64, 64], "algo.batch_size": 128, "algo.updates_per_step": 0.25}


def test_the_work_of_a_tick_counts_acting_and_three_passes_for_each_use_of_a_step():
    traits, weights = EnvTraits(obs_size=4), 4 * 64 + 64 * 64
    assert work_per_tick(settings_of("ppo", "any", envs=8, algo={"epochs": 4}), traits) == weights * 8 * 13
    assert work_per_tick(settings_of("dqn", "any", envs=2, **DQN), traits) == weights * 2 * 97
    team = EnvTraits(obs_size=4, agents="team", team_size=3, time_limit=25)
    assert work_per_tick(settings_of("qmix", "any", envs=2, **DQN, net={"recurrent": "none"}), team) == (
        weights * 2 * 3 * (1 + 96 * 25)
    )


@pytest.mark.parametrize(
    ("algo", "settings", "traits", "gains"),
    [
        ("ppo", {"envs": 8}, {}, False),
        ("dqn", DQN | {"envs": 1}, {}, False),
        ("ppo", {"envs": 64}, {"obs_size": 30}, False),
        ("dqn", DQN | {"envs": 4}, {"jax": True}, False),
        ("ppo", {"envs": 8}, {"jax": True}, False),
        ("ppo", {"envs": 8, "seeds": 16}, {"jax": True}, True),
        ("ppo", {"envs": 128}, {"jax": True}, True),
        ("sac", {"envs": 1, "net.hidden": [256, 256], "algo.batch_size": 256, "algo.updates_per_step": 1}, {}, True),
        ("dqn", DQN | {"envs": 1}, {"observation": "image"}, True),
    ],
)
def test_a_run_goes_where_its_like_was_measured_to_be_faster(algo, settings, traits, gains):
    why = why_too_small(settings_of(algo, "any", **settings), EnvTraits(**{"obs_size": 4} | traits))
    assert (why is None) == gains


@pytest.mark.parametrize("algo", ["ppo", "pqn", "mappo"])
def test_a_long_run_on_a_jax_env_gets_a_thousand_envs_only_on_a_gpu(algo):
    def resolved(given, **traits):
        traits = EnvTraits(agents="team" if algo == "mappo" else "one", time_limit=100, **traits)
        return resolve_with_reasons({"algo.name": algo, "env": "any", **given}, traits).settings

    def envs(steps, **traits):
        return resolved({"steps": steps}, **traits).envs

    assert envs("10M", jax=True, gpu=True) == 1024
    assert max(envs("10M", jax=True), envs("10M", gpu=True), envs("1M", jax=True, gpu=True)) <= 128
    own = {"steps": "10M", "envs": 16}
    assert resolved(own, jax=True, gpu=True) == resolved(own, jax=True)


@pytest.mark.parametrize(("given", "envs"), [({}, 1024), ({"steps": "200k"}, 64)])
def test_a_presets_own_budget_counts_unless_one_is_given(given, envs):
    flat = {"algo.name": "ppo", "env": "gymnax/Breakout-MinAtar", **given}
    assert resolve_with_reasons(flat, EnvTraits(jax=True, gpu=True)).settings.envs == envs


@pytest.mark.slow
def test_a_small_run_says_why_it_stays_on_the_cpu_and_one_that_began_on_a_gpu_stays_there():
    command, gpus = ["train", "ppo", odd("Plain"), *words(small("ppo", steps=100)), "--json", "--out"], with_fake_gpus()
    done = cli(*command, "small", env=gpus)
    assert (done.json["device"], done.json["findings"]) == ("cpu", [])
    assert "device=cpu: a step of all envs brings about" in done.err
    assert not Path("taken").exists()
    assert hashes(done.json) == hashes(cli(*command, "asked", "device=gpu", env=gpus).json)
    assert cli("resume", "asked", "steps=200", "device=auto", "--json", env=gpus).json["device"] == "gpu"
    assert cli(*command, "large", "net.hidden=[2048,2048]", env=gpus).json["device"] == "gpu"
    assert json.loads(Path("large/provenance.json").read_text())["env_traits"]["gpu"]


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("name", ["needs_a_gpu", "many"])
def test_an_env_that_builds_only_on_a_gpu_or_that_sets_a_large_size_keeps_it(name):
    Path("envs.py").write_text(ENVS)
    done = cli("plan", "ppo", f"envs.py:{name}", "workers=0", "--json", env=with_fake_gpus())
    assert done.json["device"] == "gpu", done.err


ENVS = """
import os, gymnasium

def needs_a_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"]
    return gymnasium.make("CartPole-v1")

def many():
    return gymnasium.make_vec("CartPole-v1", 512)
"""
