"""Private: one file per algorithm, and the maths that they share."""

from __future__ import annotations

from snugrl.algos.algorithm import Algorithm
from snugrl.algos.dqn import Dqn
from snugrl.algos.policy_gradient import PolicyGradient
from snugrl.config.settings import DqnSettings, Settings


def build_algorithm(settings: Settings) -> Algorithm:
    if isinstance(settings.algo, DqnSettings):
        return Dqn(settings.algo, settings.net)
    return PolicyGradient(settings.algo, settings.net, settings.envs)
