"""Private: one file per algorithm, and the maths that they share."""

from __future__ import annotations

from importlib import import_module

from snugrl.algos.algorithm import Algorithm
from snugrl.algos.dqn import Dqn
from snugrl.algos.impala import Impala
from snugrl.algos.mixing import Mixing
from snugrl.algos.own import adopted, typed_settings
from snugrl.algos.policy_gradient import PolicyGradient
from snugrl.algos.r2d2 import R2d2
from snugrl.algos.sac import Sac
from snugrl.algos.td3 import Td3
from snugrl.algos.team_policy import TeamPolicy
from snugrl.config.algorithms import (
    DqnSettings,
    DreamerSettings,
    ImpalaSettings,
    MixingSettings,
    OwnSettings,
    PolicyGradientSettings,
    R2d2Settings,
    SacSettings,
    Td3Settings,
    TeamPolicySettings,
)
from snugrl.config.keys import flatten
from snugrl.config.references import UserCode
from snugrl.config.resolve import changed
from snugrl.config.settings import Settings
from snugrl.envs.spec import Spec
from snugrl.envs.user_code import load_class
from snugrl.errors import InputError
from snugrl.nets.encoders import LoadedEncoder

_UNLIMITED_WINDOW = 100


def settled(settings: Settings, spec: Spec) -> Settings:
    """With what only the env can tell filled in. Refuses an algorithm that is not for this kind of env."""
    algo, for_teams = settings.algo, settings.trains_team
    if spec.players:
        _require_self_play(settings, spec)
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
    if settings.selfplay and not spec.players:
        raise InputError(f"{settings.env} is not a game, so it has no opponents. Leave out the selfplay settings.")
    if isinstance(algo, MixingSettings) and algo.sequence_length is None:
        length = spec.max_steps or _UNLIMITED_WINDOW
        try:
            return changed(settings, {"algo.sequence_length": length})
        except InputError as error:
            shorter = f"A window is an episode of up to {length:,} steps. algo.sequence_length=N makes it shorter."
            raise InputError(f"{error}\n{shorter}") from None
    return settings


def _require_self_play(settings: Settings, spec: Spec) -> None:
    name, others = settings.algo.name, "ppo or sac" if spec.actions.continuous else "ppo or dqn"
    if settings.trains_team:
        raise InputError(
            f"{name} trains a team that acts at once, and {settings.env} is played in turns. "
            f"Use {others} for self-play, or give the env's parallel form."
        )
    if settings.has_actors:
        raise InputError(f"{name}'s actors cannot play the other seats of {settings.env}. Use {others}.")
    if settings.selfplay is None:
        # The parent knows an env only by its name, and tries again with a game's defaults.
        message = f"{settings.env} is a game. Start the run with selfplay.opponents=auto."
        raise InputError(message, details={"game": True})


def build_algorithm(settings: Settings, spec: Spec, code: UserCode | None) -> Algorithm:
    """Loads whatever code the settings name."""
    settings, code = settled(settings, spec), code or UserCode()
    algo, net, envs = settings.algo, settings.net.model_copy(), settings.envs
    if net.encoder:
        net._loaded_encoder = LoadedEncoder(load_class(net.encoder, code), spec.team is not None)
    match algo:
        case OwnSettings():
            own = load_class(algo.name, code)
            return adopted(own, typed_settings(own, flatten({"algo": algo.model_dump()})), net, spec, envs)
        case DreamerSettings():
            # It is written as a user's algorithm would be, and comes in by the same door.
            return adopted(import_module("snugrl.dreamer.agent").Dreamer, algo, net, spec, envs)
        case TeamPolicySettings():
            return TeamPolicy(algo, net, envs, spec)
        case MixingSettings():
            return Mixing(algo, net, spec, load_class(algo.mixer, code) if ":" in algo.mixer else None)
        case PolicyGradientSettings():
            return PolicyGradient(algo, net, envs)
        case ImpalaSettings():
            return Impala(algo, net, envs)
        case DqnSettings():
            return Dqn(algo, net)
        case R2d2Settings():
            return R2d2(algo, net)
        case Td3Settings():
            return Td3(algo, net)
        case SacSettings():
            return Sac(algo, net)
    raise AssertionError(algo.name)
