"""Reads a run's spaces, and which policies it has. It imports no JAX."""

from __future__ import annotations

from collections.abc import Callable

from snugrl.algorithms.policies.groups import PolicyGroup, find_group, is_composite, policy_groups
from snugrl.algorithms.policies.resolving import policy_settings
from snugrl.config.algorithms import NetSettings
from snugrl.config.policies import NETWORK
from snugrl.config.settings import Settings
from snugrl.envs.spec import Spec
from snugrl.envs.visibility import hidden_leaves
from snugrl.errors import InputError
from snugrl.runs.folder import RunFolder
from snugrl.system.files import read_json


def read_spec(folder: RunFolder) -> Spec:
    if not folder.spec.exists():
        message = f"{folder.path} has no policy yet: it stopped before training began. Resume it first."
        raise InputError(message, code="no_checkpoint")
    try:
        spec = Spec.from_json(read_json(folder.spec))
        spec.describe()  # It reads every field.
        return spec
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        message = f"{folder.spec} is damaged ({error!r}). Restore it from a copy of the run."
        raise InputError(message, code="damaged_record") from None


def stored_group(folder: RunFolder, settings: Settings, name: str) -> PolicyGroup | None:
    """The policy of this name, which must have a network. None if it is the run's only one, and so all of it."""
    spec = read_spec(folder)
    group = find_group(policy_groups(settings, spec), name, folder.path)
    if group.own.acts != NETWORK:
        message = f"The policy {name} of {folder.path} acts by {group.own.acts}, so it has no weights. Pick another."
        raise InputError(message, code="no_such_policy")
    return group if is_composite(settings, spec) else None


def hidden_by_agent(settings: Settings, spec: Spec, *, critic: bool = False) -> list[frozenset[str]]:
    """For each agent, or the only one, the leaves of its observation that its actor or its critic does not see."""
    members = spec.group.members if spec.group else (spec,)
    nets = dict.fromkeys(range(len(members)), settings.net)
    for group in policy_groups(settings, spec) if is_composite(settings, spec) else ():
        own = policy_settings(settings, group.name).net if group.own.acts == NETWORK else NetSettings()
        nets |= dict.fromkeys(group.agents, own)
    return [hidden_leaves(members[n], net.critic_keys if critic else net.actor_keys) for n, net in nets.items()]


def policy_for(folder: RunFolder, settings: Settings, name: str, takes: Callable[[str], bool]) -> str | None:
    """The policy that a new one called `name` starts from: its namesake, or that of the agents which it `takes`."""
    if not folder.spec.exists() or not is_composite(settings, spec := read_spec(folder)):
        return None
    groups = [group for group in policy_groups(settings, spec) if group.own.acts == NETWORK]
    agents = spec.group.agents if spec.group else ()
    named = [group for group in groups if group.name == name]
    played = [group for group in groups if any(takes(str(agents[index])) for index in group.agents)]
    if found := next((each for each in (named, played, groups) if len(each) == 1), None):
        return found[0].name
    names = ", ".join(group.name for group in groups)
    message = f"{folder.path} has the policies {names}. Say which one {name} starts from, as in DIR#{groups[0].name}."
    raise InputError(message, code="no_such_policy")
