"""Plays a team env with different players on its sides: for cross-play, and for the ratings of rival teams."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from snugrl.algorithms.common import counters as count
from snugrl.envs.script import Script
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.envs.vector.base import VectorEnv
from snugrl.runs.checkpoints import RATED
from snugrl.seeding import derive_seed
from snugrl.training.evaluation import Actor, Evaluator, RandomActor, Scores
from snugrl.training.loop import Position
from snugrl.training.selfplay.evaluation import RatedResult, elo_rating, past_opponents
from snugrl.training.selfplay.snapshots import SnapshotStore

Entrant = Callable[[Sequence[int]], Actor]
"""Gives a fresh actor, of whose actions only those of these agents are used."""


class StoppedError(Exception):
    """A signal came before the episodes were played."""


@dataclass
class ScriptActor:
    """The user's function, for some agents of a team."""

    spec: Spec
    script: Script
    agents: Sequence[int]

    def __call__(self, step: Step, counters: Any) -> Arrays:
        step, action = jax.tree.map(np.asarray, step), self.spec.zero_action(len(step.last))
        counts = count.as_counts(counters).tolist()
        for env, agent in np.argwhere(step.alive & ~step.last[:, None]).tolist():
            if agent in self.agents:
                obs = {name: array[env, agent] for name, array in step.obs.items()}
                seed = derive_seed(counts[count.ACT], "opponent act", counts[count.TICKS], env, agent)
                legal = None if step.legal is None else step.legal[env, agent]
                for name, values in self.script.act(agent, obs, legal, seed).items():
                    action[name][env, agent, : len(values)] = values
        return action


class Lineups:
    """Plays the same episodes with any two entrants, one on a side and the other on the rest."""

    def __init__(
        self, evaluator: Evaluator, envs: VectorEnv, seed: int, stopping: Callable[[], bool], sides: Mapping[str, Any]
    ) -> None:
        self._evaluator, self._arguments, self.sides = evaluator, (envs, seed, stopping), sides
        self._played: dict[tuple[Entrant, ...], np.ndarray] = {}

    def returns(self, side: str, player: Entrant, others: Entrant) -> np.ndarray:
        """The side's return in each episode, as the mean over its agents."""
        lineup = tuple(player if agent in self.sides[side] else others for agent in range(self._agents))
        if lineup not in self._played:
            self._played[lineup] = self._play(lineup)
        return self._played[lineup][:, list(self.sides[side])].mean(1)  # type: ignore[no-any-return]

    @property
    def _agents(self) -> int:
        return len(self._evaluator.roster.agents)

    def _play(self, lineup: Sequence[Entrant]) -> np.ndarray:
        places = {entrant: [agent for agent, each in enumerate(lineup) if each is entrant] for entrant in lineup}
        actors = [(entrant(agents), agents) for entrant, agents in places.items()]

        def act(step: Step, counters: Any) -> Arrays:
            joint: Arrays = {}
            for actor, agents in actors:
                for name, chosen in actor(step, counters).items():
                    joint.setdefault(name, np.array(chosen))[:, agents] = np.asarray(chosen)[:, agents]
            return joint

        if (scores := self._evaluator.play(act, *self._arguments)) is None:
            raise StoppedError
        return np.array([list(episode.values()) for episode in scores.agent_returns])


def network_entrant(actor: Callable[[Any], Actor], weights: Any) -> Entrant:
    return lambda agents: actor(jax.tree.leaves(weights))


def random_entrant(spec: Spec, seed: int) -> Entrant:
    return lambda agents: RandomActor(spec, seed)


class TeamRater(NamedTuple):
    """Scores rival teams in self-play: as any team, and by an Elo rating against random play and their own past.

    The sides may differ in strength, as predators and prey do. So each game is played twice from one seed, with the
    players swapped, and goes to whoever has earned more on the same side.
    """

    evaluator: Evaluator
    envs: VectorEnv
    spec: Spec
    seed: int
    stopping: Callable[[], bool]
    sides: Mapping[str, Any]
    archive: SnapshotStore

    def score(self, weights: Any, position: Position) -> Scores | None:
        """None if asked to stop first. The policy is stored, as an opponent for later evaluations."""
        if (scores := self.evaluator.score(weights, self.envs, self.seed, self.stopping)) is None or weights is None:
            return scores
        lineups = Lineups(self.evaluator, self.envs, self.seed, self.stopping, self.sides)
        player, rivals = network_entrant(self.evaluator.actor, weights), [(0.0, random_entrant(self.spec, self.seed))]
        for snapshot in past_opponents(self.archive, position.ticks):
            if earlier := self.archive.read(snapshot):
                rivals.append((snapshot.manifest["rating"], network_entrant(self.evaluator.actor, earlier)))
        try:
            games = [
                [np.concatenate([lineups.returns(side, *pair) for side in self.sides]) for pair in pairs]
                for pairs in (((player, rival), (rival, player)) for _, rival in rivals)
            ]
        except StoppedError:
            return None
        rating = elo_rating(
            [
                RatedResult(known, float((ours > theirs).sum() + (ours == theirs).sum() / 2), len(ours))
                for (known, _), (ours, theirs) in zip(rivals, games, strict=True)
            ]
        )
        self.archive.add(RATED, jax.tree.leaves(weights), position.steps, position.ticks, rating=rating)
        wins, returns = [np.mean(ours > theirs) for ours, theirs in games], [ours.mean() for ours, _ in games]
        metrics = {
            "random_win_rate": float(wins[0]),
            "past_return": statistics.fmean(returns[1:]) if returns[1:] else None,
            "past_win_rate": statistics.fmean(wins[1:]) if wins[1:] else None,
            "rating": rating,
        }
        return scores._replace(more={**scores.more, **metrics})
