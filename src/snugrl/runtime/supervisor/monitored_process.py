"""Compares the memory of a trainer, worker or logger with what the plan expects of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from snugrl.runtime.leaks import MIN_SECONDS, Leak, LeakDetector
from snugrl.runtime.processes.control_channel import ExitRequest, Mailbox, TraceRequest
from snugrl.runtime.processes.leak_tracing import LeakTrace
from snugrl.runtime.supervisor.process_sampler import SampledProcess
from snugrl.system.heartbeat import Heartbeat, source_of

Role = Literal["trainer", "worker", "logger"]
_FAST_RATE = 32 * 2**20
_SLACK_BYTES = 16 * 2**20
_REPLAY_MARGIN = 1.1


@dataclass(eq=False)
class MonitoredProcess:
    """A trainer, worker or logger, counted together with the processes that it has started."""

    role: Role
    pid: int
    mailbox: Mailbox
    started_at: float
    name: str = "the trainer"
    beat: Heartbeat | None = None
    trainer_pid: int = 0
    """Only for a worker."""
    expected: int | None = None
    """Its planned bytes, with a full replay buffer. None while it starts."""
    replay_capacity: int = 0
    replay_bytes: int | None = None
    """What its replay buffer holds in memory, if that is known."""
    last_source: str = "learner"
    """Whose call it was in when it last grew fast. This takes the blame if there is no time for a trace."""
    members: list[SampledProcess] = field(default_factory=list)
    size: int = 0
    memory: LeakDetector = field(default_factory=LeakDetector)
    leak: Leak | None = None
    trace: LeakTrace | None = None
    trace_due: float | None = None
    exit_requested_at: float | None = None
    _checked_at: float = 0.0
    _traced_a_surge: bool = False

    def measure(self, now: float, members: list[SampledProcess]) -> None:
        self.members = members
        # The plan counts the libraries that a trainer maps, and counts those of the others only once.
        self.size = sum(m.rss if self.role == "trainer" and m.pid == self.pid else m.private for m in members)
        if self.expected is None:
            return
        self.memory.add(now, self.size - self._replay_size)
        if self.beat and self.memory.growth(0.15) > _SLACK_BYTES / 8 and (call := self.beat.read()[1]):
            self.last_source = source_of(call)
        for member in members:
            member.memory.add(now, member.private - (self._replay_size if member.pid == self.pid else 0))
        if now - self._checked_at >= 0.5:
            self._checked_at, self.leak = now, self.memory.detect()
        if self.trace_due or self.exit_requested_at:
            self.mailbox.notify()
            self.trace = self.mailbox.receive(LeakTrace) or self.trace

    @property
    def _replay_size(self) -> int:
        """A replay buffer that fills is no leak."""
        if self.replay_bytes is None:
            return self.replay_capacity
        return min(self.replay_capacity, int(_REPLAY_MARGIN * self.replay_bytes))

    @property
    def excess(self) -> int:
        return self.size - (self.expected or 0)

    @property
    def oversized(self) -> bool:
        return self.expected is not None and self.excess > _SLACK_BYTES

    @property
    def leaks(self) -> bool:
        unfilled = self.replay_capacity - self._replay_size
        return self.expected is not None and self.leak is not None and self.excess > -unfilled

    @property
    def surges(self) -> bool:
        """Whether it grows too fast to wait for the leak detector."""
        return self.oversized and self.memory.peak_rate(2) > _FAST_RATE

    @property
    def rate(self) -> float:
        return self.leak.rate if self.leak else self.memory.peak_rate(3)

    @property
    def uptime(self) -> float:
        """The seconds for which it had worked when it was asked to exit."""
        return (self.exit_requested_at or 0) - self.started_at

    @property
    def leaking_child(self) -> SampledProcess | None:
        """The member that has grown the most, unless that is the process itself."""
        seconds = self.leak.seconds if self.leak else MIN_SECONDS
        worst = max(self.members, key=lambda member: member.memory.growth(seconds), default=None)
        return worst if worst and worst.pid != self.pid else None

    def request_trace(self, now: float) -> bool:
        """Asks it to trace the leak, once. True when there is nothing more to wait for."""
        # The short trace of one burst may have ended before the next.
        missed = self._traced_a_surge and self.trace is not None and self.trace.found_nothing
        if missed and self.leak and not self.exit_requested_at:
            self.trace = self.trace_due = None
        if self.trace_due is None:
            self.trace_due, self._traced_a_surge = now, self.leak is None
            if self.members and not self.leaking_child:
                # A leak may come in bursts, as a callback's does, and both of a trace's laps must see one.
                seconds = min(max(40 * 2**20 / max(self.rate, 1), 3.0, 2 * self.leak.seconds if self.leak else 0), 120)
                self.trace_due += 2 * seconds
                self.mailbox.send(TraceRequest(seconds))
        return self.trace is not None or now >= self.trace_due

    def clear_trace(self, now: float) -> None:
        """Forgets a trace once the growth has ended, so that a later leak gets one of its own."""
        if self.trace_due is not None and now >= self.trace_due and not self.leak and self.exit_requested_at is None:
            self.trace = self.trace_due = None

    def request_exit(self, now: float) -> bool:
        """False if it has been asked before."""
        if self.exit_requested_at is not None:
            return False
        self.exit_requested_at = now
        self.mailbox.send(ExitRequest())
        self.mailbox.notify()
        return True

    def leak_location(self) -> str:
        who = f"{self.name} (pid {self.pid})"
        if child := self.leaking_child:
            return f"in `{child.command:.200}` (pid {child.pid}), which {who} started"
        if self.trace is None:
            return f"in {who}"
        return f"in {who}, allocated at {self.trace.line}" if self.trace.line else f"in {who}, in native code"
