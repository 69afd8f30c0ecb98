"""What both schedulers do with a trial: start it, score it, and record how it ended."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from snugrl.config.secrets import scrub_secrets
from snugrl.errors import InputError
from snugrl.experiments.tuning.record import StudyRecord
from snugrl.experiments.tuning.runner import Runner
from snugrl.experiments.tuning.storage import Study, Trial
from snugrl.experiments.tuning.trial_folders import TrialFolders
from snugrl.runs.report.study_text import format_point
from snugrl.runs.report.text import format_score


@dataclass(frozen=True)
class Search:
    """An open study, with its folders and its machines."""

    record: StudyRecord
    study: Study
    folders: TrialFolders
    runner: Runner
    say: Callable[[str], None]

    def start(self, trial: Trial, steps: int | None) -> bool:
        """Has a trial train up to `steps`, by default its own. False if it cannot, as its notes then say."""
        config = self.record.config(trial.drawn)
        try:
            self.folders.create(trial.name, config, self.record.trial_seed(trial.number))
        except InputError as error:
            if error.code == "link_in_folder":
                raise
            trial.notes.error = scrub_secrets(str(error), config)
            return False
        self.runner.submit(trial.name, steps)
        return True

    def outcomes(self) -> Iterator[tuple[Trial, float | None]]:
        """Each trial that has trained, with its score if it has one. If it has failed, its notes say why."""
        for name, outcome in self.runner.outcomes():
            trial = self.study.trials[int(name.rpartition("-")[2])]
            notes, finished = trial.notes, outcome["status"] == "finished"
            notes.steps, notes.seconds = outcome.get("steps") or notes.steps, notes.seconds + outcome["wall_seconds"]
            notes.eval_return, notes.refused = outcome.get("eval_return"), outcome["status"] == "refused"
            notes.error = None if finished else outcome["error"]
            yield trial, self.study.objective.score(self.folders[name]) if finished else None

    def note_missing_score(self, trial: Trial) -> None:
        """For a trial that has ended with none. Raises, though only once, if the metric looks misspelt."""
        study, metric = self.study, self.study.objective.metric
        error = study.objective.missing(self.folders[trial.name])
        unscored = all(each.score is None for each in study.trials)
        if error.code == "no_such_metric" and unscored and study.attribute("doubted") != metric:
            study.set_attribute("doubted", metric)
            error.args = (f"{error}\nGive the command again with another --metric, or as it is if that is a rare one.",)
            raise error
        trial.notes.error = str(error)

    def end(self, trial: Trial, status: str) -> None:
        self.study.end(trial, status)
        scored = f"{self.study.objective.name} {format_score(trial.score)}"
        steps, point = f"{trial.notes.steps:,} steps", format_point(trial.point)
        if trial.notes.error:
            self.say(f"{trial.name} failed, with {point}\n{trial.notes.error}")
        else:
            self.say(f"{trial.name} {status} at {steps}, {scored}, with {point}")
