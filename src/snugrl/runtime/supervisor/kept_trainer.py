"""Keeps a trainer process between the jobs of a search, which saves each the seconds that importing JAX takes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import psutil

from snugrl.runtime.supervisor.trainer_process import TrainerProcess

_MAX_GROWTH = 1.25


class KeptTrainer:
    """A place for one idle trainer. It is kept only while its jobs leave no process behind, and it does not grow."""

    def __init__(self) -> None:
        self._trainer: TrainerProcess | None = None
        self._environment: Mapping[str, str] = {}
        self._first = (0, 0)
        """A trainer's pid, and its size after its first job."""

    def take(self, environment: Mapping[str, str]) -> TrainerProcess | None:
        """The trainer, if there is one that was started with these variables."""
        if environment != self._environment:
            self.close()
        trainer, self._trainer = self._trainer, None
        return trainer

    def keep(self, trainer: TrainerProcess, environment: Mapping[str, str]) -> bool:
        """Takes over a trainer whose job has gone well, unless it should end."""
        pid = trainer.process.pid
        with suppress(psutil.Error):
            size = psutil.Process(pid).memory_info().rss
            if self._first[0] != pid:
                self._first = pid, size
            if size <= _MAX_GROWTH * self._first[1] and trainer.process.is_alone():
                self._trainer, self._environment = trainer, environment
        return self._trainer is trainer

    def close(self) -> None:
        if trainer := self._trainer:
            self._trainer = None
            with trainer:
                for _ in trainer.wait_for_exit():
                    pass
