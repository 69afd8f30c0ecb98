"""The vector env protocol, which the host loop and evaluation step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from snugrl.envs.step import Arrays, Episode, Step
from snugrl.envs.vector.journal import EnvCall
from snugrl.seeding import Role


class VectorEnv(Protocol):
    """A batch of env copies. In one tick each takes a step, or resets if its episode has ended."""

    current: Step
    """NumPy arrays that stay the same objects, and that each `step_wait` overwrites."""
    steps: int
    """Real transitions so far."""
    finished: list[Episode]
    """Episodes that have ended, until the caller clears them."""
    seconds: dict[str, float]
    """Until the caller clears them: the time in its ticks that went to other parts than the envs, and as `saved`,
    what the envs would have taken more in one process."""

    def start(self, seed: int, role: Role, episode: int = 0) -> None:
        """Resets every env, and numbers their episodes from `episode`."""

    def step_async(self, action: Arrays, active: Sequence[int] | None = None) -> None:
        """Starts a tick, in which each env takes its action, or resets if its step was the last.

        Those not `active` may idle. Envs that have a thread or a process of their own get on with it meanwhile.
        """

    def step_wait(self) -> Sequence[int]:
        """Ends the tick. Returns the envs whose episodes were lost with a worker: they have been reset instead."""

    def returns(self) -> Sequence[float]:
        """The return so far of each env's current episode."""

    def call(self, call: EnvCall) -> list[Any]:
        """Calls a method of each env, between two ticks, and gives the results."""

    def snapshot(self) -> Arrays:
        """All that `restore` needs."""

    def restore(self, seed: int, saved: Arrays) -> list[int]:
        """Goes back to a snapshot. Returns the envs whose episode could not be reproduced, and ends there instead."""


def step_envs(envs: VectorEnv, action: Arrays, active: Sequence[int] | None = None) -> Sequence[int]:
    """One whole tick."""
    envs.step_async(action, active)
    return envs.step_wait()
