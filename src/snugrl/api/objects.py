"""Packs the Python objects among a caller's settings, so that the trainer can have them."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snugrl.config.references import OBJECT_PREFIX, REGISTRATION, UserCode
from snugrl.config.resolve import CODE_CLASSES, CODE_LISTS, OPPONENTS
from snugrl.errors import InputError
from snugrl.runs.code import stored_code
from snugrl.runs.folder import RunFolder


def hand_over(given: Mapping[str, Any], config: Path | None) -> tuple[dict[str, Any], UserCode]:
    """The settings with names in place of objects, and the objects by those names."""
    settings, objects = {key: _plain(value) for key, value in given.items()}, {}
    copies: dict[str, Path] = {}
    if config and "env" not in given:
        # A run's config.yaml repeats it, with the code that it was given.
        beside = RunFolder(config.parent)
        if config == beside.config and beside.provenance.exists():
            stored = stored_code(beside.code)[0]
            objects, copies = dict(stored.objects), stored.copies

    def named(value: Any, name: str) -> Any:
        if isinstance(value, str):
            return value
        if not callable(value) and name != "env":
            raise InputError(f"The {name} is a {type(value).__name__}. Give a function, a class or file.py:name.")
        if not callable(value):
            raise InputError(
                f"The {name} is a {type(value).__name__} object, and a live env cannot be copied faithfully. "
                "Give its id, or a function or class that builds it, such as `lambda: MyEnv()`."
            )
        objects[name] = _pickled(value, name)
        return OBJECT_PREFIX + name

    if "env" in settings:
        settings["env"] = named(settings["env"], "env")
        registry = getattr(sys.modules.get("gymnasium"), "registry", {})
        if (spec := registry.get(settings["env"])) and not str(spec.entry_point).startswith(("gymnasium.", "ale_py")):
            objects[REGISTRATION] = _pickled(spec, "env")
    for key in (key for key in CODE_CLASSES if settings.get(key) is not None):
        settings[key] = named(settings[key], "algorithm" if key == "algo.name" else key.partition(".")[2])
    for key in (key for key in CODE_LISTS if key in settings):
        listed = settings[key] if isinstance(settings[key], list) else [settings[key]]
        settings[key] = [named(each, f"{key[:-1]}-{index}") for index, each in enumerate(listed)]
    if opponents := settings.get(OPPONENTS):
        listed = opponents if isinstance(opponents, dict | list) else [opponents]
        names = [named_opponent(each, f"opponent-{index}", objects) for index, each in enumerate(listed)]
        shares = dict(zip(names, opponents.values(), strict=True)) if isinstance(opponents, dict) else None
        settings[OPPONENTS] = shares or (names if isinstance(opponents, list) else names[0])
    return settings, UserCode(objects, copies)


def named_opponent(opponent: Any, name: str, objects: dict[str, bytes]) -> Any:
    """A function is added to `objects` under `name`."""
    if not callable(opponent):
        return str(_plain(opponent))
    objects[name] = _pickled(opponent, name)
    return OBJECT_PREFIX + name


def _plain(value: Any) -> Any:
    """NumPy scalars, paths and tuples as the plain data that config.yaml will hold."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0 else value


def _pickled(value: Any, name: str) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise InputError(
            f"The {name} cannot be handed to the trainer: {error}.\n"
            "Create locks, sockets and open files inside the function, or name it as file.py:name."
        ) from None
