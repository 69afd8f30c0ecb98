"""Samples the learner's opponent for each game, and keeps the opponent pool of its past policies."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from snugrl.algorithms.common import counters as count
from snugrl.config.references import CURRENT, POOL
from snugrl.config.settings import SelfPlaySettings
from snugrl.envs.step import Arrays, Episode
from snugrl.runs.checkpoints import POOLED
from snugrl.seeding import derive_seed
from snugrl.training.selfplay.players import ActingNetwork, EnvIndices, NetworkPlayer, Player
from snugrl.training.selfplay.snapshots import SnapshotStore

_POINTS_RATE = 0.02
_MIN_WEIGHT = 0.01


def pfsp_weight(points: float) -> float:
    """Prioritized fictitious self-play (Vinyals et al. 2019): an opponent's weight, from the points won against it."""
    return (1 - points) ** 2 + _MIN_WEIGHT


def most_crowded(steps: Sequence[int]) -> int:
    """Of rising steps, the one before the last that leaves the smallest gap. So a full pool still spans the run."""
    return min(zip(steps, (0, *steps), steps[1:], strict=False), key=lambda each: each[2] - each[1])[0]


def _sample(weights: Sequence[float], bits: int) -> int:
    cumulative = list(accumulate(weights))
    return bisect_right(cumulative, (bits >> 12) / 2**52 * cumulative[-1])


RETIRED_OPPONENTS = 2
"""Past policies that stay in memory after leaving the pool, to finish their games."""


class League:
    """The learner's opponents. One takes all the other seats of a game.

    An opponent's id is the step of a snapshot in the pool, or below 0 one of `selfplay.opponents`.
    """

    def __init__(
        self,
        settings: SelfPlaySettings,
        seed: int,
        envs: int,
        network: ActingNetwork,
        fixed: Mapping[str, Player],
        archive: SnapshotStore,
    ) -> None:
        self._settings, self._seed, self._network, self._fixed, self._archive = settings, seed, network, fixed, archive
        self._names = sorted(name for name, weight in settings.opponents.items() if weight)
        self._weights = [settings.opponents[name] for name in self._names]
        self._load = lru_cache(settings.pool_size + RETIRED_OPPONENTS)(partial(archive.read_step, POOLED))
        self.current: Callable[[], list[Any]] = list
        """Returns the learner's weights."""
        self.opponents = np.zeros(envs, np.int64)
        self.points: dict[int, float] = {}
        """The pool, by step: a running mean of the learner's points against each."""
        self._games = self._pool_games = self._sampled_step = self._next_snapshot = 0

    def maybe_snapshot(self, steps: int, ticks: int) -> None:
        """Adds the learner to the pool if that is due."""
        self._network.counts[count.STEPS] = steps
        if POOL not in self._names or steps < self._next_snapshot:
            return
        every = self._settings.snapshot_every
        assert every is not None
        self._archive.add(POOLED, self.current(), steps, ticks, marks=[steps - steps % every])
        self.points[steps], self._next_snapshot = 0.5, steps - steps % every + every
        if len(self.points) > self._settings.pool_size:
            del self.points[most_crowded(list(self.points))]

    def assign_opponent(self, env: int) -> None:
        self._games += 1
        number = _sample(self._weights, derive_seed(self._seed, "opponent", self._games)) if len(self._names) > 1 else 0
        self.opponents[env] = self._from_pool() if self._names[number] == POOL else -1 - number

    def record(self, episode: Episode) -> None:
        if (step := int(self.opponents[episode.env])) in self.points:
            self.points[step] += _POINTS_RATE * (episode.points - self.points[step])

    def players(self, envs: EnvIndices) -> Iterator[tuple[Player, EnvIndices]]:
        opponents = self.opponents[envs]
        for opponent in sorted(set(opponents.tolist())):
            yield self._player(opponent), envs[opponents == opponent]

    def snapshot(self) -> Arrays:
        counts = np.array([self._games, self._pool_games, self._sampled_step, self._next_snapshot])
        pool = {"steps": np.array(list(self.points), np.int64), "points": np.array(list(self.points.values()))}
        return {"counts": counts, "opponents": self.opponents} | pool | self._hidden_states()

    def restore(self, saved: Arrays) -> None:
        self._games, self._pool_games, self._sampled_step, self._next_snapshot = saved["counts"].tolist()
        self.points = dict(zip(saved["steps"].tolist(), saved["points"].tolist(), strict=True))
        self.opponents[:] = saved["opponents"]
        for name, hidden_state in self._hidden_states().items():
            hidden_state[...] = saved[name]

    def _from_pool(self) -> int:
        # Each draw serves as many games as there are envs. So few past policies play at once, each in one call.
        if self._pool_games % len(self.opponents) == 0:
            hardest = self._settings.sampling == "hardest"
            weights = [pfsp_weight(points) if hardest else 1.0 for points in self.points.values()]
            self._sampled_step = list(self.points)[
                _sample(weights, derive_seed(self._seed, "snapshot", self._pool_games))
            ]
        self._pool_games += 1
        return self._sampled_step

    def _player(self, opponent: int) -> Player:
        if opponent >= 0:
            return NetworkPlayer(self._network, self._load(opponent) or self.current())
        name = self._names[-1 - opponent]
        return NetworkPlayer(self._network, self.current()) if name == CURRENT else self._fixed[name]

    def _hidden_states(self) -> Arrays:
        networks = [player.network for _, player in sorted(self._fixed.items()) if isinstance(player, NetworkPlayer)]
        return {
            f"memory/{number}/{index}": hidden_state
            for number, network in enumerate([self._network, *networks])
            for index, hidden_state in enumerate(network.hidden_states)
        }
