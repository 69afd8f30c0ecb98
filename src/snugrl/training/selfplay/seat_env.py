"""Turns a batch of games into a single-agent vector env."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Episode, add_prefix, step_columns, strip_prefix
from snugrl.envs.vector.base import VectorEnv
from snugrl.envs.vector.journal import EnvCall
from snugrl.errors import InputError
from snugrl.seeding import Role, derive_seed
from snugrl.training.selfplay.league import League
from snugrl.training.selfplay.players import EnvIndices, GameBatch

MAX_MOVES = 100_000
"""Between two turns of the learner."""


class SeatVectorEnv:
    """A VectorEnv whose every step is a move of the learner's seat. Its opponents move in between."""

    def __init__(self, games: VectorEnv, spec: Spec, league: League, seed: int) -> None:
        self._games, self.league = games, league
        self._batch = GameBatch(games, spec, derive_seed(seed, "opponent act"))
        envs = len(games.current.last)
        self.current = spec.zero_step(envs)
        self.steps = self._ticks = 0
        self.finished: list[Episode] = []
        self.seconds: dict[str, float] = games.seconds
        self._all_envs, self._lengths = np.arange(envs), np.zeros(envs, np.int64)
        self._started = np.zeros(envs, bool)
        """The envs in whose current game the learner has had an observation."""

    def start(self, seed: int, role: Role, episode: int = 0) -> None:
        self.league.maybe_snapshot(0, 0)
        self._games.start(seed, role, episode)
        self._play_opponents(())

    def step_async(self, action: Arrays, active: Sequence[int] | None = None) -> None:
        self.league.maybe_snapshot(self.steps, self._ticks)
        self._games.step_async(action)

    def step_wait(self) -> Sequence[int]:
        self._started, self._ticks = ~self.current.last, self._ticks + 1
        moved = self._started.copy()
        self._lengths += moved
        ended = self._play_opponents(self._games.step_wait())
        self.steps += int(np.count_nonzero(self._started))
        self.finished += [episode._replace(step=self.steps) for episode in ended]
        return np.flatnonzero(moved & ~self._started).tolist()

    def returns(self) -> Sequence[float]:
        return self._games.returns()

    def call(self, call: EnvCall) -> list[Any]:
        return self._games.call(call)

    def snapshot(self) -> Arrays:
        counts = np.array([self.steps, self._ticks, self._batch.rounds])
        parts = add_prefix("games", self._games.snapshot()) | add_prefix("league", self.league.snapshot())
        return parts | self._columns() | {"counts": counts}

    def restore(self, seed: int, saved: Arrays) -> list[int]:
        self.steps, self._ticks, self._batch.rounds = saved["counts"].tolist()
        for name, column in self._columns().items():
            column[...] = saved[name]
        self.league.restore(strip_prefix("league", saved))
        lost = self._games.restore(seed, strip_prefix("games", saved))
        self.current.last[lost] = True
        return lost

    def _columns(self) -> Arrays:
        return add_prefix("step", step_columns(self.current)) | {"lengths": self._lengths, "moved": self._batch.moved}

    def _play_opponents(self, lost: Sequence[int]) -> list[Episode]:
        """Plays on until each env is at the learner's turn, or at the end of a game in which it has had one."""
        batch, league, current, envs = self._batch, self.league, self._batch.current, self._all_envs
        reward, ended = np.zeros(len(envs)), []
        for _ in range(MAX_MOVES):
            self._started[list(lost)] = False
            reward[envs] += current.reward[envs]
            for episode in self._games.finished:
                league.record(episode)
                ended.append(episode._replace(length=int(self._lengths[episode.env])))
            self._games.finished.clear()
            self._start_games(envs[current.first[envs]])
            envs = np.flatnonzero(np.where(current.last, ~self._started, current.mover != current.seat))
            if not len(envs):
                self._write_step(reward)
                return ended
            lost = batch.play(envs, league.players(batch.awaiting(envs)))
        raise InputError(
            f"Env {envs[0]} has made {MAX_MOVES:,} moves without a turn for the learner. "
            "Give every seat its turns, and end games that do not end by themselves.",
            code="endless_game",
        )

    def _start_games(self, envs: EnvIndices) -> None:
        self._batch.moved[envs], self._lengths[envs] = False, 0
        for env in envs.tolist():
            self.league.assign_opponent(env)

    def _write_step(self, reward: np.ndarray) -> None:
        step, current = self.current, self._batch.current
        # A final row keeps the learner's last view where the game gives it none: another seat's is not for it to see.
        own = np.flatnonzero(current.mover == current.seat)
        for name, column in step.obs.items():
            column[own] = current.obs[name][own]
        step.reward[:] = np.where(self._started, reward, 0.0)
        step.first[:], step.last[:], step.terminal[:] = ~self._started, current.last, current.terminal
        if step.seat is not None:
            step.seat[:] = current.seat
        if step.legal is not None:
            step.legal[own] = current.legal[own]
            step.legal[current.terminal] = True
