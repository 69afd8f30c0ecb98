"""What only a real GPU can show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import snugrl
from snugrl.system.gpus import jax_has_cuda
from snugrl.system.limits import inspect_machine
from tests.helpers import cli, finish, hashes, odd, rows, small, start, trainer_of, wait_for, words, workers_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (inspect_machine(Path()).gpus and jax_has_cuda()), reason="needs a GPU and JAX's CUDA plugin"
    ),
]


def taken():
    """The bytes of GPU memory that each process holds."""
    import pynvml

    pynvml.nvmlInit()
    cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return {
        each.pid: each.usedGpuMemory for card in cards for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    }


RESUMED = [
    *((algo, "CartPole-v1", {}) for algo in ("ppo", "dqn", "impala")),
    ("ppo", "gymnax/Breakout-MinAtar", {"net.cnn": True, "seeds": 2}),
    ("ppo", "openspiel/kuhn_poker", {}),
    ("rainbow", "gymnax/Breakout-MinAtar", {"seeds": 2}),
    ("r2d2", "gymnax/CartPole-v1", {}),
    ("sac", "gymnax/Pendulum-v1", {}),
    ("dreamer", "Pendulum-v1", {}),
    ("shaq", "jaxmarl/MPE_simple_spread_v3", {}),
    ("mappo", "jaxmarl/MPE_simple_spread_v3", {}),
    ("transfqmix", "jaxmarl/MPE_simple_spread_v3", {}),
    ("masac", "jaxmarl/MPE_simple_speaker_listener_v4", {"env_args": {"action_type": "Continuous"}}),
    ("dqn", "gymnax/Breakout-MinAtar", {"net.precision": "bfloat16", "replay.storage": "memory", "envs": 8}),
    pytest.param(
        "ppo",
        "gymnax/CartPole-v1",
        {"learners": 2},
        marks=pytest.mark.skipif(len(inspect_machine(Path()).gpus) < 2, reason="needs two GPUs"),
    ),
]


@pytest.mark.parametrize(("algo", "env", "settings"), RESUMED)
def test_a_run_on_the_gpu_resumes_to_the_weights_of_an_unbroken_one(algo, env, settings):
    command = ["train", algo, env, *words(small(algo, **settings)), "device=gpu", "--json", "--out"]
    # With a cache of its own, so that the compiler chooses its kernels afresh.
    unbroken = start(*command, "unbroken", "steps=600", env=os.environ | {"JAX_COMPILATION_CACHE_DIR": "cache"})
    first = cli(*command, "run", "steps=300")
    resumed = cli("resume", "run", "steps=600", "--json").json
    assert resumed["device"] == "gpu"
    assert resumed["findings"] == []
    assert hashes(resumed) == hashes(finish(unbroken).json)
    assert "cuda" not in first.err.lower().replace("    cuda ", "")


def test_a_wave_of_seeds_learns_on_the_gpu_and_its_policy_acts_alike_on_the_cpu():
    summary = cli("train", "ppo", "gymnax/CartPole-v1", "seeds=4", "steps=200k", "device=gpu", "--json", "--out", "run")
    assert np.median([seed["eval_return"] for seed in summary.json["seeds"]]) > 300
    observations = np.random.default_rng(0).normal(0, 0.1, (50, 4)).astype(np.float32)
    np.save("observations.npy", observations)
    script = (
        "import jax, numpy, snugrl; policy = snugrl.load('run'); assert jax.default_backend() == 'gpu';"
        "numpy.save('on_gpu.npy', [policy.probabilities(obs) for obs in numpy.load('observations.npy')]);"
        "assert jax.devices()[0].memory_stats()['pool_bytes'] < 2**30"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"JAX_PLATFORMS": "cuda"}, check=True)
    policy = snugrl.load("run")
    np.testing.assert_allclose(np.load("on_gpu.npy"), [policy.probabilities(obs) for obs in observations], atol=1e-5)


def test_a_sweep_trains_its_runs_on_the_gpu():
    settings = words(small("ppo", steps=100, device="gpu"))
    assert (
        cli("sweep", "ppo", "CartPole-v1", *settings, "--vary", "algo.lr=[1e-3,1e-4,1e-5]", "--out", "sweep").code == 0
    )
    assert [json.loads(path.read_text())["device"] for path in Path("sweep").glob("*/**/summary.json")] == ["gpu"] * 3


@pytest.mark.parametrize("cap", ["auto", "2GiB"])
def test_the_learner_stays_within_its_gpu_memory_and_workers_hold_nothing(cap):
    settings = small("ppo", steps="1e9", workers=2, log_every=10, gpu_memory=cap, device="gpu")
    process = start("train", "ppo", odd("Slow"), *words(settings), "--out", "run")
    try:
        wait_for(lambda: rows("run"))
        held, planned = taken(), json.loads(Path("run/plan.json").read_text())["gpus"][0]["planned_bytes"]
        assert 0.6 * planned < held[trainer_of(process).pid] <= planned
        assert not held.keys() & {worker.pid for worker in workers_of(process.pid)}
    finally:
        process.kill()


@pytest.mark.parametrize(("workers", "device"), [(0, "cpu"), (0, "gpu"), (2, "gpu")])
def test_an_env_gets_the_gpu_only_with_a_grant(workers, device):
    command = ["train", "ppo", odd("Rendering"), *words(small("ppo", steps=100, workers=workers, device=device))]
    assert cli(*command, "env_gpu_memory=1GiB").code == 0
    if workers or device == "cpu":
        assert "env_gpu_memory=" in cli(*command).err


def test_a_replay_buffer_that_exceeds_the_gpu_cap_is_stored_on_the_host():
    command = ["dqn", "gymnax/Breakout-MinAtar", *words(small("dqn", steps=100)), "replay.capacity=1M", "--json"]
    assert cli("plan", *command).json["loop"] == "fused"
    assert cli("train", *command, "gpu_memory=1.5GiB", "--out", "run").json["device"] == "gpu"
    assert json.loads(Path("run/plan.json").read_text())["loop"] == "host"


def test_doctor_finds_nothing_wrong(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    checks = {check["name"]: check for check in cli("doctor", "--json").json["checks"]}
    assert [name for name, check in checks.items() if check["problem"] and name != "PyTorch"] == []
    assert checks["worker"]["found"].count("0 GPUs") == 1
