"""Finds a study's winner, and gives it a score that owes nothing to the luck of the search.

The best of many trials is partly the luckiest, and so is the best of a few finalists. So the finalists are compared on
fresh seeds, and the one that wins is scored on yet other seeds.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from snugrl.config.keys import flatten, nest
from snugrl.config.secrets import holds_secret, redact
from snugrl.config.yaml_file import dump_yaml
from snugrl.errors import RunError
from snugrl.experiments.tuning.search import Search
from snugrl.experiments.tuning.storage import Trial
from snugrl.runs.folder import RunFolder
from snugrl.runs.plan import pluralize
from snugrl.runs.results import Winner
from snugrl.runs.statistics import mean_interval
from snugrl.system.files import read_json, to_json, write_atomically

BEST, BEST_CONFIG, FINALISTS = "best", "best.yaml", "finalists"
# These were the study's choices for its own runs, or follow `steps`.
_NOT_TUNED = {"steps", "seed", "seeds", "threads", "cores", "memory", "device", "workers"}
_NOT_TUNED |= {"log_every", "algo.schedule_steps", "selfplay.snapshot_every"}


def find_winner(search: Search) -> Winner | None:
    """Trains what is missing, and writes best.yaml. None if no finalist has worked, or a signal has come."""
    record, finalists = search.record, _finalists(search)
    if len(finalists) > 1:
        names = ", ".join(trial.name for trial in finalists)
        search.say(f"Comparing {names} on {pluralize(len(record.choosing_seeds), 'fresh seed')}.")
        means = {number: fmean(each) for number, each in _retrain(search, finalists, record.choosing_seeds).items()}
        finalists = [trial for trial in finalists if trial.number in means]
        finalists.sort(key=lambda trial: -search.study.objective.sign * means[trial.number])
    for trial in finalists:
        if not search.runner.stopping and _train_best(search, trial):
            _write_config(search, trial)
            return _winner(search, trial)
    return None


def retraining_steps(folder: RunFolder) -> int:
    """The env steps of all the runs on fresh seeds."""
    summaries = (*folder.path.glob(f"{FINALISTS}/*/summary.json"), *folder.path.glob(f"{BEST}/summary.json"))
    return sum(seed["steps"] for file in summaries for seed in read_json(file)["seeds"])


def _point(trial: Trial) -> dict[str, Any]:
    """The settings with which a new run does what the trial did."""
    return trial.point | trial.notes.schedules


def _finalists(search: Search) -> list[Trial]:
    """The best trials with distinct settings. Pruned ones count only if none has finished."""
    scored = [trial for trial in search.study.ranked() if trial.status != "failed" and trial.score is not None]
    distinct: dict[str, Trial] = {}
    for trial in [trial for trial in scored if trial.status == "finished"] or scored:
        distinct.setdefault(to_json(_point(trial)), trial)
    return list(distinct.values())[: search.record.options.finalists]


def _run_name(trial: Trial, seed: int) -> str:
    return f"{FINALISTS}/{trial.name}-seed-{seed}"


def _retrain(search: Search, trials: Sequence[Trial], seeds: range) -> dict[int, list[float]]:
    """Each trial's scores on these seeds, by its number. One that fails on any seed has none."""
    folders, objective, errors = search.folders, search.study.objective, {}
    for trial, seed in itertools.product(trials, seeds):
        changes = {"seed": seed, "seeds": 1, "steps": search.record.config(trial.point)["steps"]}
        folders.repeat(trial.name, name := _run_name(trial, seed), changes)
        if not (folders[name].summary.exists() and read_json(folders[name].summary).get("status") == "finished"):
            search.runner.submit(name)
    for name, outcome in search.runner.outcomes():
        if outcome["status"] != "finished":
            errors[name] = outcome["error"]
    found = {}
    for trial in () if search.runner.stopping else trials:
        names = [_run_name(trial, seed) for seed in seeds]
        scores = {name: None if name in errors else objective.score(folders[name]) for name in names}
        if failed := next((name for name in names if scores[name] is None), None):
            why = errors.get(failed) or objective.missing(folders[failed])
            search.say(f"{trial.name} is out, since {failed} has failed. {why}")
        else:
            found[trial.number] = [score for score in scores.values() if score is not None]
    return found


def _train_best(search: Search, trial: Trial) -> bool:
    """Makes `best` a run of this trial's settings on the scoring seeds. False if one of those fails."""
    best, seeds = search.folders[BEST], search.record.scoring_seeds
    parts = [_run_name(trial, seed) for seed in seeds]
    if not best.config.exists() or read_json(best.provenance).get("tuned_from") != trial.name:
        search.say(f"Scoring {trial.name} on {len(seeds)} other fresh seeds.")
        if not _retrain(search, [trial], seeds):
            return False
        if best.config.exists():  # The study has been extended, and has a new winner.
            places = (search.folders[f"{FINALISTS}/former-best-{number}"].path for number in itertools.count())
            best.path.rename(next(place for place in places if not place.exists()))
        search.folders.merge(parts, BEST, tuned_from=trial.name)
    search.folders.tidy_merged(parts, BEST)
    return True


def _write_config(search: Search, trial: Trial) -> None:
    """With every setting, so that it means the same under other presets."""
    given = search.record.config(trial.point)
    flat = flatten(search.folders[BEST].read_settings().as_dict())
    flat = {key: value for key, value in flat.items() if key not in _NOT_TUNED}
    flat |= {key: value for key, value in given.items() if key in _NOT_TUNED}
    text = dump_yaml(nest(flat)).encode()
    write_atomically(search.folders.root.path / BEST_CONFIG, [text], private=holds_secret(flat))


def _winner(search: Search, trial: Trial) -> Winner:
    best, objective, seeds = search.folders[BEST], search.study.objective, search.record.scoring_seeds
    # The user may have trained `best` further since, so its scores are kept as they first were.
    kept = search.study.attribute("winner", {})
    if kept.get("trial") != trial.number:
        result, scores = read_json(best.summary), objective.seed_scores(best)
        if result["stopped_by"]:  # A seed that has stopped for a good evaluation has had a lucky one.
            if "error" in (result := search.runner.evaluate(BEST)):
                raise RunError(f"The winner could not be scored. {result['error']}", code="no_winner")
            scores = objective.held_out_scores(result) or scores
        kept = {"trial": trial.number, "scores": scores, **{key: result[key] for key in ("eval_return", "eval_cut")}}
        search.study.set_attribute("winner", kept)
    return Winner(
        trial=trial.number,
        settings=redact(_point(trial)),
        out=str(best.location),
        config=str(search.folders.root.location / BEST_CONFIG),
        eval_return=kept["eval_return"],
        eval_cut=kept["eval_cut"],
        score=fmean(kept["scores"]),
        interval=mean_interval(kept["scores"], objective.name),
        seeds=list(seeds),
        scores=kept["scores"],
    )
