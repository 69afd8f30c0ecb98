"""A sweep's grid of hyperparameters, and its record in sweep.json."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from snugrl.algorithms.resolve import AS_A_GAME, absolute_paths, resolve
from snugrl.config.secrets import holds_secret, redact
from snugrl.config.settings import Settings
from snugrl.errors import InputError
from snugrl.migrations import is_format_1_sweep
from snugrl.runs.trust import code_references, signatures
from snugrl.system.files import FORMAT, read_json, write_json

SWEEP_LIMITS = {"cores": None, "memory": None, "device": "auto", "cluster": None}
"""The settings that limit the whole sweep, with their defaults."""
SWEEP_FILE = "sweep.json"
_MAX_RUNS = 10_000
_SAMPLE_SIZE = 16


def parse_grid(vary: Mapping[str, Any], fixed: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every combination of the values of `vary`."""
    if not vary:
        raise InputError("A sweep needs something to vary, as in --vary algo.lr=[1e-4,3e-4].", code="invalid_grid")
    axes: dict[str, list[Any]] = {}
    for key, values in vary.items():
        if not isinstance(values, list) or not values:
            message = f"--vary {key} needs a list of values, without spaces: --vary {key}=[A,B]."
            raise InputError(message, code="invalid_grid")
        if any(isinstance(value, str) and value.count("(") != value.count(")") for value in values):
            message = f'--vary {key}: put each value that holds a comma in quotes, as in ["linear(1e-3,0)",1e-4].'
            raise InputError(message, code="invalid_grid")
        if key in fixed:
            raise InputError(f"{key} is given twice. Keep one.", code="duplicate_key")
        if key in SWEEP_LIMITS:
            message = f"{key} limits the whole sweep, and cannot be varied. Give it once: {key}=VALUE."
            raise InputError(message, code="invalid_grid")
        if len({repr(value) if isinstance(value, list | dict) else value for value in values}) < len(values):
            message = f"--vary {key} lists a value twice. For repeats, vary seed or give seeds=N."
            raise InputError(message, code="invalid_grid")
        axes[key] = values
    if (size := math.prod(map(len, axes.values()))) > _MAX_RUNS:
        message = f"The grid has {size:,} runs, and a sweep takes up to {_MAX_RUNS:,}. Vary less."
        raise InputError(message, code="grid_too_large")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def format_label(varied: Mapping[str, Any]) -> str:
    return " ".join(
        f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for key, value in redact(varied).items()
    )


def resolve_run(config: Mapping[str, Any], varied: Mapping[str, Any]) -> Settings:
    try:
        return resolve(config)
    except InputError as error:
        raise InputError(f"With {format_label(varied)}: {error}", code=error.code) from None


def _is_folder_name(name: str) -> bool:
    return bool(name) and Path(name).name == name and not name.startswith(".")


@dataclass
class Sweep:
    """A grid search, as sweep.json holds it. All settings are by dotted key."""

    fixed: dict[str, Any]
    """The settings that every run has."""
    runs: dict[str, dict[str, Any]]
    """What each varies, by the name of its folder."""
    shared: dict[str, Any]
    """The values of `SWEEP_LIMITS`."""
    changes: dict[str, Any] = field(default_factory=dict)
    """What resumes have changed in every run."""
    threads: int | None = None
    """The threads of each run that names no number."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For runs that vary the name of a file, those settings with its absolute path."""
    signatures: list[str] = field(default_factory=list)
    """The signatures of the names of code that the user has given it."""

    @classmethod
    def from_grid(cls, fixed: dict[str, Any], grid: Sequence[dict[str, Any]], shared: dict[str, Any]) -> Sweep:
        names = (re.sub(r"[^\w.=+-]+", "_", format_label(varied))[:80].strip("_") for varied in grid)
        width = len(str(len(grid) - 1))
        runs = {f"{n:0{width}d}-{name}": grid[n] for n, name in enumerate(names)}
        files = {
            name: absolute
            for name, varied in runs.items()
            if (absolute := absolute_paths(varied, Path.cwd())) != varied
        }
        return cls(fixed, runs, shared, files=files)

    @staticmethod
    def exists_at(path: Path) -> bool:
        return (path / SWEEP_FILE).is_file()

    @classmethod
    def read(cls, path: Path) -> Sweep:
        data = read_json(path / SWEEP_FILE)
        try:
            sweep = TypeAdapter(cls).validate_python(data)
        except ValidationError:
            sweep = None
        if not sweep or not sweep.runs or not all(map(_is_folder_name, sweep.runs)):
            message = f"{path / SWEEP_FILE} is not a sweep's. Restore it from a copy, or resume each run by itself."
            raise InputError(message, code="damaged_record")
        if link := next((path / name for name in sweep.runs if (path / name).is_symlink()), None):
            message = f"{link} is a link, and a sweep writes only inside its own folder. Put the run there."
            raise InputError(message, code="link_in_folder")
        return sweep

    def write(self, path: Path) -> None:
        private = holds_secret([self.fixed, self.changes, *self.runs.values()])
        write_json(path / SWEEP_FILE, {"format": FORMAT, **asdict(self)}, private=private)

    def same_grid(self, other: Sweep) -> bool:
        same_runs = list(self.runs.values()) == list(other.runs.values())
        same_files = is_format_1_sweep(self.threads) or list(self.files.values()) == list(other.files.values())
        return same_runs and same_files and self.fixed in (other.fixed, other.fixed | AS_A_GAME)

    def missing_runs(self, path: Path) -> list[str]:
        """The runs whose folders are still to be made."""
        return [] if is_format_1_sweep(self.threads) else [run for run in self.runs if not os.path.lexists(path / run)]

    def sample(self) -> list[str]:
        """Few enough runs to read before any starts: the first, and one for each way of using a GPU."""
        by_gpu_use = {
            (repr(varied.get("gpu_memory")), repr(varied.get("env_gpu_memory"))): name
            for name, varied in self.runs.items()
        }
        return list(dict.fromkeys([*itertools.islice(self.runs, _SAMPLE_SIZE), *by_gpu_use.values()]))

    def config(self, name: str) -> dict[str, Any]:
        return self.fixed | self.runs[name] | self.files.get(name, {})

    def label(self, name: str) -> str:
        """Runs that differ only in a secret are told apart by their number."""
        label = format_label(self.runs[name])
        return f"{label} ({name.partition('-')[0]})" if holds_secret(self.runs[name]) else label

    def code_names(self) -> list[str]:
        configs = (*map(self.config, self.runs), self.changes)
        return list(dict.fromkeys(name for config in configs for name in code_references(config)))

    def sign(self, names: Collection[str]) -> None:
        self.signatures = list(dict.fromkeys([*self.signatures, *signatures(names)]))
