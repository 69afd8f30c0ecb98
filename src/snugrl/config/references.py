"""How settings name the user's code, and how that code travels to the trainer."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

OBJECT_PREFIX = "object:"
"""`object:env` stands for a Python object that was handed over directly."""
REGISTRATION = "registration"
"""The name under which an id that the caller registered with Gymnasium travels."""
REGISTRY = "registry"
"""The name under which all such ids travel, for an object that may make any of them."""
LIVE_EVAL_ENV = "eval-instance"
"""The name of a live instance that is evaluated on, and so plays one episode at a time."""
IMPORTED = "imported"
"""Stands among the objects in `UserCode.imports`, for the modules that the trainer was seen to import."""
CURRENT, POOL, RANDOM = BUILT_IN_OPPONENTS = ("current", "pool", "random")
BUILT_IN_LOGGERS = {"tensorboard": "tensorboardX", "wandb": "wandb"}
"""The module that each needs. Its name is also that of its extra."""


@dataclass(frozen=True)
class Reference:
    """A name in a Python file, written `file.py:name`."""

    file: Path
    name: str

    @classmethod
    def parse(cls, text: str) -> Reference | None:
        file, _, name = text.rpartition(":")
        return cls(Path(file), name) if file.endswith(".py") else None

    @classmethod
    def anchor(cls, text: str, base: Path) -> str:
        """`text` with its file made absolute: from `base` if it is there, else from the working directory."""
        reference = cls.parse(text)
        if reference is None:
            return text
        file = reference.file.expanduser()
        return f"{(base / file if (base / file).exists() else file).resolve()}:{reference.name}"


def anchor_opponent(name: str, base: Path) -> str:
    """Makes an opponent's file or run folder absolute. A folder may end in `@STEP` or `@best`."""
    if name.lower() in BUILT_IN_OPPONENTS:
        return name.lower()
    for run, at, step in ((name, "", ""), name.rpartition("@")):
        if run and (folder := next((path for path in (base / run, Path(run).expanduser()) if path.is_dir()), None)):
            return f"{folder.resolve()}{at}{step}"
    return Reference.anchor(name, base)


def names_a_run(opponent: str) -> bool:
    """Whether an opponent is a run folder, and not a built-in one or code. Its path must already be absolute."""
    return opponent not in BUILT_IN_OPPONENTS and not is_code(opponent)


def is_code(name: str) -> bool:
    """Whether using an env, algorithm, opponent or the like of this name imports or unpickles what the name says."""
    return bool(Reference.parse(name)) or (":" in name and not Path(name).is_absolute())


@dataclass(frozen=True)
class Source:
    """One of the user's Python files. It is run from `text`, so an edit cannot reach a run that is under way."""

    text: bytes
    file: Path
    """Where it is now, or was last."""
    modules: tuple[str, ...] = ()
    """The names under which it is imported."""
    entry: str = ""
    """The one of those that `file.py:name` stands for, if the file imports relative to its package."""


@dataclass(frozen=True)
class UserCode:
    """The pickled objects and source files that settings name, which another process needs to load them."""

    objects: dict[str, bytes] = field(default_factory=dict)
    """Cloudpickles by name."""
    sources: dict[str, Source] = field(default_factory=dict)
    """By the path that each had when the run began."""
    imports: dict[str, list[str]] = field(default_factory=dict)
    """The modules that each of the objects needs."""
    live: dict[str, Any] = field(default_factory=dict, compare=False)
    """Callbacks and loggers that run in the calling process, by name. No other process gets them."""
    unsaved: dict[str, Any] = field(default_factory=dict, compare=False)
    """Objects that this process uses as they are, by name. A folder has only those that are also in `objects`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return UserCode, (self.objects, self.sources, self.imports)
