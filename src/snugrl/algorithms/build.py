"""Builds the algorithm that a run's settings name, after checking its abilities against the env."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from snugrl.algorithms.base import Algorithm
from snugrl.algorithms.custom import typed_settings, wrap_custom
from snugrl.algorithms.registry import ALGORITHMS, algorithm_class
from snugrl.config.fields import dump_group
from snugrl.config.keys import flatten
from snugrl.config.references import UserCode
from snugrl.config.schedules import Schedule
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.envs.spaces import describe
from snugrl.envs.spec import Spec
from snugrl.envs.user_code import load_class
from snugrl.errors import InputError
from snugrl.networks.encoders import LoadedEncoder, with_net_settings

_MAX_JOINT_ACTIONS = 65_536


class AlgorithmFactory:
    """Builds the algorithm for `spec`. It loads whatever classes of the user's the settings name."""

    def __init__(self, settings: Settings, spec: Spec, code: UserCode | None) -> None:
        settings, load = resolve_for_env(settings, spec), partial(load_class, code=code or UserCode())
        algo, self._net, self._envs = settings.algo, settings.net.model_copy(), settings.envs
        self._net._normalized = algo.normalize_obs
        self._spec = with_net_settings(spec, self._net)
        if self._net.encoder:
            self._net._loaded_encoder = LoadedEncoder(load(self._net.encoder), spec.team is not None)
        self.is_custom = algo.name not in ALGORITHMS
        self._class = load(algo.name) if self.is_custom else algorithm_class(algo.name)
        if self.is_custom:
            algo = typed_settings(
                self._class, flatten({"algo": dump_group(algo) | {"name": algo.built_in or algo.name}})
            )
        self.settings = algo.load_code(load)
        """Those under `algo.`, in the algorithm's own class of settings."""

    def build(self, floats: Mapping[str, Any] | None = None) -> Algorithm:
        """With `floats`, which may be traced, in place of its own. Any other schedule is at its last value."""
        last = {name: float(value) for name, value in self.settings if isinstance(value, Schedule)}
        arguments = self.settings.model_copy(update={**last, **(floats or {})}), self._net, self._spec, self._envs
        # A user's class has the same constructor and methods. The wrapper only checks what they return.
        algorithm: Algorithm = wrap_custom(self._class, *arguments) if self.is_custom else self._class(*arguments)
        return algorithm


def build_algorithm(settings: Settings, spec: Spec, code: UserCode | None) -> Algorithm:
    return AlgorithmFactory(settings, spec, code).build()


def resolve_for_env(settings: Settings, spec: Spec) -> Settings:
    """Refuses an env that the algorithm does not support, and fills in the settings that depend on the env."""
    _check_agents(settings, spec)
    _check_actions(settings, spec)
    if not (defaults := settings.algo.env_defaults(spec.max_steps)):
        return settings
    try:
        return with_changes(settings, defaults)
    except InputError as error:
        hints = (f"On this env {key}=auto is {value:,}. {key}=N makes it smaller." for key, value in defaults.items())
        raise InputError("\n".join([str(error), *hints]), code=error.code) from None


def _check_agents(settings: Settings, spec: Spec) -> None:
    name, abilities, env = settings.algo.name, settings.algo.abilities, settings.env
    single_agent = "ppo or sac" if spec.actions.continuous else "ppo or dqn"
    if spec.players and abilities.multi_agent:
        raise InputError(
            f"{name} trains a team that acts at once, and {env} is played in turns. "
            f"Use {single_agent} for self-play, or give the env's parallel form.",
            code="self_play_unsupported",
        )
    if spec.players and not abilities.self_play:
        message = f"{name}'s actors cannot play the other seats of {env}. Use {single_agent}."
        raise InputError(message, code="self_play_unsupported")
    if spec.players and not settings.selfplay:
        raise InputError(f"{env} is a game. Start the run with selfplay.opponents=auto.", code="needs_self_play")
    if spec.team and not abilities.multi_agent:
        raise InputError(
            f"{name} trains one agent, and {env} has a team of {len(spec.team.agents)}. "
            f"Use {'ippo or mappo' if spec.actions.continuous else 'ippo, mappo, iql, vdn, qmix or shaq'}.",
            code="needs_multi_agent_algorithm",
        )
    if abilities.multi_agent and not spec.team:
        raise InputError(
            f"{name} trains a team, and {env} has one agent. "
            f"Use {single_agent}, or a JaxMARL or PettingZoo parallel env.",
            code="needs_single_agent_algorithm",
        )
    if settings.selfplay and not spec.players:
        message = f"{env} is not a game, so it has no opponents. Leave out the selfplay settings."
        raise InputError(message, code="not_a_game")


def _check_actions(settings: Settings, spec: Spec) -> None:
    name, supported, actions = settings.algo.name, settings.algo.abilities.actions, spec.actions
    too_many = len(actions.choices) > 1 and math.prod(actions.choices) > _MAX_JOINT_ACTIONS
    if supported == "discrete" and (actions.continuous or too_many):
        raise InputError(
            f"{name} has a Q-value for every action, and {describe(spec.action_space)} has too many to list "
            f"(it takes discrete spaces of up to {_MAX_JOINT_ACTIONS:,} combinations). "
            f"Use {'mappo' if spec.team else 'ppo' if actions.choices else 'ppo or sac'}.",
            code="needs_discrete_actions",
        )
    if settings.algo.exploration_correlation and supported != "discrete" and not actions.continuous:
        message = f"algo.noise_correlation needs continuous actions, not {describe(spec.action_space)}. Leave it out."
        raise InputError(message, code="needs_continuous_actions")
    if supported == "continuous" and actions.choices:
        raise InputError(
            f"{name} takes only continuous actions, and these are {describe(spec.action_space)}. "
            f"Use {'ppo' if actions.continuous else 'ppo or dqn'}.",
            code="needs_continuous_actions",
        )
    if supported in ("continuous", "bounded") and not actions.bounded:
        raise InputError(
            f"{name} needs finite bounds on every action, and {describe(spec.action_space)} lacks some. "
            "Give bounds, or use ppo.",
            code="needs_bounded_actions",
        )
