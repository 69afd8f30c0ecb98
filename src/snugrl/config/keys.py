"""Flattens nested settings to dotted keys, and nests them again."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any

from snugrl.errors import InputError

GROUPS = ("algo", "net", "eval", "stop", "replay", "selfplay", "wandb", "env_args")
POLICY_GROUPS = ("algo", "net", "replay")
"""Those that each of `policies` may have of its own."""
EVAL_ENV_ARGS = "eval.env_args"
ENV_ARGUMENTS = ("env_args.", f"{EVAL_ENV_ARGS}.")
"""The keys that begin so are the env's own."""


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `{"algo": {"lr": 1}}` into `{"algo.lr": 1}`. Keys that are already dotted stay."""
    flat: dict[str, Any] = {}
    entries: dict[str, Any]
    for key, value in settings.items():
        if key == "algo" and isinstance(value, str):
            entries = {"algo.name": value}
        elif key in GROUPS and value is None:
            entries = {}
        elif key in GROUPS:
            if not isinstance(value, Mapping):
                message = f"{key} is a group of settings, and got {value!r}. Set one of them: {key}.NAME=VALUE."
                raise InputError(message, code="invalid_setting")
            entries = {f"{key}.{name}": item for name, item in value.items()}
        elif str(key).partition(".")[0] == "policies":
            entries = _policy_entries(key.split("."), value)
        else:
            entries = {key: value}
        if isinstance(entries.get(EVAL_ENV_ARGS), Mapping):
            entries |= {f"{EVAL_ENV_ARGS}.{name}": item for name, item in entries.pop(EVAL_ENV_ARGS).items()}
        for name, item in entries.items():
            if (
                str(name).startswith("policies.") and name.endswith(".agents") and [] in (item, flat.get(name))
            ):  # Naming a policy gives it no agents yet.
                flat[name] = item or flat.get(name, [])
                continue
            if name in flat:
                raise InputError(f"{name} is given twice. Keep one.", code="duplicate_key")
            flat[name] = item
    return flat


def is_set(flat: Mapping[str, Any], key: str) -> bool:
    """Whether dotted keys that are not validated yet give an optional setting a value."""
    return str(flat.get(key)).strip().lower() not in ("", "none")


def _policy_entries(path: list[str], value: Any) -> dict[str, Any]:
    """A part of `policies` by dotted key. `path` leads to it."""
    if len(path) == 2 and value in (None, {}):
        return {".".join([*path, "agents"]): []}
    if path[2:] == ["algo"] and not isinstance(value, Mapping | None):
        return {".".join([*path, "name"]): value}
    is_group = len(path) == 3 and path[2] in POLICY_GROUPS
    if is_group and value is None:
        return {}
    if (isinstance(value, Mapping) and value and len(path) < 3) or (is_group and isinstance(value, Mapping)):
        inner = ((path + str(name).split("."), item) for name, item in value.items())
        return {key: item for pair in inner for key, item in _policy_entries(*pair).items()}
    if len(path) == 2 or is_group:
        key = ".".join(path)
        message = f"{key} is a group of settings, and got {value!r:.80}. Set one of them: {key}.NAME=VALUE."
        raise InputError(message, code="invalid_setting")
    return {".".join(path): value}


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        group, dot, name = key.partition(".")
        if key.startswith(f"{EVAL_ENV_ARGS}.") and EVAL_ENV_ARGS not in flat:
            nested.setdefault(group, {}).setdefault("env_args", {})[name.partition(".")[2]] = value
        elif dot and group == "policies":
            *parents, last = name.split(".", 2)
            reduce(lambda node, part: node.setdefault(part, {}), (group, *parents), nested)[last] = value
        elif key == "policies" and any(other.startswith("policies.") for other in flat):
            if value != "auto":
                raise InputError(
                    f"policies is both {value!r:.80} and a group of names. Keep one.", code="duplicate_key"
                )
        elif dot:
            nested.setdefault(group, {})[name] = value
        else:
            nested[key] = value
    return nested


def as_typed(value: object) -> str:
    """A value as it is written on the command line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {as_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_typed, value))}]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
