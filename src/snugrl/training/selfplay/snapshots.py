"""Stores snapshots of the policy for self-play."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from snugrl.compiling import flatten_tree, named_arrays
from snugrl.runs.checkpoints import POLICY, SNAPSHOTS, Checkpoint, Checkpoints, weights_sha256
from snugrl.runs.stored_weights import read_weights


class SnapshotStore:
    """One seed's past policies on disk, where they never change."""

    def __init__(self, snapshots: Checkpoints, shapes: Any, on_damage: Callable[[str], None]) -> None:
        """`shapes` are those of the weights. `on_damage` is told of each snapshot that is lost."""
        self._snapshots, self._shapes, self._on_damage = snapshots, shapes, on_damage
        self._unflatten = flatten_tree(shapes)[1]

    def rewind(self, tick: int) -> None:
        """Drops those from after `tick`, which will be made again."""
        for kind in SNAPSHOTS:
            for snapshot in self._snapshots.newest_first(kind):
                if snapshot.tick > tick:
                    self._snapshots.drop(snapshot)

    def add(self, kind: str, weights: list[Any], step: int, tick: int, **notes: Any) -> None:
        policy = named_arrays(self._unflatten(weights))
        manifest = {"step": step, "tick": tick, "weights_sha256": weights_sha256(policy), "marks": [], **notes}
        self._snapshots.write(kind, manifest, [(POLICY, policy)], keep=None)

    def oldest_first(self, kind: str) -> list[Checkpoint]:
        return self._snapshots.newest_first(kind)[::-1]

    def read(self, snapshot: Checkpoint) -> list[Any] | None:
        """Its weights, unless it is damaged."""
        if damage := snapshot.damage():
            self._snapshots.quarantine(snapshot.path)
            self._on_damage(f"{damage} Self-play goes on without that snapshot.")
            return None
        return jax.tree.leaves(read_weights(snapshot, self._shapes))

    def read_step(self, kind: str, step: int) -> list[Any] | None:
        if found := self._snapshots.newest_first(kind, step):
            return self.read(found[-1])
        self._on_damage(
            f"{self._snapshots.folder} has lost the snapshot of step {step:,}. Self-play goes on without it."
        )
        return None
