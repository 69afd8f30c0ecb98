"""A study's trials in Optuna's SQLite storage, which is the one record of how far the search has come."""

from __future__ import annotations

import math
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial
from pydantic import Field, TypeAdapter, ValidationError
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from snugrl.errors import InputError, RunError
from snugrl.experiments.tuning.objective import Objective
from snugrl.experiments.tuning.record import StudyRecord
from snugrl.experiments.tuning.space import Choices, Dimension, as_scalar
from snugrl.seeding import derive_seed
from snugrl.system.files import create

STUDY_FILE, STUDY_NAME = "study.db", "snugrl"
_NOTES = "snugrl"
_STATUS = {TrialState.COMPLETE: "finished", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}
_SCHEDULE = r"^(?i:steps|linear|cosine) *\([\w\s.,:+-]*\)$"
_BEST_SHARE = 0.25
_FEWEST_FOR_IMPORTANCE = 5


@dataclass
class Notes:
    """What snugrl keeps on a trial, as one of its user attributes."""

    steps: int = 0
    seconds: float = 0.0
    eval_return: float | None = None
    rung: int = 0
    """The last rung after which its fate has been settled."""
    error: str | None = None
    refused: bool = False
    ancestor: int | None = None
    """Under PBT, the trial for which its values were drawn, if it is a copy."""
    perturbed: dict[str, int | float] = field(default_factory=dict)
    """Under PBT, the values that have replaced those that were drawn."""
    schedules: dict[str, float | Annotated[str, Field(pattern=_SCHEDULE)]] = field(default_factory=dict)
    """Under PBT, the settings that take a new run through the same values at the same steps."""
    copied: list[list[int]] = field(default_factory=list)
    """Under PBT, each rung at which it became a copy, and of which trial."""


_NOTES_TYPE = TypeAdapter(Notes)


@dataclass
class Trial:
    """One trial, as it is stored."""

    number: int
    drawn: dict[str, Any]
    status: str = "running"
    scores: dict[int, float] = field(default_factory=dict)
    """By rung. NaN where a member of a population has failed."""
    notes: Notes = field(default_factory=Notes)

    @property
    def name(self) -> str:
        """That of its folder."""
        return f"trial-{self.number:03d}"

    @property
    def ancestor(self) -> int:
        return self.number if self.notes.ancestor is None else self.notes.ancestor

    @property
    def point(self) -> dict[str, Any]:
        """Its current values."""
        return self.drawn | self.notes.perturbed

    @property
    def score(self) -> float | None:
        """At its last rung."""
        score = self.scores[max(self.scores)] if self.scores else math.nan
        return None if math.isnan(score) else score


class Study:
    """Optuna's study of a search. Each change is on the disk when its method returns. Open it by `open_study`."""

    def __init__(self, record: StudyRecord, storage: optuna.storages.RDBStorage) -> None:
        self._record, self._storage, self.objective = record, storage, Objective(record.options.metric)
        self._study = optuna.load_study(study_name=STUDY_NAME, storage=storage)
        self._distributions = {key: _distribution(each) for key, each in record.space.items()}
        self.trials = [self._from_optuna(each) for each in self._study.get_trials(deepcopy=False)]
        drawn = [trial.drawn for trial in self.trials]
        for trial in self.trials:
            trial.drawn = drawn[trial.ancestor]

    def ask(self) -> Trial:
        """Draws the next trial."""
        record, number = self._record, len(self.trials)
        if record.start and not number:
            params = {key: as_scalar(value) for key, value in record.start.items()}
        else:
            # A sampler with one seed for the whole study would draw the first trials again after each resume.
            seed = derive_seed(record.seed, "trial", number) % 2**32
            kind = optuna.samplers.TPESampler if record.options.sampler == "tpe" else optuna.samplers.RandomSampler
            # Optuna's own `ask` stores one value at a time, and hides failed trials from the sampler.
            copy = optuna.create_study(direction=self._study.direction, sampler=kind(seed=seed))
            copy.add_trials(map(_failed_as_worst, self._study.get_trials(deepcopy=False)))
            params = copy.ask(self._distributions).params
        drawn = create_trial(state=TrialState.RUNNING, params=params, distributions=self._distributions)
        self._study.add_trial(drawn)
        self.trials.append(Trial(number, self._values(params)))
        return self.trials[-1]

    def save(self, trial: Trial) -> None:
        """Stores its notes."""
        self._live(trial).set_user_attr(_NOTES, asdict(trial.notes))

    def report(self, trial: Trial, rung: int, score: float) -> None:
        """Stores its notes, and then its score at a rung."""
        self.save(trial)
        if rung not in trial.scores:
            self._live(trial).report(score, rung)
            trial.scores[rung] = score

    def end(self, trial: Trial, status: str) -> None:
        """`status` is `finished`, `pruned` or `failed`."""
        self.save(trial)
        state = next(state for state, name in _STATUS.items() if name == status)
        self._study.tell(trial.number, trial.score if status == "finished" else None, state)
        trial.status = status

    def ranked(self) -> list[Trial]:
        """The trials, best first: by how far they got, and then by their scores there. Failed ones come last."""

        def rank(trial: Trial) -> tuple[bool, bool, int, float]:
            if trial.status == "failed" or trial.score is None:
                return True, True, 0, 0.0
            finished = trial.status == "finished"
            return False, not finished, 0 if finished else -max(trial.scores), -self.objective.sign * trial.score

        return sorted(self.trials, key=rank)

    def importances(self) -> dict[str, float]:
        """How much each setting sets the best quarter of the ranking apart, by PED-ANOVA. They add up to 1."""
        ended = [trial for trial in self.ranked() if trial.status != "running"]
        if len(ended) < _FEWEST_FOR_IMPORTANCE or len({trial.score for trial in ended}) == 1:
            return {}
        ranking, stored = optuna.create_study(), self._study.get_trials(deepcopy=False)
        ranking.add_trials(
            create_trial(params=stored[trial.number].params, distributions=self._distributions, value=rank)
            for rank, trial in enumerate(ended)
        )
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_BEST_SHARE)
        found = optuna.importance.get_param_importances(ranking, evaluator=evaluator)
        return {key: float(share) for key, share in found.items()}

    def attribute(self, name: str, default: Any = None) -> Any:
        return self._study.user_attrs.get(name, default)

    def set_attribute(self, name: str, value: Any) -> None:
        self._study.set_user_attr(name, value)

    def _live(self, trial: Trial) -> optuna.Trial:
        study_id = self._storage.get_study_id_from_name(STUDY_NAME)
        return optuna.Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number))

    def _values(self, params: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for key, each in self._record.space.items():
            listed = {as_scalar(value): value for value in each.values} if isinstance(each, Choices) else {}
            values[key] = listed.get(params[key], params[key])
        return values

    def _from_optuna(self, stored: FrozenTrial) -> Trial:
        """The folder may be a stranger's, so nothing passes that could name code which the user has not seen."""
        with suppress(ValidationError, KeyError):
            notes = _NOTES_TYPE.validate_python(stored.user_attrs.get(_NOTES, {}))
            status, space = _STATUS.get(stored.state, "running"), self._record.space
            changed = notes.perturbed.keys() | notes.schedules.keys()
            if stored.distributions == self._distributions and changed <= {
                *space,
                *(f"{key}_decay_to" for key in space),
            }:
                return Trial(
                    stored.number, self._values(stored.params), status, dict(stored.intermediate_values), notes
                )
        message = f"Trial {stored.number} in {STUDY_FILE} is not one of this study's. Restore that from a copy."
        raise InputError(message, code="damaged_record")


@contextmanager
def open_study(record: StudyRecord, path: Path) -> Iterator[Study]:
    """The study in the folder `path`. If it has none yet, the folder must be locked."""
    file, verbosity = path / STUDY_FILE, optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        if not os.path.lexists(file):
            _create(record, file)
        with _connected(file) as storage:
            yield Study(record, storage)
    except (SQLAlchemyError, sqlite3.Error, optuna.exceptions.StorageInternalError) as error:
        cause = getattr(error.__cause__, "orig", None) or getattr(error, "orig", error)
        message = f"{file} cannot be used: {cause}. Free some disk space, or restore it from a copy."
        raise RunError(message, code="study_unusable") from error
    finally:
        optuna.logging.set_verbosity(verbosity)


def _create(record: StudyRecord, file: Path) -> None:
    """Makes the database aside, since a kill between two of its tables would spoil it."""
    draft = file.with_name(f".{file.name}.partial")
    draft.with_name(f"{draft.name}-journal").unlink(missing_ok=True)
    create(draft, private=record.is_private).close()
    with _connected(draft) as storage:
        direction = StudyDirection.MAXIMIZE if Objective(record.options.metric).sign > 0 else StudyDirection.MINIMIZE
        optuna.create_study(storage=storage, study_name=STUDY_NAME, direction=direction)
    draft.rename(file)


@contextmanager
def _connected(file: Path) -> Iterator[optuna.storages.RDBStorage]:
    storage = optuna.storages.RDBStorage(URL.create("sqlite", database=str(file)).render_as_string())
    try:
        yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


def _distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(list(map(as_scalar, dimension.values)))
    if dimension.kind == "int":
        return IntDistribution(int(dimension.low), int(dimension.high))
    return FloatDistribution(dimension.low, dimension.high, log=dimension.kind == "log")


def _failed_as_worst(trial: FrozenTrial) -> FrozenTrial:
    """TPE ranks a pruned trial with no score last, and so keeps away from where trials fail."""
    if trial.state != TrialState.FAIL:
        return trial
    return create_trial(state=TrialState.PRUNED, params=trial.params, distributions=trial.distributions)
