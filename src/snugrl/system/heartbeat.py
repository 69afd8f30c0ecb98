"""A few words of shared memory that tell the parent what a process is doing, even when it is stuck in C."""

from __future__ import annotations

import mmap
import signal
from collections.abc import Callable

SIZE = 32
STACK_SIGNAL = signal.SIGUSR2
"""Makes a process dump its stack."""
CALLS = ("", "constructor", "reset", "step", "close", "opponent", "callback", "logger", "a method of its own")
NO_CALL, BUILD, RESET, STEP, CLOSE, OPPONENT, CALLBACK, LOGGER, METHOD = range(len(CALLS))


def source_of(call: int) -> str:
    """The `source` of a finding about this call."""
    return {NO_CALL: "learner", CALLBACK: "callback", LOGGER: "logger"}.get(call, "env")


def caller_of(call: int, index: int) -> str:
    others = {OPPONENT: f"The opponent in env {index}", CALLBACK: f"Callback {index}", LOGGER: "Its call"}
    return others.get(call, f"Env {index}, in {CALLS[call]},")


class Heartbeat:
    """A process's count of calls to the user's code, the call that is under way, and its env's index."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Maps the shared file `descriptor`, or else private memory."""
        self._memory = mmap.mmap(-1 if descriptor is None else descriptor, SIZE)
        self._words = memoryview(self._memory).cast("q")
        self.meter: Callable[[int], None] | None = None
        """Called on entering and leaving each call, while a leak is being traced."""

    def __enter__(self) -> Heartbeat:
        return self

    def __exit__(self, *_: object) -> None:
        self._words.release()
        self._memory.close()

    def enter(self, call: int, env: int) -> None:
        words = self._words
        words[0] += 1
        words[1] = call
        words[2] = env
        if meter := self.meter:
            meter(call)

    def leave(self) -> None:
        self._words[1] = NO_CALL
        if meter := self.meter:
            meter(NO_CALL)

    def pulse(self) -> None:
        """Gives a sign of life while waiting for a process that has a deadline of its own."""
        self._words[0] += 1

    def ask_to_stop(self) -> None:
        """Unlike a signal, this reaches a trainer whatever its envs have done to its handlers."""
        self._words[3] = 1

    @property
    def stop_asked(self) -> bool:
        return bool(self._words[3])

    def read(self) -> tuple[int, int, int]:
        return self._words[0], self._words[1], self._words[2]
