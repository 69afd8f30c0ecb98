"""Makes a study's record from the user's arguments, and refuses what could not work before any trial starts."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from snugrl.algorithms.auto import is_auto
from snugrl.algorithms.resolve import absolute_paths, given_keys, merge_config, resolve, resolve_with_reasons
from snugrl.config.fields import tunable_floats
from snugrl.config.references import UserCode
from snugrl.config.secrets import scrub_secrets
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.errors import InputError, RefusedError, RunError
from snugrl.experiments.commands import with_own_settings
from snugrl.experiments.jobs import PlanJob
from snugrl.experiments.sweeps.grid import SWEEP_LIMITS, resolve_run
from snugrl.experiments.tuning.asha import are_alike, asha_rungs
from snugrl.experiments.tuning.objective import Objective
from snugrl.experiments.tuning.pbt import pbt_rungs, perturbable
from snugrl.experiments.tuning.record import StudyRecord, TuneOptions
from snugrl.experiments.tuning.space import (
    Choices,
    Range,
    Space,
    built_in_space,
    parse_space,
    probe_points,
    space_as_data,
)
from snugrl.resources.budget import allocate_resources
from snugrl.runtime.choosing import env_traits
from snugrl.runtime.session import Session
from snugrl.system.files import to_json

_NOT_SEARCHED = dict.fromkeys(SWEEP_LIMITS, "It limits the whole study")
_NOT_SEARCHED |= dict.fromkeys(("seed", "seeds"), "Each trial gets `seeds` seeds of its own")


def new_record(
    given: Mapping[str, Any], config: Path | None, search: Mapping[str, Any], options: TuneOptions, code: UserCode
) -> StudyRecord:
    """A searched setting takes the place of the same one in `config`."""
    space = _checked_space(search, given)
    fixed = {key: value for key, value in merge_config(given, config).items() if key not in space}
    shared = {key: fixed.pop(key, default) for key, default in SWEEP_LIMITS.items()}
    point = probe_points(space)[0]
    (flat,) = with_own_settings([fixed | point], code)
    first = resolve_run(flat, point) if space else resolve(flat)
    if is_auto(fixed) and "env" in fixed:  # Once, so that no trial has to build the env for it.
        fixed["algo.name"] = flat["algo.name"]
    space, start = (space, {}) if space else built_in_space(_for_its_env(first, flat, code), fixed)
    plain = json.loads(to_json([fixed, shared, space_as_data(space), start]))
    return StudyRecord(*plain, options=options, steps=first.steps, seed=first.seed, seeds=first.seeds)  # type: ignore[misc]


def _for_its_env(settings: Settings, flat: Mapping[str, Any], code: UserCode) -> Settings:
    """The settings with the defaults for the env's traits, so that the first trial is what `train` would run."""
    with suppress(InputError, RunError, RefusedError):  # `try_env` and the trials report what is wrong with the env.
        if not settings.cluster:
            return resolve_with_reasons(flat, env_traits(flat, code)).settings
    return settings


def checked_points(record: StudyRecord, code: UserCode) -> list[Settings]:
    """The settings at the ends of each range, and with each listed value. Raises if the study cannot use one."""
    if record.scoring_seeds.stop > 2**32:
        message = f"seed={record.seed} leaves no room for the seeds of the trials. Use a smaller one."
        raise InputError(message, code="invalid_setting")
    points, checked = probe_points(record.space), []
    for point, flat in zip(points, with_own_settings(record.probe_configs(), code), strict=True):
        try:
            checked.append(resolve_run(flat, point))
        except InputError as error:
            floats = any(isinstance(each, Range) and each.kind != "int" for each in record.space.values())
            if floats and "whole number" in str(error):
                error.args = (f"{error} Search whole numbers with int(LOW,HIGH) or a list.",)
            raise
    _check_scheduler(record, checked)
    if Objective(record.options.metric).name == "eval_return" and not all(each.eval.episodes for each in checked):
        message = "eval.episodes=0 gives no eval_return to optimise. Use eval.episodes=10, or another --metric."
        raise InputError(message, code="setting_conflict")
    return checked


def try_env(record: StudyRecord, code: UserCode, session: Session) -> None:
    """Plans a point, which also compiles its programs. Raises an error that three points of the space share.

    That finds an env that is missing or unsuitable, a misspelt key under `env_args`, and for PBT a float that a
    user's algorithm cannot change.
    """
    probes = {key: each.probes for key, each in record.space.items()}
    corners = [{key: own[at % len(own)] for key, own in probes.items()} for at in (0, 1, -1)]
    errors = []
    for point in [record.start, *corners] if record.start else corners:
        config = {"threads": record.threads, **record.config(point), "gpu_memory": None, "supervise": True}
        (flat,) = with_own_settings([config | {"device": "cpu"}], code)
        try:
            settings = resolve(flat)
            changing = perturbable(record.space, settings) if record.options.scheduler == "pbt" else []
            settings = with_changes(settings, {key: f"steps(0:{point[key]})" for key in changing})
            resources = allocate_resources(settings, Path("runs"))
            session.answer(PlanJob(settings, code, resources, given=given_keys(flat)), resources.environment())
        except InputError as error:
            errors.append(error)
        except (RunError, RefusedError):
            return
        else:
            return
    if are_alike(map(str, errors)):
        errors[0].args = (scrub_secrets(str(errors[0]), [record.fixed, record.search]),)
        raise errors[0]


def rungs_of(record: StudyRecord) -> list[int]:
    return pbt_rungs(record) if record.options.scheduler == "pbt" else asha_rungs(record)


def _checked_space(search: Mapping[str, Any], given: Mapping[str, Any]) -> Space:
    space = parse_space(search)
    for key, each in space.items():
        if key in given:
            raise InputError(f"{key} is both given and searched. Keep one.", code="duplicate_key")
        if why := _NOT_SEARCHED.get(key):
            raise InputError(f"{key} cannot be searched. {why}. Give it once: {key}=VALUE.", code="invalid_space")
        if isinstance(each, Choices):
            space[key] = Choices([absolute_paths({key: value}, Path.cwd())[key] for value in each.values])
    return space


def _check_scheduler(record: StudyRecord, points: Sequence[Settings]) -> None:
    scheduler = record.options.scheduler
    if scheduler == "none":
        return
    rules = [f"stop.{name}" for each in points for name, rule in each.stop if rule is not None]
    if own := next(iter(rules), "steps" if "steps" in record.space else None):
        fix = "Limit the whole search with --time" if own == "stop.time" else "Leave it out"
        message = f"{scheduler} decides how long a trial trains, and so does {own}. {fix}, or use --scheduler none."
        raise InputError(message, code="setting_conflict")
    if not rungs_of(record):
        message = f"The first rung is not below steps={record.steps}. Give a smaller --rung, or --scheduler none."
        raise InputError(message, code="setting_conflict")
    if scheduler == "pbt" and not any(perturbable(record.space, each) for each in points):
        floats = ", ".join(f"algo.{name}" for name in tunable_floats(points[0].algo))
        message = f"pbt changes floats while members train, and the space has none. Search one of {floats}."
        raise InputError(message, code="invalid_space")
