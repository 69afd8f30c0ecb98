"""Parses and formats counts, sizes and durations."""

from __future__ import annotations

import re
from decimal import Decimal
from fractions import Fraction
from numbers import Real

_DIGITS = r"\d+(?:_\d+)*"
# The exponent is short so that exact arithmetic on it stays cheap.
_QUANTITY = re.compile(rf"([-+]?(?:{_DIGITS}(?:\.\d*)?|\.\d+)(?:e[-+]?\d{{1,3}})?) *([a-z]*)", re.ASCII)
_MAX_LENGTH = 64
_MAX_AMOUNT = 2**63 - 1

_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6}
_TIME_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for ending, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def parse_count(value: object) -> int:
    """Reads a whole number such as `100000`, `1e5`, `100_000` or `100k`. Its range is the caller's to check."""
    problem = "is not a count: write a whole number such as 100000, 100_000, 1e5, 100k or 1.5M"
    amount, _ = _parse_quantity(value, _COUNT_UNITS, problem)
    if amount.denominator != 1:
        raise ValueError(f"{_quote(value)} {problem}")
    return int(amount)


def parse_size(value: object) -> int:
    """Reads a size in bytes. `GiB` and a lone `g` are binary, `GB` is decimal, and a bare whole number is bytes."""
    problem = "is not a size: write a number with its unit, such as 512MiB, 4GB or 1.5g"
    amount, unit = _parse_quantity(value, _SIZE_UNITS, problem)
    if amount < 0 or (unit == 1 and amount.denominator != 1):
        raise ValueError(f"{_quote(value)} {problem}")
    return int(amount)


def parse_duration(value: object) -> float:
    """Reads a time such as `90m`, `1.5h` or `1h30m`, in seconds. A bare number is seconds."""
    problem = "is not a time: write a number above 0 with s, m, h or d, such as 90m or 1h30m"
    text = str(value).strip().lower()
    parts = re.split(r"(?<=[smhdn]) *(?=\d)", text) if isinstance(value, str) and len(text) <= _MAX_LENGTH else [value]
    try:
        amounts = [_parse_quantity(part, _TIME_UNITS, problem) for part in parts]
    except ValueError:
        raise ValueError(f"{_quote(value)} {problem}") from None
    units = [unit for _, unit in amounts]
    if not sum(amount for amount, _ in amounts) > 0 <= amounts[0][0] or units != sorted(set(units), reverse=True):
        raise ValueError(f"{_quote(value)} {problem}")
    if len(parts) > 1 and text[-1].isdigit():  # `1h30` would be 30 seconds.
        raise ValueError(f"{_quote(value)} {problem}")
    return float(sum(amount for amount, _ in amounts))


def format_size(n: int) -> str:
    """Writes a number of bytes for people: `27.6 GiB`, `412 MiB`, `96 B`."""
    if abs(n) < 1024:
        return f"{n} B"
    amount, units = n / 1024, ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]
    while abs(amount) >= 1023.5 and len(units) > 1:
        amount, units = amount / 1024, units[1:]
    return f"{amount:.{1 if abs(amount) < 99.95 else 0}f} {units[0]}"


def round_down(value: float) -> int:
    """Rounds down to two significant digits, and to no less than 1."""
    whole = max(1, int(value))
    unit: int = 10 ** max(0, len(str(whole)) - 2)
    return whole // unit * unit


def _parse_quantity(value: object, units: dict[str, int], problem: str) -> tuple[Fraction, int]:
    """The exact amount that `value` spells, and the multiplier of its unit."""
    text = str(value).strip().lower() if isinstance(value, str | Real | Decimal) else ""
    match = _QUANTITY.fullmatch(text) if len(text) <= _MAX_LENGTH else None
    if match is None or match[2] not in units:
        raise ValueError(f"{_quote(value)} {problem}")
    amount = Fraction(Decimal(match[1])) * units[match[2]]
    if abs(amount) > _MAX_AMOUNT:
        raise ValueError(f"{_quote(value)} is too large: the most is about {_MAX_AMOUNT:.1e}")
    return amount, units[match[2]]


def _quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _MAX_LENGTH else f"{text[:_MAX_LENGTH]}..."


def format_duration(seconds: float) -> str:
    """Writes seconds for people: `3 days`, `90 min`, `4.2 s`."""
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
