"""Spaces as plain data: read from any env library by their shape, and stored as JSON."""

from __future__ import annotations

import ast
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from typing import Any, Literal, TypeAlias

from snugrl.envs.lazy import NDArray, np
from snugrl.errors import InputError

Path: TypeAlias = tuple[str | int, ...]
ABSENT = object()
CONVERSION_HINT = (
    "Use Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple. "
    "A wrapper (wrappers=[file.py:name]) can convert or drop it."
)
_LONGEST_TEXT = 80


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of a space. Bounds are inclusive and have the leaf's shape, for discrete kinds too."""

    kind: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Constant"]
    dtype: np.dtype[Any]
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    text: str = ""
    """A Constant is a leaf that no network can read. It has no elements, and this is the value that it must keep."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def options(self) -> NDArray[np.int64]:
        """How many values each element of a discrete leaf can take."""
        return np.ravel(self.high - self.low + 1).astype(np.int64)

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        """The dtype that holds this leaf in a Step: JAX runs without 64-bit types."""
        if self.dtype.itemsize <= 4:
            return self.dtype
        return np.dtype(np.float32 if self.kind == "Box" else np.int32)

    def __str__(self) -> str:
        if self.kind == "Constant":
            return f"Constant({self.text})"
        if self.kind == "Box":
            return f"Box({_bound(self.low)}, {_bound(self.high)}, {self.shape}, {self.dtype})"
        if self.kind == "MultiBinary":
            return f"MultiBinary({list(self.shape)})"
        start = f", start={self.low.astype(int).tolist()}" if self.low.any() else ""
        return f"{self.kind}({self.options.reshape(self.shape).tolist()}{start})"


Space: TypeAlias = "Leaf | dict[str, Space] | tuple[Space, ...]"


def make_leaf(kind: Any, dtype: Any, shape: Any, low: Any, high: Any) -> Leaf:
    shape = (int(shape),) if np.ndim(shape) == 0 else tuple(int(n) for n in shape)
    low, high = (np.broadcast_to(np.asarray(_compact(np.asarray(b, np.float64))), shape) for b in (low, high))
    return Leaf(kind, np.dtype(dtype), low, high)


def read_space(space: Any, name: str, sample: Any = ABSENT) -> Space:
    """Converts a Gymnasium, Gym, gymnax or JaxMARL space. `name` is what errors call it.

    Given a `sample` observation, a leaf that no network can read becomes a Constant, unless it is all there is.
    """
    converted = _read_space(space, name, sample)
    readable = sample is ABSENT or any(leaf.size for _, leaf in leaves(converted))
    return converted if readable else _read_space(space, name, ABSENT)


def part_of(value: Any, *path: str | int) -> Any:
    """The item of a nested value that `path` leads to, or ABSENT."""
    try:
        return reduce(getitem, path, value)
    except (LookupError, TypeError):
        return ABSENT


def as_text(value: Any) -> str:
    """The same text for equal values, in every process."""
    text = repr(_plain(value))
    return text if len(text) <= _LONGEST_TEXT else f"{text[:60]}... #{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def _from_text(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return ABSENT


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_plain(part) for part in value] if isinstance(value, tuple | list) else value


def _read_space(space: Any, name: str, sample: Any) -> Space:
    kinds = {base.__name__ for base in type(space).__mro__}
    if "Dict" in kinds:
        if not all(isinstance(key, str) for key in space.spaces):
            message = f"The space {name} has keys that are not strings: {list(space.spaces)}. Use strings."
            raise InputError(message, code="unsupported_space")
        return {key: _read_space(part, f"{name}.{key}", part_of(sample, key)) for key, part in space.spaces.items()}
    if "Tuple" in kinds:
        return tuple(_read_space(part, f"{name}.{at}", part_of(sample, at)) for at, part in enumerate(space.spaces))
    if "Box" in kinds:
        return make_leaf("Box", space.dtype, space.shape, space.low, space.high)
    if "MultiBinary" in kinds:
        return make_leaf("MultiBinary", space.dtype, space.shape, 0, 1)
    for kind, attribute in (("Discrete", "n"), ("MultiDiscrete", "nvec"), ("MultiDiscrete", "num_categories")):
        if kind in kinds and hasattr(space, attribute):
            counts = np.asarray(getattr(space, attribute), np.int64)
            start = np.asarray(getattr(space, "start", 0), np.int64)
            return make_leaf(kind, space.dtype, counts.shape, start, start + counts - 1)
    if sample is not ABSENT:
        return _constant(as_text(sample))
    message = f"The space {name} is {type(space).__name__}, which has no fixed shape for a network to take."
    raise InputError(f"{message}\n{CONVERSION_HINT}", code="unsupported_space")


def leaf_name(root: str, path: Path) -> str:
    return ".".join([root, *map(str, path)])


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    """Every leaf, in declared order, with the keys that lead to it."""
    if isinstance(space, Leaf):
        yield path, space
    else:
        for key, part in space.items() if isinstance(space, dict) else enumerate(space):
            yield from leaves(part, (*path, key))


def assemble(space: Space, value_of: Callable[[Leaf], Any]) -> Any:
    """A value with the nesting of `space`. `value_of` is called in the order of `leaves`. A Constant keeps its own."""
    if isinstance(space, Leaf):
        value = value_of(space)
        return _from_text(space.text) if space.kind == "Constant" else value
    if isinstance(space, dict):
        return {key: assemble(part, value_of) for key, part in space.items()}
    return tuple(assemble(part, value_of) for part in space)


def describe(space: Space) -> str:
    if isinstance(space, dict):
        return "Dict({" + ", ".join(f"{key!r}: {describe(part)}" for key, part in space.items()) + "})"
    if isinstance(space, tuple):
        return "Tuple([" + ", ".join(map(describe, space)) + "])"
    return str(space)


def space_matching(value: Any) -> str:
    """The space that would hold `value`, written as a user would declare it."""
    if isinstance(value, Mapping):
        return "Dict({" + ", ".join(f"{key!r}: {space_matching(part)}" for key, part in value.items()) + "})"
    if not isinstance(value, tuple):
        try:
            array = np.asarray(value)
        except (ValueError, TypeError):
            array = np.asarray(None)
        if array.dtype.kind in "biuf":
            bounds = "0, 255" if array.dtype == np.uint8 else "-inf, inf" if array.dtype.kind == "f" else "LOW, HIGH"
            return f"Box({bounds}, {array.shape}, {array.dtype})"
    if isinstance(value, tuple | list):
        return "Tuple([" + ", ".join(map(space_matching, value[:8])) + "])"
    return f"<no space holds a {type(value).__name__}>"


def to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, dict):
        return {"kind": "Dict", "spaces": {key: to_json(part) for key, part in space.items()}}
    if isinstance(space, tuple):
        return {"kind": "Tuple", "spaces": [to_json(part) for part in space]}
    if space.kind == "Constant":
        return {"kind": space.kind, "text": space.text}
    # Bounds are strings because strict JSON has no infinity.
    low, high = (np.asarray(_compact(bound)).astype(str).tolist() for bound in (space.low, space.high))
    return {"kind": space.kind, "dtype": space.dtype.name, "shape": list(space.shape), "low": low, "high": high}


def from_json(data: Mapping[str, Any]) -> Space:
    if data["kind"] == "Dict":
        return {key: from_json(part) for key, part in data["spaces"].items()}
    if data["kind"] == "Tuple":
        return tuple(from_json(part) for part in data["spaces"])
    if data["kind"] == "Constant":
        return _constant(data["text"])
    return make_leaf(data["kind"], data["dtype"], data["shape"], data["low"], data["high"])


def _constant(text: str) -> Leaf:
    return replace(make_leaf("Constant", bool, 0, 0, 0), text=text)


def _compact(bound: NDArray[np.float64]) -> Any:
    """A bound that is the same everywhere, as one number: images would otherwise cost 16 bytes a pixel."""
    return bound.flat[0] if bound.size and (bound == bound.flat[0]).all() else bound


def _bound(bound: NDArray[np.float64]) -> str:
    compact = np.asarray(_compact(bound))
    if compact.size > 8:
        return f"{compact.min():.4g}..{compact.max():.4g}"
    return np.array2string(compact, separator=", ", formatter={"all": lambda value: f"{value:.4g}"})
