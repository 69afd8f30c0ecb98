"""Goal envs: their own `compute_reward` and `compute_terminated`, and whether those can relabel transitions."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from snugrl.envs.host_env import HostEnv, wrapper_attr, wrapper_chain
from snugrl.envs.host_vector import HostVector
from snugrl.envs.lazy import gymnasium
from snugrl.envs.spec import Spec
from snugrl.envs.tracebacks import user_errors
from snugrl.envs.vector.base import VectorEnv, step_envs
from snugrl.errors import InputError

ACHIEVED, DESIRED = "obs.achieved_goal", "obs.desired_goal"
_TRIAL_STEPS = 50
_TOLERATED = 0.1
"""The share of rewards that may hold something more, such as a penalty for a crash. Relabelling keeps that."""


class GoalFacts(NamedTuple):
    """What a short trial has shown of a goal env."""

    problem: str | None = None
    """Why its transitions cannot be relabelled."""
    batched: tuple[str, ...] = ()
    """Those of its two methods that take a batch."""
    success_reward: float | None = None
    """The reward at the goal, if that tells a success from all else."""


def has_goal_keys(spec: Spec) -> bool:
    space = spec.observation_space
    return not spec.group and isinstance(space, dict) and {"achieved_goal", "desired_goal"} <= space.keys()


def is_goal_env(env: HostEnv, spec: Spec) -> bool:
    return has_goal_keys(spec) and callable(wrapper_attr(_layers(env)[0], "compute_reward"))


def same_rewards(computed: Any, stored: Any) -> Any:
    """Up to the rounding of goals to float32."""
    return np.abs(computed - stored) <= 1e-5 + 1e-3 * np.abs(stored)


class GoalFunctions:
    """An env's two methods, over batches of goals as a Step holds them. They get an empty `info`."""

    def __init__(self, env: HostEnv, spec: Spec, facts: GoalFacts) -> None:
        self._env, self._spec, self.facts = _layers(env)[0], spec, facts
        self.has_terminations = callable(wrapper_attr(self._env, "compute_terminated"))

    def reward(self, achieved: Any, desired: Any) -> Any:
        rewards = self._call("compute_reward", achieved, desired).astype(np.float32)
        if not np.isfinite(rewards).all():
            raise InputError("The env's compute_reward returned NaN or infinity.", code="invalid_reward")
        return rewards

    def terminated(self, achieved: Any, desired: Any) -> Any:
        return self._call("compute_terminated", achieved, desired).astype(bool)

    def _call(self, name: str, achieved: Any, desired: Any) -> Any:
        method, count = wrapper_attr(self._env, name), len(achieved)
        goals = achieved.astype(self._spec.obs[ACHIEVED].dtype), desired.astype(self._spec.obs[DESIRED].dtype)
        with user_errors(f"The env's {name}, given an empty info,", "user_code_failed"):
            if count and name in self.facts.batched:
                return np.reshape(method(*goals, np.full(count, {})), count)
            rows = (each if each.ndim > 1 else each.tolist() for each in goals)
            return np.array([method(*pair, {}) for pair in zip(*rows, strict=True)]).reshape(count)


def examine_goals(env: HostEnv, envs: VectorEnv, spec: Spec) -> GoalFacts | None:
    """Plays the first of `envs` at random, and compares its rewards with those computed. None if it is no goal env."""
    if not is_goal_env(env, spec):
        return None
    if not {ACHIEVED, DESIRED} <= spec.obs.keys() or spec.obs[ACHIEVED].shape != spec.obs[DESIRED].shape:
        return GoalFacts("achieved_goal and desired_goal are not two arrays of one shape")
    for layer in _layers(env):
        if "compute_reward" in dir(type(layer)):
            break
        if isinstance(layer, gymnasium.RewardWrapper):
            return GoalFacts(f"the wrapper {type(layer).__name__} changes the rewards, and has no compute_reward")
        if isinstance(layer, gymnasium.ObservationWrapper) and not _keeps_goals(layer):
            return GoalFacts(f"the wrapper {type(layer).__name__} changes the goals, and has no compute_reward")
    achieved, desired, before, rewards = _random_transitions(envs, spec)
    singly = GoalFunctions(env, spec, GoalFacts())
    try:
        # An env may pay for one goal, and show the next at once.
        agrees = [same_rewards(singly.reward(achieved, goal), rewards) for goal in (desired, before)]
        pairs = np.concatenate([achieved] * 3), np.concatenate([achieved, desired, achieved[::-1]])
        names = ("compute_reward", "compute_terminated")[: 1 + singly.has_terminations]
        answers = {name: singly._call(name, *pairs) for name in names}
    except InputError as error:
        return GoalFacts(str(error).rstrip(".\n"))
    if np.mean(agrees[0] | agrees[1]) < 1 - _TOLERATED:
        return GoalFacts("its rewards are not those of compute_reward(achieved_goal, desired_goal, {})")
    together = GoalFunctions(env, spec, GoalFacts(batched=names))
    batched = tuple(name for name in names if _gives(lambda n=name: together._call(n, *pairs), answers[name]))  # type: ignore[misc]
    at_goal, seen = np.unique(answers["compute_reward"][: len(achieved)]), np.unique(answers["compute_reward"])
    return GoalFacts(None, batched, float(np.float32(at_goal[0])) if len(at_goal) == 1 and len(seen) == 2 else None)


def _layers(env: HostEnv) -> list[Any]:
    return wrapper_chain(env.singles()[0] if isinstance(env, HostVector) and env.replays else env)[1:]


def _keeps_goals(wrapper: Any) -> bool:
    with suppress(Exception):
        space = copy.deepcopy(wrapper.env.observation_space)
        space.seed(0)
        outer = wrapper.observation(copy.deepcopy(inner := space.sample()))
        return all(np.allclose(outer[key], inner[key]) for key in ("achieved_goal", "desired_goal"))
    return False


def _gives(call: Callable[[], Any], expected: Any) -> bool:
    with suppress(InputError):
        return bool(np.allclose(call(), expected))
    return False


def _random_transitions(envs: VectorEnv, spec: Spec) -> list[Any]:
    """Their achieved goals, desired goals, the desired goals before them, and their rewards."""
    envs.start(0, "probe")
    rng, step, rows = np.random.default_rng(0), envs.current, list[Any]()
    while len(rows) < _TRIAL_STEPS:
        before = step.obs[DESIRED][0].copy()
        step_envs(envs, spec.random_action(rng, step))
        if not step.first[0]:
            rows.append((step.obs[ACHIEVED][0].copy(), step.obs[DESIRED][0].copy(), before, step.reward[0]))
    return list(map(np.array, zip(*rows, strict=True)))
