"""Sets apart the callbacks and loggers that a caller gives as objects, which run in the caller's own process."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from snugrl.config.references import OBJECT_PREFIX
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.envs.user_code import as_listener
from snugrl.runs.callback import has_hooks

LISTS = ("callbacks", "loggers")


class _Local(dict[str, Any]):
    """Stays behind when the UserCode that holds it is sent to another process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def split_live_objects(
    given: Mapping[str, Any], *, stored: bool
) -> tuple[dict[str, Any], dict[str, bytes], dict[str, Any]]:
    """The settings without those objects, their pickles, and the objects. Each has a name such as `callback-0`.

    If `stored`, the settings name those that can be pickled, so that a later resume has a copy to call.
    """
    settings, pickles, live = dict(given), {}, _Local()
    for key in (key for key in LISTS if key in given):
        many = isinstance(given[key], list | tuple) and not callable(given[key])
        settings[key] = []
        for index, each in enumerate(given[key] if many else [given[key]]):
            if not callable(each) or (key == "callbacks" and has_hooks(each)):
                settings[key].append(each)
                continue
            live[name := f"{key[:-1]}-{index}"] = each
            if stored and (pickled := _pickled(each)):
                pickles[name] = pickled
                settings[key].append(OBJECT_PREFIX + name)
    return settings, pickles, live


def live_objects(live: Mapping[str, Any], key: str) -> dict[str, Any]:
    """The callbacks or the loggers among `live`. A class stands for an instance of it."""
    return {name: as_listener(each, name) for name, each in live.items() if name.startswith(f"{key[:-1]}-")}


def without_live(settings: Settings, live: Mapping[str, Any]) -> Settings:
    """For the other processes, which must not call the stored copies as well."""
    here = {OBJECT_PREFIX + name for name in live}
    return with_changes(settings, {key: [each for each in getattr(settings, key) if each not in here] for key in LISTS})


def _pickled(value: Any) -> bytes | None:
    import cloudpickle

    with suppress(Exception):
        return bytes(cloudpickle.dumps(value))
    return None
