"""Checkpoints one seed's loop, restores it, and keeps its best policy and final result."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snugrl.compiling import named_arrays
from snugrl.config.references import Source
from snugrl.config.settings import Settings
from snugrl.envs.step import Arrays, add_prefix, strip_prefix
from snugrl.envs.vector.state import NOT_REPLAYED, drop_long_episodes
from snugrl.errors import FaultError, SnugError
from snugrl.migrations import migrated_state
from snugrl.replay.layout import Layout
from snugrl.replay.shards import SavedStore, Shard
from snugrl.runs.checkpoints import POLICY, STATE, Checkpoint, weights_sha256
from snugrl.runs.code import store_imported
from snugrl.runs.events import Link
from snugrl.runs.folder import RunFolder
from snugrl.runs.metrics import EpisodeTotals, MetricsLog
from snugrl.runs.summary import score_settings
from snugrl.system.files import FORMAT, write_json
from snugrl.training.callbacks import Hooks
from snugrl.training.loop import Loop
from snugrl.training.programs import Programs
from snugrl.training.salvage import with_gaps_masked
from snugrl.training.selfplay.snapshots import SnapshotStore
from snugrl.training.train_spec import TrainSpec
from snugrl.training.warm_start import initial_weights


@dataclass
class SeedProgress:
    """The times and step marks of a seed, which its checkpoints keep."""

    time: float = 0.0
    """Seconds of training, without start-up and evaluation."""
    seconds: dict[str, float] = field(default_factory=dict)
    saved_step: int = 0
    evaluated_step: int = 0
    requested_steps: int = 0
    """The sum of the steps that `Agent.learn` has been asked for."""
    changes: dict[str, Any] = field(default_factory=dict)
    """The hyperparameters that `Agent.set` has changed."""
    stopped: dict[str, Any] | None = None
    """If it ends early: `stopped_by`, and as `stop` the settings under which it does."""
    history: dict[str, Any] = field(default_factory=dict)
    """Of its evaluations, for `stop.patience`."""
    episodes_step: int = 0
    pending_episodes: list[dict[str, Any]] = field(default_factory=list)
    """When callbacks were last given episodes, and those that have ended since."""
    learning: dict[str, Any] = field(default_factory=dict)
    """The evidence for the findings about learning."""

    @property
    def stopped_by(self) -> str | None:
        return (self.stopped or {}).get("stopped_by")


class LastHealthy(NamedTuple):
    """The last tick before a fault."""

    ticks: int
    diverged: bool


def diverged(what: str) -> FaultError:
    message = (
        f"The learner's {what} became NaN or infinite. These weights are not saved.\n"
        "Lower algo.lr, or set algo.normalize_obs=true and algo.normalize_reward=true if the env's values are large."
    )
    return FaultError(message, kind="nonfinite", source="learner")


class Checkpointer:
    """One seed's part of the run folder. `platform` is all that must stay the same for an exact resume."""

    def __init__(
        self, folder: RunFolder, settings: Settings, seed: int, platform: dict[str, Any], link: Link, *, wins: bool
    ) -> None:
        self.folder, self._settings, self._platform, self._link = folder, settings, platform, link
        self._checkpoints = folder.checkpoints(seed)
        self._store = self._checkpoints.empty_store
        self.seed = seed
        self.log = MetricsLog(folder, seed, log_episodes=settings.log_episodes, wins=wins)
        self.progress = SeedProgress()
        self.leaked: int | None = None
        self.imported: dict[str, Source] = {}
        """Modules that the next checkpoint adds to the run's code."""
        self.state_replaced = False
        """Whether the user has assigned a state, so that the seed's result is of other weights."""
        self.outdated = False
        """Whether a checkpoint of this same tick would lack something."""
        self.hooks = Hooks({}, link)
        self._before_hooks: tuple[SeedProgress, Arrays] | None = None
        self.last_healthy: LastHealthy | None = None
        """Set by a fault that has spoilt the loop."""
        self.until: LastHealthy | None = None
        """Where it ends, if it trains again only to save that state."""

    def quarantine(self, damaged: dict[Path, str], start: Checkpoint | None) -> None:
        for path, damage in damaged.items():
            assert start is not None
            kept = self._checkpoints.quarantine(path)
            message = f"{damage} The run goes on from step {start.step:,}, and the damaged one is kept as {kept.name}."
            self._link.finding("damaged_checkpoint", "learner", message)

    def archive(self, shapes: Any, start: Checkpoint | None) -> SnapshotStore:
        """Its snapshots, as they were at `start`."""
        damaged = partial(self._link.finding, "inexact_resume", "learner")
        archive = SnapshotStore(self.folder.snapshots(self.seed), shapes, damaged)
        archive.rewind(start.tick if start else -1)
        return archive

    def begin(self, loop: Loop, train_spec: TrainSpec, start: Checkpoint | None) -> None:
        if start is None:
            self.log.rewind(0, EpisodeTotals())
            loop.start(initial_weights(self._checkpoints) if self._settings.starts_from_a_run else None)
            return
        manifest = start.manifest
        self._link.note(f"Seed {self.seed} goes on from step {start.step:,}.")
        before, now = {"learners": 1} | manifest["platform"], self._platform
        if moved := [
            f"{key} {before[key]} is now {now[key]}" for key in before if now.get(key, before[key]) != before[key]
        ]:
            message = f"Since the checkpoint, {', '.join(moved)}. Rounding may differ from an unbroken run."
            self._link.finding("inexact_resume", "learner", message)
        stored: Mapping[str, Any] = manifest
        self.progress = SeedProgress(
            **{key: copy.deepcopy(stored[key]) for key in vars(self.progress) if key in stored}
        )
        saved = migrated_state(start.read(STATE))
        saved = saved if self.leaked is None else drop_long_episodes(saved, self.leaked, self._settings.envs)
        if lost := loop.restore(saved, self._pulsing(self._shards(start.store, train_spec.layout))):
            message = f"At step {start.step:,} of seed {self.seed}, the episodes of envs {lost} {NOT_REPLAYED}"
            self._link.finding("inexact_resume", "env", message)
            if strip_prefix("unfinished", saved):  # Those episodes now end on a row that has been saved as it was.
                self._store = self._checkpoints.empty_store
        if self.progress.changes:
            loop.set_hyperparameters(train_spec.hyperparameters.table(self.progress.changes))
        if unused := self.hooks.restore(strip_prefix("callbacks", saved)):
            message = f"Seed {self.seed} goes on without the callback {unused[0]}, whose state it had stored."
            self._link.finding("inexact_resume", "callback", message)
        if manifest.get("metric_names") != train_spec.metric_names:  # The sums are of other metrics.
            loop.metrics(reset=True)
        totals = EpisodeTotals(**copy.deepcopy(manifest["tally"]))
        if row := self.log.rewind(start.step, totals, redo=manifest.get("provisional", False)):
            if manifest["tally"]["logged_step"] != start.step:  # The row came after the checkpoint.
                loop.metrics(reset=True)
            if "eval_return" in row:
                self.progress.evaluated_step = start.step

    @contextmanager
    def handling_row(self) -> Iterator[None]:
        """Around a row's evaluation and callbacks. A checkpoint from inside, or after a fault, is of before them."""
        if self.hooks:
            self._before_hooks = replace(self.progress, changes=dict(self.progress.changes)), self.hooks.snapshot()
        yield
        self._before_hooks = None

    def keep_last_callback_state(self) -> None:
        """For the checkpoint after a fault, which a state that cannot be stored must not cost."""
        try:
            self._before_hooks = self._before_hooks or (self.progress, self.hooks.snapshot())
        except SnugError:
            self._before_hooks = self.progress, self.hooks.last_snapshot
            message = (
                f"Seed {self.seed} is saved with an earlier state of its callbacks, since the last one has failed."
            )
            self._link.finding("inexact_resume", "callback", message)

    def save(self, programs: Programs, loop: Loop, marks: Sequence[int], *, provisional: bool = False) -> None:
        """`marks` are the round step numbers that it also answers to. `provisional` is as in the manifest."""
        if not all(np.isfinite(array).all() for array in named_arrays(loop.state).values()):
            raise diverged("weights")
        policy = named_arrays(programs.train_spec.algorithm.weights(loop.state))
        usage = loop.replay_usage
        progress, callbacks = self._before_hooks or (self.progress, self.hooks.snapshot())
        for same in (each for each in self._checkpoints.newest_first() if each.tick == loop.position.ticks):
            marks = list(dict.fromkeys([*same.marks, *marks]))
        manifest = {
            **self._header(loop, policy),
            **asdict(progress),
            "marks": list(marks),
            "provisional": provisional,
            "metric_names": programs.train_spec.metric_names,
            "tally": asdict(self.log.totals),
            "replay": {"steps": usage.rows, "bytes": usage.bytes},
            "fused": programs.train_spec.fused,
            "stacks": {name: list(stack) for name, stack in programs.storage_mode.stacks.items()},
            "platform": self._platform,
        }
        if policies := programs.train_spec.policies:
            manifest["policy_sha256"] = {name: weights_sha256(strip_prefix(name, policy)) for name in policies.members}
        store_imported(self.folder, self.imported)
        self.log.sync()
        if self.state_replaced:
            self.folder.result(self.seed).unlink(missing_ok=True)
        state = loop.snapshot() | add_prefix("callbacks", callbacks)
        files, keep = [(POLICY, policy), (STATE, state)], self._settings.checkpoint_keep
        # Weights that were about to diverge must not push out an earlier checkpoint, which is better to branch from.
        keep += bool(self.until and self.until.diverged)
        save_store = partial(self._store.continued, usage.oldest, lambda since: self._pulsing(loop.shards(since)))
        anew = self.outdated or self.state_replaced
        self._store = self._checkpoints.write("step", manifest, files, keep, save_store, replace=anew) or self._store
        self.outdated, self.state_replaced = provisional, False

    def keep_if_best(self, loop: Loop, weights: Any, score: float, eval_return: float) -> None:
        """`score` is by `eval.best_by`. The return breaks a tie, and then the later policy wins."""
        terms, best_by = score_settings(self._settings), self._settings.eval.best_by
        earlier = [best.manifest for best in self._checkpoints.newest_first("best") if best.damage() is None]
        # Scores under other evaluation settings cannot be compared.
        rivals = [best for best in earlier if (best["eval"], best.get("best_by", "eval_return")) == (terms, best_by)]
        if all(
            (score, eval_return) >= (best.get("score", best["eval_return"]), best["eval_return"]) for best in rivals
        ):
            policy = named_arrays(weights)
            scored = {"eval": terms, "eval_return": eval_return, "best_by": best_by, "score": score}
            self._checkpoints.write("best", self._header(loop, policy) | scored, [(POLICY, policy)], 1, replace=True)

    def write_result(self, step: int, scores: dict[str, Any]) -> None:
        self.log.sync()
        result = {"format": FORMAT, "step": step, "eval": score_settings(self._settings), **scores}
        result |= {"seconds": self.progress.seconds, **(self.progress.stopped or {})}
        write_json(self.folder.result(self.seed), result)

    def _pulsing(self, shards: Iterator[Shard]) -> Iterator[Shard]:
        """A large replay buffer takes longer to save or to restore than the trainer may be silent."""
        for shard in shards:
            self._link.beat.pulse()
            yield shard

    def _shards(self, store: SavedStore, layout: Layout) -> Iterator[Shard]:
        lost = list(filter(store.damage_of, store.entries)) if self._settings.skips_damaged_replay else []
        if not lost:
            self._store = store
            return store.read()
        # The next checkpoint writes all of the buffer again, since the rows beside a gap change too.
        gaps = [range(entry["start"], entry["stop"]) for entry in lost]
        rows = sum(map(len, gaps)) * layout.envs
        message = f"Seed {self.seed} goes on without {rows:,} rows of its replay buffer, whose files are damaged."
        self._link.finding("inexact_resume", "learner", message)
        return with_gaps_masked(store.read(without=lost), layout, gaps)

    def _header(self, loop: Loop, policy: dict[str, Any]) -> dict[str, Any]:
        ticks, steps, _ = loop.position
        return {"seed": self.seed, "step": steps, "tick": ticks, "weights_sha256": weights_sha256(policy)}
