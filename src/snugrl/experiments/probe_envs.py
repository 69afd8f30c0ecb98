"""Probe envs: tiny envs whose optimal policy is known. All have the same spaces, so one compile serves them."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

GAMMA = 0.9
RULES = {
    "cue": (1.0, "It did not learn to repeat a cue for a reward that comes at once."),
    "delay": (1.0, "It did not learn from a reward that comes a step after the choice."),
    "time limit": (0.5, "It took a time limit for the end of all reward, or an ending for a time limit."),
}
"""The return of the best policy in each, and what another return means."""


class Probe(gymnasium.Env[Any, Any]):
    """An env that shows a cue, and later whether the action matched it. A continuous action chooses by its sign.

    Under `time limit`, a match pays 0.5 and is truncated, which is worth 5 with bootstrapping. The other action pays 1
    and terminates.
    """

    def __init__(self, rule: str = "cue", continuous: bool = False) -> None:
        self._rule, self._continuous, self._cue, self._time, self._matched = rule, continuous, 0, 0, False
        self.observation_space = gymnasium.spaces.Box(0, 1, (4,))
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,)) if continuous else gymnasium.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(2)), 0
        return self._one_hot(self._cue), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._time += 1
        if self._time == 1:
            self._matched = (int(action[0] > 0) if self._continuous else int(action)) == self._cue
        if self._rule == "time limit":
            reward = 0.5 if self._matched else 1.0
            return self._one_hot(self._cue), reward, not self._matched, self._matched, self._info()
        over = self._rule == "cue" or self._time == 2
        return self._one_hot(2 + self._matched), float(over and self._matched), over, False, self._info()

    def _one_hot(self, number: int) -> Any:
        return np.eye(4, dtype=np.float32)[number]

    def _info(self) -> dict[str, Any]:
        return {} if self._continuous else {"action_mask": np.array([True, True, False])}


class TeamProbe:
    """A `Probe` for two agents, of which the first chooses."""

    possible_agents = ("first", "second")
    max_cycles = 2

    def __init__(self, rule: str = "cue", continuous: bool = False) -> None:
        self._probe, self.agents = Probe(rule, continuous), list[str]()

    def observation_space(self, agent: str) -> Any:
        return self._probe.observation_space

    def action_space(self, agent: str) -> Any:
        return self._probe.action_space

    def reset(self, seed: int | None = None) -> tuple[Any, ...]:
        self.agents = list(self.possible_agents)
        return tuple(dict.fromkeys(self.agents, part) for part in self._probe.reset(seed=seed))

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        result = self._probe.step(actions["first"])
        self.agents = [] if result[2] or result[3] else self.agents
        return tuple(dict.fromkeys(self.possible_agents, part) for part in result)

    def close(self) -> None:
        pass
