"""The list of env libraries, and all that the rest of snugrl asks about them.

To add a library, write a file here with a subclass of Adapter, and list it below.
"""

from __future__ import annotations

import pkgutil
from typing import Any

from snugrl.envs.adapter import Adapter, EnvBuilder
from snugrl.envs.host_env import HostEnv
from snugrl.envs.host_game import GameTree
from snugrl.envs.jax_env import JaxEnv
from snugrl.envs.spec import Spec

# The first that takes a name or an object gets it. Gymnasium gets all that is left, so it comes last.
_LIBRARIES = (
    "envpool:EnvPoolAdapter",
    "vector:VectorAdapter",
    "jaxmarl:JaxMarlAdapter",
    "craftax:CraftaxAdapter",
    "gymnax:GymnaxAdapter",
    "pgx:PgxAdapter",
    "dm_control:DmControlAdapter",
    "openspiel:OpenSpielAdapter",
    "rlcard:RlcardAdapter",
    "jumanji:JumanjiAdapter",  # Its Connector has an attribute of RLlib's.
    "rllib:RllibAdapter",
    "pettingzoo:PettingZooAdapter",
    "brax:BraxAdapter",
    "plain_jax:PlainJaxAdapter",
    "atari:AtariAdapter",
    "gymnasium:GymnasiumAdapter",
)
ADAPTERS: list[Adapter] = [pkgutil.resolve_name(f"snugrl.envs.adapters.{entry}")() for entry in _LIBRARIES]


def find_builder(name: str, registration: Any) -> EnvBuilder:
    """Imports the library that has an env of this name, and returns the function that builds it."""
    registration = registration or user_registrations().get(name)
    return next(filter(None, (adapter.builder(name, registration) for adapter in ADAPTERS)))


def adapt_env(env: Any, params: Any, trains_team: bool | None) -> HostEnv | JaxEnv:
    adapter = next((adapter for adapter in ADAPTERS if adapter.takes(env)), ADAPTERS[-1])
    return adapter.adapt(env, params, trains_team)


def is_env_instance(value: Any) -> bool:
    """Whether `value` is a live env or an `(env, params)` pair, and not a name, class or function that builds one."""
    env = value[0] if isinstance(value, tuple) and len(value) == 2 else value
    return not isinstance(env, type) and any(adapter.takes(env) for adapter in reversed(ADAPTERS))


def is_game_name(name: str) -> bool:
    """Whether the name alone shows that the env is a game."""
    return ":" not in name and any(name.lower().startswith(adapter.game_prefixes) for adapter in ADAPTERS)


def canonical_name(name: str) -> str:
    """The lower-case name that presets are matched against: `ale/pong-v5` for `PongNoFrameskip-v4`."""
    name = name.lower()
    for adapter in ADAPTERS:
        name = adapter.canonical_name(name)
    return name


def library_packages() -> list[str]:
    """The distributions whose versions a run records."""
    return [package for adapter in reversed(ADAPTERS) for package in adapter.packages]


def user_registrations() -> dict[str, Any]:
    """The envs that the user's code has registered in this process, by id. Each entry has the env's bare `name`."""
    return {name: entry for adapter in ADAPTERS for name, entry in adapter.registrations().items()}


def register_env(name: str, registration: Any) -> None:
    """Repeats one of `user_registrations` in this process."""
    for adapter in ADAPTERS:
        adapter.register(name, registration)


def read_library_input(spec: Spec, obs: Any, mask: Any) -> tuple[Any, Any]:
    """One player's observation and mask for a loaded policy, from the forms in which the env's library gives them."""
    for adapter in ADAPTERS:
        if spec.mask and spec.mask == adapter.mask_source:
            return adapter.policy_input(spec, obs, mask)
    return obs, mask


def game_tree(spec: Spec) -> GameTree | None:
    """The game's whole tree, if a library can list it."""
    return next(filter(None, (adapter.game_tree(spec.rules) for adapter in ADAPTERS if spec.rules)), None)
