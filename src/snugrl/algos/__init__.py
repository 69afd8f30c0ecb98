"""Private: one file per algorithm, and the maths that they share."""

from __future__ import annotations

from snugrl.algos.algorithm import Algorithm
from snugrl.algos.dqn import Dqn
from snugrl.algos.impala import Impala
from snugrl.algos.policy_gradient import PolicyGradient
from snugrl.algos.r2d2 import R2d2
from snugrl.algos.sac import Sac
from snugrl.algos.td3 import Td3
from snugrl.config.algorithms import (
    DqnSettings,
    ImpalaSettings,
    PolicyGradientSettings,
    R2d2Settings,
    SacSettings,
    Td3Settings,
)
from snugrl.config.settings import Settings


def build_algorithm(settings: Settings) -> Algorithm:
    match settings.algo:
        case PolicyGradientSettings():
            return PolicyGradient(settings.algo, settings.net, settings.envs)
        case ImpalaSettings():
            return Impala(settings.algo, settings.net, settings.envs)
        case DqnSettings():
            return Dqn(settings.algo, settings.net)
        case R2d2Settings():
            return R2d2(settings.algo, settings.net)
        case Td3Settings():
            return Td3(settings.algo, settings.net)
        case SacSettings():
            return Sac(settings.algo, settings.net)
    raise AssertionError(settings.algo.name)
