"""Typed records of what `eval`, `export` and `doctor` return. Each is the dict that `--json` prints."""

from __future__ import annotations

from typing import Any, NotRequired, TypedDict


class RunScores(TypedDict):
    """Evaluation scores over all the seeds of a run. They are None until every seed has been evaluated."""

    eval_return: float | None
    """The mean over seeds of each seed's mean episode return."""
    eval_iqm: float | None
    """The interquartile mean over seeds."""
    eval_interval: list[float] | None
    """The 95% confidence interval of `eval_iqm`. None for a single seed."""
    win_rate: float | None
    """None if the env reports no wins."""
    success_rate: float | None
    """None if the env's `info` has neither `is_success` nor `success`."""
    eval_cut: int
    """The number of evaluation episodes that were truncated at `eval.max_steps`."""
    returns: NotRequired[dict[str, float]]
    """For a team, each agent's mean return."""
    policy_returns: NotRequired[dict[str, float]]
    """For a team, or seats with their own policies, the mean over each policy's agents."""


class GameScores(TypedDict, total=False):
    """The scores that only self-play has."""

    random_win_rate: float
    """Of rival teams, against random play."""
    past_return: float | None
    """The mean payoff against the policy's own earlier snapshots."""
    past_win_rate: float | None
    rating: float
    exploitability: float


class SeedScores(GameScores):
    """One seed's evaluation scores."""

    seed: int
    eval_return: float | None
    win_rate: float | None
    success_rate: float | None
    eval_cut: int
    info: dict[str, float]
    """The mean of each number in the `info` of the episodes' last steps."""
    agent_returns: NotRequired[dict[str, float]]
    """For a team, each agent's mean return."""
    policy_returns: NotRequired[dict[str, float]]


class SeedEvaluation(SeedScores):
    """One seed's entry in an `EvalResult`."""

    step: int
    """The number of steps that the policy was trained for."""
    return_std: float
    episode_length: float
    returns: list[float]
    """The return of each episode."""


class MatchRecord(TypedDict, total=False):
    """Results against an opponent in a game. Intervals are 95% confidence intervals over the games."""

    games: int
    return_interval: list[float] | None
    win_interval: list[float]
    draw_rate: float


class SeatRecord(MatchRecord):
    """The results from one seat of a game."""

    seat: Any
    eval_return: float
    win_rate: float


class CrossPlay(TypedDict):
    """Every pair of entrants, playing together or against each other."""

    entrants: list[str]
    """Each a run and a seed, `random` or a script."""
    returns: dict[str, list[list[float]]]
    """For each side, its mean return when the row's entrant plays it and the column's plays all other sides."""


class EvalResult(RunScores, MatchRecord):
    """The result of an evaluation. `opponent`, `seats` and the keys of `MatchRecord` are present only for a game."""

    status: str
    episodes: int
    """The number of episodes for each seed."""
    opponent: NotRequired[str]
    seats: NotRequired[list[SeatRecord]]
    seeds: list[SeedEvaluation]
    cross_play: NotRequired[CrossPlay]


class TensorInfo(TypedDict):
    """An input or output of an ONNX model. The first axis is named "batch"."""

    shape: list[int | str]
    dtype: str


class ExportResult(TypedDict):
    """The result of exporting a policy to ONNX."""

    status: str
    file: str
    seed: int
    step: int
    checked_steps: int
    """The number of steps on which the model was compared with the policy."""
    greedy: bool
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]


class RecordResult(TypedDict):
    """The result of recording a policy's episodes as a dataset."""

    status: str
    out: str
    """The dataset's folder."""
    dataset_id: str
    seed: int
    step: int
    episodes: int
    steps: int
    mean_return: float


class DoctorCheck(TypedDict):
    """One thing that `doctor` checked. `problem` and `fix` are None if it is in order."""

    name: str
    found: str
    problem: str | None
    fix: str | None


class DoctorResult(TypedDict):
    """The result of `doctor`."""

    status: str
    ok: bool
    machine: dict[str, Any]
    """The fields of `Machine`."""
    checks: list[DoctorCheck]


class TrialResult(TypedDict):
    """One trial of a study."""

    number: int
    out: str
    """Its run folder."""
    settings: dict[str, Any]
    """Its values of the searched settings, by dotted key. Under PBT, the latest."""
    status: str
    """`finished`, `pruned`, `failed`, `refused` if it did not fit, or `unfinished`."""
    steps: int
    """Of each of its seeds."""
    eval_return: float | None
    score: float | None
    """The study's metric, at the last rung that it reached."""
    rungs: list[list[Any]]
    """Each rung's steps, and its score there."""
    schedules: dict[str, Any]
    """Under PBT, the schedules that its settings have followed."""
    copied: list[list[int]]
    """Under PBT, each rung at which it became a copy, and of which trial."""
    error: str | None


class Winner(TypedDict):
    """A study's best settings, with their scores on seeds on which nothing was chosen."""

    trial: int
    settings: dict[str, Any]
    """By dotted key. Under PBT they are schedules."""
    out: str
    """The run folder of those seeds."""
    config: str
    """The path of best.yaml."""
    eval_return: float | None
    eval_cut: int
    score: float
    """The study's metric, as the mean of `scores`."""
    interval: list[float]
    """The 95% confidence interval of that mean."""
    seeds: list[int]
    scores: list[float]


class StudyResult(TypedDict):
    """What a study's summary.json holds and `tune --json` prints."""

    status: str
    out: str
    metric: str
    scheduler: str
    search: dict[str, Any]
    """The space, by dotted key."""
    total_steps: int
    """The env steps of all trials and their seeds."""
    retraining_steps: int
    """Those of the runs on fresh seeds, which come on top."""
    trials: list[TrialResult]
    ranking: list[int]
    """The trials' numbers, best first, by how far they got and then by their scores there."""
    importances: dict[str, float]
    """How much each setting mattered, from 0 to 1. Empty under PBT, and with under 5 trials."""
    best: Winner | None
