"""The `policies` setting: which agents share a network, and what is particular to each policy."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from snugrl.config.fields import Group, Label, Listed, OptionalLabel, OptionalText
from snugrl.config.keys import POLICY_GROUPS
from snugrl.config.references import RANDOM

MAX_POLICIES = 32
"""Each is compiled apart, so the time to start grows with their number."""
NETWORK = "network"
_KEY = re.compile(r"policies\.([^.]*)\.(.+)")


def split_policy_key(key: str) -> tuple[str | None, str]:
    """`policies.prey.algo.lr` as `prey` and `algo.lr`. Any other key comes back as it is, after None."""
    return (match[1], match[2]) if (match := _KEY.fullmatch(key)) else (None, key)


def keys_by_policy(flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The dotted keys of each named policy, without its prefix."""
    found: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        name, own = split_policy_key(key)
        if name is not None:
            found.setdefault(name, {})[own] = value
    return found


def in_policy(name: str, flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `keys_by_policy`, for one policy."""
    return {f"policies.{name}.{key}": value for key, value in flat.items()}


def _acts(name: str) -> str:
    if ":" not in name and name.lower() not in (NETWORK, RANDOM):
        raise ValueError("expected network, random or file.py:name")
    return name if ":" in name else name.lower()


class PolicySettings(Group):
    """One policy of several: the settings under `policies.NAME.`."""

    agents: Annotated[tuple[Label, ...], BeforeValidator(lambda value: [] if value == [None] else value), Listed] = ()
    """Glob patterns of its agents' names. By default, the agents whose role is the policy's name."""
    team: OptionalLabel = None
    """Policies with the same `team` share a team reward, a mixer and a side. With `none` it is a team of its own."""
    acts: Annotated[str, AfterValidator(_acts)] = NETWORK
    """`network`, `random`, or a function `(obs, mask)` as `file.py:name`."""
    train: bool = True
    """`false` freezes its weights and normalisers."""
    init_from: OptionalText = None
    """The run that it starts from, as for `init_from`. `DIR#NAME` picks one of that run's policies."""
    algo: dict[str, JsonValue] = Field(default_factory=dict)
    """Its hyperparameters, over the run's. With another `name`, it has that algorithm's defaults instead."""
    net: dict[str, JsonValue] = Field(default_factory=dict)
    """Its network's settings, over the run's."""
    replay: dict[str, JsonValue] = Field(default_factory=dict)
    """The settings of a replay buffer of its own."""

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        if self.acts != NETWORK and (self.init_from or self.overrides):
            raise ValueError(
                f"A policy with acts={self.acts} has no network. Leave out init_from, algo, net and replay."
            )
        return self

    @property
    def learns(self) -> bool:
        return self.train and self.acts == NETWORK

    @property
    def overrides(self) -> dict[str, Any]:
        """By dotted key."""
        return {f"{group}.{name}": value for group in POLICY_GROUPS for name, value in getattr(self, group).items()}


def _policies(value: object) -> object:
    if not isinstance(value, dict):
        if (word := str(value).strip().lower()) not in ("auto", "shared", "separate"):
            raise ValueError("expected auto, shared, separate, or policies by name: '{prey: {agents: [agent_*]}, ...}'")
        return word
    if len(value) > MAX_POLICIES:
        raise ValueError(f"it names {len(value):,} policies, and the limit is {MAX_POLICIES}")
    if bad := [name for name in value if not re.fullmatch(r"[\w-]{1,64}", name)]:
        raise ValueError(f"{bad[0]!r:.80} cannot name a policy. Use up to 64 letters, digits, _ and -")
    return value


Policies = Annotated[Literal["auto", "shared", "separate"] | dict[str, PolicySettings], BeforeValidator(_policies)]
