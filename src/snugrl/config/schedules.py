"""Parses a schedule: a hyperparameter's value as a function of the env steps, such as `linear(3e-4,0)`."""

from __future__ import annotations

import math
import re
from itertools import pairwise
from typing import Any, NamedTuple, Self

from snugrl.config.references import OBJECT_PREFIX
from snugrl.config.units import parse_count

MAX_POINTS = 64
FUNCTION_PREFIX = f"{OBJECT_PREFIX}schedule-"
"""Begins the name of a schedule that was given as a Python function."""
FORMS = "linear(3e-4,0), cosine(1e-3,1e-5) or steps(0:0.02,1M:0.001)"
_CALL = re.compile(r"(linear|cosine|steps) *\((.*)\)", re.IGNORECASE | re.DOTALL)


class Point(NamedTuple):
    """A value that a schedule passes through."""

    step: int | None
    """None stands for `algo.schedule_steps`."""
    value: float


class Schedule(float):
    """A float that changes with the step. As a number it is its last value, with which a trained policy acts."""

    text: str
    kind: str
    """`linear`, `cosine`, `steps` or `function`."""
    points: tuple[Point, ...]

    def __new__(cls, text: str, kind: str, points: tuple[Point, ...]) -> Self:
        schedule = super().__new__(cls, points[-1].value)
        schedule.text, schedule.kind, schedule.points = text, kind, points
        return schedule

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, (self.text, self.kind, self.points)

    def __eq__(self, other: object) -> bool:
        return self.text == other.text if isinstance(other, Schedule) else float(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(float(self))


def is_schedule(value: object) -> bool:
    """Whether a setting's value, as it was given, is meant as a schedule."""
    return isinstance(value, str) and ("(" in value or value.startswith(FUNCTION_PREFIX))


def parse_schedule(text: str) -> Schedule:
    """Reads `KIND(FIRST,LAST)` or `KIND(STEP:VALUE,...)`. Raises ValueError, with the form that works."""
    if not (call := _CALL.fullmatch(text.strip())):
        raise ValueError(f"expected a number, or a schedule such as {FORMS}")
    kind, items = call[1].lower(), call[2].split(",", MAX_POINTS)
    form = f"{kind}(0:0.02,1M:0.001)" if kind == "steps" else f"{kind}(FIRST,LAST) or {kind}(STEP:VALUE,STEP:VALUE,...)"
    if len(items) > MAX_POINTS:
        raise ValueError(f"a schedule has up to {MAX_POINTS} points")
    try:
        if kind != "steps" and ":" not in call[2]:
            first, last = map(_finite, items)
            return Schedule(text, kind, (Point(0, first), Point(None, last)))
        steps, values = zip(*(item.split(":") for item in items), strict=True)
        points = tuple(map(Point, map(parse_count, steps), map(_finite, values)))
    except ValueError:
        raise ValueError(f"expected finite numbers, as in {form}") from None
    if points[0].step != 0 or any(after <= before for before, after in pairwise(map(parse_count, steps))):
        raise ValueError(f"its steps must start at 0 and rise, as in {kind}(0:0.02,1M:0.001)")
    return Schedule(text, kind, points)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value
