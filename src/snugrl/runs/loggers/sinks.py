"""Where rows of metrics go: TensorBoard, W&B, or the user's own function."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugrl.config.references import UserCode
from snugrl.config.secrets import redact
from snugrl.config.settings import Settings
from snugrl.envs.user_code import as_listener, load_object
from snugrl.runs.folder import RunFolder


def _scalars(row: dict[str, Any]) -> dict[str, float]:
    return {
        name: value for name, value in row.items() if name not in ("seed", "step") and isinstance(value, int | float)
    }


class TensorBoard:
    """Writes TensorBoard event files, in a folder for each seed."""

    def __init__(self, folder: RunFolder) -> None:
        self._library, self._folder = importlib.import_module("tensorboardX"), folder.path / "tensorboard"
        self._writers: dict[int, Any] = {}

    def __call__(self, row: dict[str, Any]) -> None:
        if (seed := row["seed"]) not in self._writers:
            # A file's name holds the second at which it was opened, and a new process may open the next in the same.
            path = self._folder / f"seed-{seed}"
            self._writers[seed] = self._library.SummaryWriter(str(path), filename_suffix=f".{row['step']}")
        for name, value in _scalars(row).items():
            self._writers[seed].add_scalar(name, value, row["step"])
        self._writers[seed].flush()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()


class Wandb:
    """Logs to one W&B run for the whole folder. With several seeds, each has its metrics under `seed-N/`."""

    def __init__(self, folder: RunFolder, settings: Settings, run_id: str) -> None:
        self._only_seed = settings.seed if settings.seeds == 1 else None
        self._defined: set[str] = set()
        self._run = importlib.import_module("wandb").init(
            **settings.wandb.model_dump(),
            id=run_id,
            resume="allow",
            name=folder.location.name,
            dir=folder.path,
            config=redact(settings.as_dict()),
            settings={"quiet": True},
        )

    def __call__(self, row: dict[str, Any]) -> None:
        prefix = "" if row["seed"] == self._only_seed else f"seed-{row['seed']}/"
        if prefix not in self._defined:
            self._defined.add(prefix)
            self._run.define_metric(f"{prefix}*", step_metric=f"{prefix}step")
        self._run.log({prefix + name: value for name, value in (_scalars(row) | {"step": row["step"]}).items()})

    def close(self) -> None:
        self._run.finish()


READY = "ready\n"
"""What a logger's process reports first. Anything after that is the error that ended it."""
RETIRED = 75
"""Its exit status when the supervisor has asked it to exit."""


@dataclass(frozen=True)
class LoggerJob:
    """The logger that a process is to run, and the run that it follows."""

    name: str
    folder: Path
    settings: Settings
    code: UserCode

    def open_sink(self, run_id: str) -> Any:
        if self.name == "tensorboard":
            return TensorBoard(RunFolder(self.folder))
        if self.name == "wandb":
            return Wandb(RunFolder(self.folder), self.settings, run_id)
        return as_listener(load_object(self.name, self.code), self.name)
