"""Compiles all that a run will call. The planner reads the figures, and training reuses the programs."""

from __future__ import annotations

from pathlib import Path

from snugrl.envs.vector.base import VectorEnv
from snugrl.envs.vector.jax_vector import JaxVectorEnv
from snugrl.envs.vector.native import NativeVectorEnv
from snugrl.envs.vector.workers import WorkerVectorEnv
from snugrl.replay.host_store import HostStore
from snugrl.replay.storage_modes import StorageMode
from snugrl.training.actor_loop import ActorLoop
from snugrl.training.evaluation import Evaluator
from snugrl.training.fused_loop import FusedLoop, FusedPrograms
from snugrl.training.host_loop import HostLoop, HostPrograms
from snugrl.training.loop import Loop
from snugrl.training.row_queue import RowQueue
from snugrl.training.train_spec import TrainSpec


class Programs:
    """A run's compiled functions, for training and for evaluation."""

    def __init__(self, train_spec: TrainSpec, vmap_width: int = 1) -> None:
        """With more `vmap_width`, the fused loop is vmapped over that many seeds."""
        self.train_spec, self.vmap_width = train_spec, vmap_width
        self.storage_mode = StorageMode()
        """Of a replay buffer on the host. All share their programs, so the planner sets it once it has measured."""
        settings, env, algorithm = train_spec.settings, train_spec.jax_env, train_spec.algorithm
        self.training = FusedPrograms(train_spec, vmap_width) if train_spec.fused else HostPrograms(train_spec)
        self._jax_envs = JaxVectorEnv(env, settings.envs) if env and not train_spec.fused else None
        self.evaluator = None
        if settings.eval.episodes:
            self.evaluator = Evaluator(
                settings, train_spec.eval_env, algorithm, train_spec.weights, trained=train_spec.spec
            )
        self.working_bytes = self.training.working_bytes + (self._jax_envs.working_bytes if self._jax_envs else 0)

    def loop(self, seed: int, envs: VectorEnv | None = None, folder: Path = Path()) -> Loop:
        """A loop for one seed. `envs` are given unless they are JAX's. A replay buffer spills into `folder`."""
        if isinstance(self.training, FusedPrograms):
            return FusedLoop(self.train_spec, self.training, seed)
        envs = envs or self._jax_envs
        assert envs is not None
        if isinstance(envs, WorkerVectorEnv) and self.train_spec.settings.has_actors:
            return ActorLoop(self.train_spec, self.training, envs, seed)
        if isinstance(envs, NativeVectorEnv) and envs.resets_at_once:
            envs = RowQueue(envs, self.train_spec, self.training.act.run)
        store = (
            HostStore(self.train_spec.layout, self.storage_mode, folder) if self.train_spec.settings.replay else None
        )
        return HostLoop(self.train_spec, self.training, envs, seed, store)
