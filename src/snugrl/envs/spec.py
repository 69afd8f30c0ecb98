"""The Spec: all that networks, stores and the planner know about an env."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from snugrl.envs import spaces
from snugrl.envs.actions import ActionLayout
from snugrl.envs.spaces import Leaf, Path, Space
from snugrl.envs.step import Step, aligned_zeros
from snugrl.errors import InputError

MASK_KEY = "action_mask"
MaskSource = Literal["obs", "info", "method"]

_SMALLEST_IMAGE = 5
_SMALLEST_PLAIN_IMAGE = 32


class ImageLayout(NamedTuple):
    """Where an image leaf keeps its rows and columns. Its other axes are channels."""

    name: str
    axes: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Spec:
    observation_space: Space
    action_space: Space
    mask: MaskSource | None = None
    """Where the env puts its action mask."""
    max_steps: int | None = None
    """The env's own limit on an episode, if it declares one."""

    @cached_property
    def actions(self) -> ActionLayout:
        return ActionLayout(self.action_space)

    @cached_property
    def paths(self) -> dict[str, tuple[Path, Leaf]]:
        """The leaves that a network takes, by their name in `Step.obs`, with the keys that lead to them."""
        found: dict[str, tuple[Path, Leaf]] = {}
        for path, leaf in spaces.leaves(self.observation_space):
            name = ".".join(["obs", *map(str, path)])
            if name in found:
                raise InputError(f"Two parts of the observation space are both called {name}. Rename one.")
            if leaf.size and not (self.mask == "obs" and path[0] == MASK_KEY):
                found[name] = (path, leaf)
        if not found:
            raise InputError("The observation space holds nothing to observe. Add at least one value.")
        return found

    @cached_property
    def obs(self) -> dict[str, Leaf]:
        return {name: leaf for name, (_, leaf) in self.paths.items()}

    def zero_step(self, *lead: int) -> Step:
        return Step(
            obs={name: aligned_zeros((*lead, *leaf.shape), leaf.stored_dtype) for name, leaf in self.obs.items()},
            reward=aligned_zeros(lead, np.float32),
            first=aligned_zeros(lead, bool),
            last=aligned_zeros(lead, bool),
            terminal=aligned_zeros(lead, bool),
            legal=aligned_zeros((*lead, self.actions.mask_size), bool) if self.mask else None,
        )

    def describe(self, *, cnn: bool = True) -> dict[str, str]:
        """A line on each leaf, the actions and the mask, for the plan and for `check`."""
        lines = {}
        for name, leaf in self.obs.items():
            layout = image_layout(leaf) if cnn else None
            what = f"image, {layout.name}" if layout else "vector" if leaf.kind == "Box" else "categories"
            shown = f"{leaf.dtype} {leaf.shape}" if leaf.kind == "Box" else str(leaf)
            lines[name] = f"{shown}: {what}"
        lines["action"] = spaces.describe(self.action_space)
        if self.mask:
            lines["mask"] = "env.action_masks()" if self.mask == "method" else f'{self.mask}["{MASK_KEY}"]'
        return lines

    def __str__(self) -> str:
        mask = f", mask from {self.mask}" if self.mask else ""
        return f"{spaces.describe(self.observation_space)} -> {spaces.describe(self.action_space)}{mask}"

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickled dtypes are copies, which would fail the quick check of every observation.
        return Spec.from_json, (self.to_json(),)

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": spaces.to_json(self.observation_space),
            "action_space": spaces.to_json(self.action_space),
            "mask": self.mask,
            "max_steps": self.max_steps,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Spec:
        observations, actions = spaces.from_json(data["observation_space"]), spaces.from_json(data["action_space"])
        return cls(observations, actions, data["mask"], data["max_steps"])


def image_layout(leaf: Leaf) -> ImageLayout | None:
    """Recognises an image from its shape. Channels are at the shorter end, or beside a square."""
    shape = leaf.shape
    if leaf.kind not in ("Box", "MultiBinary") or not 2 <= len(shape) <= 4:
        return None
    if len(shape) == 2:
        # Smaller float tables are more often stacked vectors than pictures.
        least = _SMALLEST_IMAGE if leaf.dtype == np.uint8 else _SMALLEST_PLAIN_IMAGE
        return ImageLayout("one channel", (0, 1)) if min(shape) >= least else None
    a, b, c = shape[-3:]
    channels_first = b == c != a if (a == b) != (b == c) else a < c
    row = len(shape) - (2 if channels_first else 3)
    name = ("stacked, " if len(shape) == 4 else "") + ("channels first" if channels_first else "channels last")
    return ImageLayout(name, (row, row + 1)) if min(shape[row : row + 2]) >= _SMALLEST_IMAGE else None
