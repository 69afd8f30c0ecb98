"""IPPO's hyperparameters and abilities."""

from snugrl.algorithms.mappo.settings import MAPPOSettings


class IPPOSettings(MAPPOSettings):
    """MAPPO's hyperparameters, with a critic that sees only the agent's own observation."""

    @property
    def critic_sees_state(self) -> bool:
        return False
