"""Sets self-play up for a run, and for each of its seeds."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import jax

from snugrl.config.references import CURRENT, POOL, UserCode
from snugrl.config.settings import Settings
from snugrl.envs.spec import Spec
from snugrl.envs.vector.base import VectorEnv
from snugrl.runs.folder import RunFolder
from snugrl.training.host_learner import HostPrograms
from snugrl.training.programs import Programs
from snugrl.training.selfplay.evaluation import SelfPlayEvaluator
from snugrl.training.selfplay.exploitability import exploitability_for
from snugrl.training.selfplay.league import League
from snugrl.training.selfplay.matches import Matches
from snugrl.training.selfplay.opponents import Opponents
from snugrl.training.selfplay.players import ActingNetwork
from snugrl.training.selfplay.seat_env import SeatVectorEnv
from snugrl.training.selfplay.snapshots import SnapshotStore


class SelfPlay:
    """A run's fixed opponents and exploitability program, built once, before the plan measures the process."""

    def __init__(
        self, settings: Settings, spec: Spec, opponents: Opponents, path: Path | None, code: UserCode | None = None
    ) -> None:
        """`path` is the run's folder, if it has one."""
        assert settings.selfplay is not None and spec.players is not None
        self._settings, self._spec, self._seats = settings.selfplay, spec, spec.players
        names = [name for name, weight in self._settings.opponents.items() if weight and name not in (CURRENT, POOL)]
        self._fixed = {
            name: opponents.build_from_copy(name, RunFolder(path)) if path else opponents.build(name) for name in names
        }
        self._exploitability = exploitability_for(settings, spec, code) if settings.eval.episodes else None

    def seat_env(self, games: VectorEnv, programs: Programs, seed: int, archive: SnapshotStore) -> SeatVectorEnv:
        assert isinstance(programs.training, HostPrograms)
        act, table = programs.training.act.run, jax.device_put(programs.training.table)
        network = ActingNetwork(lambda *arguments: act(*arguments, table), programs.train_spec.carry, self._seats)
        league = League(self._settings, seed, programs.train_spec.settings.envs, network, self._fixed, archive)
        return SeatVectorEnv(games, self._spec, league, seed)

    def evaluator(
        self, games: VectorEnv, programs: Programs, seed: int, archive: SnapshotStore, stopping: Callable[[], bool]
    ) -> SelfPlayEvaluator:
        assert programs.evaluator is not None
        matches = Matches(games, self._spec, seed, programs.evaluator.limit, stopping)
        return SelfPlayEvaluator(
            programs.evaluator, matches, programs.train_spec.settings.eval.episodes, archive, self._exploitability
        )
