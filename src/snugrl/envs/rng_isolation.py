"""Gives each copy of an env its own state of the global random generators.

Within an episode, a copy finds each generator as if it had been seeded from the episode's seed at the reset. That does
not depend on which copies share a process, and a replay repeats it. Swapping states costs more than a small env's step,
so a generator is swapped only once something has used it. Until then it holds a trap, and `step` is called directly.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from types import FrameType
from typing import Any

from snugrl.envs.global_generators import NUMPY, GlobalGenerator, global_generators, reachable
from snugrl.envs.host_env import wrapper_chain

_CALLS = ("step", "reset_ended", "mask", "state", "spec", "frame", "close")
_CHECKED_COPIES = 4
_CHECKED_CALLS = 64


class RandomState:
    """One owner's states of the generators. Each is seeded when it is first needed."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self._states: dict[GlobalGenerator, Any] = {}
        self._seeded: dict[GlobalGenerator, bool] = {}
        self._previous: dict[GlobalGenerator, Any] = {}

    def reseed(self, seed: int) -> None:
        self.seed, self._seeded = seed, {}

    def install(self, generator: GlobalGenerator) -> None:
        if generator not in self._previous:
            self._previous[generator] = generator.get()
            if generator in self._seeded:
                generator.set(self._states[generator])
            else:
                generator.seed((self.seed + generator.salt) % 2**32, self._states.get(generator))
                self._seeded[generator] = True

    def uninstall(self, generator: GlobalGenerator) -> None:
        previous = self._previous.pop(generator)
        self._states[generator] = generator.get()
        generator.set(previous)

    def remove(self) -> None:
        while self._previous:
            self.uninstall(next(reversed(self._previous)))


class _EnvCopy:
    """An open env, with its own states of the generators."""

    def __init__(self, env: Any, checked_calls: int) -> None:
        self.env, self.state = env, RandomState()
        self.checked_calls = checked_calls
        """For this many more calls, states are compared, which shows draws that pass no trap."""


class _Tracker:
    """The copies that are open in this process, and the generators that have been used since the first was."""

    def __init__(self) -> None:
        self.copies: dict[int, _EnvCopy] = {}
        self.used: list[GlobalGenerator] = []
        self.running: RandomState | None = None
        self.outside_envs = False
        self.checking_seconds = 0.0
        """What the checked calls have spent on generators that no env had used."""
        self._leftover: RandomState | None = None

    def add(self, env: Any) -> None:
        first, checked = not self.copies, len(self.copies) < _CHECKED_COPIES
        copy = self.copies[id(env)] = _EnvCopy(env, _CHECKED_CALLS if checked else 0)
        env.reset = partial(self._reset, copy, env.reset)
        if first:
            NUMPY.remember()
            for generator in global_generators():
                generator.arm(self._use)
        if checked:
            values = list(reachable(wrapper_chain(env)))
            for generator in global_generators():
                if any(map(generator.bypasses_trap, values)):
                    self._use(generator)
        if checked or self.used:
            self._wrap(copy)

    def drop(self, env: Any) -> None:
        self.uninstall_leftover()
        del self.copies[id(env)], env.reset
        self._unwrap(env)
        if not self.copies:
            for generator in global_generators():
                generator.disarm()
            self.used = []
            NUMPY.restore_cached_normal()

    def uninstall_leftover(self) -> None:
        if self._leftover:
            self._leftover.remove()
            self._leftover = None

    def _wrap(self, copy: _EnvCopy) -> None:
        for name in _CALLS:
            if name not in vars(copy.env) and hasattr(copy.env, name):
                setattr(copy.env, name, partial(self._call, copy, getattr(copy.env, name)))

    def _unwrap(self, env: Any) -> None:
        for name in _CALLS:
            if name in vars(env):
                delattr(env, name)

    def _reset(self, copy: _EnvCopy, reset: Callable[[int], Any], seed: int) -> Any:
        if not self.used and not copy.checked_calls:
            copy.state.reseed(seed)
            return reset(seed)
        if not self.running:
            self.uninstall_leftover()
            copy.state.reseed(seed)
        return self._call(copy, reset, seed)

    def _call(self, copy: _EnvCopy, method: Callable[..., Any], *arguments: Any) -> Any:
        if self.running:
            return method(*arguments)
        self.uninstall_leftover()
        state = self.running = copy.state
        for generator in self.used:
            state.install(generator)
        began = perf_counter()
        unused = [each for each in global_generators()[1:] if each not in self.used] if copy.checked_calls else []
        for generator in unused:
            state.install(generator)
        before = [generator.get() for generator in unused]
        called = perf_counter()
        try:
            return method(*arguments)
        finally:
            returned = perf_counter()
            for generator, old in zip(unused, before, strict=True):
                if generator.differs(old):
                    self._use(generator)
                state.uninstall(generator)
            self.checking_seconds += (called - began) + (perf_counter() - returned)
            state.remove()
            self.running = None
            if copy.checked_calls:
                copy.checked_calls -= 1
                if not copy.checked_calls and not self.used:
                    self._unwrap(copy.env)

    def _use(self, generator: GlobalGenerator) -> None:
        """Runs before the first draw, and puts the state of the copy that draws in place."""
        if generator in self.used or self.outside_envs or not self.copies:
            return
        self.used.append(generator)
        generator.disarm()
        for copy in self.copies.values():
            self._wrap(copy)
        if self.running:
            self.running.install(generator)
        elif caller := self._caller():
            # This call was not wrapped, so the next one has to take the state out again.
            self._leftover = caller.state
            caller.state.install(generator)

    def _caller(self) -> _EnvCopy | None:
        """The copy that is being called. It may draw in a thread of its own."""
        frame: FrameType | None
        for frame in sys._current_frames().values():
            while frame:
                if frame.f_code.co_name in ("reset", *_CALLS) and (
                    copy := self.copies.get(id(frame.f_locals.get("self")))
                ):
                    return copy
                frame = frame.f_back
        return None


_tracker = _Tracker()


def env_clock() -> float:
    """A clock for timing envs. It leaves out the checks of a copy's first calls, each as slow as ten CartPole steps."""
    return perf_counter() - _tracker.checking_seconds


@contextmanager
def isolated_rng(env: Any) -> Iterator[None]:
    """While it lasts, no draw of this HostEnv from a global generator touches the state that anything else sees."""
    _tracker.add(env)
    try:
        yield
    finally:
        _tracker.drop(env)


@contextmanager
def seeded_globals(seed: int, state: RandomState | None = None) -> Iterator[None]:
    """For the user's code outside an episode: seeds the global generators, and puts them back afterwards.

    Passing the same `state` each time saves building a generator.
    """
    _tracker.uninstall_leftover()
    state, no_envs_open, before = state or RandomState(), not _tracker.copies, _tracker.outside_envs
    if no_envs_open:
        NUMPY.remember()
    state.reseed(seed)
    _tracker.outside_envs = True
    for generator in global_generators():
        state.install(generator)
    try:
        yield
    finally:
        state.remove()
        _tracker.outside_envs = before
        if no_envs_open:
            NUMPY.restore_cached_normal()
