"""The devices that several learners get, and what the plan counts for each."""

from dataclasses import replace
from pathlib import Path

import pytest

from snugrl import RefusedError
from snugrl.resources.budget import allocate_resources
from snugrl.resources.learners import place_learners, require_room
from snugrl.resources.nodes import Node
from snugrl.system.machine import Gpu
from tests.errors import raises
from tests.helpers import probe
from tests.resources.machines import GIB, GPUS, dqn, items, machine, plan_of, ppo

ALIKE = tuple(Gpu(index, f"GPU-{index}", "A", 8 * GIB, free * GIB) for index, free in enumerate((5, 8, 6, 7)))
NODES = Node("own", "", 8, 8 * GIB, ()), Node("b", "", 5, 2 * GIB, ()), Node("c", "", 2, GIB, ())


def allocated(gpus=(), **settings):
    return allocate_resources(ppo(**settings), Path(), machine(gpus=gpus), cuda=True)


def test_learners_get_the_freest_gpus_or_those_that_are_listed_a_trainer_at_a_time():
    assert allocated(ALIKE, learners=2).environment()["CUDA_VISIBLE_DEVICES"] == "GPU-1,GPU-3"
    listed = allocated(ALIKE, learners=2, seeds=2, device="gpu:0,1,2,3")
    assert listed.trainers == 2
    assert replace(listed, trainer=1).environment()["CUDA_VISIBLE_DEVICES"] == "GPU-2,GPU-3"


def test_on_a_cpu_each_learner_gets_its_share_of_the_threads():
    assert allocated(learners=2).environment()["PJRT_NPROC"] == "2"
    assert "learners=8 share 4 cores" in allocated(learners=8).notes[0]


@pytest.mark.parametrize(
    ("gpus", "settings", "fix"),
    [(ALIKE, {"learners": 5}, "learners=4"), (GPUS, {"learners": 2}, "learners=1")],
    ids=["too few", "two models"],
)
def test_gpus_that_cannot_share_a_seed_are_refused(gpus, settings, fix):
    with raises("gpu_unavailable", f"It runs with:  {fix}", kind=RefusedError):
        allocated(gpus, **settings)


def test_a_gpu_holds_its_envs_rows_and_all_weights_and_a_cpu_holds_every_learners_weights():
    def sizes(on, **settings):
        found = items(plan_of(dqn(probe("fused"), replay={"capacity": "1M"}, **settings), on))
        return found["replay"].bytes, found["learner"].bytes

    gpus, cpu = machine(64 * GIB, gpus=ALIKE), machine(64 * GIB)
    replay, learner = sizes(cpu)
    assert sizes(gpus, learners=2) == (replay // 2, learner)
    assert sizes(cpu, learners=2) == (replay, 2 * learner)
    assert sizes(cpu, learners=3) == (3 * replay, 3 * learner)  # Its two envs do not divide.


def placed(learners, **changes):
    settings = ppo(learners=learners, cluster="head:6379")
    resources = replace(allocate_resources(settings, Path(), machine(), cuda=False), nodes=NODES, **changes)
    return place_learners(settings, resources, "own")


def test_learners_on_a_cluster_take_other_nodes_and_as_many_of_the_trainers_threads_as_all_can_have():
    assert [(node.id, request.cores) for node, request in placed(2)] == [("b", 4)]
    assert [(node.id, request.cores) for node, request in placed(4)] == [("b", 2), ("b", 2), ("c", 2)]


def test_a_cluster_that_is_too_small_is_refused_unless_it_has_lost_a_node():
    with raises("cluster_too_small", "room for 7", "learners=8", kind=RefusedError):
        placed(9)
    assert len(placed(9, lost_nodes=("d",))) == 7
    require_room(placed(4), GIB, 0)
    with raises("cluster_too_small", "Each learner needs 1.1 GiB", kind=RefusedError):
        require_room(placed(4), int(1.1 * GIB), 0)
