"""The pydantic field types of settings, which accept values the way people type them."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from snugrl.config.calls import parse_call
from snugrl.config.references import BUILT_IN_LOGGERS, BUILT_IN_OPPONENTS
from snugrl.config.schedules import Schedule
from snugrl.config.units import parse_count, parse_duration, parse_size

MAX_ITEMS = 100


class Group(BaseModel):
    """A group of settings: validated once, then frozen."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def dump_group(group: BaseModel) -> dict[str, Any]:
    """The group as plain data, with each schedule as its text."""
    return group.model_dump(mode="json") | {name: value.text for name, value in group if isinstance(value, Schedule)}


def tunable_floats(group: BaseModel) -> dict[str, float]:
    """The floats of a group that may change while a run trains, by name."""
    fixed = (*getattr(group, "fixed_settings", ()), *getattr(group, "constant_settings", ()))
    return {name: value for name, value in group if isinstance(value, float) and name not in fixed}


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
    return _few(value) if isinstance(value, list | tuple) else [value]


def _few(value: object) -> object:
    if isinstance(value, list | tuple) and len(value) > MAX_ITEMS:
        raise ValueError(f"it lists {len(value):,} items, and the limit is {MAX_ITEMS}")
    return value


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(:\d+(,\d+)*)?", value):
        raise ValueError("expected auto, cpu, gpu, gpu:1 or gpu:0,1")
    if len(numbers := re.findall(r"\d+", value)) > len(set(map(int, numbers))):
        raise ValueError("a GPU is named twice")
    return value


def _gpu_part(value: object) -> float | int:
    """A fraction as a float, and a size as an int."""
    try:
        fraction = float(_number(value))  # type: ignore[arg-type]
    except (ValueError, TypeError):
        if size := parse_size(value):
            return size
        fraction = 0.0
    if not 0 < fraction <= 1:
        raise ValueError("expected a fraction of one GPU, above 0 and up to 1, or a size with its unit, such as 2GiB")
    return fraction


def _address(value: object) -> object:
    if not re.fullmatch(r"[\w.-]+:\d{1,5}|\[[\da-fA-F:]+\]:\d{1,5}", str(value)):
        raise ValueError("expected HOST:PORT, as `ray start --head` prints it")
    return value


def _whole_strides(layer: tuple[int, int, int]) -> tuple[int, int, int]:
    if layer[1] % layer[2]:
        raise ValueError("a kernel must be a multiple of its stride")
    return layer


def _shares(value: object) -> object:
    if isinstance(value, str | list | tuple):
        value = dict.fromkeys(map(str, [value] if isinstance(value, str) else value), 1)
    if not isinstance(value, dict) or None in value.values():
        raise ValueError("expected shares, with a space after each colon, as in '{current: 0.5, pool: 0.5}'")
    return {name.lower() if _lower(name) in BUILT_IN_OPPONENTS else name: share for name, share in value.items()}


def _some_share(shares: dict[str, float]) -> dict[str, float]:
    if not any(shares.values()):
        raise ValueError("at least one opponent needs a share above 0")
    return shares


def _code(name: str) -> str:
    if ":" not in name:
        raise ValueError("expected file.py:Class")
    return name


def _wrapper(text: str) -> str:
    parse_call(text)
    return text


def _video(value: object) -> object:
    return {"true": "mp4", "false": None, "none": None}.get(word := str(value).strip().lower(), word)


def _logger(name: str) -> str:
    if ":" not in name and name.lower() not in BUILT_IN_LOGGERS:
        raise ValueError("expected tensorboard, wandb or file.py:name")
    return name if ":" in name else name.lower()


Name = BeforeValidator(_name)
"""Marks a choice among names: any letter case is read."""
Listed = BeforeValidator(_as_list)
"""Marks a list that may be given as its only item."""

_LARGEST = 2**62
Count = Annotated[int, Field(ge=0, le=_LARGEST), BeforeValidator(parse_count)]
PositiveCount = Annotated[int, Field(ge=1, le=_LARGEST), BeforeValidator(parse_count)]
Width = Annotated[PositiveCount, Field(lt=2**24)]
AutoCount = Annotated[Annotated[int, Field(ge=1, le=_LARGEST)] | None, _or_word("auto", parse_count)]
OptionalCount = Annotated[Annotated[int, Field(ge=1, le=_LARGEST)] | None, _or_word("none", parse_count)]
AutoSize = Annotated[Annotated[int, Field(ge=1)] | None, _or_word("auto", parse_size)]
AutoBool = Annotated[bool | None, _or_word("auto", _lower)]
Number = Annotated[float, BeforeValidator(_number)]
AutoNumber = Annotated[float | None, _or_word("auto", _number)]
AutoPositive = Annotated[Annotated[float, Field(gt=0)] | None, _or_word("auto", _number)]
AutoNonNegative = Annotated[Annotated[float, Field(ge=0)] | None, _or_word("auto", _number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
OptionalPositive = Annotated[Annotated[float, Field(gt=0)] | None, _or_word("none", _number)]
UnitInterval = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Widths = Annotated[tuple[Width, ...], Field(min_length=1), Listed]
AutoWidths = Annotated[Widths | None, _or_word("auto", _lower)]
ObservationKeys = Annotated[
    Annotated[tuple[str, ...], Field(min_length=1), Listed] | None, _or_word("auto", lambda x: x)
]
_Size = Annotated[PositiveCount, Field(lt=2**16)]
_Layers = Annotated[
    tuple[Annotated[tuple[_Size, _Size, _Size], AfterValidator(_whole_strides)], ...],
    Field(min_length=1),
    BeforeValidator(_few),
]
Convolutions = Annotated[_Layers | None, _or_word("auto", _lower)]
Device = Annotated[str, AfterValidator(_device), Name]
Workers = Annotated[Annotated[int, Field(ge=0, le=4096)] | None, _or_word("auto", parse_count)]
Learners = Annotated[Annotated[int, Field(ge=1, le=256)] | None, _or_word("auto", parse_count)]
Threads = Annotated[Annotated[int, Field(ge=1, le=4096)] | None, _or_word("auto", parse_count)]
_GpuPart = Annotated[
    int | float | None, PlainSerializer(lambda part: f"{part}B" if isinstance(part, int) else part, when_used="json")
]
AutoGpuPart = Annotated[_GpuPart, _or_word("auto", _gpu_part)]
OptionalGpuPart = Annotated[_GpuPart, _or_word("none", _gpu_part)]
Address = Annotated[str | None, _or_word("none", _address)]
Opponents = Annotated[dict[str, NonNegative], BeforeValidator(_shares), AfterValidator(_some_share)]
Loggers = Annotated[
    tuple[Annotated[str, AfterValidator(_logger)], ...],
    Listed,
    AfterValidator(lambda names: tuple(dict.fromkeys(names))),
]
Wrappers = Annotated[tuple[Annotated[str, AfterValidator(_wrapper)], ...], Listed]
OptionalNumber = Annotated[float | None, _or_word("none", _number)]
OptionalRate = Annotated[Annotated[float, Field(gt=0, le=1)] | None, _or_word("none", _number)]
OptionalDuration = Annotated[float | None, _or_word("none", parse_duration)]
OptionalText = Annotated[Annotated[str, Field(min_length=1)] | None, _or_word("none", lambda value: value)]
Video = Annotated[Literal["mp4", "webm", "gif"] | None, BeforeValidator(_video)]
Label = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
OptionalLabel = Annotated[Label | None, _or_word("none", lambda value: value)]
OptionalCode = Annotated[Annotated[str, AfterValidator(_code)] | None, _or_word("none", str)]
