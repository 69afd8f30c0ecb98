"""Evaluates policies in games: during self-play, with Elo ratings, and against one opponent for `snugrl eval`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from snugrl.algorithms.policies.groups import Roster
from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.envs.spec import Spec
from snugrl.envs.vector.base import VectorEnv
from snugrl.runs.checkpoints import RATED, Checkpoint
from snugrl.seeding import held_out_seed
from snugrl.training.evaluation import Evaluator, Scores, cut_metrics
from snugrl.training.loop import Position
from snugrl.training.selfplay.exploitability import Exploitability, exploitability_for
from snugrl.training.selfplay.matches import GameResult, Matches, match_record
from snugrl.training.selfplay.opponents import Opponents
from snugrl.training.selfplay.players import ActingNetwork, NetworkPlayer, RandomPlayer
from snugrl.training.selfplay.snapshots import SnapshotStore

_PAST_OPPONENTS = 4
_MAX_RATING_GAP = 4000.0


class SelfPlayEvaluator:
    """Scores the learner during self-play: against random play, against its own past, and as an Elo rating."""

    def __init__(
        self, evaluator: Evaluator, matches: Matches, games: int, archive: SnapshotStore, exact: Exploitability | None
    ) -> None:
        self._matches, self._games, self._archive, self._exploitability = matches, games, archive, exact
        self._network, self._roster = _network_of(evaluator, matches), evaluator.roster

    def score(self, weights: Any, position: Position) -> Scores | None:
        """None if asked to stop first. The policy is stored, as an opponent for later evaluations."""
        player = NetworkPlayer(self._network, jax.tree.leaves(weights))
        against_random = self._matches.play(player, RandomPlayer(self._matches.spec), self._games)
        if against_random is None:
            return None
        results, against_past = [RatedResult.of(0.0, against_random)], list[GameResult]()
        for snapshot in (snapshots := past_opponents(self._archive, position.ticks)):
            if earlier := self._archive.read(snapshot):
                games = self._matches.play(
                    player, NetworkPlayer(self._network, earlier), -(-self._games // len(snapshots))
                )
                if games is None:
                    return None
                results.append(RatedResult.of(snapshot.manifest["rating"], games))
                against_past += games
        rating, past = elo_rating(results), match_record(against_past) if against_past else None
        self._archive.add(RATED, player.weights, position.steps, position.ticks, rating=rating)
        metrics = {
            "past_return": past["eval_return"] if past else None,
            "past_win_rate": past["win_rate"] if past else None,
            "rating": rating,
        }
        return _scores(against_random, self._matches.limit, metrics, player, self._exploitability, self._roster)


def past_opponents(archive: SnapshotStore, tick: int) -> list[Checkpoint]:
    """The last one rated, and others spread over the run, which show whether it has forgotten how to beat them."""
    earlier = [each for each in archive.oldest_first(RATED) if each.tick < tick]
    indices = {-(-len(earlier) * part // _PAST_OPPONENTS) - 1 for part in range(1, _PAST_OPPONENTS + 1)}
    return [earlier[index] for index in sorted(indices) if earlier]


class OpponentEvaluator:
    """Scores each seed of a stored run against the one opponent called `name`."""

    def __init__(
        self, settings: Settings, spec: Spec, code: UserCode, evaluator: Evaluator, opponents: Opponents, name: str
    ) -> None:
        self._settings, self._spec, self._evaluator, self._opponents = settings, spec, evaluator, opponents
        self._name, self._games = name, list[GameResult]()
        self._exploitability = exploitability_for(settings, spec, code)

    def score(self, weights: Any, envs: VectorEnv, seed: int, stopping: Callable[[], bool]) -> Scores | None:
        """On held-out deals. Against another run, the first seed meets its first, the second its second, and so on."""
        settings = self._settings
        matches = Matches(envs, self._spec, held_out_seed(seed), self._evaluator.limit, stopping)
        player = NetworkPlayer(_network_of(self._evaluator, matches), jax.tree.leaves(weights))
        opponent = self._opponents.build(self._name, number=seed - settings.seed, greedy=settings.eval.greedy)
        if (games := matches.play(player, opponent, settings.eval.episodes)) is None:
            return None
        self._games += games
        return _scores(games, matches.limit, {}, player, self._exploitability, self._evaluator.roster)

    def record(self) -> dict[str, Any]:
        """The part of an `EvalResult` that only games have: over all games so far, and for each seat."""
        assert self._spec.players is not None
        seats = [
            {"seat": name, **match_record([game for game in self._games if game.seat == seat])}
            for seat, name in enumerate(self._spec.players.agents)
        ]
        return {"opponent": self._name, **match_record(self._games), "seats": seats}


class RatedResult(NamedTuple):
    """The points won in some games against an opponent of known `rating`."""

    rating: float
    points: float
    games: int

    @classmethod
    def of(cls, rating: float, games: Sequence[GameResult]) -> RatedResult:
        return cls(rating, sum(game.episode.points for game in games), len(games))


def elo_rating(results: Sequence[RatedResult]) -> float:
    """The maximum-likelihood rating. One more draw against each opponent keeps it finite when every game is won."""
    ratings = [each.rating for each in results]
    low, high = min(ratings) - _MAX_RATING_GAP, max(ratings) + _MAX_RATING_GAP
    points = sum(each.points + 0.5 for each in results)
    while high - low > 1e-6:
        middle = (low + high) / 2
        expected = sum((each.games + 1) / (1 + 10 ** ((each.rating - middle) / 400)) for each in results)
        low, high = (middle, high) if expected < points else (low, middle)
    return (low + high) / 2


def _network_of(evaluator: Evaluator, matches: Matches) -> ActingNetwork:
    assert matches.spec.players is not None
    return ActingNetwork(evaluator.act.run, evaluator.carry, matches.spec.players)


def _scores(
    games: Sequence[GameResult],
    limit: int,
    metrics: Mapping[str, Any],
    player: NetworkPlayer,
    exact: Exploitability | None,
    roster: Roster,
) -> Scores:
    returns, lengths = [game.episode.total_reward for game in games], [game.episode.length for game in games]
    if exact:
        metrics = {**metrics, "exploitability": exact(player.weights)}
    truncated = sum(game.truncated for game in games)
    more, infos = {**metrics, **cut_metrics(truncated, limit)}, [game.episode.info for game in games]
    scores = Scores(returns, lengths, truncated, match_record(games)["win_rate"], more, infos)
    return scores._replace(agent_returns=[{game.seat: game.episode.total_reward} for game in games], roster=roster)
