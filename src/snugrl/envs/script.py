"""A scripted policy: the user's function from one agent's observation and action mask to its action."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from snugrl.envs.rng_isolation import RandomState, seeded_globals
from snugrl.envs.spaces import assemble, describe, leaves
from snugrl.envs.step import Arrays
from snugrl.envs.team import Team
from snugrl.envs.tracebacks import user_traceback
from snugrl.errors import InputError

FAILED = np.iinfo(np.int32).min
"""The action of a script that has failed inside a compiled program, through which no error can pass."""


def marked_as_failed(action: Arrays) -> Any:
    """For each env, whether its action holds `FAILED`."""
    first, *others = ((array == FAILED).reshape(len(array), -1).any(1) for array in action.values())
    return first | others[0] if others else first


class Script:
    """The user's `(obs, mask) -> action` for the agents of `team`. Messages call it `title`."""

    failure: ClassVar[InputError | None] = None
    """The error behind the latest `FAILED`."""

    def __init__(self, title: str, function: Any, team: Team) -> None:
        if not callable(function) or isinstance(function, type):
            message = f"{title} is a {type(function).__name__}. Name a function (obs, mask)."
            raise InputError(message, code="not_callable")
        self._title, self._function, self._team, self._random = title, function, team, RandomState()

    def act(self, agent: int, obs: Arrays, legal: Any, seed: int) -> Arrays:
        """One agent's action, given its part of a Step. `seed` is for the global random generators."""
        member, names, places = self._team.members[agent], self._team.names(agent), self._team.mask_indices[agent]
        mask = np.ones(len(places), bool) if legal is None else legal[places]
        values = {path: obs[names[name]] for name, (path, _) in member.paths.items()}
        parts = iter(leaves(member.observation_space))

        def value_of(leaf: Any) -> Any:
            # What the network does not observe is the mask, or is empty.
            value = values.get(next(parts)[0], mask if leaf.size == mask.size else np.ones(leaf.shape))
            return int(value) if leaf.kind == "Discrete" else np.array(value, leaf.dtype).reshape(leaf.shape)

        own = assemble(member.observation_space, value_of)
        try:
            with seeded_globals(seed, self._random):
                choice = self._function(own, mask.copy() if mask.size else None)
        except Exception as error:
            message = f"{self._title} raised an error.\n{user_traceback(error)}"
            raise InputError(message, code="user_code_failed") from error
        try:
            action: Arrays = member.actions.from_env(choice)
        except ValueError:
            problem = f"which is not in {describe(member.action_space)}"
        else:
            if not mask.size or member.actions.allows(mask, action["discrete"]):
                return action
            problem = f"and the mask allows only {np.flatnonzero(mask).tolist()!r:.120}"
        message = f"{self._title} chose {choice!r:.80}, {problem}. Return a legal action."
        raise InputError(message, code="illegal_action")
