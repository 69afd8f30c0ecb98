"""Validates dotted keys against the classes of the settings."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from snugrl.config.algorithms import AlgoSettings, NetSettings
from snugrl.config.fields import Group, tunable_floats
from snugrl.config.keys import ENV_ARGUMENTS, EVAL_ENV_ARGS, GROUPS, POLICY_GROUPS, flatten, nest
from snugrl.config.policies import PolicySettings, in_policy, keys_by_policy
from snugrl.config.schedules import FORMS, FUNCTION_PREFIX, Point, Schedule, parse_schedule
from snugrl.config.settings import EvalSettings, ReplaySettings, SelfPlaySettings, Settings, StopSettings, WandbSettings
from snugrl.config.unknown_keys import unknown_keys_error
from snugrl.config.yaml_file import parse_value
from snugrl.errors import InputError

GroupT = TypeVar("GroupT", bound=Group)


def parse_assignments(arguments: Iterable[str]) -> dict[str, Any]:
    """Reads `KEY=VALUE` arguments. A later one wins, so a suggestion can be appended to any command."""
    flat: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key.strip():
            message = f"Expected KEY=VALUE and got {argument!r}. Write a list without spaces: [64,64]."
            raise InputError(message, code="invalid_assignment")
        try:
            value = parse_value(text)
        except InputError as error:
            raise InputError(f"{key}: {error}", code=error.code) from None
        flat |= flatten({key.strip(): value})
    return flat


def parse_distinct(arguments: Iterable[str]) -> dict[str, Any]:
    """As `parse_assignments`, where each key may come only once."""
    flat: dict[str, Any] = {}
    for key, value in (pair for argument in arguments for pair in parse_assignments([argument]).items()):
        if key in flat:
            raise InputError(f"{key} is given twice. Keep one.", code="duplicate_key")
        flat[key] = value
    return flat


def with_changes(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """`settings` with some dotted keys replaced, validated again. The algorithm stays the same."""
    return build_settings(type(settings.algo), flatten(settings.as_dict()) | dict(changes))


def build_settings(algo: type[AlgoSettings], flat: Mapping[str, Any], others: Collection[str] = ()) -> Settings:
    """Settings from dotted keys, where `algo` is the class of those under `algo.`. `others` are as in `check_keys`."""
    check_keys(flat, known_keys(algo, flat), flat["algo.name"], others)
    data = nest(flat)
    data["algo"] = build_scheduled(algo, data["algo"], "algo.")
    has_own_buffers = False
    if keys_by_policy(flat):
        named = {name: build_group(PolicySettings, own, f"policies.{name}.") for name, own in data["policies"].items()}
        data["policies"], has_own_buffers = named, any(policy.replay for policy in named.values())
    if has_own_buffers or not algo.abilities.off_policy:
        data.pop("replay", None)  # Resolving hands these to the policies.
    else:
        data["replay"] = build_scheduled(ReplaySettings, data.get("replay", {}), "replay.")
    return build_group(Settings, data)


def known_keys(algo: type[AlgoSettings], flat: Mapping[str, Any]) -> set[str]:
    """The dotted keys of a run of `algo`. Until a user's class is loaded, any in `flat` under `algo.` may be one."""
    groups: dict[str, type[Group]] = {"algo": algo, "net": NetSettings, "eval": EvalSettings}
    groups |= {"stop": StopSettings, "wandb": WandbSettings, "selfplay": SelfPlaySettings}
    if algo.abilities.off_policy or any("algo.name" in own for own in keys_by_policy(flat).values()):
        groups["replay"] = ReplaySettings
    keys = set(Settings.model_fields) - set(GROUPS) | {"env_args"}
    if algo.model_config.get("extra") == "allow":
        keys |= {key for key in flat if key.startswith("algo.")}
    for name, own in keys_by_policy(flat).items():  # Those of its groups are checked against its own algorithm.
        grouped = {key: None for key in own if "." in key and key.partition(".")[0] in POLICY_GROUPS}
        keys |= in_policy(name, grouped | dict.fromkeys(PolicySettings.model_fields)).keys()
    return keys | {f"{prefix}.{name}" for prefix, group in groups.items() for name in group.model_fields}


def check_keys(flat: Mapping[str, Any], known: set[str], owner: str, others: Collection[str]) -> None:
    """Refuses the keys that are not `known` to `owner`. `others` are settings elsewhere, and get another answer."""
    if unknown := {key: value for key, value in flat.items() if key not in known and not key.startswith(ENV_ARGUMENTS)}:
        raise unknown_keys_error(unknown, known, set(others) - known, owner)


def build_group(group: type[GroupT], data: Mapping[str, Any], prefix: str = "") -> GroupT:
    """Validates `data`. The error has a line for each wrong key, which it names with `prefix`: `--` for options."""
    try:
        return group.model_validate(data)
    except ValidationError as error:
        lines: dict[str, str] = {}
        for problem in error.errors():
            key = ".".join(part for part in problem["loc"][:2] if isinstance(part, str))
            key = key and prefix + (key.replace("_", "-") if prefix == "--" else key)
            missing = problem["type"] == "missing" and f"{key} has no default. Give it: {key}=VALUE."
            lines.setdefault(key, missing or _explain(key, problem["input"], problem["msg"]))
        raise InputError("\n".join(lines.values()), code="invalid_setting") from None


def build_scheduled(group: type[GroupT], data: Mapping[str, Any], prefix: str) -> GroupT:
    """As `build_group`, for a group whose floats may be given as schedules."""
    try:
        return group.model_validate(data)
    except ValidationError as error:
        # A field that takes text keeps it, whatever it looks like.
        floats = [each["loc"][0] for each in error.errors() if each["type"] in ("float_parsing", "float_type")]
    schedules = {name: _schedule(group, name, data[name], prefix) for name in data if name in floats}
    built = build_group(group, {**data, **{name: max(_values(each)) for name, each in schedules.items()}}, prefix)
    for name, schedule in schedules.items():
        if name not in tunable_floats(built):
            message = f"{prefix}{name} cannot change while a run trains, so it takes no schedule. Give a number."
            raise InputError(message, code="invalid_setting")
        require_in_range(built, name, _values(schedule), prefix)
    return built.model_copy(update=schedules)


def require_in_range(group: Group, name: str, values: Collection[float], prefix: str) -> None:
    """Checks the values that a schedule takes. One that must be above 0 may begin or end there."""
    plain = {key: float(value) if isinstance(value, Schedule) else value for key, value in group}
    plain = {key: value for key, value in plain.items() if key in type(group).model_fields}
    for value in (min(values) or sys.float_info.min, max(values)):
        build_group(type(group), plain | {name: value}, prefix)


def _values(schedule: Schedule) -> list[float]:
    return [point.value for point in schedule.points]


def _schedule(group: type[Group], name: str, given: object, prefix: str) -> Schedule:
    text, default = str(given), group.model_fields[name].default
    try:
        if not text.startswith(FUNCTION_PREFIX):
            return parse_schedule(text)
        if name in getattr(group, "acting_settings", ()):
            raise ValueError(f"a stored policy acts by it without your code, so give it as {FORMS}")
    except ValueError as error:
        raise InputError(_explain(prefix + name, given, str(error)), code="invalid_setting") from None
    return Schedule(text, "function", (Point(0, default if isinstance(default, float) else 1.0),))


def _explain(key: str, value: object, message: str) -> str:
    message = message.removeprefix("Value error, ").replace("Input should be", "expected a value that is")
    if not key:
        return message
    if key.startswith(("env_args.", EVAL_ENV_ARGS)):
        message = (
            "env_args are plain data, given by name. Pass other objects from inside a function that builds the env"
        )
    return f"{key}={value!r:.80}: {message.rstrip('.')}."
