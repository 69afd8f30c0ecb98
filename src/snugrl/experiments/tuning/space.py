"""A search space: the range or the list of values of each setting."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from snugrl.algorithms.presets import read_presets
from snugrl.config.keys import flatten
from snugrl.config.schedules import is_schedule
from snugrl.config.secrets import redact
from snugrl.config.settings import Settings
from snugrl.config.units import parse_count
from snugrl.errors import InputError

_RANGE = re.compile(r"(log|uniform|int) *\(([^,]*),([^,]*)\)", re.IGNORECASE)
_FORMS = "log(1e-5,1e-2), uniform(0.9,1), int(1,8) or a list such as [64,128]"
_MAX_CHOICES = 1000
_FOR_ANY_ALGORITHM = {"algo.lr": "log(1e-5,1e-2)", "algo.gamma": [0.9, 0.98, 0.99, 0.995, 0.999]}


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included."""

    kind: str
    """`log`, `uniform` or `int`."""
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.kind}({self.low!r},{self.high!r})"

    @property
    def probes(self) -> list[Any]:
        """Values that a setting must take if it takes the whole range: its ends, and for floats a fraction."""
        inside = [] if self.kind == "int" else [self.low + (self.high - self.low) / math.pi]
        return [self.low, self.high, *inside]


@dataclass(frozen=True)
class Choices:
    """A list of values."""

    values: list[Any]

    @property
    def probes(self) -> list[Any]:
        return self.values


Dimension: TypeAlias = Range | Choices
Space: TypeAlias = dict[str, Dimension]


def parse_space(given: Mapping[str, Any]) -> Space:
    """Reads a range's text or a list for each dotted key."""
    space = {}
    for key, value in given.items():
        try:
            space[key] = _choices(value) if isinstance(value, list) else _range(value)
        except ValueError as error:
            raise InputError(
                f"--search {key}={redact({key: value})[key]!s:.80}: {error}.", code="invalid_space"
            ) from None
    return space


def space_as_data(space: Space) -> dict[str, Any]:
    """The inverse of `parse_space`."""
    return {key: each.values if isinstance(each, Choices) else str(each) for key, each in space.items()}


def probe_points(space: Space) -> list[dict[str, Any]]:
    """Points to check before any trial: each probe of each setting, with the other settings at their first."""
    first = {key: each.probes[0] for key, each in space.items()}
    return [first, *(first | {key: value} for key, each in space.items() for value in each.probes[1:])]


def built_in_space(settings: Settings, given: Collection[str]) -> tuple[Space, dict[str, Any]]:
    """The algorithm's own space without the `given` keys, and the point in it that is nearest to `settings`.

    The space is widened to hold that point, so that a search can find what a preset has found.
    """
    algo, defaults = settings.algo.built_in, flatten(settings.as_dict())
    own = read_presets(algo).search if algo else _FOR_ANY_ALGORITHM
    left_out = {*given, *(key for key in own if is_schedule(defaults[key]))}
    left_out |= {"algo.lr_decay_to"} if "algo.lr" in left_out else set()
    space, start = parse_space({key: own[key] for key in own if key not in left_out}), {}
    if not space:
        message = f"All that would be searched by default is given: {', '.join(own)}. Leave some out, or add --search."
        raise InputError(message, code="invalid_space")
    for key, each in space.items():
        start[key] = value = defaults[key]
        if isinstance(each, Range):
            start[key] = value = value or each.low  # A logarithmic range cannot hold 0.
            space[key] = Range(each.kind, min(each.low, value), max(each.high, value))
        elif value in each.values:
            start[key] = each.values[each.values.index(value)]
        else:
            space[key] = Choices([*each.values, value])
    return space, start


def _range(text: object) -> Range:
    if not isinstance(text, str) or not (found := _RANGE.fullmatch(text.strip())):
        raise ValueError(f"expected {_FORMS}")
    kind = found[1].lower()
    try:
        low, high = (_integer(bound) if kind == "int" else float(bound) for bound in found.groups()[1:])
    except ValueError:
        raise ValueError(f"its bounds must be {'whole ' if kind == 'int' else ''}numbers, as in {_FORMS}") from None
    if not math.isfinite(high - low):
        raise ValueError("its bounds must be finite")
    if low > high:
        raise ValueError(f"its bounds are reversed. Write {Range(kind, high, low)}")
    if low == high:
        raise ValueError("its bounds are equal. Widen them, or give the value without --search")
    if kind == "log" and low <= 0:
        raise ValueError("a logarithmic range must lie above 0. Raise its lower bound, or use uniform")
    return Range(kind, low, high)


def _integer(text: str) -> int:
    digits = text.strip()
    return -parse_count(digits[1:]) if digits.startswith("-") else parse_count(digits)


def _choices(values: list[Any]) -> Choices:
    if not 0 < len(values) <= _MAX_CHOICES:
        raise ValueError(f"a list has from 1 to {_MAX_CHOICES:,} values")
    if any(isinstance(value, str) and value.count("(") != value.count(")") for value in values):
        raise ValueError('put each value that holds a comma in quotes, as in ["linear(1e-3,0)",1e-4]')
    if len(set(map(as_scalar, values))) < len(values):
        raise ValueError("it lists a value twice")
    return Choices(values)


def as_scalar(value: Any) -> Any:
    """A listed value as Optuna can store it."""
    return json.dumps(value, separators=(",", ":")) if isinstance(value, list | dict) else value
