"""snugrl: deep reinforcement learning that fits the machine it runs on.

The names in `__all__` are the public API, with those of `snugrl.algorithms`, `snugrl.extend`, `snugrl.replay` and
`snugrl.sb3`. Every other submodule is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from snugrl.errors import InputError, RefusedError, RunError, SnugError

if TYPE_CHECKING:
    from snugrl.agent import Agent
    from snugrl.experiments.api import Run, check, evaluate, export, load, plan, record, resume, train
    from snugrl.experiments.search_api import Search, sweep, tune
    from snugrl.runs.callback import Callback
    from snugrl.runs.plan import Plan
    from snugrl.runs.policy import Policy

__all__ = [
    "Agent",
    "Callback",
    "InputError",
    "Plan",
    "Policy",
    "RefusedError",
    "Run",
    "RunError",
    "Search",
    "SnugError",
    "check",
    "evaluate",
    "export",
    "load",
    "plan",
    "record",
    "resume",
    "sweep",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    # On first use, so that importing snugrl, and `snugrl --help`, take no time.
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("snugrl")
    if name in ("algorithms", "extend", "replay", "sb3"):
        return importlib.import_module(f"snugrl.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'snugrl' has no attribute {name!r}")
    homes = {"Agent": "agent", "Callback": "runs.callback", "Policy": "runs.policy"}
    homes |= dict.fromkeys(("Search", "sweep", "tune"), "experiments.search_api")
    return getattr(importlib.import_module(f"snugrl.{homes.get(name, 'experiments.api')}"), name)


def __dir__() -> list[str]:
    return __all__
