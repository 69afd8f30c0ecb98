"""The logger process: gives the logger each row of metrics once, however often either side restarts."""

from __future__ import annotations

import os
import select
import sys
import threading

from snugrl.envs.tracebacks import user_traceback
from snugrl.errors import SnugError
from snugrl.runs.folder import RunFolder
from snugrl.runs.loggers.sinks import READY, RETIRED, LoggerJob
from snugrl.runs.loggers.tail import POLL_SECONDS, LoggerCursor, Tail
from snugrl.runtime.processes.process import ChildContext
from snugrl.system.heartbeat import LOGGER
from snugrl.system.signals import StopRequests

_EXIT_SECONDS = 5.0


def _follow(job: LoggerJob, child: ChildContext) -> None:
    folder, beat, (end_pipe, report_file) = RunFolder(job.folder), child.beat, child.descriptors
    cursor, tail, last = LoggerCursor(folder, job.name), Tail(folder.metrics), False
    beat.enter(LOGGER, 0)
    sink = job.open_sink(cursor.run_id)
    beat.leave()
    os.write(report_file, READY.encode())
    while not last and not child.control.exit_requested:
        last = bool(select.select([end_pipe], [], [], POLL_SECONDS)[0])
        for row in filter(cursor.is_new, tail.rows()):
            beat.enter(LOGGER, 0)
            sink(row)
            beat.leave()
            if child.control.exit_requested:
                break
    beat.enter(LOGGER, 1)
    getattr(sink, "close", list)()


def main() -> None:
    child, stop = ChildContext(), StopRequests()
    # Schedulers signal every process of a job, and the last rows are still to come.
    with stop.listening(), stop.guarded():
        try:
            _follow(child.job(), child)
            status = RETIRED if child.control.exit_requested else 0
        except (Exception, SystemExit) as error:
            text = str(error) if isinstance(error, SnugError) else user_traceback(error)
            os.write(child.descriptors[1], text[-8000:].encode(errors="replace"))
            status = 1
    # Its files are flushed and its exit handlers run, but a thread left running must not keep it alive.
    (last_resort := threading.Timer(_EXIT_SECONDS, os._exit, [status])).daemon = True
    last_resort.start()
    sys.exit(status)


if __name__ == "__main__":
    main()
