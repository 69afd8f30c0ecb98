"""The state of a vector env: in a snapshot, and in the memory that a worker shares with its trainer."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step, add_prefix, step_columns
from snugrl.envs.vector.action_log import ActionLog

_ALIGNMENT = 64
NOT_REPLAYED = (
    "could not be played again: they were too long, came out differently, or were a vector env's. Fresh ones start. "
    "`snugrl check` tells whether an env repeats from its seed."
)


class VectorEnvState(NamedTuple):
    """The current Step of each env, and how far its episode has come."""

    step: Step
    episodes: Any
    """The number of each env's episode, from which its seed comes."""
    lengths: Any
    returns: Any

    @classmethod
    def zeros(cls, spec: Spec, envs: int) -> VectorEnvState:
        return cls(spec.vector_step(envs), np.zeros(envs, np.int64), np.zeros(envs, np.int64), np.zeros(envs))

    def columns(self) -> Arrays:
        counts = {"episodes": self.episodes, "lengths": self.lengths, "returns": self.returns}
        return add_prefix("step", step_columns(self.step)) | counts

    def snapshot(self, log: ActionLog, steps: int, envs: slice = slice(None)) -> Arrays:
        columns = {name: np.array(column[envs]) for name, column in self.columns().items()}
        actions = {name: column[:, envs] for name, column in log.newest(int(columns["lengths"].max())).items()}
        return columns | add_prefix("actions", actions) | {"steps": np.array(steps)}


def drop_long_episodes(saved: Arrays, calls: int, envs: int) -> Arrays:
    """A snapshot without the actions of episodes so long that replaying them would bring back most of a leak.

    `calls` is the number of env calls over which the leak grew.
    """
    keep = calls // (2 * envs)
    return {
        name: array[max(0, len(array) - keep) :] if "/actions/" in f"/{name}" else array
        for name, array in saved.items()
    }


def shared_bytes(spec: Spec, envs: int) -> int:
    return sum(_padded(envs * column.nbytes) for column in VectorEnvState.zeros(spec, 1).columns().values())


def shared_columns(spec: Spec, envs: int, memory: Any) -> Arrays:
    """The columns of a VectorEnvState, laid out in `shared_bytes` of `memory`."""
    columns, start = {}, 0
    for name, one in VectorEnvState.zeros(spec, 1).columns().items():
        columns[name] = np.ndarray((envs, *one.shape[1:]), one.dtype, memory, start)
        start += _padded(envs * one.nbytes)
    return columns


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
