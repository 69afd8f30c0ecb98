"""Lays out line charts for the report's SVG. A plotting library would add a second or more to the end of every run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 460, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 16, 10, 36

Points = Sequence[tuple[float, float]]


class Line(NamedTuple):
    """A series to draw."""

    points: Points
    colour: int
    style: str = "line"
    """`line`, `faint`, `dashed`, `dot`, or `band` for an outline to fill."""
    label: str = ""


class Chart(NamedTuple):
    """A chart in the SVG's coordinates. Each tick is a position and its text."""

    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    restarts: list[float]
    lines: list[Line]
    box: tuple[int, int, int, int] = (_LEFT, _TOP, WIDTH - _RIGHT, HEIGHT - _BOTTOM)


class _Axis:
    """A linear map from values to positions, with ticks at round numbers."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = min(values), max(values)
        if high - low <= 1e-6 * max(abs(low), abs(high), 1e-30):
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
        power = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6)
        self._low, self._scale, self._start = low, (end - start) / (high - low), start
        self.ticks = [
            (self(n * step), _tick_text(n * step)) for n in range(math.ceil(low / step), math.floor(high / step) + 1)
        ]

    def __call__(self, value: float) -> float:
        return round(self._start + (value - self._low) * self._scale, 1)


def _tick_text(value: float) -> str:
    size, suffix = next(
        ((size, suffix) for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if abs(value) >= size), (1, "")
    )
    return f"{value / size:.5g}{suffix}"


def chart(title: str, x_label: str, lines: Sequence[Line], restarts: Sequence[float] = ()) -> Chart | None:
    """Lays out `lines`, and a vertical rule at each x in `restarts`. None if there is nothing to draw."""
    lines = [line for line in lines if line.points]
    if not lines:
        return None
    xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
    x, y = _Axis([0, *xs, *restarts], _LEFT, WIDTH - _RIGHT), _Axis(ys, HEIGHT - _BOTTOM, _TOP)
    # The first point is given twice, so that a lone one shows as a dot.
    drawn = [line._replace(points=[(x(a), y(b)) for a, b in [line.points[0], *line.points]]) for line in lines]
    return Chart(title, x_label, x.ticks, y.ticks, list(map(x, restarts)), drawn)
