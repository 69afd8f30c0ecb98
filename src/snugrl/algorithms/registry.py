"""The algorithms by name. It imports no JAX, so that the parent process can resolve settings."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal

from pydantic import ConfigDict

from snugrl.config.algorithms import Abilities, AlgoSettings, OffPolicySettings

# Each name is a folder with a presets.yaml. Its line gives the class of its settings and the class that implements it.
_BUILT_IN = {
    "ppo": ("ppo.settings:PPOSettings", "ppo.ppo:PPO"),
    "a2c": ("ppo.settings:PPOSettings", "ppo.ppo:A2C"),
    "pg": ("ppo.settings:PPOSettings", "ppo.ppo:PG"),
    "impala": ("impala.settings:IMPALASettings", "impala.impala:IMPALA"),
    "dqn": ("dqn.settings:DQNSettings", "dqn.dqn:DQN"),
    "rainbow": ("dqn.settings:DQNSettings", "dqn.dqn:Rainbow"),
    "pqn": ("pqn.settings:PQNSettings", "pqn.pqn:PQN"),
    "r2d2": ("r2d2.settings:R2D2Settings", "r2d2.r2d2:R2D2"),
    "ddpg": ("td3.settings:TD3Settings", "td3.td3:DDPG"),
    "td3": ("td3.settings:TD3Settings", "td3.td3:TD3"),
    "sac": ("sac.settings:SACSettings", "sac.sac:SAC"),
    "tqc": ("tqc.settings:TQCSettings", "tqc.tqc:TQC"),
    "dreamer": ("dreamer.settings:DreamerSettings", "dreamer.dreamer:Dreamer"),
    "bc": ("bc.settings:BCSettings", "bc.bc:BC"),
    "td3bc": ("td3bc.settings:TD3BCSettings", "td3bc.td3bc:TD3BC"),
    "offline-iql": ("offline_iql.settings:OfflineIQLSettings", "offline_iql.offline_iql:OfflineIQL"),
    "iql": ("qmix.settings:QMIXSettings", "qmix.qmix:IQL"),
    "vdn": ("qmix.settings:QMIXSettings", "qmix.qmix:VDN"),
    "qmix": ("qmix.settings:QMIXSettings", "qmix.qmix:QMIX"),
    "shaq": ("qmix.settings:QMIXSettings", "qmix.qmix:SHAQ"),
    "transfqmix": ("transfqmix.settings:TransfQMIXSettings", "transfqmix.transfqmix:TransfQMIX"),
    "ippo": ("ippo.settings:IPPOSettings", "ippo.ippo:IPPO"),
    "mappo": ("mappo.settings:MAPPOSettings", "mappo.mappo:MAPPO"),
    "masac": ("masac.settings:MASACSettings", "masac.masac:MASAC"),
}
_FOR_TEAMS = {"pqn": "pqn.team:TeamPQN"}
_NOT_FIXED = {"sequence_length", "log_std_init", "noise_correlation", "entropy_coef_init", "quantiles"}
_NOT_FIXED |= {"entities", "state_entities", "heads", "depth", "held_out"}


def _import(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(f"snugrl.algorithms.{module}"), name)


ALGORITHMS: dict[str, type[AlgoSettings]] = {name: _import(settings) for name, (settings, _) in _BUILT_IN.items()}
"""The settings class of each built-in algorithm. Its `abilities` say what the algorithm supports."""
CLASS_NAMES = {path.partition(":")[2]: name for name, (_, path) in _BUILT_IN.items()}
"""Each algorithm's name, by that of its class."""


def algorithm_class(name: str, *, team: bool = False) -> Any:
    """The class that implements a built-in algorithm. This imports JAX."""
    return _import(_FOR_TEAMS[name] if team and name in _FOR_TEAMS else _BUILT_IN[name][1])


def built_in_name(cls: object) -> str | None:
    """The algorithm's name, if `cls` is a built-in class itself."""
    is_ours = isinstance(cls, type) and cls.__module__.startswith("snugrl.algorithms.")
    return CLASS_NAMES.get(cls.__name__) if is_ours else None  # type: ignore[attr-defined]


def built_in_parent(cls: type) -> str | None:
    """The name of the nearest built-in algorithm that a user's class derives from."""
    return next(filter(None, map(built_in_name, cls.__mro__)), None)


@cache
def _derived_settings(parent: type[AlgoSettings]) -> type[AlgoSettings]:
    class Derived(parent):  # type: ignore[valid-type,misc]
        """The settings of a user's subclass of a built-in algorithm, in a process that has not loaded its class."""

        model_config = ConfigDict(extra="allow")
        fixed_settings = (*parent.fixed_settings, "extends")

        extends: str

        @property
        def built_in(self) -> str:
            return self.extends

    Derived.__qualname__ = f"Derived{parent.__name__}"
    return Derived


def __getattr__(name: str) -> type[AlgoSettings]:
    """Lets pickle find the classes of `_derived_settings`."""
    for parent in ALGORITHMS.values():
        if name == f"Derived{parent.__name__}":
            return _derived_settings(parent)
    raise AttributeError(name)


class CustomSettings(AlgoSettings):
    """The settings of a user's algorithm, in a process that has not loaded its class."""

    model_config = ConfigDict(extra="allow")
    # A name that sizes a built-in algorithm's state is taken to size the user's too.
    fixed_settings = (
        *sorted({name for each in ALGORITHMS.values() for name in each.fixed_settings} - _NOT_FIXED),
        *("learns_from", "for_teams"),
    )

    learns_from: Literal["rollout", "replay"]
    for_teams: bool


class CustomOffPolicySettings(CustomSettings, OffPolicySettings):
    """Those of a user's off-policy algorithm."""

    model_config = ConfigDict(extra="allow")
    abilities = Abilities(off_policy=True)
    fixed_settings = (*CustomSettings.fixed_settings, "sequence_length")

    @property
    def min_rows_per_env(self) -> int:
        return 1  # Its windows are known only once it is built.


class CustomTeamSettings(CustomSettings):
    """Those of a user's on-policy, multi-agent algorithm."""

    abilities = Abilities(multi_agent=True)


class CustomOffPolicyTeamSettings(CustomOffPolicySettings):
    """Those of a user's off-policy, multi-agent algorithm."""

    abilities = Abilities(off_policy=True, multi_agent=True)


def settings_type(name: str, flat: Mapping[str, Any]) -> type[AlgoSettings]:
    """The settings class for `name`. For a user's class, `flat` has what a run records of its abilities."""
    if name in ALGORITHMS:
        return ALGORITHMS[name]
    if parent := ALGORITHMS.get(str(flat.get("algo.extends"))):
        return _derived_settings(parent)
    if flat.get("algo.learns_from") == "replay":
        return CustomOffPolicyTeamSettings if flat.get("algo.for_teams") else CustomOffPolicySettings
    return CustomTeamSettings if flat.get("algo.for_teams") else CustomSettings
