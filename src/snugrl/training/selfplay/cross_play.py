"""The cross-play table: the policies of several runs and seeds, with and against each other."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from snugrl.algorithms.policies.groups import policy_groups, sides_of
from snugrl.config.references import RANDOM, is_code
from snugrl.config.settings import Settings
from snugrl.envs.spec import Spec
from snugrl.envs.vector.base import VectorEnv
from snugrl.errors import InputError
from snugrl.runs.results import CrossPlay
from snugrl.training.evaluation import Evaluator, NetworkActor
from snugrl.training.selfplay.lineups import (
    Entrant,
    Lineups,
    ScriptActor,
    StoppedError,
    network_entrant,
    random_entrant,
)
from snugrl.training.selfplay.matches import Matches
from snugrl.training.selfplay.opponents import Opponents, StoredPolicy
from snugrl.training.selfplay.players import ActingNetwork, NetworkPlayer

MAX_LINEUPS = 10_000


class CrossPlayEvaluator:
    """Plays every pair of entrants on the same episodes.

    Args:
        spec: The evaluation env's.
        own: The run's policies, by their names in the table.
        others: Run folders, of which every seed enters, `random`, and the user's functions.
    """

    def __init__(
        self,
        settings: Settings,
        spec: Spec,
        evaluator: Evaluator,
        opponents: Opponents,
        own: Mapping[str, Any],
        others: Sequence[str],
    ) -> None:
        assert spec.group is not None
        self._spec, self._evaluator, self._opponents, self._games = spec, evaluator, opponents, settings.eval.episodes
        self._entrants: dict[str, StoredPolicy | None] = {
            name: StoredPolicy(evaluator.act, evaluator.carry, jax.tree.leaves(weights), spec)
            for name, weights in own.items()
        }
        for name in others:
            is_run = name != RANDOM and not is_code(name)
            self._entrants |= opponents.every_seed(name, spec, greedy=settings.eval.greedy) if is_run else {name: None}
        trained = opponents.spec
        self._sides = sides_of(policy_groups(settings, trained) if spec.team else (), trained.group or spec.group)
        if (lineups := len(self._sides) * len(self._entrants) ** 2) > MAX_LINEUPS:
            raise InputError(
                f"{len(self._entrants):,} entrants on {len(self._sides):,} sides make {lineups:,} lineups, and the "
                f"limit is {MAX_LINEUPS:,}. Give fewer runs, or one seed with --seed.",
                code="invalid_argument",
            )

    def table(self, envs: VectorEnv, seed: int, stopping: Callable[[], bool]) -> CrossPlay | None:
        """None if asked to stop first."""
        try:
            returns = (self._of_team if self._spec.team else self._of_game)(envs, seed, stopping)
        except StoppedError:
            return None
        return {"entrants": list(self._entrants), "returns": returns}

    def _of_team(self, envs: VectorEnv, seed: int, stopping: Callable[[], bool]) -> dict[str, list[list[float]]]:
        lineups, entrants = Lineups(self._evaluator, envs, seed, stopping, self._sides), list[Entrant]()
        for name, stored in self._entrants.items():
            if stored:
                entrants.append(network_entrant(partial(NetworkActor, stored.act, stored.carry), stored.weights))
            elif name == RANDOM:
                entrants.append(random_entrant(self._spec, seed))
            else:
                entrants.append(partial(ScriptActor, self._spec, self._opponents.script(name)))
        return {
            side: [[float(lineups.returns(side, row, column).mean()) for column in entrants] for row in entrants]
            for side in self._sides
        }

    def _of_game(self, envs: VectorEnv, seed: int, stopping: Callable[[], bool]) -> dict[str, list[list[float]]]:
        matches, players = Matches(envs, self._spec, seed, self._evaluator.limit, stopping), []
        for name, stored in self._entrants.items():
            network = (
                stored and stored.spec.players and ActingNetwork(stored.act.run, stored.carry, stored.spec.players)
            )
            players.append(
                NetworkPlayer(network, stored.weights) if stored and network else self._opponents.build(name)
            )
        returns = {side: [list[float]() for _ in players] for side in self._sides}
        for (row, player), opponent in itertools.product(enumerate(players), players):
            if (games := matches.play(player, opponent, self._games)) is None:
                raise StoppedError
            for side, (seat,) in self._sides.items():
                returns[side][row].append(statistics.fmean(g.episode.total_reward for g in games if g.seat == seat))
        return returns
