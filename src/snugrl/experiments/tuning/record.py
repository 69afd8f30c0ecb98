"""What a study searches and how, as tune.json holds it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from snugrl.config.fields import Group, Name, OptionalDuration, PositiveCount
from snugrl.config.secrets import holds_secret
from snugrl.config.validation import build_group
from snugrl.errors import InputError
from snugrl.experiments.tuning.space import Space, parse_space, probe_points
from snugrl.runs.trust import code_references
from snugrl.system.files import FORMAT, read_json, write_json

TUNE_FILE = "tune.json"
MAX_TRIALS = 10_000
MAX_FRESH_SEEDS = 100
_POPULATION = 8


class TuneOptions(Group):
    """The options of `tune`, apart from its space and its settings."""

    trials: Annotated[PositiveCount, Field(le=MAX_TRIALS)] | None = None
    time: OptionalDuration = None
    scheduler: Annotated[Literal["asha", "pbt", "none"], Name] = "asha"
    sampler: Annotated[Literal["tpe", "random"], Name] = "tpe"
    metric: Annotated[str, Field(pattern=r"^-?[^-]")] = "eval_return"
    rung: PositiveCount | None = None
    finalists: Annotated[PositiveCount, Field(le=100)] = 3
    fresh_seeds: Annotated[PositiveCount, Field(ge=2, le=MAX_FRESH_SEEDS)] = 5

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> TuneOptions:
        """From those that the user has given, where None stands for the default."""
        options = build_group(cls, {name: value for name, value in given.items() if value is not None}, "--")
        if options.scheduler == "pbt":
            if options.time or options.trials == 1:
                message = "pbt trains a population for `steps`. Give its size as --trials 2 or more, and no --time."
                raise InputError(message, code="setting_conflict")
            return options.model_copy(update={"trials": options.trials or _POPULATION})
        if not options.trials and not options.time:
            raise InputError("A search needs a limit. Add --trials 40, or --time 30m.", code="invalid_argument")
        if options.rung and options.scheduler == "none":
            raise InputError("--scheduler none has no rungs. Leave out --rung.", code="setting_conflict")
        return options


@dataclass
class StudyRecord:
    """A study's definition. All settings are by dotted key."""

    fixed: dict[str, Any]
    """The settings that the user gave every trial."""
    shared: dict[str, Any]
    """The values of `SWEEP_LIMITS`."""
    search: dict[str, Any]
    """The space, as `parse_space` reads it."""
    start: dict[str, Any]
    """The first trial's point, if the space is the algorithm's own."""
    options: TuneOptions
    steps: int
    seed: int
    seeds: int
    """These three are as the first point resolves them."""
    threads: int = 1
    signatures: list[str] = field(default_factory=list)
    """The signatures of the names of code that the user has given it."""

    @staticmethod
    def exists_at(path: Path) -> bool:
        return (path / TUNE_FILE).is_file()

    @classmethod
    def read(cls, path: Path) -> StudyRecord:
        try:
            return TypeAdapter(cls).validate_python(read_json(path / TUNE_FILE))
        except ValidationError:
            message = f"{path / TUNE_FILE} is not a study's. Restore it from a copy."
            raise InputError(message, code="damaged_record") from None

    def write(self, path: Path) -> None:
        data = {"format": FORMAT, **asdict(self), "options": self.options.model_dump()}
        write_json(path / TUNE_FILE, data, private=self.is_private)

    @property
    def is_private(self) -> bool:
        return holds_secret([self.fixed, self.search])

    @cached_property
    def space(self) -> Space:
        return parse_space(self.search)

    def config(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """The dotted keys of a run at this point of the space."""
        return {"steps": self.steps, **self.fixed, **point}

    def probe_configs(self) -> list[dict[str, Any]]:
        return [self.config(point) for point in probe_points(self.space)]

    def code_names(self) -> list[str]:
        return list(dict.fromkeys(name for config in self.probe_configs() for name in code_references(config)))

    def trial_seed(self, number: int) -> int:
        """Each trial has seeds of its own, so that the search does not fit the settings to one seed's luck.

        A population has the same ones. A seed fixes the evaluation episodes, and an easy set would take it over.
        """
        return self.seed + (0 if self.options.scheduler == "pbt" else number * self.seeds)

    @property
    def choosing_seeds(self) -> range:
        """The seeds on which the finalists are compared. No trial has them."""
        first = self.seed + MAX_TRIALS * self.seeds
        return range(first, first + math.ceil(self.options.fresh_seeds / 2))

    @property
    def scoring_seeds(self) -> range:
        """The seeds on which the winner is scored. Nothing is chosen on them."""
        first = self.choosing_seeds.start + MAX_FRESH_SEEDS
        return range(first, first + self.options.fresh_seeds)

    def difference(self, other: StudyRecord) -> str | None:
        """What makes `other` another study. Its time, finalists and trials may change, except PBT's trials."""
        free = {"time", "finalists"} | (set() if self.options.scheduler == "pbt" else {"trials"})
        own, others = (
            each.fixed | {f"--{name.replace('_', '-')}": value for name, value in each.options if name not in free}
            for each in (self, other)
        )
        if self.search != other.search and not (self.start and other.start):
            return "--search"
        return next((key for key in own | others if own.get(key) != others.get(key)), None)
