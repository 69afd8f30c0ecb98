"""Hindsight experience replay (Andrychowicz et al. 2017): gives sampled windows a goal that their episode achieved."""

from __future__ import annotations

from typing import Any

import numpy as np

from snugrl.envs.goals import ACHIEVED, DESIRED, GoalFunctions, same_rewards
from snugrl.envs.step import Arrays
from snugrl.replay.host_store import HostStore

DRAWS = 2
"""The random words that it takes for each window."""
ROW_BYTES = 8
_OPEN = -1
_TICKS_AT_ONCE = 4096


class EpisodeIndex:
    """Where the episode of each stored row begins and ends. It follows from the store, so no checkpoint holds it."""

    def __init__(self, store: HostStore) -> None:
        self._store, shape = store, (store.layout.ticks, store.layout.envs)
        self._since_first, self._until_last = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        self._read = 0
        self._firsts = np.zeros(shape[1], np.int64)
        """The tick at which each env's newest episode began."""

    @property
    def oldest(self) -> int:
        return self._store.added - self._store.filled

    def catch_up(self) -> list[range]:
        """Reads the rows that have been added since the last call, and returns their ticks."""
        if self._read < self.oldest:
            self._firsts[:] = self._read = self.oldest
        starts = range(self._read, self._store.added, _TICKS_AT_ONCE)
        spans = [range(start, min(start + _TICKS_AT_ONCE, self._store.added)) for start in starts]
        for ticks in spans:
            self._add(ticks)
        self._read = self._store.added
        return spans

    def bounds(self, ticks: Any, envs: Any) -> tuple[Any, Any]:
        """The ticks of the first and the last stored rows of these rows' episodes."""
        place = ticks % len(self._since_first), envs
        until = self._until_last[place]
        last = np.where(until == _OPEN, self._store.added - 1, ticks + until)
        return np.maximum(ticks - self._since_first[place], self.oldest), last

    def _add(self, span: range) -> None:
        # The newest row may yet be made a final one, so an episode is closed only by the row after it.
        ticks, ring, before = np.array(span), len(self._since_first), range(span.start - 1, span.stop - 1)
        begins = self._store.rows("first", span) | self._store.rows("last", before)
        firsts = np.maximum.accumulate(np.vstack([self._firsts, np.where(begins, ticks[:, None], 0)]))
        self._since_first[ticks % ring], self._until_last[ticks % ring] = ticks[:, None] - firsts[1:], _OPEN
        for row, env in zip(*np.nonzero(begins), strict=True):
            closed = np.arange(max(firsts[row, env], self.oldest), ticks[row])
            self._until_last[closed % ring, env] = ticks[row] - 1 - closed
        self._firsts = firsts[-1]


class Hindsight:
    """Relabels a `share` of the windows sampled from `store`, by the `future`, `final` or `episode` strategy."""

    def __init__(self, store: HostStore, goals: GoalFunctions, strategy: str, share: float) -> None:
        self._store, self._goals, self._strategy, self._share = store, goals, strategy, share
        self._episodes = EpisodeIndex(store)
        self._went_on_at = -1
        """The newest tick at which a goal was reached and the episode did not terminate."""
        self.sources = [self]
        """All whose stores hold steps of this env, and so tell how its episodes end."""

    def relabel(self, starts: Any, envs: Any, draws: Any, batch: Arrays) -> None:
        """Changes the desired goals, rewards and endings in `batch`, whose windows begin at these ticks."""
        for source in self.sources:
            source._catch_up()
        first, last = self._episodes.bounds(starts, envs)
        chosen = (draws[0] < self._share * 2.0**32) & (starts < last)
        if self._strategy == "final":
            chosen &= self._store.gather("last", last, envs)
        (windows,) = np.nonzero(chosen)
        starts, envs, first, last = starts[windows], envs[windows], first[windows], last[windows]
        low = {"future": starts + 1, "final": last, "episode": first + 1}[self._strategy]
        new_goals = self._store.gather(ACHIEVED, low + draws[1, windows] % (last - low + 1), envs)

        later, own = np.nonzero(starts[None] + np.arange(1, len(batch["last"]))[:, None] <= last[None])
        rows, goals, goals_before = (later + 1, windows[own]), new_goals[own], batch[DESIRED][later, windows[own]]
        achieved, old_goals, terminal = batch[ACHIEVED][rows], batch[DESIRED][rows], batch["terminal"][rows]
        old_goals, old_reward, extra = self._explained(batch["reward"][rows], achieved, old_goals, goals_before)
        reward = self._goals.reward(achieved, goals)
        # An ending that the old goal did not cause, such as a crash, stays. One that it did becomes a truncation.
        terminal[terminal] = ~self._ends_there(achieved[terminal], old_goals[terminal], old_reward[terminal])
        terminal |= self._ends_there(achieved, goals, reward)
        batch[DESIRED][0, windows], batch[DESIRED][rows] = new_goals, goals
        batch["reward"][rows], batch["terminal"][rows] = reward + extra, terminal
        batch["last"][rows] |= terminal

    def _explained(self, stored: Any, achieved: Any, desired: Any, before: Any) -> tuple[Any, Any, Any]:
        """The goals that these rewards were for, their part of them, and the rest, such as a penalty for a crash.

        An env may pay for one goal, and show the next at once. It was then that of the row `before`.
        """
        reward = self._goals.reward(achieved, desired)
        (odd,) = np.nonzero(~same_rewards(reward, stored))
        earlier = self._goals.reward(achieved[odd], before[odd])
        fits = same_rewards(earlier, stored[odd])
        desired[odd[fits]], reward[odd[fits]] = before[odd[fits]], earlier[fits]
        return desired, reward, np.where(same_rewards(reward, stored), 0, stored - reward)

    def _ends_there(self, achieved: Any, desired: Any, reward: Any) -> Any:
        """If the env does not say, a success is taken to terminate unless a stored one has not."""
        if self._goals.has_terminations:
            return self._goals.terminated(achieved, desired)
        went_on = any(each._went_on_at >= each._episodes.oldest for each in self.sources)
        return (reward == self._goals.facts.success_reward) & (not went_on)

    def _catch_up(self) -> None:
        for ticks in self._episodes.catch_up():
            if not self._goals.has_terminations:
                reward, first, terminal = (self._store.rows(name, ticks) for name in ("reward", "first", "terminal"))
                (rows,) = np.nonzero(((reward == self._goals.facts.success_reward) & ~first & ~terminal).any(1))
                self._went_on_at = ticks[rows[-1]] if len(rows) else self._went_on_at
