"""Several learners for one seed, on CPU devices."""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import snugrl
from snugrl.runtime import remote_learners
from snugrl.system.files import read_json
from tests.errors import raises
from tests.helpers import HERE, agent_here, cli, hashes, probe, small, words

_USUAL = "[dqn-host] or [ppo-fused] or [qmix-fused] or minibatches or once or own_envs or [2-1]"


@pytest.mark.slow
@pytest.mark.parametrize("part", [_USUAL, f"not ({_USUAL})"], ids=["each kind", "the others"])
def test_several_learners_against_one(part):
    command = [sys.executable, "-m", "pytest", "-qx", HERE / "training" / "on_devices.py", "-k", part]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["JAX_NUM_CPU_DEVICES"] = "4"
    done = subprocess.run([*command, "--basetemp", "inner"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["host", "fused"])
def test_a_run_with_two_learners_resumes_exactly_and_goes_on_with_one(loop):
    def train(out, steps):
        settings = small("dqn", env_args={"rules": "sums"}, learners=2, steps=steps, seeds=2)
        done = cli("train", "dqn", probe(loop), *words(settings), "--out", out, "--json")
        assert done.code == 0, done.err
        return done

    unbroken, _ = train("unbroken", 200), train("run", 100)
    assert "with 2 learners" in unbroken.err
    assert hashes(cli("resume", "run", "steps=200", "--json").json) == hashes(unbroken.json)
    assert cli("eval", "run").code == 0
    alone = cli("resume", "run", "steps=300", "learners=1", "--json")
    assert alone.json["steps"] >= 300
    assert "learners 2 is now 1" in alone.json["findings"][0]["message"]
    assert read_json(Path("run", "plan.json"))["learners"] == 1


@pytest.mark.slow
def test_an_agent_that_starts_jax_itself_gets_its_devices_even_after_auto_has_built_the_env():
    script = "import snugrl; assert snugrl.Agent('auto', 'gymnax/CartPole-v1', learners=2).plan.learners == 2"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_trainers_own_error_is_raised_without_waiting_for_the_others(monkeypatch):
    def fail():
        raise MemoryError

    monkeypatch.setattr(remote_learners, "_GRACE_POLLS", 3)
    stuck = SimpleNamespace(send=lambda *_: None, ready=time.sleep)
    with pytest.raises(MemoryError):
        remote_learners._Group([SimpleNamespace(rank=1, worker=stuck)]).call(fail, lambda _: ("run",))


def test_an_agent_is_refused_more_learners_than_its_jax_has_devices():
    jax.devices()
    with raises("wrong_device", "JAX_NUM_CPU_DEVICES=2", kind=snugrl.RefusedError):
        agent_here("ppo", probe("host"), learners=2)
