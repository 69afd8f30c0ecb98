"""Loads the user's code that settings name: from a file, a module or a pickle."""

from __future__ import annotations

import hashlib
import importlib
import pickle
from contextlib import suppress
from types import ModuleType
from typing import Any

from snugrl.config.local_modules import collect_sources
from snugrl.config.references import OBJECT_PREFIX, REGISTRY, Reference, UserCode
from snugrl.envs import importing
from snugrl.envs.adapters.registry import register_env
from snugrl.envs.tracebacks import user_errors, user_traceback
from snugrl.errors import InputError
from snugrl.migrations import load_pickle

_in_use: UserCode | None = None
_registered: bytes | None = None


def use_code(code: UserCode) -> None:
    """Has this process import the user's modules from `code`."""
    global _in_use
    if code is not _in_use or not importing.is_serving():
        _in_use = code
        importing.forget()
        importing.serve(list(code.sources.values()))


def load_class(text: str, code: UserCode) -> Any:
    if not isinstance(found := load_object(text, code), type):
        raise InputError(f"{text} is a {type(found).__name__}. Name a class.", code="not_a_class")
    return found


def load_object(text: str, code: UserCode) -> Any:
    """The object that `file.py:name`, `package.module:name` or `object:name` stands for."""
    use_code(code)
    if text.startswith(OBJECT_PREFIX):
        found = _unpickle(text.removeprefix(OBJECT_PREFIX), code)
        register_envs(code)
        return found
    if reference := Reference.parse(text):
        where, name = str(reference.file), reference.name
        module = _import_file(reference, code)
    else:
        where, _, name = text.rpartition(":")
        if not where:
            raise InputError(
                f"{text!r} names no code. Write file.py:name or package.module:name.", code="invalid_reference"
            )
        module = importing.import_module(where)
    register_envs(code)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        message = f"{where} has no {name!r}. It defines: {', '.join(own) or 'no function or class'}."
        raise InputError(message, code="name_not_found")
    return getattr(module, name)


def as_listener(found: Any, name: str) -> Any:
    """A callback or a logger, from a function of a row of metrics or a class whose instances are."""
    with user_errors(f"Building {name}", "user_code_failed"):
        listener = found() if isinstance(found, type) else found
    if not callable(listener):
        message = f"{name} cannot be called. Give a function of a row, or a class with __call__(self, row)."
        raise InputError(message, code="not_callable")
    return listener


def _unpickle(name: str, code: UserCode) -> Any:
    if name in code.unsaved:
        return code.unsaved[name]
    if name not in code.objects:
        raise InputError(
            f"{OBJECT_PREFIX}{name} stands for a Python object that is kept in a run folder's code/.\n"
            "Use that folder's own config.yaml, or name the code as file.py:name.",
            code="object_missing",
        )
    try:
        return load_pickle(code.objects[name])
    except Exception as error:
        message = f"The {name} that was given as an object cannot be loaded.\n{user_traceback(error)}"
        raise InputError(message, code="unpickling_failed") from None


def register_envs(code: UserCode) -> None:
    """Registers the env ids that the caller had registered, unless loading their code has just done so."""
    global _registered
    if (pickled := code.objects.get(REGISTRY)) and pickled is not _registered:
        _registered = pickled
        for name, spec in pickle.loads(pickled).items():
            with suppress(Exception):  # The env may not use it. If it does, its library names the id.
                register_env(name, load_pickle(spec))


def _import_file(reference: Reference, code: UserCode) -> ModuleType:
    file = reference.file
    if not (source := code.sources.get(str(file))):
        sources = collect_sources([f"{file}:{reference.name}"], UserCode(sources=code.sources)).sources
        if not (source := sources.get(str(file))):
            raise InputError(f"There is no file {file}. Check the path before the colon.", code="file_not_found")
        code.sources.update(sources)
        importing.serve(list(sources.values()))
    # As for a script, the file's neighbours can be imported. That matters for names that are computed.
    importing.search_also(file.parent)
    try:
        if source.entry:
            return importlib.import_module(source.entry)
        return importing.run_file(f"_snugrl_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}", source)
    except (Exception, SystemExit) as error:
        raise InputError(f"Loading {file} failed.\n{user_traceback(error)}", code="import_failed") from error
