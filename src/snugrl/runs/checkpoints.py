"""Writes, finds and verifies one seed's checkpoints.

A checkpoint is a folder of safetensors files with a checksummed manifest, written under another name and then renamed.
The shards of the replay buffer are in a folder beside the checkpoints, since several of them list the same shards.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, cast

from snugrl.errors import InputError, RunError
from snugrl.replay.shards import Entry, SavedStore, prune
from snugrl.system.files import FORMAT, read_checksummed, sha256_of, sync, write_checksummed

_NAME = re.compile(r"(step|best|init|pool|rated)-(\d+)-tick-(\d+)(-replaced)?")
_MANIFEST = "manifest.json"
POLICY, STATE = "policy", "state"
"""A checkpoint's files: the weights that act, and the rest of the training state."""
POOLED, RATED = SNAPSHOTS = ("pool", "rated")
_STORE, _PARTIAL = "store", ".partial"


class Manifest(TypedDict, total=False):
    """A checkpoint's manifest.json. Best policies and self-play snapshots have only some of the keys."""

    format: int
    seed: int
    step: int
    tick: int
    marks: list[int]
    """The round step numbers that it was written for, which are the same for every seed."""
    requested_steps: int
    """The total that calls of `Agent.learn` have asked for."""
    changes: dict[str, Any]
    """The hyperparameters that `Agent.set` has changed, by dotted key."""
    stopped: dict[str, Any] | None
    history: dict[str, Any]
    episodes_step: int
    pending_episodes: list[dict[str, Any]]
    """These four are as in `SeedProgress`."""
    provisional: bool
    """Whether callbacks or stop rules had yet to see this step. A resume then logs it again."""
    metric_names: list[str]
    """Of the algorithm's metrics, in the order of their sums."""
    weights_sha256: str
    time: float
    seconds: dict[str, float]
    saved_step: int
    evaluated_step: int
    tally: dict[str, Any]
    """The fields of `EpisodeTotals`."""
    replay: dict[str, int]
    fused: bool
    stacks: dict[str, list[int]]
    platform: dict[str, Any]
    """What the rounding depends on, such as the device, the threads and the versions."""
    eval: dict[str, Any]
    eval_return: float
    best_by: str
    score: float
    rating: float
    files: dict[str, str]
    """The SHA-256 of each file."""
    pieces: list[Entry]
    """The shards of the replay buffer."""


def weights_sha256(weights: dict[str, Any]) -> str:
    """A hash of named NumPy arrays that does not depend on how a file lays them out."""
    digest = hashlib.sha256()
    for name, array in sorted(weights.items()):
        digest.update(f"{name} {array.dtype} {array.shape}\n".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint on disk."""

    path: Path
    step: int
    tick: int

    @cached_property
    def manifest(self) -> Manifest:
        return cast(Manifest, read_checksummed(self.path / _MANIFEST))

    def amend(self, changes: Mapping[str, Any]) -> None:
        write_checksummed(self.path / _MANIFEST, {**self.manifest, **changes})

    def damage(self, *, only: str = "", ignoring_rows: bool = False) -> str | None:
        """Says what is corrupt, if anything is. With `only`, it checks just the files whose names start so."""
        try:
            for name, expected in self.manifest["files"].items():
                if name.startswith(only) and sha256_of(self.path / name) != expected:
                    return f"{self.path / name} does not match its checksum."
        except OSError as error:
            return f"{error.filename} cannot be read: {error.strerror}."
        except InputError as error:
            return str(error)
        return None if only else self.store.damage(ignoring_rows=ignoring_rows)

    def read(self, name: str) -> dict[str, Any]:
        from safetensors.numpy import load

        # Not `load_file`: the pages that it maps would count as the run's memory.
        return load((self.path / f"{name}.safetensors").read_bytes())

    @property
    def store(self) -> SavedStore:
        return SavedStore(self.path.parent / _STORE, self.manifest.get("pieces", ()))

    @property
    def marks(self) -> list[int]:
        with suppress(InputError):
            return self.manifest["marks"]
        return []

    def matches_step(self, step: int) -> bool:
        """Whether `step` is its exact step, or a round number that it was written for."""
        return step == self.step or step in self.marks


class Checkpoints:
    """The folder of one seed's checkpoints."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.empty_store = SavedStore(folder / _STORE)

    def newest_manifest(self) -> Manifest:
        """The newest manifest that can be read, or an empty one."""
        for checkpoint in self.newest_first():
            with suppress(InputError):
                return checkpoint.manifest
        return {}

    def newest_first(self, kind: str = "step", step: int | None = None) -> list[Checkpoint]:
        """`kind` is `step` for full checkpoints, `best` or `init` for those weights, or one of `SNAPSHOTS`.

        With `step`, only those of exactly that step.
        """
        prefix = f"{kind}-" if step is None else f"{kind}-{step:09d}-"
        names = os.listdir(self.folder) if self.folder.is_dir() else ()  # noqa: PTH208  A Path for each is slow.
        matches = [match for name in names if name.startswith(prefix) and (match := _NAME.fullmatch(name))]
        found = [Checkpoint(self.folder / match[0], int(match[2]), int(match[3])) for match in matches]
        return sorted(found, key=lambda checkpoint: (-checkpoint.tick, checkpoint.path.name))

    def latest(self, *, only: str = "", salvage: bool = False) -> tuple[Checkpoint | None, dict[Path, str]]:
        """The newest intact checkpoint, and what is wrong with each newer one. Raises if all are damaged.

        With `salvage`, it falls back on the newest that has lost only rows of its replay buffer.
        """
        found, damaged = self._newest_intact(only, ignoring_rows=False)
        if found or not damaged:
            return found, damaged
        found, newer = self._newest_intact(only, ignoring_rows=True)
        if found and salvage:
            return found, newer
        fix = "move them away to train this seed from the start"
        if found:
            fix = "resume with replay.skip_damaged=true to go on without those rows"
        lines = [f"Every checkpoint in {self.folder} is damaged.", *dict.fromkeys(damaged.values())]
        raise InputError("\n".join([*lines, f"Restore the files from a copy, or {fix}."]), code="damaged_checkpoint")

    def _newest_intact(self, only: str, *, ignoring_rows: bool) -> tuple[Checkpoint | None, dict[Path, str]]:
        damaged: dict[Path, str] = {}
        for checkpoint in self.newest_first():
            if (damage := checkpoint.damage(only=only, ignoring_rows=ignoring_rows)) is None:
                return checkpoint, damaged
            damaged[checkpoint.path] = damage
        return None, damaged

    def at(self, step: int | str, *, only: str = "", salvage: bool = False) -> Checkpoint:
        """The checkpoint for a step, or for `best`. Raises if it is missing or damaged."""
        stored = self.newest_first("best" if step == "best" else "step")
        found = next((each for each in stored if isinstance(step, str) or each.matches_step(step)), None)
        if found is None:
            steps = ", ".join(str(max(each.marks, default=each.step)) for each in reversed(stored)) or "none"
            message = (
                f"{self.folder} has no best policy, since none was evaluated. Leave out the step."
                if step == "best"
                else f"{self.folder} has no checkpoint at step {step}. It has: {steps}.\n"
                "To keep more, at the same steps for every seed, train with checkpoint_every=STEPS checkpoint_keep=N."
            )
            raise InputError(message, code="no_such_checkpoint")
        if damage := found.damage(only=only, ignoring_rows=salvage):
            message = f"The checkpoint at step {found.step} is damaged. {damage} Pick another step."
            raise InputError(message, code="damaged_checkpoint")
        return found

    def write(
        self,
        kind: str,
        manifest: Mapping[str, Any],
        files: Iterable[tuple[str, dict[str, Any]]],
        keep: int | None,
        save_store: Callable[[], SavedStore] | None = None,
        *,
        replace: bool = False,
    ) -> SavedStore | None:
        """Writes a checkpoint atomically, unless it exists, and only then deletes older ones down to `keep` in all.

        `save_store` writes the replay buffer's shards. Its result is returned, if it was called. With `replace`, one of
        the same name gives way once the new one is whole. With `keep=None` all stay, and the folder is not even listed.
        """
        from safetensors import SafetensorError
        from safetensors.numpy import save_file

        target = self.folder / f"{kind}-{manifest['step']:09d}-tick-{manifest['tick']}"
        partial, store = self.folder / _PARTIAL, None
        try:
            if replace or not target.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
                hashes = {}
                for name, arrays in files:
                    path = partial / f"{name}.safetensors"
                    save_file({key: _contiguous(array) for key, array in arrays.items()}, path)
                    path.chmod(partial.stat().st_mode & 0o666)  # safetensors makes its files private.
                    sync(path)
                    hashes[path.name] = sha256_of(path)
                store = save_store() if save_store else None
                manifest = {"format": FORMAT, **manifest, "files": hashes, "pieces": store.entries if store else []}
                write_checksummed(partial / _MANIFEST, manifest)
                sync(partial)
                if target.exists():  # It keeps a name that is found, so that at every moment there is one.
                    shutil.rmtree(replaced := target.with_name(f"{target.name}-replaced"), ignore_errors=True)
                    target.rename(replaced)
                partial.rename(target)
                sync(self.folder)
            if keep is not None:
                self._drop_older(kind, target, keep)
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"Writing a checkpoint in {self.folder} failed: {error}.\n"
                "Earlier checkpoints are intact. Free some disk space, then resume the run.",
                code="write_failed",
            ) from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            if keep is not None:
                self.prune_store()
        return store

    def _drop_older(self, kind: str, newest: Path, keep: int) -> None:
        others = [each for each in self.newest_first(kind) if each.path != newest]
        kept = set([each for each in others if not each.path.name.endswith("-replaced")][: keep - 1])
        for old in (each for each in others if each not in kept):
            self.drop(old)

    def prune_store(self) -> None:
        """Deletes the shards that no checkpoint lists. If a manifest cannot be read, all stay."""
        with suppress(InputError, OSError):
            prune(self.folder / _STORE, [entry for each in self.newest_first() for entry in each.store.entries])

    def drop(self, checkpoint: Checkpoint) -> None:
        """Deletes a checkpoint. It is renamed first, so that a kill leaves no part of one under a real name."""
        shutil.rmtree(partial := self.folder / _PARTIAL, ignore_errors=True)
        shutil.rmtree(checkpoint.path.rename(partial))

    @staticmethod
    def quarantine(path: Path) -> Path:
        """Moves a damaged checkpoint out of the way without deleting it."""
        return path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:6]}"))


def _contiguous(array: Any) -> Any:
    return array if array.flags.c_contiguous else array.copy()
