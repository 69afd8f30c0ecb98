"""MAPPO's hyperparameters and abilities."""

from __future__ import annotations

from snugrl.algorithms.ppo.settings import PPOSettings
from snugrl.config.algorithms import Abilities, NetSettings


class MAPPOSettings(PPOSettings):
    """The hyperparameters of `mappo` and `ippo`. One sample of a minibatch holds all of an env's agents."""

    abilities = Abilities(multi_agent=True)

    team_reward: bool = False
    """Every agent learns from the mean of all agents' rewards, in place of its own."""

    @property
    def learns_one_return(self) -> bool:
        return self.team_reward

    @property
    def critic_sees_state(self) -> bool:
        return True

    def check_network(self, net: NetSettings) -> None:
        if self.critic_sees_state and net.shared:
            raise ValueError("net.shared: mappo's critic sees the global state, which its actor may not. Use false.")
        super().check_network(net)
