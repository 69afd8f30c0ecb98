"""The errors that snugrl raises, each with the exit status that the command line gives it."""

from __future__ import annotations

from typing import Any


def needs_extra(what: str, extra: str) -> str:
    return f'{what} needs the {extra} extra. Install snugrl again with it. From a checkout: pip install ".[{extra}]"'


def finding(kind: str, source: str, message: str, **more: Any) -> dict[str, Any]:
    """A row of `findings`: what went wrong, in whose code, and in words."""
    return {"kind": kind, "source": source, "message": message, **more}


class SnugError(Exception):
    """Base of every snugrl error. The message says what happened, where, and what to change."""

    exit_code = 4
    status = "failed"
    details: dict[str, Any]
    """What `--json` prints beside the message: the plan of a refused run, the summary of a failed one."""
    trace = ""
    """The traceback in the trainer's process, if the error came from there."""

    def __init__(self, message: str, *, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.details = details or {}


class InputError(SnugError):
    """A setting, a file or an env is wrong."""

    exit_code = 2


class RefusedError(SnugError):
    """This machine cannot give what was asked."""

    exit_code = 3
    status = "refused"


class RunError(SnugError):
    """The run failed after it had started. Its last checkpoint is intact."""


class FaultError(RunError):
    """Private: a RunError that is also recorded as a finding."""

    def __init__(
        self, message: str, *, kind: str, source: str, retry: bool = False, details: dict[str, Any] | None = None
    ) -> None:
        super().__init__(message, details=details)
        self.kind, self.source = kind, source
        self.retry = retry
        """Whether a fresh trainer could get past it."""

    def as_finding(self, then: str = "") -> dict[str, Any]:
        return finding(self.kind, self.source, f"{self}{then}")


class StoppedError(SnugError):
    """Private: a signal ended the job. Python callers get the signal's usual effect instead."""

    status = "interrupted"

    def __init__(self, message: str, *, signal: int, details: dict[str, Any] | None = None) -> None:
        super().__init__(message, details=details)
        self.signal, self.exit_code = signal, 128 + signal
