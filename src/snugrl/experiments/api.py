"""The functions that `snugrl` exports."""

from __future__ import annotations

import importlib.util
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from snugrl.config.keys import flatten
from snugrl.errors import InputError, needs_extra
from snugrl.experiments import commands
from snugrl.runs.branching import parse_step
from snugrl.runs.folder import RunFolder
from snugrl.runs.objects import Location, given_settings, optional_path
from snugrl.runs.plan import Plan
from snugrl.runs.records import read_metrics
from snugrl.runs.results import EvalResult, ExportResult, RecordResult
from snugrl.runs.summary import Summary, build_summary
from snugrl.runs.trust import Consent
from snugrl.runtime.session import signals_passed_on
from snugrl.system.files import read_json

if TYPE_CHECKING:
    from snugrl.experiments.check import CheckResult
    from snugrl.runs.policy import Policy
    from snugrl.runs.statistics import CurvePoint

Env: TypeAlias = str | Callable[..., Any]


class Run:
    """A stored run: its folder, summary and metrics. It may be given wherever a run folder is.

    Args:
        path: The run folder.
    """

    path: Path
    """The run folder."""

    def __init__(self, path: Location) -> None:
        self.path = Path(path).expanduser().resolve()
        self._settings = RunFolder(self.path).read_settings()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    def summary(self) -> Summary:
        """What summary.json holds. A run that is under way or was killed has the status `unfinished`."""
        folder = RunFolder(self.path)
        if folder.summary.exists():
            return cast(Summary, read_json(folder.summary))
        return build_summary(folder, self._settings, "unfinished", None, measured_bytes=0, extra_seconds={})

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, one seed after another."""
        return sorted(read_metrics(RunFolder(self.path).metrics), key=lambda row: row["seed"])

    def dataframe(self) -> Any:
        """The metrics as a pandas DataFrame, with NaN where a row lacks a key. It needs the `tables` extra."""
        return as_dataframe(self.metrics)

    def curve(self, name: str = "episode_return") -> list[CurvePoint]:
        """A learning curve over seeds.

        Args:
            name: A key of the rows of metrics.

        Returns:
            Points with `step`, the interquartile mean `iqm`, its 95% `interval`, and the value of each of `seeds`.
        """
        from snugrl.runs.statistics import curve

        if name not in (known := dict.fromkeys(key for row in self.metrics for key in row)):
            raise InputError(f"This run has no metric {name!r}. It has: {', '.join(known)}.", code="no_such_metric")
        return curve(self.metrics, name)


def as_dataframe(rows: Iterable[Mapping[str, Any]]) -> Any:
    if importlib.util.find_spec("pandas") is None:
        raise InputError(needs_extra("dataframe", "tables"), code="missing_extra")
    filled = [{key: math.nan if value is None else value for key, value in row.items()} for row in rows]
    return importlib.import_module("pandas").DataFrame(filled)


def plan(
    algo: Any = None,
    env: Env | None = None,
    /,
    *,
    config: Location | None = None,
    machine: Location | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Plan:
    """What `train` would need of this machine. A plan that does not fit has `fits` false and `suggestions`.

    Args:
        algo: As for `train`.
        env: As for `train`.
        config: As for `train`.
        machine: Plans for another one: a GPU's name, such as `"h100"`, or a file from `snugrl doctor --json`.
        trust_code: As for `train`.
        **settings: As for `train`.
    """
    with signals_passed_on():
        given = {**given_settings(algo, env, settings), "machine": machine}
        return Plan.model_validate(commands.plan(given, optional_path(config), Consent(trust_code)))


def train(
    algo: Any = None,
    env: Env | None = None,
    /,
    *,
    config: Location | None = None,
    out: Location | None = None,
    resume: bool = False,
    trust_code: bool = False,
    **settings: Any,
) -> Run:
    """Trains in a supervised process, with checkpoints, and restarts it after a crash, a hang or a leak.

    Args:
        algo: An algorithm's name, such as `"ppo"`, or a class of your own.
        env: An env's id, or a class or function that builds one.
        config: A YAML file of settings, which `settings` override.
        out: A new run folder. The default is one under `runs/`.
        resume: Goes on with the run in `out` if there is one, even a finished one, and otherwise starts it.
        trust_code: Allows the code that `config` brings or names, if that lies in a run which you did not make.
        **settings: Hyperparameters and other settings. Groups are dicts: `steps=50_000, algo={"lr": 1e-3}`.

    Raises:
        InputError: A setting or the env is wrong.
        RefusedError: The run does not fit this machine. The message gives settings that would.
        RunError: The run failed after it had started. Its last checkpoint is intact.
    """
    with signals_passed_on():
        given, paths = given_settings(algo, env, settings), (optional_path(config), optional_path(out))
        return _run(commands.train(given, *paths, Consent(trust_code), resume=resume))


def resume(
    path: Location,
    /,
    *,
    from_step: int | None = None,
    out: Location | None = None,
    trust_code: bool = False,
    allow_changes: bool = False,
    **settings: Any,
) -> Run:
    """Goes on with a run from its last checkpoint, or branches from it.

    Args:
        path: The run folder.
        from_step: The checkpoint to branch from. It needs `out`.
        out: A new folder for a branch, which may change hyperparameters. `path` is then left as it is.
        trust_code: Allows the code of a run that you did not make.
        allow_changes: Goes on although the run's code or its config.yaml has been edited.
        **settings: Changes, such as a larger total of `steps`.
    """
    consent = Consent(trust_code, allow_changes)
    with signals_passed_on():
        return _run(commands.resume(Path(path).expanduser(), flatten(settings), from_step, optional_path(out), consent))


def evaluate(
    path: Location,
    /,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    step: int | str | None = None,
    opponent: Location | Callable[[Any, Any], Any] | None = None,
    cross_play: bool | Sequence[Location | Callable[[Any, Any], Any]] = False,
    video: Location | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> EvalResult:
    """Scores a run's policies on episodes that training never saw, and gives what `snugrl eval --json` prints.

    Args:
        path: The run folder.
        episodes: For each seed. The default is the run's `eval.episodes`, or 10 if that is 0.
        seed: Only this seed. The default is all of them.
        step: A checkpoint's step, or `"best"`. The default is the latest.
        opponent: In a game, `"random"`, a run folder, or a function of the observation and the legal moves.
        cross_play: Also play every seed with and against every other. A list adds entrants, each as for `opponent`.
        video: An .mp4, .webm or .gif file to record the episodes in.
        trust_code: Allows the code of a run that you did not make.
        **settings: Another `env` or `env_args`, others such as `eval={"greedy": False}`, and `device` or `timeout`.
    """
    changes = flatten(settings) | ({} if episodes is None else {"eval.episodes": episodes})
    with signals_passed_on():
        others = [cross_play] if isinstance(cross_play, str | os.PathLike) else cross_play
        entrants = ([] if others else None) if isinstance(others, bool) else list(others)
        return commands.evaluate(
            Path(path).expanduser(), changes, seed, step, opponent, optional_path(video), Consent(trust_code), entrants
        )


def record(
    path: Location,
    out: Location,
    /,
    *,
    episodes: int,
    seed: int | None = None,
    step: int | str | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> RecordResult:
    """Writes episodes of a run's policy as a Minari dataset, and gives what `snugrl record --json` prints.

    Args:
        path: The run folder.
        out: A new folder, or an id such as `"cartpole/expert-v0"` for one among Minari's local datasets.
        episodes: How many to play.
        seed: Whose policy. The default is the first seed's.
        step: A checkpoint's step, or `"best"`. The default is the latest.
        trust_code: Allows the code of a run that you did not make.
        **settings: As for `evaluate`.
    """
    changes = flatten(settings) | {"eval.episodes": episodes}
    name = out if isinstance(out, str) else str(Path(out).expanduser().absolute())
    with signals_passed_on():
        return commands.record(Path(path).expanduser(), name, changes, seed, step, Consent(trust_code))


def check(env: Env, /, **settings: Any) -> CheckResult:
    """Plays an env at random, and gives what `snugrl check --json` prints.

    Args:
        env: An env's id, or a class or function that builds one.
        **settings: Those that build an env, such as `env_args` and `wrappers`.
    """
    with signals_passed_on():
        return commands.check(given_settings(None, env, settings))


def load(
    path: Location,
    /,
    *,
    seed: int | None = None,
    step: int | str | None = None,
    policy: str | None = None,
    trust_code: bool = False,
) -> Policy:
    """Loads a trained policy. It runs no code that the folder names unless the policy needs some.

    Args:
        path: The run folder.
        seed: The default is the run's first.
        step: A checkpoint's step, or `"best"`. The default is the latest.
        policy: The name of one of the run's policies, to act for its agents alone. The default is all of them.
        trust_code: Allows the run's own algorithm, encoder or scripted policy to run, if it has one.
    """
    from snugrl.runs.policy import load_policy

    return load_policy(RunFolder(Path(path).expanduser()), seed, parse_step(step), trust_code=trust_code, name=policy)


def export(
    path: Location,
    file: Location,
    /,
    *,
    seed: int | None = None,
    step: int | str | None = None,
    player: Any = None,
    policy: str | None = None,
    trust_code: bool = False,
) -> ExportResult:
    """Writes a run's policy as ONNX, and gives what `snugrl export --json` prints.

    Args:
        path: The run folder.
        file: The .onnx file to write.
        seed: The default is the run's first.
        step: A checkpoint's step, or `"best"`. The default is the latest.
        player: In a game whose seats differ, the one to export.
        policy: The name of one of the run's policies. The default is all of them, in one model.
        trust_code: Allows the code of a run that you did not make.
    """
    with signals_passed_on():
        return commands.export(
            Path(path).expanduser(), Path(file).expanduser(), seed, step, player, Consent(trust_code), policy
        )


def _run(summary: Summary) -> Run:
    run = Run(summary["out"])
    run.summary = summary
    return run
