"""The replay sampler: which windows a minibatch takes, uniformly or by prioritized replay (Schaul et al. 2016).

The host store and the device store share it, with `xp` as NumPy or `jax.numpy`, so the same draws give the same batch.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from snugrl.replay.layout import Layout


def sample_windows(layout: Layout, xp: Any, draws: Any, cursor: Any, filled: Any, priorities: Any) -> tuple[Any, ...]:
    """For each window: how many ticks after the oldest it starts, its env, and its priority if there are any.

    `draws` are random uint32 of [words, batch]. No window crosses `cursor`, where the newest row meets the oldest.
    """
    if layout.tree:
        leaves, priority = layout.tree.sample(xp, priorities, draws)
        offsets = (leaves // layout.envs * layout.stride + filled - cursor) % layout.ticks
        return offsets, leaves % layout.envs, priority if layout.prioritized else None
    skipped = (filled - cursor) % layout.stride
    starts = xp.uint32((filled - skipped - layout.window) // layout.stride + 1)
    index = xp.int64 if xp is np else xp.int32
    offsets = (draws[0] % starts).astype(index) * layout.stride + skipped
    return offsets, (draws[1] % xp.uint32(layout.envs)).astype(index), None


def prioritize_new_windows(
    layout: Layout, xp: Any, priorities: Any, max_priority: Any, cursor: Any, filled: Any, marked: Any
) -> Any:
    """The sum tree once a tick is written at `cursor`, with `filled` ticks before it.

    The windows that began on the overwritten row can no longer be sampled. Those that the new row completes get
    `max_priority`, so that they soon are, if their first row is `marked`.
    """
    assert layout.tree
    starts = xp.stack([cursor, (cursor - layout.window + 1) % layout.ticks])
    valid = (starts % layout.stride == 0) & xp.stack([layout.window > 1, filled + 1 >= layout.window])
    leaves = (starts // layout.stride * layout.envs)[:, None] + xp.arange(layout.envs)[None]
    values = xp.arange(2, dtype=xp.float32)[:, None] * max_priority * xp.broadcast_to(marked, leaves.shape)
    return layout.tree.update(xp, priorities, leaves.ravel(), values.ravel(), valid.repeat(layout.envs))


def td_priority(errors: Any, alpha: Any) -> Any:
    """The priority (|TD error| + 1e-6) ** alpha, as in equation 1. It is never 0, so any window can come again."""
    return (abs(errors) + 1e-6) ** alpha


def importance_weights(priorities: Any, beta: Any) -> Any:
    """The importance-sampling weights of section 3.4, scaled so that a batch's largest is 1."""
    return (priorities.min() / priorities) ** beta
