"""What an env's episode depends on besides its seed and its actions, so that it can be played again."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from snugrl.envs.step import Arrays
from snugrl.errors import InputError
from snugrl.system.plain_state import dump_state, load_state

BEFORE_RESET = -1
_KEY = "journals"


class EnvCall(NamedTuple):
    """A call of an env's own method, by `Agent.call_envs`."""

    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def target(self) -> str:
        """What a later call overrides: the method, with a first argument that is a name, as for `set_wrapper_attr`."""
        named = self.arguments[:1] if len(self.arguments) > 1 and isinstance(self.arguments[0], str) else ()
        return " ".join((self.method, *named))

    def stored(self) -> bytes:
        """Empty if its arguments are not plain data."""
        with suppress(InputError):
            return dump_state(tuple(self), self.method)
        return b""

    @classmethod
    def read(cls, stored: bytes) -> EnvCall:
        return cls(*load_state(stored))


class Journal(NamedTuple):
    """One env's state before its current episode, and the calls that have been made on it since."""

    state: bytes = b""
    calls: tuple[tuple[int, str, bytes], ...] = ()
    """For each, the steps that the episode had made, its target, and the stored call."""
    latest: bytes = b""
    """A later state, if one was taken, to go on from if the episode cannot be played again."""

    def ended(self, state: bytes) -> Journal:
        """The journal once the episode is over. It keeps each target's last call, for what no state covers."""
        last = {target: index for index, (_, target, _) in enumerate(self.calls)}
        return Journal(state, tuple((BEFORE_RESET, *self.calls[index][1:]) for index in sorted(last.values())))

    def with_call(self, length: int, call: EnvCall, state: bytes) -> Journal:
        """`state` is the env's after the call."""
        return Journal(self.state, (*self.calls, (length, call.target, call.stored())), state)


def journal_arrays(journals: Mapping[int, Journal]) -> Arrays:
    """The journals, by env number, as part of a snapshot."""
    plain = {env: tuple(journal) for env, journal in journals.items()}
    return {_KEY: np.frombuffer(dump_state(plain, "A journal"), np.uint8)} if plain else {}


def read_journals(saved: Arrays) -> dict[int, Journal]:
    return {env: Journal(*each) for env, each in load_state(saved[_KEY].tobytes()).items()} if _KEY in saved else {}
