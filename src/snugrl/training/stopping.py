"""Where one seed's training pauses or ends: at its steps, at a time limit, or when a rule or its user says so."""

from __future__ import annotations

from snugrl.config.settings import Settings
from snugrl.runs.summary import stop_settings
from snugrl.training.checkpointer import Checkpointer
from snugrl.training.loop import Loop


class Stopping:
    """One seed's goal in steps, and its reason to stop before that. The reason is kept in its checkpoints.

    Args:
        seconds: This seed's share of `stop.time`.
    """

    def __init__(self, settings: Settings, loop: Loop, checkpointer: Checkpointer, seconds: float) -> None:
        self._settings, self._loop, self._checkpointer = settings, loop, checkpointer
        self._seconds = self._deadline = seconds
        self._asked = False
        self.total_steps = settings.steps
        """Where the run finishes, with a checkpoint and an evaluation."""
        self.goal = settings.steps
        """Where this call of `learn` pauses."""

    @property
    def imminent(self) -> bool:
        """Whether this round is the last, whatever the goal."""
        return bool(self._checkpointer.progress.stopped_by) or self._asked

    @property
    def has_ended(self) -> bool:
        return bool(self._checkpointer.progress.stopped_by) or self._loop.position.steps >= self.total_steps

    def forget_other_rules(self) -> None:
        """A seed that stopped under other `stop.*` settings or `steps` goes on."""
        progress = self._checkpointer.progress
        if progress.stopped and progress.stopped["stop"] != stop_settings(self._settings, self.total_steps):
            progress.stopped = None

    def ask(self) -> None:
        """For `Agent.stop`. From anywhere but a `Callback`, it is heeded at the next `check`."""
        if self._checkpointer.hooks.running:
            self.stop("callback")
        else:
            self._asked = True

    def check(self) -> None:
        if self._asked or self._seconds_spent >= self._deadline:
            self.stop("callback" if self._asked else "stop.time")

    def stop(self, reason: str) -> None:
        """Has the seed finish at the end of this round, unless it does so anyway."""
        if not self.has_ended:
            terms = stop_settings(self._settings, self.total_steps)
            self._checkpointer.progress.stopped = {"stopped_by": reason, "stop": terms}
            self._checkpointer.outdated = True

    def goal_after(self, steps: int | None) -> tuple[int, int]:
        """The step that is `steps` further on, and the sum of the steps that have then been asked for.

        Each call ends a little past its goal, at the end of a round. Calls that add up to the total still end there.
        """
        if steps is None:
            return self.total_steps, self.total_steps
        done = self._loop.position.steps
        requested = min(self._checkpointer.progress.requested_steps or done, done) + steps
        if requested > self.total_steps:
            return done + steps, done + steps
        return min(done + steps, self.total_steps), requested

    def aim_at(self, goal: int, requested: int) -> None:
        self.goal, self.total_steps = goal, max(goal, self.total_steps)
        self._checkpointer.progress.requested_steps = requested

    def go_on(self) -> bool:
        """Lifts an early stop, and renews a time limit that has run out. False if the goal has been reached."""
        if has_steps_left := self.goal > self._loop.position.steps:
            self._checkpointer.progress.stopped = None
        self._asked = False
        if self._seconds_spent >= self._deadline:
            self._deadline = self._seconds_spent + self._seconds
        return has_steps_left

    @property
    def _seconds_spent(self) -> float:
        progress = self._checkpointer.progress
        return progress.time + progress.seconds.get("evaluation", 0.0)
