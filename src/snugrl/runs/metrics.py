"""One seed's rows in metrics.jsonl and episodes.jsonl, kept as one series across any number of resumes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugrl.envs.step import Episode
from snugrl.files import append_rows, as_lines, read_rows, sync, write_atomically
from snugrl.runs.folder import RunFolder


@dataclass
class Tally:
    """What the next row will be made of. Checkpoints keep it."""

    episodes: int = 0
    logged_step: int = 0
    new_episodes: int = 0
    new_reward: float = 0.0
    new_length: int = 0
    recent_return: float | None = None
    new_wins: int = 0


class MetricsLog:
    def __init__(self, folder: RunFolder, seed: int, *, log_episodes: bool, wins: bool = False) -> None:
        self._folder, self._seed, self._log_episodes, self._wins = folder, seed, log_episodes, wins
        self.tally = Tally()
        self.listener: Callable[[dict[str, Any]], None] = lambda row: None
        """Is given each new row, once that is written."""

    def count(self, episodes: Sequence[Episode]) -> None:
        tally = self.tally
        for episode in episodes:
            tally.episodes += 1
            tally.new_episodes += 1
            tally.new_reward += episode.total_reward
            tally.new_length += episode.length
            tally.new_wins += bool(episode.won)
        if episodes:
            tally.recent_return = tally.new_reward / tally.new_episodes
        if episodes and self._log_episodes:
            names = ("step", "env", "episode_return", "episode_length", *["won"] * self._wins)
            rows = ({"seed": self._seed, **dict(zip(names, episode, strict=False))} for episode in episodes)
            self._append(self._folder.episodes, rows)

    def write(self, step: int, time: float, metrics: dict[str, Any]) -> None:
        """Adds the row for `step`, or adds `metrics` to it if it is there."""
        tally, count = self.tally, self.tally.new_episodes
        if step == tally.logged_step:
            rows = read_rows(self._folder.metrics)
            self._rewrite(self._folder.metrics, (row | metrics if self._is_at(row, step) else row for row in rows))
            self.listener(next((row for row in read_rows(self._folder.metrics) if self._is_at(row, step)), metrics))
            return
        row = {
            "seed": self._seed,
            "step": step,
            "time": round(time, 4),
            "episodes": tally.episodes,
            "episode_return": tally.new_reward / count if count else None,
            "episode_length": tally.new_length / count if count else None,
        }
        if self._wins:
            row["episode_win_rate"] = tally.new_wins / count if count else None
        self._append(self._folder.metrics, [row | metrics])
        self._mark_logged(step)
        self.listener(row | metrics)

    def rewind(self, step: int, tally: Tally) -> dict[str, Any] | None:
        """Drops this seed's rows past `step`, which will be written again. Gives the row at `step`, if any."""
        self.tally = tally
        for path in (self._folder.metrics, self._folder.episodes):
            if path.exists():
                rows = (row for row in read_rows(path) if row.get("seed") != self._seed or row.get("step", 0) <= step)
                self._rewrite(path, rows)
        logged = next((row for row in read_rows(self._folder.metrics) if self._is_at(row, step)), None)
        if logged:
            self._mark_logged(step)
        return logged

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the rows that it follows."""
        for path in (self._folder.metrics, self._folder.episodes):
            if path.exists():
                sync(path)

    def _mark_logged(self, step: int) -> None:
        self.tally = Tally(self.tally.episodes, step, recent_return=self.tally.recent_return)

    def _is_at(self, row: dict[str, Any], step: int) -> bool:
        return (row.get("seed"), row.get("step")) == (self._seed, step)

    def _append(self, path: Path, rows: Iterable[dict[str, Any]]) -> None:
        with self._folder.in_turn():
            append_rows(path, rows)

    def _rewrite(self, path: Path, rows: Iterable[dict[str, Any]]) -> None:
        """`rows` must not read the file until they are asked for."""
        with self._folder.in_turn():
            write_atomically(path, as_lines(rows))
