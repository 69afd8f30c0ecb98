"""A tree of sums for drawing in proportion to priorities (Schaul et al. 2016), in NumPy or in JAX."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np

_WIDTH = 32


class PriorityTree:
    """Works on one float32 array with a row of children per node: the leaves' rows first, then each level above.

    A sum is always worked out again from its children, so no rounding builds up. `xp` is NumPy, which changes the
    array in place, or `jax.numpy`.
    """

    def __init__(self, leaves: int) -> None:
        self._spare = leaves
        """One leaf more, always 0, that takes the writes which must not count."""
        rows = [leaves // _WIDTH + 1]
        while rows[-1] > 1:
            rows.append(-(-rows[-1] // _WIDTH))
        *self._levels, end = accumulate(rows, initial=0)
        self.depth, self.shape = len(rows), (end, _WIDTH)
        self.nbytes = 4 * _WIDTH * end

    def draw(self, xp: Any, tree: Any, words: Any) -> tuple[Any, Any]:
        """A leaf for each column of random uint32 `words`, and its priority.

        Each level takes a word of its own: float32 could not tell millions of leaves apart with one.
        """
        shares = (words >> 8).astype(xp.float32) * 2.0**-24
        node = xp.zeros(words.shape[1], xp.int64 if xp is np else xp.int32)
        for level, start in enumerate(reversed(self._levels)):
            children = tree[start + node]
            sums = xp.cumsum(children, 1)
            beyond = sums > shares[level][:, None] * sums[:, -1:]
            # Whatever the rounding, a child whose sum is 0 is never taken.
            child = xp.argmax((children > 0) * (beyond + 1), 1)
            node = node * _WIDTH + child
        return node, children[xp.arange(len(child)), child]

    def put(self, xp: Any, tree: Any, leaves: Any, values: Any, counted: Any) -> Any:
        """Sets the `counted` leaves. One that is named twice gets the larger value."""
        node, values = xp.where(counted, leaves, self._spare), xp.where(counted, values, 0).astype(xp.float32)
        node, child = xp.divmod(node, _WIDTH)
        tree = _assign(xp, tree, (node, child), 0)
        if xp is np:
            np.maximum.at(tree, (node, child), values)
        else:
            tree = tree.at[node, child].max(values)
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            sums = tree[below + node].sum(1)
            node, child = xp.divmod(node, _WIDTH)
            tree = _assign(xp, tree, (above + node, child), sums)
        return tree


def _assign(xp: Any, array: Any, index: Any, values: Any) -> Any:
    if xp is not np:
        return array.at[index].set(values)
    array[index] = values
    return array


def priority_of(errors: Any, alpha: float) -> Any:
    """Never 0, so that every window can be drawn again."""
    return (abs(errors) + 1e-6) ** alpha


def importance(priorities: Any, beta: Any) -> Any:
    """Weights that undo a share `beta` of the bias of drawing by priority. The largest in a batch is 1."""
    return (priorities.min() / priorities) ** beta
