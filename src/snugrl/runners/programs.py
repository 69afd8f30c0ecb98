"""Compiles all that a run will call. The planner reads the figures, and training reuses the programs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from snugrl.pools.jax_pool import JaxPool
from snugrl.pools.pool import Pool
from snugrl.pools.workers import WorkerPool
from snugrl.replay.forms import Form
from snugrl.replay.host_store import HostStore
from snugrl.runners.actor_loop import ActorLoop
from snugrl.runners.blueprint import Blueprint
from snugrl.runners.evaluation import Evaluator
from snugrl.runners.fused import FusedLoop, FusedPrograms
from snugrl.runners.host import HostLoop, HostPrograms
from snugrl.runners.loop import Loop
from snugrl.runners.waves import LoneWave, ThreadedWave, VmappedWave, Wave


class Programs:
    def __init__(self, blueprint: Blueprint, lanes: int = 1) -> None:
        """With more `lanes`, the fused loop is vmapped over that many seeds."""
        self.blueprint, self.lanes = blueprint, lanes
        self.form = Form()
        """Of a replay on the host. The programs are the same for all, so the planner sets it once it has measured."""
        settings, env, algorithm = blueprint.settings, blueprint.jax_env, blueprint.algorithm
        self.training = FusedPrograms(blueprint, lanes) if blueprint.fused else HostPrograms(blueprint)
        self._pool = JaxPool(env, settings.envs) if env and not blueprint.fused else None
        self.evaluator = None
        if settings.eval.episodes:
            self.evaluator = Evaluator(settings, blueprint.spec, env, algorithm, blueprint.weights)
        self.working_bytes = self.training.working_bytes + (self._pool.working_bytes if self._pool else 0)

    def wave(self, seeds: Sequence[int], pool: Pool | None = None, folder: Path = Path()) -> Wave:
        """Only the fused loop takes more than one seed."""
        if isinstance(self.training, FusedPrograms) and self.lanes > 1:
            return VmappedWave(self.blueprint, self.training, seeds, self.lanes)
        if isinstance(self.training, FusedPrograms) and len(seeds) > 1:
            return ThreadedWave(self.blueprint, self.training, seeds)
        (seed,) = seeds
        return LoneWave(self.loop(seed, pool, folder))

    def loop(self, seed: int, pool: Pool | None = None, folder: Path = Path()) -> Loop:
        """A loop for one seed. `pool` holds the envs, if they are host envs. A replay spills into `folder`."""
        if isinstance(self.training, FusedPrograms):
            return FusedLoop(self.blueprint, self.training, seed)
        pool = pool or self._pool
        assert pool is not None
        if isinstance(pool, WorkerPool) and self.blueprint.settings.has_actors:
            return ActorLoop(self.blueprint, self.training, pool, seed)
        store = HostStore(self.blueprint.layout, self.form, folder) if self.blueprint.settings.replay else None
        return HostLoop(self.blueprint, self.training, pool, seed, store)
