"""Resolves a new run's settings from the algorithm's defaults, its preset, the config file and the arguments."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from snugrl.algorithms.auto import AUTO, ChosenAlgorithm
from snugrl.algorithms.policies.resolving import (
    check_policies,
    with_other_algorithms,
    with_own_buffers,
    without_replaced_policies,
)
from snugrl.algorithms.presets import ROLLOUT_SIZE, Preset, for_any_units, read_presets
from snugrl.algorithms.registry import ALGORITHMS, settings_type
from snugrl.algorithms.traits import EnvTraits
from snugrl.algorithms.zoo import is_zoo_file, zoo_settings
from snugrl.config.calls import split_call
from snugrl.config.keys import flatten, nest
from snugrl.config.policies import keys_by_policy, split_policy_key
from snugrl.config.references import Reference, anchor_opponent
from snugrl.config.schedules import is_schedule
from snugrl.config.settings import NO_ENV, EnvSettings, Settings
from snugrl.config.units import parse_count
from snugrl.config.validation import build_group, build_settings, check_keys, known_keys, with_changes
from snugrl.config.yaml_file import read_yaml, require_few_values
from snugrl.envs.adapters.registry import is_game_name
from snugrl.errors import InputError
from snugrl.migrations import migrated_settings
from snugrl.system.files import FORMAT, read_json

_ENVS, _STEPS = (Settings.model_fields[name].default for name in ("envs", "steps"))
_MIN_ROLLOUT_STEPS, _MIN_MINIBATCH = 32, 64
OPPONENTS = "selfplay.opponents"
ENV_KEYS = ("env", "eval.env")
CODE_LISTS = ("wrappers", "loggers", "callbacks")
CODE_CLASSES = (
    "algo.name",
    "net.encoder",
    "acts",
    *sorted({f"algo.{name}" for settings in ALGORITHMS.values() for name in settings.code_settings}),
)
"""These keys, of the run or of one of its policies, may name a class or a function of the user's."""
AS_A_GAME = {OPPONENTS: "auto"}
"""Says that an env is a game, where its name does not."""


class Resolved(NamedTuple):
    """A new run's settings, and where those that were not given came from."""

    settings: Settings
    reasons: dict[str, str]
    """For each key that is neither as given nor a default."""
    presets: list[Preset]
    """The preset or the rules that apply, each with the settings that it has decided."""


def keys_of(algo: str, flat: Mapping[str, Any]) -> set[str]:
    """The dotted keys that a run of `algo` takes."""
    return known_keys(settings_type(algo, flat), flat)


ALL_KEYS = frozenset(key for algo in ALGORITHMS for key in keys_of(algo, {}))


def given_keys(flat: Mapping[str, Any]) -> list[str]:
    """The keys whose values the user has chosen, and that no rule may change once the env is built."""
    return sorted(key for key, value in flat.items() if (key, str(value).lower()) not in AS_A_GAME.items())


def resolve(given: Mapping[str, Any]) -> Settings:
    """The settings of a new run, from dotted keys."""
    return resolve_with_reasons(given).settings


def merge_config(given: Mapping[str, Any], config: Path | None) -> dict[str, Any]:
    """Dotted keys over those of the file `config`, with each one's files found from where it was written."""
    require_few_values(given)
    if config is None:
        return absolute_paths(given, Path.cwd())
    data = read_yaml(config)
    stored = zoo_settings(data, given, config) if is_zoo_file(data) else _as_trained(flatten(data), config)
    stored = without_replaced_policies(stored, given)
    return absolute_paths(stored, config.parent) | absolute_paths(without_decay(given), Path.cwd())


def _as_trained(stored: dict[str, Any], config: Path) -> dict[str, Any]:
    """The config.yaml in an earlier release's run lacks the newer settings, and today's rules must not fill them in."""
    provenance = config.with_name("provenance.json")
    if config.name != "config.yaml" or not provenance.is_file():
        return stored
    version = read_json(provenance).get("format", 1)
    return stored if version == FORMAT else flatten(validate(migrated_settings(stored, version)).as_dict())


def without_decay(changes: Mapping[str, Any]) -> dict[str, Any]:
    """A schedule of the learning rate takes the place of its decay, unless the same changes ask for both."""
    scheduled = (key for key, value in changes.items() if split_policy_key(key)[1] == "algo.lr" and is_schedule(value))
    return {**{f"{key}_decay_to": 1.0 for key in scheduled}, **changes}


def resolve_with_reasons(given: Mapping[str, Any], env: EnvTraits | None = None) -> Resolved:
    """The settings of a new run, and why those that were not given are as they are. `env` is None until it is built."""
    flat = absolute_paths(given, Path.cwd())
    if "algo.name" in flat and "data" in flat and settings_type(_algorithm_name(flat), flat).abilities.offline:
        flat.setdefault("env", NO_ENV)
    if str(flat.get("env", "")).strip().lower() == NO_ENV:
        is_evaluated = str(flat.get("eval.env")).lower() != "none"
        if not is_evaluated and _count(flat.get("eval.episodes"), 0):
            raise InputError("Evaluating needs an env. Name one after the algorithm.", code="no_env")
        flat = ({} if is_evaluated else {"eval.episodes": 0}) | flat | {"env": NO_ENV}
    if "algo.name" not in flat or "env" not in flat:
        # Another library's config names those two in its own way, so all its keys are answered first.
        custom = keys_of(given_name, flat) if ":" in (given_name := str(flat.get("algo.name"))) else set()
        check_keys(flat, custom | ALL_KEYS, "snugrl", ())
    name = _algorithm_name(flat)
    if "env" not in flat:
        message = f"No env is named. Give one, as in `snugrl train {name} CartPole-v1`, or `env:` in the file."
        raise InputError(message, code="missing_env")
    env = env or EnvTraits()
    env = replace(env, agents="game" if _is_game(name, flat, env) else env.agents)
    defaults, presets = _defaults(name, flat, env)
    defaults |= {"envs": env.num_envs} if env.num_envs else {}
    if str(flat.get(OPPONENTS)).lower() == "auto":
        del flat[OPPONENTS]
        defaults["selfplay.snapshot_every"] = "auto"
    reasons = {"algo.name": chosen.why} if isinstance(chosen := given["algo.name"], ChosenAlgorithm) else {}
    reasons |= {"envs": "as many as the vector env has"} if env.num_envs and "envs" not in flat else {}
    envs, workers = _count(flat.get("envs", defaults.get("envs")), _ENVS), _count(flat.get("workers"), 0)
    if workers > envs and "envs" not in flat:
        reasons["envs"] = f"raised from {envs}, so that each worker has an env"
        flat["envs"] = envs = workers
    if size := defaults.pop(ROLLOUT_SIZE, None):
        defaults |= _rollout(size, max(envs, 1), defaults.get("algo.minibatches"), flat)
    try:
        settings = _built(defaults | without_decay(flat))
    except InputError as error:
        if why := reasons.get("algo.name"):
            error.args = (f"{error}\nauto chose {name}: {why}.",)
        raise
    # Fixed now, so that extending the run moves neither.
    hundredth = max(1, settings.steps // 100)
    fixed = {"algo.schedule_steps": settings.algo.schedule_steps or settings.steps}
    fixed["log_every"] = settings.log_every or hundredth
    if settings.selfplay:
        fixed["selfplay.snapshot_every"] = settings.selfplay.snapshot_every or hundredth
        fixed |= {} if "eval.every" in flat else {"eval.every": max(1, settings.steps // 10)}
    settings = with_evaluations(with_changes(settings, fixed))
    if settings.named_policies:
        settings = with_other_algorithms(settings, flat, partial(_resolve_policy, env))
        check_policies(settings := with_own_buffers(settings, defaults | flat, flat))
    require_few_values(values := settings.as_dict())  # Or its config.yaml could not be read back.
    return Resolved(settings, reasons, _in_effect(presets, defaults.keys() - without_decay(flat).keys(), values))


def _resolve_policy(env: EnvTraits, flat: Mapping[str, Any]) -> Settings:
    """A single-agent algorithm sees each agent of a team as an env of its own."""
    abilities = ALGORITHMS[_algorithm_name(flat)].abilities
    if env.agents != "game" and not abilities.trains_teams:
        env, flat = replace(env, agents="one"), {key: x for key, x in flat.items() if not key.startswith("selfplay.")}
    return resolve_with_reasons(flat, env).settings


def _defaults(name: str, flat: Mapping[str, Any], env: EnvTraits) -> tuple[dict[str, Any], list[Preset]]:
    """The defaults by dotted key, and the preset or the rules that they came from."""
    tuned, built_in = str(flat.get("preset", "auto")).lower() == "auto", str(flat.get("algo.extends", name))
    defaults: dict[str, Any] = {}
    if env.agents == "game" and not settings_type(name, flat).abilities.multi_agent:
        defaults = {"eval.episodes": 200, "eval.greedy": False, "selfplay.snapshot_every": "auto"}
        defaults["net.cnn"] = not tuned  # Most boards are too small for convolutions with no padding.
    if built_in not in ALGORITHMS:
        return defaults, []
    own = read_presets(built_in)
    defaults |= own.defaults
    budget = _count(flat.get("algo.schedule_steps"), _count(flat.get("steps", defaults.get("steps")), _STEPS))
    recurrent = str(flat.get("net.recurrent")).lower() != "none"
    run = {"budget": budget, "recurrent": recurrent, "warmup": _count(flat.get("algo.critic_warmup"), 0) > 0}
    run["data"] = str(flat.get("data")).lower() != "none"
    run["gpu"] = env.gpu and "envs" not in flat  # Its rules are for the number of envs that they choose.
    run["has_budget"] = "steps" in flat or "algo.schedule_steps" in flat
    presets = own.matching(str(flat["env"]), vars(env) | run) if tuned else []
    if flat.get("wrappers"):
        presets = list(map(for_any_units, presets))
    for preset in presets:
        defaults |= preset.settings
    return own.still_fitting(defaults, flat), presets


def _rollout(size: int, envs: int, minibatches: int | None, flat: Mapping[str, Any]) -> dict[str, int]:
    """A rollout of `size` steps in all. If the user has given a shorter one, it is cut into fewer minibatches."""
    steps = _count(flat.get("algo.rollout_steps"), max(_MIN_ROLLOUT_STEPS, size // envs))
    fewer = {"algo.minibatches": max(1, min(minibatches, envs * steps // _MIN_MINIBATCH))} if minibatches else {}
    return {"algo.rollout_steps": steps} | fewer


def _count(value: Any, otherwise: int) -> int:
    """What is not a count is left for `validate` to explain."""
    try:
        return parse_count(value)
    except ValueError:
        return otherwise


def _in_effect(presets: list[Preset], keys: set[str], settings: Mapping[str, Any]) -> list[Preset]:
    """Each preset with only those of `keys` that no later one sets, at the values that they have in `settings`."""
    values, kept = flatten(settings), list[Preset]()
    for preset in reversed(presets):
        named = ("algo.rollout_steps" if key == ROLLOUT_SIZE else key for key in preset.settings)
        if own := {key: values[key] for key in named if key in keys and key in values}:
            kept.insert(0, replace(preset, settings=own))
        keys = keys - own.keys()
    return kept


def with_evaluations(settings: Settings) -> Settings:
    """A stop rule that reads evaluations gets some during the run."""
    lacks_them = settings.stop.reads_evaluations and not settings.eval.every
    return with_changes(settings, {"eval.every": max(1, settings.steps // 10)}) if lacks_them else settings


def settings_for_env(settings: Settings, given: Collection[str], env: EnvTraits) -> Resolved:
    """Resolves the `given` keys of a run that has not trained yet again, now that its env has been built.

    Settings that today's defaults did not make, as in a folder that was edited or is from an earlier release, stay.
    """
    kept = flatten(settings.as_dict())
    flat = {key: value for key, value in kept.items() if key in {*given, "threads", "supervise"}}
    # Where each policy has a replay buffer of its own, the run's settings for one are kept only there.
    buffers = {split_policy_key(key)[1]: value for key, value in kept.items() if key not in flat and ".replay." in key}
    flat |= {key: value for key, value in buffers.items() if key in given}
    # A resume may have extended the run already, and schedules stay on its first total.
    extended = {"steps": settings.steps} if "steps" in flat and "algo.schedule_steps" not in flat else {}
    flat |= dict.fromkeys(extended, settings.algo.schedule_steps)
    if settings.selfplay:
        flat = AS_A_GAME | flat
    final = resolve_with_reasons(flat, env)
    if final.settings.selfplay and not settings.selfplay:
        return final._replace(settings=with_changes(final.settings, extended))
    wanted = _hyperparameters(final.settings)
    if _hyperparameters(settings) in (wanted, _hyperparameters(resolve(flat))):
        return final._replace(settings=with_changes(settings, wanted))
    return Resolved(settings, {}, [])


def _hyperparameters(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in flatten(settings.as_dict()).items() if follows_traits(key)}


def follows_traits(key: str) -> bool:
    """Whether a rule may set this by what an env shows only once it is built."""
    return key in ("envs", OPPONENTS) or split_policy_key(key)[1].startswith(("algo.", "net.", "replay."))


def _is_game(algo: str, flat: Mapping[str, Any], env: EnvTraits) -> bool:
    given, abilities = any(key.startswith("selfplay.") for key in flat), settings_type(algo, flat).abilities
    if (
        abilities.multi_agent
        or abilities.offline
        or (env.agents == "team" and (abilities.teams_too or keys_by_policy(flat)))
    ):
        return False
    return given or is_game_name(str(flat["env"])) or env.agents == "game"


def resolve_env(given: Mapping[str, Any]) -> EnvSettings:
    """The settings of `check`, which builds an env and nothing else."""
    require_few_values(given)
    check_keys(given, set(EnvSettings.model_fields), "check", ALL_KEYS)
    if "env" not in given:
        raise InputError("No env is named. Give one, as in `snugrl check CartPole-v1`.", code="missing_env")
    return build_group(EnvSettings, nest(absolute_paths(given, Path.cwd())))


def validate(flat: Mapping[str, Any]) -> Settings:
    """Settings from dotted keys alone, with no preset."""
    check_policies(settings := _built(flat))
    return settings


def _built(flat: Mapping[str, Any]) -> Settings:
    name = _algorithm_name(flat)
    return build_settings(settings_type(name, flat), {**flat, "algo.name": name}, ALL_KEYS)


def _algorithm_name(flat: Mapping[str, Any]) -> str:
    choices = ", ".join((AUTO, *ALGORITHMS))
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
        is_there = any(map(os.path.isdir, (str(beside), *(str(beside).rpartition(mark)[0] for mark in "@#"))))
        return str((beside if is_there else path).absolute())

    def dataset(value: Any) -> Any:
        """What is no folder, and does not look like a path, is left as an id."""
        is_path = isinstance(value, str) and (value.startswith((".", "~")) or (base / value).is_dir())
        return os.path.normpath((base / Path(value).expanduser()).absolute()) if is_path and value.strip() else value

    def opponents(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {opponents(name): share for name, share in value.items()}
        if isinstance(value, list | tuple):
            return [opponents(name) for name in value]
        return anchor_opponent(value, base) if isinstance(value, str) and value.lower() != "auto" else value

    converters = dict.fromkeys((*ENV_KEYS, *CODE_LISTS, *CODE_CLASSES), anchor)
    converters |= {OPPONENTS: opponents, "init_from": run_folder, "data": dataset}
    return {key: converters.get(split_policy_key(key)[1], lambda x: x)(value) for key, value in flat.items()}
