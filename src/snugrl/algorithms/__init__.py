"""The built-in algorithms as classes, to be subclassed. Each has a folder here, and naming one imports JAX."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugrl.algorithms.bc.bc import BC as BC
    from snugrl.algorithms.dqn.dqn import DQN as DQN
    from snugrl.algorithms.dqn.dqn import Rainbow as Rainbow
    from snugrl.algorithms.dreamer.dreamer import Dreamer as Dreamer
    from snugrl.algorithms.impala.impala import IMPALA as IMPALA
    from snugrl.algorithms.ippo.ippo import IPPO as IPPO
    from snugrl.algorithms.mappo.mappo import MAPPO as MAPPO
    from snugrl.algorithms.masac.masac import MASAC as MASAC
    from snugrl.algorithms.offline_iql.offline_iql import OfflineIQL as OfflineIQL
    from snugrl.algorithms.ppo.ppo import A2C as A2C
    from snugrl.algorithms.ppo.ppo import PG as PG
    from snugrl.algorithms.ppo.ppo import PPO as PPO
    from snugrl.algorithms.pqn.pqn import PQN as PQN
    from snugrl.algorithms.qmix.qmix import IQL as IQL
    from snugrl.algorithms.qmix.qmix import QMIX as QMIX
    from snugrl.algorithms.qmix.qmix import SHAQ as SHAQ
    from snugrl.algorithms.qmix.qmix import VDN as VDN
    from snugrl.algorithms.r2d2.r2d2 import R2D2 as R2D2
    from snugrl.algorithms.sac.sac import SAC as SAC
    from snugrl.algorithms.td3.td3 import DDPG as DDPG
    from snugrl.algorithms.td3.td3 import TD3 as TD3
    from snugrl.algorithms.td3bc.td3bc import TD3BC as TD3BC
    from snugrl.algorithms.tqc.tqc import TQC as TQC
    from snugrl.algorithms.transfqmix.transfqmix import TransfQMIX as TransfQMIX


def __getattr__(name: str) -> Any:
    if name == "__all__" or name[0].isupper():
        registry = importlib.import_module("snugrl.algorithms.registry")
        if name == "__all__":
            return list(registry.CLASS_NAMES)
        if name in registry.CLASS_NAMES:
            return registry.algorithm_class(registry.CLASS_NAMES[name])
    raise AttributeError(f"module 'snugrl.algorithms' has no attribute {name!r}")
