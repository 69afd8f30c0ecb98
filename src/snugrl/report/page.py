"""report.html: one self-contained page on one run or several, or on a command that was watched."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from snugrl.config.units import format_duration, format_size
from snugrl.errors import InputError
from snugrl.files import read_json, read_rows, write_atomically
from snugrl.planner.plan import Plan
from snugrl.report.charts import HEIGHT, WIDTH, Line, chart
from snugrl.report.text import plain, score
from snugrl.report.verdict import PARTS, with_verdict
from snugrl.runs.folder import RunFolder
from snugrl.runs.records import read_metrics
from snugrl.runs.summary import summarize

_MOST_POINTS = 200
_MOST_SEEDS_SHOWN = 10
_MOST_PARTS = 8
_RESAMPLES = 300
_MIB = 2**20
_FIRST = ("episode_return", "eval_return", "win_rate", "past_win_rate", "rating", "exploitability")
_NOT_CURVES = ("seed", "step", "time", "episodes", "updates")


def write_report(paths: Sequence[Path], target: Path) -> None:
    import jinja2

    folders = list(map(RunFolder, paths))
    names = [path.resolve().name for path in paths]
    names = names if len(set(names)) == len(names) else list(map(str, paths))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("snugrl.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"size": format_size, "duration": format_duration, "score": score, "plain": plain}
    template = templates.get_template("page.html")
    try:
        runs = [_facts(folder) | {"name": name} for folder, name in zip(folders, names, strict=True)]
        page = template.render(runs=runs, curves=_curves(folders, names), size=(WIDTH, HEIGHT))
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, jinja2.UndefinedError) as error:
        where = " or ".join(map(str, paths))
        raise InputError(f"The records in {where} are damaged ({error!r:.200}). Restore them from a copy.") from error
    write_atomically(target, [page.encode(errors="backslashreplace")])


def _facts(folder: RunFolder) -> dict[str, Any]:
    usage, plan = list(read_rows(folder.usage)), read_json(folder.plan) if folder.plan.exists() else {}
    if folder.summary.exists():
        summary = read_json(folder.summary)
    else:
        settings, peak = folder.read_settings(), max((row["bytes"] for row in usage), default=0)
        summary = summarize(folder, settings, "unfinished", peak, usage[-1]["seconds"] if usage else {})
        summary = with_verdict(summary, plan, settings)
    seconds = summary.get("seconds", {})
    total = sum(seconds.get(part, 0.0) for part in PARTS)
    return {
        "summary": summary,
        "title": plan.get("title") or summary.get("command", ""),
        "plan": str(Plan.model_validate(plan)) if plan else "",
        "config": folder.config.read_text(errors="replace") if folder.config.exists() else "",
        "split": [(part, seconds[part], seconds[part] / total) for part in PARTS if seconds.get(part)],
        "apart": [(part, seconds[part]) for part in ("compiling", "evaluation") if seconds.get(part)],
        "memory": _memory(usage, summary),
    }


def _memory(usage: list[dict[str, Any]], summary: dict[str, Any]) -> dict[str, Any] | None:
    if not usage:
        return None
    peaks = Counter[str]()
    for row in usage:
        peaks |= row["parts"]
    end, planned = usage[-1]["time"], summary["memory"].get("planned_bytes")
    unit, length = ("hours", 3600) if end > 7200 else ("minutes", 60) if end > 300 else ("seconds", 1)
    rows = [row for row in usage if row["parts"]]
    lines = [
        Line([(0, 0)], 0, "none"),
        Line([(row["time"] / length, row["bytes"] / _MIB) for row in rows], 0, label="measured"),
    ]
    if planned:
        lines.append(Line([(0, planned / _MIB), (end / length, planned / _MIB)], 0, "dashed", "planned"))
    for colour, (part, _) in enumerate(peaks.most_common(_MOST_PARTS), 1):
        points = [(row["time"] / length, row["parts"][part] / _MIB) for row in rows if part in row["parts"]]
        lines.append(Line(points, colour, label=part))
    marks = [each["time"] / length for each in summary["findings"] if each.get("restarted") and "time" in each]
    return chart("memory, MiB", unit, lines, marks)


def _curves(folders: Sequence[RunFolder], names: Sequence[str]) -> list[dict[str, Any]]:
    logs = [list(read_metrics(folder.metrics)) for folder in folders]
    metrics = dict.fromkeys([*_FIRST, *(name for rows in logs for row in rows for name in row)])
    charts = []
    for metric in (metric for metric in metrics if metric not in _NOT_CURVES):
        labels = names if len(names) > 1 else [""]
        lines = [
            line for colour, pair in enumerate(zip(logs, labels, strict=True)) for line in _lines(*pair, metric, colour)
        ]
        if any(len(line.points) > 1 and line.style != "band" for line in lines):
            charts.append(chart(metric, "steps", lines))
    return list(filter(None, charts))


def _lines(rows: list[dict[str, Any]], label: str, metric: str, colour: int) -> list[Line]:
    by_seed: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)
    for row in rows:
        if isinstance(row.get(metric), int | float):
            by_seed[row["seed"]].append((row["step"], row[metric]))
    series = [_thinned(points) for points in by_seed.values()]
    if len(series) < 2:
        return [Line(points, colour, label=label) for points in series]
    from snugrl.runs.spread import curve

    thinned = ({"seed": seed, "step": step, metric: value} for seed, own in enumerate(series) for step, value in own)
    middle = curve(thinned, metric, _RESAMPLES)
    low, high = ([(point["step"], point["interval"][side]) for point in middle] for side in (0, 1))
    faint = [Line(points, colour, "faint") for points in series[:_MOST_SEEDS_SHOWN] if not label]
    return [
        Line(low + high[::-1], colour, "band"),
        *faint,
        Line([(p["step"], p["iqm"]) for p in middle], colour, label=label),
    ]


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], math.fsum(value for _, value in group) / len(group)) for group in groups]
