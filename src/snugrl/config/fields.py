"""The field types that settings are made of, read the way people type them."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from snugrl.config.units import parse_count, parse_size


class Group(BaseModel):
    """A group of settings: validated once, then frozen."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _name(value: object) -> object:
    return "none" if value is None else _lower(value)


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _or_word(word: str, parse: Any) -> BeforeValidator:
    """Reads `word` as None and anything else with `parse`."""
    return BeforeValidator(lambda value: None if value is None or _lower(value) == word else parse(value))


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(:\d+(,\d+)*)?", value):
        raise ValueError("expected auto, cpu, gpu or gpu:INDEX")
    return value


def _whole_strides(layer: tuple[int, int, int]) -> tuple[int, int, int]:
    if layer[1] % layer[2]:
        raise ValueError("a kernel must be a multiple of its stride")
    return layer


Name = BeforeValidator(_name)
"""Marks a choice among names: any letter case is read."""
Listed = BeforeValidator(_as_list)
"""Marks a list that may be given as its only item."""

_LARGEST = 2**62
Count = Annotated[int, Field(ge=0, le=_LARGEST), BeforeValidator(parse_count)]
PositiveCount = Annotated[int, Field(ge=1, le=_LARGEST), BeforeValidator(parse_count)]
AutoCount = Annotated[Annotated[int, Field(ge=1, le=_LARGEST)] | None, _or_word("auto", parse_count)]
OptionalCount = Annotated[Annotated[int, Field(ge=1, le=_LARGEST)] | None, _or_word("none", parse_count)]
AutoSize = Annotated[Annotated[int, Field(ge=1)] | None, _or_word("auto", parse_size)]
AutoBool = Annotated[bool | None, _or_word("auto", _lower)]
Number = Annotated[float, BeforeValidator(_number)]
AutoNumber = Annotated[float | None, _or_word("auto", _number)]
AutoNonNegative = Annotated[Annotated[float, Field(ge=0)] | None, _or_word("auto", _number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
OptionalPositive = Annotated[Annotated[float, Field(gt=0)] | None, _or_word("none", _number)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
_Size = Annotated[PositiveCount, Field(lt=2**16)]
_Layers = Annotated[
    tuple[Annotated[tuple[_Size, _Size, _Size], AfterValidator(_whole_strides)], ...], Field(min_length=1)
]
Convolutions = Annotated[_Layers | None, _or_word("auto", _lower)]
Device = Annotated[str, AfterValidator(_device), Name]
Workers = Annotated[Literal[0] | None, _or_word("auto", parse_count)]
Threads = Annotated[Annotated[int, Field(ge=1, le=4096)] | None, _or_word("auto", parse_count)]
