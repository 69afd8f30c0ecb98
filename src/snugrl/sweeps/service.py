"""A sweep's worker, which is the parent of one run."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugrl.api import commands
from snugrl.errors import SnugError
from snugrl.heartbeat import Heartbeat


@dataclass(frozen=True)
class RunService:
    folder: Path

    def open(self, beat: Heartbeat, shown: object) -> nullcontext[RunService]:
        with (self.folder / "log.txt").open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        return nullcontext(self)

    def plan(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return _outcome(lambda: commands.plan_stored(self.folder, changes))

    def train(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return _outcome(lambda: commands.resume(self.folder, changes, None, None))


def failed(error: SnugError) -> dict[str, Any]:
    return {**error.details, "status": error.status, "error": str(error), "exit_code": error.exit_code}


def _outcome(command: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What `--json` would print."""
    try:
        return command()
    except SnugError as error:
        print(error)
        return failed(error)
