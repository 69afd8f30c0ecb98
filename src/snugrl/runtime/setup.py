"""What comes before training: probing the env, planning and compiling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from snugrl.algorithms.policies.groups import Roster, require_ranked_by_one, require_shareable
from snugrl.algorithms.resolve import settings_for_env
from snugrl.algorithms.support import resolve_for_env
from snugrl.config.references import UserCode
from snugrl.config.settings import NO_ENV, Settings
from snugrl.config.validation import with_changes
from snugrl.envs.importing import read_imported
from snugrl.envs.vector.env_calls import vector_size_error
from snugrl.errors import InputError, RefusedError, SnugError
from snugrl.learners import Learners
from snugrl.resources.budget import Resources
from snugrl.resources.device import local_learners, start_jax
from snugrl.resources.hindsight import resolve_hindsight
from snugrl.resources.learners import place_learners, require_room
from snugrl.resources.nodes import after_request
from snugrl.resources.planner import Planner
from snugrl.resources.probe import Probe, probe_env, with_dataset, with_eval_env
from snugrl.resources.storage import VMAP_WIDTH_KEY, StoredRun
from snugrl.resources.workers import choose_workers
from snugrl.runs.checkpoints import Checkpoint
from snugrl.runs.code import with_imported
from snugrl.runs.events import EnvProbed, Link, Planned
from snugrl.runs.folder import RunFolder
from snugrl.runs.plan import ChosenDefaults
from snugrl.runs.provenance import versions
from snugrl.runs.saving import RunSaver
from snugrl.runs.stored_weights import require_same_spec, write_spec
from snugrl.runs.summary import build_summary
from snugrl.runtime.cluster.connection import connect, own_node
from snugrl.runtime.evaluations import Evaluations
from snugrl.runtime.remote_learners import start_remote_learners
from snugrl.runtime.worker_factory import WorkerFactory
from snugrl.system.files import read_json, write_json
from snugrl.system.usage import reuse_freed_blocks
from snugrl.training.callbacks import Callbacks
from snugrl.training.checkpointer import Checkpointer, LastHealthy
from snugrl.training.programs import Programs
from snugrl.training.selfplay.opponents import Opponents
from snugrl.training.selfplay.setup import SelfPlay
from snugrl.training.video import require_frames
from snugrl.training.warm_start import INIT, WarmStart


class Setup:
    """All that the seeds of a run share in one process: the env's probe, the plan and the compiled programs.

    Args:
        path: The run's folder, if it has one.
        given: The keys that the user set. The others take their defaults once the env is built.
        restarts: How many the run has left, for replacing workers.
        sends_rows: Whether the calling process has callbacks.
    """

    probe: Probe
    worker_factory: WorkerFactory

    def __init__(
        self,
        settings: Settings,
        code: UserCode,
        resources: Resources,
        path: Path | None,
        link: Link,
        given: Sequence[str] = (),
        restarts: int = 0,
        *,
        sends_rows: bool = False,
    ) -> None:
        self.settings, self.code, self.link, self._path = settings, code, link, path
        self.leaked: int | None = None
        """The env calls that the trainer before had made, if its envs leaked."""
        stored = _stored_run(settings, path)
        with ExitStack() as stack:
            self._resources = resources
            remote = self._join_cluster(stack, settings.cluster) if settings.cluster else None
            self._device = start_jax(self._resources)
            self._probe_env(stored, restarts)
            defaults = self._adapt_defaults(given, restarts) if given else []
            self.settings, hindsight = resolve_hindsight(self.settings, self.probe)
            settings, resources = self.settings, self._resources
            resolve_for_env(settings, self.probe.spec)  # A wrong algorithm is refused before any worker starts.
            require_ranked_by_one(settings, self.probe.spec)
            self._require_vector_env_fits()
            if not stored:
                require_shareable(settings, self.probe.spec)
            workers = choose_workers(settings, self.probe, resources)
            if workers.workers and not settings.needs_workers:
                found = self.worker_factory.probe(stored.stacks if stored else None, workers.workers)
                self.probe = replace(found, dataset=self.probe.dataset)
            # Read now, since by the first checkpoint they may have been edited.
            self._imported = read_imported() | dict(self.probe.imported)
            self.worker_factory.code = with_imported(code, self._imported)
            if stored:
                require_same_spec(self.folder, self.probe.spec)
            self.selfplay = self._self_play() if self.probe.spec.players else None
            if settings.eval.video:
                require_frames(settings, code, self.probe.eval_env, link.beat)
            # Before the plan, which counts what they import.
            self.callbacks = Callbacks(settings.callbacks, code, link, self.seeds, sends_rows=sends_rows)
            with nullcontext(remote) if remote else local_learners(resources) as learners:
                planner = Planner(self.probe, resources, stored, workers, code, learners)
                self.plan, self._programs, self.placements, self.width = planner.plan(settings)
            for each in (each for each in self.plan.processes if each.role == "learner"):
                require_room(resources.remote_learners, each.memory_bytes, each.gpu_bytes)
            self.plan = self.plan.model_copy(
                update={"defaults": defaults, "adjustments": [*self.plan.adjustments, *hindsight]}
            )
            if self._programs and (seeds := self._without_weights(self.seeds)):
                account = self._warm_start.read(seeds[0])[1]
                self.plan = self.plan.model_copy(update={"notes": [*self.plan.notes, account]})
            self.close = stack.pop_all().close

    @cached_property
    def folder(self) -> RunFolder:
        assert self._path is not None
        return RunFolder(self._path)

    @property
    def seeds(self) -> range:
        """Those of this trainer."""
        return self.settings.seed_list[self._resources.trainer :: self._resources.trainers]

    @property
    def seconds_per_seed(self) -> float:
        """Each seed's share of `stop.time`."""
        return (self.settings.stop.time or math.inf) / len(self.seeds)

    @cached_property
    def evaluations(self) -> Evaluations:
        return Evaluations(self.programs.train_spec, self.link)

    @cached_property
    def _warm_start(self) -> WarmStart:
        return WarmStart(self.programs.train_spec, self.link.note)

    def _without_weights(self, seeds: Sequence[int]) -> list[int]:
        """The seeds that have yet to take their weights from `init_from`."""
        if not self.settings.starts_from_a_run:
            return []
        kinds = ("step", INIT) if self._path else ()
        return [seed for seed in seeds if not any(self.folder.checkpoints(seed).newest_first(kind) for kind in kinds)]

    @property
    def programs(self) -> Programs:
        if self._programs is None:
            raise RefusedError(str(self.plan), code="does_not_fit", details=self.plan.as_dict())
        return self._programs

    def start(self, seeds: Sequence[int]) -> dict[int, Checkpoint | None]:
        """Announces the plan, or refuses a run that does not fit. Gives the checkpoint that each seed goes on from."""
        programs, folder = self.programs, self.folder
        # Before anything is written, so that a folder whose checkpoints are all damaged stays as it is.
        latest = {seed: folder.checkpoints(seed).latest(salvage=self.settings.skips_damaged_replay) for seed in seeds}
        for seed in self._without_weights(seeds):
            self._warm_start.store(seed, folder.checkpoints(seed))
        self.link.emit(Planned(self.plan))
        with folder.write_lock():
            write_spec(folder, self.probe.spec)
        if self.settings.supervise and not self._resources.gpu:
            reuse_freed_blocks(programs.working_bytes)
        for seed, (start, damaged) in latest.items():
            self.checkpointer(seed).quarantine(damaged, start)
        return {seed: start for seed, (start, _) in latest.items()}

    def checkpointer(self, seed: int, until: LastHealthy | None = None) -> Checkpointer:
        """With `until`, for a seed that trains again only to save that state."""
        # All that must stay the same for a resumed run to give the same bits.
        resources = self._resources
        platform = {"device": self._device, "processor": resources.machine.processor, "threads": resources.threads}
        platform |= {VMAP_WIDTH_KEY: self.programs.vmap_width, "learners": resources.learners, **versions()}
        if self.settings.has_actors:
            platform["actors"] = self.plan.workers
        made = Checkpointer(self.folder, self.settings, seed, platform, self.link, wins=self.probe.spec.wins)
        made.imported, made.until, made.log.roster = self._imported, until, Roster.of(self.settings, self.probe.spec)
        if until is None:
            made.log.listener, made.leaked = self.callbacks, self.leaked
        return made

    def save_seed(self, seed: int, path: Path) -> Path:
        """Copies one seed's newest checkpoint and records to `path`, as a run of its own."""
        settings = with_changes(self.folder.read_settings(), {"seed": seed, "seeds": 1})
        # The summary says whose save it is, since a restarted trainer may save there again. A resume rewrites it.
        saver, target = RunSaver(self.folder, self._resources.machine), RunFolder(path)
        own = f"{self.folder.path.resolve()}, begun {read_json(self.folder.provenance).get('started')}, seed {seed}"
        if target.summary.exists() and read_json(target.summary).get("saved_by") == own:
            saver.remember(path, target.checkpoints(seed).newest_manifest())
        with saver.saving(path, settings) as folder:
            summary = build_summary(folder, settings, "saved", None, measured_bytes=0, extra_seconds={})
            write_json(folder.summary, {**summary, "saved_by": own})
        return path

    def saves_after(self, fault: SnugError) -> bool:
        """Whether the run ends here, and there is time to save its last healthy state."""
        return not self.worker_factory.restarts.allows(fault) and not self.link.stopping()

    def _join_cluster(self, stack: ExitStack, address: str) -> Learners | None:
        """Starts the learners that the run has there, if any."""
        settings, nodes = self.settings, stack.enter_context(connect(address, self._resources.lost_nodes))
        self._resources = resources = replace(self._resources, nodes=tuple(nodes))
        if not settings.learners_on_cluster:
            return None
        node, host = own_node()
        placed = tuple(place_learners(settings, resources, node))
        if len(placed) + 1 < resources.learners:
            self.link.note(f"The remaining nodes have room for learners={len(placed) + 1}, which it goes on with.")
        for taken, request in placed:
            nodes = after_request(nodes, taken, request)
        self._resources = replace(resources, nodes=tuple(nodes), learners=len(placed) + 1, remote_learners=placed)
        if not placed:
            return None
        return stack.enter_context(start_remote_learners(settings, self._resources, host, self.link))

    def _probe_env(self, stored: StoredRun | None, restarts: int) -> None:
        settings, stacks = self.settings, stored.stacks if stored else None
        self.worker_factory = WorkerFactory(settings, self.code, self._resources, self.link, restarts)
        probe, beat = None, self.link.beat
        if settings.needs_workers:
            probe = self.worker_factory.probe(stacks, settings.workers or 1)
        elif settings.env != NO_ENV:
            probe = probe_env(settings, self.code, settings.envs, beat, survey=bool(settings.replay), stacks=stacks)
        probe = with_dataset(probe, settings) if settings.data or not probe else probe
        self.probe = probe if settings.needs_workers else with_eval_env(probe, settings, self.code, beat)

    def _adapt_defaults(self, given: Sequence[str], restarts: int) -> list[ChosenDefaults]:
        """Gives the settings that the user has not set the defaults for this env's traits."""
        before, traits = self.settings, replace(self.probe.traits, gpu=bool(self._resources.gpu))
        if traits.agents == "game" and not before.algo.abilities.self_play:
            return []  # It is about to be refused.
        self.settings, reasons, presets = settings_for_env(before, given, traits)
        self._resources = replace(self._resources, reasons={**self._resources.reasons, **reasons})
        self.link.ask(EnvProbed(vars(traits)))
        self.worker_factory.settings = self.settings
        if (self.settings.envs, self.settings.selfplay) != (before.envs, before.selfplay):
            self._probe_env(None, restarts)
        return [ChosenDefaults(scope=each.scope, why=each.why, settings=each.settings) for each in presets]

    def _require_vector_env_fits(self) -> None:
        settings, vector = self.settings, self.probe.vector
        if vector and vector.num_envs not in (None, settings.envs):
            raise vector_size_error(settings, vector.num_envs or 0, settings.envs)
        if vector and vector.is_live and settings.eval.every and not settings.evaluates_elsewhere:
            raise InputError(
                "Evaluating during training needs a second vector env, and a live one cannot be copied. "
                "Give another as eval.env, or give a function that builds one.",
                code="live_env",
            )

    def _self_play(self) -> SelfPlay:
        settings, spec, link = self.settings, self.probe.spec, self.link
        with self.folder.write_lock() if self._path else nullcontext():
            opponents = Opponents(spec, settings.envs, self.code, link.beat, link.note, settings.policy_code)
            return SelfPlay(settings, spec, opponents, self._path, self.code)


def _stored_run(settings: Settings, path: Path | None) -> StoredRun | None:
    if path is None:
        return None
    folder = RunFolder(path)
    manifests = [manifest for seed in settings.seed_list if (manifest := folder.checkpoints(seed).newest_manifest())]
    under_way = [manifest for manifest in manifests if manifest["step"] < settings.steps]
    if not manifests:
        return None
    return StoredRun.of(folder.checkpoint_bytes(), (under_way or manifests)[0], under_way=bool(under_way))
