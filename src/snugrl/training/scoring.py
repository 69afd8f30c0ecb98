"""Scores trained policies on held-out episodes, for `snugrl eval` and `Agent.evaluate`."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

from snugrl.algorithms.base import Algorithm
from snugrl.config.references import RANDOM, UserCode
from snugrl.config.settings import Settings
from snugrl.envs.host_env import HostEnv
from snugrl.envs.jax_env import JaxEnv
from snugrl.envs.spec import Spec
from snugrl.envs.vector.env_calls import open_envs
from snugrl.envs.vector.inline import InlineVectorEnv
from snugrl.errors import InputError
from snugrl.runs.events import Link
from snugrl.runs.results import EvalResult
from snugrl.runs.stored_weights import weight_shapes
from snugrl.runs.summary import aggregate_scores
from snugrl.seeding import held_out_seed
from snugrl.training.evaluation import EvalProgress, Evaluator, Scores
from snugrl.training.selfplay.evaluation import OpponentEvaluator
from snugrl.training.selfplay.opponents import Opponents
from snugrl.training.video import VideoRecorder, with_rendering


class Scorer:
    """Plays evaluation episodes with policies of one algorithm, and may record them.

    Args:
        evaluator: One that was compiled for the same settings before.
    """

    def __init__(
        self,
        settings: Settings,
        code: UserCode,
        link: Link,
        spec: Spec,
        jax_env: JaxEnv | None,
        algorithm: Algorithm,
        video: Path | None,
        evaluator: Evaluator | None = None,
    ) -> None:
        self._settings, self._code, self._link, self._spec, self._video = settings, code, link, spec, video
        self.shapes = weight_shapes(algorithm, spec)
        self.evaluator = evaluator or Evaluator(settings, spec, jax_env, algorithm, self.shapes, 1 if video else None)

    def score(
        self, policies: Iterable[tuple[int, int, Any]], opponent: str | None, lent: Sequence[HostEnv] = ()
    ) -> EvalResult | None:
        """What `eval --json` prints, or None if a signal came first.

        Args:
            policies: The seed, step and weights of each.
            lent: Envs to play on, in place of fresh ones for each policy.
        """
        settings, code, link, spec, evaluator = self._settings, self._code, self._link, self._spec, self.evaluator
        versus, stopping, results = self._opponent_evaluator(opponent), EvalProgress(link), list[Any]()
        fresh = 0 if evaluator.jax_envs or lent else evaluator.envs
        if self._video and fresh:
            settings = with_rendering(settings, code, link.beat)
        with VideoRecorder(self._video, link.note) if self._video else nullcontext() as recorder:
            for seed, step, weights in policies:
                with open_envs(settings, code, range(fresh), link.beat) as built:
                    copies = built or lent
                    envs = evaluator.jax_envs or InlineVectorEnv(copies, spec, link.beat)
                    envs = recorder.filming(envs, spec, copies[0] if copies else None) if recorder else envs
                    if versus:
                        scores = versus.score(weights, envs, seed, stopping)
                    else:
                        scores = evaluator.score(weights, envs, held_out_seed(seed), stopping)
                if scores is None:
                    return None
                if scores.cut:
                    link.note(evaluator.cut_note(scores))
                results.append({"seed": seed, "step": step, **_seed_scores(scores)})
        whole = {
            "episodes": len(results[0]["returns"]),
            **(versus.record() if versus else {}),
            **aggregate_scores(results),
        }
        return cast(EvalResult, {"status": "finished", **whole, "seeds": results})

    def _opponent_evaluator(self, opponent: str | None) -> OpponentEvaluator | None:
        settings, spec, link = self._settings, self._spec, self._link
        if not spec.players:
            if opponent:
                message = f"{settings.env} is not a game, so it has no opponent. Leave out --opponent."
                raise InputError(message, code="not_a_game")
            return None
        opponents = Opponents(spec, self.evaluator.envs, self._code, link.beat, link.note, settings.policy_code)
        return OpponentEvaluator(settings, spec, self._code, self.evaluator, opponents, opponent or RANDOM)


def _seed_scores(scores: Scores) -> dict[str, Any]:
    return {
        "eval_return": scores.mean,
        "win_rate": scores.win_rate,
        "eval_cut": scores.cut,
        **scores.more,
        "return_std": statistics.pstdev(scores.returns),
        "episode_length": statistics.fmean(scores.lengths),
        "returns": scores.returns,
    }
