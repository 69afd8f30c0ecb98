"""The run folder: the path of each file in it, and how it is created and locked."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from snugrl.algorithms.resolve import validate
from snugrl.config.keys import flatten
from snugrl.config.secrets import holds_secret
from snugrl.config.settings import Settings
from snugrl.config.yaml_file import MAX_VALUES, dump_yaml, read_yaml
from snugrl.errors import InputError, RunError, SnugError
from snugrl.migrations import limits_config_values, migrated_settings
from snugrl.runs.checkpoints import Checkpoints
from snugrl.runs.pinning import pin_folder, unpin_paths
from snugrl.system.files import read_json, write_atomically

# A trainer whose parent was killed takes a moment to follow it.
_LOCK_WAIT = 2.0


class RunFolder:
    """The paths of a run's files, and the lock that lets only one command write there."""

    def __init__(self, path: Path) -> None:
        self._created: list[Path] = []
        """The folders that this has created, which `discard` removes."""
        self._set_paths(path)

    def _set_paths(self, path: Path) -> None:
        self.path = path
        """While the folder is locked, this path follows it if it moves. Pass it on as it is, and show `location`."""
        self.config = path / "config.yaml"
        self.plan = path / "plan.json"
        self.provenance = path / "provenance.json"
        self.spec = path / "spec.json"
        self.metrics = path / "metrics.jsonl"
        self.episodes = path / "episodes.jsonl"
        self.findings = path / "findings.jsonl"
        self.summary = path / "summary.json"
        self.usage = path / "usage.jsonl"
        self.report = path / "report.html"
        self.videos = path / "videos"
        self.loggers = path / "loggers"
        self.orders = path / ".orders"
        self.code = path / "code"
        self.opponents = path / "checkpoints" / "opponents"
        self._lock, self._write_lock = path / ".lock", path / ".turn"
        self._draft = path / ".starting"
        """Marks a run that is being created or discarded. It becomes config.yaml."""
        self._start_files = self.provenance, self.spec, self.metrics, self.episodes, self.findings, self._write_lock

    @property
    def location(self) -> Path:
        """Where the folder is now, for messages: the path that the user gave, unless it has moved."""
        return Path(unpin_paths(str(self.path)))

    @classmethod
    def named_for(cls, settings: Settings, prefix: str = "") -> RunFolder:
        return cls.named("-".join(filter(None, (prefix, settings.algo.name.rpartition(":")[2]))), settings.env)

    @classmethod
    def named(cls, kind: str, subject: str) -> RunFolder:
        """Creates a folder under runs/ with a name that no other run has."""
        subject = re.sub(r"[^\w.-]+", "-", subject.rpartition("/")[2].replace(".py:", "-"))[:60]
        name = "-".join(filter(None, (kind, subject, time.strftime("%Y%m%d-%H%M%S"))))
        for attempt in range(1, 10_000):
            folder = cls(Path("runs") / (name if attempt == 1 else f"{name}-{attempt}"))
            if folder._create():
                return folder
        raise InputError(f"Every name like runs/{name} is taken. Give a folder with --out.", code="folder_taken")

    def checkpoints(self, seed: int) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints" / f"seed-{seed}")

    def snapshots(self, seed: int) -> Checkpoints:
        """The past policies of self-play: those in the opponent pool, and those that are rated."""
        return Checkpoints(self.checkpoints(seed).folder / "snapshots")

    def result(self, seed: int) -> Path:
        """The file that is written when a seed has finished and been evaluated."""
        return self.checkpoints(seed).folder / "result.json"

    def has_checkpoints(self) -> bool:
        return any(self.path.glob("checkpoints/seed-*/step-*"))

    def checkpoint_bytes(self) -> int:
        paths = (path for kind in ("step-*", "store") for path in self.path.glob(f"checkpoints/seed-*/{kind}/*"))
        total = 0
        for path in paths:
            with suppress(FileNotFoundError):  # The run's other trainers may be deleting old ones.
                total += path.stat().st_size
        return total

    def read_settings(self) -> Settings:
        if not self.config.is_file():
            what = "holds no config.yaml" if self.path.is_dir() else "is not a folder"
            message = f"{self.path} {what}, so it is not a run. Give the folder that `snugrl train` wrote."
            if self._draft.exists():
                message = f"{self.path} was stopped before it had stored its settings. Give its command again."
            raise InputError(message, code="not_a_run")
        # Reading it refuses a newer format before its settings are misread.
        version = read_json(self.provenance).get("format", 1)
        data = read_yaml(self.config, max_values=MAX_VALUES if limits_config_values(version) else math.inf)
        try:
            return validate(migrated_settings(flatten(data), version))
        except InputError as error:
            raise InputError(f"{self.config}: {error}", code=error.code) from None

    def begin(self) -> None:
        """Marks the folder as a draft: until `write_settings`, all that is in it may be deleted."""
        if not self._draft.exists():
            write_atomically(self._draft, [])

    def write_settings(self, settings: Settings) -> None:
        data, target = settings.as_dict(), self._draft if self._draft.exists() else self.config
        write_atomically(target, [dump_yaml(data).encode()], private=holds_secret(data))
        if target != self.config:
            target.replace(self.config)

    @contextmanager
    def created(self) -> Iterator[int]:
        """Claims a folder that is new, empty or an abandoned draft. Yields the lock's file descriptor."""
        if not self._created:
            self._create()
        self._require_empty()
        with self.locked() as lock:
            self._require_empty()
            self._clear()
            yield lock

    @contextmanager
    def staging(self) -> Iterator[RunFolder]:
        """Yields the folder to fill with a new run. If possible that is a staging folder, which is then renamed."""
        is_new = bool(self._created) or not os.path.lexists(self.path)
        name = f".starting-{hashlib.sha256(os.fsencode(self.path.name)).hexdigest()[:12]}"
        draft = RunFolder(staging := self.path.parent / name) if is_new and self.path.name not in ("", "..") else self
        if draft is not self:
            self._create(staging)
        with self.created() if draft is self else draft.locked():
            if draft is not self and draft.location != staging:
                raise self._locked_error()
            try:
                draft._clear()
                draft.begin()
                yield draft
                if draft is not self:
                    staging.rename(self.path)
            except (OSError, SnugError) as error:
                draft._created = self._created
                draft.discard()
                if isinstance(error, SnugError):
                    raise
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    message = f"Writing in {self.path} failed: {error}. Free some disk space."
                    raise RunError(message, code="write_failed") from error
                message = f"Cannot make the run {self.path}: {error}. Give another with --out."
                raise InputError(message, code="folder_unwritable") from error

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Locks the run, and yields the lock's file descriptor. The kernel releases it when its last holder dies."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self._pinned())
                self._require_no_links()
                descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            except OSError as error:
                message = f"Cannot write in {self.path}: {error.strerror}. Use a folder that you own."
                raise InputError(message, code="folder_unwritable") from None
            stack.callback(os.close, descriptor)
            deadline = time.monotonic() + _LOCK_WAIT
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise self._locked_error()
                time.sleep(0.05)
            yield descriptor

    def _locked_error(self) -> InputError:
        return InputError(f"Another trainer is using {self.path}. Wait for it, or stop it first.", code="folder_locked")

    @contextmanager
    def _pinned(self) -> Iterator[None]:
        with pin_folder(self.path) as path:
            self._set_paths(path)
            try:
                yield
            except SnugError as error:
                message = str(error)
                if isinstance(error, RunError) and not (path.exists() and path.stat().st_nlink):
                    message = f"{path} was deleted, or moved to another disk, while it was in use.\n{message}"
                error.args, error.trace = (unpin_paths(message),), unpin_paths(error.trace)
                raise
            finally:
                self._set_paths(self.location)

    def _require_no_links(self) -> None:
        """Refuses symlinks that a write would follow. Files that are written atomically replace a link instead."""
        logs = self.metrics, self.episodes, self.findings, self.usage
        places = [self._lock, self._write_lock, *logs, self.path / "wandb"]
        for top in (
            self.path / "checkpoints",
            self.path / "tensorboard",
            self.videos,
            self.code,
            self.loggers,
            self.orders,
        ):
            places.append(top)
            if not top.is_symlink():
                places += (Path(parent, name) for parent, folders, _ in os.walk(top) for name in folders)
        if link := next(filter(Path.is_symlink, places), None):
            raise InputError(
                f"{link} is a link to {link.readlink()}, and a run writes only inside its own folder. Delete the link, "
                "or put a copy in its place. To keep a run on another disk, move or link its whole folder.",
                code="link_in_folder",
            )

    @contextmanager
    def write_lock(self) -> Iterator[None]:
        """A short lock, for changing a file that the trainers of one run share."""
        with os.fdopen(os.open(self._write_lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def discard(self) -> None:
        """Undoes `created`, for a run that never started. It removes only what snugrl writes."""
        self._clear()
        self._lock.unlink(missing_ok=True)
        for folder in (self.location, *self._created) if self._created else ():
            with suppress(OSError):
                folder.rmdir()

    def _clear(self) -> None:
        with suppress(FileNotFoundError):
            self.config.replace(self._draft)
        for folder in (self.code, self.path / "checkpoints"):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (*self._start_files, *self.path.glob(".*.partial"), self._draft):
            file.unlink(missing_ok=True)

    def _create(self, staging: Path | None = None) -> bool:
        """Creates the folder, or the staging folder beside it. False if that already existed."""
        try:
            self._created = self._created or [path for path in (self.path, *self.path.parents) if not path.exists()]
            (staging or self.path).mkdir(parents=True)
        except FileExistsError:
            self._created = self._created if staging else []
            return False
        except OSError as error:
            message = f"Cannot make the folder {self.path}: {error.strerror}. Give another with --out."
            raise InputError(message, code="folder_unwritable") from None
        return True

    def _require_empty(self) -> None:
        if self.config.exists():
            message = f"{self.path} already holds a run. Go on with it by `snugrl resume`, or pick another."
            raise InputError(message, code="folder_taken")
        leftovers = {self._lock, *self.path.glob(".*.partial")}
        if self._draft.is_file():
            leftovers |= {self._draft, *self._start_files, self.code, self.path / "checkpoints"}
        if not self.path.is_dir() or any(path not in leftovers for path in self.path.iterdir()):
            message = f"{self.path} exists and is not an empty folder. Pick another: nothing is overwritten."
            raise InputError(message, code="folder_not_empty")
