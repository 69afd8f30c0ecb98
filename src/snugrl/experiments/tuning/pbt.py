"""Population-based training (Jaderberg et al. 2017): at each rung, the worst members become variants of the best.

A member's changes are written into its settings as schedules. So a resume keeps them, and a new run repeats them.
"""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from snugrl.algorithms.policies.resolving import learning_settings
from snugrl.config.keys import flatten
from snugrl.config.schedules import MAX_POINTS, Point, parse_schedule
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.errors import InputError, RunError
from snugrl.experiments.tuning.record import StudyRecord
from snugrl.experiments.tuning.search import Search
from snugrl.experiments.tuning.space import Choices, Dimension, Space
from snugrl.experiments.tuning.storage import Trial
from snugrl.runs.report.study_text import format_point
from snugrl.seeding import derive_seed

_GENERATIONS = 10
_REPLACED_SHARE = 0.25
_LOG_FACTOR = 2.0
_UNIFORM_STEP = 0.2


def pbt_rungs(record: StudyRecord) -> list[int]:
    """The steps at which members are compared, before the last."""
    every = record.options.rung or math.ceil(record.steps / _GENERATIONS)
    if record.steps > every * MAX_POINTS:
        least = math.ceil(record.steps / MAX_POINTS)
        message = f"pbt has up to {MAX_POINTS} generations, as a schedule has points. Use --rung {least} or more."
        raise InputError(message, code="setting_conflict")
    return list(range(every, record.steps, every))


def perturbable(space: Space, settings: Settings) -> list[str]:
    """The searched keys that may change while this run trains. The others pass unchanged to a copy."""
    floats = {
        prefix + key
        for prefix, own in ({"": settings} | learning_settings(settings)).items()
        for key in own.tunable_keys - {f"algo.{name}" for name in own.algo.floats_in_weights}
        if not prefix or key.startswith("algo.")
    }
    return [key for key in space if key in floats and all(type(value) in (int, float) for value in space[key].probes)]


def neighbours(dimension: Dimension, value: float, size: float) -> list[float]:
    """The values that are `size` usual steps from `value`. Only those of a logarithmic range may leave its bounds."""
    if isinstance(dimension, Choices):
        ordered = sorted(dimension.values)
        at = ordered.index(value)
        return ordered[max(0, at - 1) : at] + ordered[at + 1 : at + 2]
    if dimension.kind == "log":
        return [value / _LOG_FACTOR**size, value * _LOG_FACTOR**size]
    step = size * _UNIFORM_STEP * (dimension.high - dimension.low)
    step = math.ceil(step) if dimension.kind == "int" else step
    return [max(dimension.low, value - step), min(dimension.high, value + step)]


def pairings(scores: Mapping[int, float], rng: random.Random) -> dict[int, int]:
    """For each member that is replaced, the one that it copies. Higher scores are better, and NaN is a failure."""
    healthy = [number for number, score in sorted(scores.items()) if not math.isnan(score)]
    rng.shuffle(healthy)  # So that on a flat score it is not always the same ones.
    healthy.sort(key=lambda number: -scores[number])
    count = max(1, int(_REPLACED_SHARE * len(scores)))
    best, failed = healthy[:count], sorted(scores.keys() - healthy)
    worst = [number for number in healthy[len(scores) - count :] if number not in best]
    return {number: rng.choice(best) for number in (*worst, *failed)} if best else {}


class Population:
    """Trains a study's trials a generation at a time. Each step can be made again after a kill, to the same effect."""

    def __init__(self, search: Search) -> None:
        self._search, self._study, self._record = search, search.study, search.record

    def run(self) -> None:
        search, members = self._search, self._study.trials
        while len(members) < (self._record.options.trials or 0):
            self._study.ask()
        for rung in (*pbt_rungs(self._record), self._record.steps):
            self._train(rung)
            if search.runner.stopping:
                return
            if rung < self._record.steps:
                self._exploit(rung)
        for member in (member for member in members if member.status == "running"):
            search.end(member, "failed" if member.notes.error else "finished")

    def _train(self, rung: int) -> None:
        """Gives each member a score at this rung. If all fail, none is given up, since the cause may pass."""
        search, members = self._search, self._study.trials
        for member in (member for member in members if rung not in member.scores):
            search.start(member, rung)
        for member, score in search.outcomes():
            if score is not None:
                self._study.report(member, rung, score)
        failed = [] if search.runner.stopping else [member for member in members if rung not in member.scores]
        for member in (member for member in failed if not member.notes.error):
            search.note_missing_score(member)
        if len(failed) == len(members):
            message = f"Every member has failed before step {rung:,}. The first:\n{members[0].notes.error}"
            raise RunError(message, code="no_winner")
        for member in failed:
            self._study.report(member, rung, math.nan)

    def _exploit(self, rung: int) -> None:
        members, sign = self._study.trials, self._study.objective.sign
        rng = random.Random(derive_seed(self._record.seed, "exploit", rung))
        for number, source in pairings({each.number: sign * each.scores[rung] for each in members}, rng).items():
            if members[number].notes.rung < rung:
                self._replace(members[number], members[source], rung)

    def _replace(self, member: Trial, source: Trial, rung: int) -> None:
        folders, space = self._search.folders, self._record.space
        rng = random.Random(derive_seed(self._record.seed, "exploit", rung, member.number))
        settings, changes, point = folders[source.name].read_settings(), dict[str, Any](), source.point
        flat = flatten(settings.as_dict())
        # Just past the checkpoint, whose last update still had the old value, and so in float32 too.
        step = folders.latest_step(source.name)
        step += 1 + (step >> 23)
        for key in perturbable(space, settings):
            size = rng.uniform(0.5, 1.5)  # Copies share their seeds, so two with the same values would be one member.
            valid = [each for each in neighbours(space[key], point[key], size) if _is_valid(settings, key, each)]
            if valid and (value := rng.choice(valid)) != point[key]:
                point[key], changes[key] = value, _extended(flat[key], step, value)
        folders.copy(source.name, member.name, changes)
        # A schedule of the learning rate would otherwise take the place of its decay.
        schedules = {
            f"{key}_decay_to": flat.get(f"{key}_decay_to", flat["algo.lr_decay_to"])
            for key in changes
            if key.endswith("algo.lr")
        }
        notes, why = member.notes, f", having failed: {member.notes.error}" if member.notes.error else ""
        notes.ancestor, member.drawn = source.ancestor, source.drawn
        notes.perturbed = source.notes.perturbed | {key: point[key] for key in changes}
        notes.schedules = schedules | source.notes.schedules | changes
        notes.steps, notes.rung, notes.error, notes.refused = source.notes.steps, rung, None, False
        notes.copied.append([rung, source.number])
        self._study.save(member)
        self._search.say(f"At {rung:,} steps {member.name} copies {source.name}, with {format_point(point)}{why}")


def _is_valid(settings: Settings, key: str, value: float) -> bool:
    with suppress(InputError):
        with_changes(settings, {key: value})
        return True
    return False


def _extended(value: float | str, step: int, then: float) -> str:
    """A constant or a schedule of steps, with one more point. A rollout may be longer than a generation."""
    points = parse_schedule(value).points if isinstance(value, str) else [Point(0, value)]
    kept = [f"{point.step}:{point.value!r}" for point in points if point.step != step]
    return f"steps({','.join(kept)},{step}:{then!r})"
