"""Saves an Agent's run as a run folder: a new one, or again into one that it has written or was loaded from."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from snugrl.config.settings import Settings
from snugrl.errors import InputError, RunError
from snugrl.runs.branching import branch_points, copy_past
from snugrl.runs.code import read_stored_code, store_code
from snugrl.runs.folder import RunFolder
from snugrl.runs.provenance import begin_run, store_settings
from snugrl.runs.trust import claims_to_sign
from snugrl.system.files import copy_file, read_json
from snugrl.system.machine import Machine


class RunSaver:
    """Copies a one-seed run from its working folder, and overwrites only folders that hold its own past."""

    def __init__(self, source: RunFolder, machine: Machine) -> None:
        self._source, self._machine = source, machine
        self._newest: dict[Path, Mapping[str, object]] = {}
        """For each folder that it may save into again, the manifest of the newest checkpoint there."""

    def remember(self, path: Path, manifest: Mapping[str, object]) -> None:
        self._newest[path.resolve()] = manifest

    @contextmanager
    def saving(self, path: Path, settings: Settings) -> Iterator[RunFolder]:
        """Gives the saved folder, still locked. A kill at any moment leaves the earlier save or this one."""
        if path.exists() and path.samefile(self._source.path):
            yield self._source
            return
        target, code = RunFolder(path), read_stored_code(self._source.code).code
        new = not target.config.exists()
        if new:
            with target.staging() as draft:
                self._copy(draft, settings)
                origin = read_json(self._source.provenance).get("branched_from")
                begin_run(draft, settings, code, self._machine, **{"branched_from": origin} if origin else {})
        else:
            self._require_own(target, settings)
        with target.locked():
            if not new:
                self._require_own(target, settings)
                try:
                    store_code(target.code, code, claims_to_sign(settings.code_names, code))
                    store_settings(target, settings, self._machine)
                    self._copy(target, settings)
                except OSError as error:
                    message = f"Writing in {path} failed: {error}. The earlier save is intact. Free some disk space."
                    raise RunError(message, code="write_failed") from error
            self.remember(path, target.checkpoints(settings.seed).newest_manifest())
            yield target

    def _require_own(self, target: RunFolder, settings: Settings) -> None:
        if self._newest.get(target.location.resolve()) != target.checkpoints(settings.seed).newest_manifest():
            raise InputError(
                f"{target.path} holds another run, or seeds or steps that this agent does not have. Nothing is "
                "overwritten: save to a new folder.",
                code="folder_taken",
            )

    def _copy(self, target: RunFolder, settings: Settings) -> None:
        source, seed = self._source, settings.seed
        if not source.result(seed).exists():  # The target's is of other weights, perhaps at the same step.
            target.result(seed).unlink(missing_ok=True)
        copy_past(source, target, branch_points(source, settings, None)[0], keep=settings.checkpoint_keep)
        copy_records(source, target, seed)
        for folder in filter(Path.exists, (source.path / "tensorboard", source.videos)):
            shutil.copytree(folder, target.path / folder.name, dirs_exist_ok=True)


def copy_records(source: RunFolder, target: RunFolder, seed: int) -> None:
    """The plan, the findings, the memory log and the final result, which a branch leaves behind."""
    for file in (source.plan, source.findings, source.usage, source.result(seed)):
        if file.exists():
            copy_file(file, target.path / file.relative_to(source.path))
