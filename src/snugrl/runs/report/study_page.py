"""Writes a study's report.html: its winner, its trials' curves, the best so far, and which settings mattered."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from snugrl.config.schedules import Point, is_schedule, parse_schedule
from snugrl.runs.folder import RunFolder
from snugrl.runs.report.charts import Chart, Line, chart
from snugrl.runs.report.curves import RunGroup, damage_explained, points_per_line, read_curves, require_metrics
from snugrl.runs.report.page import load_template
from snugrl.runs.report.study_text import counts_sentence, format_point, format_value, winner_sentence
from snugrl.runs.results import StudyResult, TrialResult
from snugrl.system.files import write_atomically

_MAX_CURVES = 200
_COLOURS = {"finished": 0, "pruned": 4}
_OTHER, _WINNER = 3, 1


def write_study_report(result: StudyResult, path: Path, target: Path, metrics: Sequence[str] = ()) -> None:
    """Writes the page on the study in `path` to the file `target`. `metrics` are the curves to draw."""
    import jinja2

    with damage_explained([path], jinja2.UndefinedError):
        name, best = result["metric"].removeprefix("-"), result["best"]
        ranked = [result["trials"][number] for number in result["ranking"]]
        shown, winner = ranked[:_MAX_CURVES], best["trial"] if best else None
        charts = [
            *_training_curves(shown, path, winner, metrics),
            chart(
                f"{name} at each rung",
                "steps",
                _lines({each["number"]: each["rungs"] for each in shown}, shown, winner),
            ),
            *(_schedules(shown, winner) if result["scheduler"] == "pbt" else [_best_so_far(result)]),
        ]
        page = load_template("study.html").generate(
            name=path.resolve().name,
            result=result,
            metric=name,
            counts=counts_sentence(result),
            verdict=winner_sentence(best, name) if best else None,
            trials=ranked,
            charts=list(filter(None, charts)),
            format_point=format_point,
            format_value=format_value,
        )
        write_atomically(target, (text.encode(errors="backslashreplace") for text in page))


def _lines(points: Mapping[int, Sequence[Any]], trials: Sequence[TrialResult], winner: int | None) -> list[Line]:
    """A faint line for each trial in the colour of its status, and the winner's on top."""
    lines, labelled = [], set()
    for trial in sorted(trials, key=lambda trial: trial["number"] == winner):
        own, status = [(x, y) for x, y in points.get(trial["number"], ()) if y is not None], trial["status"]
        if trial["number"] == winner:
            lines.append(Line(own, _WINNER, label=f"trial {winner}, the winner"))
        elif own:
            style = "faint" if len(own) > 1 else "faint dot"
            lines.append(Line(own, _COLOURS.get(status, _OTHER), style, "" if status in labelled else status))
            labelled.add(status)
    return lines


def _training_curves(
    trials: Sequence[TrialResult], path: Path, winner: int | None, metrics: Sequence[str]
) -> Iterator[Chart | None]:
    names, curves = metrics or ["episode_return"], {}
    for trial in trials:
        if (folder := RunFolder(path / Path(trial["out"]).name)).metrics.exists():
            group = RunGroup("", {folder.path: range(0)}, 0)
            curves[trial["number"]] = group, read_curves(group, points_per_line(2 * len(trials)), names)
    require_metrics(metrics, list(curves.values()))
    for name in names:
        points = {n: [point[:2] for point in own[name].points] for n, (_, own) in curves.items() if name in own}
        yield chart(f"{name} of each trial", "steps", _lines(points, trials, winner))


def _best_so_far(result: StudyResult) -> Chart | None:
    better = min if result["metric"].startswith("-") else max
    finished = (each for each in result["trials"] if each["status"] == "finished")
    dots = [(float(each["number"]), each["score"]) for each in finished if each["score"] is not None]
    best = zip((number for number, _ in dots), itertools.accumulate((score for _, score in dots), better), strict=True)
    end = len(result["trials"]) - 1
    lines = [*(Line([dot], 0, "dot") for dot in dots), Line(_stairs(list(best), end), 0, label="best so far")]
    if winner := result["best"]:
        lines.append(
            Line([(0, winner["score"]), (end, winner["score"])], _WINNER, "dashed", "the winner on fresh seeds")
        )
    return chart("scores of the finished trials", "trial", lines)


def _schedules(trials: Sequence[TrialResult], winner: int | None) -> Iterator[Chart | None]:
    """Under PBT, the values that each member's weights were trained with."""
    keys = (key for each in trials for key, value in each["schedules"].items() if is_schedule(value))
    for key in (key for key in dict.fromkeys(keys) if key in trials[0]["settings"]):
        points = {}
        for trial in trials:
            value = trial["schedules"].get(key, trial["settings"][key])
            own = parse_schedule(value).points if is_schedule(value) else [Point(0, value)]
            points[trial["number"]] = _stairs([(point.step or 0, point.value) for point in own], trial["steps"])
        yield chart(key, "steps", _lines(points, trials, winner))


def _stairs(points: Sequence[tuple[float, float]], end: float) -> list[tuple[float, float]]:
    """A line that keeps each value until the next."""
    ends = [*(x for x, _ in points[1:]), end]
    return [corner for (x, y), until in zip(points, ends, strict=False) for corner in ((x, y), (until, y))]
