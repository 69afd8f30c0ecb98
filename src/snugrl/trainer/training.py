"""Plans a run and, if it fits, trains its seeds in turn with the same compiled programs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.errors import RefusedError
from snugrl.machine.usage import release_freed_memory, reuse_freed_blocks
from snugrl.planner.estimate import extra_eval_envs
from snugrl.planner.planner import Planner
from snugrl.planner.probe import Probe, probe_env
from snugrl.planner.resources import Resources
from snugrl.planner.storage import Past
from snugrl.pools.env_calls import open_envs
from snugrl.pools.inline import InlinePool
from snugrl.runners.programs import Programs
from snugrl.runs.checkpoints import Checkpoint
from snugrl.runs.folder import RunFolder
from snugrl.runs.provenance import versions
from snugrl.runs.stored_weights import require_same_spec, write_spec
from snugrl.runs.summary import seed_result
from snugrl.trainer.device import start_jax
from snugrl.trainer.job import Link
from snugrl.trainer.seed_run import SeedRun
from snugrl.trainer.seed_state import SeedState


def plan(settings: Settings, code: UserCode, resources: Resources, link: Link) -> dict[str, Any]:
    start_jax(resources)
    probe = probe_env(settings, code, settings.envs, link.beat, survey=bool(settings.replay))
    return Planner(probe, resources).plan(settings)[0].as_dict()


def train(settings: Settings, code: UserCode, resources: Resources, path: Path, link: Link) -> dict[str, Any]:
    folder, platform = RunFolder(path), _platform(resources)
    manifest = next(filter(None, (folder.checkpoints(seed).newest_manifest() for seed in settings.seed_list)), None)
    past = Past.of(folder.checkpoint_bytes(), manifest) if manifest else None
    probe = probe_env(
        settings, code, settings.envs, link.beat, survey=bool(settings.replay), stacks=past.stacks if past else None
    )
    if past:
        require_same_spec(folder, probe.spec)
    made, programs = Planner(probe, resources, past).plan(settings)
    if programs is None:
        raise RefusedError(str(made), details=made.as_dict())
    # Before anything is written, so that a folder whose checkpoints are all damaged stays as it is.
    starts = {seed: folder.checkpoints(seed).latest(salvage=settings.salvages) for seed in settings.seed_list}
    link.emit("plan", made.as_dict())
    write_spec(folder, probe.spec)
    if settings.supervise and not resources.gpu:
        reuse_freed_blocks(programs.working_bytes)
    for seed, (start, damaged) in starts.items():
        state = SeedState(folder, settings, seed, platform, link)
        state.set_aside(damaged, start)
        if seed_result(folder, settings, seed) is None:
            if link.stopping() or not _train_seed(programs, probe, code, state, start, link):
                return {"finished": False}
            release_freed_memory()
    return {"finished": True}


def _train_seed(
    programs: Programs, probe: Probe, code: UserCode, state: SeedState, start: Checkpoint | None, link: Link
) -> bool:
    settings, evaluator = programs.blueprint.settings, programs.evaluator
    if probe.jax_env:
        loop = programs.loop(state.seed, None, state.spill_folder)
        return SeedRun(programs, loop, state, link, evaluator.pool if evaluator else None).run(start)
    # Fresh envs for each seed, so that what one seed leaves in them cannot reach the next.
    copies = settings.envs + extra_eval_envs(settings, probe)
    with open_envs(settings, code, range(copies), link.beat) as envs:
        pool = InlinePool(envs[: settings.envs], probe.spec, link.beat, settings.threads or 1)
        eval_pool = None
        if evaluator:
            eval_pool = InlinePool(
                envs[settings.envs :] or envs[: evaluator.envs], probe.spec, link.beat, settings.threads or 1
            )
        lent = pool if copies == settings.envs else None
        return SeedRun(programs, programs.loop(state.seed, pool, state.spill_folder), state, link, eval_pool, lent).run(
            start
        )


def _platform(resources: Resources) -> dict[str, Any]:
    """All that must stay the same for a resumed run to give the same bits."""
    hardware = {"device": start_jax(resources), "processor": resources.machine.processor}
    return {**hardware, "threads": resources.threads, **versions()}
