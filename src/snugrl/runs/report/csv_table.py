"""Writes the numbers of learning curves as CSV, a row for each point."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Sequence

from snugrl.runs.report.curves import GroupCurves, Point


def csv_table(curves: GroupCurves, metrics: Sequence[str]) -> Iterator[bytes]:
    yield _line("label", "metric", *Point._fields, "seeds")
    for group, own in curves:
        for metric in filter(own.__contains__, metrics):
            for point in own[metric].points:
                yield _line(_as_text(group.label), _as_text(metric), *point, len(own[metric].seeds))


def _line(*cells: object) -> bytes:
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue().encode(errors="backslashreplace")


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts as a formula does, unless an apostrophe comes first."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
