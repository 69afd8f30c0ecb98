"""Leaves a run on the CPU if `device=auto` has found it a GPU, and it is too small to gain from one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from snugrl.algorithms.resolve import settings_for_env
from snugrl.algorithms.traits import EnvTraits
from snugrl.config.algorithms import OffPolicySettings
from snugrl.config.references import UserCode
from snugrl.config.settings import NO_ENV, Settings
from snugrl.errors import InputError, RunError
from snugrl.resources import variables
from snugrl.resources.budget import Resources
from snugrl.runs.folder import RunFolder
from snugrl.runtime.choosing import TraitsJob
from snugrl.runtime.session import Session

# Multiply-adds for each step of all envs. They lie between the rows of benchmarks/gpu.py that gain and those that lose.
_LEAST_FOR_FUSED, _LEAST_FOR_HOST = 2e6, 15e6
_GATES = {"none": 0, "gru": 3, "lstm": 4}


def work_per_tick(settings: Settings, traits: EnvTraits) -> float:
    """Roughly the multiply-adds of one network for a step of all envs, with the learning that it brings about."""
    time_limit = None if traits.time_limit == EnvTraits.time_limit else traits.time_limit
    defaults = settings.algo.env_defaults(time_limit)
    algo, net = settings.algo.model_copy(update={k.removeprefix("algo."): x for k, x in defaults.items()}), settings.net
    weights = sum(a * b for a, b in itertools.pairwise((traits.obs_size, *net.hidden)))
    weights += 2 * _GATES[net.recurrent] * net.hidden[-1] ** 2
    if isinstance(algo, OffPolicySettings):
        uses = algo.updates_per_step * algo.batch_size * max(1, algo.window - algo.n_step)
    else:
        uses = getattr(algo, "epochs", 1)
    # A gradient costs three passes. A GPU trains the seeds of a JAX env together.
    return float(weights * settings.envs * traits.team_size * (1 + 3 * uses) * (settings.seeds if traits.jax else 1))


def why_too_small(settings: Settings, traits: EnvTraits) -> str | None:
    least, work = _LEAST_FOR_FUSED if traits.jax else _LEAST_FOR_HOST, work_per_tick(settings, traits)
    if work >= least or (traits.observation == "image" and settings.net.cnn):
        return None
    return (
        f"a step of all envs brings about {work / 1e6:.2g}M multiply-adds, and under {least / 1e6:g}M the wait for a "
        "GPU costs more than it saves. device=gpu uses it anyway"
    )


def with_auto_device(
    session: Session,
    settings: Settings,
    code: UserCode,
    resources: Resources,
    given: Sequence[str],
    folder: RunFolder | None = None,
) -> Resources:
    """`given` are the keys that the user set, until the first checkpoint. It builds the env in a process of its own."""
    if not (resources.gpu and settings.device == "auto") or _needs_gpu(settings, folder):
        return resources
    try:
        traits = replace(EnvTraits(**session.answer(TraitsJob(settings, code), variables.on_cpu(1, None))), gpu=True)
    except (InputError, RunError):  # It may need the GPU. If it is broken, the run's own probe says so.
        return resources
    if why := why_too_small(settings_for_env(settings, given, traits).settings if given else settings, traits):
        return replace(resources, gpus=(), reasons={**resources.reasons, "device": why})
    return resources


def _needs_gpu(settings: Settings, folder: RunFolder | None) -> bool:
    """Whether the run has a use for the GPU whatever its size, or its size cannot be told."""
    algo = settings.algo
    saved = (folder.checkpoints(seed).newest_manifest() for seed in settings.seed_list) if folder else ()
    return any(
        (
            settings.gpu_memory or settings.env_gpu_memory or settings.cluster or (settings.learners or 1) > 1,
            settings.policy_code or settings.named_policies or algo.abilities.recurrence == "built-in",
            settings.env == NO_ENV,
            not settings.supervise,  # The caller's own JAX would lose the GPU too.
            any(manifest["platform"]["device"] != "cpu" for manifest in saved if manifest),
        )
    )
