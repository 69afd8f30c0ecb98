"""Shows a run's progress and messages on standard error: a live bar on a terminal, and plain lines elsewhere.

Messages are records of the logger "snugrl". Its level silences them, and a handler on it receives them in place of
standard error. The root logger's level and handlers change nothing until it has such a handler.
"""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

from snugrl.config.units import format_duration
from snugrl.runs import events
from snugrl.runs.pinning import unpin_paths
from snugrl.runs.report.text import escape_controls, progress_text
from snugrl.system.signals import silence_closed_streams

_LOGGER = logging.getLogger("snugrl")
_FIRST_LINE_SECONDS = 2.0
_LINE_SECONDS = 30.0
_LONG_EVALUATION_SECONDS = 20.0
_EVALUATION = "evaluating"


def _is_enabled(level: int) -> bool:
    """Like `isEnabledFor`, but an unset level means INFO and not the root logger's."""
    return not _LOGGER.disabled and level > _LOGGER.manager.disable and level >= (_LOGGER.level or logging.INFO)


@contextmanager
def _ignore_closed_stream() -> Iterator[None]:
    """A closed pipe or terminal does not end the run."""
    try:
        yield
    except OSError:
        silence_closed_streams()


class Display:
    """The writer of progress and messages. Leaving its `with` block clears the bar."""

    def __init__(self) -> None:
        self._console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, force_jupyter=False)
        # Notebooks and CI jobs set FORCE_COLOR, which rich takes for a terminal, but they cannot move a cursor.
        self._live = self._console.file.isatty() and self._console.is_terminal and not self._console.is_dumb_terminal
        self._bar: Progress | None = None
        self._table: Live | None = None
        self._tasks: dict[str, TaskID] = {}
        self._last_line_time: dict[str, float] = {}
        self._line_interval = _FIRST_LINE_SECONDS
        self._evaluation_due: float | None = None
        """The seconds into the current evaluation at which its next line is due."""

    def __enter__(self) -> Display:
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()
        silence_closed_streams()

    def say(self, text: str, level: int = logging.INFO) -> None:
        """Logs a message."""
        if not _is_enabled(level):
            return
        record = _LOGGER.makeRecord(_LOGGER.name, level, __file__, 0, escape_controls(unpin_paths(text)), (), None)
        if _LOGGER.handlers:
            _LOGGER.handle(record)
        elif _LOGGER.filter(record):
            self.pass_on(record.getMessage())

    def warn(self, text: str) -> None:
        """Logs a finding or a restart."""
        self.say(text, logging.WARNING)

    def pass_on(self, text: str) -> None:
        """Writes a line to standard error as it is, above the bar."""
        with _ignore_closed_stream():
            if self._bar or self._table:
                self._console.out(text, highlight=False)
            else:
                print(text, file=sys.stderr, flush=True)

    def show(self, event: events.Event) -> None:
        """Shows an event, if it is meant for the user."""
        match event:
            case events.Progress():
                self.progress(event)
            case events.Evaluating():
                self.evaluating(event)
            case events.Output(text):
                self.pass_on(text)
            case events.Note(message):
                self.say(message)
            case events.Restarted(fault):
                self.warn(fault["message"])
            case events.Found(found):
                self.warn(f"{found['kind']}: {found['message']}")

    def progress(self, progress: events.Progress, label: str = "") -> None:
        """Shows a seed's progress. Each seed, or each `label`, has a bar of its own."""
        label, now = escape_controls(label) or f"seed {progress.seed}", time.monotonic()
        text = f"{progress.step:,}/{progress.steps:,}  {progress_text(progress)}"
        if self._evaluation_due is not None:
            self._evaluation_due = None
            self.drop(_EVALUATION)
        if progress.phase == "finished":
            self.drop(label)
        elif self._live:
            self._draw(label, text, progress.step, progress.steps)
            return
        elif now - self._last_line_time.setdefault(label, now) < self._line_interval:
            return
        # Lines thin out as the run goes on, so that a night's log stays readable.
        self._last_line_time[label], self._line_interval = now, min(2 * self._line_interval, _LINE_SECONDS)
        self.say(f"{label}  {text}")

    def evaluating(self, progress: events.Evaluating) -> None:
        seconds, seed = progress.time, progress.seed
        text = f"{progress.steps:,} steps in {format_duration(seconds)}"
        if seconds > _LONG_EVALUATION_SECONDS:
            text += ". Ctrl-C loses no training, and eval.max_steps=N cuts episodes short"
        self._evaluation_due = self._evaluation_due or _FIRST_LINE_SECONDS
        if self._live:
            self._draw(_EVALUATION, text, 0, None)
        elif seconds >= self._evaluation_due:
            self._evaluation_due = seconds + min(seconds, _LINE_SECONDS)
            self.say(f"{'' if seed is None else f'seed {seed}  '}{_EVALUATION}  {text}")

    def table(self, lines: Callable[[int], Sequence[str]]) -> None:
        """On a terminal, shows a table in place of the last. `lines` gives it, in at most so many lines."""
        if not self._live or not _is_enabled(logging.INFO):
            return
        shown = "\n".join(map(escape_controls, lines(self._console.height - 2)))
        with _ignore_closed_stream():
            if self._table is None:
                self._table = Live(
                    console=self._console,
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._table.start()
            self._table.update(Text(shown, no_wrap=True, overflow="ellipsis"), refresh=True)

    def drop(self, label: str) -> None:
        """Removes a bar."""
        task = self._tasks.pop(escape_controls(label), None)
        if self._bar and task is not None:
            self._bar.remove_task(task)
        if not self._tasks:
            self._clear()

    def _draw(self, label: str, text: str, done: int, total: int | None) -> None:
        if not _is_enabled(logging.INFO):
            return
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
            with _ignore_closed_stream():
                self._bar.start()
        with _ignore_closed_stream():
            if label not in self._tasks:
                self._tasks[label] = self._bar.add_task(text, total=total, completed=done, label=label)
            self._bar.update(self._tasks[label], description=text, completed=done, refresh=True)

    def _clear(self) -> None:
        if shown := self._bar or self._table:
            with _ignore_closed_stream():
                shown.stop()
        self._bar = self._table = None
