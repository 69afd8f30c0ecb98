"""The trainer process: reads one job, runs it, and reports to its parent as lines of JSON."""

from __future__ import annotations

import faulthandler
import json
import os
import pickle
import sys
import traceback
import warnings
from typing import Any

from snugrl.errors import FaultError, SnugError
from snugrl.heartbeat import STACK_SIGNAL, Heartbeat
from snugrl.stopping import StopRequests


def main() -> None:
    job_file, events_file, beat_file, stack_file = map(int, sys.argv[1:])
    stop = StopRequests()
    # JAX warns of every fork, but only a child that uses JAX can hang, and the deadline reports that.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
    # These write from C, so they work while an env holds the GIL.
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stack_file, all_threads=False)
    os.set_inheritable(events_file, False)

    with stop.listening(), os.fdopen(events_file, "w", buffering=1) as events, os.fdopen(job_file, "rb") as source:

        def emit(event: str, data: dict[str, Any]) -> None:
            events.write(json.dumps([event, data]) + "\n")

        try:
            from snugrl.trainer.job import Link

            job, sys.path[:] = pickle.load(source)
            result = job.run(Link(emit, Heartbeat(beat_file), lambda: bool(stop.signals)))
        except Exception as error:
            emit("error", _described(error))
        else:
            emit("result", {"result": result, "signal": next(iter(stop.signals), None)})


def _described(error: Exception) -> dict[str, Any]:
    trace = "".join(traceback.format_exception(error))
    if not isinstance(error, SnugError):
        error = unexpected(error)
    fault = (
        {"kind": error.kind, "source": error.source, "retry": error.retry} if isinstance(error, FaultError) else None
    )
    return {
        "exit_code": error.exit_code,
        "message": str(error),
        "details": error.details,
        "fault": fault,
        "trace": trace,
    }


def unexpected(error: Exception) -> FaultError:
    """An error of the system's, or of snugrl's own, in a few lines."""
    if isinstance(error, OSError):
        message = f"{error}.\nThe last checkpoint is intact. If the disk is full, free some space and resume the run."
        return FaultError(message, kind="crash", source="logger")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = f"The trainer raised {type(error).__name__} at {frame.filename}:{frame.lineno}: {str(error)[:600]}"
    return FaultError(f"{message}\nAdd --debug for the traceback.", kind="crash", source="learner", retry=True)


if __name__ == "__main__":
    main()
