"""Which settings may change when a run is resumed, branched or evaluated."""

from __future__ import annotations

import importlib.util
import json
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from snugrl.algorithms.policies.resolving import learning_settings, policy_settings
from snugrl.algorithms.resolve import absolute_paths, validate, with_evaluations, without_decay
from snugrl.config.keys import ENV_ARGUMENTS, EVAL_ENV_ARGS, flatten, nest
from snugrl.config.policies import split_policy_key
from snugrl.config.schedules import is_schedule
from snugrl.config.secrets import HIDDEN, redact
from snugrl.config.settings import Settings, StopSettings
from snugrl.config.validation import with_changes
from snugrl.config.yaml_file import require_few_values
from snugrl.errors import InputError, needs_extra

# These leave the experiment as it is.
_ON_RESUME = frozenset(
    {"steps", "seeds", "workers", "cores", "threads", "device", "memory", "timeout", "max_restarts", "supervise"}
    | {"checkpoint_every", "checkpoint_keep", "log_every", "log_episodes", "replay.storage", "replay.skip_damaged"}
    | {"cluster", "gpu_memory", "env_gpu_memory", "seeds_per_wave", "learners"}
    | {"loggers", "callbacks", "wandb.project", "wandb.entity"}
    | {"eval.episodes", "eval.max_steps", "eval.every", "eval.greedy", "greedy_policy"}
    | {"eval.env", "eval.best_by", "eval.video", *(f"stop.{rule}" for rule in StopSettings.model_fields)}
)


def resumed_settings(stored: Settings, changes: Mapping[str, Any], *, branching: bool) -> Settings:
    """`stored` with `changes` applied, or an error that names each one that cannot be."""
    require_few_values(nest(changes))
    settings = validate(flatten(stored.as_dict()) | absolute_paths(without_decay(changes), Path.cwd()))
    before, after = flatten(stored.as_dict()), flatten(settings.as_dict())
    kept = {key: before[key] for key in ("algo.schedule_steps", "log_every") if after[key] is None}
    before, after, problems = redact(before), redact(after), []
    for key in changes:
        if key not in after and key.startswith("replay."):
            problems.append(f"{key} does not apply, since each policy of this run has a replay buffer of its own.")
        if before.get(key) == after.get(key):
            continue
        was = f"{key} is {before.get(key, before.get(split_policy_key(key)[1]))} in this run"
        if not may_change(key, before, after):
            if is_fixed(key, stored):
                problems.append(f"{was}, and cannot change once it has started. Start a new run for {after.get(key)}.")
            elif not branching:
                problems.append(f"{was}, and changing it makes another experiment. Branch: --from STEP --out DIR.")
        elif key == "seeds" and settings.seeds < stored.seeds and not branching:
            problems.append(f"{was}, and can only grow.")
        elif key in ("workers", "cluster") and _moves_to_actors(stored, settings):
            problems.append(f"{was}, and {stored.algo.name} cannot move from the trainer to actors. Leave it out.")
    if problems:
        raise InputError("\n".join(problems), code="fixed_setting")
    return with_evaluations(with_changes(settings, kept))


def may_change(key: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """Whether a resume may make this change. Both sides are by dotted key, with their secrets redacted."""
    if key == "algo.schedule_steps":  # There is no other way to extend a run whose learning rate ends at 0.
        ends = any(
            (own.endswith("algo.lr_decay_to") and value == 0) or (own.endswith("algo.lr") and is_schedule(value))
            for own, value in before.items()
        )
        return ends and isinstance(before[key], int) and (after[key] or 0) > before[key]
    if key.startswith("env_args."):  # A secret may move to an environment variable.
        return HIDDEN in str(before.get(key)) and "${env:" in str(after.get(key))
    return key in _ON_RESUME or key.startswith(EVAL_ENV_ARGS)


def is_fixed(key: str, settings: Settings) -> bool:
    """Whether even a branch cannot change a setting that a resume may not."""
    policy, key = split_policy_key(key)
    if policy is not None and key.startswith("algo."):  # What else a policy has of its own may shape the loop.
        return key not in policy_settings(settings, policy).tunable_keys
    if key in ("replay.alpha", "replay.beta"):
        return False
    return not key.startswith("algo.") or key.removeprefix("algo.") in settings.algo.fixed_settings


def require_learning(stored: Settings, settings: Settings, changes: Mapping[str, Any], command: str) -> None:
    """Refuses new steps at a learning rate of 0. `command` is what the user typed, without `changes`."""
    end, same = _lr_ends_at(settings), (settings.algo, settings.policies) == (stored.algo, stored.policies)
    if settings.steps <= (end or settings.steps) or (settings.steps <= stored.steps and same):
        return
    if end != settings.algo.schedule_steps:
        require_learning_anew(settings)
    typed = {key: value for key, value in changes.items() if not key.startswith(ENV_ARGUMENTS)}
    typed |= {"steps": settings.steps, "algo.schedule_steps": settings.steps}
    words = (f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in typed.items())
    raise InputError(
        f"{_zero_lr_message(settings)} Stretch the schedule over the new total:\n  {command} {shlex.join(words)}",
        code="schedule_ended",
    )


def require_learning_anew(settings: Settings) -> None:
    """The same, for a config file that is given more steps than its schedule has."""
    if settings.steps > (end := _lr_ends_at(settings) or settings.steps):
        stretches = end == settings.algo.schedule_steps
        fix = (
            f"Add algo.schedule_steps={settings.steps}."
            if stretches
            else "Give another algo.lr, in a new run or a branch."
        )
        raise InputError(f"{_zero_lr_message(settings)} {fix}", code="schedule_ended")


def _lr_ends_at(settings: Settings) -> int | None:
    """The first step from which a policy's learning rate is 0."""
    return min(filter(None, (own.algo.lr_ends_at for own in learning_settings(settings).values())), default=None)


def _zero_lr_message(settings: Settings) -> str:
    return (
        f"The learning rate falls to 0 at step {_lr_ends_at(settings):,}, so the steps "
        f"from there to {settings.steps:,} could learn nothing."
    )


def _moves_to_actors(stored: Settings, settings: Settings) -> bool:
    """A trainer that acts may checkpoint inside a rollout, which actors cannot take up."""
    return stored.has_actors and stored.workers == 0 and settings.workers != 0


EVAL_KEYS = ("eval.episodes", "eval.max_steps", "eval.greedy", "eval.env")
_EPISODES, _VIDEO_EPISODES = 10, 3


def eval_changes(given: Mapping[str, Any], others: Collection[str] = ()) -> dict[str, Any]:
    """The settings of one evaluation, in which `env` and `env_args` are the evaluation's. It takes `others` too."""
    changes = {}
    for key, value in given.items():
        own = f"eval.{key}" if key not in others and (key == "env" or key.startswith("env_args.")) else key
        if own not in (*EVAL_KEYS, *others) and not own.startswith(ENV_ARGUMENTS):
            taken = ", ".join(dict.fromkeys(("env", "env_args", *EVAL_KEYS[:-1], *others)))
            raise InputError(
                f"{key} does not apply to an evaluation, which takes {taken}.", code="setting_does_not_apply"
            )
        changes[own] = value
    return changes


def require_video_extra(what: str) -> None:
    if importlib.util.find_spec("imageio_ffmpeg") is None:
        raise InputError(needs_extra(what, "video"), code="missing_extra")


def eval_settings(trained: Settings, changes: Mapping[str, Any], video: Path | None) -> Settings:
    """The run's settings with `changes`, and with some episodes even if it had none."""
    if video and (video.suffix.lower() not in (".mp4", ".gif", ".webm") or not video.parent.is_dir()):
        message = f"--video {video}: give a file that ends in .mp4, .webm or .gif, in a folder that exists."
        raise InputError(message, code="bad_output_file")
    if video:
        require_video_extra("--video")
    # An env that is named now has none of the arguments of the run's own evaluations.
    own: dict[str, Any] = {"env_args": {}} if "eval.env" in changes else {}
    plain = trained.eval.model_copy(update={**own, "video": None})
    trained = trained.model_copy(update={"eval": plain, "stop": StopSettings()})
    episodes = _VIDEO_EPISODES if video else trained.eval.episodes or _EPISODES
    settings = with_changes(trained, {"eval.episodes": episodes, **absolute_paths(changes, Path.cwd())})
    if not settings.eval.episodes:
        raise InputError("Evaluating needs at least one episode. Give --episodes 1 or more.", code="no_episodes")
    return settings
