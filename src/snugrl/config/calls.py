"""Parses a wrapper with its arguments, as in `module:Class(size=4)`. They are literals, and nothing is evaluated."""

from __future__ import annotations

import ast
import re
import warnings
from typing import Any, NamedTuple

_OPENING = re.compile(r":\w+(?= *\()")
_MAX_LENGTH = 10_000
_FORM = '"gymnasium.wrappers:FrameStackObservation(stack_size=4)"'


class Call(NamedTuple):
    """The name of some code, and what to give it after the env."""

    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def split_call(text: str) -> tuple[str, str]:
    """The name, and the brackets after it if there are any."""
    end = found.end() if (found := _OPENING.search(text)) else len(text)
    return text[:end], text[end:]


def parse_call(text: str) -> Call:
    """Raises ValueError, with the form that works."""
    name, brackets = split_call(text)
    if len(brackets) > _MAX_LENGTH:
        raise ValueError(f"its arguments have over {_MAX_LENGTH:,} characters. Pass the path of a file instead")
    if not brackets:
        if set(name.rpartition(":")[2]) & set("()="):
            raise ValueError(f"expected a name with its arguments, in quotes: {_FORM}")
        return Call(name, (), {})
    try:
        with warnings.catch_warnings(action="ignore"):
            node = ast.parse(f"wrapper{brackets}", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        node = None
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
        raise ValueError(f"expected one pair of brackets, and quotes around it all: {_FORM}")
    keywords = {each.arg: _literal(each.value) for each in node.keywords if each.arg}
    if len(keywords) < len(node.keywords):
        raise ValueError(f"name each argument once, as in {_FORM}")
    return Call(name, tuple(map(_literal, node.args)), keywords)


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError, OverflowError):
        raise ValueError(
            "an argument is no literal such as 4, 0.5, True, None, 'text' or (84, 84), and none is run as code. "
            "For other values, name a function of your own that wraps the env"
        ) from None
