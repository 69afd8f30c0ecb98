"""Places the learners that a run has on a cluster, besides its trainer."""

from __future__ import annotations

from collections.abc import Sequence

from snugrl.config.settings import Settings
from snugrl.config.units import format_size
from snugrl.errors import RefusedError
from snugrl.resources.budget import Resources
from snugrl.resources.nodes import LearnerPlacement, ResourceRequest, free_lines, place
from snugrl.runs.plan import pluralize


def place_learners(settings: Settings, resources: Resources, own_node: str) -> list[LearnerPlacement]:
    """Never on the trainer's node, where Ray does not know what it uses. After a lost node there may be fewer."""
    others = [node for node in resources.nodes if node.id != own_node]
    wanted = resources.learners - 1
    # Each waits for the slowest, so cores beyond the trainer's would be idle.
    for cores in range(1 if resources.gpu else resources.threads, 0, -1):
        request = ResourceRequest(cores, 0, 1.0 if resources.gpu else 0)
        if len(placed := place([request] * wanted, others)) == wanted:
            break
    if len(placed) == wanted or resources.lost_nodes:
        return [LearnerPlacement(node, request) for node in placed]
    fewer = f"learners={len(placed) + 1}"
    lines = [
        f"learners={resources.learners} asks for {pluralize(wanted, 'learner')} besides the trainer, each with "
        f"{request}, and the other nodes of cluster={settings.cluster} have room for {len(placed)}.",
        *free_lines(others),
        f"It fits with:  {fewer if placed else 'cluster=none'}",
    ]
    details = {"fits": False, "suggestions": [[fewer if placed else "cluster=none"]]}
    raise RefusedError("\n".join(lines), code="cluster_too_small", details=details)


def require_room(placements: Sequence[LearnerPlacement], host_bytes: int, gpu_bytes: int) -> None:
    """Refuses if a node is too small for its learners, each of which needs so much."""
    for node in {placement.node for placement in placements}:
        count = sum(placement.node == node for placement in placements)
        card = min((gpu.free_bytes for gpu in node.devices), default=gpu_bytes)
        if count * host_bytes > node.memory or gpu_bytes > card:
            on_gpu = f" and {format_size(gpu_bytes)} of its GPU" if gpu_bytes else ""
            raise RefusedError(
                f"Each learner needs {format_size(host_bytes)}{on_gpu}, and this node has no room for {count}:\n"
                f"  {node}\nUse more learners on more nodes, or a smaller replay.capacity or batch.",
                code="cluster_too_small",
            )
