"""Turns the observations, masks and actions that a user passes to a `Policy` into what its algorithm takes."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from snugrl.envs.adapters.registry import read_library_input
from snugrl.envs.observations import ObservationWriter, naming_agent
from snugrl.envs.spaces import Leaf, Space, describe, part_of
from snugrl.envs.spec import MASK_KEY, Spec
from snugrl.envs.step import Arrays, Step
from snugrl.envs.team import STATE_KEY, Team
from snugrl.envs.visibility import with_placeholders
from snugrl.errors import InputError


def seat_index(spec: Spec, player: Any) -> int | None:
    """The seat of a game's `player`, who need not be named if all seats are alike. None if the env is no game."""
    players = spec.players
    if players is None:
        if player is not None:
            raise InputError("This policy plays no game, so it takes no player. Leave it out.", code="not_a_game")
        return None
    if player is None and players.same_action_space and not max(players.obs_groups) and not players.by_seat:
        return 0
    if player not in players.agents:
        message = f"player is {player!r}. Say whose turn it is: one of {list(players.agents)}."
        raise InputError(message, code="unknown_agent")
    return players.agents.index(player)


def split_batch(spec: Spec, obs: Any, *others: Any) -> list[tuple[Any, ...]] | None:
    """Each row of a batch of observations, with its row of the `others`. None for a single observation."""
    if (size := _batch_size(spec, obs)) is None:
        return None
    spaces = [None if spec.team else each for each in (spec.observation_space, *[spec.action_space] * len(others))]
    try:
        columns = [_rows(value, space, size) for value, space in zip((obs, *others), spaces, strict=True)]
    except (TypeError, ValueError):
        message = f"This is a batch of {size} observations. Give every part of it, and any mask or action, {size} rows."
        raise InputError(message, code="invalid_observation") from None
    if not size:
        raise InputError("This batch is empty. Give at least one observation.", code="invalid_observation")
    return list(zip(*columns, strict=True))


def _batch_size(spec: Spec, obs: Any) -> int | None:
    """A batch has one more axis in front, as a vector env gives it, or is a list of dicts."""
    if isinstance(obs, list) and obs and all(isinstance(row, Mapping) for row in obs):
        return len(obs)
    if spec.team:
        obs = as_agent_dict(spec, obs)
        members = zip(spec.team.agents, spec.team.members, strict=True) if isinstance(obs, Mapping) else ()
        return next((_batch_size(member, obs[agent]) for agent, member in members if agent in obs), None)
    for path, leaf in spec.paths.values():
        with suppress(ValueError, TypeError, RuntimeError):  # Its writer says what is wrong with it.
            shape = np.shape(part_of(obs, *path))
            # One number counts as such in any shape.
            if len(shape) == len(leaf.shape) + 1 and shape[1:] == leaf.shape and math.prod(shape) != 1:
                return int(shape[0])
    return None


def _rows(value: Any, space: Space | None, size: int) -> list[Any]:
    if value is None:
        return [None] * size
    if isinstance(value, Mapping):
        parts = {
            key: _rows(part, space.get(key) if isinstance(space, dict) else None, size) for key, part in value.items()
        }
        return [{key: rows[row] for key, rows in parts.items()} for row in range(size)]
    if isinstance(value, tuple) and not isinstance(space, Leaf):
        spaces = space if isinstance(space, tuple) else (None,) * len(value)
        return list(zip(*(_rows(*pair, size) for pair in zip(value, spaces, strict=True)), strict=True))
    if len(rows := value if isinstance(value, list | tuple) else np.asarray(value)) != size:
        raise ValueError(size)
    return list(rows)


def filled_in(spec: Spec, seat: int | None, obs: Any, hidden: Sequence[Collection[str]]) -> Any:
    """One observation, with placeholders for the leaves that are `hidden` from each agent's network."""
    if not any(hidden):
        return obs
    if not spec.team:
        own = spec.players.members[seat or 0] if spec.players else spec
        return with_placeholders(obs, own.observed_space, hidden[seat or 0])
    obs, parts = as_agent_dict(spec, obs), zip(spec.team.agents, spec.team.members, hidden, strict=True)
    if not isinstance(obs, Mapping):
        return obs
    return {**obs, **{a: with_placeholders(obs[a], own.observed_space, names) for a, own, names in parts if a in obs}}


def make_action(spec: Spec, seat: int | None, action: Any) -> Arrays:
    """One action in the env's form, or a team's, in the layout that algorithms have."""
    shared, group = spec.zero_action(1), spec.group
    members = dict(enumerate(group.members)) if group else {0: spec}
    for index, member in members.items():
        if (spec.team and spec.team.agents[index] not in as_agent_dict(spec, action)) or seat not in (None, index):
            continue
        own = as_agent_dict(spec, action)[spec.team.agents[index]] if spec.team else action
        try:
            parts = member.actions.from_env(own)
        except ValueError:
            message = f"{own!r:.80} is no action of {describe(member.action_space)}. Give one as the env takes it."
            raise InputError(message, code="invalid_action") from None
        for name, part in parts.items():
            (shared[name][0, index] if spec.team else shared[name][0])[: len(part)] = part
    return shared


def make_seat_step(spec: Spec, seat: int, obs: Any, mask: Any) -> Step:
    """The step of one seat of a game, in the layout that all seats share."""
    assert spec.players is not None
    players, member, step = spec.players, spec.players.members[seat], spec.zero_step(1)
    member_step = make_step(member, *read_library_input(member, obs, mask))
    for name, shared in players.names(seat).items():
        step.obs[shared][:] = member_step.obs[name]
    legal = players.full_masks[seat].copy()
    if member_step.legal is not None:
        legal[players.mask_indices[seat]] = member_step.legal[0]
    return step._replace(
        legal=legal[None] if legal.size else None, seat=np.full(1, seat, np.int32) if players.by_seat else None
    )


def as_agent_dict(spec: Spec, value: Any) -> Any:
    """Where a team's agents are numbered from 0, a tuple with an item for each stands for a dict by agent."""
    listed = isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0
    return (
        dict(enumerate(value))
        if listed and spec.team and spec.team.membership.everyone == tuple(range(len(value)))
        else value
    )


def make_step(spec: Spec, obs: Any, mask: Any) -> Step:
    """The step of a single agent, or of a team."""
    if spec.team:
        return _team_step(spec, spec.team, as_agent_dict(spec, obs), {} if mask is None else as_agent_dict(spec, mask))
    step = spec.zero_step(1)
    ObservationWriter(spec, step.obs).write(obs, 0)
    for name, array in step.obs.items():
        if not np.isfinite(array).all():
            message = f"{name} holds NaN or infinity, so no action can be chosen. Check the observation."
            raise InputError(message, code="invalid_observation")
    if mask is None and spec.mask and isinstance(obs, Mapping):
        mask = obs.get(MASK_KEY)
    if mask is None and spec.mask:
        message = f"This policy was trained with action masks. Pass mask={spec.describe()['mask']}."
        raise InputError(message, code="missing_mask")
    return step if mask is None else step._replace(legal=spec.actions.read_mask(mask)[None])


def _team_step(spec: Spec, team: Team, obs: Any, masks: Any) -> Step:
    for name, value in (("obs", obs), ("mask", masks)):
        if not isinstance(value, Mapping):
            message = f"This policy plays a team, so {name} is a dict by agent, of {list(team.agents)}."
            raise InputError(message, code="invalid_observation")
        if unknown := [agent for agent in value if agent not in team.membership.everyone and agent != STATE_KEY]:
            message = f"{name} names the agent {unknown[0]!r}, and this team has {list(team.membership.everyone)}."
            raise InputError(message, code="unknown_agent")
    step, legal = spec.zero_step(1), team.full_masks.copy()
    if team.state_size and np.size(obs.get(STATE_KEY, ())) == team.state_size:
        step.state[0] = np.ravel(obs[STATE_KEY])
    for index, (agent, member) in enumerate(zip(team.agents, team.members, strict=True)):
        if agent in obs:
            with naming_agent(agent, "If it no longer acts, leave it out."):
                member_step = make_step(member, obs[agent], masks.get(agent))
            step.alive[0, index] = True
            for name, shared in team.names(index).items():
                step.obs[shared][0, index] = member_step.obs[name][0]
            if member_step.legal is not None:
                legal[index, team.mask_indices[index]] = member_step.legal[0]
    return step._replace(legal=legal[None] if legal.size else None)
