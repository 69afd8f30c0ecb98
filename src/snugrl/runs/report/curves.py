"""Learning curves over seeds, from one pass over the metrics and in memory that does not grow with their rows."""

from __future__ import annotations

import math
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from snugrl.errors import InputError
from snugrl.runs.folder import RunFolder
from snugrl.runs.records import is_finite_number, read_metrics
from snugrl.runs.statistics import aggregate_curves
from snugrl.system.files import read_json

_MAX_POINTS = 200
_MIN_POINTS = 8
_TOTAL_POINTS = 10_000
_NOT_CURVES = frozenset(("seed", "step", "time", "episodes", "updates", "eval_cut", "eval_cut_at"))


class RunGroup(NamedTuple):
    """Runs that differ only in their seeds, no two of which are the same. They make one line of a report."""

    label: str
    runs: dict[Path, range]
    """Each one's folder, and its seeds."""
    steps: int
    """The steps that each seed was to train for."""

    @property
    def seeds(self) -> int:
        return sum(map(len, self.runs.values()))

    def finished_seeds(self) -> set[int]:
        return {seed for path, own in self.runs.items() if _summary(path).get("status") == "finished" for seed in own}

    def rows(self) -> Iterator[dict[str, Any]]:
        return (row for path in self.runs for row in read_metrics(RunFolder(path).metrics))

    def caveats(self) -> list[str]:
        """What a reader of its scores must know."""
        summaries = list(map(_summary, self.runs))
        applies = {
            "unfinished": any(summary.get("status") != "finished" for summary in summaries),
            "stopped early": any(summary.get("stopped_by") for summary in summaries),
            "evaluation cut short": any(summary.get("eval_cut") for summary in summaries),
        }
        return [caveat for caveat in applies if applies[caveat]]


class Point(NamedTuple):
    """The interquartile mean over seeds at one step, and its 95% interval, which one seed does not have."""

    step: int
    iqm: float
    low: float | None
    high: float | None
    stopped: int
    """The seeds that a stop rule had ended by then, whose last values stand in."""


class Curve(NamedTuple):
    """One metric of one group."""

    points: list[Point]
    seeds: list[DownsampledSeries]
    """The series of each seed that logged the metric."""


GroupCurves = Sequence[tuple[RunGroup, Mapping[str, Curve]]]
"""Each group of a report, with its curves by metric."""


def points_per_line(lines: int) -> int:
    """The most points that each of this many lines may have."""
    return max(_MIN_POINTS, min(_MAX_POINTS, _TOTAL_POINTS // max(1, lines))) // 2 * 2


class DownsampledSeries:
    """A series kept as the means of equal groups of its points. At `max_points` groups, neighbours merge."""

    __slots__ = ("_count", "_max_points", "_means", "_size", "_sum", "_x", "last")

    def __init__(self, max_points: int) -> None:
        self._max_points, self._size, self._count, self._sum, self._x = max_points, 1, 0, 0.0, 0.0
        self._means, self.last = array("d"), math.nan

    def add(self, x: float, y: float) -> None:
        self._x, self.last, self._sum, self._count = x, y, self._sum + y, self._count + 1
        if self._count < self._size:
            return
        means = self._means
        if len(means) == 2 * self._max_points:
            merged = ((means[at + 2], (means[at + 1] + means[at + 3]) / 2) for at in range(0, len(means), 4))
            self._means, self._size = array("d", (value for point in merged for value in point)), 2 * self._size
        else:
            means.extend((x, self._sum / self._count))
            self._count, self._sum = 0, 0.0

    def points(self) -> list[tuple[float, float]]:
        complete = list(zip(self._means[::2], self._means[1::2], strict=True))
        return [*complete, (self._x, self._sum / self._count)] if self._count else complete


def read_curves(group: RunGroup, max_points: int, metrics: Collection[str] = ()) -> dict[str, Curve]:
    """The curve of each of `metrics` that the group logged, or by default of all but its counters."""
    series: dict[str, dict[int, DownsampledSeries]] = {}
    reached: dict[int, int] = {}
    for row in group.rows():
        seed, step = row["seed"], row["step"]
        reached[seed] = step
        for metric, value in row.items():
            if (metric in metrics if metrics else metric not in _NOT_CURVES) and is_finite_number(value):
                try:
                    downsampled = series[metric][seed]
                except KeyError:
                    downsampled = series.setdefault(metric, {})[seed] = DownsampledSeries(max_points)
                downsampled.add(step, value)
    short, finished = {seed: step for seed, step in reached.items() if step < group.steps}, group.finished_seeds()
    return {metric: _curve(metric, by_seed, short, finished) for metric, by_seed in series.items()}


def require_metrics(metrics: Sequence[str], curves: GroupCurves) -> None:
    """Refuses a metric of which no group has a value."""
    if missing := [metric for metric in metrics if not any(metric in own for _, own in curves)]:
        logged = {name for group, _ in curves for row in group.rows() for name in row if is_finite_number(row[name])}
        choices = ", ".join(sorted(logged - {"seed", "step"}))
        fix = f"Give --metric one of: {choices}." if choices else "None has logged a row yet. Let one train first."
        raise InputError(f"No run here has a value of {missing[0]!r}. {fix}", code="no_such_metric")


@contextmanager
def damage_explained(paths: Sequence[Path], *errors: type[Exception]) -> Iterator[None]:
    """Records have no checksum, so a report may meet any value in them. `errors` are further signs of that."""
    signs: tuple[type[Exception], ...] = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, *errors)
    try:
        yield
    except signs as error:
        where = " or ".join(map(str, paths))
        message = f"The records in {where} are damaged ({error!r:.200}). Restore them from a copy."
        raise InputError(message, code="damaged_record") from error


def _summary(run: Path) -> Any:
    return read_json(file) if (file := RunFolder(run).summary).exists() else {}


def _curve(
    metric: str, by_seed: Mapping[int, DownsampledSeries], short: Mapping[int, int], finished: Collection[int]
) -> Curve:
    """`short` has the last step of each seed that did not train for all its steps.

    One that is `finished` was ended by a stop rule, and keeps its last value: to drop it would leave only the slow
    seeds. Nothing is known of any other past that step, so the curve ends there.
    """
    seeds = sorted(by_seed, key=lambda seed: (-short.get(seed, math.inf), seed))  # The first gives the steps.
    stops = [short[seed] for seed in seeds if seed in short and seed in finished]
    end = min((short[seed] for seed in seeds if seed in short and seed not in finished), default=math.inf)
    points: list[Point] = []
    for point in aggregate_curves({seed: sorted(by_seed[seed].points()) for seed in seeds}, metric):
        step, (low, high) = int(point["step"]), point["interval"] or (None, None)
        if step <= end or not points:
            points.append(Point(step, point["iqm"], low, high, sum(stop < step for stop in stops)))
    return Curve(points, [by_seed[seed] for seed in sorted(by_seed)])
