"""What an env keeps from one episode to the next, such as a curriculum's level: its `state_dict`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from snugrl.errors import InputError
from snugrl.system.plain_state import dump_state, load_state


class EnvState:
    """Saves and loads the state of an env and of each of its wrappers, as far as they have the two methods.

    Args:
        layers: The env and all that it wraps, outermost first.
    """

    def __init__(self, layers: Sequence[Any] = ()) -> None:
        self._layers = [
            layer for layer in layers if all(hasattr(type(layer), name) for name in ("state_dict", "load_state_dict"))
        ]
        self.initial = self.save()
        """As it was built, which is how evaluation has it."""

    def __bool__(self) -> bool:
        return bool(self._layers)

    def save(self) -> bytes:
        """Empty for an env that has no state."""
        return dump_state([layer.state_dict() for layer in self._layers], "The env's state_dict") if self else b""

    def load(self, data: bytes) -> None:
        states = load_state(data) if data else []
        if data and len(states) != len(self._layers):
            raise InputError(
                f"The run has stored the state of {len(states)} layers of the env, and {len(self._layers)} have "
                "load_state_dict now. Put the env and its wrappers back as they were.",
                code="checkpoint_mismatch",
            )
        for layer, state in reversed(list(zip(self._layers, states, strict=False))):
            layer.load_state_dict(state)
