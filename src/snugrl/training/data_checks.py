"""Watches what a seed's learner and replay buffer have taken in, and reports what is wrong with it."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from snugrl.algorithms.common.diagnostics import has_diagnostics, require_no_rivals, spike_messages
from snugrl.algorithms.policies.learner import POOL_KEY
from snugrl.config.units import format_size
from snugrl.runs.events import Link
from snugrl.training.loop import Loop
from snugrl.training.programs import Programs


class DataChecks:
    """Refuses a team of rivals, and reports each spike, and a replay buffer that spills unplanned, once."""

    def __init__(self, programs: Programs, loop: Loop, link: Link, seed: int, folder: Path) -> None:
        self._train_spec, self._loop, self._link, self._seed, self._folder = (
            programs.train_spec,
            loop,
            link,
            seed,
            folder,
        )
        self._spills = programs.storage_mode.storage == "disk"
        self._has_diagnostics = has_diagnostics(programs.train_spec.state)
        self._spikes = set(spike_messages(_without_pool(loop.state)))
        """The reward and the leaves in which a spike has been reported."""

    def check(self) -> None:
        if self._has_diagnostics:
            self._check_state()
        if not self._spills and self._loop.replay_usage.spilled_bytes:
            self._spills = True
            self._warn_of_spilling()

    def _check_state(self) -> None:
        state = self._loop.state
        team, policies = self._train_spec.spec.team, self._train_spec.policies
        if team and policies:
            for lead, unit in policies.units.items():
                agents = [team.agents[agent] for member in unit for agent in member.group.agents]
                require_no_rivals(state[lead], agents, unit[0].settings.algo.name)
        elif team:
            require_no_rivals(state, team.agents, self._train_spec.settings.algo.name)
        for name, message in spike_messages(_without_pool(state)).items():
            if name not in self._spikes:
                self._spikes.add(name)
                where = f"Seed {self._seed}, by step {self._loop.position.steps:,}"
                self._link.finding("spike", "env", f"{where}: {message}")

    def _warn_of_spilling(self) -> None:
        most, free = self._train_spec.layout.total_bytes, shutil.disk_usage(self._folder).free
        message = (
            "The replay buffer takes more than the env's first steps suggested, so its oldest part now spills to the "
            "disk, where it may pass the plan. At the very most, the spill and each checkpoint take "
            f"{format_size(most)}; {format_size(free)} is free."
        )
        self._link.finding("spill", "env", message)


def _without_pool(state: Any) -> Any:
    """An opponent pool's normalisers are old, and stacked."""
    return state | {POOL_KEY: None} if isinstance(state, dict) and POOL_KEY in state else state
