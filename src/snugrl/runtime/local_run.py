"""The run of an Agent that a user holds: its folder, records and signals, all in the calling process."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from snugrl.algorithms.resolve import merge_config
from snugrl.config.local_modules import collect_sources
from snugrl.config.references import Reference
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.envs.adapters.registry import is_env_instance
from snugrl.envs.importing import imports_restored, search_also
from snugrl.errors import FaultError, InputError, SnugError
from snugrl.resources import variables
from snugrl.resources.budget import allocate_resources
from snugrl.runs.branching import checkpoint_step
from snugrl.runs.folder import RunFolder
from snugrl.runs.init_from import with_inherited
from snugrl.runs.live import without_live
from snugrl.runs.objects import pack_objects
from snugrl.runs.pinning import unpin_paths
from snugrl.runs.records import read_metrics
from snugrl.runs.report.display import Display
from snugrl.runs.resuming import require_learning_anew
from snugrl.runs.saving import RunSaver, copy_records
from snugrl.runs.summary import seed_result
from snugrl.runs.trust import Consent
from snugrl.runtime.choosing import with_algorithm
from snugrl.runtime.live_env import UseDetector
from snugrl.runtime.opening import OpenRun, branched_run, new_run
from snugrl.runtime.processes.faults import as_fault
from snugrl.runtime.run_recorder import RunRecorder
from snugrl.runtime.session import Session, signals_passed_on
from snugrl.system.heartbeat import Heartbeat

if TYPE_CHECKING:
    from snugrl.runs.policy import Policy
    from snugrl.runtime.seed_group import SeedGroup


@dataclass
class _Unsaved:
    """Whether closing an agent would lose work that its user meant to keep."""

    steps: bool = False
    """It has learned since it was last saved."""
    failing: bool = False
    """An exception is what closes it, or ended its last call."""


class LocalRun:
    """Does for an Agent what the parent process does for a trainer, apart from deadlines and restarts.

    Args:
        opener: Opens the run in the folder that it is given.
        out: That folder. Without one it is temporary.
    """

    def __init__(self, opener: Callable[[Path], AbstractContextManager[OpenRun]], out: Path | None) -> None:
        if out and RunFolder(out).config.exists():
            message = f"{out} already holds a run. Go on from it with Agent.load, or pick another folder."
            raise InputError(message, code="folder_taken")
        self._session, self._busy, self._unsaved = Session(), False, _Unsaved()
        self._rows: list[dict[str, Any]] | None = None
        self._group: SeedGroup | None = None
        self._live_env: UseDetector | None = None
        with ExitStack() as stack:
            run = stack.enter_context(opener(out or stack.enter_context(_temporary_folder(self._unsaved))))
            self._recorder = RunRecorder(self._session, run, local=True, named=bool(out))
            stack.callback(self._recorder.monitor.close)
            resources = allocate_resources(self.settings, run.folder.location)
            self._run = replace(run, resources=replace(resources, reasons=run.resources.reasons))
            self._beat, self._environment = stack.enter_context(Heartbeat()), resources.environment()
            self._environment |= variables.for_recording() if self.settings.eval.video else {}
            self._saver = RunSaver(run.folder, resources.machine)
            self._stack = stack.pop_all()
        # For an agent that is dropped, or still open at the exit.
        self._finalizer = weakref.finalize(self, self._stack.close)

    @classmethod
    def new(cls, given: Mapping[str, Any], config: Path | None, out: Path | None, consent: Consent) -> LocalRun:
        """`given` are the settings by dotted key, which may hold Python objects."""
        given, code = pack_objects(_for_one_process(given), config, consent, in_this_process=True)
        (flat,) = with_inherited(with_algorithm([merge_config(given, config)], code, here=True))
        _require_one_seed(flat)
        if ":" in (name := str(flat.get("algo.name"))):
            from snugrl.algorithms.custom import complete_settings
            from snugrl.envs.user_code import load_class

            with imports_restored():
                flat |= complete_settings(load_class(name, collect_sources([name], code)), flat)
            (flat,) = with_inherited([flat])
        return cls(lambda path: new_run(flat, code, path, consent), out)

    @classmethod
    def load(
        cls, path: Path, changes: Mapping[str, Any], seed: int | None, step: object, out: Path | None, consent: Consent
    ) -> LocalRun:
        """A copy of one seed of the run in `path`."""
        stored, start = RunFolder(path).read_settings(), checkpoint_step(step)
        seed = stored.require_seed(seed, path)
        _require_one_seed(changes)
        changes, code = pack_objects(_for_one_process(changes), None, stored=stored, in_this_process=True)
        source, newest = RunFolder(path), RunFolder(path).checkpoints(seed).newest_manifest()
        whole = False

        @contextmanager
        def opener(copy: Path) -> Iterator[OpenRun]:
            nonlocal whole
            with branched_run(path, changes, code, consent, start, copy, seed) as run:
                copied = run.folder.checkpoints(seed).newest_manifest()
                if whole := stored.seeds == 1 and newest.get("files") == copied.get("files"):
                    copy_records(source, run.folder, seed)
                yield run

        local = cls(opener, out)
        if whole and newest:
            local._saver.remember(path, newest)
        return local

    @property
    def settings(self) -> Settings:
        return self._recorder.settings

    def start(self) -> SeedGroup:
        """Probes the env, plans and compiles, and starts the envs."""
        run, recorder, session = self._run, self._recorder, self._session
        if "jax" in sys.modules and run.resources.threads != run.resources.machine.cores.amount:
            session.display.say("Note: JAX is already imported here, so it keeps its own threads and options.")
        try:
            with self.working(saves_first=False), recorder.guarded():
                from snugrl.runtime.seed_group import SeedGroup
                from snugrl.runtime.setup import Setup

                recorder.prepare()
                link = session.link(recorder.handle, self._beat, recorder.monitor)
                where = without_live(self.settings, run.code.live), run.code, run.resources, run.folder.path
                setup = Setup(*where, link, run.given, sends_rows=bool(recorder.callbacks.callbacks))
                self._stack.enter_context(closing(setup))
                group = self._stack.enter_context(closing(SeedGroup(setup, setup.start([self.settings.seed]))))
        except BaseException:
            self._finalizer()
            raise
        self._group = group
        self._stack.callback(_end_run, group, recorder, run, self._unsaved)
        if group.inline_envs and is_env_instance(env := run.code.unsaved.get("env")):
            self._live_env = UseDetector(env)
            self._live_env.start()
            self._stack.callback(self._live_env.stop)
        return group

    @contextmanager
    def working(self, *, saves_first: bool = True) -> Iterator[None]:
        """Around each call. If `saves_first`, a signal only asks the work to stop, and takes its effect afterwards."""
        from snugrl.envs.user_code import use_code

        if not self._finalizer.alive:
            raise InputError("This agent is closed. To go on from a saved one, use Agent.load.", code="agent_closed")
        if self._busy:
            message = (
                "This agent is in the middle of a call, so only a Callback's methods may use it, and not to learn."
            )
            raise InputError(message, code="agent_busy")
        session, self._busy, self._unsaved.failing = self._session, True, True
        if self._live_env and self._live_env.stop() and self._group:
            for run in self._group.runs.values():
                run.envs_lent = True
        try:
            with signals_passed_on(), imports_restored(), session.opened(self.settings.cores):
                use_code(self._run.code)
                for reference in filter(None, map(Reference.parse, self.settings.code_names)):
                    search_also(reference.file.parent)
                try:
                    with session.in_process(self._environment, self._beat, saves_first=saves_first):
                        yield
                except KeyboardInterrupt:
                    raise session.stopped("Stopped at once.") from None
                if session.stop.signals:
                    raise session.stopped("Stopped. The agent can go on from here.")
            self._unsaved.failing = False
        except SnugError as error:
            error.args = (unpin_paths(str(error)),)
            raise
        finally:
            self._busy = False
            if self._live_env:
                self._live_env.start()

    @contextmanager
    def training(self, group: SeedGroup) -> Iterator[None]:
        """Around `learn`. A fault ends the run, with a finding and a summary, as it would in a trainer."""
        recorder, self._unsaved.steps = self._recorder, True
        try:
            with recorder.guarded():
                try:
                    yield
                except Exception as error:
                    fault = recorder.callbacks.fault or (error if isinstance(error, SnugError) else as_fault(error))
                    if isinstance(fault, FaultError):
                        recorder.store({**fault.as_finding(), "restarted": False})
                    raise fault from (fault.__cause__ or (None if fault is error else error))
        except BaseException:
            group.close()  # A second Ctrl-C may come in the middle of an update.
            raise

    def extend(self, steps: int) -> None:
        """Raises the run's total."""
        settings = with_changes(self.settings, {"steps": steps})
        require_learning_anew(settings)
        self._recorder.change_settings(settings)

    def save(self, path: Path) -> Path:
        """Copies the newest checkpoint and the records to `path`."""
        with self._saver.saving(path, self._recorder.stored_settings) as folder:
            self._recorder.write_summary(_status(folder, self.settings), folder=folder)
        self._unsaved.steps = False
        return path

    def stored_policy(self) -> Policy:
        """That of the newest checkpoint."""
        from snugrl.runs.policy import load_policy

        return load_policy(self._run.folder, None, None, trust_code=True)

    def metrics(self) -> list[dict[str, Any]]:
        if self._rows is not None:
            return self._rows
        return list(read_metrics(path)) if (path := self._run.folder.metrics).exists() else []

    def close(self, *, failing: bool) -> None:
        if self._busy:
            raise InputError("This agent is in the middle of a call, so it cannot be closed.", code="agent_busy")
        self._rows, self._unsaved.failing = self.metrics(), failing
        self._finalizer()


@contextmanager
def _temporary_folder(unsaved: _Unsaved) -> Iterator[Path]:
    path = Path(tempfile.mkdtemp(prefix="snugrl-agent-", dir=_temporary_root()), "run")
    try:
        yield path
    finally:
        if unsaved.steps and unsaved.failing and RunFolder(path).has_checkpoints():
            Display().warn(f"The agent had steps that were not saved. They are kept in {path}, which Agent.load opens.")
        else:
            shutil.rmtree(path.parent, ignore_errors=True)


def _temporary_root() -> Path:
    """The usual folder for temporary files, or /var/tmp where that is in memory, which checkpoints would fill."""
    usual = Path(tempfile.gettempdir()).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if usual.is_relative_to(mount.mountpoint)]
    in_memory = mounts and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")
    return Path("/var/tmp") if in_memory and os.access("/var/tmp", os.W_OK) else usual


def _end_run(group: SeedGroup, recorder: RunRecorder, run: OpenRun, unsaved: _Unsaved) -> None:
    """A run that has failed has its summary already."""
    if group.runs and (recorder.named or (unsaved.steps and unsaved.failing)):
        group.runs[run.settings.seed].save_now()
        recorder.finish(_status(run.folder, recorder.settings))
    elif group.runs:
        recorder.monitor.finish(lambda: False)


def _status(folder: RunFolder, settings: Settings) -> str:
    return "finished" if seed_result(folder, settings, settings.seed) else "saved"


def _for_one_process(given: Mapping[str, Any]) -> Mapping[str, Any]:
    if str(given.get("supervise")).lower() == "true":
        message = "An Agent trains in your process, where nothing can supervise it. Leave out supervise, or use train."
        raise InputError(message, code="not_for_agent")
    return given


def _require_one_seed(flat: Mapping[str, Any]) -> None:
    if str(flat.get("seeds", 1)) != "1":
        message = f"seeds={flat['seeds']}: an Agent trains one seed. Give seeds=1 and make one for each, or use train."
        raise InputError(message, code="not_for_agent")
