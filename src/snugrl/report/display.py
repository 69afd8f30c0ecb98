"""Shows a run as it goes, on standard error: a live bar on a terminal, and plain lines in a log or a notebook."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Column

from snugrl.report.text import plain, progress_text

_FIRST_LINE_SECONDS = 2.0
_LINE_SECONDS = 30.0


class Display:
    def __init__(self) -> None:
        self._console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, force_jupyter=False)
        # Notebooks and CI jobs set FORCE_COLOR, which rich takes for a terminal, but they cannot move a cursor.
        self._live = self._console.file.isatty() and self._console.is_terminal and not self._console.is_dumb_terminal
        self._bar: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._line_at: dict[str, float] = {}
        self._pause = _FIRST_LINE_SECONDS

    def __enter__(self) -> Display:
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()

    def say(self, text: str) -> None:
        self.pass_on(plain(text))

    def pass_on(self, text: str) -> None:
        """Writes a line as it is. A reader that has gone, such as a closed pipe, does not end the run."""
        with suppress(OSError):
            if self._bar:
                self._console.out(text, highlight=False)
            else:
                print(text, file=sys.stderr, flush=True)

    def progress(self, progress: dict[str, Any], label: str = "") -> None:
        """Each seed, or each `label`, has a bar of its own."""
        label, now = plain(label) or f"seed {progress['seed']}", time.monotonic()
        text = f"{progress['step']:,}/{progress['steps']:,}  {progress_text(progress)}"
        if progress["phase"] == "finished":
            self.drop(label)
        elif self._live:
            self._draw(label, text, progress)
            return
        elif now - self._line_at.setdefault(label, now) < self._pause:
            return
        # Lines thin out as the run goes on, so that a night's log stays readable.
        self._line_at[label], self._pause = now, min(2 * self._pause, _LINE_SECONDS)
        self.say(f"{label}  {text}")

    def drop(self, label: str) -> None:
        task = self._tasks.pop(plain(label), None)
        if self._bar and task is not None:
            self._bar.remove_task(task)
        if not self._tasks:
            self._clear()

    def _draw(self, label: str, text: str, progress: dict[str, Any]) -> None:
        if self._bar is None:
            self._bar = Progress(
                TextColumn("{task.fields[label]}", markup=False, table_column=Column(no_wrap=True)),
                BarColumn(bar_width=None, table_column=Column(ratio=1, min_width=6)),
                TimeRemainingColumn(compact=True),
                TextColumn("{task.description}", markup=False),
                console=self._console,
                auto_refresh=False,
                transient=True,
                expand=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.start()
        if label not in self._tasks:
            self._tasks[label] = self._bar.add_task(
                text, total=progress["steps"], completed=progress["step"], label=label
            )
        with suppress(OSError):
            self._bar.update(self._tasks[label], description=text, completed=progress["step"], refresh=True)

    def _clear(self) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.stop()
        self._bar = None
