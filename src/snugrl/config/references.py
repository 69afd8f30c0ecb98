"""How settings name the user's code, and how that code travels to the trainer."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

OBJECT_PREFIX = "object:"
"""`object:env` stands for a Python object that was handed over directly."""
REGISTRATION = "registration"
"""The name under which an id that the caller registered with Gymnasium travels."""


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


@dataclass(frozen=True)
class UserCode:
    """What it takes to load the code that settings name, beyond the settings themselves."""

    objects: dict[str, bytes] = field(default_factory=dict)
    """Cloudpickles by name."""
    copies: dict[str, Path] = field(default_factory=dict)
    """Stand-ins for files that are gone, by the original's path."""
