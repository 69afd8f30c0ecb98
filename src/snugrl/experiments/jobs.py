"""The jobs that the parent gives a trainer process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugrl.config.references import UserCode
from snugrl.config.settings import EnvSettings, Settings
from snugrl.envs.user_code import load_class
from snugrl.resources.budget import Resources
from snugrl.runs.events import Link
from snugrl.runs.folder import RunFolder
from snugrl.runs.results import EvalResult, ExportResult, RecordResult

if TYPE_CHECKING:
    from snugrl.experiments.check import CheckResult


@dataclass(frozen=True)
class CheckJob:
    """Plays an env at random, for `snugrl check`."""

    settings: EnvSettings
    code: UserCode

    def run(self, link: Link) -> CheckResult:
        from snugrl.experiments.check import check

        return check(self.settings, self.code, link)


@dataclass(frozen=True)
class SettingsJob:
    """Has a user's algorithm complete each set of `given` settings. Its file imports JAX, which the parent may not."""

    settings: EnvSettings
    code: UserCode
    given: Sequence[Mapping[str, Any]]

    def run(self, link: Link) -> dict[str, Any]:
        from snugrl.algorithms.custom import complete_settings

        return {"added": [complete_settings(load_class(each["algo.name"], self.code), each) for each in self.given]}


@dataclass(frozen=True)
class PlanJob:
    """Plans a run, and gives the plan as plain data."""

    settings: Settings
    code: UserCode
    resources: Resources
    folder: Path | None = None
    """Of the run, if it has one already."""
    given: Sequence[str] = ()
    """As in `OpenRun`."""

    def import_modules(self) -> None:
        """A trainer process calls this first, with the garbage collector off."""
        import_module("snugrl.runtime.setup")

    def run(self, link: Link) -> dict[str, Any]:
        from snugrl.runtime.setup import Setup

        with closing(Setup(self.settings, self.code, self.resources, self.folder, link, self.given)) as setup:
            return setup.plan.as_dict()


@dataclass(frozen=True)
class TrainJob:
    """Brings this trainer's seeds to `settings.steps`. Starting, resuming and restarting are all this."""

    settings: Settings
    code: UserCode
    resources: Resources
    folder: Path
    given: Sequence[str]
    restarts: int
    """How many the run has left, for replacing workers."""
    leaked: int | None = None
    """The env calls that the trainer before had made, if its envs leaked."""
    sends_rows: bool = False
    """Whether the calling process has callbacks."""

    def import_modules(self) -> None:
        import_module("snugrl.runtime.setup")
        import_module("snugrl.experiments.trainer")

    def run(self, link: Link) -> bool:
        """Whether they have all finished. If not, they were stopped, and have checkpoints."""
        from snugrl.experiments.trainer import train
        from snugrl.runtime.setup import Setup

        resources, options = self.resources, (self.given, self.restarts)
        setup = Setup(self.settings, self.code, resources, self.folder, link, *options, sends_rows=self.sends_rows)
        with closing(setup):
            setup.leaked = self.leaked
            return train(setup)


@dataclass(frozen=True)
class EvalJob:
    """Scores a run's stored policies."""

    settings: Settings
    code: UserCode
    resources: Resources
    folder: Path
    seed: int | None
    step: int | str | None
    opponent: str | None = None
    video: Path | None = None
    entrants: Sequence[str] | None = None
    """The others in a cross-play."""

    def run(self, link: Link) -> EvalResult | None:
        from snugrl.experiments.evaluate import score_run
        from snugrl.resources.device import start_jax

        start_jax(self.resources)
        which = self.seed, self.step, self.opponent, self.video, self.entrants
        return score_run(RunFolder(self.folder), self.settings, self.code, link, *which)


@dataclass(frozen=True)
class RecordJob:
    """Writes a stored policy's episodes as a dataset."""

    settings: Settings
    code: UserCode
    resources: Resources
    folder: Path
    seed: int | None
    step: int | str | None
    out: str

    def run(self, link: Link) -> RecordResult | None:
        from snugrl.experiments.record import record_run
        from snugrl.resources.device import start_jax

        start_jax(self.resources)
        return record_run(RunFolder(self.folder), self.settings, self.code, link, self.seed, self.step, self.out)


@dataclass(frozen=True)
class ExportJob:
    """Writes a stored policy as ONNX."""

    settings: Settings
    folder: Path
    file: Path
    seed: int | None
    step: int | str | None
    player: Any
    policy: str | None = None

    def run(self, link: Link) -> ExportResult:
        from snugrl.runs.export.onnx import export

        return export(self.folder, self.file, self.seed, self.step, self.player, self.policy)
