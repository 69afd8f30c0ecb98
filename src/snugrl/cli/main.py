"""Runs a command, and turns however it ends into output and an exit status."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import typer

from snugrl.cli.app import CommandResult, app
from snugrl.errors import InputError, RunError, SnugError, StoppedError


def main() -> None:
    sys.exit(run(sys.argv[1:] or ["--help"]))


def run(arguments: list[str]) -> int:
    """Runs a command line in this process, and gives its exit status."""
    flags = set(arguments[: arguments.index("--")] if "--" in arguments else arguments)
    as_json, debug = "--json" in flags, "--debug" in flags
    try:
        with _output_to_stderr(as_json and not {"-h", "--help"} & flags):
            result = app(arguments, prog_name="snugrl", standalone_mode=False)
        if result == 128 + signal.SIGINT:  # Typer's answer to Ctrl-C.
            raise KeyboardInterrupt
    except (Exception, KeyboardInterrupt) as raised:
        error = _as_snug_error(raised)
        if debug:
            print(error.trace or "".join(traceback.format_exception(raised)), file=sys.stderr)
        _print(str(error), sys.stderr)
        if as_json:
            _print_json({**error.details, "status": error.status, "error": str(error), "code": error.code})
        return error.exit_code
    if isinstance(result, CommandResult):
        _print(result.text, sys.stderr if as_json or result.exit_code is not None else sys.stdout)
        if as_json:
            _print_json(result.data)
        return result.exit_code or 0
    return 0


def _as_snug_error(error: BaseException) -> SnugError:
    if isinstance(error, SnugError):
        return error
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        return StoppedError("Stopped.", signal=signal.SIGINT)
    if hasattr(error, "format_message"):  # The usage errors of Click, or of the copy inside newer Typers.
        return InputError(f"{error.format_message()} See `snugrl --help`.", code="invalid_usage")
    message = f"snugrl raised {type(error).__name__}: {error}\nAdd --debug for the traceback."
    return RunError(message, code="internal_error")


def _print(text: str, stream: Any) -> None:
    from snugrl.runs.report.text import escape_controls

    with suppress(OSError):
        print(
            escape_controls(text).encode(stream.encoding, "backslashreplace").decode(stream.encoding),
            file=stream,
            flush=True,
        )


def _print_json(data: Mapping[str, Any]) -> None:
    from snugrl.system.files import to_json

    _print(to_json(data), sys.stdout)


@contextmanager
def _output_to_stderr(active: bool) -> Iterator[None]:
    """With supervise=false an env prints in this process, perhaps from C, and must not spoil the JSON."""
    if not active:
        yield
        return
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        import ctypes

        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
