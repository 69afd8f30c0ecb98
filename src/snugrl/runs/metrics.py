"""Writes one seed's rows in metrics.jsonl and episodes.jsonl, as one series across any number of resumes."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from snugrl.algorithms.policies.groups import Roster
from snugrl.envs.info import Totals, add_infos, info_means, success_of
from snugrl.envs.step import Episode, add_prefix
from snugrl.runs.folder import RunFolder
from snugrl.system.files import append_rows, as_lines, blocks, lines_backwards, sync, write_atomically

_ROW_START = b'{"seed": '


@dataclass
class EpisodeTotals:
    """Running episode statistics, stored in checkpoints. The `new_` fields count since the last row."""

    episodes: int = 0
    logged_step: int = 0
    new_episodes: int = 0
    new_reward: float = 0.0
    new_length: int = 0
    recent_return: float | None = None
    new_wins: int = 0
    rows: int = 0
    episode_rows: int = 0
    """The number of rows in each log, by which a resume notices that some are lost."""
    new_info: Totals = field(default_factory=dict)
    new_successes: float = 0.0
    reports_success: bool = False
    """Whether any episode so far has said if it succeeded."""
    new_by_policy: Totals = field(default_factory=dict)


class MetricsLog:
    """One seed's writer of the metrics and episode logs, which all seeds share."""

    def __init__(self, folder: RunFolder, seed: int, *, log_episodes: bool, wins: bool = False) -> None:
        self.roster = Roster()
        self._folder, self._seed, self._log_episodes, self._wins = folder, seed, log_episodes, wins
        self.totals = EpisodeTotals()
        self.listener: Callable[[dict[str, Any]], None] = lambda row: None
        """Called with each row after it is written."""

    def count(self, episodes: Sequence[Episode]) -> None:
        """Adds finished episodes to the totals, and to episodes.jsonl if that is on."""
        totals = self.totals
        for episode in episodes:
            totals.episodes += 1
            totals.new_episodes += 1
            totals.new_reward += episode.total_reward
            totals.new_length += episode.length
            totals.new_wins += bool(episode.won)
            add_infos(totals.new_by_policy, [self.roster.by_policy(episode.returns)])
            if episode.info:
                add_infos(totals.new_info, [episode.info])
                if (success := success_of(episode.info)) is not None:
                    totals.new_successes, totals.reports_success = totals.new_successes + success, True
        if episodes:
            totals.recent_return = totals.new_reward / totals.new_episodes
        if episodes and self._log_episodes:
            names = ("step", "env", "episode_return", "episode_length", *(["won"] if self._wins else []))
            rows = (
                {
                    "seed": self._seed,
                    **dict(zip(names, episode, strict=False)),
                    **add_prefix("returns", self.roster.by_agent(episode.returns)),
                    **add_prefix("info", episode.info or {}),
                }
                for episode in episodes
            )
            self._append(self._folder.episodes, rows)
            totals.episode_rows += len(episodes)

    def next_row(self, step: int, time: float, metrics: dict[str, Any]) -> dict[str, Any]:
        """The row for `step`. If that has been written, it is that row with `metrics` added."""
        totals, count = self.totals, self.totals.new_episodes
        if step == totals.logged_step and self._folder.metrics.exists():
            with self._folder.metrics.open("rb") as file:
                if last := self._last_at(file, step):
                    return last[2] | metrics
        row = {
            "seed": self._seed,
            "step": step,
            "time": round(time, 4),
            "episodes": totals.episodes,
            "episode_return": totals.new_reward / count if count else None,
            "episode_length": totals.new_length / count if count else None,
        }
        if self._wins:
            row["episode_win_rate"] = totals.new_wins / count if count else None
        if totals.reports_success:
            row["episode_success_rate"] = totals.new_successes / count if count else None
        row |= {f"episode_return/{name}": None for name in self.roster.policies}
        row |= info_means(totals.new_by_policy, "episode_return/")
        return row | info_means(totals.new_info, "info/") | metrics

    def write(self, row: dict[str, Any]) -> None:
        """Adds a row from `next_row`, or puts it in place of the one for its step."""
        if row["step"] != self.totals.logged_step or not self._replace_last(row):
            self._append(self._folder.metrics, [row])
            self.totals.rows += 1
            self._mark_logged(row["step"])
        self.listener(row)

    def rewind(self, step: int, totals: EpisodeTotals, *, redo: bool = False) -> dict[str, Any] | None:
        """Drops this seed's rows past `step`, which will be written again. Returns the row at `step`, if any.

        With `redo`, that one goes too, unless `totals` have counted it.
        """
        rows, last = self._truncate(self._folder.metrics, totals.logged_step if redo else step)
        self.totals = replace(totals, rows=rows, episode_rows=self._truncate(self._folder.episodes, step)[0])
        logged = last if last and last["step"] == step else None
        if logged:
            self._mark_logged(step)
        return logged

    def sync(self) -> None:
        """Flushes the logs, since a checkpoint must not reach the disk before the rows that it follows."""
        for path in (self._folder.metrics, self._folder.episodes):
            if path.exists():
                sync(path)

    def _mark_logged(self, step: int) -> None:
        zeros: dict[str, Any] = {
            name: value for name, value in vars(EpisodeTotals()).items() if name.startswith("new_")
        }
        self.totals = replace(self.totals, logged_step=step, **zeros)

    def _parse_own(self, line: bytes) -> dict[str, Any] | None:
        """The row, if it is this seed's. Most of another seed's are told apart without being parsed."""
        if not line.endswith(b"\n") or not line.strip():
            return None
        if line.startswith(_ROW_START) and line[len(_ROW_START) : line.find(b",")] != b"%d" % self._seed:
            return None
        row: dict[str, Any] = json.loads(line)
        return row if row.get("seed") == self._seed else None

    def _truncate(self, path: Path, step: int) -> tuple[int, dict[str, Any] | None]:
        """Drops this seed's rows past `step`. Returns the number that stay, and the last of them."""
        if not path.exists():
            return 0, None
        count, last, has_later_rows = 0, None, False
        with self._folder.write_lock(), path.open("rb") as file:
            for row in filter(None, map(self._parse_own, file)):
                if row["step"] > step:
                    has_later_rows = True
                else:
                    count, last = count + 1, row
            if has_later_rows:
                file.seek(0)
                write_atomically(path, (line for line in file if (self._parse_own(line) or {}).get("step", 0) <= step))
        return count, last

    def _last_at(self, file: BinaryIO, step: int) -> tuple[int, int, dict[str, Any]] | None:
        """This seed's last row, after the offsets of its two ends, if it is the one for `step`."""
        for offset, line in lines_backwards(file):
            if row := self._parse_own(line):
                return (offset, offset + len(line), row) if row["step"] == step else None
        return None

    def _replace_last(self, row: dict[str, Any]) -> bool:
        path = self._folder.metrics
        with suppress(FileNotFoundError), self._folder.write_lock(), path.open("rb") as file:
            if last := self._last_at(file, row["step"]):
                # A new file, so that a kill loses no row. The others are copied as bytes, and not parsed.
                write_atomically(path, chain(blocks(file, 0, last[0]), as_lines([row]), blocks(file, last[1])))
                return True
        return False

    def _append(self, path: Path, rows: Iterable[dict[str, Any]]) -> None:
        with self._folder.write_lock():
            append_rows(path, rows)
