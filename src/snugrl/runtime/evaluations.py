"""Evaluates a seed that is training, on request: for `Agent.evaluate`, and for the videos of `eval.video`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugrl.config.references import UserCode, anchor_opponent
from snugrl.envs.evaluation_env import EvalEnv, probe_eval_env
from snugrl.envs.host_env import HostEnv
from snugrl.envs.host_vector import HostVector
from snugrl.runs.events import Link
from snugrl.runs.objects import named_opponent, pack_objects
from snugrl.runs.results import EvalResult
from snugrl.runs.resuming import eval_changes, eval_settings
from snugrl.training.evaluation import Evaluator
from snugrl.training.scoring import Scorer
from snugrl.training.seed_run import SeedRun
from snugrl.training.train_spec import TrainSpec

_MAX_KEPT = 16


class Evaluations:
    """Scores current policies on held-out episodes, and keeps the programs that it has compiled for that."""

    def __init__(self, train_spec: TrainSpec, link: Link) -> None:
        self._train_spec, self._link = train_spec, link
        self._compiled: dict[object, tuple[EvalEnv, Evaluator, object]] = {}

    def evaluate(
        self,
        run: SeedRun,
        training_envs: Sequence[HostEnv],
        given: Mapping[str, Any],
        opponent: Any = None,
        video: Path | None = None,
    ) -> EvalResult | None:
        """None if a signal came first. `given` are settings of the evaluation, and may hold objects."""
        train_spec, trained = self._train_spec, self._train_spec.settings
        # A callback could do nothing with half an evaluation, so a signal waits for it.
        link = replace(self._link, stopping=lambda: False) if run.hooks.running else self._link
        changes, own = pack_objects(eval_changes(given), None, stored=trained, in_this_process=True)
        settings, code = eval_settings(trained, changes, video), train_spec.code
        if opponent is not None or own.objects or own.unsaved:
            code = _merged(code, own)
            if opponent is not None:
                opponent = anchor_opponent(named_opponent(opponent, code, in_this_process=True), Path.cwd())
        key = str(settings.eval), bool(video), *own.objects.values(), *map(id, own.unsaved.values())
        env, evaluator, _ = self._compiled.pop(key, (None, None, None))
        if env is None:
            is_new = any(name.startswith("eval.env") for name in changes) or not trained.eval.episodes
            elsewhere = is_new and settings.evaluates_elsewhere
            env = train_spec.eval_env if not is_new else EvalEnv(train_spec.spec, train_spec.jax_env)
            env = probe_eval_env(settings, code, train_spec.spec, link.beat) if elsewhere else env
        scorer = Scorer(settings, code, link, train_spec.spec, env, train_spec.algorithm, video, evaluator)
        # The objects stay too, so that no other takes their ids.
        self._compiled = dict([*self._compiled.items(), (key, (env, scorer.evaluator, own.unsaved))][-_MAX_KEPT:])
        # There may be no second copy of an env that has only one.
        is_only = any(
            not env.owns_env or (trained.envs == 1 and not isinstance(env, HostVector)) for env in training_envs
        )
        lends = is_only and not settings.evaluates_elsewhere and (not video or "env" in code.unsaved)
        run.envs_lent |= lends
        policy = run.seed, run.loop.position.steps, train_spec.algorithm.weights(run.loop.state)
        with keeping_state(training_envs if lends else ()):
            first_copy = trained.envs if "{index}" in str(settings.env_inputs) else 0
            return scorer.score([policy], opponent, training_envs if lends else (), first_copy, run.reports_success)


@contextmanager
def keeping_state(envs: Sequence[HostEnv]) -> Iterator[None]:
    """Around an evaluation that borrows these envs. A live one is its owner's to look at, so it gets its state back."""
    states = [(env, env.kept_state.save()) for env in envs if not env.owns_env]
    try:
        yield
    finally:
        for env, state in states:
            env.kept_state.load(state)


def _merged(code: UserCode, more: UserCode) -> UserCode:
    unsaved = {name: each for name, each in code.unsaved.items() if name not in more.objects} | more.unsaved
    return replace(code, objects=code.objects | more.objects, imports=code.imports | more.imports, unsaved=unsaved)
