"""Each setting with its default and its description, for `snugrl settings` and the manual's tables."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, TypedDict, get_args

from snugrl.algorithms.presets import read_presets
from snugrl.algorithms.registry import ALGORITHMS
from snugrl.algorithms.resolve import ALL_KEYS, keys_of
from snugrl.config.fields import Group
from snugrl.config.keys import as_typed, nest
from snugrl.config.settings import Settings
from snugrl.config.synonyms import ADVICE, SYNONYMS
from snugrl.config.unknown_keys import advice_on
from snugrl.errors import InputError

GROUP_CLASSES: dict[str, type[Group]] = {"": Settings} | {
    name: kind
    for name, field in Settings.model_fields.items()
    for kind in (field.annotation, *get_args(field.annotation))
    if isinstance(kind, type) and issubclass(kind, Group)
}
"""The class of each group of settings, by its prefix."""


class Setting(NamedTuple):
    """A setting of one group or algorithm."""

    key: str
    default: str | None
    """As it is typed on the command line. None if it has to be given."""
    description: str


class SettingEntry(TypedDict):
    """One setting in what `settings --json` prints."""

    key: str
    default: str | None
    """As in `Setting`, or `varies` if its algorithms have different ones."""
    description: str
    algorithms: list[str]
    synonyms: list[str]
    """Other libraries' names for it."""


class SettingsResult(TypedDict):
    """What `settings --json` prints."""

    status: str
    settings: list[SettingEntry]
    advice: str | None
    """What to write for the word that was searched, if it is another library's or a typo."""


@cache
def _descriptions(group: type) -> dict[str, str]:
    """The docstring under each field. pydantic could read them too, but would do so at the start of every process."""
    found: dict[str, str] = {}
    for owner in (each for each in reversed(group.__mro__) if issubclass(each, Group)):
        body: Any = ast.parse(inspect.getsource(owner)).body[0]
        for pair in itertools.pairwise(body.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = " ".join(text.split())
    return found


def group_settings(prefix: str, group: type[Group], defaults: Mapping[str, object]) -> Iterator[Setting]:
    """The settings of `group`, with `defaults`, which are by dotted key, in place of the class's own."""
    for name, field in group.model_fields.items():
        key, description = f"{prefix}.{name}" if prefix else name, _descriptions(group).get(name, "")
        if key in GROUP_CLASSES:
            continue
        value = defaults.get(key, field.get_default(call_default_factory=True))
        default = as_typed(value)
        if value is None and key not in defaults and "`auto`" in description:
            default = "auto"
        elif value is None and not field.metadata:
            default = "null"  # It has no validator that reads the word `none`.
        yield Setting(key, None if field.is_required() and key not in defaults else default, description)


def algorithm_defaults(algo: str) -> dict[str, object]:
    """Those of a built-in algorithm's presets.yaml, by dotted key, and what its validators set in answer to them."""
    defaults = read_presets(algo).defaults | {"algo.name": algo}
    built = ALGORITHMS[algo].model_validate(nest(defaults)["algo"])
    return {f"algo.{name}": getattr(built, name) for name in built.model_fields_set} | defaults


def algorithm_settings(algo: str) -> list[Setting]:
    """All that a built-in algorithm takes, with its defaults before any preset. Its hyperparameters come first."""
    defaults, known = algorithm_defaults(algo), keys_of(algo, {})
    groups = {"algo": ALGORITHMS[algo]} | {name: group for name, group in GROUP_CLASSES.items() if name != "algo"}
    return [each for name in groups for each in group_settings(name, groups[name], defaults) if each.key in known]


def find_settings(algo: str | None, search: str | None) -> SettingsResult:
    """The settings of `algo`, or of all algorithms, that have `search` in a name or in their description."""
    names = [algo.lower()] if algo else list(ALGORITHMS)
    if names[0] not in ALGORITHMS:
        message = f"{algo!r} is not a built-in algorithm. Choose one of {', '.join(ALGORITHMS)}."
        raise InputError(message, code="unknown_algorithm")
    entries = _entries(names)
    if not search:
        return {"status": "finished", "settings": entries, "advice": None}
    word, known = _plain(search), {entry["key"] for entry in entries}
    found = [each for each in entries if any(word in text for text in (*_names(each), _plain(each["description"])))]
    found.sort(key=lambda entry: word not in _names(entry))
    is_theirs = search.lower().replace("-", "_") in SYNONYMS | ADVICE
    advice = advice_on(search, known, ALL_KEYS - known, algo or "snugrl") if is_theirs or not found else ""
    return {"status": "finished", "settings": found, "advice": advice or None}


def _entries(algorithms: list[str]) -> list[SettingEntry]:
    """A key that means another thing to another algorithm has an entry for each meaning."""
    entries: dict[tuple[str, str], SettingEntry] = {}
    for algo in algorithms:
        for key, default, description in algorithm_settings(algo):
            synonyms = [theirs for theirs, ours in SYNONYMS.items() if ours == key]
            new = SettingEntry(key=key, default=default, description=description, algorithms=[], synonyms=synonyms)
            entry = entries.setdefault((key, description), new)
            entry["algorithms"].append(algo)
            if entry["default"] != default:
                entry["default"] = "varies"
    order = list(dict.fromkeys(key.rpartition(".")[0] for key, _ in entries))
    return sorted(entries.values(), key=lambda entry: order.index(entry["key"].rpartition(".")[0]))


def _names(entry: SettingEntry) -> list[str]:
    return list(map(_plain, (entry["key"], entry["key"].rpartition(".")[2], *entry["synonyms"])))


def _plain(text: str) -> str:
    """So that `learning rate`, `learning-rate` and `LEARNING_RATE` are one word."""
    return text.lower().replace("-", " ").replace("_", " ")
