"""Checks an algorithm's abilities against an env, and fills in the settings that depend on the env."""

from __future__ import annotations

import math

from snugrl.algorithms.policies.groups import is_composite
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.envs.spaces import describe
from snugrl.envs.spec import Spec
from snugrl.errors import InputError

_MAX_JOINT_ACTIONS = 65_536


def resolve_for_env(settings: Settings, spec: Spec) -> Settings:
    """Refuses an env that the algorithm does not support, and fills in the settings that depend on the env."""
    _check_agents(settings, spec)
    if not is_composite(settings, spec):  # Otherwise each policy is checked against its own spaces.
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
    if spec.group and settings.data:
        message = f"data holds the episodes of one agent, and {env} has several. Give an env of one agent."
        raise InputError(message, code="dataset_mismatch")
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
    if spec.team and not abilities.trains_teams and not (settings.has_own_policies or spec.team.part_of):
        raise InputError(
            f"{name} trains one agent, and {env} has a team of {len(spec.team.agents)}. "
            f"Use {'ippo, mappo or masac' if spec.actions.continuous else 'ippo, mappo, iql, vdn, qmix, shaq or pqn'}.",
            code="needs_multi_agent_algorithm",
        )
    if abilities.multi_agent and not spec.team:
        raise InputError(
            f"{name} trains a team, and {env} has one agent. "
            f"Use {single_agent}, or a JaxMARL or PettingZoo parallel env.",
            code="needs_single_agent_algorithm",
        )
    if settings.selfplay and not spec.group:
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
        elsewhere = ", or set policies.NAME.algo.noise_correlation" if spec.team and spec.team.part_of else ""
        space = describe(spec.action_space)
        message = f"algo.noise_correlation needs continuous actions, not {space}. Leave it out{elsewhere}."
        raise InputError(message, code="needs_continuous_actions")
    if supported == "continuous" and actions.choices:
        raise InputError(
            f"{name} takes only continuous actions, and these are {describe(spec.action_space)}. "
            f"Use {'mappo' if spec.team else 'ppo' if actions.continuous else 'ppo or dqn'}.",
            code="needs_continuous_actions",
        )
    if supported in ("continuous", "bounded") and not actions.bounded:
        raise InputError(
            f"{name} needs finite bounds on every action, and {describe(spec.action_space)} lacks some. "
            "Give bounds, or use ppo.",
            code="needs_bounded_actions",
        )
