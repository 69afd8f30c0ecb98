"""Makes the run folders of a study. Each appears atomically, so a study resumes after any kill."""

from __future__ import annotations

import shutil
import signal
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from snugrl.algorithms.resolve import given_keys, resolve
from snugrl.config.references import REGISTRATION, REGISTRY, UserCode
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.errors import InputError, StoppedError
from snugrl.experiments.commands import require_resumable, with_own_settings
from snugrl.experiments.sweeps.run_folders import drafting, remove
from snugrl.experiments.tuning.record import StudyRecord
from snugrl.runs.branching import apply_changes, branch_points, copy_past
from snugrl.runs.folder import RunFolder
from snugrl.runs.provenance import begin_run
from snugrl.runs.report.page import write_report
from snugrl.runs.summary import build_summary
from snugrl.runs.trust import Consent
from snugrl.system.files import as_lines, copy_file, read_json, read_rows, write_atomically, write_json
from snugrl.system.limits import inspect_machine


class TrialFolders:
    """The run folders inside a study's own, which must be locked. `code` is the study's, which the user trusts."""

    def __init__(self, record: StudyRecord, folder: RunFolder, code: UserCode, consent: Consent) -> None:
        self._record, self.root, self._code, self.consent = record, folder, code, consent
        self.registers_envs = bool({REGISTRATION, REGISTRY} & code.objects.keys())
        """Whether the caller's own Gymnasium ids travel with each run."""
        self._machine = inspect_machine(folder.location)

    def __getitem__(self, name: str) -> RunFolder:
        run = RunFolder(self.root.path / name)
        if link := next(
            filter(Path.is_symlink, (run.path, *(self.root.path / up for up in Path(name).parents[:-1]))), None
        ):
            message = f"{link} is a link, and a study writes only inside its own folder. Put the run there."
            raise InputError(message, code="link_in_folder")
        return run

    def settings(self, name: str) -> Settings:
        """A run's settings. Raises if it could not resume, as when it brings code that is not the user's."""
        return require_resumable(self[name], {}, self.consent, self.root.location)

    def create(self, name: str, config: Mapping[str, Any], seed: int) -> None:
        """Lays out a run with these dotted keys, unless it has trained. Raises InputError if they do not go together.

        One with no checkpoint is made anew, and so gets the code that the user may have mended since it failed.
        """
        if not self[name].has_checkpoints():
            settings = resolve(flat := self._with_own_settings(config) | {"seed": seed})
            settings = with_changes(settings, {"threads": settings.threads or self._record.threads})
            with drafting(self.root, self[name]) as draft:
                begin_run(draft, settings, self._code, self._machine, given=given_keys(flat))

    def _with_own_settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """For a user's algorithm this takes a process, which has the signals meanwhile."""
        while True:
            try:
                return with_own_settings([dict(config)], self._code)[0]
            except StoppedError as stopped:
                signal.raise_signal(stopped.signal)  # Now to the study, which has its trials checkpoint.

    def repeat(self, source: str, name: str, changes: Mapping[str, Any]) -> None:
        """Lays out a new run with the settings of `source`, unless it is there."""
        if not self[name].config.exists():
            settings = with_changes(self.settings(source), changes)
            with drafting(self.root, self[name]) as draft:
                begin_run(draft, settings, self._code, self._machine)

    def latest_step(self, name: str) -> int:
        """The step of the seed that has come furthest."""
        run = self[name]
        return max(run.checkpoints(seed).newest_manifest()["step"] for seed in run.read_settings().seed_list)

    def copy(self, source: str, name: str, changes: Mapping[str, Any]) -> None:
        """Replaces a run by a branch of `source`, from its latest checkpoint."""
        settings = with_changes(self.settings(source), changes)
        points, _ = branch_points(self[source], settings, None)
        origin = {"run": source, "steps": {str(seed): point.step for seed, point in points.items()}}
        with drafting(self.root, self[name]) as draft:
            copy_past(self[source], draft, points)
            apply_changes(draft, points, changes)
            begin_run(draft, settings, self._code, self._machine, branched_from=origin)

    def merge(self, parts: Sequence[str], name: str, **origin: Any) -> None:
        """Makes one run of finished runs that have one seed each, and consecutive ones."""
        runs = [self[part] for part in parts]
        settings = with_changes(self.settings(parts[0]), {"seeds": len(runs), "cores": None, "memory": None})
        with drafting(self.root, self[name]) as draft:
            for run in runs:
                shutil.copytree(run.path / "checkpoints", draft.path / "checkpoints", dirs_exist_ok=True)
                for more in filter(Path.exists, (run.videos, run.path / "tensorboard")):
                    shutil.copytree(more, draft.path / more.name, dirs_exist_ok=True)
            for log in (draft.metrics, draft.episodes, draft.findings):
                if found := [file for run in runs if (file := run.path / log.name).exists()]:
                    write_atomically(log, as_lines(chain.from_iterable(map(read_rows, found))))
            for file in (draft.spec, draft.plan):
                copy_file(runs[0].path / file.name, file)
            begin_run(draft, settings, self._code, self._machine, **origin)
            peak = max(read_json(run.summary)["memory"]["measured_bytes"] for run in runs)
            summary = build_summary(draft, settings, "finished", None, measured_bytes=peak, extra_seconds={})
            write_json(draft.summary, summary | {"out": str(self[name].location)})

    def tidy_merged(self, parts: Sequence[str], name: str) -> None:
        """Writes a merged run's report, and deletes its parts."""
        if not self[name].report.exists():
            write_report([self[name].path], self[name].report)
        for part in (part for part in parts if self[part].path.exists()):
            remove(self.root, self[part])
