"""Draws learning curves for a paper, a panel for each metric. Importing this imports matplotlib."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from snugrl.runs.plan import pluralize
from snugrl.runs.report.curves import Curve, GroupCurves

_PANEL_INCHES = (3.25, 2.3)
"""As wide as a column of a two-column paper."""
_PANELS_PER_ROW = 2
_LEGEND_CHARACTERS_PER_PANEL = 50
# Okabe and Ito's, which colour-blind readers can tell apart, without the yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("solid", "dashed", "dotted", "dashdot")
_STYLE: Any = {
    "font.size": 8,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "legend.frameon": False,
    # Labels are the user's text, and not maths.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "snugrl",
}
# With no date, the same runs give the same bytes.
_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


def figure(curves: GroupCurves, metrics: Sequence[str], file_format: str) -> bytes:
    """The content of a `png`, `svg` or `pdf` file."""
    columns, rows = min(len(metrics), _PANELS_PER_ROW), math.ceil(len(metrics) / _PANELS_PER_ROW)
    with matplotlib.rc_context(_STYLE):
        drawing = Figure((columns * _PANEL_INCHES[0], rows * _PANEL_INCHES[1]), layout="constrained")
        for place, metric in enumerate(metrics, 1):
            axes = drawing.add_subplot(rows, columns, place, xlabel="environment steps", ylabel=metric)
            for index, (_, own) in enumerate(curves):
                if metric in own:
                    _draw(axes, own[metric], _line_style(index))
            axes.update_datalim([(0, 0)], updatey=False)
            axes.autoscale_view()
            axes.set_xlim(left=0)
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=True))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        _add_legend(drawing, curves, metrics, columns * _LEGEND_CHARACTERS_PER_PANEL)
        file = io.BytesIO()
        metadata = _METADATA[file_format]
        drawing.savefig(file, format=file_format, dpi=300, bbox_inches="tight", pad_inches=0.02, metadata=metadata)
    return file.getvalue()


def _line_style(index: int) -> dict[str, Any]:
    turn, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)]}


def _draw(axes: Axes, curve: Curve, style: dict[str, Any]) -> None:
    steps, iqm, low, high, _ = np.array(curve.points, float).T  # A missing interval becomes NaN, and is not drawn.
    if len(steps) == 1:
        axes.errorbar(steps, iqm, [iqm - low, high - iqm], marker="o", markersize=3, capsize=2, **style)
    else:
        axes.fill_between(steps, low, high, color=style["color"], alpha=0.18, linewidth=0)
        axes.plot(steps, iqm, **style)


def _add_legend(drawing: Figure, curves: GroupCurves, metrics: Sequence[str], width: int) -> None:
    """Under the panels, where it hides no curve. `width` is in characters."""
    handles, labels = [], []
    for index, (group, own) in enumerate(curves):
        if seeds := min((len(own[metric].seeds) for metric in metrics if metric in own), default=0):
            notes = ", ".join([pluralize(seeds, "seed"), *group.caveats()])
            handles.append(Line2D([], [], **_line_style(index)))
            labels.append(f"{group.label} ({notes})")
    columns = max(1, width // (max(map(len, labels)) + 5))
    wrapped = [textwrap.fill(label, width, break_on_hyphens=False) for label in labels]
    drawing.legend(handles, wrapped, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=columns, borderaxespad=0)
