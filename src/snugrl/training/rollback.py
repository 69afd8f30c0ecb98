"""Rolls back the envs' half of a tick that failed, so that the loop can still be saved."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from snugrl.envs.step import Arrays, step_columns
from snugrl.envs.vector.base import VectorEnv
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.envs.vector.jax_vector import JaxVectorEnv
from snugrl.envs.vector.native import NativeVectorEnv
from snugrl.envs.vector.workers import WorkerVectorEnv
from snugrl.system.usage import child_pids
from snugrl.training.row_queue import RowQueue

_SLOW_TICK_SECONDS = 0.003


def envs_marker(envs: VectorEnv, seconds_per_tick: float) -> Callable[[], Any]:
    """What to call before each tick. It gives what `roll_back_envs` needs, or None if that would cost too much."""
    if isinstance(envs, InlineVectorEnv):
        _, episodes, lengths, returns = envs.env_state()
        return lambda: (envs.steps, episodes.copy(), lengths.copy(), returns.copy(), envs.journals.copy())
    if isinstance(envs, WorkerVectorEnv):
        return tuple
    if isinstance(envs, NativeVectorEnv | RowQueue):
        return lambda: envs.steps
    # A game takes a whole snapshot. One that is quick and has no simulator to lose is played again instead.
    if not isinstance(envs, JaxVectorEnv) and (seconds_per_tick > _SLOW_TICK_SECONDS or child_pids()):
        return lambda: (envs.steps, {name: np.array(array) for name, array in envs.snapshot().items()})
    return lambda: None


def roll_back_envs(envs: VectorEnv, mark: Any, newest_row: Callable[[str], Any]) -> Arrays:
    """The envs' snapshot from before the tick. `newest_row` gives a column of the step that it showed then."""
    if isinstance(envs, WorkerVectorEnv):
        return envs.snapshot()
    if isinstance(envs, InlineVectorEnv):
        _, episodes, lengths, returns = envs.env_state()
        envs.steps, episodes[:], lengths[:], returns[:], envs.journals = mark
    elif isinstance(envs, NativeVectorEnv | RowQueue):
        envs.steps = mark
    else:
        envs.steps, snapshot = mark
        return dict(snapshot)
    for name, column in step_columns(envs.current).items():
        column[...] = newest_row(name)
    envs.finished = [episode for episode in envs.finished if episode.step <= envs.steps]
    return envs.snapshot()
