"""The user's code in a run folder: copies of the files that settings name, and pickles of objects."""

from __future__ import annotations

from pathlib import Path

from snugrl.config.references import Reference, UserCode
from snugrl.config.settings import EnvSettings
from snugrl.errors import InputError
from snugrl.files import FORMAT, read_json, sha256_of, write_atomically, write_json

_INDEX = "index.json"


def store_code(folder: Path, settings: EnvSettings, code: UserCode) -> None:
    references = filter(None, map(Reference.parse, settings.code_names))
    # A file that is missing is left for the trainer to report, with what it was wanted for.
    sources = {reference.file: code.copies.get(str(reference.file), reference.file) for reference in references}
    files = [file for file, source in sources.items() if source.is_file()]
    if not files and not code.objects:
        return
    folder.mkdir()
    index = {}
    for number, file in enumerate(files):
        copy = folder / f"{number}-{file.name}"
        write_atomically(copy, [sources[file].read_bytes()])
        index[str(file)] = {"copy": copy.name, "sha256": sha256_of(copy)}
    for name, pickled in code.objects.items():
        write_atomically(folder / f"{name}.pkl", [pickled])
    write_json(folder / _INDEX, {"format": FORMAT, "files": index, "objects": list(code.objects)})


def stored_code(folder: Path) -> tuple[UserCode, list[str]]:
    """How to load a run's code now, and the files that have changed since it started. Runs none of it."""
    if not folder.exists():
        return UserCode(), []
    index = read_json(folder / _INDEX)
    try:
        objects = {name: (folder / f"{name}.pkl").read_bytes() for name in index["objects"]}
        gone = {file for file in index["files"] if not Path(file).is_file()}
        copies = {file: (folder / index["files"][file]["copy"]).resolve() for file in gone}
        kept = index["files"].keys() - gone
        edited = [file for file in sorted(kept) if sha256_of(Path(file)) != index["files"][file]["sha256"]]
    except (OSError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The code in {folder} cannot be read: {error!r}. Restore it from a copy.") from None
    return UserCode(objects, copies), edited
