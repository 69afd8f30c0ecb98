"""Private: a few shared words that tell the parent what the trainer is doing, even when it is stuck in C."""

from __future__ import annotations

import mmap
import signal

SIZE = 24
STACK_SIGNAL = signal.SIGUSR2
"""Makes the trainer write where it is."""
CALLS = ("", "constructor", "reset", "step", "close", "the opponent's function")
OWN_WORK, BUILD, RESET, STEP, CLOSE, OPPONENT = range(len(CALLS))


class Heartbeat:
    """A count of env calls, which call is under way, and in which env."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Over the shared file `descriptor`, or over private memory that nobody watches."""
        self._memory = mmap.mmap(-1 if descriptor is None else descriptor, SIZE)
        self._words = memoryview(self._memory).cast("q")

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

    def leave(self) -> None:
        self._words[1] = OWN_WORK

    def read(self) -> tuple[int, int, int]:
        return self._words[0], self._words[1], self._words[2]
