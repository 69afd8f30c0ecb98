"""A sweep's worker, which is the parent of one run."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snugrl.config.secrets import holds_secret, scrub_secrets
from snugrl.errors import SnugError
from snugrl.experiments import commands
from snugrl.runs.pinning import unpin_paths
from snugrl.runs.trust import Consent
from snugrl.runtime.supervisor.kept_trainer import KeptTrainer
from snugrl.system.files import open_to_append
from snugrl.system.heartbeat import Heartbeat


@dataclass(frozen=True)
class RunService:
    """The commands that a sweep runs on one run's folder. Each gives what its `--json` would print."""

    folder: Path
    consent: Consent
    env_inputs: list[Any]
    """For the secrets among them, which an error may quote."""

    def for_node(self) -> RunService:
        """A node has neither this process's pinned path nor the key by which the code has been checked here."""
        return replace(self, folder=self.folder.resolve(), consent=replace(self.consent, trust_code=True))

    def open(self, beat: Heartbeat, shared_memory: object) -> nullcontext[RunService]:
        self.redirect_output()
        return nullcontext(self)

    def redirect_output(self) -> None:
        """Sends all that this process prints to the run's log."""
        with open_to_append(self.folder / "log.txt") as log:
            if holds_secret(self.env_inputs) or "${env:" in str(self.env_inputs):
                os.fchmod(log.fileno(), 0o600)  # An env may print what it was given.
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)

    def plan(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return self._outcome(lambda: commands.plan_stored(self.folder, changes, self.consent))

    def train(self, changes: Mapping[str, Any], kept: KeptTrainer | None = None) -> dict[str, Any]:
        return self._outcome(lambda: commands.resume(self.folder, changes, None, None, self.consent, kept))

    def evaluate(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        device = {"device": changes["device"]}
        return self._outcome(lambda: commands.evaluate(self.folder, device, None, None, consent=self.consent))

    def _outcome(self, command: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
        try:
            return dict(command())
        except SnugError as error:
            print(message := scrub_secrets(unpin_paths(str(error)), self.env_inputs))
            return error_json(error) | {"error": message}


def error_json(error: SnugError) -> dict[str, Any]:
    outcome = {"status": error.status, "error": str(error), "code": error.code, "exit_code": error.exit_code}
    return error.details | outcome
