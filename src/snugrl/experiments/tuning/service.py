"""A study's worker, which is the parent of one run after another, and keeps its trainer process between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from snugrl.experiments.sweeps.service import RunService
from snugrl.runtime.supervisor.kept_trainer import KeptTrainer
from snugrl.system.affinity import pinned_to_cores
from snugrl.system.heartbeat import Heartbeat


@dataclass(frozen=True)
class TrialService:
    """Runs share a worker only if their services are equal."""

    cores: int
    envs: str
    """A digest of what builds the run's envs. A library that has made one env may hold state for the next."""
    keeps_trainer: bool

    @contextmanager
    def open(self, beat: Heartbeat, shared_memory: object) -> Iterator[_Trainer]:
        # For the worker's whole life, since a kept trainer stays on the cores that it started on.
        with pinned_to_cores(self.cores), closing(KeptTrainer()) as kept:
            yield _Trainer(kept if self.keeps_trainer else None)


@dataclass(frozen=True)
class _Trainer:
    """An open `TrialService`."""

    kept: KeptTrainer | None

    def train(self, work: tuple[RunService, Mapping[str, Any]]) -> dict[str, Any]:
        run, changes = work
        run.redirect_output()
        return run.train(changes, self.kept)
