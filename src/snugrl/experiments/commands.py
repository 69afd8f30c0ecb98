"""Each command, from settings by dotted key to the object that `--json` prints."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugrl.algorithms.resolve import (
    absolute_paths,
    given_keys,
    merge_config,
    resolve,
    resolve_env,
    resolve_with_reasons,
)
from snugrl.config.keys import flatten
from snugrl.config.local_modules import collect_sources
from snugrl.config.policies import NETWORK
from snugrl.config.references import OBJECT_PREFIX, UserCode, anchor_opponent
from snugrl.config.settings import Settings
from snugrl.config.validation import with_changes
from snugrl.envs.importing import imports_restored
from snugrl.errors import InputError, needs_extra
from snugrl.experiments.jobs import CheckJob, EvalJob, ExportJob, PlanJob, RecordJob, SettingsJob
from snugrl.experiments.supervised_run import SupervisedRun
from snugrl.resources import variables
from snugrl.resources.budget import CUDA_CONTEXT, Resources, allocate_resources, gpu_for_envs, gpu_share_bytes
from snugrl.resources.other_machine import resources_elsewhere
from snugrl.runs.branching import checkpoint_step, parse_step
from snugrl.runs.code import read_stored_code
from snugrl.runs.edits import network_code
from snugrl.runs.folder import RunFolder
from snugrl.runs.init_from import with_inherited
from snugrl.runs.objects import named_opponent, pack_objects
from snugrl.runs.reopening import code_to_play, reopen
from snugrl.runs.results import EvalResult, ExportResult, RecordResult
from snugrl.runs.resuming import eval_changes, eval_settings, require_learning_anew
from snugrl.runs.summary import Summary
from snugrl.runs.trust import DEFAULT_CONSENT, Consent, code_keys, code_references
from snugrl.runtime.auto_device import with_auto_device
from snugrl.runtime.choosing import with_algorithm
from snugrl.runtime.opening import branched_run, new_run, resume_command, resumed_run
from snugrl.runtime.session import Session
from snugrl.runtime.supervisor.footprint import measure_footprint
from snugrl.runtime.supervisor.kept_trainer import KeptTrainer
from snugrl.system.limits import inspect_machine

if TYPE_CHECKING:
    from snugrl.experiments.check import CheckResult


@imports_restored()
def plan(given: Mapping[str, Any], config: Path | None, consent: Consent = DEFAULT_CONSENT) -> dict[str, Any]:
    machine = given.get("machine")
    given, code = pack_objects({key: value for key, value in given.items() if key != "machine"}, config, consent)
    (flat,) = with_own_settings([merge_config(given, config)], code)
    settings, reasons, _ = resolve_with_reasons(flat)
    here = machine is None
    resources = allocate_resources(settings, Path("runs")) if here else resources_elsewhere(settings, machine)
    code, keys = collect_sources(settings.code_names, code), given_keys(flat)
    with Session().opened(settings.cores) as session:
        resources = with_auto_device(session, settings, code, replace(resources, reasons=reasons), keys)
        return session.answer(PlanJob(settings, code, resources, given=keys), resources.environment())


def with_own_settings(flats: Sequence[dict[str, Any]], code: UserCode, out: Path | None = None) -> list[dict[str, Any]]:
    """Each set of dotted keys, completed by `auto`, a run that it starts from, and an algorithm of the user's."""
    flats = with_inherited(with_algorithm(flats, code, out), out)
    own = [flat for flat in flats if ":" in str(flat.get("algo.name"))]
    if not own:
        return list(flats)
    code = collect_sources(dict.fromkeys(str(flat["algo.name"]) for flat in own), code)
    asking = resolve_env({"env": "none"} | {key: own[0][key] for key in ("timeout", "supervise") if key in own[0]})
    # Without a child, JAX is imported here for good, and would keep these variables.
    environment = variables.on_cpu(1, None) if asking.supervise else {}
    with Session().opened() as session:
        added = iter(session.answer(SettingsJob(asking, code, own), environment)["added"])
    # Again, now that the parent of a subclass is known.
    return with_inherited([flat | next(added) if flat in own else flat for flat in flats], out)


def require_resumable(
    folder: RunFolder, changes: Mapping[str, Any], consent: Consent = DEFAULT_CONSENT, command_for: Path | None = None
) -> Settings:
    """The settings that `resume` would go on with, or its refusal. That gives a command for `command_for`."""
    command = resume_command(command_for or folder.location)
    return reopen(folder, changes, UserCode(), consent, command=command).settings


@imports_restored()
def plan_stored(path: Path, changes: Mapping[str, Any], consent: Consent = DEFAULT_CONSENT) -> dict[str, Any]:
    """What `resume` would need."""
    folder = RunFolder(path)
    run = reopen(folder, changes, UserCode(), consent, command=resume_command(folder.location))
    resources = allocate_resources(run.settings, folder.location)
    with Session().opened(run.settings.cores) as session:
        resources = with_auto_device(session, run.settings, run.code, resources, run.given, folder)
        return session.answer(PlanJob(run.settings, run.code, resources, path, run.given), resources.environment())


@measure_footprint()
@imports_restored()
def train(
    given: Mapping[str, Any],
    config: Path | None,
    out: Path | None,
    consent: Consent = DEFAULT_CONSENT,
    *,
    resume: bool = False,
) -> Summary:
    if resume and not out:
        raise InputError("--resume needs the folder to start or go on in. Add --out DIR.", code="invalid_argument")
    given, code = pack_objects(given, config, consent)
    (flat,) = with_own_settings([merge_config(given, config)], code, out)
    if config and "steps" in given and "algo.schedule_steps" not in given:
        require_learning_anew(resolve(flat))
    with Session().opened() as session, new_run(flat, code, out, consent, resume=resume) as run:
        return SupervisedRun(session, run).train()


@measure_footprint()
@imports_restored()
def resume(
    path: Path,
    changes: Mapping[str, Any],
    step: object,
    out: Path | None,
    consent: Consent = DEFAULT_CONSENT,
    kept: KeptTrainer | None = None,
) -> Summary:
    if (start := checkpoint_step(step)) is not None and out is None:
        raise InputError(
            "Going on from an earlier step would overwrite what came after. Add --out DIR to branch.",
            code="needs_branch",
        )
    changes, given = pack_objects(changes, None, stored=RunFolder(path).read_settings())
    source = path, changes, given, consent
    with Session(kept).opened() as session, branched_run(*source, start, out) if out else resumed_run(*source) as run:
        return SupervisedRun(session, run).train()


@imports_restored()
def evaluate(
    path: Path,
    changes: Mapping[str, Any],
    seed: int | None,
    step: object,
    opponent: Any = None,
    video: Path | None = None,
    consent: Consent = DEFAULT_CONSENT,
    entrants: Sequence[Any] | None = None,
) -> EvalResult:
    """`entrants` asks for cross-play, between the run's seeds and these."""
    settings, code, resources, notes = _ready_to_play(path, changes, video, consent)

    def named(player: Any, name: str) -> str:
        return anchor_opponent(named_opponent(player, code, name, in_this_process=not settings.supervise), Path.cwd())

    opponent = None if opponent is None else named(opponent, "opponent")
    others = None if entrants is None else [named(each, f"opponent-{index}") for index, each in enumerate(entrants)]
    with Session().opened(settings.cores) as session:
        for note in notes:
            session.display.say(f"Note: {note}")
        film = video and video.absolute()
        job = EvalJob(settings, code, resources, path, seed, parse_step(step), opponent, film, others)
        return session.answer(job, resources.environment() | (variables.for_recording() if video else {}))


@imports_restored()
def record(
    path: Path, out: str, changes: Mapping[str, Any], seed: int | None, step: object, consent: Consent = DEFAULT_CONSENT
) -> RecordResult:
    settings, code, resources, notes = _ready_to_play(path, changes, None, consent)
    with Session().opened(settings.cores) as session:
        for note in notes:
            session.display.say(f"Note: {note}")
        job = RecordJob(settings, code, resources, path, seed, parse_step(step), out)
        return session.answer(job, resources.environment())


def _ready_to_play(
    path: Path, changes: Mapping[str, Any], video: Path | None, consent: Consent
) -> tuple[Settings, UserCode, Resources, list[str]]:
    """All that a trainer needs to play a stored run's policies, and notes on its code."""
    folder = RunFolder(path)
    stored = folder.read_settings()
    # An object that could not be pickled is given again.
    lacking = {name for name in stored.code_names if name.startswith(OBJECT_PREFIX)}
    lacking -= {OBJECT_PREFIX + name for name in read_stored_code(folder.code).code.objects}
    flat = flatten(stored.as_dict())
    again = [key for key in code_keys(flat) if lacking & {*code_references({key: flat.get(key)})}]
    changes = eval_changes(changes, ("device", "env_gpu_memory", "timeout", "supervise", *again))
    changes, given = pack_objects(changes, None, stored=stored)
    # A policy trained on a GPU can be scored anywhere.
    anywhere = {"device": "auto", "gpu_memory": "auto", "workers": 0, "cluster": "none", "learners": 1}
    settings = eval_settings(stored, {**anywhere, **changes, "envs": stored.envs}, video)
    names = [*settings.for_evaluation().env_code, *network_code(stored)]
    typed = code_references(absolute_paths(changes, Path.cwd()))
    code, notes = code_to_play(folder, names, consent, given, typed)
    resources = allocate_resources(settings, path)
    if resources.env_gpu:
        # All copies are on one card here, so fewer may play side by side than in training.
        gpu = resources.gpu or resources.env_gpu
        room = gpu.free_bytes - (2 * CUDA_CONTEXT if resources.gpu else 0)
        settings = with_changes(
            settings, {"envs": max(1, min(settings.envs, room // gpu_share_bytes(gpu, settings.env_gpu_memory)))}
        )
    return settings, code, resources, notes


def export(
    path: Path,
    file: Path,
    seed: int | None,
    step: object,
    player: Any,
    consent: Consent = DEFAULT_CONSENT,
    policy: str | None = None,
) -> ExportResult:
    if file.suffix.lower() != ".onnx" or not file.parent.is_dir() or file.is_dir():
        raise InputError(f"{file}: give a file that ends in .onnx, in a folder that exists.", code="bad_output_file")
    settings = with_changes(RunFolder(path).read_settings(), {"supervise": True})
    if policy is None and (own := [name for name, each in settings.named_policies.items() if each.acts != NETWORK]):
        message = f"The policy {own[0]} has no network to export. Name one that has, with --policy NAME."
        raise InputError(message, code="not_exportable")
    if settings.policy_code:
        read_stored_code(RunFolder(path).code).trusted(settings.policy_code, path, consent)
    if not all(map(importlib.util.find_spec, ("jax2onnx", "onnxruntime"))):
        raise InputError(needs_extra("export", "onnx"), code="missing_extra")
    # onnxruntime would report its use to its makers.
    environment = variables.on_cpu(1, None) | {"ORT_DISABLE_TELEMETRY": "1"}
    with Session().opened() as session:
        return session.answer(ExportJob(settings, path, file, seed, parse_step(step), player, policy), environment)


@imports_restored()
def check(given: Mapping[str, Any]) -> CheckResult:
    given, code = pack_objects(given, None)
    settings, machine = resolve_env(given), inspect_machine(Path())
    gpu = gpu_for_envs(settings, machine)
    share = gpu_share_bytes(gpu, settings.env_gpu_memory) / gpu.total_bytes if gpu else 0.0
    environment = variables.for_worker(machine.cores.amount, gpu, share, actor=False)
    with Session().opened() as session:
        return session.answer(CheckJob(settings, collect_sources(settings.code_names, code)), environment)
