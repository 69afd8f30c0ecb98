"""Scores trained policies on held-out episodes, for `snugrl eval` and `Agent.evaluate`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from snugrl.algorithms.base import Algorithm
from snugrl.config.references import RANDOM, UserCode
from snugrl.config.settings import Settings
from snugrl.envs.evaluation_env import EvalEnv
from snugrl.envs.host_env import HostEnv
from snugrl.envs.spec import Spec
from snugrl.envs.vector.env_calls import open_envs
from snugrl.envs.vector.native import vector_env_over
from snugrl.errors import InputError
from snugrl.runs.events import Link
from snugrl.runs.results import EvalResult
from snugrl.runs.stored_weights import weight_shapes
from snugrl.seeding import held_out_seed
from snugrl.training.evaluation import EvalProgress, Evaluator, eval_result
from snugrl.training.selfplay.cross_play import CrossPlayEvaluator
from snugrl.training.selfplay.evaluation import OpponentEvaluator
from snugrl.training.selfplay.opponents import Opponents
from snugrl.training.video import VideoRecorder, with_rendering


class Scorer:
    """Plays evaluation episodes with policies of one algorithm, and may record them.

    Args:
        spec: The spaces that the policies were trained on.
        evaluator: One that was compiled for the same settings before.
    """

    def __init__(
        self,
        settings: Settings,
        code: UserCode,
        link: Link,
        spec: Spec,
        env: EvalEnv,
        algorithm: Algorithm,
        video: Path | None,
        evaluator: Evaluator | None = None,
    ) -> None:
        self._settings, self._code, self._link, self._video = settings, code, link, video
        self._trained, self._spec, self.shapes = spec, env.spec, weight_shapes(algorithm, spec)
        self.evaluator = evaluator or Evaluator(settings, env, algorithm, self.shapes, 1 if video else None, spec)

    def score(
        self,
        policies: Iterable[tuple[int, int, Any]],
        opponent: str | None,
        lent: Sequence[HostEnv] = (),
        first_copy: int = 0,
        reports_success: bool = False,
        entrants: Sequence[str] | None = None,
    ) -> EvalResult | None:
        """What `eval --json` prints, or None if a signal came first.

        Args:
            policies: The seed, step and weights of each.
            lent: Envs to play on, in place of fresh ones for each policy.
            first_copy: The number of the first fresh one. Training envs that are open may hold the ports before it.
            reports_success: Whether the training env is known to.
            entrants: Asks for cross-play, between the policies and these. A team's `opponent` is one more.
        """
        settings, code, link, spec, evaluator = self._settings, self._code, self._link, self._spec, self.evaluator
        if spec.team and opponent:
            entrants, opponent = [*(entrants or ()), opponent], None
        policies = policies if entrants is None else list(policies)
        cross_play = None if entrants is None else self._cross_play(policies, entrants)
        versus, stopping, results = self._opponent_evaluator(opponent), EvalProgress(link), list[Any]()
        fresh = 0 if evaluator.jax_envs or lent else evaluator.envs
        reports_success &= settings.for_evaluation().env == settings.env
        numbers, settings = range(first_copy, first_copy + fresh), settings.for_evaluation()
        if self._video and fresh:
            settings = with_rendering(settings, code, link.beat, first_copy)
        with VideoRecorder(self._video, link.note) if self._video else nullcontext() as recorder:
            for seed, step, weights in policies:
                with open_envs(settings, code, numbers, link.beat) as built:
                    copies = built or lent
                    envs = evaluator.jax_envs or vector_env_over(copies, spec, link.beat, evaluator.envs)
                    envs = recorder.filming(envs, spec, copies[0] if copies else None) if recorder else envs
                    if versus:
                        scores = versus.score(weights, envs, seed, stopping)
                    else:
                        scores = evaluator.score(weights, envs, held_out_seed(seed), stopping)
                if scores is None:
                    return None
                if scores.cut:
                    link.note(evaluator.cut_note(scores))
                results.append(scores._replace(reports_success=reports_success).of_seed(seed, step))
        record = versus.record() if versus else {}
        if cross_play:
            with open_envs(settings, code, numbers, link.beat) as built:
                envs = evaluator.jax_envs or vector_env_over(built or lent, spec, link.beat, evaluator.envs)
                record["cross_play"] = cross_play.table(envs, held_out_seed(results[0]["seed"]), stopping)
        return None if cross_play and not record["cross_play"] else eval_result(results, **record)

    def _cross_play(self, policies: Iterable[tuple[int, int, Any]], entrants: Sequence[str]) -> CrossPlayEvaluator:
        if not self._spec.group:
            message = f"{self._settings.env} has one agent, so there is nobody to play with. Leave out the cross-play."
            raise InputError(message, code="not_a_game")
        own = {f"seed {seed}": weights for seed, _, weights in policies}
        return CrossPlayEvaluator(self._settings, self._spec, self.evaluator, self._opponents(), own, entrants)

    def _opponents(self) -> Opponents:
        link, trusted = self._link, self._settings.policy_code
        return Opponents(self._trained, self.evaluator.envs, self._code, link.beat, link.note, trusted)

    def _opponent_evaluator(self, opponent: str | None) -> OpponentEvaluator | None:
        settings, spec = self._settings, self._spec
        if not spec.players:
            if opponent:
                message = f"{settings.env} is not a game, so it has no opponent. Leave out --opponent."
                raise InputError(message, code="not_a_game")
            return None
        return OpponentEvaluator(settings, spec, self._code, self.evaluator, self._opponents(), opponent or RANDOM)
