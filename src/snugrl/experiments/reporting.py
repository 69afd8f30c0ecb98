"""The work of `snugrl report`: finds the runs, and writes them in the format of the file's suffix."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from snugrl.errors import InputError, needs_extra
from snugrl.experiments.discovery import find_folders, is_run
from snugrl.experiments.grouping import group_runs
from snugrl.experiments.tuning.record import StudyRecord
from snugrl.experiments.tuning.stored import stored_result
from snugrl.runs.folder import RunFolder
from snugrl.runs.report.csv_table import csv_table
from snugrl.runs.report.curves import GroupCurves, RunGroup, damage_explained, read_curves, require_metrics
from snugrl.runs.report.latex_table import latex_table
from snugrl.runs.report.page import write_report
from snugrl.runs.report.study_page import write_study_report
from snugrl.system.files import write_atomically

_PAGES, _FIGURES = ("", ".html", ".htm"), (".png", ".svg", ".pdf")
# Unlike the page's, this is fixed, so that a group's numbers do not depend on what else is in the report.
_MAX_POINTS = 500
_MAX_LINES_DRAWN = 100


def report(paths: Sequence[Path], out: Path | None, metrics: Sequence[str] = ()) -> Path:
    """Writes `out`, and gives its path. A folder of runs, such as a sweep's, stands for those in it."""
    if not paths:
        raise InputError("A report needs a run. Give the folder of one, or of a sweep.", code="invalid_argument")
    target = out or (RunFolder(paths[0]).report if len(paths) == 1 else Path("report.html"))
    suffix, metrics = target.suffix.lower(), list(dict.fromkeys(metrics))
    if suffix not in (*_PAGES, ".csv", ".tex", *_FIGURES):
        message = f"{target} ends in {target.suffix}. Give --out a .html, .csv, .tex, .png, .svg or .pdf file."
        raise InputError(message, code="bad_output_file")
    if suffix in _FIGURES and importlib.util.find_spec("matplotlib") is None:
        raise InputError(needs_extra(f"A {suffix} figure", "plots"), code="missing_extra")
    if target.is_dir():
        raise InputError(f"{target} is a folder. Give --out a file, such as report.html.", code="bad_output_file")
    try:
        if suffix in _PAGES and len(paths) == 1 and StudyRecord.exists_at(paths[0]):
            write_study_report(stored_result(paths[0]), paths[0], target, metrics)
        else:
            _write_runs(paths, target, metrics)
    except OSError as error:
        message = f"Cannot write {target}: {error.strerror}. Give another file with --out."
        raise InputError(message, code="bad_output_file") from None
    return target


def _write_runs(paths: Sequence[Path], target: Path, metrics: Sequence[str]) -> None:
    # A run that is reached twice counts once.
    origins = dict({run.resolve(): (run, origin) for path in paths for run, origin in _runs_in(path, path)}.values())
    groups = group_runs({run: origin for run, origin in origins.items() if not _is_watched(run)})
    if (suffix := target.suffix.lower()) in _PAGES:
        write_report(list(origins), target, groups, metrics)
    else:
        with damage_explained(paths):
            write_atomically(target, _content(groups, metrics, suffix))


def _runs_in(path: Path, origin: Path) -> Iterator[tuple[Path, Path]]:
    """Each run with its origin. A folder that holds none is given as one, so that reading it says what is wrong."""
    inside = [] if is_run(path) else find_folders(path)
    if not inside:
        yield path, origin
    for each in inside:
        yield from _runs_in(each, each.parent)


def _is_watched(path: Path) -> bool:
    """Whether `snugrl watch` wrote the folder, which then has no settings and no metrics."""
    return not is_run(path) and RunFolder(path).usage.is_file()


def _content(groups: Sequence[RunGroup], metrics: Sequence[str], suffix: str) -> Iterable[bytes]:
    if suffix in _FIGURES and len(groups) > _MAX_LINES_DRAWN:
        message = f"A figure takes {_MAX_LINES_DRAWN} lines, and this has {len(groups):,}. Give fewer runs, or a .csv."
        raise InputError(message, code="invalid_argument")
    curves = [
        (group, read_curves(group, _MAX_POINTS, metrics or ("eval_return", "episode_return"))) for group in groups
    ]
    metrics = metrics or [_default_metric(curves, final=suffix == ".tex")]
    require_metrics(metrics, curves)
    if suffix in _FIGURES:
        from snugrl.runs.report.figure import figure

        return [figure(curves, metrics, suffix[1:])]
    return (csv_table if suffix == ".csv" else latex_table)(curves, metrics)


def _default_metric(curves: GroupCurves, *, final: bool) -> str:
    """The evaluation's return, unless that would leave a table with no score or a group with no line."""
    points = [len(own["eval_return"].points) if "eval_return" in own else 0 for _, own in curves if own]
    return "eval_return" if (any(points) if final else min(points, default=0) > 1) else "episode_return"
