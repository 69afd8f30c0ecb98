"""The keys of what commands print with --json, which scripts read. keys.json lists them: add, and never take out."""

import json
from pathlib import Path

RELEASED = Path(__file__).with_name("keys.json")


def keys(data, passing=()):
    """Dotted paths. What lies within the `passing` ones is left out."""
    if isinstance(data, list):
        return set().union(*(keys(each, passing) for each in data))
    if not isinstance(data, dict):
        return set()
    inner = (f"{key}.{each}" for key, value in data.items() if key not in passing for each in keys(value, passing))
    return {*data, *inner}


def require_released_keys(command, printed):
    assert not set(json.loads(RELEASED.read_text())[command]) - keys(printed), "Scripts read these. Put them back."
