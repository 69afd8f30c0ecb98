"""The work of `snugrl eval`: finds a run's stored policies, and has them scored."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from snugrl.algorithms.build import build_algorithm
from snugrl.config.references import UserCode
from snugrl.config.settings import Settings
from snugrl.envs.evaluation_env import probe_eval_env
from snugrl.resources.probe import probe_env
from snugrl.runs.events import Link
from snugrl.runs.folder import RunFolder
from snugrl.runs.results import EvalResult
from snugrl.runs.stored_policies import read_spec
from snugrl.runs.stored_weights import find_policy, read_weights, require_same_spec
from snugrl.training.scoring import Scorer


def score_run(
    folder: RunFolder,
    settings: Settings,
    code: UserCode,
    link: Link,
    seed: int | None,
    step: int | str | None,
    opponent: str | None,
    video: Path | None,
    entrants: Sequence[str] | None = None,
) -> EvalResult | None:
    """Scores one seed, or each that has a policy. None if a signal came first."""
    started = [each for each in settings.seed_list if folder.checkpoints(each).newest_first()]
    seeds = (started or [settings.seed]) if seed is None else [seed]
    checkpoints = {each: find_policy(folder, settings, each, step, link.note) for each in seeds}
    if seed is None and len(seeds) < settings.seeds:
        link.note(f"Only {len(seeds)} of the run's {settings.seeds} seeds have a policy so far.")
    if settings.evaluates_elsewhere:
        spec = read_spec(folder)
        env = probe_eval_env(settings, code, spec, link.beat)
    else:
        probe = probe_env(settings, code, 1, link.beat)
        require_same_spec(folder, spec := probe.spec)
        env = probe.eval_env
    scorer = Scorer(settings, code, link, spec, env, build_algorithm(settings, spec, code), video)
    policies = ((each, found.step, read_weights(found, scorer.shapes)) for each, found in checkpoints.items())
    totals = (folder.checkpoints(each).newest_manifest().get("tally", {}) for each in seeds)
    reports_success = any(each.get("reports_success") for each in totals)
    return scorer.score(policies, opponent, reports_success=reports_success, entrants=entrants)
