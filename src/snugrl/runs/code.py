"""Stores and reads the user's code in a run folder: copies of files, pickles of objects, and their signatures."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from snugrl.config.local_modules import collect_sources
from snugrl.config.references import IMPORTED, OBJECT_PREFIX, Source, UserCode
from snugrl.envs.importing import read_imported
from snugrl.errors import InputError
from snugrl.migrations import stores_all_modules
from snugrl.runs.folder import RunFolder
from snugrl.runs.trust import Consent, claims_to_sign, require_signed, signatures
from snugrl.system.files import FORMAT, read_json, write_atomically, write_json

_INDEX, _SIGNATURES = "index.json", "signatures.json"


class _File(BaseModel):
    """One source file in the index. `at` is where it was last found."""

    model_config = ConfigDict(defer_build=True)
    sha256: str
    at: str = ""
    modules: tuple[str, ...] = ()
    entry: str = ""


class _Index(BaseModel):
    """code/index.json."""

    model_config = ConfigDict(defer_build=True)
    format: int = 1
    files: dict[str, _File]
    objects: list[str]
    imports: dict[str, list[str]] = {}
    started_in: str = ""
    runs_in: str = ""
    """The working directory and the run folder's parent, by which a project that has moved is found."""


class StoredCode(NamedTuple):
    """The code that a run has stored, and how the user's files differ from it now."""

    code: UserCode
    edits: dict[str, Source]
    """The files that have changed, under the same paths."""
    complete: bool
    """Whether the run has stored all of its modules, and not only the files that its settings name."""
    signed: Collection[str] = ()

    def trusted(
        self, names: Iterable[str], folder: Path, consent: Consent, vouched: Collection[str] = ()
    ) -> StoredCode:
        """The part that `names` need. Raises if it is not signed, but for `vouched` names, which the user just gave."""
        names = list(names)
        code = collect_sources(names, self.code, search=False)
        require_signed(
            claims_to_sign((name for name in names if name not in vouched), code), self.signed, folder, consent
        )
        edits = {path: new for path, new in self.edits.items() if path in code.sources and not consent.keep_code}
        return self._replace(code=code, edits=edits)

    def edited(self, *, moved_too: bool) -> UserCode:
        """The code with its edits. A file that has both moved and changed may have come with a stranger's folder."""
        used = {path: new for path, new in self.edits.items() if moved_too or str(new.file) == path}
        return replace(self.code, sources=self.code.sources | used)


def store_code(folder: Path, code: UserCode, claims: Collection[str]) -> None:
    """Brings `folder` up to date, and signs `claims`. A kill leaves either the old code or the new, with signatures."""
    if not claims and not code.sources and not code.objects:
        return
    folder.mkdir(exist_ok=True)
    signed = _read_signatures(folder)
    if added := [signature for signature in signatures(claims) if signature not in signed]:
        write_json(folder / _SIGNATURES, {"format": FORMAT, "signatures": [*signed, *added]})
    files = {}
    for path, source in code.sources.items():
        digest = hashlib.sha256(source.text).hexdigest()
        copy = folder / f"{digest[:8]}-{source.file.name}"
        _write_if_changed(copy, source.text, private=_is_private(source.file))
        entry = {"at": str(source.file), "modules": source.modules, "entry": source.entry}
        files[path] = {"copy": copy.name, "sha256": digest, **entry}
    for name, pickled in code.objects.items():
        # A closure holds whatever it saw, secrets too.
        _write_if_changed(folder / f"{name}.pkl", pickled, private=True)
    places = {"started_in": str(Path.cwd()), "runs_in": str(folder.resolve().parents[1])}
    index = {"format": FORMAT, "files": files, "objects": list(code.objects), "imports": code.imports}
    write_json(folder / _INDEX, index | places)


def _is_private(file: Path) -> bool:
    with suppress(OSError):
        return not file.stat().st_mode & 0o044
    return False


def _write_if_changed(path: Path, data: bytes, *, private: bool) -> None:
    with suppress(OSError):
        if path.read_bytes() == data and not (private and path.stat().st_mode & 0o077):
            return
    write_atomically(path, [data], private=private)


def read_stored_code(folder: Path) -> StoredCode:
    """Reads a run's code, and runs none of it."""
    if not folder.exists() or (not (folder / _INDEX).exists() and (folder / _SIGNATURES).exists()):
        return StoredCode(UserCode(), {}, complete=False)
    data = read_json(folder / _INDEX)
    sources, edits = {}, {}
    try:
        index = _Index.model_validate(data)
        objects = {name: _read_copy(folder, f"{name}.pkl") for name in index.objects}
        moves = _project_moves(index, folder)
        for path, entry in index.files.items():
            file, text = _find_source(path, entry, moves)
            unchanged = text is not None and hashlib.sha256(text).hexdigest() == entry.sha256
            original = text if text is not None and unchanged else _read_copy(folder, data["files"][path]["copy"])
            if hashlib.sha256(original).hexdigest() != entry.sha256:
                raise ValueError(f"its copy of {path} does not match its checksum")
            sources[path] = source = Source(original, file, entry.modules, entry.entry)
            if text is not None and not unchanged:
                edits[path] = replace(source, text=text)
    except PermissionError as error:
        message = f"{error.filename} is private to its owner, since it may hold secrets. Ask for it."
        raise InputError(message, code="private_code") from None
    except (OSError, KeyError, TypeError, ValueError) as error:
        why = "its index is damaged" if isinstance(error, ValidationError | KeyError | TypeError) else error
        message = f"The code in {folder} cannot be read: {why}. Restore it from a copy."
        raise InputError(message, code="damaged_record") from None
    code = UserCode(objects, sources, index.imports)
    return StoredCode(code, edits, stores_all_modules(index.format), _read_signatures(folder))


def _read_copy(folder: Path, name: str) -> bytes:
    return (folder / Path(name).name).read_bytes()


def _read_signatures(folder: Path) -> list[str]:
    with suppress(InputError, KeyError, TypeError):
        return list(map(str, read_json(folder / _SIGNATURES)["signatures"]))
    return []


def _project_moves(index: _Index, folder: Path) -> list[tuple[Path, Path]]:
    """Old and new places that the project may have: by where the run is now, and then by the working directory."""
    moves = []
    for old, new in ((Path(index.runs_in), folder.resolve().parents[1]), (Path(index.started_in), Path.cwd())):
        while old.name and old.name == new.name:
            old, new = old.parent, new.parent
        moves.append((old, new))
    return moves


def _find_source(path: str, entry: _File, moves: list[tuple[Path, Path]]) -> tuple[Path, bytes | None]:
    """Where a file is now and what it holds. Code finds its data files by that place."""
    last = Path(entry.at or path)
    by_run, by_cwd = ([new / last.relative_to(old)] if last.is_relative_to(old) else [] for old, new in moves)
    # A project that has moved with its run comes first, since another may have taken its old place.
    for file in (*by_run, last, Path(path), *by_cwd):
        with suppress(OSError, ValueError):
            if file.is_file():
                text = file.read_bytes()
                # The working directory may be any project, so there a file of the same name is not enough.
                if file in (Path(path), last, *by_run) or hashlib.sha256(text).hexdigest() == entry.sha256:
                    return file, text
    return last, None


def require_objects(names: Iterable[str], code: UserCode, function: str) -> None:
    """Raises if the run has no pickle of an object in `names`. `function` is the one that the user called."""
    for name in (name.removeprefix(OBJECT_PREFIX) for name in names if name.startswith(OBJECT_PREFIX)):
        if name not in code.objects and name not in code.unsaved:
            keyword = {"env": "env=...", "algorithm": 'algo={"name": ...}', "encoder": 'net={"encoder": ...}'}
            keyword |= {"mixer": 'algo={"mixer": ...}', "wrapper": "wrappers=[...]", "callback": "callbacks=[...]"}
            keyword |= {"eval": 'eval={"env": ...}', "schedule": "algo={...}", "acts": "policies={...}"}
            argument = keyword.get(name.partition("-")[0], 'selfplay={"opponents": [...]}')
            raise InputError(
                f"This run has no copy of its {name}, as when that was an object that cannot be pickled. "
                f"Give it again, from Python: snugrl.{function}(DIR, {argument}, supervise=False).",
                code="object_not_found",
            )


def code_notes(code: UserCode) -> list[str]:
    """Says where the code comes from, if not from where it did."""
    moved = {path: source.file for path, source in code.sources.items() if not os.access(path, os.R_OK)}
    notes = [
        f"The {name} cannot be pickled, so the run keeps no copy. To resume or evaluate it, give that object again."
        for name in code.unsaved
        if name not in code.objects
    ]
    gone = [path for path, file in moved.items() if not os.access(file, os.R_OK)]
    for paths, what in (
        (gone, "is gone, so the run's copy is used"),
        ([path for path in moved if path not in gone], "has moved, and the run goes on with its code"),
    ):
        if paths:
            others = f", as for {len(paths) - 1} more" if len(paths) > 1 else ""
            notes.append(f"{paths[0]} {what}{others}.")
    return notes


def with_imported(code: UserCode, imported: Mapping[str, Source]) -> UserCode:
    """`code` with modules that it imports dynamically, by a computed name or a changed sys.path."""
    if not imported:
        return code
    paths, sources = {source.file: path for path, source in code.sources.items()}, dict(code.sources)
    for name, found in imported.items():
        source = sources.get(path := paths.get(found.file, str(found.file)), found)
        sources[path] = replace(source, modules=tuple(sorted({*source.modules, name})))
    imports = code.imports | {IMPORTED: sorted({*code.imports.get(IMPORTED, ()), *imported})}
    return replace(code, sources=sources, imports=imports)


def store_imported(folder: RunFolder, imported: dict[str, Source]) -> None:
    """Stores the modules in `imported`, which it empties, and any that this process has imported since."""
    imported |= read_imported()
    if not imported or not folder.code.exists():
        return
    # A checkpoint matters more than these copies.
    with suppress(InputError, OSError), folder.write_lock():
        before = read_stored_code(folder.code).code
        code = with_imported(before, imported)
        added = {path: source for path, source in code.sources.items() if before.sources.get(path) != source}
        store_code(folder.code, code, claims_to_sign((), UserCode(sources=added)))
        imported.clear()
