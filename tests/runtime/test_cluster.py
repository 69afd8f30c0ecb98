"""Placing workers on nodes, and runs on a real Ray cluster."""

import pytest

from snugrl.resources.nodes import Node, ResourceRequest, place
from snugrl.system.machine import Gpu
from tests.helpers import HERE, pytest_offline

GIB = 2**30
_USUAL = "alone or address or gymnax"
NODES = Node("a", "", 2, 4 * GIB, ()), Node("b", "", 3, GIB, (1.0, 0.5), (Gpu(0, "GPU-a", "A", 8 * GIB, 8 * GIB),))


@pytest.mark.parametrize(
    ("ask", "expected"),
    [
        (ResourceRequest(1, 0), "babab"),
        (ResourceRequest(4, 0), ""),  # The cluster has five, and no one node has.
        (ResourceRequest(1, GIB), "baa"),
        (ResourceRequest(1, 0, 0.6), "b"),
        (ResourceRequest(1, 0, 3 * GIB), "bbb"),
        (ResourceRequest(1, 0, 9 * GIB), ""),
    ],
)
def test_each_request_must_fit_on_one_node(ask, expected):
    assert "".join(node.id for node in place([ask] * 9, NODES)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("part", [_USUAL, f"not ({_USUAL})"], ids=["each kind", "the others"])
def test_on_a_real_cluster(part):
    pytest_offline(HERE / "runtime" / "on_ray.py", "-k", part)
