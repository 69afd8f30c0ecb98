"""Chooses the algorithm for `snugrl train auto ENV`, from the env's traits and the step budget."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from snugrl.algorithms.traits import EnvTraits
from snugrl.config.algorithms import AlgoSettings
from snugrl.config.settings import Settings

AUTO = "auto"
_SMALL_BUDGET = 250_000


class ChosenAlgorithm(str):
    """An algorithm's name, with the reason that the plan gives for it."""

    why: str

    def because(self, why: str) -> Self:
        self.why = why
        return self


def is_auto(flat: Mapping[str, Any]) -> bool:
    return str(flat.get("algo.name")).strip().lower() == AUTO


def continuing(source: AlgoSettings, *, has_data: bool) -> ChosenAlgorithm:
    """The algorithm for a run that starts from the weights of a built-in one."""
    if has_data or not source.abilities.offline:
        return ChosenAlgorithm(source.built_in).because("init_from's weights were trained with it")
    name = "ppo" if source.built_in == "bc" else "sac"
    return ChosenAlgorithm(name).because(f"it can go on in the env from init_from's {source.built_in} policy")


def choose_algorithm(env: EnvTraits, settings: Settings, *, has_data: bool = False) -> ChosenAlgorithm:
    """`settings` are the user's, whatever algorithm they name."""
    budget, off_policy = settings.algo.schedule_steps or settings.steps, "dqn" if env.actions == "discrete" else "sac"
    if env.agents == "team":
        name, why = "mappo", "several agents act at once, and each can learn from its own reward"
    elif env.agents == "game":
        name, why = "ppo", "the env is played in turns, and self-play needs a policy that can mix its moves"
    elif settings.net.recurrent != "none":
        name, why = "ppo", "the network is recurrent"
    elif env.actions == "other":
        name, why = "ppo", "the actions are neither a few choices nor a bounded Box"
    elif has_data or env.goals:
        use = "data" if has_data else "hindsight replay of the env's goals"
        name, why = off_policy, f"the actions are {env.actions}, and {use} needs a replay buffer"
    elif budget >= _SMALL_BUDGET:
        name, why = "ppo", f"{budget:,} steps are enough for an on-policy method, which takes the least time for each"
    else:
        name = off_policy
        why = f"the actions are {env.actions}, and {budget:,} steps are few enough to be worth replaying"
    return ChosenAlgorithm(name).because(why)
