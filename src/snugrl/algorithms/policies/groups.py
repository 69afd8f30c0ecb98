"""Assigns an env's agents to policies and teams. It imports no JAX."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import NamedTuple

from snugrl.config.policies import MAX_POLICIES, NETWORK, PolicySettings
from snugrl.config.settings import Settings
from snugrl.envs.spaces import describe, to_json
from snugrl.envs.spec import Spec
from snugrl.envs.team import AgentId, Team, list_agents
from snugrl.errors import InputError

SHARED = "shared"
_EVERYONE = "all"
_MAX_ROLES = 8
"""Names with more roles than this, such as those of a road network's junctions, are only names."""
_LISTED = 20


class PolicyGroup(NamedTuple):
    """The agents that act by one policy."""

    name: str
    agents: tuple[int, ...]
    """Their numbers."""
    team: str = _EVERYONE
    own: PolicySettings = PolicySettings()


class Roster(NamedTuple):
    """Gives names to returns that are by the agent's number."""

    agents: tuple[AgentId, ...] = ()
    """Of a team."""
    policies: Mapping[str, tuple[int, ...]] = MappingProxyType({})

    @classmethod
    def of(cls, settings: Settings, spec: Spec) -> Roster:
        groups = policy_groups(settings, spec) if spec.team or settings.has_own_policies else []
        return cls(spec.team.agents if spec.team else (), {group.name: group.agents for group in groups})

    def by_agent(self, returns: Mapping[int, float] | None) -> dict[str, float]:
        return {str(agent): returns[index] for index, agent in enumerate(self.agents) if returns}

    def by_policy(self, returns: Mapping[int, float] | None) -> dict[str, float]:
        """The mean over each one's agents. In a game only one seat has a return."""
        own = {
            name: [returns[each] for each in agents if each in returns]
            for name, agents in self.policies.items()
            if returns
        }
        return {name: math.fsum(values) / len(values) for name, values in own.items() if values}


def role_of(agent: AgentId) -> str:
    """An agent's name without its number: `adversary` for `adversary_0`."""
    return _as_name(str(agent).rstrip("0123456789").rstrip("_- #:."))


def policy_groups(settings: Settings, spec: Spec) -> list[PolicyGroup]:
    """The run's policies. A single agent has none."""
    if (team := spec.group) is None:
        if settings.has_own_policies:
            message = f"{settings.env} has one agent, so it has one policy. Leave out policies."
            raise InputError(message, code="invalid_policies")
        return []
    if isinstance(settings.policies, dict):
        return _named(settings.policies, team)
    everyone = tuple(range(len(team.agents)))
    if settings.policies == "separate":
        if len(everyone) > MAX_POLICIES:
            raise InputError(
                f"policies=separate gives {len(everyone):,} policies, and the limit is {MAX_POLICIES}. "
                "Use policies=auto, or name groups of agents.",
                code="invalid_policies",
            )
        return _uniquely_named([(_as_name(str(agent)), (index,)) for index, agent in enumerate(team.agents)])
    # A user's encoder, or an algorithm with no built-in parent, is written for the spaces that the whole team shares.
    if settings.policies == "auto" and spec.team and settings.algo.built_in and not settings.net.encoder:
        for groups in (_alike(team, by_role=True), _alike(team, by_role=False)):
            if len(groups) <= _MAX_ROLES:
                return _uniquely_named(groups)
    return [PolicyGroup(SHARED, everyone)]


def find_group(groups: Sequence[PolicyGroup], name: str, run: object) -> PolicyGroup:
    if found := next((group for group in groups if group.name == name), None):
        return found
    has = f"Its policies are {', '.join(group.name for group in groups)}" if groups else "It has one, with no name"
    raise InputError(f"{run} has no policy {name!r:.80}. {has}.", code="no_such_policy")


def is_composite(settings: Settings, spec: Spec) -> bool:
    """Whether the run's state and weights are dicts by policy."""
    several = len(policy_groups(settings, spec)) > 1
    return several or settings.has_own_policies or bool(spec.team and settings.selfplay)


def sides_of(groups: Sequence[PolicyGroup], team: Team) -> dict[str, tuple[int, ...]]:
    """The agents of each side, by its name: the teams, or within one the policies, or within one the agents."""
    sides: dict[str, tuple[int, ...]] = {}
    for group in groups:
        sides[group.team] = (*sides.get(group.team, ()), *group.agents)
    sides = sides if len(sides) > 1 else {group.name: group.agents for group in groups}
    return sides if len(sides) > 1 else {str(agent): (index,) for index, agent in enumerate(team.agents)}


def require_shareable(settings: Settings, spec: Spec) -> None:
    """Refuses a network for both discrete and continuous actions, each of which would be noise to the other."""
    for group in policy_groups(settings, spec) if spec.team and settings.policies != "auto" else ():
        assert spec.team is not None
        members = {spec.team.agents[index]: spec.team.members[index].actions for index in group.agents}
        kinds = {(bool(each.choices), bool(each.continuous)): agent for agent, each in reversed(members.items())}
        if len(kinds) > 1 and group.own.acts == NETWORK:
            spaces = " and ".join(f"{agent} acts in {describe(members[agent].space)}" for agent in kinds.values())
            raise InputError(
                f"The policy {group.name} cannot be shared: {spaces}. Give them a policy each, as policies=auto does.",
                code="unshareable_spaces",
            )


def require_ranked_by_one(settings: Settings, spec: Spec) -> None:
    """Refuses an `eval.best_by` that names a policy or an agent which the run lacks."""
    roster, (kind, _, name) = Roster.of(settings, spec), settings.eval.best_by.removeprefix("-").partition("/")
    names = {"eval_return": list(roster.policies), "returns": list(map(str, roster.agents))}.get(kind)
    if name and names is not None and name not in names:
        known = f"Name one of {list_agents(names, _LISTED)}" if names else "Use eval_return"
        raise InputError(f"eval.best_by: this run has no {kind}/{name}. {known}.", code="invalid_setting")


def _as_name(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text)[:60] or "agent"


def _alike(team: Team, *, by_role: bool) -> list[tuple[str, tuple[int, ...]]]:
    groups: dict[object, list[int]] = {}
    for index, (agent, member) in enumerate(zip(team.agents, team.members, strict=True)):
        key = by_role and role_of(agent), team.obs_groups[index], repr(to_json(member.action_space))
        groups.setdefault(key, []).append(index)
    return [(role_of(team.agents[agents[0]]), tuple(agents)) for agents in groups.values()]


def _uniquely_named(groups: Sequence[tuple[str, tuple[int, ...]]]) -> list[PolicyGroup]:
    """Groups of the same name are told apart by the number of their first agent."""
    names = [name for name, _ in groups]
    return [PolicyGroup(f"{name}-{agents[0]}" if names.count(name) > 1 else name, agents) for name, agents in groups]


def _named(policies: Mapping[str, PolicySettings], team: Team) -> list[PolicyGroup]:
    names, groups, owners = list(map(str, team.agents)), [], dict[int, str]()

    def refuse(problem: str, fix: str) -> InputError:
        return InputError(f"{problem} The agents are {list_agents(names, _LISTED)}. {fix}", code="invalid_policies")

    for name, own in policies.items():
        agents: set[int] = set()
        for pattern in own.agents or [None]:
            if not (matched := {index for index, agent in enumerate(names) if matches(agent, pattern, name)}):
                problem = f"matches no agent with {pattern!r}" if pattern else "lists no agents, and none has that role"
                raise refuse(f"The policy {name} {problem}.", f"Give policies.{name}.agents=[PATTERN].")
            agents |= matched
        if twice := sorted(agents & owners.keys()):
            raise refuse(f"{names[twice[0]]} is in both {owners[twice[0]]} and {name}.", "Give each one policy.")
        owners |= dict.fromkeys(agents, name)
        groups.append(PolicyGroup(name, tuple(sorted(agents)), own.team or name, own))
    if left := [agent for index, agent in enumerate(names) if index not in owners]:
        raise refuse(f"No policy has {list_agents(left, _LISTED)}.", "Give each one policy.")
    return sorted(groups, key=lambda group: group.agents)


def matches(agent: str, pattern: str | None, policy: str) -> bool:
    """Whether one of a policy's `agents` names this agent. With no pattern, the policy's name must."""
    return policy in (agent, role_of(agent)) if pattern is None else agent == pattern or fnmatchcase(agent, pattern)
