"""Decides whether a run uses hindsight replay."""

from __future__ import annotations

from snugrl.config.settings import Settings
from snugrl.envs.goals import has_goal_keys
from snugrl.errors import InputError
from snugrl.resources.probe import Probe
from snugrl.runs.plan import Adjustment


def resolve_hindsight(settings: Settings, probe: Probe) -> tuple[Settings, list[Adjustment]]:
    """The settings with `replay.her=auto` decided, and for an env with goals the reason."""
    replay = settings.replay
    if not replay or replay.her is False or not settings.algo.abilities.takes_data:
        return settings, []
    problem = probe.goals.problem if probe.goals else "it has no compute_reward(achieved_goal, desired_goal, info)"
    if not has_goal_keys(probe.spec):
        problem = "it is no env of one agent whose observation has the keys achieved_goal and desired_goal"
    elif probe.jax_env:
        problem = "it is a JAX env, and goals are relabelled on the host"
    if replay.her and problem:
        message = (
            f"replay.her: the goals of {settings.env} cannot be relabelled, since {problem}.\nMend that, or drop it."
        )
        raise InputError(message, code="not_a_goal_env")
    if replay.her or not has_goal_keys(probe.spec):
        return settings, []
    why = f"the env has goals, but {problem}" if problem else "the env has goals and compute_reward"
    decided = settings.model_copy(update={"replay": replay.model_copy(update={"her": not problem})})
    return decided, [Adjustment(key="replay.her", value=str(not problem).lower(), why=why)]
