"""Calls the user's callbacks in the trainer, each under the deadline."""

from __future__ import annotations

import copy
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from snugrl.algorithms.policies.groups import Roster
from snugrl.config.references import UserCode
from snugrl.envs.info import success_of
from snugrl.envs.step import Arrays, Episode
from snugrl.envs.tracebacks import user_errors, user_traceback
from snugrl.envs.user_code import as_listener, load_object
from snugrl.errors import FaultError, InputError, SnugError
from snugrl.runs.callback import has_hooks, overrides
from snugrl.runs.events import CallbackAttributes, Link, MetricsRow, ProcessesStarted
from snugrl.system.heartbeat import CALLBACK
from snugrl.system.plain_state import dump_state, load_state
from snugrl.system.usage import child_pids


@contextmanager
def _calling(link: Link, index: int, name: str) -> Iterator[None]:
    link.beat.enter(CALLBACK, index)
    try:
        yield
    except SnugError:  # Such as a setting that `agent.set` has refused.
        raise
    except (Exception, SystemExit) as error:
        message = f"The callback {name} raised {type(error).__name__}.\n{user_traceback(error)}"
        raise FaultError(message, kind="crash", source="callback", retry=True) from error
    finally:
        link.beat.leave()


@contextmanager
def _reporting_processes(link: Link) -> Iterator[None]:
    """The supervisor would take a process that a callback starts for an env's."""
    before = child_pids()
    yield
    if started := child_pids() - before:
        link.emit(ProcessesStarted(sorted(started)))


class Callbacks:
    """The callbacks that settings name, and the link to the functions that stay in the calling process."""

    def __init__(self, names: Sequence[str], code: UserCode, link: Link, seeds: range, *, sends_rows: bool = False):
        """`sends_rows` to the functions in the calling process too."""
        self._link, self._sends_rows, self._first_seed = link, sends_rows, seeds[0]
        self._functions: dict[int, tuple[str, Any]] = {}
        self._objects: dict[int, tuple[str, Any]] = {}
        for index, name in enumerate(names):
            with (
                _reporting_processes(link),
                _calling(link, index, name),
                user_errors(f"Building {name}", "user_code_failed"),
            ):
                if has_hooks(found := load_object(name, code)):
                    self._objects[index] = name, found() if isinstance(found, type) else found
                else:
                    self._functions[index] = name, as_listener(found, name)
        with user_errors("Copying a Callback for each seed", "not_picklable"):
            self._unused = copy.deepcopy(self._objects) if len(seeds) > 1 else {}
        self._initial = Hooks(self._objects, link).snapshot()

    def __call__(self, row: dict[str, Any]) -> None:
        """Gives a row that has been written to each function."""
        if self._sends_rows and not self._link.ask(MetricsRow(row)):
            raise FaultError("A callback has failed in the calling process.", kind="crash", source="callback")
        for index, (name, function) in self._functions.items():
            with _reporting_processes(self._link), _calling(self._link, index, name):
                function(dict(row))

    def hooks(self, seed: int, *, again: bool) -> Hooks:
        """The first seed has the objects themselves, and each other copies. `again` if it trains a second time."""
        hooks = Hooks(self._objects if seed == self._first_seed else copy.deepcopy(self._unused), self._link)
        if again:
            hooks.restore(self._initial)
        return hooks

    def send_attributes(self) -> None:
        """Brings the caller's own objects up to date with the first seed's."""
        import cloudpickle

        for name, callback in self._objects.values():
            attributes = {}
            for key, value in getattr(callback, "__dict__", {}).items():
                with suppress(Exception):  # Such as an open file.
                    attributes[key] = cloudpickle.dumps(value).hex()
            self._link.emit(CallbackAttributes(name, attributes))


class Hooks:
    """One seed's `Callback` objects, by their place in `callbacks`."""

    def __init__(self, objects: dict[int, tuple[str, Any]], link: Link) -> None:
        self._objects, self._link = objects, link
        self.wants_episodes = any(overrides(callback, "on_episode") for _, callback in objects.values())
        self._agent: Any = lambda: None
        self._thread: int | None = None
        self.last_snapshot: Arrays = {}

    def __bool__(self) -> bool:
        return bool(self._objects)

    @property
    def running(self) -> bool:
        """Whether the caller is inside one of them."""
        return self._thread == threading.get_ident()

    def serve(self, agent: Any) -> None:
        """The reference is weak, so that an agent which its user drops is closed."""
        self._agent = weakref.ref(agent)

    def call(self, hook: str, values: Iterable[Any]) -> None:
        """Calls this method of each callback, with one value after another."""
        callbacks = [(index, each) for index, (_, each) in self._objects.items() if overrides(each, hook)]
        self._thread = threading.get_ident()
        try:
            with _reporting_processes(self._link) if callbacks else nullcontext():
                for value in values:
                    for index, callback in callbacks:
                        with _calling(self._link, index, type(callback).__qualname__):
                            getattr(callback, hook)(self._agent(), value)
        finally:
            self._thread = None

    def edited(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row, with what `on_metrics` has added to it."""
        self.call("on_metrics", [own := dict(row)])
        kept = {key: row[key] for key in ("seed", "step")}
        return row | {str(key): _as_metric(key, value) for key, value in own.items()} | kept if self else row

    def snapshot(self) -> Arrays:
        saved = {}
        for key, index, callback in self._stateful():
            with _calling(self._link, index, key):
                saved[key] = np.frombuffer(dump_state(callback.state_dict(), f"The state_dict of {key}"), np.uint8)
        self.last_snapshot = saved
        return saved

    def restore(self, saved: Arrays) -> list[str]:
        """Gives the names of the states that no callback has taken."""
        left, self.last_snapshot = dict(saved), saved
        for key, index, callback in self._stateful():
            if key in left:
                with _calling(self._link, index, key):
                    callback.load_state_dict(load_state(left.pop(key).tobytes()))
        return list(left)

    def _stateful(self) -> Iterator[tuple[str, int, Any]]:
        """A state is stored under the name of its class, so that other callbacks may come and go."""
        seen = Counter[str]()
        for index, (_, callback) in self._objects.items():
            name, has = (
                type(callback).__name__,
                [overrides(callback, each) for each in ("state_dict", "load_state_dict")],
            )
            if any(has) and not all(has):
                message = f"The callback {name} has only one of state_dict and load_state_dict. Give it both."
                raise InputError(message, code="invalid_callback")
            if all(has):
                seen[name] += 1
                yield name if seen[name] == 1 else f"{name} ({seen[name]})", index, callback


def episode_record(episode: Episode, roster: Roster) -> dict[str, Any]:
    """An episode as `on_episode` gets it."""
    record = dict(zip(("step", "env", "episode_return", "episode_length", "won"), episode, strict=False))
    record |= {"returns": roster.by_agent(episode.returns)} if roster.agents else {}
    return record | {"success": success_of(episode.info), "info": episode.info or {}}


def _as_metric(key: object, value: Any) -> Any:
    if getattr(value, "size", None) == 1:
        value = value.item()
    if value is not None and not isinstance(value, int | float | str):
        message = f"A callback has put a {type(value).__name__} in the row, under {key!r}. Give one number."
        raise InputError(message, code="invalid_callback")
    return value
