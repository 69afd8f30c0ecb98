"""Compiles all that a run will call. The planner reads the figures, and training reuses the programs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from snugrl.envs.goals import GoalFunctions
from snugrl.envs.vector.base import VectorEnv
from snugrl.envs.vector.jax_vector import JaxVectorEnv
from snugrl.envs.vector.native import NativeVectorEnv
from snugrl.envs.vector.workers import WorkerVectorEnv
from snugrl.learners import ONE_LEARNER, Learners
from snugrl.replay.dataset_store import DatasetStore
from snugrl.replay.host_store import HostStore
from snugrl.replay.storage_modes import StorageMode
from snugrl.training.actor_loop import ActorLoop
from snugrl.training.evaluation import Evaluator
from snugrl.training.fused_loop import FusedLoop, FusedPrograms
from snugrl.training.host_learner import HostPrograms
from snugrl.training.host_loop import HostLoop
from snugrl.training.loop import Loop
from snugrl.training.offline_loop import OfflineLoop
from snugrl.training.row_queue import RowQueue
from snugrl.training.train_spec import TrainSpec


class HostParts(NamedTuple):
    """What a loop with a buffer on the host needs besides its envs."""

    folder: Path = Path()
    """Where buffers spill to."""
    goals: GoalFunctions | None = None
    """For hindsight replay."""
    pulse: Callable[[], None] = lambda: None
    """Shows that the trainer is alive while it loads a dataset."""


class Programs:
    """A run's compiled functions, for training and for evaluation."""

    def __init__(self, train_spec: TrainSpec, vmap_width: int = 1, learners: Learners = ONE_LEARNER) -> None:
        """With more `vmap_width`, the fused loop is vmapped over that many seeds."""
        self.train_spec, self.vmap_width = train_spec, vmap_width
        self.storage_mode = StorageMode()
        """Of a replay buffer on the host. All share their programs, so the planner sets it once it has measured."""
        settings, env, algorithm = train_spec.settings, train_spec.jax_env, train_spec.algorithm
        self.training = (
            FusedPrograms(train_spec, vmap_width, learners) if train_spec.fused else HostPrograms(train_spec, learners)
        )
        self._jax_envs = (
            JaxVectorEnv(env, settings.envs) if env and not (train_spec.fused or train_spec.offline) else None
        )
        self.evaluator = None
        if settings.eval.episodes:
            self.evaluator = Evaluator(
                settings, train_spec.eval_env, algorithm, train_spec.weights, trained=train_spec.spec
            )
        self.working_bytes = self.training.working_bytes + (self._jax_envs.working_bytes if self._jax_envs else 0)

    def loop(self, seed: int, envs: VectorEnv | None = None, host: HostParts | None = None) -> Loop:
        """A loop for one seed. `envs` are given unless they are JAX's, or it is offline."""
        if isinstance(self.training, FusedPrograms):
            return FusedLoop(self.train_spec, self.training, seed)
        train_spec, host, data = self.train_spec, host or HostParts(), None
        if dataset := train_spec.dataset:
            mode, held_out = self._mode_for(dataset.rows), train_spec.settings.algo.held_out_share
            data = DatasetStore(dataset, train_spec.spec, train_spec.layout, mode, host.folder, held_out, host.pulse)
        if data and train_spec.offline:
            return OfflineLoop(train_spec, self.training, seed, data)
        envs = envs or self._jax_envs
        assert envs is not None
        if isinstance(envs, WorkerVectorEnv) and self.train_spec.settings.has_actors:
            return ActorLoop(self.train_spec, self.training, envs, seed)
        if isinstance(envs, NativeVectorEnv) and envs.resets_at_once:
            envs = RowQueue(envs, self.train_spec, self.training.act.run)
        layout = train_spec.layout
        store = HostStore(layout, self._mode_for(layout.rows), host.folder) if train_spec.settings.replay else None
        return HostLoop(train_spec, self.training, envs, seed, store, data, host.goals)

    def _mode_for(self, rows: int) -> StorageMode:
        """A replay buffer and a dataset share the memory for chunks by their sizes."""
        mode, total = self.storage_mode, self.train_spec.stored_layout.rows
        return mode if mode.cap_bytes is None else replace(mode, cap_bytes=mode.cap_bytes * rows // total)
