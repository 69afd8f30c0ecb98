"""Lays out the policy of an offline algorithm as the arrays of an online one, for `init_from`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from snugrl.envs.step import Arrays, add_prefix, strip_prefix

_LOG_STD = -2.0
"""Before squashing, for an actor that samples. It explores a little around the clone's action."""
CRITIC_PARTS = ("net/torsos/1/", "net/value/")
"""What a clone lacks of an on-policy actor-critic."""


def for_successor(policy: Arrays, wanted: Mapping[str, Any]) -> Arrays:
    """`wanted` has the shape of each of the new policy's arrays. What it cannot be given is left for that to refuse."""
    squashed = strip_prefix("net/squashed", policy)
    if "actor/output/bias" not in wanted:
        return {name: array for name, array in policy.items() if name in wanted or "/squashed/" not in name}
    if squashed:
        actor = add_prefix("torso", strip_prefix("net/torsos/0", policy)) | add_prefix("output", squashed)
        policy = add_prefix("actor", actor) | add_prefix("normalizer", strip_prefix("normalizer", policy))
    if (bias := policy.get("actor/output/bias")) is None or wanted["actor/output/bias"].shape != (2 * len(bias),):
        return policy
    weight = policy["actor/output/weight"]
    return policy | {
        "actor/output/weight": np.concatenate([weight, np.zeros_like(weight)], -1),
        "actor/output/bias": np.concatenate([bias, np.full_like(bias, _LOG_STD)]),
    }
