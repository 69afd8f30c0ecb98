"""Writes report.html: one self-contained page on one run or several, or on a command that was watched."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from snugrl.config.secrets import redact, scrub_secrets
from snugrl.config.units import format_duration, format_size
from snugrl.config.yaml_file import dump_yaml, read_yaml
from snugrl.runs.folder import RunFolder
from snugrl.runs.plan import Plan
from snugrl.runs.report.charts import HEIGHT, WIDTH, Chart, Line, chart
from snugrl.runs.report.curves import Curve, RunGroup, damage_explained, points_per_line, read_curves, require_metrics
from snugrl.runs.report.text import escape_controls, format_score
from snugrl.runs.statistics import interval
from snugrl.runs.summary import build_summary
from snugrl.runs.verdict import OVERHEADS, PARTS
from snugrl.system.files import read_json, read_rows, write_atomically

if TYPE_CHECKING:
    from jinja2 import Template

_MAX_PROCESSES = 8
_MIB = 2**20
_MAX_SEEDS_SHOWN = 10
_LEADING_METRICS = (
    *("episode_return", "eval_return", "episode_success_rate", "success_rate"),
    *("win_rate", "past_win_rate", "rating", "exploitability"),
)
_LEADING_PREFIXES = ("episode_return/", "eval_return/", "info/", "eval_info/")


class _RunView(NamedTuple):
    """What the template shows of one run, with secrets redacted."""

    name: str
    title: str
    plan: str
    summary: dict[str, Any]
    """A run's `Summary`, which an older release may have written, or a watched command's."""
    config: str
    split: list[tuple[str, float, float]]
    """Each part of the training time, with its seconds and its share."""
    overheads: list[tuple[str, float]]
    memory: Chart | None


def write_report(
    paths: Sequence[Path], target: Path, groups: Sequence[RunGroup] | None = None, metrics: Sequence[str] = ()
) -> None:
    """Writes the page on the runs in `paths` to the file `target`.

    Args:
        groups: The lines of the learning curves. By default each run is one.
        metrics: The curves to draw. By default, all.
    """
    import jinja2

    names = [path.resolve().name for path in paths]
    names = names if len(set(names)) == len(names) else list(map(str, paths))
    template, max_points = load_template("page.html"), points_per_line(len(paths))
    with damage_explained(paths, jinja2.UndefinedError):
        runs = [_run_view(RunFolder(path), name, max_points) for path, name in zip(paths, names, strict=True)]
        if groups is None:
            groups = [_alone(path, run.name) for path, run in zip(paths, runs, strict=True) if run.config]
        page = template.generate(runs=runs, curves=list(_learning_curves(groups, metrics)))
        write_atomically(target, (text.encode(errors="backslashreplace") for text in page))


def _alone(path: Path, label: str) -> RunGroup:
    settings = RunFolder(path).read_settings()
    return RunGroup(label, {path: settings.seed_list}, settings.steps)


@cache
def load_template(name: str) -> Template:
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("snugrl.runs.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(size=format_size, duration=format_duration, score=format_score, plain=escape_controls)
    templates.globals["size"] = WIDTH, HEIGHT
    return templates.get_template(name)


def _run_view(folder: RunFolder, name: str, max_points: int) -> _RunView:
    usage = list(read_rows(folder.usage))
    plan = Plan.model_validate(read_json(folder.plan)) if folder.plan.exists() else None
    if folder.summary.exists():
        summary = read_json(folder.summary)
    else:
        settings, peak = folder.read_settings(), max((row["bytes"] for row in usage), default=0)
        extra = usage[-1]["seconds"] if usage else {}
        summary = dict(build_summary(folder, settings, "unfinished", plan, measured_bytes=peak, extra_seconds=extra))
    if summary.get("eval_interval"):  # Computed again, so that runs of any release have the same kind of interval.
        summary["eval_interval"] = interval([seed["eval_return"] for seed in summary["seeds"]])
    seconds = summary.get("seconds", {})
    total = sum(seconds.get(part, 0.0) for part in PARTS)
    config = read_yaml(folder.config, max_values=math.inf) if folder.config.exists() else {}
    # These may quote a secret, as an env's traceback does.
    quoting: dict[str, Any] = {key: summary[key] for key in ("error", "findings", "processes") if key in summary}
    texts = {"name": name, "title": plan.title if plan else summary.get("command", ""), "plan": str(plan or "")}
    summary |= redact(scrub_secrets(quoting, config))
    return _RunView(
        **redact(scrub_secrets(texts, config)),
        summary=summary,
        config=dump_yaml(scrub_secrets(redact(config), config)) if config else "",
        split=[(part, seconds[part], seconds[part] / total) for part in PARTS if seconds.get(part)],
        overheads=[(part, seconds[part]) for part in OVERHEADS if seconds.get(part)],
        memory=_memory_chart(usage, summary, max_points),
    )


def _memory_chart(usage: list[dict[str, Any]], summary: dict[str, Any], max_points: int) -> Chart | None:
    if not usage:
        return None
    peaks = Counter[str]()
    for row in usage:
        peaks |= row["parts"]
    end, planned = usage[-1]["time"], summary["memory"].get("planned_bytes")
    unit, length = ("hours", 3600) if end > 7200 else ("minutes", 60) if end > 300 else ("seconds", 1)
    rows = [row for row in usage if row["parts"]]
    size = len(rows) // (2 * max_points) + 1
    rows = [max(rows[start : start + size], key=lambda row: row["bytes"]) for start in range(0, len(rows), size)]
    lines = [
        Line([(0, 0)], 0, "none"),  # So that the axis starts at zero.
        Line([(row["time"] / length, row["bytes"] / _MIB) for row in rows], 0, label="measured"),
    ]
    if planned:
        lines.append(Line([(0, planned / _MIB), (end / length, planned / _MIB)], 0, "dashed", "planned"))
    for colour, (part, _) in enumerate(peaks.most_common(_MAX_PROCESSES), 1):
        points = [(row["time"] / length, row["parts"][part] / _MIB) for row in rows if part in row["parts"]]
        lines.append(Line(points, colour, label=part))
    restarts = [each["time"] / length for each in summary["findings"] if each.get("restarted") and "time" in each]
    return chart("memory, MiB", unit, lines, restarts)


def _learning_curves(groups: Sequence[RunGroup], metrics: Sequence[str]) -> Iterator[Chart]:
    curves = [(group, read_curves(group, points_per_line(max(len(groups), group.seeds)), metrics)) for group in groups]
    require_metrics(metrics, curves)
    logged = [name for _, own in curves for name in own]
    of_the_env = [name for prefix in _LEADING_PREFIXES for name in logged if name.startswith(prefix)]
    for metric in metrics or dict.fromkeys([*_LEADING_METRICS, *of_the_env, *logged]):
        lines = [
            line
            for colour, (group, own) in enumerate(curves)
            if metric in own
            for line in _lines(own[metric], group.label if len(groups) > 1 else "", colour)
        ]
        if metrics or any(len(line.points) > 1 and line.style != "band" for line in lines):
            yield from filter(None, [chart(metric, "steps", lines)])


def _lines(curve: Curve, label: str, colour: int) -> list[Line]:
    """Where there is one group, and so no label, its first seeds are drawn too."""
    low = [(point.step, point.low) for point in curve.points if point.low is not None]
    high = [(point.step, point.high) for point in curve.points if point.high is not None]
    faint = [Line(each.points(), colour, "faint") for each in curve.seeds[:_MAX_SEEDS_SHOWN] if low and not label]
    iqm = [(point.step, point.iqm) for point in curve.points]
    return [Line(low + high[::-1], colour, "band"), *faint, Line(iqm, colour, label=label)]
