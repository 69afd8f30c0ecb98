"""The verdict: a run's bottleneck in one sentence, with what to change and the speedup to expect."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from snugrl.config.settings import Settings
from snugrl.runs.plan import TICK_SECONDS, WORKER_SECONDS, Plan

PARTS = {
    "env": "the env",
    "inference": "choosing actions",
    "learner": "the learner",
    "replay": "the replay buffer",
    "transport": "messages to workers",
    "logging": "logging, callbacks and checkpoints",
}
"""The parts that training time is split into."""
OVERHEADS = ("compiling", "evaluation")
"""The parts that are not counted as training time."""
_MIN_SPEEDUP = 1.15
_TOLERANCE = 1.05
_IO_BOUND_SHARE = 0.5
_FIRST_SECONDS = 10.0


class Verdict(NamedTuple):
    """The part that takes the most time, and the advice for it."""

    bottleneck: str
    message: str
    gain: float
    changes: tuple[str, ...]


class _Advice(NamedTuple):
    """A possible change. `text` has `{}` where its speedup goes."""

    text: str
    speedup: float
    changes: tuple[str, ...] = ()


class _TimeModel:
    """Predicts a change's speedup from the measured split of the time, by Amdahl's law."""

    def __init__(
        self, seconds: Mapping[str, float], ticks: int, plan: Plan, settings: Settings, busy_cores: float | None
    ) -> None:
        self.parts = {part: max(0.0, seconds.get(part, 0.0)) for part in PARTS}
        self.total, self._ticks, self._plan, self._settings = sum(self.parts.values()), ticks, plan, settings
        self._serial_env = self.parts["env"] + seconds.get("saved", 0.0)
        """The envs' time if they stepped one after another."""
        self._rest = self.total - self.parts["env"] - self.parts["transport"]
        self._cores = plan.cores // sum(process.role == "trainer" for process in plan.processes) or 1
        cpu_seconds = (busy_cores or 0) * self.total
        env_cpu = max(0.0, cpu_seconds - self._rest - self.parts["transport"])
        self._io_bound = busy_cores is not None and env_cpu < _IO_BOUND_SHARE * self._serial_env
        # An env with threads of its own has used whatever the rest could not have, even on every core.
        threaded_cpu = cpu_seconds - self._rest * self._cores
        self._env_cpu = env_cpu if self._io_bound else max(self._serial_env, threaded_cpu)

    def speedup_without(self, part: str, share: float = 1.0) -> float:
        return self.total / max(self.total - share * self.parts[part], self.total / 1000)

    def speedup_with_workers(self, workers: int, cores: int) -> float:
        if not workers:
            return self.total / (self._rest + self._serial_env)
        envs, current = self._settings.envs, self._plan.workers
        stepping = max(self._serial_env * math.ceil(envs / workers) / envs, self._env_cpu / cores)
        messages = self._ticks * ((workers - current) * WORKER_SECONDS + (0 if current else TICK_SECONDS))
        return self.total / (self._rest + stepping + max(0.0, self.parts["transport"] + messages))

    def advice(self, part: str) -> Iterator[_Advice]:
        """The changes that would shorten `part`, the cheapest to make first."""
        plan, settings = self._plan, self._settings
        if_removed, if_halved = self.speedup_without(part), self.speedup_without(part, 0.5)
        if part in ("env", "transport") and plan.loop == "host":
            yield from self._worker_advice()
        if part == "inference" or (part == "env" and plan.loop == "fused"):
            yield _Advice("twice the envs, which changes the experiment, would make it at most {}", if_halved)
        if part == "learner" and plan.device == "cpu":
            yield _Advice("a GPU would make it at most {}, and only if the network is large", if_removed)
        if part == "learner":
            yield _Advice("a faster GPU, or fewer updates, would make it at most {}", if_removed)
        if part == "replay" and any(each.value in ("compressed", "disk") for each in plan.adjustments):
            yield _Advice("enough memory to keep it uncompressed would make it at most {}", if_removed)
        if part == "logging":
            quicker = "quicker loggers and callbacks, or " if settings.loggers or settings.callbacks else ""
            yield _Advice(quicker + "a larger log_every or checkpoint_every would make it at most {}", if_removed)
        elif not self._io_bound:
            yield _Advice("nothing but faster cores would help: twice the speed there makes it {}", if_halved)

    def _worker_advice(self) -> Iterator[_Advice]:
        settings, envs, cores, current = self._settings, self._settings.envs, self._cores, self._plan.workers
        if settings.workers_on_cluster or not settings.supervise:
            cores = max(cores, current)
        fewest, most = int(settings.needs_workers and not settings.workers), min(envs, 64 if self._io_bound else cores)
        speedups = {workers: self.speedup_with_workers(workers, cores) for workers in range(fewest, most + 1)}
        best = next(workers for workers, speedup in speedups.items() if speedup * _TOLERANCE >= max(speedups.values()))
        if best != current:
            yield _Advice(f"workers={best} would make it about {{}}", speedups[best], (f"workers={best}",))
        if envs < cores or (self._io_bound and envs <= current + 1):
            changes = (f"envs={2 * envs}", f"workers={2 * envs}")
            text = " ".join(changes) + ", which changes the experiment, would make it about {}"
            yield _Advice(text, self.speedup_without("env", 0.5), changes)
        if envs > cores:
            more_cores = min(envs, 4 * cores)
            text = f"more workers would not help here, and {more_cores} cores would make it about {{}}"
            yield _Advice(text, self.speedup_with_workers(more_cores, more_cores))


def find_bottleneck(
    seconds: Mapping[str, float], ticks: int, plan: Plan, settings: Settings, busy_cores: float | None
) -> Verdict | None:
    """The verdict on a run that has spent `seconds`, by part. None until it has trained for some time."""
    model = _TimeModel(seconds, ticks, plan, settings, busy_cores)
    if not ticks or not model.total:
        return None
    part = max(model.parts, key=model.parts.__getitem__)
    worthwhile = (advice for advice in model.advice(part) if advice.speedup >= _MIN_SPEEDUP)
    text, speedup, changes = next(worthwhile, _Advice("nothing is worth changing", 1.0))
    text = text.format(f"{speedup:.1f} times as fast" if speedup < 10 else f"{speedup:,.0f} times as fast")
    message = f"{model.parts[part] / model.total:.0%} of the time goes to {PARTS[part]}: {text}."
    return Verdict(part, message, speedup, changes)


class VerdictSchedule:
    """Decides when the verdict is shown during a run: early on, and later whenever it has changed."""

    def __init__(self) -> None:
        self._next_seconds = _FIRST_SECONDS
        self._last: tuple[str, tuple[str, ...]] | None = None

    def due(self, seconds: float) -> bool:
        if due := seconds >= self._next_seconds:
            self._next_seconds = 2 * seconds
        return due

    def has_changed(self, verdict: Verdict) -> bool:
        before, self._last = self._last, (verdict.bottleneck, verdict.changes)
        return before != self._last
