"""MASAC's hyperparameters and abilities."""

from __future__ import annotations

from snugrl.algorithms.sac.settings import SACSettings
from snugrl.config.algorithms import Abilities


class MASACSettings(SACSettings):
    """The hyperparameters of `masac`. One sample of a minibatch holds all of an env's agents."""

    abilities = Abilities(off_policy=True, multi_agent=True, recurrence="never", actions="continuous")

    team_reward: bool = False
    """Every agent learns from the mean of its team's rewards, in place of its own."""

    @property
    def learns_one_return(self) -> bool:
        return self.team_reward

    @property
    def learns_jointly(self) -> bool:
        return True
