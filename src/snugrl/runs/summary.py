"""The summary of a run. It is built from the files in the run folder, so it is right however the run ended."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict, cast

from snugrl.config.secrets import redact
from snugrl.config.settings import GAME_SCORES, Settings
from snugrl.envs.info import mean_by_key
from snugrl.envs.step import strip_prefix
from snugrl.errors import Finding, finding
from snugrl.runs.folder import RunFolder
from snugrl.runs.plan import Plan, pluralize
from snugrl.runs.records import read_result
from snugrl.runs.results import RunScores, SeedScores
from snugrl.runs.statistics import interquartile_mean, interval
from snugrl.runs.verdict import OVERHEADS, PARTS, find_bottleneck
from snugrl.system.files import read_json, read_rows


class SeedSummary(SeedScores):
    """One seed's progress, with the scores of its final evaluation once it has had one."""

    steps: int
    stopped_by: str | None
    """The setting, such as `stop.patience`, or `callback`, if it finished before `steps`."""
    weights_sha256: str | None
    """A hash of the policy's weights in the newest checkpoint."""
    policy_sha256: NotRequired[dict[str, str]]
    """With several policies, each one's."""


class MemorySummary(TypedDict):
    """The peak memory of all the run's processes."""

    planned_bytes: int | None
    measured_bytes: int


class GpuSummary(TypedDict):
    """The run's use of one GPU."""

    index: int
    busy: float | None
    """The mean utilisation, from 0 to 1."""
    memory_bytes: int


class VerdictSummary(TypedDict):
    """What would make the run faster."""

    message: str
    gain: float
    """The predicted speedup."""
    changes: list[str]
    """The KEY=VALUE arguments that give it, if there are any."""


class Summary(RunScores):
    """What summary.json holds and `train --json` prints."""

    status: str
    """`finished`, `saved` (by `Agent.save` before the end, so it can be resumed), `interrupted` or `failed`."""
    out: str
    """The run folder."""
    steps: int
    """The steps of the seed that has trained the least."""
    stopped_by: str | None
    """What has stopped its seeds early, if anything has."""
    steps_per_second: float
    device: str | None
    workers: int
    restarts: int
    seeds: list[SeedSummary]
    memory: MemorySummary
    replay: dict[str, int]
    """The `steps` and `bytes` in the first seed's replay buffer."""
    seconds: dict[str, float]
    """The time spent, by part."""
    findings: list[Finding]
    busy_cores: float | None
    """The mean number of cores in use."""
    gpus: list[GpuSummary]
    bottleneck: str | None
    """The part of training that took the most time."""
    verdict: VerdictSummary | None
    error: NotRequired[str]


def seed_result(folder: RunFolder, settings: Settings, seed: int) -> dict[str, Any] | None:
    """A seed's final evaluation, if it is of the newest checkpoint and was made under these settings."""
    checkpoints = folder.checkpoints(seed).newest_first()
    result = read_result(folder.result(seed))
    if not (checkpoints and result and result["step"] == checkpoints[0].step):
        return None
    stopped = result.get("stopped_by") and result.get("stop") == stop_settings(settings, settings.steps)
    has_ended = stopped or result["step"] >= settings.steps
    return result if has_ended and result["eval"] == score_settings(settings) else None


def score_settings(settings: Settings) -> dict[str, Any]:
    """The settings that an evaluation score depends on."""
    elsewhere = redact(settings.eval.model_dump(include={"env", "env_args"})) if settings.evaluates_elsewhere else {}
    return settings.eval.model_dump(include={"episodes", "max_steps", "greedy"}) | elsewhere


def stop_settings(settings: Settings, steps: int) -> dict[str, Any]:
    """A seed that has stopped early stays finished for as long as these stay the same."""
    return {"steps": steps, **settings.stop.model_dump()}


def aggregate_scores(seeds: Sequence[SeedScores]) -> RunScores:
    """Aggregates the seeds' scores. A run has none until every seed has its own."""
    returns = [score for seed in seeds if (score := seed["eval_return"]) is not None]
    win_rates = [rate for seed in seeds if (rate := seed["win_rate"]) is not None]
    successes = [rate for seed in seeds if (rate := seed["success_rate"]) is not None]
    complete, parts = len(returns) == len(seeds), dict[str, Any]()
    for name, own in (("returns", "agent_returns"), ("policy_returns", "policy_returns")):
        if complete and (means := mean_by_key(cast(Any, seed).get(own) for seed in seeds)):
            parts[name] = means
    return {
        "eval_return": math.fsum(returns) / len(seeds) if complete else None,
        "eval_iqm": interquartile_mean(returns) if complete else None,
        "eval_interval": interval(returns) if complete else None,
        "win_rate": math.fsum(win_rates) / len(seeds) if complete and len(win_rates) == len(seeds) else None,
        # A seed in whose episodes the env never spoke of success has had none.
        "success_rate": math.fsum(successes) / len(seeds) if complete and successes else None,
        "eval_cut": sum(seed["eval_cut"] for seed in seeds),
        **parts,  # type: ignore[typeddict-item]
    }


def cut_text(episodes: int, limit: int) -> str:
    return (
        f"eval_return was cut short: {pluralize(episodes, 'evaluation episode')} had not ended after "
        f"{limit:,} steps, and what came later is not counted. To score whole episodes, raise eval.max_steps."
    )


def build_summary(
    folder: RunFolder,
    settings: Settings,
    status: str,
    plan: Plan | None,
    *,
    measured_bytes: int,
    extra_seconds: Mapping[str, float],
    busy_cores: float | None = None,
    gpus: Sequence[GpuSummary] = (),
) -> Summary:
    """`plan` is None if the run has not started. `extra_seconds` is the time that no trainer has counted, by part."""
    seeds: list[SeedSummary] = []
    manifests, seconds, cut_at = [], Counter[str](extra_seconds), 0
    for seed in settings.seed_list:
        manifest, result = folder.checkpoints(seed).newest_manifest(), seed_result(folder, settings, seed) or {}
        if manifest:
            manifests.append(manifest)
            seconds.update(result.get("seconds") or manifest["seconds"])
        cut_at = result.get("eval_cut_at", cut_at)
        by_part = {
            "agent_returns": strip_prefix("returns", result),
            "policy_returns": strip_prefix("eval_return", result),
        }
        by_part["policy_sha256"] = cast(Any, manifest).get("policy_sha256", {})
        entry = {
            "seed": seed,
            "steps": manifest["step"] if manifest else 0,
            "stopped_by": result.get("stopped_by"),
            "eval_return": result.get("eval_return"),
            "eval_cut": result.get("eval_cut", 0),
            "win_rate": result.get("win_rate"),
            "success_rate": result.get("success_rate"),
            "info": strip_prefix("eval_info", result),
            **{name: result[name] for name in GAME_SCORES if name in result},
            **{name: part for name, part in by_part.items() if part},
            "weights_sha256": manifest["weights_sha256"] if manifest else None,
        }
        seeds.append(cast(SeedSummary, entry))
    time, ticks = sum(manifest["time"] for manifest in manifests), sum(manifest["tick"] for manifest in manifests)
    stored_plan = read_json(folder.plan) if folder.plan.exists() else {}
    findings, scores = cast(list[Finding], list(read_rows(folder.findings))), aggregate_scores(seeds)
    # This finding is not stored, so that it goes with the score: a resume with a higher limit clears it.
    if scores["eval_cut"] and settings.eval.max_steps is None:
        findings.append(finding("eval_cut", "env", cut_text(scores["eval_cut"], cut_at), time=time))
    verdict = find_bottleneck(seconds, ticks, plan, settings, busy_cores) if plan else None
    advice = VerdictSummary(message=verdict.message, gain=verdict.gain, changes=[*verdict.changes]) if verdict else None
    return {
        "status": status,
        "out": str(folder.location),
        "steps": min((manifest["step"] for manifest in manifests), default=0),
        "stopped_by": ", ".join(dict.fromkeys(filter(None, (seed["stopped_by"] for seed in seeds)))) or None,
        "steps_per_second": sum(manifest["step"] for manifest in manifests) / time if time else 0.0,
        "device": stored_plan.get("device"),
        "workers": stored_plan.get("workers", 0),
        "restarts": sum(bool(each.get("restarted")) for each in findings),
        **scores,  # type: ignore[typeddict-item]  # With a ** item, mypy asks for the optional keys too.
        "seeds": seeds,
        "memory": {"planned_bytes": stored_plan.get("memory", {}).get("peak_bytes"), "measured_bytes": measured_bytes},
        "replay": manifests[0]["replay"] if manifests else {"steps": 0, "bytes": 0},
        "seconds": {part: seconds.get(part, 0.0) for part in (*PARTS, *OVERHEADS)},
        "findings": findings,
        "busy_cores": busy_cores,
        "gpus": list(gpus),
        "bottleneck": verdict.bottleneck if verdict else None,
        "verdict": advice,
    }
