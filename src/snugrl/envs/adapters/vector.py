"""Any `gymnasium.vector.VectorEnv`."""

from __future__ import annotations

from typing import Any

from snugrl.envs.adapter import Adapter
from snugrl.envs.host_vector import HostVector, is_vector_env


class VectorAdapter(Adapter):
    """The adapter for vector env objects. An id that has no single form is built by GymnasiumAdapter."""

    def takes(self, env: Any) -> bool:
        return is_vector_env(env)

    def adapt(self, env: Any, params: Any, trains_team: bool | None) -> HostVector:
        return HostVector(env)
