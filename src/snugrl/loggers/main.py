"""A logger's process: hands it each row of metrics once, however often the run or the logger has started again."""

from __future__ import annotations

import hashlib
import json
import os
import select
import sys
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from snugrl.envs.user_code import user_traceback
from snugrl.errors import SnugError
from snugrl.files import FORMAT, read_json
from snugrl.heartbeat import LOGGER
from snugrl.loggers.job import READY, RETIRED, LoggerJob
from snugrl.loggers.sinks import open_sink
from snugrl.processes.process import Arrival
from snugrl.runs.folder import RunFolder
from snugrl.stopping import StopRequests

_POLL_SECONDS = 0.2
_EXIT_SECONDS = 5.0


class Tail:
    """The rows that a log has gained. A restart replaces the file, which is then read from its start."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def rows(self) -> Iterator[dict[str, Any]]:
        if not self._path.exists():
            return
        if self._file is None or not os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
            self._file = self._path.open("rb")
        while (line := self._file.readline()).endswith(b"\n"):
            yield json.loads(line)
        self._file.seek(-len(line), os.SEEK_CUR)


class Bookmark:
    """The last step of each seed that a logger has been given, and its id for the run."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self._path = folder.loggers / f"{hashlib.sha256(name.encode()).hexdigest()[:12] if ':' in name else name}.json"
        self._data: dict[str, Any] = {"format": FORMAT, "id": uuid.uuid4().hex[:12], "steps": {}}
        # It is written too often to be synced, so a power cut may leave it empty. All rows are then sent again.
        if self._path.exists() and self._path.stat().st_size:
            self._data = read_json(self._path)
        self.run_id: str = self._data["id"]
        self._save()

    def is_new(self, row: dict[str, Any]) -> bool:
        """Marks it before it is handed over, so that a row which breaks the logger does so only once."""
        if row["step"] <= self._data["steps"].get(seed := str(row["seed"]), -1):
            return False
        self._data["steps"][seed] = row["step"]
        self._save()
        return True

    def _save(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        (side := self._path.with_suffix(".partial")).write_text(json.dumps(self._data))
        side.replace(self._path)


def _follow(job: LoggerJob, arrival: Arrival) -> None:
    folder, beat, (ending, reports) = RunFolder(job.folder), arrival.beat, arrival.descriptors
    bookmark, tail, last = Bookmark(folder, job.name), Tail(folder.metrics), False
    beat.enter(LOGGER, 0)
    sink = open_sink(job.name, folder, job.settings, job.code, bookmark.run_id)
    beat.leave()
    os.write(reports, READY.encode())
    while not last and not arrival.orders.retiring:
        last = bool(select.select([ending], [], [], _POLL_SECONDS)[0])
        for row in filter(bookmark.is_new, tail.rows()):
            beat.enter(LOGGER, 0)
            sink(row)
            beat.leave()
            if arrival.orders.retiring:
                break
    beat.enter(LOGGER, 1)
    getattr(sink, "close", list)()


def main() -> None:
    arrival = Arrival()
    # Schedulers signal every process of a job, and the last rows are still to come.
    with StopRequests().listening():
        try:
            _follow(arrival.job(), arrival)
            status = RETIRED * arrival.orders.retiring
        except (Exception, SystemExit) as error:
            text = str(error) if isinstance(error, SnugError) else user_traceback(error)
            os.write(arrival.descriptors[1], text[-8000:].encode(errors="replace"))
            status = 1
    # Its files are flushed and its exit handlers run, but a thread that it has left must not keep it.
    (last_resort := threading.Timer(_EXIT_SECONDS, os._exit, [status])).daemon = True
    last_resort.start()
    sys.exit(status)


if __name__ == "__main__":
    main()
