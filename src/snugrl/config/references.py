"""How settings name the user's code, and how that code travels to the trainer."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

OBJECT_PREFIX = "object:"
"""`object:env` stands for a Python object that was handed over directly."""
REGISTRATION = "registration"
"""The name under which an id that the caller registered with Gymnasium travels."""
CURRENT, POOL, RANDOM = BUILT_IN_OPPONENTS = ("current", "pool", "random")
BUILT_IN_LOGGERS = {"tensorboard": "tensorboardX", "wandb": "wandb"}
"""Each is also the name of its extra, and comes with the module that it needs."""


@dataclass(frozen=True)
class Reference:
    """`file.py:name`."""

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
    """Makes an opponent's file or run folder absolute."""
    if name.lower() in BUILT_IN_OPPONENTS:
        return name.lower()
    folder = next((path for path in (base / name, Path(name).expanduser()) if path.is_dir()), None)
    return str(folder.resolve()) if folder else Reference.anchor(name, base)


def names_a_run(opponent: str) -> bool:
    """Otherwise an anchored opponent is built in, or is code."""
    is_code = Reference.parse(opponent) or (":" in opponent and not Path(opponent).is_absolute())
    return opponent not in BUILT_IN_OPPONENTS and not is_code


@dataclass(frozen=True)
class UserCode:
    """What it takes to load the code that settings name, beyond the settings themselves."""

    objects: dict[str, bytes] = field(default_factory=dict)
    """Cloudpickles by name."""
    copies: dict[str, Path] = field(default_factory=dict)
    """Stand-ins for files that are gone, by the original's path."""
