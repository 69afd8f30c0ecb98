"""Formats a study's trials and its winner as plain text."""

from __future__ import annotations

import json
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from snugrl.config.secrets import redact
from snugrl.runs.plan import pluralize
from snugrl.runs.report.text import format_score
from snugrl.runs.results import StudyResult, TrialResult, Winner

_SHOWN_TRIALS = 10


def format_value(value: Any) -> str:
    """A setting's value, with a float cut to four digits."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def format_point(point: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in redact(dict(point)).items())


def trial_table(trials: Sequence[TrialResult], metric: str) -> list[str]:
    """A line of headings, and one for each trial."""
    keys = list(trials[0]["settings"]) if trials else []
    rows = [["trial", "status", "steps", metric, *(key.removeprefix("algo.") for key in keys)]]
    for trial in trials:
        score = "" if trial["score"] is None else format_score(trial["score"])
        values = (repr(format_value(trial["settings"][key]))[1:-1] for key in keys)
        rows.append([str(trial["number"]), trial["status"], f"{trial['steps']:,}", score, *values])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]


def winner_sentence(best: Winner, metric: str) -> str:
    low, high = map(format_score, best["interval"])
    cut = " Some evaluation episodes were cut short: raise eval.max_steps." if best["eval_cut"] else ""
    return (
        f"Trial {best['trial']} wins. On {len(best['seeds'])} fresh seeds its {metric} is "
        f"{format_score(best['score'])} (95% interval {low} to {high}).{cut}"
    )


def counts_sentence(result: StudyResult) -> str:
    counts = Counter(trial["status"] for trial in result["trials"])
    listed = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    return f"{pluralize(len(result['trials']), 'trial')} in {result['total_steps']:,} steps{listed and ': '}{listed}."


def study_text(result: StudyResult) -> str:
    metric, trials = result["metric"].removeprefix("-"), result["trials"]
    lines = [f"{counts_sentence(result)} The best, by scores that are partly luck:"]
    lines += (f"  {line}" for line in trial_table([trials[n] for n in result["ranking"][:_SHOWN_TRIALS]], metric))
    if best := result["best"]:
        lines += [winner_sentence(best, metric), f"  settings    {format_point(best['settings'])}"]
        lines += [f"  run folder  {best['out']}", f"  report      {Path(result['out'], 'report.html')}"]
        lines.append(f"To train it again: {shlex.join(['snugrl', 'train', '--config', best['config']])}")
    return "\n".join(lines)
