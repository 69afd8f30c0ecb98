"""The floats that may change while a run trains. Programs take them as one argument, so a change compiles nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from snugrl.config.fields import Group, dump_group, tunable_floats
from snugrl.config.schedules import FORMS, FUNCTION_PREFIX, MAX_POINTS, Point, Schedule
from snugrl.config.validation import build_scheduled, require_in_range
from snugrl.envs.tracebacks import tracing_errors
from snugrl.errors import InputError

_START, _LENGTH, _VALUE, _RISE, _SHAPE = range(5)
_SHAPES = {"steps": 0, "linear": 0, "cosine": 1, "function": 2}
_SAMPLES = 257


class Hyperparameters:
    """A run's tunable floats by dotted key, and their layout as a table with the segments of a schedule for each.

    Args:
        groups: The settings under `algo.`, `replay.` and each policy's `algo.`, by that prefix.
        load: Gives the function that a schedule names.
        follows: For a key of one policy, the run's key that it changes with, unless it has been set itself.
        keys: Only these floats. By default, all that may change.
    """

    def __init__(
        self,
        groups: Mapping[str, Group],
        horizon: int,
        load: Callable[[str], Any],
        follows: Mapping[str, str],
        keys: Collection[str] | None = None,
    ) -> None:
        self._groups, self._horizon = groups, horizon
        self._all = {prefix + name: x for prefix, group in groups.items() for name, x in tunable_floats(group).items()}
        self.values = {key: value for key, value in self._all.items() if keys is None or key in keys}
        """As the settings give them. A constant is a schedule of one point."""
        self.follows = {key: source for key, source in follows.items() if key in self.values}
        self.scheduled = [key for key, value in self.values.items() if isinstance(value, Schedule)]
        self._functions = {
            key: self._checked(key, load(value.text))
            for key, value in self.values.items()
            if isinstance(value, Schedule) and value.kind == "function"
        }

    def table(self, changes: Mapping[str, Any] | None = None) -> np.ndarray:
        """The programs' argument, with `changes` applied. Raises InputError for one that cannot be made."""
        changes = changes or {}
        followers = {key: changes[source] for key, source in self.follows.items() if source in changes}
        own = {key: value for key, value in changes.items() if key not in self.follows.values()}
        values = self.values | self._validated(followers | own)
        table = np.zeros((_SHAPE + 1, len(values), MAX_POINTS), np.float32)
        table[_START], table[_LENGTH] = np.inf, 1
        for row, value in enumerate(values.values()):
            kind, points = (value.kind, value.points) if isinstance(value, Schedule) else ("steps", [Point(0, value)])
            steps = np.array([self._horizon if point.step is None else point.step for point in points])
            levels, last = np.array([point.value for point in points]), len(points) - 1
            table[_START, row, : last + 1], table[_VALUE, row, : last + 1] = steps, levels
            table[_LENGTH, row, :last], table[_RISE, row, :last] = np.diff(steps), np.diff(levels) * (kind != "steps")
            table[_SHAPE, row] = _SHAPES[kind]
        return table

    def at(self, table: Any, steps: Any, xp: Any) -> dict[str, Any]:
        """Each float after so many env steps, computed with `xp`: NumPy or `jax.numpy`."""
        segment = (table[_START] <= steps).sum(1) - 1
        start, length, value, rise, shape = xp.take_along_axis(table, segment[None, :, None], 2)[..., 0]
        done = xp.minimum((steps - start) / length, 1)
        values = value + rise * xp.where(shape == _SHAPES["cosine"], (1 - xp.cos(xp.pi * done)) / 2, done)
        if xp is jnp:  # Or each kernel that reads one would work it out again.
            values = jax.lax.optimization_barrier(values)
        found = {key: values[row] for row, key in enumerate(self.values)}
        for key, function in self._functions.items():
            chosen = shape[list(found).index(key)] == _SHAPES["function"]
            found[key] = xp.where(chosen, xp.asarray(function(steps), xp.float32), found[key])
        return found

    def _validated(self, changes: Mapping[str, Any]) -> dict[str, float]:
        for key, value in changes.items():
            if callable(value) or str(value).startswith(FUNCTION_PREFIX):
                message = f"{key}: a function is compiled in, so give it at the start. Here, write it as {FORMS}."
                raise InputError(message, code="not_settable")
            if key not in self.values:
                why = "is read by plain Python in the algorithm, such as an `if`, so it " if key in self._all else ""
                raise InputError(
                    f"{key} {why}cannot change while this run trains. These can: {', '.join(self.values) or 'none'}.\n"
                    "For the others, branch with Agent.load, or start a new run.",
                    code="not_settable",
                )
        found: dict[str, float] = {}
        for prefix, group in self._groups.items():
            if own := {key.removeprefix(prefix): value for key, value in changes.items() if key.startswith(prefix)}:
                changed = build_scheduled(type(group), dump_group(group) | own, prefix)
                found |= {prefix + name: getattr(changed, name) for name in own}
        if off := [key for key, value in found.items() if value is None]:
            message = f"{off[0]} is a number in this run, and cannot be turned off while it trains. Give a number."
            raise InputError(message, code="not_settable")
        return found

    def _checked(self, key: str, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A user's schedule, once it has been seen to trace and to stay in its setting's range."""
        with tracing_errors(f"The schedule of {key}"), jax.ensure_compile_time_eval():
            steps = np.linspace(0, self._horizon, _SAMPLES, dtype=np.float32)
            values = np.asarray(jax.vmap(function)(steps), np.float64).reshape(_SAMPLES)
        group, dot, name = key.rpartition(".")
        require_in_range(self._groups[group + dot], name, [values.min(), values.max()], group + dot)
        return function
