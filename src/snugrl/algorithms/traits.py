"""What defaults may depend on: the traits that an env shows once it is built, and never its name."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from snugrl.envs.spec import Spec, image_layout

_FEW_ACTIONS = 256
_NO_LIMIT = 10**6


@dataclass(frozen=True)
class EnvTraits:
    """A summary of an env's Spec. Until an env is built, it is taken to have these values, the most common ones.

    The measured time of a step is left out, since the same command would then learn differently on a busy machine.
    """

    agents: Literal["one", "team", "game"] = "one"
    actions: Literal["discrete", "continuous", "other"] = "discrete"
    """`discrete` are few enough to have a Q-value each, and `continuous` all have finite bounds."""
    action_size: int = 0
    """The number of continuous actions."""
    observation: Literal["vector", "image"] = "vector"
    obs_size: int = 8
    """The numbers in one observation."""
    time_limit: int = _NO_LIMIT
    """The env's limit on an episode."""
    jax: bool = False
    """Whether it is a JAX env, whose steps cost next to nothing."""
    goals: bool = False
    """Whether it has the keys of a goal env, and `compute_reward`."""
    num_envs: int | None = None
    """Of a vector env that sets its own size."""
    team_size: int = 1
    """The agents that act in one step."""
    gpu: bool = False
    """Whether the run has a GPU, on which a JAX env's copies cost next to nothing too."""

    @classmethod
    def read(cls, stored: Mapping[str, Any] | None) -> EnvTraits:
        """From a run's provenance, which another release may have written."""
        return cls(**{name: value for name, value in (stored or {}).items() if name in cls.__dataclass_fields__})

    @classmethod
    def of(cls, spec: Spec, *, jax: bool, goals: bool = False, num_envs: int | None = None) -> EnvTraits:
        layout = spec.actions
        few = not layout.continuous and math.prod(layout.choices) <= _FEW_ACTIONS
        return cls(
            agents="game" if spec.players else "team" if spec.team else "one",
            team_size=len(spec.team.agents) if spec.team else 1,
            actions="discrete" if few else "continuous" if layout.bounded and not layout.choices else "other",
            action_size=layout.continuous,
            observation="image" if any(map(image_layout, spec.obs.values())) else "vector",
            obs_size=sum(math.prod(leaf.shape) for leaf in spec.obs.values()),
            time_limit=spec.max_steps or _NO_LIMIT,
            jax=jax,
            goals=goals,
            num_envs=num_envs,
        )
