"""Opens a run for `snugrl play`. It plays in this process, which has the terminal and the screen."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.envs.importing import imports_restored
from snugrl.resources import variables
from snugrl.resources.budget import Resources, allocate_resources
from snugrl.runs.branching import parse_step
from snugrl.runs.edits import network_code
from snugrl.runs.events import Link
from snugrl.runs.folder import RunFolder
from snugrl.runs.reopening import code_to_play
from snugrl.runs.trust import Consent
from snugrl.runtime.session import Session

# One step at a time needs no GPU, which a run may be training on.
_HERE = {"device": "cpu", "gpu_memory": "auto", "workers": 0, "cluster": "none", "supervise": False}


class PlayResult(TypedDict):
    """What `play --json` prints."""

    status: str
    seed: int
    step: int
    returns: list[float]
    """Of each episode that was played out. In a game they are the person's."""


@dataclass(frozen=True)
class PlayJob:
    """Plays episodes with one stored policy."""

    settings: Settings
    code: UserCode
    resources: Resources
    folder: RunFolder
    seed: int
    step: int | str | None
    episodes: int | None

    def run(self, link: Link) -> PlayResult:
        from snugrl.experiments.play.episodes import play_episodes
        from snugrl.resources.device import start_jax
        from snugrl.runs.stored_weights import find_policy

        start_jax(self.resources)
        checkpoint = find_policy(self.folder, self.settings, self.seed, self.step, link.note)
        returns = play_episodes(self.folder, self.settings, self.code, link, checkpoint, self.seed, self.episodes)
        return {"status": "finished", "seed": self.seed, "step": checkpoint.step, "returns": returns}


@imports_restored()
def play(path: Path, seed: int | None, step: object, episodes: int | None, consent: Consent) -> PlayResult:
    """By default with the latest policy of the run's first seed."""
    folder = RunFolder(path)
    stored = folder.read_settings()
    code, notes = code_to_play(folder, [*stored.env_code, *network_code(stored)], consent, UserCode())
    settings = with_changes(stored, _HERE)
    resources = allocate_resources(settings, path)
    job = PlayJob(settings, code, resources, folder, stored.seed if seed is None else seed, parse_step(step), episodes)
    with Session().opened(settings.cores) as session:
        for note in notes:
            session.display.say(f"Note: {note}")
        return session.answer(job, resources.environment() | variables.for_recording())
