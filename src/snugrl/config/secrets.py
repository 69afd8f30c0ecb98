"""Redacts secrets among the settings from reports, logs and messages, and expands `${env:NAME}`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from snugrl.config.calls import parse_call
from snugrl.config.yaml_file import parse_value
from snugrl.errors import InputError

T = TypeVar("T")
HIDDEN = "***"

_VARIABLE = re.compile(r"\$\{env:([^{}]*)\}")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(
    r"\w*(?:token|secret|passwd|password|passphrase|passcode|credential|apikey|accesskey|secretkey|privatekey|authkey)"
    r"|secrets|passwords|credentials|creds|pwd|pw|auth|oauth|authorization|bearer|cookies?|jwt|signature|webhook"
)
_KINDS_OF_KEY = {"api", "access", "private", "license", "licence", "ssh", "signing", "encryption", "account", "app"}
# Any other `*_key` is a secret if it looks like one, which `obs_key=pixels` does not.
_OPAQUE = re.compile(r"(?=.*\d)\S{12,}|\S{24,}")
_USER_INFO = re.compile(r"(?<=://)[^\s/?#]{1,4096}(?=@)")
# As in a URL's query, a connection string, a header, JSON or a command line.
_NAMED = re.compile(
    r"""(?<![\w-])(?:(?P<flag>--[\w-]{1,64})\ +(?!-)|(?P<name>[\w-]{1,64})["']?\ {0,4}[=:]\ {0,4}["']?)"""
    r"(?:(?:Bearer|Basic|Token)\ )?"
)
_VALUE = re.compile(r"""\$\{env:\w+\}|[^\s&;,"'})\]]+""")
# Shorter text turns up by chance, and a small number is a parameter, as in `pad_token=0`.
_MIN_LENGTH = 4


def redact(settings: T) -> T:
    """Plain data, nested or by dotted key, with `***` for each secret. `${env:NAME}` is no secret, and stays."""
    return _redact_value(settings, "", lambda secret: HIDDEN)  # type: ignore[no-any-return]


def holds_secret(settings: Any) -> bool:
    """Whether this plain data holds a secret, so that only its owner may read a file of it."""
    return bool(_find_secrets(settings))


def redact_command(words: Sequence[str]) -> list[str]:
    """A command line, snugrl's or another program's, with `***` for each secret."""
    redacted = redact(list(words))
    for index, word in enumerate(words):
        flag = next(filter(word.startswith, ("--vary=", "--search=")), "")
        key, equals, text = word.removeprefix(flag).partition("=")
        value: Any = text
        with suppress(InputError):
            value = parse_value(text)
        if equals and holds_secret({key: value}):
            redacted[index] = f"{flag}{key}={redact({key: text})[key] if value == text else HIDDEN}"
        elif equals and not isinstance(value, str):
            redacted[index] = word
    return redacted


def scrub_secrets(data: T, settings: Any) -> T:
    """Text, or plain data, without the secrets of `settings` wherever they turn up, as in an env's traceback.

    The value of a variable that `settings` name is replaced by its `${env:NAME}`.
    """
    masks = dict.fromkeys(_find_secrets(settings), HIDDEN)
    texts: list[str] = []
    map_strings(settings, texts.append)
    for name in (name for text in texts for name in _VARIABLE.findall(text)):
        value = os.environ.get(name, "")
        masks |= dict.fromkeys(_find_secrets(value), HIDDEN) | {value: f"${{env:{name}}}"}
    masks |= {repr(text)[1:-1]: mask for text, mask in masks.items()}
    longest_first = sorted((text for text in masks if len(text) >= _MIN_LENGTH), key=len, reverse=True)
    if not longest_first:
        return data
    pattern = re.compile("|".join(map(re.escape, longest_first)))
    return map_strings(data, lambda text: pattern.sub(lambda found: masks[found[0]], text))  # type: ignore[no-any-return]


def expand_variables(value: Any, key: str) -> Any:
    """The value of the setting `key`, with each `${env:NAME}` replaced by the text of that environment variable."""

    def variable(found: re.Match[str]) -> str:
        if not re.fullmatch(r"\w+", name := found[1]):
            message = f"{key} holds {found[0]}, which names no variable. Write ${{env:NAME}}."
            raise InputError(message, code="invalid_setting")
        if name not in os.environ:
            raise InputError(
                f"{key} holds {found[0]}, and the environment variable {name} is not set where the env is built. "
                f"Set it, on every node of a cluster too: export {name}=VALUE",
                code="variable_not_set",
            )
        return os.environ[name]

    return map_strings(value, lambda text: _VARIABLE.sub(variable, text))


def _find_secrets(settings: Any) -> list[str]:
    found: list[str] = []

    def collect(secret: str) -> str:
        found.append(secret)
        return HIDDEN

    _redact_value(settings, "", collect)
    return found


def _redact_value(value: Any, name: str, hide: Callable[[str], str]) -> Any:
    """`name` is the dotted key of `value`. All that lies under a secret's name is secret."""
    if isinstance(value, Mapping):
        return {key: _redact_value(item, f"{name}.{key}", hide) for key, item in value.items()}
    if isinstance(value, list | tuple):
        flags = ["", *(item if isinstance(item, str) and re.fullmatch(r"--[\w-]+", item) else "" for item in value)]
        return [
            _redact_value(item, f"{name}.{flag}" if flag and not str(item).startswith("--") else name, hide)
            for flag, item in zip(flags, value, strict=False)
        ]
    if _is_secret(name, text := value.decode(errors="replace") if isinstance(value, bytes) else value):
        return hide(str(text))
    return _redact_call(value, hide) or _redact_text(value, hide) if isinstance(value, str) else value


def _redact_call(text: str, hide: Callable[[str], str]) -> str | None:
    """A wrapper with arguments, whose keywords are read as settings are. None for any other text."""
    try:
        call = parse_call(text)
    except ValueError:
        return None
    if not holds_secret([call.arguments, call.keywords]):
        return None
    arguments, keywords = _redact_value([call.arguments, call.keywords], "", hide)
    return f"{call.name}({', '.join([*map(repr, arguments), *(f'{key}={item!r}' for key, item in keywords.items())])})"


def _redact_text(text: str, hide: Callable[[str], str]) -> str:
    def user_info(found: re.Match[str]) -> str:
        user, colon, password = found[0].partition(":")
        secret = password if colon else user
        if not secret or _VARIABLE.fullmatch(secret):
            return found[0]
        return f"{user}:{hide(secret)}" if colon else hide(secret)

    text, parts, done = _USER_INFO.sub(user_info, text), [], 0
    for named in _NAMED.finditer(text):
        name, start = named["flag"] or named["name"], named.end()
        value = _VALUE.match(text, start, start + 4096) if start > done else None
        if value and value[0] != HIDDEN and _is_secret("signature" if name == "sig" else name, value[0]):
            parts += [text[done:start], hide(value[0])]
            done = value.end()
    return "".join([*parts, text[done:]])


def _is_secret(name: str, value: Any) -> bool:
    is_text = isinstance(value, str) and not value.isdecimal()
    if is_text and (not value or _VARIABLE.fullmatch(value)):
        return False
    if not is_text and (type(value) not in (int, str) or len(str(value)) < _MIN_LENGTH):
        return False
    for part in name.split("."):
        words = ["", "", *(str(word).lower() for word in _WORD.findall(part))]
        before, last = words[-2:]
        # A number under `token_limit` is a limit.
        if any(map(_SECRET_WORD.fullmatch, words if is_text else [last])):
            return True
        if last == "pass" and is_text:
            return True
        named_kind = before in _KINDS_OF_KEY or (last, before) == ("key", "")
        if last in ("key", "keys") and (named_kind or _OPAQUE.fullmatch(str(value))):
            return True
    return False


def map_strings(value: Any, change: Callable[[str], object]) -> Any:
    """Plain data with `change` applied to each string in it."""
    if isinstance(value, Mapping):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
