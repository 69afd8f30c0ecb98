"""A caller's nested values as flat arrays by name, held to the form of the first ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugrl.envs.step import Arrays
from snugrl.errors import InputError

Nesting = Any
"""Plain data: the name of a leaf, a dict of nestings, a list for a tuple of them, or None for nothing."""


def flatten(value: Any, name: str, arrays: Arrays) -> Nesting:
    """Puts the leaves of dicts and tuples into `arrays`."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise InputError(f"{name} has keys that are not strings: {list(value)}. Use strings.")
        return {key: flatten(part, f"{name}[{key!r}]", arrays) for key, part in value.items()}
    if isinstance(value, tuple):
        return [flatten(part, f"{name}[{index}]", arrays) for index, part in enumerate(value)]
    arrays[name] = as_array(value, name)
    return name


def as_array(value: Any, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from None
    if array.dtype.hasobject or array.dtype.names or not array.nbytes:
        raise InputError(f"{name} is {value!r:.80}. Give numbers or arrays that are not empty, in dicts or tuples.")
    return array


def dtype_name(dtype: np.dtype[Any]) -> str:
    """Types that another library adds, such as bfloat16, have no code of their own."""
    return dtype.name if dtype.isbuiltin == 2 else dtype.str


def dtype_named(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        raise InputError(f"The buffer holds {name} values. Import the library that defines them first.") from None


def nested(nesting: Nesting, arrays: Arrays) -> Any:
    """The inverse of `flatten`."""
    if isinstance(nesting, dict):
        return {key: nested(part, arrays) for key, part in nesting.items()}
    if isinstance(nesting, list):
        return tuple(nested(part, arrays) for part in nesting)
    return nesting and arrays[nesting]


def like(array: NDArray[Any], name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`array` in this dtype, if it has this shape and the cast loses nothing."""
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, where the buffer holds {shape}. Nothing was added.")
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "biuf" and dtype.kind in "biufc":
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
            back = cast.real.astype(array.dtype)
        # Both ways, since comparing a large integer with a float rounds it first.
        if np.array_equal(cast, array, equal_nan=True) and np.array_equal(back, array, equal_nan=True):
            return cast
    raise InputError(
        f"{name} came as {dtype} at first, which cannot hold these {array.dtype} values. Nothing was added. "
        "Give it one dtype from the start."
    )
