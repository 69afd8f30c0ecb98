"""Any action space as two arrays: an index per discrete choice, and a value per continuous dimension."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

from snugrl.envs.lazy import NDArray, np
from snugrl.envs.precision import require_precision
from snugrl.envs.spaces import Leaf, Path, Space, assemble, describe, leaves
from snugrl.envs.step import Arrays
from snugrl.errors import InputError

# Gymnasium envs often write float32's largest value where they mean "unbounded".
_UNBOUNDED = 1e30


class ActionLayout:
    """The layout of an action space as policies see it, and its conversion to and from the env's own actions."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self._discrete = [(path, leaf) for path, leaf in leaves(space) if leaf.kind != "Box"]
        self.choices: tuple[int, ...] = tuple(int(n) for _, leaf in self._discrete for n in leaf.options)
        """The number of options of each discrete choice."""
        self.continuous = sum(leaf.size for _, leaf in leaves(space) if leaf.kind == "Box")
        """The number of continuous dimensions. Policies emit them in -1..1, which is scaled to the bounds."""
        if not self.choices and not self.continuous:
            message = f"The action space {describe(space)} is empty. An agent needs something to choose."
            raise InputError(message, code="unsupported_space")
        self.starts = np.cumsum((0, *self.choices), dtype=np.int32)[:-1]
        """Where each choice's options begin in a flat mask."""
        self._scales = {leaf: _scale(leaf) for _, leaf in leaves(space) if leaf.kind == "Box"}
        self._first = int(space.low) if isinstance(space, Leaf) and space.kind == "Discrete" else None

    @property
    def mask_size(self) -> int:
        return sum(self.choices)

    @property
    def bounded(self) -> bool:
        """Whether -1..1 reaches all of every continuous dimension."""
        return all(_bounded(leaf).all() for leaf in self._scales)

    def limits(self, width: int) -> NDArray[np.float64]:
        """The lowest and the highest value of each of `width` continuous dimensions, in the units that policies emit.

        Integers are given none, since they are rounded, as choices are. Dimensions beyond its own are NaN.
        """
        limits, start = np.full((2, width), np.nan), 0
        for leaf in (leaf for _, leaf in leaves(self.space) if leaf.kind == "Box"):
            middle, radius = self._scales[leaf]
            own = np.reshape(np.array([leaf.low - middle, leaf.high - middle]) / np.where(radius, radius, 1), (2, -1))
            limits[:, start : start + leaf.size] = own if leaf.dtype.kind == "f" else [[-np.inf], [np.inf]]
            start += leaf.size
        return limits.clip(-_UNBOUNDED, _UNBOUNDED)

    @property
    def log_scale(self) -> float:
        """What a log-density loses when -1..1 is stretched to the bounds."""
        radii = (self._scales[leaf][1] for _, leaf in leaves(self.space) if leaf.kind == "Box")
        return float(sum(np.log(radius[radius > 0]).sum() for radius in map(np.atleast_1d, radii)))

    @property
    def too_wide(self) -> list[Leaf]:
        """Integer Boxes whose bounds are real, and hold more values than float32. They are treated as unbounded."""
        integers = (leaf for leaf in self._scales if leaf.dtype.kind in "iu")
        return [
            leaf for leaf in integers if (~_bounded(leaf) & _is_real_bound(leaf.low) & _is_real_bound(leaf.high)).any()
        ]

    def zeros(self, *lead: int) -> Arrays:
        action = {
            "discrete": np.zeros((*lead, len(self.choices)), np.int32),
            "continuous": np.zeros((*lead, self.continuous), np.float32),
        }
        return {name: array for name, array in action.items() if array.shape[-1]}

    def random(self, rng: np.random.Generator, count: int, legal: NDArray[np.bool_] | None) -> Arrays:
        """A batch of uniform legal actions."""
        action = self.zeros(count)
        if self.choices:
            scores = (1 + rng.random((count, self.mask_size))) * (True if legal is None else legal)
            action["discrete"][:] = np.stack([part.argmax(1) for part in np.split(scores, self.starts[1:], 1)], 1)
        if self.continuous:
            action["continuous"][:] = rng.uniform(-1, 1, (count, self.continuous))
        return action

    def for_envs(self, action: Arrays) -> Sequence[Any]:
        """One valid env action for each row of a NumPy batch."""
        if self._first is not None:
            return [self._first + index for (index,) in action["discrete"].tolist()]
        count = len(next(iter(action.values())))
        return [self.for_env({name: array[row] for name, array in action.items()}, np) for row in range(count)]

    def for_batch(self, action: Arrays) -> Any:
        """A NumPy batch as a vector env takes it."""
        if self._first is not None:
            return np.add(action["discrete"][:, 0], self._first, dtype=np.int64)
        return self.for_env(action, np, next(iter(action.values())).shape[:1])

    def for_env(self, action: Arrays, xp: Any, lead: tuple[int, ...] = ()) -> Any:
        """The env's form of one action, computed with `xp`: NumPy or `jax.numpy`. `lead` are any batch axes."""
        used, on_host = {"discrete": 0, "continuous": 0}, xp.__name__ == "numpy"

        def value_of(leaf: Leaf) -> Any:
            name = "continuous" if leaf.kind == "Box" else "discrete"
            start, used[name] = used[name], used[name] + leaf.size
            dtype = leaf.dtype if on_host else leaf.stored_dtype
            if not leaf.size:
                return xp.zeros(lead + leaf.shape, dtype)
            if not on_host:
                require_precision({"action": leaf})
            value = action[name][..., start : used[name]].reshape(lead + leaf.shape)
            if leaf.kind != "Box":
                value = xp.asarray(value + leaf.low.astype(np.int64)).astype(dtype)
                return value.item() if leaf.kind == "Discrete" and on_host and not lead else value
            middle, radius = self._scales[leaf]
            value = middle + radius * value
            value = xp.clip(value if leaf.dtype.kind == "f" else xp.round(value), leaf.low, leaf.high)
            return xp.asarray(value).astype(dtype)

        return assemble(self.space, value_of)

    def from_env(self, value: Any) -> Arrays:
        """The inverse of `for_env`. Raises ValueError for what is no action of this space."""
        arrays = {}
        for path, leaf in leaves(self.space):
            try:
                array = np.asarray(reduce(getitem, path, value), np.float64).reshape(leaf.shape)
            except (LookupError, TypeError) as error:
                raise ValueError(error) from None
            if not ((array >= leaf.low) & (array <= leaf.high)).all() or (leaf.kind != "Box" and (array % 1).any()):
                raise ValueError(value)
            arrays[path] = array
        return self.from_parts(arrays)

    def from_parts(self, arrays: Mapping[Path, Any], lead: tuple[int, ...] = ()) -> Arrays:
        """`from_env` for the valid values of each leaf, by its path. `lead` are any batch axes."""
        parts: dict[str, list[Any]] = {"discrete": [], "continuous": []}
        for path, leaf in leaves(self.space):
            if leaf.kind == "Box":
                middle, radius = self._scales[leaf]
                scaled = (arrays[path] - middle) / np.where(radius, radius, 1)
                parts["continuous"].append(np.reshape(scaled, (*lead, leaf.size)).astype(np.float32))
            else:
                parts["discrete"].append(np.reshape(arrays[path] - leaf.low, (*lead, leaf.size)).astype(np.int32))
        return {name: np.concatenate(parts[name], -1) for name in self.zeros()}

    def allows(self, legal: NDArray[np.bool_], discrete: NDArray[np.int32]) -> bool:
        return bool(np.take_along_axis(legal, self.starts + discrete, -1).all())

    def has_legal_action(self, legal: Any, xp: Any) -> Any:
        """Whether each of these masks allows an option of every choice."""
        return xp.stack([options.any(-1) for options in xp.split(legal, self.starts[1:], -1)]).all(0)

    def read_mask(self, mask: Any, *, final: bool = False) -> NDArray[np.bool_]:
        """One flat mask from either common form: all options side by side, or nested like the action space.

        A `final` one may be None or allow nothing, and then counts as allowing everything.
        """
        if final and (mask is None or not _flatten_mask(mask, self.space).any()):
            return np.ones(self.mask_size, bool)
        flat = _flatten_mask(mask, self.space)
        if flat.shape != (self.mask_size,):
            raise InputError(
                f"The action mask has {flat.size} entries, and the action space {describe(self.space)} has "
                f"{self.mask_size} discrete options. Give one entry per option.",
                code="invalid_mask",
            )
        if not np.logical_or.reduceat(flat, self.starts).all():
            if final:
                return np.ones_like(flat)
            raise InputError(
                "The action mask allows no action in a state that is not final. "
                "Allow at least one (a pass, say), or end the episode there.",
                code="empty_mask",
            )
        return flat


def _bounded(leaf: Leaf) -> NDArray[np.bool_]:
    bounded = (leaf.low > -_UNBOUNDED) & (leaf.high < _UNBOUNDED)
    if leaf.dtype.kind != "f":
        bounded &= leaf.high - leaf.low < 2**24  # Integer Boxes write their dtype's range for "unbounded".
    return bounded


def _is_real_bound(bound: NDArray[np.float64]) -> NDArray[np.bool_]:
    return ~np.isin(np.abs(bound), [2.0**bits - less for bits in (31, 32, 63, 64) for less in (0, 1, 2)])


def _scale(leaf: Leaf) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Middle and radius that take -1..1 to the bounds. Unbounded dimensions start at the legal value nearest 0."""
    bounded = _bounded(leaf)
    low, high = np.where(bounded, leaf.low, -1.0), np.where(bounded, leaf.high, 1.0)
    return np.where(bounded, (low + high) / 2, np.clip(0.0, leaf.low, leaf.high)), (high - low) / 2


def _flatten_mask(mask: Any, space: Space | None) -> NDArray[np.bool_]:
    parts: list[tuple[Any, Space | None]]
    if isinstance(space, Leaf) and (mask is None or space.kind == "Box"):
        return np.ones(0 if space.kind == "Box" else int(space.options.sum()), bool)
    if isinstance(mask, Mapping) and isinstance(space, dict):
        parts = [(mask.get(key), part) for key, part in space.items()]
    elif isinstance(mask, tuple | list) and any(part is None or not np.isscalar(part) for part in mask):
        spaces = space if isinstance(space, tuple) and len(space) == len(mask) else (None,) * len(mask)
        parts = list(zip(mask, spaces, strict=True))
    else:
        array = np.ravel(mask)
        if array.dtype.kind not in "biuf":
            message = f"The action mask is {mask!r:.80}. Give an array with true or 1 for each legal action."
            raise InputError(message, code="invalid_mask")
        if isinstance(space, Leaf) and space.kind == "MultiBinary" and array.size == space.size:
            # Gymnasium's own form: 0 and 1 force that value, and 2 leaves the bit free.
            return np.stack([array != 1, array != 0], axis=1).ravel()
        if array.dtype.kind == "f" and not ((array == 0) | (array == 1)).all():
            message = "The action mask holds values other than 0 and 1. Give 1 for legal and 0 for illegal."
            raise InputError(message, code="invalid_mask")
        return array.astype(bool)
    return np.concatenate([_flatten_mask(*part) for part in parts])
