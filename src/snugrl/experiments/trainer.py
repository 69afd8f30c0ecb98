"""The work of a trainer process: plans a run and, if it fits, has an Agent for each seed learn, a wave at a time."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing

from snugrl.agent import Agent, learn_together
from snugrl.runs.checkpoints import Checkpoint
from snugrl.runs.summary import seed_result
from snugrl.runtime.seed_group import SeedGroup
from snugrl.runtime.setup import Setup
from snugrl.system.usage import release_freed_memory


def train(setup: Setup) -> bool:
    """Whether the seeds have all finished. If not, a signal stopped them, and they have checkpoints."""
    starts = setup.start(setup.seeds)
    waiting = [seed for seed in setup.seeds if seed_result(setup.folder, setup.settings, seed) is None]
    for first in range(0, len(waiting), setup.width):
        wave = {seed: starts[seed] for seed in waiting[first : first + setup.width]}
        if setup.link.stopping() or not _train_wave(setup, wave):
            return False
        release_freed_memory()
    return True


def _train_wave(setup: Setup, starts: Mapping[int, Checkpoint | None]) -> bool:
    with closing(SeedGroup(setup, starts)) as group:
        for run in group.runs.values():
            run.stopping.aim_at(setup.settings.steps, 0)  # What `Agent.learn` was asked for no longer counts.
        try:
            return learn_together(Agent._of_group(group))
        finally:
            if setup.settings.supervise and setup.settings.seed in group.seeds:
                setup.callbacks.send_attributes()
