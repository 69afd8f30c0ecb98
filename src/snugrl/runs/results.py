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


class GameScores(TypedDict, total=False):
    """The scores that only self-play has."""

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


class EvalResult(RunScores, MatchRecord):
    """The result of an evaluation. `opponent`, `seats` and the keys of `MatchRecord` are present only for a game."""

    status: str
    episodes: int
    """The number of episodes for each seed."""
    opponent: NotRequired[str]
    seats: NotRequired[list[SeatRecord]]
    seeds: list[SeedEvaluation]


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
