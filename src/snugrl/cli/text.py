"""Formats the results of `ls`, `settings` and `play` as plain text."""

from __future__ import annotations

import shutil
import statistics
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from snugrl.algorithms.registry import ALGORITHMS
from snugrl.runs.plan import pluralize
from snugrl.runs.report.text import format_score

if TYPE_CHECKING:
    from snugrl.algorithms.catalog import SettingsResult
    from snugrl.experiments.listing import Listed
    from snugrl.experiments.play.command import PlayResult

_MAX_WIDTH = 120


def listing_text(folder: Path, entries: Sequence[Listed]) -> str:
    if not entries:
        return f"There are no runs in {folder}."
    rows = [("folder", "kind", "status", "algorithm", "env", "steps", "eval return")]
    for entry in entries:
        steps = "" if entry["steps"] is None else f"{entry['steps']:,}"
        score = "" if entry["eval_return"] is None else format_score(entry["eval_return"])
        score += " (cut short)" if entry["eval_cut"] else ""
        rows.append(
            (entry["out"], entry["kind"], entry["status"], entry["algo"] or "", entry["env"] or "", steps, score)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<<<<>>", widths, strict=True))
    errors = [f"Damaged: {entry['error']}" for entry in entries if entry["error"]]
    return "\n".join([*(layout.format(*row).rstrip() for row in rows), *errors])


def settings_text(result: SettingsResult, algo: str | None) -> str:
    width, lines = min(shutil.get_terminal_size().columns, _MAX_WIDTH), []
    for entry in result["settings"]:
        default = entry["default"]
        notes = {None: ["required"], "varies": ["the default varies by algorithm"]}.get(default, [])
        heading = entry["key"] if notes else f"{entry['key']}={default}"
        if not algo and len(entry["algorithms"]) < len(ALGORITHMS):
            notes.append(f"for {', '.join(entry['algorithms'])}")
        elsewhere = f" Elsewhere: {', '.join(entry['synonyms'])}." if entry["synonyms"] else ""
        lines.append(f"{heading}  ({'; '.join(notes)})" if notes else heading)
        lines += textwrap.wrap(entry["description"] + elsewhere, width, initial_indent="    ", subsequent_indent="    ")
    if lines:
        lines += ["", "A run adapts these defaults to its env and budget. `snugrl plan` shows how."]
    return "\n".join([result["advice"], *lines] if result["advice"] else lines or ["No setting matches."])


def play_text(result: PlayResult) -> str:
    if not (returns := result["returns"]):
        return "No episode was played to its end."
    policy = f"The policy is that of seed {result['seed']} at step {result['step']:,}."
    return f"Mean return {format_score(statistics.fmean(returns))} over {pluralize(len(returns), 'episode')}. {policy}"
