"""Groups the runs of a report that differ only in their seeds, and labels each group."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from snugrl.config.keys import flatten
from snugrl.config.secrets import redact, scrub_secrets
from snugrl.experiments.discovery import short_name
from snugrl.experiments.sweeps.grid import Sweep, format_label
from snugrl.runs.folder import RunFolder
from snugrl.runs.report.curves import RunGroup
from snugrl.runs.resuming import may_change

_SEED_KEYS = ("seed", "seeds")
# A resume may change these, and yet the scores depend on them.
_AFFECT_SCORES = ("steps", "eval", "stop", "callbacks")


class _Run(NamedTuple):
    """A run, as far as its group and its label depend on it."""

    path: Path
    origin: Path
    """The sweep or the folder of runs that it came from, or else its own folder."""
    seeds: range
    settings: dict[str, Any]
    """Those that make it the experiment that it is, by dotted key."""
    varied: dict[str, Any]
    """What its sweep varies, besides the seed."""


def group_runs(origins: Mapping[Path, Path]) -> list[RunGroup]:
    """`origins` has each run's folder, and the folder in which it was found, or itself if it was named."""
    read_sweep = cache(lambda path: Sweep.read(path).runs if Sweep.exists_at(path) else {})
    runs = [_read_run(path, origin, read_sweep(path.absolute().parent)) for path, origin in origins.items()]
    alike = _split(runs, lambda run: json.dumps(run.settings, sort_keys=True))
    groups = [group for each in alike for group in _with_distinct_seeds(each)]
    sizes = Counter(run.origin for run in runs)
    labels = [_label(group, groups, sizes) for group in groups]
    uses = Counter(labels)
    return [
        RunGroup(
            _shown(label if uses[label] == 1 else f"{label} ({group[0].path})", group[0]),
            {run.path: run.seeds for run in group},
            group[0].settings["steps"],
        )
        for label, group in zip(labels, groups, strict=True)
    ]


def _read_run(path: Path, origin: Path, sweep_runs: Mapping[str, dict[str, Any]]) -> _Run:
    settings = RunFolder(path).read_settings()
    varied = {key: value for key, value in sweep_runs.get(path.name, {}).items() if key not in _SEED_KEYS}
    kept = {
        key: value
        for key, value in flatten(settings.as_dict()).items()
        if key in varied
        or key.partition(".")[0] in _AFFECT_SCORES
        or not (key in _SEED_KEYS or may_change(key, {}, {}))
    }
    if kept["algo.schedule_steps"] == settings.steps:  # Or it would stand beside `steps` in a label.
        kept["algo.schedule_steps"] = "auto"
    return _Run(path, (path.parent if path.name in sweep_runs else origin).resolve(), settings.seed_list, kept, varied)


def _split(runs: Iterable[_Run], key: Callable[[_Run], Hashable]) -> list[list[_Run]]:
    parts: dict[Hashable, list[_Run]] = {}
    for run in runs:
        parts.setdefault(key(run), []).append(run)
    return list(parts.values())


def _with_distinct_seeds(runs: list[_Run]) -> Iterator[list[_Run]]:
    """A seed that comes twice is a copy, which must not narrow the interval, or ran other code."""

    def distinct(runs: list[_Run]) -> bool:
        return max(Counter(seed for run in runs for seed in run.seeds).values()) == 1

    for part in [runs] if distinct(runs) else _split(runs, lambda run: run.path.resolve().parent):
        yield from [part] if distinct(part) else ([run] for run in part)


def _label(group: list[_Run], groups: list[list[_Run]], origin_sizes: Counter[Path]) -> str:
    first = group[0]
    if first.varied:
        return (f"{first.origin.name}: " if len(origin_sizes) > 1 else "") + format_label(first.varied)
    if len(group) == 1:
        return first.path.resolve().name
    if origin_sizes[first.origin] == len(group) and all(run.origin == first.origin for run in group):
        return first.origin.name
    return _distinguishing_settings(first.settings, [other[0].settings for other in groups])


def _distinguishing_settings(own: dict[str, Any], everyone: list[dict[str, Any]]) -> str:
    """The algorithm, the env if there are several, and what differs among the groups that share both."""
    peers = [other for other in everyone if (other["algo.name"], other["env"]) == (own["algo.name"], own["env"])]
    differing = {key: value for key, value in own.items() if any(other.get(key) != value for other in peers)}
    env = own["env"] if any(other["env"] != own["env"] for other in everyone) else ""
    return " ".join(filter(None, (short_name(own["algo.name"]), short_name(env), format_label(differing))))


def _shown(label: str, run: _Run) -> str:
    """A label on one line, with no secret and no character that a file cannot hold."""
    label = redact(scrub_secrets(label, run.settings))
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in label)
