"""The events that a trainer reports while it works, and its link to whoever listens."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from snugrl.errors import Finding, finding
from snugrl.runs.plan import Plan
from snugrl.system.heartbeat import Heartbeat


@dataclass(frozen=True)
class Note:
    """A message for the user."""

    message: str


@dataclass(frozen=True)
class Output:
    """A line that the trainer or an env printed."""

    text: str


@dataclass(frozen=True)
class Found:
    """A finding, to be stored and shown."""

    finding: Finding


@dataclass(frozen=True)
class Restarted:
    """A process was replaced after this fault, which used up a restart."""

    finding: Finding


@dataclass(frozen=True)
class EnvProbed:
    """A run that has not trained yet has built its env, whose traits decide its defaults. It waits for an answer."""

    traits: dict[str, Any]
    """The fields of an `EnvTraits`."""


@dataclass(frozen=True)
class Planned:
    """The run fits, and training begins."""

    plan: Plan


@dataclass(frozen=True)
class Progress:
    """How far one seed has come."""

    phase: Literal["training", "evaluating", "finished"]
    seed: int
    step: int
    steps: int
    time: float
    episode_return: float | None
    scores: Mapping[str, float | None]
    """Of the latest evaluation, by the names that the metrics give them."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    ticks: int = 0
    replay_bytes: int = 0


@dataclass(frozen=True)
class Evaluating:
    """How far an evaluation has come."""

    seed: int | None
    steps: int
    time: float


@dataclass(frozen=True)
class MetricsRow:
    """A row for the callbacks in the calling process. It waits to hear whether they have taken it."""

    row: dict[str, Any]


@dataclass(frozen=True)
class CallbackAttributes:
    """What a trainer's copy of a `Callback` holds at the end: each attribute's pickle, in hexadecimal."""

    name: str
    attributes: dict[str, str]


@dataclass(frozen=True)
class ProcessesStarted:
    """Processes that a callback has started, which would otherwise be taken for an env's."""

    pids: list[int]


@dataclass(frozen=True)
class Saved:
    """A stopping trainer has written its checkpoints."""


@dataclass(frozen=True)
class Ended:
    """The last event of a trainer process: its job's result, or its serialised error."""

    result: Any
    error: Any
    signal: int | None


_Message = Note | Output | Found | Restarted
_OfCallbacks = MetricsRow | CallbackAttributes | ProcessesStarted
Event = _Message | _OfCallbacks | EnvProbed | Planned | Progress | Evaluating | Saved | Ended
Listener = Callable[[Event], bool | None]
"""Is given each event, and answers those that wait."""
_EVENTS = {kind.__name__: kind for kind in get_args(Event)}


def encode(event: Event) -> str:
    """The event as one line of JSON."""
    return json.dumps([type(event).__name__, event.plan.as_dict() if isinstance(event, Planned) else vars(event)])


def decode(line: str) -> Event:
    """The inverse of `encode`."""
    name, fields = json.loads(line)
    event: Event = Planned(Plan.model_validate(fields)) if name == "Planned" else _EVENTS[name](**fields)
    return event


@dataclass(frozen=True)
class Link:
    """A trainer's connection to the process, or the `Agent`, that keeps the run's records."""

    emit: Callable[[Event], object]
    beat: Heartbeat
    stopping: Callable[[], bool]
    """Whether a signal or the supervisor has asked for a checkpoint and an end."""
    ask: Callable[[EnvProbed | MetricsRow], bool] = lambda event: True
    """Sends an event, and waits for the answer."""
    signalled: Callable[[], bool] = lambda: False
    """Whether it is stopping for a signal, which the envs' own processes may have had too."""

    def note(self, message: str) -> None:
        self.emit(Note(message))

    def finding(self, kind: str, source: str, message: str) -> None:
        self.emit(Found(finding(kind, source, message)))
