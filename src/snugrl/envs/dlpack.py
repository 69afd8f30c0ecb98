"""Passes arrays between NumPy and an env's own library, such as JAX or PyTorch, through DLPack."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from snugrl.envs.lazy import np

_CPU = 1  # DLPack's number for it.


def to_numpy(value: Any) -> Any:
    """`value` with a NumPy array for each of another library's. Those on the CPU are not copied."""
    return _map_arrays(value, _as_numpy)


def converter_like(value: Any) -> Callable[[Any], Any] | None:
    """A function that turns NumPy arrays into the kind that `value` holds, on the same device. None for NumPy's."""
    arrays: list[Any] = []
    _map_arrays(value, arrays.append)
    if (like := next(filter(_is_foreign, arrays), None)) is None:
        return None
    # PyTorch has the Array API's functions, but not its way to find them.
    library = next(kind.__module__ for kind in reversed(type(like).__mro__) if hasattr(kind, "__dlpack__"))
    xp = importlib.import_module("torch") if library.startswith("torch") else like.__array_namespace__()
    return lambda tree: _map_arrays(tree, lambda array: xp.asarray(xp.from_dlpack(array), device=like.device))


def _map_arrays(value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) is np.ndarray or hasattr(value, "__dlpack__"):
        return convert(value)
    if isinstance(value, Mapping):
        return {key: _map_arrays(part, convert) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_map_arrays(part, convert) for part in value)
    return value


def _is_foreign(array: Any) -> bool:
    return not isinstance(array, np.ndarray)


def _as_numpy(array: Any) -> Any:
    if not _is_foreign(array):
        return array
    array = array.detach() if getattr(array, "requires_grad", False) else array
    if "bfloat16" in str(array.dtype):  # NumPy has no such type.
        array = array.float() if hasattr(array, "float") else array.astype("float32")
    return np.from_dlpack(array) if array.__dlpack_device__()[0] == _CPU else np.from_dlpack(array, device="cpu")
