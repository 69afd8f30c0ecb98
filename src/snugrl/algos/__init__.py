"""Private: one file per algorithm, and the maths that they share."""

from __future__ import annotations

from snugrl.algos.algorithm import Algorithm
from snugrl.algos.dqn import Dqn
from snugrl.algos.impala import Impala
from snugrl.algos.mixing import Mixing
from snugrl.algos.policy_gradient import PolicyGradient
from snugrl.algos.r2d2 import R2d2
from snugrl.algos.sac import Sac
from snugrl.algos.td3 import Td3
from snugrl.algos.team_policy import TeamPolicy
from snugrl.config.algorithms import (
    DqnSettings,
    ImpalaSettings,
    MixingSettings,
    PolicyGradientSettings,
    R2d2Settings,
    SacSettings,
    Td3Settings,
    TeamPolicySettings,
)
from snugrl.config.resolve import changed
from snugrl.config.settings import Settings
from snugrl.envs.spec import Spec
from snugrl.errors import InputError

_UNLIMITED_WINDOW = 100


def settled(settings: Settings, spec: Spec) -> Settings:
    """With what only the env can tell filled in. Refuses an algorithm that is not for this kind of env."""
    algo, for_teams = settings.algo, isinstance(settings.algo, MixingSettings | TeamPolicySettings)
    if spec.team and not for_teams:
        raise InputError(
            f"{algo.name} trains one agent, and {settings.env} has a team of {len(spec.team.agents)}. "
            f"Use {'ippo or mappo' if spec.actions.continuous else 'ippo, mappo, iql, vdn, qmix or shaq'}."
        )
    if for_teams and not spec.team:
        raise InputError(
            f"{algo.name} trains a team, and {settings.env} has one agent. "
            f"Use {'ppo or sac' if spec.actions.continuous else 'ppo or dqn'}, or a JaxMARL or PettingZoo parallel env."
        )
    if isinstance(algo, MixingSettings) and algo.sequence_length is None:
        length = spec.max_steps or _UNLIMITED_WINDOW
        try:
            return changed(settings, {"algo.sequence_length": length})
        except InputError as error:
            shorter = f"A window is an episode of up to {length:,} steps. algo.sequence_length=N makes it shorter."
            raise InputError(f"{error}\n{shorter}") from None
    return settings


def build_algorithm(settings: Settings, spec: Spec) -> Algorithm:
    settings = settled(settings, spec)
    match settings.algo:
        case TeamPolicySettings():
            return TeamPolicy(settings.algo, settings.net, settings.envs, spec)
        case MixingSettings():
            return Mixing(settings.algo, settings.net, spec)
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
