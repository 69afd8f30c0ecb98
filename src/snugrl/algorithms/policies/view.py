"""One policy's part of a Step: its agents, in their own spaces, without the padding that unlike agents need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Row, Step
from snugrl.envs.team import Membership
from snugrl.networks.encoders import plain_encoder


class GroupView:
    """Converts between the arrays of all agents and those of some.

    Args:
        whole: The env's spaces.
        agents: The numbers of the group's agents or seats.
        allies: Those under the same mixer or central critic, policy by policy.
    """

    def __init__(self, whole: Spec, agents: Sequence[int], allies: Sequence[int]) -> None:
        assert whole.group is not None
        self._whole, self.agents, everyone = whole, np.array(agents), whole.group
        own = replace(
            everyone,
            agents=tuple(everyone.agents[index] for index in agents),
            members=tuple(everyone.members[index] for index in agents),
            by_seat=False,
            shaped=False,
        )
        self._encoders = [
            (index, name, plain_encoder(whole.obs[name], whole))
            for index in range(len(everyone.agents))
            for name in everyone.names(index).values()
        ]
        if whole.team:
            spaces = tuple(everyone.members[index] for index in allies)
            part_of = Membership(tuple(agents), everyone.agents, spaces, allies.index(agents[0]))
            state_size = everyone.state_size or sum(encoder.features for *_, encoder in self._encoders)
            self.spec = Spec.of_team(replace(own, state_size=state_size, part_of=part_of), whole.max_steps)
        else:
            self.spec = Spec.of_game(own, whole.max_steps)
        self._sources = {
            name: everyone.names(agent)[leaf]
            for index, agent in enumerate(agents)
            for leaf, name in own.names(index).items()
        }
        starts = zip(whole.actions.starts, self.spec.actions.choices, strict=False)
        self.options = np.array([start + option for start, n in starts for option in range(n)], int)
        """Where each of its discrete options stands in the mask of all agents."""

    def step(self, step: Step) -> Step:
        """In a game, the rows of other seats are those of an agent that is not there."""
        obs = {name: step.obs[source] for name, source in self._sources.items()}
        legal = step.legal[..., self.options] if step.legal is not None and len(self.options) else None
        if self._whole.players:
            seated = self.seated(step)
            legal = None if legal is None else legal | ~seated[..., None]
            return step._replace(obs=obs, legal=legal, last=step.last | ~seated, alive=seated)
        by_agent = {"obs": obs, "reward": step.reward, "legal": legal, "alive": step.alive, "dead": step.dead}
        own = {name: self.select(part, step.first.ndim) for name, part in by_agent.items()}
        return step._replace(**own, state=self._global_state(step), shaping=None)

    def row(self, row: Row, extras: Arrays) -> Row:
        return Row(self.step(row.step), self.action(row.action, row.step.first.ndim), extras)

    def action(self, action: Arrays, axis: int) -> Arrays:
        """Its part of everyone's action, whose agents are on `axis`."""
        widths = {name: array.shape[-1] for name, array in self.spec.zero_action().items()}
        own = {name: action[name][..., :width] for name, width in widths.items()}
        return own if self._whole.players else self.select(own, axis)

    def seated(self, step: Step) -> Any:
        """In a game, the rows in which one of its seats is to move."""
        return sum(step.seat == seat for seat in self.agents.tolist()) > 0

    def select(self, arrays: Any, axis: int) -> Any:
        """Its agents' part of an array or a dict of them."""
        if isinstance(arrays, dict):
            return {name: self.select(array, axis) for name, array in arrays.items()}
        return arrays if arrays is None else _take(arrays, self.agents, axis)

    def _global_state(self, step: Step) -> Any:
        """The env's, or else the observations of all agents, in this group or not."""
        if step.state is not None:
            return step.state
        lead = (slice(None),) * step.first.ndim
        parts = [encoder(jnp.asarray(step.obs[name])[*lead, agent]) for agent, name, encoder in self._encoders]
        return jnp.concatenate(parts, -1)


def _take(array: Any, indices: np.ndarray, axis: int) -> Any:
    """Neighbours are a slice, which is far quicker than a gather."""
    is_range = (np.diff(indices) == 1).all()
    return array[*[slice(None)] * axis, slice(indices[0], indices[-1] + 1) if is_range else indices]


def merge_agents(parts: Sequence[Any], views: Sequence[GroupView]) -> Any:
    """One array of [batch, agents, ...] from each group's."""
    return _take(jnp.concatenate(parts, 1), np.argsort(np.concatenate([view.agents for view in views])), 1)


def pad_last(array: Any, width: int, fill: float = 0) -> Any:
    missing = width - array.shape[-1]
    return jnp.concatenate([array, jnp.full((*array.shape[:-1], missing), fill, array.dtype)], -1) if missing else array
