"""The records that pass between envs, replay buffers and algorithms."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

from snugrl.envs.lazy import np

Arrays: TypeAlias = dict[str, Any]
"""NumPy or JAX arrays by name."""

_ALIGNMENT = 64


class Step(NamedTuple):
    """One time step of a batch of envs. Arrays lead with [envs], or with [time, envs] in a training batch.

    An episode's final observation has its own Step, so truncation is `last and not terminal`. In a multi-agent
    env, `obs`, `reward`, `legal`, `alive` and `dead` have an agent axis next, and the other flags are the whole team's.
    """

    obs: Arrays
    """One array per leaf of the observation space, named `obs` or `obs.KEY`."""
    reward: Any
    """Raw reward received on arriving here; 0 on a first step."""
    first: Any
    """Whether this is the observation of a reset."""
    last: Any
    """Whether the episode ends here, by termination or by truncation."""
    terminal: Any
    """Whether it ends by termination, so that no value is bootstrapped from here.

    Without `last`, it is a lost life under Atari's classic protocol: returns end here, and the episode goes on.
    """
    legal: Any = None
    """The action mask: which options of every discrete choice are allowed, side by side. It is never empty."""
    alive: Any = None
    """The agents that act here, or that would if a time limit had not come."""
    dead: Any = None
    """The agents that have terminated. One that is neither alive nor dead is absent, or was truncated alone."""
    state: Any = None
    """The env's global state as one vector, if it gives one."""
    mover: Any = None
    """In a batch of games, the seat that observes and moves next, or -1. Algorithms never see it."""
    seat: Any = None
    """In a batch of games, the seat whose reward and ending these are. It picks the policy, if seats have their own."""
    shaping: Any = None
    """A team's shaped reward, if the env gives one. `update` gets it as an annealed part of `reward`."""


OPTIONAL = ("legal", "alive", "dead", "state", "mover", "seat", "shaping")


class Row(NamedTuple):
    """A Step with the action taken there, as buffers store it. The action of a last step is never played."""

    step: Step
    action: Arrays
    """`discrete`, an index per choice, and `continuous`, a value per dimension, where the space has them."""
    extras: Arrays
    """What the algorithm's `act` returned besides, such as log-probabilities."""


class Episode(NamedTuple):
    """A finished episode."""

    step: int
    env: int
    total_reward: float
    """For a team, the mean over its agents."""
    length: int
    won: bool | None = None
    drawn: bool = False
    info: dict[str, float] | None = None
    """The numbers in the `info` of its last step."""
    returns: dict[int, float] | None = None
    """By the agent's number: of each agent of a team, or of the learner's seat in a game."""

    @property
    def points(self) -> float:
        return 1.0 if self.won else 0.5 * self.drawn


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    """Zeros at an address that lets JAX on the CPU read them in place."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def step_columns(step: Step) -> Arrays:
    """A Step as one flat dict."""
    columns = {"reward": step.reward, "first": step.first, "last": step.last, "terminal": step.terminal, **step.obs}
    return columns | {name: column for name in OPTIONAL if (column := getattr(step, name)) is not None}


def add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Puts names in a folder of their own, so that several sets of arrays can share one dict."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def strip_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """The inverse of `add_prefix`."""
    return {name[len(prefix) + 1 :]: array for name, array in arrays.items() if name.startswith(f"{prefix}/")}
