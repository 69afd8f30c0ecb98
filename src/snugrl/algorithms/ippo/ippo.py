"""IPPO (de Witt et al. 2020). The loss is PPO's, in ppo/ppo.py."""

from snugrl.algorithms.ippo.settings import IPPOSettings
from snugrl.algorithms.mappo.mappo import MAPPO


class IPPO(MAPPO):
    """Independent PPO: MAPPO with a critic that sees only the agent's own observation."""

    Settings = IPPOSettings
