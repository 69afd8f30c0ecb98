"""Trains a study's runs side by side, each with the memory that runs like it have been planned to need."""

from __future__ import annotations

import hashlib
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from snugrl.algorithms.policies.resolving import learning_settings
from snugrl.config.keys import flatten
from snugrl.config.settings import Settings
from snugrl.config.units import format_size
from snugrl.errors import RunError
from snugrl.experiments.sweeps.packing import NO_WORKER, Packer, Task, with_slack
from snugrl.experiments.sweeps.service import RunService
from snugrl.experiments.tuning.service import TrialService
from snugrl.experiments.tuning.trial_folders import TrialFolders
from snugrl.resources.nodes import ResourceRequest
from snugrl.runtime.cluster.relay import PackagedService
from snugrl.runtime.processes.worker import Service
from snugrl.system.files import read_json, to_json

_MAX_ATTEMPTS = 4
_POLL_SECONDS = 0.5
_TRANSIENT = ("folder_locked", "interrupted")
_NOT_THE_TRIALS_FAULT = {"write_failed", "folder_unwritable", "variable_not_set", "missing_extra", "wrong_device"}
_NOT_THE_TRIALS_FAULT |= {"gpu_memory_taken", "gpu_unavailable", "jax_failed_to_start"}


@dataclass
class _Job:
    """A run that is to reach `steps`."""

    settings: Settings
    steps: int
    request: ResourceRequest
    began: float
    attempts: int = 1
    refusals: int = 0


class Runner:
    """The queue of a study's runs.

    A run starts in an equal share of a machine, and plans itself there. If it needs more, it starts again with that,
    and so do later runs that differ from it only in floats. The first such run has a GPU to itself.
    """

    def __init__(self, folders: TrialFolders, limits: Settings, packer: Packer) -> None:
        self._folders, self._limits, self._packer = folders, limits, packer
        hosts = packer.hosts
        self._max_cores, self._max_memory = max(host.cores for host in hosts), max(host.memory for host in hosts)
        self._memory_per_core = int(min(host.memory / max(1, int(host.cores)) for host in hosts))
        self._whole_gpu = max((share for host in hosts for share in host.gpu_shares), default=0.0)
        self._needs: dict[str, ResourceRequest] = {}
        self._jobs: dict[str, _Job] = {}
        self._last_request, self._polled_at = self._request(limits), 0.0
        self.most_at_once = 1
        self.on_poll: list[Callable[[], None]] = []
        """Each is called about twice a second while runs train."""

    @property
    def stopping(self) -> bool:
        return bool(self._packer.stop.signals)

    @property
    def has_room(self) -> bool:
        """Whether a run like the last could start now."""
        return not self.stopping and self._packer.has_room(self._last_request)

    @property
    def under_way(self) -> set[str]:
        """The names of the runs that have been submitted and have not ended."""
        return set(self._jobs)

    def submit(self, name: str, steps: int | None = None) -> None:
        """Has a run train up to `steps`, by default its own, and then checkpoint and evaluate."""
        settings = self._folders.settings(name)
        self._last_request = request = self._request(settings)
        self._jobs[name] = _Job(settings, steps or settings.steps, request, time.monotonic())
        self._start(name)

    def outcomes(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each run's name and summary or error, with its `wall_seconds`, until none is left. More may be submitted.

        Runs that a signal stops give none. An error that would meet any run is raised.
        """
        for name, outcome in self._packer.run([], self._poll):
            job = self._jobs[name]
            if outcome["status"] == "finished":
                self._learn_needs(name, job)
            elif self.stopping or self._starts_again(name, job, outcome):
                continue
            del self._jobs[name]
            yield name, outcome | {"wall_seconds": time.monotonic() - job.began}

    def evaluate(self, name: str) -> dict[str, Any]:
        """Scores a run on held-out episodes while none trains. Gives what `eval --json` prints, or an error."""
        settings = self._folders.settings(name)
        request = self._request(settings)._replace(memory=self._max_memory)
        run = self._service(name, settings)
        service = PackagedService(pickle.dumps(run)) if self._limits.cluster else run
        task = Task(name, service, "evaluate", {"device": self._device(request)}, request)
        return dict(self._packer.run([task], self._poll)).get(name, {"error": "Stopped."})

    def _poll(self, running: list[str]) -> None:
        self.most_at_once = max(self.most_at_once, len(running))
        if (now := time.monotonic()) - self._polled_at > _POLL_SECONDS:
            self._polled_at = now
            for callback in self.on_poll:
                callback()

    def _request(self, settings: Settings) -> ResourceRequest:
        cores = int(min(self._max_cores, settings.busy_cores))
        share = min(self._max_memory, cores * self._memory_per_core)
        if known := self._needs.get(_shape(settings)):
            return ResourceRequest(cores, max(share, known.memory), known.gpu)
        wants_gpu = self._limits.device != "cpu" or settings.env_gpu_memory
        return ResourceRequest(cores, share, self._whole_gpu if wants_gpu else 0.0)

    def _learn_needs(self, name: str, job: _Job) -> None:
        if not job.refusals and _shape(job.settings) in self._needs:
            return
        plan = read_json(self._folders[name].plan)
        memory = min(job.request.memory, with_slack(plan["memory"]["peak_bytes"]))
        gpu_bytes = sum(gpu["planned_bytes"] for gpu in plan["gpus"])
        self._needs[_shape(job.settings)] = ResourceRequest(job.request.cores, memory, gpu_bytes)

    def _device(self, request: ResourceRequest) -> str:
        return self._limits.device.partition(":")[0] if request.gpu else "cpu"

    def _service(self, name: str, settings: Settings) -> RunService:
        run = RunService(self._folders[name].path, self._folders.consent, settings.env_inputs)
        return run.for_node() if self._limits.cluster else run

    def _start(self, name: str) -> None:
        job = self._jobs[name]
        settings, (cores, memory, gpu) = job.settings, job.request
        limits = {"cores": int(cores), "memory": max(1, memory), "device": self._device(job.request)}
        work = self._service(name, settings), {"steps": job.steps, **limits}
        envs = hashlib.sha256(to_json([settings.env, settings.eval.env, *settings.env_inputs]).encode()).hexdigest()
        # An idle trainer would hold its part of a GPU, and an env library would keep the last run's classes.
        service: Service = TrialService(int(cores), envs, keeps_trainer=not gpu and not self._folders.registers_envs)
        service = PackagedService(pickle.dumps(service)) if self._limits.cluster else service
        self._packer.submit(Task(name, service, "train", work, job.request, settings.supervise))

    def _starts_again(self, name: str, job: _Job, outcome: dict[str, Any]) -> bool:
        """Whether a run that has not finished gets another try. Raises if no other run would fare better."""
        code, no_worker = outcome.get("code"), outcome.get(NO_WORKER)
        no_machine = no_worker and outcome["status"] == "refused" and not job.refusals
        if (no_worker or code in _TRANSIENT) and job.attempts < _MAX_ATTEMPTS:
            job.attempts += 1
        elif no_machine or code in (*_TRANSIENT, *_NOT_THE_TRIALS_FAULT):
            raise RunError(f"{name} could not train: {outcome['error']}", code=code)
        elif code == "does_not_fit" and not no_worker and (larger := self._larger_request(job, outcome)):
            job.request, job.refusals = larger, job.refusals + 1
        else:
            return False
        self._start(name)
        return True

    def _larger_request(self, job: _Job, refusal: dict[str, Any]) -> ResourceRequest | None:
        """What the refused plan needs, and after that the largest machine. None if that cannot help."""
        planned = refusal["memory"]["peak_bytes"]
        if planned > self._max_memory:
            refusal["error"] = (
                f"It needs {format_size(planned)} of memory, and a run of this study can have "
                f"{format_size(self._max_memory)}. `snugrl plan` with its settings shows what would fit."
            )
            return None
        cores, memory, gpu = job.request
        if not job.refusals and memory < with_slack(planned) < self._max_memory:
            return ResourceRequest(cores, with_slack(planned), gpu)
        largest = ResourceRequest(cores, self._max_memory, self._whole_gpu if gpu else 0.0)
        return None if largest == job.request else largest


def _shape(settings: Settings) -> str:
    """A key that is equal for runs that need the same memory, because they differ only in floats and seeds."""
    floats = (prefix + key for prefix, own in learning_settings(settings).items() for key in own.tunable_keys)
    ignored = {*settings.tunable_keys, *floats, "seed", "steps", "cores", "memory", "device"}
    return to_json({key: value for key, value in flatten(settings.as_dict()).items() if key not in ignored})
