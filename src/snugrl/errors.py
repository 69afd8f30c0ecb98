"""The errors that snugrl raises, each with the exit status that the command line gives it."""

from __future__ import annotations

from typing import Any


class SnugError(Exception):
    """Base of every snugrl error. The message says what happened, where, and what to change."""

    exit_code = 4
    status = "failed"

    def __init__(self, message: str, *, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.details: dict[str, Any] = details or {}
        """What `--json` prints beside the message: the plan of a refused run, the summary of a failed one."""


class InputError(SnugError):
    """A setting, a file or an env is wrong."""

    exit_code = 2


class RefusedError(SnugError):
    """This machine cannot give what was asked."""

    exit_code = 3
    status = "refused"


class RunError(SnugError):
    """The run failed after it had started. Its last checkpoint is intact."""
