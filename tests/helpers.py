"""Ways to run snugrl from a test: a bare loop, a whole run in this process, and the real command."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import jax
import psutil
import pytest

import snugrl
from snugrl.algorithms.registry import ALGORITHMS
from snugrl.algorithms.resolve import resolve
from snugrl.compiling import named_arrays
from snugrl.config.keys import flatten
from snugrl.config.references import UserCode
from snugrl.envs.factory import build_env
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.resources.storage import loops_for
from snugrl.runs.checkpoints import weights_sha256
from snugrl.system.files import read_rows
from snugrl.system.heartbeat import Heartbeat
from snugrl.training.programs import Programs
from snugrl.training.train_spec import TrainSpec

HERE = Path(__file__).parent
EXAMPLES = HERE.parent / "examples"
OFFLINE = HERE.parent / "benchmarks" / "offline"
LOOPS = ("host", "fused")
FUSED_IS_SLOW = ("host", pytest.param("fused", marks=[pytest.mark.slow, pytest.mark.every_case]))
# Small, and the same wherever it can be, so that tests share compiled programs.
SMALL = {
    "ppo": {"envs": 2, "net.hidden": [8], "algo.rollout_steps": 16, "algo.epochs": 1, "algo.minibatches": 1},
    "dqn": {"envs": 2, "net.hidden": [8], "algo.batch_size": 8, "algo.learning_starts": 20, "replay.capacity": 150},
}
SMALL |= {key: {"envs": 2, "net.hidden": [8], "algo.rollout_steps": 16} for key in ("a2c", "pg", "impala")}
SMALL |= dict.fromkeys(("rainbow", "ddpg", "td3", "sac", "tqc"), SMALL["dqn"] | {"algo.updates_per_step": 0.25})
SMALL["r2d2"] = SMALL["sac"] | {"algo.sequence_length": 4, "algo.burn_in": 2, "algo.n_step": 2}
SMALL |= dict.fromkeys(
    ("iql", "vdn", "qmix", "shaq"), SMALL["sac"] | {"algo.mixer_hidden": [4, 8], "algo.orderings": 2}
)
SMALL |= {"masac": SMALL["sac"], "transfqmix": SMALL["sac"] | {"algo.heads": 2, "algo.depth": 1}}
SMALL["dreamer"] = SMALL["sac"] | {"algo.sequence_length": 4, "algo.horizon": 2, "algo.batch_size": 2, "algo.bins": 9}
SMALL["dreamer"] |= {"algo.memory_size": 8, "algo.latents": 2, "algo.classes": 4, "algo.channels": 2}
SMALL |= dict.fromkeys(("ippo", "mappo", "pqn"), SMALL["ppo"])
SMALL |= {key: {"net.hidden": [8], "algo.batch_size": 8, "data": "any-v0"} for key in ("bc", "td3bc", "offline-iql")}
# XLA rounds layers this wide differently with another number of threads.
WIDE = {"net.hidden": [256, 256], "envs": 4, "steps": 600}
COMMON = {"preset": "none", "algo.schedule_steps": 1000, "eval.episodes": 2}


def probe(loop):
    return f"{HERE / 'probes.py'}:{loop}"


def team(name):
    return f"{HERE / 'team_probes.py'}:{name}"


def roles(name):
    return f"{HERE / 'policy_probes.py'}:{name}"


def game(name):
    return f"{HERE / 'game_probes.py'}:{name}"


def odd(name):
    return f"{HERE / 'odd_envs.py'}:{name}"


def steering(name):
    return f"{HERE / 'steering_envs.py'}:{name}"


LEVELS = {"host": steering("Levels"), "fused": steering("jax_levels")}


def weights_of(agent):
    return weights_sha256(named_arrays(agent.policy._parts[1]))


@contextmanager
def compilations():
    """What JAX reports that it has traced, lowered or compiled."""
    events, active = [], [True]
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: events.append(name) if active and "/compile/" in name else None
    )
    yield events
    active.clear()


def data_for(algo):
    """The setting without which an offline algorithm's do not resolve. No such dataset exists."""
    return {"data": "any-v0"} if ALGORITHMS[algo].abilities.offline else {}


def small(algo, /, **settings):
    return COMMON | SMALL.get(algo, SMALL["dqn"]) | flatten(settings)


def settings_of(algo, env, /, **settings):
    return resolve({"algo.name": algo, "env": env, "preset": "none", **flatten(settings)})


def pool_of(settings):
    envs = [build_env(settings, UserCode(), index) for index in range(settings.envs)]
    return InlineVectorEnv(envs, envs[0].spec(envs[0].reset(0)[1]), Heartbeat())


def train_spec_of(settings, algorithm=None):
    env = build_env(settings, UserCode(), 0)
    if hasattr(env, "tick"):
        return TrainSpec(settings, env.spec, env, algorithm, fused=loops_for(settings, None, jax_env=True)[0])
    return TrainSpec(settings, env.spec(env.reset(0)[1]), None, algorithm)


def new_loop(programs, seed=0):
    train_spec = programs.train_spec
    return programs.loop(seed, None if train_spec.jax_env else pool_of(train_spec.settings))


def run_to(loop, programs, rounds):
    """Advances to the end of round number `rounds`, and gives the episodes that ended."""
    ticks, episodes = programs.train_spec.schedule.ticks, []
    while loop.position.ticks < rounds * ticks:
        episodes += loop.advance(rounds - loop.position.ticks // ticks, 10.0)
    return episodes


def trained(algo, env, /, whole_state=False, **settings):
    """The train_spec, the weights and the episodes of a bare loop that has run for about `steps` rows."""
    programs = Programs(train_spec_of(settings_of(algo, env, **settings, eval={"episodes": 0})))
    train_spec, loop = programs.train_spec, new_loop(programs)
    loop.start()
    episodes = run_to(
        loop, programs, train_spec.settings.steps // (train_spec.schedule.ticks * train_spec.settings.envs)
    )
    return train_spec, loop.state if whole_state else train_spec.algorithm.weights(loop.state), episodes


def train_here(algo, env, /, **settings):
    return snugrl.train(algo, env, **small(algo, supervise=False, **settings))


def agent_here(algo, env, /, **settings):
    return snugrl.Agent(algo, env, **small(algo, **settings))


def hashes(summary):
    return [seed["weights_sha256"] for seed in summary["seeds"]]


def without_time(rows):
    return [{key: value for key, value in row.items() if key != "time"} for row in rows]


def rows(folder):
    return without_time(sorted(read_rows(Path(folder, "metrics.jsonl")), key=lambda row: row["seed"]))


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def words(settings):
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


class Finished(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        return json.loads(self.out, parse_constant=refuse)


def start(*arguments, **options):
    command = [sys.executable, "-m", "snugrl", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process):
    try:
        out, err = process.communicate(timeout=480)
    finally:
        process.kill()
    return Finished(process.returncode, out, err)


def cli(*arguments, **options):
    return finish(start(*arguments, **options))


def pytest_offline(file, *options):
    """Ray and onnxruntime call out as they start, so their tests run where there is only loopback."""
    if subprocess.run([OFFLINE, "true"], capture_output=True).returncode:
        pytest.skip("needs unprivileged user namespaces and ip, for a loopback-only network")
    command = [OFFLINE, sys.executable, "-m", "pytest", "-q", "-x", file, *options, "--basetemp", Path.cwd() / "inner"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "RAY_"))}
    environment["HOME"] = str(Path.cwd())
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout[-8000:]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def trainer_of(process):
    return next(
        child for child in psutil.Process(process.pid).children() if "snugrl.runtime.trainer_main" in child.cmdline()
    )


def workers_of(pid):
    """The live workers under a process, the oldest first."""
    workers = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            workers += [child] * ("snugrl.runtime.processes.worker_main" in child.cmdline())
    return sorted(workers, key=lambda worker: (worker.create_time(), worker.pid))


def with_fake_gpus(free="8000,8000", **variables):
    """Variables under which processes find cards with these MiB free. Learners note what they take in `taken`."""
    fake = {
        "PYTHONPATH": f"{HERE / 'fake_gpus'}{os.pathsep}{HERE.parent / 'src'}",
        "FAKE_GPUS": free,
        "FAKE_GPU_LOG": str(Path("taken").resolve()),
    }
    return {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | fake | variables
