"""Writes final scores as a LaTeX `tabular` that needs no package."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from snugrl.runs.report.curves import Curve, GroupCurves
from snugrl.runs.statistics import interquartile_mean, interval

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, the `\\` before them would take these for its arguments.
    | {character: f"{{{character}}}" for character in "[*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def latex_table(curves: GroupCurves, metrics: Sequence[str]) -> Iterator[bytes]:
    lines = [
        "% The interquartile mean of the seeds' last values, and its 95% confidence interval.",
        rf"\begin{{tabular}}{{lr{'r' * len(metrics)}}}",
        r"\hline",
        _row("run", "seeds", *map(_escape, metrics)),
        r"\hline",
    ]
    for group, own in curves:
        label = f"{group.label} ({caveats})" if (caveats := ", ".join(group.caveats())) else group.label
        scores = (_score(metric, own[metric], group.seeds) if metric in own else "--" for metric in metrics)
        lines.append(_row(_escape(label), str(group.seeds), *scores))
    return (f"{line}\n".encode(errors="replace") for line in (*lines, r"\hline", r"\end{tabular}"))


def _row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def _escape(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_ESCAPES))  # Two hyphens would be set as a dash.


def _score(metric: str, curve: Curve, seeds: int) -> str:
    """With at least three significant digits. It says so if fewer than all `seeds` have a value."""
    finals = [series.last for series in curve.seeds]
    numbers = [interquartile_mean(finals), *(interval(finals, metric) or ())]
    decimals = max(1, 2 - math.floor(math.log10(max(map(abs, numbers)) or 1)))
    iqm, *ends = (f"{number:z.{decimals}f}" for number in numbers)
    text = f"${iqm}$ $[{', '.join(ends)}]$" if ends else f"${iqm}$"
    return text if len(finals) == seeds else f"{text} ($n={len(finals)}$)"
