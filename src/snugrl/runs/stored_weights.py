"""Reads a run's spaces and a seed's weights. No code from the folder is run unless it is trusted."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax

from snugrl.algorithms.base import Algorithm
from snugrl.algorithms.build import build_algorithm
from snugrl.compiling import from_named_arrays
from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.envs.importing import imports_restored
from snugrl.envs.spec import Spec
from snugrl.envs.step import strip_prefix
from snugrl.errors import InputError
from snugrl.runs.checkpoints import POLICY, SNAPSHOTS, Checkpoint
from snugrl.runs.code import read_stored_code, require_objects
from snugrl.runs.folder import RunFolder
from snugrl.runs.stored_policies import read_spec
from snugrl.runs.trust import Consent
from snugrl.system.files import FORMAT, to_json, write_json


def write_spec(folder: RunFolder, spec: Spec) -> None:
    write_json(folder.spec, {"format": FORMAT, **spec.to_json()})


def require_same_spec(folder: RunFolder, spec: Spec) -> None:
    stored = read_spec(folder)
    # A team's limit on an episode sets the length of the sequences in its replay buffer.
    ignored = {} if spec.team else {"max_steps": None}
    if to_json(stored.to_json() | ignored) != to_json(spec.to_json() | ignored):
        raise InputError(
            f"The env's spaces have changed since {folder.path} was trained.\n"
            f"  then: {stored}\n  now:  {spec}\nPut the env back as it was, or start a new run.",
            code="spaces_changed",
        )


def acting_code(folder: RunFolder, settings: Settings, *, trust_code: bool) -> UserCode:
    """The user's code that a run's policy needs."""
    if not settings.policy_code:
        return UserCode()
    if not trust_code:
        raise InputError(
            f"The policy in {folder.path} needs the code {' and '.join(settings.policy_code)}, which loading would "
            "run. If you trust it, pass trust_code=True.",
            code="untrusted_code",
        )
    stored = read_stored_code(folder.code).trusted(settings.policy_code, folder.path, Consent(trust_code=True))
    code = stored.edited(moved_too=False)
    require_objects(settings.policy_code, code, "evaluate")
    for file in (file for file, new in stored.edits.items() if code.sources[file] is new):
        warnings.warn(f"{file} has changed since the run began. The changed file is used.", stacklevel=4)
    return code


def acting_algorithm(settings: Settings, spec: Spec, code: UserCode) -> Algorithm:
    """Builds a run's algorithm for acting only, and so without the code that only learning needs."""
    with imports_restored() if settings.policy_code else nullcontext():
        return build_algorithm(settings.for_acting(), spec, code)


def weight_shapes(algorithm: Algorithm, spec: Spec) -> Any:
    return jax.eval_shape(lambda: algorithm.weights(algorithm.init(jax.random.key(0), spec)))


def find_policy(
    folder: RunFolder, settings: Settings, seed: int, step: int | str | None, warn: Callable[[str], None]
) -> Checkpoint:
    """The checkpoint or self-play snapshot that holds a seed's policy at `step`. With None, the newest intact one."""
    settings.require_seed(seed, folder.path)
    if isinstance(step, int) and not any(each.matches_step(step) for each in folder.checkpoints(seed).newest_first()):
        snapshots = (each for kind in SNAPSHOTS for each in folder.snapshots(seed).newest_first(kind))
        if snapshot := next((each for each in snapshots if each.matches_step(step)), None):
            if damage := snapshot.damage():
                raise InputError(f"{damage} Restore it from a copy of the run.", code="damaged_checkpoint")
            return snapshot
    if step is not None:
        return folder.checkpoints(seed).at(step, only=POLICY)
    checkpoint, damaged = folder.checkpoints(seed).latest(only=POLICY)
    if checkpoint is None:
        message = f"Seed {seed} of {folder.path} has no checkpoint yet. Resume the run first."
        raise InputError(message, code="no_checkpoint")
    for damage in damaged.values():
        warn(f"{damage} The checkpoint at step {checkpoint.step:,} is used instead.")
    return checkpoint


def read_weights(checkpoint: Checkpoint, shapes: Any, policy: str | None = None) -> Any:
    """With `policy`, those of one of several."""
    arrays = checkpoint.read(POLICY)
    return from_named_arrays(shapes, strip_prefix(policy, arrays) if policy else arrays)
