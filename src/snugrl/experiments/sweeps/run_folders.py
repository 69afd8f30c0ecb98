"""Makes a sweep's folder and those of its runs. Each appears atomically, so a sweep resumes after any kill."""

from __future__ import annotations

import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from snugrl.algorithms.resolve import given_keys
from snugrl.config.local_modules import collect_sources
from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.errors import InputError, RunError, SnugError
from snugrl.experiments.commands import require_resumable, with_own_settings
from snugrl.experiments.sweeps.grid import Sweep, resolve_run
from snugrl.runs.code import read_stored_code, store_code
from snugrl.runs.folder import RunFolder
from snugrl.runs.provenance import begin_run
from snugrl.runs.resuming import require_learning, resumed_settings
from snugrl.runs.trust import Consent, claims_to_sign
from snugrl.runtime.opening import resume_command
from snugrl.system.files import read_json, write_json
from snugrl.system.limits import inspect_machine
from snugrl.system.machine import Machine

_SLICE_SECONDS = 0.05


def create_folder(path: Path, record: str, write: Callable[[Path], None]) -> None:
    """A new or empty folder, into which `write` puts the file named `record`."""
    # A folder that is there may be a mount point or the working directory, so it is not replaced.
    draft = path if os.path.lexists(path) else path.with_name(f".{path.name}.partial")
    if draft != path:
        with suppress(OSError):  # Making the folder says what is wrong with its place.
            _remove(draft)
    with suppress(OSError):
        (draft / f".{record}.partial").unlink()
    folder = RunFolder(draft)
    with folder.created():
        try:
            write(folder.path)
            if draft != path:
                draft.rename(path)
        except OSError as error:
            (folder.path / record).unlink(missing_ok=True)
            folder.discard()
            message = f"Cannot make the folder {path}: {error.strerror}. Give another with --out."
            raise InputError(message, code="folder_unwritable") from None


@contextmanager
def drafting(parent: RunFolder, run: RunFolder) -> Iterator[RunFolder]:
    """Yields an empty folder inside the locked `parent`, which then takes the place of `run`."""
    draft = RunFolder(aside := parent.path / ".partial")
    try:
        _remove(aside)
        with draft.created():
            yield draft
        if os.path.lexists(run.path):
            remove(parent, run)
        run.path.parent.mkdir(exist_ok=True)
        aside.rename(run.path)
    except OSError as error:
        raise RunError(f"Cannot make the folder {run.location}: {error.strerror}.", code="write_failed") from None


def remove(parent: RunFolder, run: RunFolder) -> None:
    """Deletes a run inside the locked `parent`. It is renamed first, so that a kill leaves no part of it there."""
    _remove(old := parent.path / ".removed")
    _remove(run.path.rename(old))


class RunFolders:
    """The folders of a sweep's runs. Each is made when it is needed, and the rest while the first runs train."""

    def __init__(self, sweep: Sweep, folder: RunFolder, code: UserCode, consent: Consent) -> None:
        """`code` is the sweep's, which the user has given or trusts."""
        self._sweep, self._folder, self._code, self.consent = sweep, folder, code, consent
        self._missing: dict[str, dict[str, Any]] = {}
        """The dotted keys of each run that has no folder yet."""
        self._queue = deque[str]()

    @cached_property
    def _machine(self) -> Machine:
        return inspect_machine(self._folder.location)

    def add_pending(self, configs: Mapping[str, dict[str, Any]]) -> None:
        self._missing |= configs
        self._queue += configs

    def folder(self, name: str) -> RunFolder:
        """A run's folder, which is made now if it is pending."""
        run = RunFolder(self._folder.path / name)
        if name in self._missing:
            settings = resolve_run(self._missing[name], self._sweep.runs[name])
            settings = with_changes(settings, {"threads": settings.threads or self._sweep.threads})
            with drafting(self._folder, run) as draft:
                begin_run(draft, settings, self._code, self._machine, given=given_keys(self._missing[name]))
            del self._missing[name]
        return run

    def settings(self, name: str) -> Settings:
        """The settings that a run would resume with. It raises if the run cannot resume, and changes nothing."""
        if name in self._missing:
            before, changes = resolve_run(self._missing[name], self._sweep.runs[name]), self._sweep.changes
            settings = resumed_settings(before, changes, branching=False)
            require_learning(before, settings, changes, resume_command(self._folder.location))
            return settings
        return require_resumable(self.folder(name), self._sweep.changes, self.consent, self._folder.location)

    def prepare(self, name: str) -> Settings:
        """Makes a run's folder ready, and gives its settings. One that has not started gets the sweep's latest code."""
        run = self.folder(name)
        settings, own = self.settings(name), read_stored_code(run.code).code
        newer = {path: new for path, new in self._code.sources.items() if own.sources.get(path, new).text != new.text}
        if newer and not run.has_checkpoints():
            texts = {path: replace(own.sources[path], text=new.text) for path, new in newer.items()}
            code = collect_sources(settings.code_names, replace(own, sources=self._code.sources | own.sources | texts))
            with run.locked():
                store_code(run.code, code, claims_to_sign([], code))
        if not run.has_checkpoints() and "given" not in (provenance := read_json(run.provenance)):
            # Format 1 did not record it, and a game takes its defaults by it.
            given = given_keys(run_configs(self._sweep, [name], self._code)[name])
            with run.locked():
                write_json(run.provenance, provenance | {"given": given})
        return settings

    def create_some(self) -> None:
        """Makes pending folders for a short slice of time."""
        until = time.monotonic() + _SLICE_SECONDS
        while self._queue and time.monotonic() < until:
            with suppress(SnugError):  # It is reported when that run's turn comes.
                self.folder(self._queue.popleft())


def run_configs(sweep: Sweep, names: Sequence[str], code: UserCode) -> dict[str, dict[str, Any]]:
    """The dotted keys that these runs are made from. It runs the code of a user's algorithm."""
    return dict(zip(names, with_own_settings([sweep.config(name) for name in names], code), strict=True))


def _remove(draft: Path) -> None:
    if draft.is_dir() and not draft.is_symlink():
        shutil.rmtree(draft)
    else:
        draft.unlink(missing_ok=True)
