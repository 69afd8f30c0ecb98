"""Turns a Python caller's arguments into settings, and packs the objects among them for the trainer."""

from __future__ import annotations

import itertools
import json
import os
import pickle
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from snugrl.algorithms.registry import built_in_name
from snugrl.algorithms.resolve import CODE_CLASSES, CODE_LISTS, OPPONENTS, absolute_paths
from snugrl.config.imports import imports_of_object
from snugrl.config.keys import flatten
from snugrl.config.local_modules import collect_sources
from snugrl.config.policies import split_policy_key
from snugrl.config.references import LIVE_EVAL_ENV, OBJECT_PREFIX, REGISTRATION, REGISTRY, Reference, UserCode, is_code
from snugrl.config.schedules import FUNCTION_PREFIX
from snugrl.config.settings import Settings
from snugrl.config.yaml_file import read_yaml
from snugrl.envs.adapters.registry import is_env_instance, user_registrations
from snugrl.errors import InputError
from snugrl.runs.callback import has_hooks
from snugrl.runs.code import read_stored_code
from snugrl.runs.folder import RunFolder
from snugrl.runs.live import split_live_objects
from snugrl.runs.trust import DEFAULT_CONSENT, Consent, code_references

Location: TypeAlias = str | os.PathLike[str]


def optional_path(location: Location | None) -> Path | None:
    return None if location is None else Path(location).expanduser()


def given_settings(algo: Any, env: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `train` or `Agent`, by dotted key."""
    return flatten(settings) | {key: value for key, value in (("algo.name", algo), ("env", env)) if value is not None}


def listed_values(given: Mapping[str, Any]) -> dict[str, Any]:
    """A Python caller's grid or search space by dotted key, as plain data."""
    flat = flatten(given)
    for key, value in flat.items():
        flat[key] = _plain(list(value) if isinstance(value, range) or getattr(value, "ndim", None) else value)
        try:
            json.dumps(flat[key], allow_nan=False)
        except (TypeError, ValueError):
            message = f"The values of {key} must be finite numbers, text or lists. Name code as file.py:name."
            raise InputError(message, code="invalid_setting") from None
    return flat


def pack_objects(
    given: Mapping[str, Any],
    config: Path | None,
    consent: Consent = DEFAULT_CONSENT,
    *,
    stored: Settings | None = None,
    in_this_process: bool = False,
) -> tuple[dict[str, Any], UserCode]:
    """The settings with names in place of objects, and the objects by those names.

    `stored` are the settings of the run that `given` would change, if they are not for a new one. Objects that
    cannot be pickled are taken only for a run with no workers that is `in_this_process`, or has `supervise=False`.
    """
    given, pickles, live = split_live_objects(given, stored=stored is None)
    settings = {key: _plain(value) for key, value in given.items()}
    code = replace(_beside(config, settings, consent) if config else UserCode(), live=live)
    code.objects.update(pickles)
    code.imports.update({name: imports_of_object(live[name]) for name in pickles})
    supervised = settings.get("supervise", stored is None or stored.supervise)
    in_this_process |= str(supervised).lower() == "false"
    trains_here = in_this_process
    in_this_process &= settings.get("workers") in (None, 0, "auto") and not settings.get("cluster")

    def named(value: Any, name: str) -> Any:
        if isinstance(value, str):
            return value
        if name.startswith("callback-") and has_hooks(value):
            _add(value, name, code, in_this_process=trains_here)
            code.unsaved[name] = value  # This process uses the object itself, or brings it up to date at the end.
            return OBJECT_PREFIX + name
        if not callable(value):
            message = f"The {name} is a {type(value).__name__}. Give a function, a class or file.py:name."
            raise InputError(message, code="not_callable")
        return _add(value, name, code, in_this_process=in_this_process)

    if is_env_instance(given.get("env")):
        _require_here(given["env"], in_this_process=in_this_process)
        code.unsaved["env"], settings["env"] = given["env"], OBJECT_PREFIX + "env"
        settings.setdefault("envs", getattr(given["env"], "num_envs", 1))
    elif "env" in settings:
        settings["env"] = named(settings["env"], "env")
    if is_env_instance(given.get("eval.env")):
        _require_here(given["eval.env"], in_this_process=in_this_process)
        code.unsaved[LIVE_EVAL_ENV], settings["eval.env"] = given["eval.env"], OBJECT_PREFIX + LIVE_EVAL_ENV
    elif settings.get("eval.env") is not None:
        settings["eval.env"] = named(settings["eval.env"], "eval-env")
    for key, value in settings.items():
        policy, own = split_policy_key(key)
        if own in CODE_CLASSES and value is not None:
            name = "algorithm" if own == "algo.name" else own.rpartition(".")[2]
            built_in = own == "algo.name" and built_in_name(value)
            settings[key] = built_in or named(value, f"{name}-{policy}" if policy else name)
        elif own.startswith(("algo.", "replay.")) and callable(value):
            settings[key] = named(value, FUNCTION_PREFIX.removeprefix(OBJECT_PREFIX) + key.replace(".", "-"))
    for key in (key for key in CODE_LISTS if key in settings):
        listed = settings[key] if isinstance(settings[key], list) else [settings[key]]
        numbers = (name for index in itertools.count() if (name := f"{key[:-1]}-{index}") not in live)
        settings[key] = list(map(named, listed, numbers))
    if opponents := settings.get(OPPONENTS):
        listed = opponents if isinstance(opponents, dict | list) else [opponents]
        names = [
            named(each, f"opponent-{index}") if callable(each) else str(_plain(each))
            for index, each in enumerate(listed)
        ]
        shares = dict(zip(names, opponents.values(), strict=True)) if isinstance(opponents, dict) else None
        settings[OPPONENTS] = shares or (names if isinstance(opponents, list) else names[0])
    _add_registrations(settings.get("env", ""), settings.get("eval.env") or "", code, in_this_process=in_this_process)
    return settings, code


def _beside(config: Path, given: Mapping[str, Any], consent: Consent) -> UserCode:
    """A run's config.yaml repeats the run, with the code that it was given."""
    run = RunFolder(config.parent)
    if not any(map(_is_a_runs_file, (run.provenance, run.code / "index.json", run.spec))):
        return UserCode()
    flat = absolute_paths(flatten(read_yaml(config)), config.parent)
    stored = read_stored_code(run.code)
    if "env" in given:
        objects = {name: each for name, each in stored.code.objects.items() if name not in (REGISTRATION, REGISTRY)}
        stored = stored._replace(code=replace(stored.code, objects=objects))
    names = code_references({key: value for key, value in flat.items() if key not in given})
    return stored.trusted(names, run.path, consent).edited(moved_too=False)


def _is_a_runs_file(path: Path) -> bool:
    """A project may have a spec.json of its own."""
    with suppress(OSError, ValueError, TypeError):
        keys = set(json.loads(path.read_bytes()))
        return "format" in keys and bool(keys & {"resumes", "objects", "max_steps"})
    return False


def named_opponent(opponent: Any, code: UserCode, name: str = "opponent", *, in_this_process: bool) -> str:
    """A function is added to `code`, under `name`."""
    if not callable(opponent):
        return str(_plain(opponent))
    return _add(opponent, name, code, in_this_process=in_this_process)


def _add(value: Any, name: str, code: UserCode, *, in_this_process: bool) -> str:
    import cloudpickle

    try:
        code.objects[name], code.imports[name] = bytes(cloudpickle.dumps(value)), imports_of_object(value)
    except Exception as error:
        if not in_this_process:
            raise InputError(
                f"The {name} cannot be handed to the trainer: {error}.\n"
                "Create locks, sockets and open files inside the function, name it as file.py:name, or train in this "
                "process with supervise=False and no workers.",
                code="not_picklable",
            ) from None
        code.unsaved[name] = value
    return OBJECT_PREFIX + name


def _require_here(env: Any, *, in_this_process: bool) -> None:
    if not in_this_process:
        raise InputError(
            f"The env is a {type(env).__name__} object, and a live env cannot be copied faithfully to another process. "
            "Give its id, or a function or class that builds it, such as `lambda: MyEnv()`. Or give it to "
            "snugrl.Agent, with no workers.",
            code="live_env",
        )


def _add_registrations(env: str, eval_env: str, code: UserCode, *, in_this_process: bool) -> None:
    """The trainer does not run the caller's script, so the ids that it registered with Gymnasium travel too."""
    own = user_registrations()
    if env in own:
        _add(own[env], REGISTRATION, code, in_this_process=in_this_process)
    if not own or not any(is_code(name) or name in own for name in (env, eval_env)):
        return
    # Code that builds one of them nearly always spells its name out. The rest are other envs, with other modules.
    known = collect_sources([Reference.anchor(name, Path.cwd()) for name in (env, eval_env)], code)
    texts = [eval_env.encode(), *known.objects.values(), *(source.text for source in known.sources.values())]
    wanted = [id for id, spec in own.items() if id != env and any(spec.name.encode() in text for text in texts)]
    each = UserCode()
    for id in wanted:
        _add(own[id], id, each, in_this_process=True)
    if each.objects:
        code.objects[REGISTRY] = pickle.dumps(each.objects)
        code.imports[REGISTRY] = sorted({module for modules in each.imports.values() for module in modules})


def _plain(value: Any) -> Any:
    """NumPy scalars, paths and tuples as the plain data that config.yaml will hold."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0 else value
