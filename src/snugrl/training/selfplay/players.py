"""A batch of games, and the players that can take its seats: a network, random play, or the user's function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import NDArray

from snugrl.algorithms.common import counters as count
from snugrl.compiling import zero_copy
from snugrl.envs.script import Script
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays
from snugrl.envs.team import Team
from snugrl.envs.vector.base import VectorEnv, step_envs
from snugrl.seeding import derive_seed
from snugrl.system.heartbeat import OPPONENT, Heartbeat
from snugrl.training.host_loop import host_action

EnvIndices = NDArray[np.intp]


class Player(Protocol):
    """Whatever can take a seat in a game."""

    def act(self, games: GameBatch, envs: EnvIndices) -> Arrays:
        """An action for the mover in each of `envs`."""


class GameBatch:
    """A vector env of games, in which each move is asked of the player in that seat."""

    def __init__(self, vector_env: VectorEnv, spec: Spec, seed: int) -> None:
        assert spec.players is not None
        self.vector_env, self.current, self.seed = vector_env, vector_env.current, seed
        envs = len(self.current.last)
        self.rounds = 0
        """Calls of `play` so far."""
        self.moved = np.zeros((envs, len(spec.players.agents)), bool)
        """The seats that have moved in each env's game. The caller clears it for a new game."""
        self._action, zeros = spec.zero_action(envs), spec.zero_step(envs)
        self._first = zeros.first
        self.step: Any = zero_copy(zeros._replace(obs=self.current.obs, legal=self.current.legal, seat=None))
        """As a network takes it: `first` marks the mover's own first turn, and it tells of no reward."""

    def play(self, envs: EnvIndices, players: Iterable[tuple[Player, EnvIndices]]) -> Sequence[int]:
        """A move in each of `envs`, or a new game where one has ended. Returns the envs whose games were lost."""
        movers = self.current.mover[envs]
        self._first[envs] = ~self.moved[envs, movers]
        began = perf_counter()
        for player, own in players:
            for name, actions in player.act(self, own).items():
                self._action[name][own] = actions
        self.moved[envs, movers] = True
        self.rounds += 1
        self.vector_env.seconds["inference"] = self.vector_env.seconds.get("inference", 0.0) + perf_counter() - began
        return step_envs(self.vector_env, self._action, envs.tolist())

    def awaiting(self, envs: EnvIndices) -> EnvIndices:
        """Those of `envs` in which somebody has to choose."""
        return np.compress(~self.current.last[envs] & (self.current.mover[envs] >= 0), envs)


class ActingNetwork:
    """A compiled `act`, and the hidden state of every seat that it plays. All weights of one shape can share it."""

    def __init__(self, act: Callable[..., Any], carry: Any, players: Team) -> None:
        """`carry` may be only its shapes."""
        shapes, self._structure = jax.tree.flatten(carry)
        self._act, self._by_seat = act, players.by_seat
        self.hidden_states = [np.zeros((len(players.agents), *shape.shape), shape.dtype) for shape in shapes]
        self.counts = count.inference_counts(0)
        self._words = zero_copy(count.as_words(self.counts))

    def act(self, weights: list[Any], games: GameBatch, envs: EnvIndices) -> Arrays:
        """It acts on the whole batch, so that no game's move depends on which others wait."""
        self.counts[count.TICKS], self.counts[count.ACT] = games.rounds, games.seed
        movers = games.current.mover
        own_states = [each[movers, np.arange(len(movers))] for each in self.hidden_states]
        carry = jax.tree.unflatten(self._structure, own_states)
        step = games.step._replace(seat=movers) if self._by_seat else games.step
        next_carry, action, *_ = self._act(weights, carry, step, self._words)
        for hidden_state, leaf in zip(self.hidden_states, jax.tree.leaves(next_carry), strict=True):
            hidden_state[movers[envs], envs] = np.asarray(leaf)[envs]
        actions = host_action(action, games.rounds, "the opponents' play")
        return {name: array[envs] for name, array in actions.items()}


class NetworkPlayer(NamedTuple):
    """A policy network with one set of weights."""

    network: ActingNetwork
    weights: list[Any]

    def act(self, games: GameBatch, envs: EnvIndices) -> Arrays:
        return self.network.act(self.weights, games, envs)


class RandomPlayer(NamedTuple):
    """A player of uniformly random legal actions."""

    spec: Spec

    def act(self, games: GameBatch, envs: EnvIndices) -> Arrays:
        rng, legal = np.random.default_rng([games.seed, games.rounds]), games.current.legal
        return self.spec.actions.random(rng, len(envs), None if legal is None else legal[envs])


class ScriptedPlayer:
    """The user's `(obs, mask) -> action`, which gets what a loaded policy would."""

    def __init__(self, script: Script, spec: Spec, beat: Heartbeat) -> None:
        self._script, self._spec, self._beat = script, spec, beat

    def act(self, games: GameBatch, envs: EnvIndices) -> Arrays:
        action, current = self._spec.zero_action(len(envs)), games.current
        for row, env in enumerate(envs.tolist()):
            obs, legal = jax.tree.map(itemgetter(env), (current.obs, current.legal))
            self._beat.enter(OPPONENT, env)
            try:
                seed = derive_seed(games.seed, "opponent act", games.rounds, env)
                chosen = self._script.act(current.mover[env], obs, legal, seed)
            finally:
                self._beat.leave()
            for name, values in chosen.items():
                action[name][row, : len(values)] = values
        return action
