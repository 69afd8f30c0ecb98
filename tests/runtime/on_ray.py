"""A real cluster of two nodes. test_cluster.py runs this file inside a loopback-only network namespace."""

import os
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

import snugrl
from snugrl.compiling import named_arrays
from snugrl.runtime.cluster.connection import live_nodes
from snugrl.system.files import read_json
from tests.helpers import WIDE, cli, finish, hashes, odd, rows, small, start, wait_for, words

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _only_loopback():
    names = {name for _, name in socket.if_nameindex()}
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert "lo" in names and not routes and os.environ["RAY_USAGE_STATS_ENABLED"] == "0", "run it by test_cluster.py"


@pytest.fixture
def cluster(_only_loopback, monkeypatch):
    from ray.cluster_utils import Cluster

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    room = {"num_cpus": 1, "memory": 2**31, "num_gpus": 0, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=room)
    try:
        cluster.other = cluster.add_node(**room | {"num_gpus": 1})
        cluster.wait_for_nodes()
        yield cluster
    finally:
        cluster.shutdown()


def train(algo, env, out, **settings):
    return start("train", algo, env, *words(small(algo, **settings)), "--out", out, "--json")


def test_ray_workers_give_the_weights_of_the_trainer_alone(cluster):
    for algo, env in (("ppo", "rlcard/leduc-holdem"), ("dqn", "CartPole-v1")):
        local = finish(train(algo, env, f"{algo}-local", **WIDE, workers=0))
        remote = finish(train(algo, env, algo, **WIDE, cluster=cluster.address))
        assert remote.code == 0, remote.err
        assert hashes(remote.json) == hashes(local.json)
        assert rows(algo) == rows(f"{algo}-local")
        assert len({each["node"] for each in read_json(Path(algo, "plan.json"))["processes"]} - {None}) == 2


@pytest.mark.parametrize("algo", ["ppo", "impala"])
def test_a_lost_nodes_workers_are_replaced_and_run_the_shipped_files(cluster, algo):
    Path("game.py").write_text("import rules\nmake = rules.Slow")
    Path("rules.py").write_text(Path(odd("Slow").rpartition(":")[0]).read_text())
    settings = {"steps": 4000, "workers": 2}
    local = finish(train(algo, odd("Slow"), "local", **settings))
    process = train(algo, "game.py:make", "run", **settings, cluster=cluster.address)
    wait_for(lambda: len(rows("run")) > 5 or process.poll() is not None)
    for name in ("game.py", "rules.py"):  # As on a node with another disk.
        Path(name).unlink()
    cluster.remove_node(cluster.other, allow_graceful=False)
    done = finish(process)
    assert done.code == 0, done.err
    assert done.json["restarts"] == 1
    assert hashes(done.json) == hashes(local.json)
    assert "was lost on node" in done.json["findings"][0]["message"]


def test_a_cluster_refuses_what_does_not_fit_grants_gpus_and_reports_hangs_and_signals(cluster):
    on = {"cluster": cluster.address}
    refused = finish(train("ppo", "CartPole-v1", "run", **on, workers=7, envs=7))
    assert refused.code == 3
    assert not Path("run").exists()
    assert all(words in refused.err for words in ("7 workers", "room for 2", "It fits with:  workers=2"))
    refused = finish(train("ppo", odd("Rendering"), "run", **on, workers=2, env_gpu_memory=0.5))
    assert refused.code == 3
    assert "room for 1" in refused.err
    seen = {"seen": str(Path("seen").resolve())}
    assert (
        finish(train("ppo", odd("Showing"), "gpu", **on, env_args=seen, steps=50, workers=1, env_gpu_memory=0.5)).code
        == 0
    )
    assert set(Path("seen").read_text().split()) == {"0"}

    hung = finish(train("ppo", odd("Faulty"), "hung", **on, env_args={"fault": "hang"}, timeout=3, max_restarts=1))
    assert hung.code == 4
    assert hung.json["restarts"] == 1
    assert "in step, did not return within 3 s" in hung.err
    process = train("ppo", odd("Slow"), "run", **on, steps="1e9", log_every=10)
    wait_for(lambda: rows("run"))
    process.terminate()
    done = finish(process)
    assert done.code == 128 + signal.SIGTERM, done.err
    assert done.json["steps"] > 0


def test_other_jobs_reservations_are_found_on_their_nodes(cluster):
    import ray
    from ray.util import placement_group

    large = cluster.add_node(num_cpus=7, memory=2**31, num_gpus=2).node_id
    cluster.wait_for_nodes()
    ray.init(cluster.address)
    try:
        for node, taken in (large, {"CPU": 2, "GPU": 0.6, "memory": 2**29}), (cluster.other.node_id, {"CPU": 1}):
            assert placement_group([taken], bundle_label_selector=[{"ray.io/node-id": node}]).wait(60)
        wait_for(lambda: ray.available_resources()["CPU"] == 6)
        for _ in range(2):  # The first look must have given back all that it took.
            free = {node.id: (node.cores, node.memory, round(sum(node.gpus), 4)) for node in live_nodes()}
            assert free == {
                large: (5, 3 * 2**29, 1.4),
                cluster.other.node_id: (0, 2**31, 1),
                cluster.head_node.node_id: (1, 2**31, 0),
            }
    finally:
        ray.shutdown()


def weights(run):
    return named_arrays(snugrl.load(run)._parts[1])


@pytest.mark.parametrize("env", ["gymnax/CartPole-v1", "CartPole-v1"])
def test_learners_on_two_nodes_train_one_seed_as_two_on_one_machine_do(cluster, env):
    settings = {"steps": 300, "learners": 2, "threads": 1, "checkpoint_every": 100, "algo.adam_eps": 1e-3}
    local = finish(train("dqn", env, "local", **settings))
    remote = finish(train("dqn", env, "remote", **settings, cluster=cluster.address))
    assert (local.code, remote.code) == (0, 0), local.err + remote.err
    expected = weights("local")
    for name, array in weights("remote").items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-3, atol=1e-5, err_msg=name)
    (learner,) = [each for each in read_json(Path("remote", "plan.json"))["processes"] if each["role"] == "learner"]
    assert learner["node"].endswith(cluster.other.node_id[:6])
    resumed = cli("resume", "remote", "steps=400", "--json")
    assert resumed.code == 0, resumed.err
    assert resumed.json["findings"] == []


def test_a_lost_learner_is_named_and_the_run_goes_on_from_its_checkpoint(cluster):
    on = {"cluster": cluster.address, "steps": 3000, "checkpoint_every": 200, "log_every": 100}
    refused = finish(train("ppo", "CartPole-v1", "run", **on, learners=3))
    assert refused.code == 3
    assert "It fits with:  learners=2" in refused.err
    process = train("ppo", odd("Slow"), "run", **on, learners=2)
    wait_for(lambda: len(rows("run")) > 5 or process.poll() is not None)
    cluster.remove_node(cluster.other, allow_graceful=False)
    done = finish(process)
    assert done.code == 0, done.err
    assert done.json["restarts"] == 1
    lost, changed = (each["message"] for each in done.json["findings"])
    assert lost.endswith(f"Learner 1 was lost with its node, 127.0.0.1/{cluster.other.node_id[:6]}.")
    assert "learners 2 is now 1" in changed
    assert "goes on from step" in done.err
    steps = [row["step"] for row in rows("run")]
    assert steps == sorted(set(steps)) and steps[-1] >= 3000


def test_an_address_with_no_cluster_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        done = cli("plan", "ppo", "CartPole-v1", f"cluster={address}", "--json")
        assert done.code == 3, done.err
        assert done.json["code"] == "cluster_unreachable"
    done = cli("plan", "ppo", "CartPole-v1", f"cluster={address}", "--json")
    assert done.code == 3
    assert done.json["code"] == "cluster_unreachable"
    assert "Nothing answers there" in done.err


def test_a_sweep_continues_when_a_node_is_lost(cluster):
    settings = words(small("ppo", steps=6000, cluster=cluster.address, device="cpu", checkpoint_every=500))
    process = start(
        "sweep", "ppo", odd("Slow"), *settings, "--vary", "env_args.length=[3,7]", "--out", "grid", "--json"
    )
    wait_for(lambda: sum(bool(rows(run)) for run in Path("grid").glob("*-*")) == 2 or process.poll() is not None)
    cluster.remove_node(cluster.other, allow_graceful=False)
    done = finish(process)
    assert done.code == 0, done.err
    assert [run["eval_return"] for run in done.json["runs"]] == [7, 3]
    assert "was lost on node" in done.err


def test_a_study_runs_on_both_nodes_and_continues_when_one_is_lost(cluster):
    settings = words(small("ppo", steps=900, cluster=cluster.address, device="cpu"))
    options = ["--search", "algo.lr=log(1e-4,1e-2)", "--trials", 5, "--finalists", 1, "--fresh-seeds", 2]
    process = start("tune", "ppo", odd("Slow"), *settings, *options, "--out", "study", "--json")
    wait_for(lambda: (rows("study/trial-000") and rows("study/trial-001")) or process.poll() is not None)
    cluster.remove_node(cluster.other, allow_graceful=False)
    done = finish(process)
    assert done.code == 0, done.err
    assert "on 2 cores" in done.err
    assert "was lost on node" in done.err
    assert len(done.json["trials"]) == 5
    assert {trial["status"] for trial in done.json["trials"]} <= {"finished", "pruned"}
    assert len(done.json["best"]["scores"]) == 2
