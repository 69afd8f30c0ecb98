"""An opponent pool on the device, and for rival teams each episode's draw of an opponent from it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from snugrl.config.references import BUILT_IN_OPPONENTS, CURRENT, POOL, RANDOM
from snugrl.config.settings import SelfPlaySettings
from snugrl.errors import InputError

PLAYS_CURRENT, PLAYS_RANDOM = -1, -2
_EMPTY = np.finfo(np.float32).max  # A checkpoint holds only finite numbers.


class PoolState(NamedTuple):
    """Past weights of the policies that learn."""

    weights: Any
    """Each leaf has a row for every slot, and one more that takes the writes of updates with no snapshot."""
    steps: Float[Array, " slots"]
    """When each was taken, or `_EMPTY`."""
    next_step: Float[Array, ""]


class Lineup(NamedTuple):
    """Who plays in each env's episode."""

    side: Int[Array, " envs"]
    """The side that the learners take."""
    opponent: Int[Array, " envs"]
    """What takes the other sides: a slot of the pool, `PLAYS_CURRENT` or `PLAYS_RANDOM`."""


class SnapshotPool:
    """Keeps past weights on the device."""

    def __init__(self, settings: SelfPlaySettings) -> None:
        self._settings, self.slots = settings, settings.pool_size if settings.opponents.get(POOL) else 0

    def init(self, weights: Mapping[str, Any]) -> PoolState:
        stacked = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.slots + 1, *x.shape)), weights if self.slots else {})
        return PoolState(stacked, jnp.full(self.slots, _EMPTY), jnp.zeros(()))

    def snapshot(self, pool: PoolState, weights: Mapping[str, Any], steps: Float[Array, ""]) -> PoolState:
        """Adds `weights` if that is due. A full pool drops the snapshot that leaves the smallest gap."""
        if not self.slots:
            return pool
        due, every, order = steps >= pool.next_step, self._settings.snapshot_every or 1, jnp.argsort(pool.steps)
        padded = jnp.concatenate([jnp.zeros(1), pool.steps[order], steps[None]])
        dropped = jnp.where(padded[-2] == _EMPTY, order[-1], order[jnp.argmin(padded[2:] - padded[:-2])])
        slot = jnp.where(due, dropped, self.slots)
        return PoolState(
            jax.tree.map(lambda past, now: past.at[slot].set(now), pool.weights, dict(weights)),
            pool.steps.at[slot].set(steps, mode="drop"),
            jnp.where(due, (steps // every + 1) * every, pool.next_step),
        )

    @staticmethod
    def filled(pool: PoolState) -> Bool[Array, " slots"]:
        return pool.steps < _EMPTY


class OpponentPool(SnapshotPool):
    """Snapshots the policies, and draws lineups. `sides` are lists of agents, of which those in `learners` learn."""

    def __init__(self, settings: SelfPlaySettings, sides: Sequence[Sequence[int]], learners: Collection[int]) -> None:
        if others := [name for name in settings.opponents if name not in BUILT_IN_OPPONENTS]:
            raise InputError(
                f"selfplay.opponents: a team meets current, pool or random, and not {others[0]}. Under policies, give "
                "the other side acts: file.py:name, or init_from: DIR with train: false.",
                code="self_play_unsupported",
            )
        if settings.sampling != "uniform":
            message = f"selfplay.sampling={settings.sampling} is for turn-based games. For a team, leave it out."
            raise InputError(message, code="self_play_unsupported")
        self._learning_sides = np.array([index for index, side in enumerate(sides) if {*side} & {*learners}])
        if len(self._learning_sides) < 2:
            message = "Self-play needs two sides that learn, and this run has one. Leave out the selfplay settings."
            raise InputError(message, code="self_play_unsupported")
        super().__init__(settings)
        self.plays_random = bool(settings.opponents.get(RANDOM))
        side_of = {agent: index for index, side in enumerate(sides) for agent in side}
        self._side_of = np.array([side_of[agent] for agent in range(len(side_of))])
        self._learns = np.isin(np.arange(len(side_of)), list(learners))

    def first_lineup(self, envs: int) -> Lineup:
        return Lineup(jnp.zeros(envs, jnp.int32), jnp.full(envs, PLAYS_CURRENT, jnp.int32))

    def draw(self, pool: PoolState, before: Lineup, first: Bool[Array, " envs"], key: PRNGKeyArray) -> Lineup:
        """A new lineup for each env whose episode begins. Until the pool has a snapshot, `current` takes its share."""
        shares, filled = self._settings.opponents, self.filled(pool)
        current = shares.get(CURRENT, 0.0) + shares.get(POOL, 0.0) * ~filled.any()
        past = shares.get(POOL, 0.0) * filled / jnp.maximum(filled.sum(), 1)
        weights = jnp.concatenate([jnp.array([shares.get(RANDOM, 0.0), current]), past])
        side_key, opponent_key = jax.random.split(key)
        opponent = jax.random.categorical(opponent_key, jnp.log(weights), shape=first.shape) + PLAYS_RANDOM
        side = jax.random.choice(side_key, self._learning_sides, first.shape)
        return Lineup(jnp.where(first, side, before.side), jnp.where(first, opponent, before.opponent))

    def benched(self, lineup: Lineup) -> Bool[Array, "envs agents"]:
        """The agents in whose place the opponent acts, and from whom nothing is learned."""
        other_side = self._side_of[None] != lineup.side[:, None]
        return jnp.logical_and(other_side & self._learns[None], (lineup.opponent != PLAYS_CURRENT)[:, None])
