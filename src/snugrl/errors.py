"""The errors that snugrl raises, each with the exit status that the command line gives it."""

from __future__ import annotations

from typing import Any, TypedDict, Unpack


def needs_extra(what: str, extra: str) -> str:
    return f'{what} needs the {extra} extra. Install snugrl again with it. From a checkout: pip install ".[{extra}]"'


class FindingDetails(TypedDict, total=False):
    """What only some findings have."""

    time: float
    restarted: bool
    planned: bool
    """Whether the restart was made ahead of a leak's limit, and so is not counted against `max_restarts`."""
    pid: int
    bytes_per_second: float
    seconds_left: float
    line: str | None


class Finding(FindingDetails):
    """A row of `findings`: what went wrong, in whose code, and in words."""

    kind: str
    source: str
    message: str


def finding(kind: str, source: str, message: str, **details: Unpack[FindingDetails]) -> Finding:
    return {"kind": kind, "source": source, "message": message, **details}


class SnugError(Exception):
    """The base of every snugrl error.

    Args:
        message: What happened, where, and what to change.
        code: A stable name for the cause.
        details: What `--json` prints beside the message.
    """

    exit_code = 4
    status = "failed"
    code = "failed"
    """A stable name for the cause, such as `unknown_setting`. Match this in programs: messages may be reworded."""
    details: dict[str, Any]
    """What `--json` prints beside the message: the plan of a refused run, the summary of a failed one."""
    trace = ""
    """The traceback in the trainer's process, if the error came from there."""

    def __init__(self, message: str, *, code: str | None = None, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.code, self.details = code or self.code, details or {}

    def _render_traceback_(self) -> list[str]:
        """What IPython and Jupyter show in place of a traceback. The message has any lines of the user's own code."""
        return f"{type(self).__name__}: {self}".splitlines()


class InputError(SnugError):
    """A setting, a file or an env is wrong."""

    exit_code = 2
    code = "invalid_input"


class RefusedError(SnugError):
    """This machine cannot give what was asked."""

    exit_code = 3
    status = code = "refused"


class RunError(SnugError):
    """The run failed after it had started. Its last checkpoint is intact."""


class FaultError(RunError):
    """A RunError that is also recorded as a finding. Its code is `SOURCE_KIND`, such as `env_hang`."""

    def __init__(
        self, message: str, *, kind: str, source: str, retry: bool = False, details: dict[str, Any] | None = None
    ) -> None:
        super().__init__(message, code=f"{source}_{kind}", details=details)
        self.kind, self.source = kind, source
        self.retry = retry
        """Whether a fresh trainer could get past it."""

    def as_finding(self, then: str = "") -> Finding:
        return finding(self.kind, self.source, f"{self}{then}")


class StoppedError(SnugError):
    """Private: a signal ended the job. Python callers get the signal's usual effect instead."""

    status = code = "interrupted"

    def __init__(self, message: str, *, signal: int, details: dict[str, Any] | None = None) -> None:
        super().__init__(message, details=details)
        self.signal, self.exit_code = signal, 128 + signal
