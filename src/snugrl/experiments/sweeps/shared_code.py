"""The one copy of the user's code from which all runs of a sweep or a study are made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugrl.config.local_modules import collect_sources
from snugrl.config.pickles import same_pickle
from snugrl.config.references import Source, UserCode
from snugrl.errors import InputError
from snugrl.runs.code import StoredCode, read_stored_code
from snugrl.runs.edits import edits_error
from snugrl.runs.folder import RunFolder
from snugrl.runs.objects import pack_objects
from snugrl.runs.trust import Consent, claims_to_sign, code_references, require_signed
from snugrl.runtime.opening import resume_command


def pack_for_runs(given: Mapping[str, Any], config: Path | None, consent: Consent) -> tuple[dict[str, Any], UserCode]:
    """As `pack_objects`, for runs that all train in other processes."""
    given, code = pack_objects(given, config, consent)
    if here := [*code.live, *(name for name in code.unsaved if name not in code.objects)]:
        raise InputError(
            f"The {here[0]} is an object that works only in your process, and the runs of a search train in others. "
            "Name it as file.py:name.",
            code="not_picklable",
        )
    return given, code


def with_sources(code: UserCode, configs: Iterable[Mapping[str, Any]]) -> UserCode:
    """All runs are made from one reading of the files, so an edit meanwhile reaches none of them."""
    found: dict[str, Source] = {}
    for names in dict.fromkeys(tuple(code_references(keys)) for keys in configs):
        for path, source in collect_sources(names, code).sources.items():
            first = found.get(path, source)
            found[path] = replace(first, modules=tuple(sorted({*first.modules, *source.modules})))
    # Variants of an env may each have a rules.py. Such a name is left for each run to look up from its own files.
    claimed = Counter(module for source in found.values() for module in source.modules)
    for path, source in found.items():
        found[path] = replace(source, modules=tuple(module for module in source.modules if claimed[module] == 1))
    return replace(code, sources=found | code.sources)


def code_for_resume(
    folder: RunFolder,
    configs: Sequence[Mapping[str, Any]],
    names: Sequence[str],
    signed: Collection[str],
    given: UserCode,
    consent: Consent,
) -> UserCode:
    """Refuses code that is not the user's, and edits that would set later runs apart from those that have trained.

    `configs` are the runs' dotted keys, and `signed` the signatures that the folder's record has for `names`.
    `given` is the code that came with this command.
    """
    # A kill may have come before the code was copied, and so before any run was made.
    copied = (folder.code / "index.json").exists()
    stored_copy = read_stored_code(folder.code) if copied else StoredCode(UserCode(), {}, complete=False)
    claims = claims_to_sign(names, stored_copy.code)
    require_signed(claims, {*signed, *stored_copy.signed}, folder.location, consent)
    if not consent.allow_changes and any(folder.path.glob("*/checkpoints/seed-*/step-*")):
        no_listeners = dict.fromkeys(("loggers", "callbacks"))
        learning = {name for config in configs for name in code_references({**config, **no_listeners})}
        only_logging = set(collect_sources(names, stored_copy.code, search=False).sources)
        only_logging -= set(collect_sources(learning, stored_copy.code, search=False).sources)
        if edits := [new.file for path, new in stored_copy.edits.items() if path not in only_logging]:
            command = resume_command(folder.location, *(["--trust-code"] if consent.trust_code else []))
            raise edits_error([f"{file} has changed since the search began." for file in edits], folder, command)
    code = stored_copy.edited(moved_too=consent.allow_changes)
    for name, pickled in given.objects.items():
        if not same_pickle(pickled, code.objects.get(name, pickled)):
            message = f"{folder.location} holds a search with another {name}. Resume it, or pick another folder."
            raise InputError(message, code="folder_taken")
    return replace(code, objects=given.objects | code.objects, imports=given.imports | code.imports)
