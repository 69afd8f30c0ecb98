"""Reads and writes settings as YAML with ruamel.yaml, behind limits on size, depth, aliases and number of values."""

from __future__ import annotations

import copy
import errno
import io
import math
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from snugrl.errors import InputError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 20_000
"""Keys count too. The library takes about a second for so many."""
MAX_ALIASED_VALUES = 50_000

_TAG = "tag:yaml.org,2002:"
# A Tag decodes its name on first use, which is slow enough to share them.
_TAGS = {name: Tag(suffix=_TAG + name) for name in ("null", "bool", "int", "float", "str", "seq", "merge")}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
# YAML 1.2's core schema, with `100_000` and booleans in any case. The library's own schema also reads dates.
_NOT_TEXT = re.compile(
    rf"""(?:(?P<null>null|Null|NULL|~|)
          | (?P<bool>(?ai:true|false))
          | (?P<int>[-+]?{_DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+)
          | (?P<float>[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?
                    | [-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))
        )\Z""",
    re.VERBOSE,
)
_MAX_DIGITS = 400
# YAML would read `{index}` as a mapping with one empty entry, which nobody means.
_PLACEHOLDER = re.compile(r"\{\w+\}")
_USE_A_FILE = "Put data in a file of its own, and pass the path."
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} levels deep.\nFlatten them."
_TOO_MANY = f"there are more than {MAX_VALUES:,} keys and values, the limit for settings.\n{_USE_A_FILE}"


def read_yaml(path: Path, *, max_values: float = MAX_VALUES) -> dict[str, Any]:
    """Reads a config file. Whatever is wrong with it is an `InputError` that names the file and the line."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        advice = f"Name a config file, such as {path / 'config.yaml'}" if error.errno == errno.EISDIR else "Check it"
        code = "config_missing" if isinstance(error, FileNotFoundError) else "config_unreadable"
        raise InputError(f"The config file {path} cannot be read: {error.strerror}.\n{advice}.", code=code) from None
    if len(raw) > MAX_BYTES:
        message = f"{path} is larger than 1 MiB, the limit for a config.\nCheck that it is the right file."
        raise InputError(message, code="config_too_large")
    try:
        data, line = _load(raw, max_values)
        if not isinstance(data, dict | None):
            raise _YamlError(line, "the top level is not a mapping.\nWrite one `key: value` on each line.")
    except _YamlError as error:
        raise InputError(f"{path}, line {error.line}: {error}", code=error.code) from None
    return data or {}


def parse_value(text: str) -> Any:
    """Reads the VALUE of a KEY=VALUE argument: a number, boolean, null, `[list]`, `{mapping}`, or else text."""
    value = text.strip()
    try:
        if len(value) > MAX_BYTES:
            raise _YamlError(1, f"it is larger than 1 MiB.\n{_USE_A_FILE}", "config_too_large")
        if not value or _PLACEHOLDER.match(value) or not (value[0] in "[{'\"" or _NOT_TEXT.match(value)):
            return text
        data, _ = _load(value.encode(errors="surrogatepass"), MAX_VALUES)
        if value[0] in "'\"" and not isinstance(data, str):
            raise _YamlError(1, "there is more after the closing quote.\nPut the quotes around all of it.")
    except _YamlError as error:
        raise InputError(f"The value {_quote(text)} cannot be read: {error}", code=error.code) from None
    return data


def dump_yaml(data: dict[str, Any]) -> str:
    """Writes plain data, in its order, so that `read_yaml` gives it back. A tuple comes back as a list."""
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, False, MAX_BYTES
    yaml.representer.sort_base_mapping_type_on_output = False
    # Quotes `no` and writes `1.0e-05`, so that a script which reads the file with PyYAML gets the same values.
    yaml.version = (1, 1)
    yaml.dump(data, stream)
    text = stream.getvalue().removeprefix("%YAML 1.1\n---").lstrip()
    if len(text.encode()) > MAX_BYTES:
        raise InputError(f"The settings take more than 1 MiB, the limit.\n{_USE_A_FILE}", code="config_too_large")
    return text


def require_few_values(settings: Mapping[str, Any]) -> None:
    """Holds settings from the command line or from Python to the limits that a file has."""
    count, stack = 1, [(key, value, 2) for key, value in settings.items()]
    while stack:
        (key, value, depth), count = stack.pop(), count + 1
        if isinstance(value, Mapping | list | tuple):
            items = [*value, *value.values()] if isinstance(value, Mapping) else value
            if depth > MAX_DEPTH:
                raise InputError(f"In {key}, {_TOO_DEEP}", code="config_too_deep")
            stack += ((key, item, depth + 1) for item in items)
        if count + len(stack) + len(settings) > MAX_VALUES:
            raise InputError(f"In the settings, counting {key}, {_TOO_MANY}", code="too_many_values")


class _YamlError(Exception):
    """A fault in some YAML text. The caller says where the text came from."""

    def __init__(self, line: int, message: str, code: str = "invalid_yaml") -> None:
        super().__init__(message)
        self.line, self.code = line, code


def _quote(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:60]}...")


def _load(raw: bytes, max_values: float) -> tuple[Any, int]:
    """The one document in `raw`, and the line on which it starts."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Composer = _Resolver, _Guard
    guard = yaml.composer
    guard.values_left, guard.warn_double_anchors = max_values, False
    try:
        if len(raw) > 2 * max_values:
            _count_scalars(yaml, raw, max_values)
        node = yaml.compose(raw)
        return (yaml.constructor.construct_document(node), node.start_mark.line + 1) if node else (None, 1)
    except ReaderError as error:
        line = raw.decode(yaml.reader.encoding, "replace").count("\n", 0, error.position) + 1
        if error.encoding == "unicode" and error.character:  # NULs mean UTF-32, or UTF-16 with no byte-order mark.
            raise _YamlError(line, f"the character {chr(error.character)!r} is not allowed.\nRemove it.") from None
        message = "this is not UTF-8 text, nor UTF-16 with a byte-order mark.\nSave the file as UTF-8."
        raise _YamlError(line, message, "config_encoding") from None
    except MarkedYAMLError as error:
        mark, start = error.problem_mark, error.context_mark
        if mark.buffer[mark.pointer] == "\t":
            raise _YamlError(mark.line + 1, "YAML does not allow a tab here.\nUse spaces.") from None
        context = f"{error.context} from line {start.line + 1}, " if start and start.line != mark.line else ""
        problem = str(error.problem).replace("'<stream end>'", "the end")
        advice = "Check the brackets, quotes and indentation, and put quotes around text that holds any of {}[],:#*&"
        if "another document" in problem:
            advice = "Keep one, and remove this `---`."
        elif ":\xa0" in mark.buffer:  # As in text that was pasted from a web page.
            advice = "A colon in this text is followed by a non-breaking space. Replace it with a plain one."
        raise _YamlError(mark.line + 1, f"{context}{problem}.\n{advice}") from None
    except (ValueError, OverflowError, AssertionError):  # The library does not check "\UFFFFFFFF" or `%YAML 1.9`.
        raise _YamlError(guard.line, "an escape or directive here is out of range.\nCorrect it.") from None


def _count_scalars(yaml: YAML, raw: bytes, max_values: float) -> None:
    """Scanning takes half as long as composing, so a long file is refused sooner. `_Guard` has the exact count."""
    count = 0
    for token in islice(yaml.scan(raw), 3 * MAX_VALUES):
        if yaml.scanner.flow_level > MAX_DEPTH:
            return
        if (count := count + (token.id == "<scalar>")) > max_values:
            raise _YamlError(token.start_mark.line + 1, _TOO_MANY, "too_many_values")


class _Resolver(VersionedResolver):
    """Gives unquoted text its type by `_NOT_TEXT`, whichever version of YAML a file declares."""

    processing_version = (1, 2)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        match = _NOT_TEXT.match(value) if kind is ScalarNode and implicit[0] else None
        return _TAGS[str(match.lastgroup)] if match else super().resolve(kind, value, (False, False))


class _Guard(Composer):
    """The library's composer, with a check of each node, so that a limit stops the work as soon as it is passed."""

    line, aliased_values = 1, 0
    values_left: float

    @cached_property
    def parser(self) -> Any:
        return self.loader.parser  # The library's property inspects the call stack on every use.

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        self.line, self.values_left = event.start_mark.line + 1, self.values_left - 1
        if self.values_left < 0:
            raise _YamlError(self.line, _TOO_MANY, "too_many_values")
        if hasattr(event, "flow_style"):
            self._check_depth(self.depth + 1)
        node = super().compose_node(parent, index)
        _check_value(node)
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        start = self.parser.peek_event().end_mark
        node = super().compose_mapping_node(anchor)
        untagged = node.tag == f"{_TAG}map"
        if untagged and node.flow_style and (placeholder := _PLACEHOLDER.match(start.buffer, start.pointer - 1)):
            node = self.anchors[anchor] = ScalarNode(_TAGS["str"], placeholder[0], node.start_mark, node.end_mark)
        else:
            _check_keys(node)
        return node

    def return_alias(self, a: Any, depth: int = 1) -> Any:
        """An alias becomes a copy, so that changing one setting never changes another."""
        if a.end_mark is None:
            raise _YamlError(self.line, f"the alias *{a.anchor} is used inside its own value.\nRemove it.")
        node = copy.copy(a)
        self.aliased_values += 1 + (len(node.value) // 32 if isinstance(node, ScalarNode) else 0)
        if self.aliased_values > MAX_ALIASED_VALUES:
            message = f"aliases expand to more than {MAX_ALIASED_VALUES:,} values.\nUse fewer."
            raise _YamlError(self.line, message, "too_many_values")
        if not isinstance(node, ScalarNode):
            self._check_depth(self.depth + depth)
        if isinstance(node, SequenceNode):
            node.value = [self.return_alias(item, depth + 1) for item in node.value]
        elif isinstance(node, MappingNode):
            node.value = [tuple(self.return_alias(item, depth + 1) for item in pair) for pair in node.value]
        return node

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _YamlError(self.line, _TOO_DEEP, "config_too_deep")


def _check_value(node: Node) -> None:
    """Refuses a tag that would give anything but plain data, and a number that would overflow."""
    line, tag = node.start_mark.line + 1, str(node.tag).replace(_TAG, "!!")
    if isinstance(node, ScalarNode):
        match = _NOT_TEXT.match(node.value)
        kind = match and match.lastgroup
        fits = tag in ("!!str", f"!!{kind}") or (tag, kind) == ("!!float", "int")
    else:
        fits = tag == ("!!map" if isinstance(node, MappingNode) else "!!seq")
    if not fits:
        raise _YamlError(line, f"the tag {_quote(tag)} is unknown, or does not fit its value.\nRemove the tag.")
    overflows = tag == "!!float" and not node.value[-1].isalpha() and math.isinf(float(node.value))
    if overflows or (tag in ("!!int", "!!float") and len(node.value) > _MAX_DIGITS):
        raise _YamlError(line, f"the number {_quote(node.value)} is too large.\nIf it is text, put it in quotes.")


def _check_keys(mapping: MappingNode) -> None:
    """The library's own check for duplicates skips a mapping with a merge, and prints values, which may be secret."""
    first_lines: dict[tuple[str, str], int] = {}
    for key, value in mapping.value:
        line, name = key.start_mark.line + 1, _quote(key.value if isinstance(key, ScalarNode) else f"<{key.id}>")
        if key.ctag != _TAGS["str"]:
            raise _YamlError(line, f"the key {name} is not text.\nPut it in quotes.")
        if not key.style and key.value == "<<":
            key.ctag = _TAGS["merge"]
        if not key.style and mapping.flow_style and ":" in key.value and value.ctag == _TAGS["null"]:
            raise _YamlError(line, f"{name} is read as a key with no value.\nPut a space after the colon.")
        if first := first_lines.get((key.tag, key.value)):
            message = f"duplicate key {name}, first set on line {first}.\nKeep one of the two."
            raise _YamlError(line, message, "duplicate_key")
        first_lines[key.tag, key.value] = line


class _Representer(SafeRepresenter):
    """Writes no aliases, puts a flat list on one line, and quotes text that `read_yaml` would take for a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> Any:
        # Only double quotes can escape line breaks and control characters.
        style = '"' if not data.isprintable() else "'" if _NOT_TEXT.match(data) else None
        return self.represent_scalar(_TAGS["str"], data, style)

    def represent_list(self, data: Any) -> Any:
        flat = not any(isinstance(item, dict | list | tuple) for item in data)
        return self.represent_sequence(_TAGS["seq"], data, flow_style=flat)


_Representer.add_representer(str, _Representer.represent_str)
_Representer.add_representer(list, _Representer.represent_list)
_Representer.add_representer(tuple, _Representer.represent_list)
