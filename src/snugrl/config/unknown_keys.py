"""Explains unknown keys. It suggests a setting only for a known synonym, a wrong group or a typo."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from snugrl.config.keys import GROUPS
from snugrl.config.policies import PolicySettings, split_policy_key
from snugrl.config.synonyms import ADVICE, SYNONYMS, UNIT_NOTES
from snugrl.errors import InputError

_MAX_LISTED = 60
_MAX_KEY_LENGTH = 80
_MAX_DEPTH = 4
# Outside its own group each of these usually means something else, as `alpha` does in SAC.
_NEED_THEIR_GROUP = frozenset(("alpha", "beta", "name", "max_steps", "episodes", "every", "memory", "memory_size"))
# Each is one letter from a setting, and is no typo.
_OTHER_WORDS = frozenset(("eta", "zeta", "bias", "speed", "scores", "flip", "log", "lam", "reset"))


def unknown_keys_error(
    given: Mapping[str, Any], known: Collection[str], others: Collection[str], owner: str
) -> InputError:
    """One error for all of `given`, where `known` are the settings of `owner` and `others` exist only elsewhere."""
    keys = [key[:_MAX_KEY_LENGTH] for key in itertools.islice(_leaf_keys(given, ""), _MAX_LISTED + 1)]
    answers = {key: advice_on(key, known, others, owner) for key in keys[:_MAX_LISTED]}
    lines = [
        f"{key} does not apply to {owner}. Remove it." if key in others else f"{key} is not a setting. {advice}".strip()
        for key, advice in answers.items()
    ]
    if len(keys) > _MAX_LISTED:
        lines.append(f"These are the first {_MAX_LISTED}. Check that it is the right file.")
    if any(not advice and key not in others for key, advice in answers.items()):
        lines.append(f"The settings of {owner} are: {', '.join(sorted(known))}.")
    return InputError("\n".join(lines), code="unknown_setting")


def advice_on(key: str, known: Collection[str], others: Collection[str], owner: str) -> str:
    """What to write in place of `key`. Empty if nothing is sure to mean the same."""
    policy, own = split_policy_key(key)
    if policy is not None:
        names = PolicySettings.model_fields
        close = next((name for name in names if _is_typo(own.lower(), name)), None)
        return f"Did you mean policies.{policy}.{close}?" if close else f"A policy takes {', '.join(names)}."
    group, _, name = key.lower().replace("-", "_").rpartition(".")
    group = next((each for each in GROUPS if group == each or _is_typo(group, each)), "")
    if advice := ADVICE.get(name):
        return advice
    meant = {other: _name_of(other) for other in sorted(known) if _may_mean(group, other)}
    # Those of the key's own group first.
    ordered = sorted(meant, key=lambda other: other.rpartition(".")[0] != group)
    same = (other for other in ordered if meant[other] == name)
    typos = (other for other in ordered if _is_typo(name, meant[other]))
    if name not in SYNONYMS and (close := next(itertools.chain(same, typos), None)):
        return f"Did you mean {close}?"
    theirs = name if name in SYNONYMS else next((each for each in SYNONYMS if _is_typo(name, each)), "")
    ours = SYNONYMS.get(theirs) or next((other for other in sorted(others) if _name_of(other) == name), None)
    if not ours or not _may_mean(group, ours, named=not theirs):
        return ""
    if ours in others:
        return f"In snugrl it is {ours}, which does not apply to {owner}."
    return f"In snugrl it is {ours}. {UNIT_NOTES.get(ours, '')}".strip()


def _leaf_keys(given: Mapping[Any, Any], prefix: str) -> Iterator[str]:
    """Other libraries nest their settings, as RLlib does under `config`."""
    for key, value in given.items():
        path = f"{prefix}{key}"
        named = _name_of(path).lower() in SYNONYMS.keys() | ADVICE.keys()
        is_group = prefix or "." not in path
        if isinstance(value, Mapping) and value and is_group and not named and path.count(".") < _MAX_DEPTH:
            yield from _leaf_keys(value, f"{path}.")
        else:
            yield path


def _name_of(key: str) -> str:
    return key.rpartition(".")[2]


def _may_mean(group: str, setting: str, *, named: bool = True) -> bool:
    """Whether a key under `group` may stand for `setting`: `eval.seed` is not `seed`. `named` if by its own name."""
    home, _, name = setting.rpartition(".")
    if home == group:
        return True
    if named and name in _NEED_THEIR_GROUP:
        return False
    return group in ("", "algo") or (home == "algo" and group in ("net", "replay"))


def _is_typo(typed: str, name: str) -> bool:
    """Word by word, since `min_steps` is as near to `max_steps` as a typo is."""
    if typed in _OTHER_WORDS or re.findall(r"\d", typed) != re.findall(r"\d", name):
        return False
    words, meant = typed.split("_"), name.split("_")
    if len(words) != len(meant):
        return len(name) > 5 and _edit_distance(typed.replace("_", ""), name.replace("_", "")) <= (len(name) > 8)
    return _edit_distance(typed, name) <= 2 and all(map(_is_word_typo, words, meant))


def _is_word_typo(typed: str, word: str) -> bool:
    if len(word) > 3:
        return _edit_distance(typed, word) <= (2 if len(word) > 6 else 1)
    # With another letter, so short a word is another word.
    return _edit_distance(typed, word) <= 1 and (set(typed) == set(word) or (len(word) == 3 and set(typed) < set(word)))


def _edit_distance(first: str, second: str) -> int:
    """The Damerau-Levenshtein distance, counted no further than 3."""
    if abs(len(first) - len(second)) > 2:
        return 3
    rows = [list(range(len(second) + 1))]
    for i, letter in enumerate(first, 1):
        row = [i]
        for j, other in enumerate(second, 1):
            swapped = i > 1 and j > 1 and (letter, first[i - 2]) == (second[j - 2], other)
            before = rows[-2][j - 2] + 1 if swapped else 3
            row.append(min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (letter != other), before))
        if min(row) > 2:
            return 3
        rows.append(row)
    return rows[-1][-1]
