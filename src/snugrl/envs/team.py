"""A team's agents or a game's seats, brought to one observation space and one action space to share a network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from snugrl.envs.actions import ActionLayout
from snugrl.envs.lazy import NDArray, np
from snugrl.envs.spaces import Space, make_leaf, to_json
from snugrl.envs.step import Arrays

if TYPE_CHECKING:
    from snugrl.envs.spec import MaskSource, Spec

AgentId = str | int
STATE_KEY = "world_state"
"""Where JaxMARL puts the global state, among the agents' observations."""
ENDLESS = 10**6
"""A multi-agent env's time limit sizes its replay sequences, so one this large counts as none."""


def list_agents(agents: Sequence[AgentId], most: int = 6) -> str:
    return ", ".join(map(str, agents[:most])) + (", ..." if len(agents) > most else "")


class Membership(NamedTuple):
    """Where the agents of one policy stand, if the env's agents have several policies."""

    ids: tuple[int, ...]
    """Their numbers among all the env's agents."""
    everyone: tuple[AgentId, ...]
    """All the env's agents."""
    allies: tuple[Spec, ...]
    """The spaces of all the agents under one mixer or central critic, policy by policy."""
    first: int
    """Where this policy's agents begin among those."""


@dataclass(frozen=True, eq=False)
class Team:
    """The agents of a multi-agent env, or the players of a game, with the spaces that they share."""

    agents: tuple[AgentId, ...]
    """All that can appear, in the order of a Step's agent axis."""
    members: tuple[Spec, ...]
    """Each one's own spaces."""
    state_size: int = 0
    """The size of the env's global state, if it gives one."""
    wins: bool = False
    """Whether the env tells a won episode from others."""
    apart: bool = False
    """Whether each has inputs of its own, even where their spaces are alike."""
    by_seat: bool = False
    """Whether the seats of a game have policies of their own, so that a Step must name its seat."""
    shaped: bool = False
    """Whether the env gives a shaped reward beside the true one."""
    part_of: Membership | None = None

    @property
    def membership(self) -> Membership:
        return self.part_of or Membership(tuple(range(len(self.agents))), self.agents, self.members, 0)

    @property
    def mask(self) -> MaskSource | None:
        return next((member.mask for member in self.members if member.mask), None)

    @cached_property
    def same_action_space(self) -> bool:
        return all(to_json(member.action_space) == to_json(self.members[0].action_space) for member in self.members)

    @cached_property
    def obs_groups(self) -> list[int]:
        """For each agent, the number of its observation space among the different ones."""
        spaces = [to_json(member.observed_space) for member in self.members]
        distinct = [space for index, space in enumerate(spaces) if space not in spaces[:index]]
        return list(range(len(spaces)) if self.apart else map(distinct.index, spaces))

    @cached_property
    def observation_space(self) -> Space:
        """Different observation spaces lie side by side, and an agent's observation is zero outside its own."""
        spaces = {
            f"kind{kind}": member.observed_space for kind, member in zip(self.obs_groups, self.members, strict=True)
        }
        return spaces if len(spaces) > 1 else spaces["kind0"]

    @cached_property
    def action_space(self) -> Space:
        """Different action spaces are padded to the widest, and masks rule out the options that an agent lacks."""
        if self.same_action_space:
            return self.members[0].action_space
        layouts = [member.actions for member in self.members]
        choices = np.array([max(each) for each in zip_longest(*(own.choices for own in layouts), fillvalue=1)])
        discrete = make_leaf("MultiDiscrete", np.int32, len(choices), 0, choices - 1)
        continuous = make_leaf("Box", np.float32, max(own.continuous for own in layouts), -1, 1)
        return tuple(leaf for leaf in (discrete, continuous) if leaf.size)

    @cached_property
    def mask_indices(self) -> list[NDArray[np.int64]]:
        """Where each agent's own options stand in the team's mask."""
        starts = ActionLayout(self.action_space).starts
        return [
            np.array([start + i for start, n in zip(starts, own.actions.choices, strict=False) for i in range(n)], int)
            for own in self.members
        ]

    @cached_property
    def full_masks(self) -> NDArray[np.bool_]:
        """Each agent's mask when the env forbids nothing. A choice that it lacks has one option."""
        layout = ActionLayout(self.action_space)
        possible = np.zeros((len(self.agents), layout.mask_size), bool)
        possible[:, layout.starts] = True
        for row, places in zip(possible, self.mask_indices, strict=True):
            row[places] = True
        return possible

    def names(self, agent: int) -> dict[str, str]:
        """The name in `Step.obs` of each leaf of this agent's own observation."""
        prefix = f"obs.kind{self.obs_groups[agent]}" if max(self.obs_groups) else "obs"
        return {name: prefix + name.removeprefix("obs") for name in self.members[agent].obs}

    def for_env(self, action: Arrays, xp: Any) -> dict[AgentId, Any]:
        """The env's form of one joint action, computed with `xp`: NumPy or `jax.numpy`."""
        return {
            agent: member.actions.for_env({name: array[index] for name, array in action.items()}, xp)
            for index, (agent, member) in enumerate(zip(self.agents, self.members, strict=True))
        }
