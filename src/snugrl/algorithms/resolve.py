"""Resolves a new run's settings from the algorithm's defaults, its preset, the config file and the arguments."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snugrl.algorithms.presets import for_any_units, preset
from snugrl.algorithms.registry import ALGORITHMS, settings_type
from snugrl.algorithms.zoo import is_zoo_file, zoo_settings
from snugrl.config.calls import split_call
from snugrl.config.keys import flatten, nest
from snugrl.config.references import Reference, anchor_opponent
from snugrl.config.schedules import is_schedule
from snugrl.config.settings import EnvSettings, Settings
from snugrl.config.units import parse_count
from snugrl.config.validation import build_group, build_settings, check_keys, known_keys, with_changes
from snugrl.config.yaml_file import read_yaml, require_few_values
from snugrl.envs.adapters.registry import is_game_name
from snugrl.errors import InputError

_ENVS = Settings.model_fields["envs"].default
OPPONENTS = "selfplay.opponents"
ENV_KEYS = ("env", "eval.env")
CODE_LISTS = ("wrappers", "loggers", "callbacks")
CODE_CLASSES = (
    "algo.name",
    "net.encoder",
    *sorted({f"algo.{name}" for settings in ALGORITHMS.values() for name in settings.code_settings}),
)
AS_A_GAME = {OPPONENTS: "auto"}
"""Says that an env is a game, where its name does not."""


def keys_of(algo: str, flat: Mapping[str, Any]) -> set[str]:
    """The dotted keys that a run of `algo` takes."""
    return known_keys(settings_type(algo, flat), flat)


ALL_KEYS = frozenset(key for algo in ALGORITHMS for key in keys_of(algo, {}))


def resolve(given: Mapping[str, Any]) -> Settings:
    """The settings of a new run, from dotted keys."""
    return resolve_with_reasons(given)[0]


def merge_config(given: Mapping[str, Any], config: Path | None) -> dict[str, Any]:
    """Dotted keys over those of the file `config`, with each one's files found from where it was written."""
    require_few_values(given)
    if config is None:
        return absolute_paths(given, Path.cwd())
    data = read_yaml(config)
    stored = zoo_settings(data, given, config) if is_zoo_file(data) else flatten(data)
    return absolute_paths(stored, config.parent) | absolute_paths(without_decay(given), Path.cwd())


def without_decay(changes: Mapping[str, Any]) -> dict[str, Any]:
    """A schedule of the learning rate takes the place of its decay, unless the same changes ask for both."""
    return {"algo.lr_decay_to": 1.0, **changes} if is_schedule(changes.get("algo.lr")) else dict(changes)


def resolve_with_reasons(given: Mapping[str, Any]) -> tuple[Settings, dict[str, str]]:
    """The settings of a new run, and for each key that is not as given or preset, the reason."""
    flat = absolute_paths(given, Path.cwd())
    if "algo.name" not in flat or "env" not in flat:
        # Another library's config names those two in its own way, so all its keys are answered first.
        custom = keys_of(given_name, flat) if ":" in (given_name := str(flat.get("algo.name"))) else set()
        check_keys(flat, custom | ALL_KEYS, "snugrl", ())
    name = _algorithm_name(flat)
    if "env" not in flat:
        message = f"No env is named. Give one, as in `snugrl train {name} CartPole-v1`, or `env:` in the file."
        raise InputError(message, code="missing_env")
    tuned = str(flat.get("preset", "auto")).lower() == "auto"
    on_policy = not settings_type(name, flat).abilities.off_policy
    recurrent = on_policy and str(flat.get("net.recurrent")).lower() != "none"
    game = _is_game(name, flat)
    if str(flat.get(OPPONENTS)).lower() == "auto":
        del flat[OPPONENTS]
    built_in = name if name in ALGORITHMS else str(flat.get("algo.extends"))
    choice = {"tuned": tuned, "recurrent": recurrent, "game": game}
    defaults = preset(built_in, str(flat["env"]), **choice) if built_in in ALGORITHMS else {}
    if tuned and defaults and flat.get("wrappers"):
        defaults = for_any_units(defaults)
    if game:
        defaults = {"eval.episodes": 200, "eval.greedy": False, "selfplay.snapshot_every": "auto"} | defaults
        defaults.setdefault("net.cnn", not tuned)  # Most boards are too small for convolutions with no padding.
    if on_policy and "algo.rollout_steps" in flat:
        defaults.pop("algo.sequence_length", None)  # It was chosen to divide the preset's own rollout.
    other_returns = any(key == "algo.gamma" or key.startswith("env_args.") for key in flat)
    if other_returns and not defaults.get("algo.clip_reward"):
        defaults = {key: value for key, value in defaults.items() if key not in ("algo.v_min", "algo.v_max")}
    if {"algo.v_min", "algo.v_max"} & set(flat):
        defaults.pop("algo.normalize_reward", None)  # A range that is given is in the env's units.
    reasons = {}
    if "workers" in flat and "envs" not in flat:
        with suppress(ValueError):  # Left for `validate` to explain.
            envs, workers = (parse_count(n) for n in (defaults.get("envs", _ENVS), flat["workers"]))
            if workers > envs:
                flat["envs"], reasons["envs"] = workers, f"raised from {envs}, so that each worker has an env"
    settings = validate(defaults | without_decay(flat))
    # Fixed now, so that extending the run moves neither.
    hundredth = max(1, settings.steps // 100)
    fixed = {"algo.schedule_steps": settings.algo.schedule_steps or settings.steps}
    fixed["log_every"] = settings.log_every or hundredth
    if settings.selfplay:
        fixed["selfplay.snapshot_every"] = settings.selfplay.snapshot_every or hundredth
        fixed |= {} if "eval.every" in flat else {"eval.every": max(1, settings.steps // 10)}
    settings = with_evaluations(with_changes(settings, fixed))
    require_few_values(settings.as_dict())  # Or its config.yaml could not be read back.
    return settings, reasons


def with_evaluations(settings: Settings) -> Settings:
    """A stop rule that reads evaluations gets some during the run."""
    lacks_them = settings.stop.reads_evaluations and not settings.eval.every
    return with_changes(settings, {"eval.every": max(1, settings.steps // 10)}) if lacks_them else settings


def settings_for_game(settings: Settings, given: Collection[str]) -> tuple[Settings, dict[str, str]]:
    """Resolves the `given` keys of `settings` again, once the env has been built and has turned out to be a game."""
    flat = {key: value for key, value in flatten(settings.as_dict()).items() if key in {*given, "threads", "supervise"}}
    if "steps" not in flat or "algo.schedule_steps" in flat:
        return resolve_with_reasons(flat | AS_A_GAME)
    # A resume may have extended the run already, and schedules stay on its first total.
    game, reasons = resolve_with_reasons(flat | AS_A_GAME | {"steps": settings.algo.schedule_steps})
    return with_changes(game, {"steps": settings.steps}), reasons


def _is_game(algo: str, flat: Mapping[str, Any]) -> bool:
    given = any(key.startswith("selfplay.") for key in flat)
    if settings_type(algo, flat).abilities.multi_agent:
        check_keys(flat if given else {}, keys_of(algo, flat), algo, ALL_KEYS)
        return False
    return given or is_game_name(str(flat["env"]))


def resolve_env(given: Mapping[str, Any]) -> EnvSettings:
    """The settings of `check`, which builds an env and nothing else."""
    require_few_values(given)
    check_keys(given, set(EnvSettings.model_fields), "check", ALL_KEYS)
    if "env" not in given:
        raise InputError("No env is named. Give one, as in `snugrl check CartPole-v1`.", code="missing_env")
    return build_group(EnvSettings, nest(absolute_paths(given, Path.cwd())))


def validate(flat: Mapping[str, Any]) -> Settings:
    """Settings from dotted keys alone, with no preset."""
    name = _algorithm_name(flat)
    return build_settings(settings_type(name, flat), {**flat, "algo.name": name}, ALL_KEYS)


def _algorithm_name(flat: Mapping[str, Any]) -> str:
    choices = ", ".join(ALGORITHMS)
    if "algo.name" not in flat:
        message = f"No algorithm is named. Give one of {choices}, first or as `algo.name` in the file."
        raise InputError(message, code="missing_algorithm")
    given = str(flat["algo.name"])
    if ":" in given:
        return given
    if (name := given.strip().lower()) in ALGORITHMS:
        return name
    if name.endswith(".py"):
        message = f"{given} is a file. Add the algorithm's class: {given}:NAME."
    elif name == "a3c":
        message = "snugrl has no a3c, whose runs are not reproducible. Use impala: its actors also run in parallel."
    else:
        message = f"{flat['algo.name']!r} is not an algorithm. Choose one of {choices}, or file.py:Class."
    raise InputError(message, code="unknown_algorithm")


def absolute_paths(flat: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Makes the files that `flat` names absolute, so that the run does not depend on where it is resumed from."""

    def anchor(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [anchor(item) for item in value]
        if not isinstance(value, str):
            return value
        name, brackets = split_call(value)
        return Reference.anchor(name, base) + brackets

    def run_folder(value: Any) -> Any:
        if not isinstance(value, str) or value.strip().lower() in ("", "none"):
            return value
        beside = base / (path := Path(value).expanduser())
        is_there = os.path.isdir(beside) or os.path.isdir(str(beside).rpartition("@")[0])  # noqa: PTH112
        return str((beside if is_there else path).absolute())

    def opponents(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {opponents(name): share for name, share in value.items()}
        if isinstance(value, list | tuple):
            return [opponents(name) for name in value]
        return anchor_opponent(value, base) if isinstance(value, str) and value.lower() != "auto" else value

    converters = dict.fromkeys((*ENV_KEYS, *CODE_LISTS, *CODE_CLASSES), anchor)
    converters |= {OPPONENTS: opponents, "init_from": run_folder}
    return {key: converters[key](value) if key in converters else value for key, value in flat.items()}
