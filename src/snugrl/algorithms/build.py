"""Builds the algorithm that a run's settings name: one policy's, or the one that holds several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from snugrl.algorithms.base import Algorithm
from snugrl.algorithms.custom import typed_settings, wrap_custom
from snugrl.algorithms.policies.groups import PolicyGroup, is_composite, policy_groups
from snugrl.algorithms.policies.learner import MultiPolicyLearner
from snugrl.algorithms.policies.members import Frozen, IndependentLearners, RandomActions, Scripted
from snugrl.algorithms.policies.multi_policy import Member
from snugrl.algorithms.policies.resolving import naming_policy, policy_settings, update_units
from snugrl.algorithms.policies.view import GroupView
from snugrl.algorithms.registry import ALGORITHMS, algorithm_class
from snugrl.algorithms.support import resolve_for_env
from snugrl.config.fields import Group, dump_group
from snugrl.config.keys import flatten
from snugrl.config.policies import NETWORK
from snugrl.config.references import RANDOM, UserCode
from snugrl.config.schedules import Schedule
from snugrl.config.settings import Settings
from snugrl.envs.script import Script
from snugrl.envs.spec import Spec
from snugrl.envs.user_code import load_class, load_object
from snugrl.envs.visibility import hidden_in_steps
from snugrl.errors import InputError
from snugrl.networks.encoders import LoadedEncoder, with_net_settings


class AlgorithmFactory:
    """Builds one policy's algorithm for `spec`. It loads whatever classes of the user's the settings name."""

    def __init__(self, settings: Settings, spec: Spec, code: UserCode | None) -> None:
        self._team = spec if spec.team and not settings.algo.abilities.trains_teams else None
        """If a single-agent algorithm is to train a team, as independent learners."""
        self._envs = settings.envs * (spec.agent_axes[0] if self._team else 1)
        spec = spec.of_one_agent() if self._team else spec
        self.resolved = settings = resolve_for_env(settings, spec)
        algo, self._net, load = settings.algo, settings.net.model_copy(), partial(load_class, code=code or UserCode())
        self._net._normalized = algo.normalize_obs
        self._net._hidden_leaves = hidden_in_steps(spec, settings.net.actor_keys, "net.actor_keys")
        self._net._hidden_from_critic = hidden_in_steps(spec, settings.net.critic_keys, "net.critic_keys")
        self._spec = with_net_settings(spec, self._net)
        if self._net.encoder:
            self._net._loaded_encoder = LoadedEncoder(load(self._net.encoder), spec.team is not None)
        self.is_custom = algo.name not in ALGORITHMS
        self._class = load(algo.name) if self.is_custom else algorithm_class(algo.name, team=bool(spec.team))
        if self.is_custom and spec.team and not algo.abilities.multi_agent:
            message = f"{algo.name} trains one agent, and {settings.env} has a team. Derive it from IPPO or QMIX."
            raise InputError(message, code="needs_multi_agent_algorithm")
        if self.is_custom:
            algo = typed_settings(
                self._class, flatten({"algo": dump_group(algo) | {"name": algo.built_in or algo.name}})
            )
        self.settings = algo.load_code(load)
        """Those under `algo.`, in the algorithm's own class of settings."""
        self.tunable: dict[str, Group] = {"algo.": self.settings}
        """By prefix, the groups whose floats `build` takes."""
        self.follows: dict[str, str] = {}
        """For a policy's key, the run's that it changes with."""
        self.joint_keys: set[str] = set()
        """A policy's keys that must stay equal to its teammates'."""

    def build(self, floats: Mapping[str, Any] | None = None, prefix: str = "algo.") -> Algorithm:
        """With the `floats` under `prefix`, which may be traced. Any other schedule is at its last value."""
        own = {name: float(value) for name, value in self.settings if isinstance(value, Schedule)}
        own |= {key.removeprefix(prefix): value for key, value in (floats or {}).items() if key.startswith(prefix)}
        arguments = self.settings.model_copy(update=own), self._net, self._spec, self._envs
        # A user's class has the same constructor and methods. The wrapper only checks what they return.
        algorithm: Algorithm = wrap_custom(self._class, *arguments) if self.is_custom else self._class(*arguments)
        return IndependentLearners(algorithm, self._team) if self._team else algorithm


class MultiPolicyFactory:
    """The same for a run with several policies."""

    def __init__(self, settings: Settings, spec: Spec, code: UserCode | None) -> None:
        self._settings, self._spec, self._code = resolve_for_env(settings, spec), spec, code or UserCode()
        groups = {group.name: group for group in policy_groups(settings, spec)}
        own = {name: _own_settings(settings, spec, name) for name in groups}
        self._units = update_units([group for group in groups.values() if group.own.learns], own, team=bool(spec.team))
        allies = {
            name: [agent for each in unit for agent in groups[each].agents] for unit in self._units for name in unit
        }
        self._members: list[Member] = []
        self._factories: dict[str, AlgorithmFactory] = {}
        for name, group in groups.items():
            view = _view(own[name], spec, group, allies.get(name, group.agents))
            with naming_policy(name) if len(groups) > 1 else nullcontext():
                if group.own.acts == NETWORK:
                    self._factories[name] = factory = AlgorithmFactory(own[name], view.spec, code)
                    own[name] = factory.resolved
                self._members.append(Member(group, view, self._without_network(group, view), own[name]))
        self.is_custom = any(factory.is_custom for factory in self._factories.values())
        self._prefixes = {name: f"policies.{name}.algo." if settings.named_policies else "algo." for name in allies}
        self.tunable: dict[str, Group] = {self._prefixes[name]: self._factories[name].settings for name in allies}
        joined = (name for unit in self._units if len(unit) > 1 for name in unit)
        self.joint_keys = {f"policies.{name}.{key}" for name in joined for key in own[name].algo.team_settings}
        self.follows: dict[str, str] = {}
        for name in (name for name in allies if settings.named_policies and own[name].algo.name == settings.algo.name):
            inherited = [key for key, _ in self._factories[name].settings if key not in groups[name].own.algo]
            self.follows |= {self._prefixes[name] + key: f"algo.{key}" for key in inherited}

    def build(self, floats: Mapping[str, Any] | None = None) -> Algorithm:
        members = []
        for member in self._members:
            if factory := self._factories.get(name := member.group.name):
                algorithm = (
                    factory.build(floats, self._prefixes[name]) if name in self._prefixes else Frozen(factory.build())
                )
                member = member._replace(algorithm=algorithm)
            members.append(member)
        return MultiPolicyLearner(self._settings, self._spec, members, self._units)

    def _without_network(self, group: PolicyGroup, view: GroupView) -> Any:
        assert view.spec.group is not None
        if (acts := group.own.acts) in (NETWORK, RANDOM):
            return RandomActions(view.spec) if acts == RANDOM else None
        script = Script(f"The policy {group.name}, {acts},", load_object(acts, self._code), view.spec.group)
        return Scripted(view.spec, script, view.agents)


def policy_alone(settings: Settings, spec: Spec, group: PolicyGroup) -> tuple[Settings, Spec]:
    """The settings and the spaces with which one policy of several acts by itself."""
    own = _own_settings(settings, spec, group.name)
    return own, _view(own, spec, group, group.agents).spec


def _own_settings(settings: Settings, spec: Spec, name: str) -> Settings:
    own = policy_settings(settings, name)
    return own.model_copy(update={"selfplay": None}) if spec.team else own  # A team's opponent pool is the whole run's.


def _view(own: Settings, spec: Spec, group: PolicyGroup, allies: Sequence[int]) -> GroupView:
    net = own.net.model_copy()
    net._normalized = own.algo.normalize_obs
    return GroupView(with_net_settings(spec, net), group.agents, allies)


def make_factory(settings: Settings, spec: Spec, code: UserCode | None) -> AlgorithmFactory | MultiPolicyFactory:
    if is_composite(settings, spec):
        return MultiPolicyFactory(settings, spec, code)
    return AlgorithmFactory(resolve_for_env(settings, spec), spec, code)


def build_algorithm(settings: Settings, spec: Spec, code: UserCode | None) -> Algorithm:
    return make_factory(settings, spec, code).build()
