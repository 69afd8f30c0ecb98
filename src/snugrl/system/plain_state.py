"""Stores the `state_dict` of an env or a callback as bytes, from which loading runs no code."""

from __future__ import annotations

import io
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from snugrl.errors import InputError

_CLASSES = (bool, int, float, complex, str, list, tuple, dict, set, frozenset, deque, OrderedDict, defaultdict, Counter)
_BY_NAME = {(each.__module__, each.__name__): each for each in _CLASSES}
_NUMPY_SCALAR, _ARRAY = range(2)


class _Pickler(pickle.Pickler):
    """Takes only the plain containers, and writes each array in NumPy's own format."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, type) or not hasattr(value, "__array__"):
            return None
        import numpy as np

        np.save(file := io.BytesIO(), np.asarray(value), allow_pickle=False)
        return _NUMPY_SCALAR if isinstance(value, np.generic) else _ARRAY, file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if type(value) not in _CLASSES and not any(value is each for each in _CLASSES):
            raise TypeError(f"it holds a {type(value).__name__}")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """Builds nothing but what `_Pickler` takes."""

    def persistent_load(self, stored: Any) -> Any:
        import numpy as np

        array = np.load(io.BytesIO(stored[1]), allow_pickle=False)
        return array[()] if stored[0] == _NUMPY_SCALAR else array

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _BY_NAME:
            message = f"A checkpoint's state names {module}.{name}, which snugrl never stores. Restore it from a copy."
            raise InputError(message, code="damaged_checkpoint")
        return _BY_NAME[module, name]


def dump_state(state: Any, owner: str) -> bytes:
    """`owner` is what an error calls the state."""
    try:
        _Pickler(file := io.BytesIO(), protocol=4).dump(state)
    except (TypeError, ValueError, RecursionError, pickle.PicklingError) as error:
        raise InputError(
            f"{owner} cannot be stored: {error}. Keep to numbers, text, arrays, and lists, tuples, sets, dicts and "
            "deques of those. For a NumPy generator, give its bit_generator.state.",
            code="state_not_plain",
        ) from None
    return file.getvalue()


def load_state(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
