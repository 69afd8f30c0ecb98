"""Scores a policy on episodes of its own, which share no random stream with training."""

from __future__ import annotations

import math
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from snugrl.algorithms.base import Algorithm
from snugrl.algorithms.common import counters as count
from snugrl.algorithms.policies.groups import Roster
from snugrl.compiling import Program, compile_program, flatten_tree, shapes_of, zero_copy
from snugrl.config.references import LIVE_EVAL_ENV, OBJECT_PREFIX
from snugrl.config.settings import Settings
from snugrl.envs.evaluation_env import EvalEnv
from snugrl.envs.info import Info, add_infos, info_means, mean_by_key, success_rate
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step, add_prefix
from snugrl.envs.vector.base import VectorEnv, step_envs
from snugrl.envs.vector.jax_vector import JaxVectorEnv
from snugrl.runs.events import Evaluating, Link
from snugrl.runs.results import EvalResult
from snugrl.runs.summary import aggregate_scores
from snugrl.training.host_loop import host_action

Actor = Callable[[Step, Any], Arrays]
"""Gives an action for every env, from their step and the counters."""
_JAX_ENVS = 32
_PROGRESS_SECONDS = 1.0
_LONGEST_EPISODE = 10_000


class Scores(NamedTuple):
    """The episodes of one evaluation."""

    returns: list[float]
    lengths: list[int]
    cut: int
    """Episodes that had not ended at the step limit."""
    win_rate: float | None = None
    more: Mapping[str, float | None] = MappingProxyType({})
    """Further metrics: those of a game, and of episodes that were cut."""
    infos: Sequence[Info | None] = ()
    reports_success: bool = False
    """Whether the env is known to, even if none of these episodes has."""
    agent_returns: Sequence[Mapping[int, float]] = ()
    """Of each episode, by the agent's number."""
    roster: Roster = Roster()

    @property
    def mean(self) -> float:
        return math.fsum(self.returns) / len(self.returns)

    @property
    def success_rate(self) -> float | None:
        rate = success_rate(self.infos)
        return 0.0 if rate is None and self.reports_success else rate

    @property
    def by_agent(self) -> dict[str, float]:
        return mean_by_key(map(self.roster.by_agent, self.agent_returns))

    @property
    def by_policy(self) -> dict[str, float]:
        return mean_by_key(map(self.roster.by_policy, self.agent_returns))

    def as_metrics(self) -> dict[str, Any]:
        """Its part of a row of metrics."""
        rates = {"win_rate": self.win_rate, "success_rate": self.success_rate}
        known = {name: rate for name, rate in rates.items() if rate is not None}
        parts = add_prefix("eval_return", self.by_policy) | add_prefix("returns", self.by_agent)
        infos = info_means(add_infos({}, self.infos), "eval_info/")
        return {"eval_return": self.mean, **parts, **self.more, **known, **infos}

    def of_seed(self, seed: int, step: int) -> dict[str, Any]:
        """Its entry among the `seeds` of an `EvalResult`."""
        return {
            "seed": seed,
            "step": step,
            "eval_return": self.mean,
            "win_rate": self.win_rate,
            "success_rate": self.success_rate,
            "eval_cut": self.cut,
            **self.more,
            "return_std": statistics.pstdev(self.returns),
            "episode_length": statistics.fmean(self.lengths),
            "returns": self.returns,
            "info": info_means(add_infos({}, self.infos)),
            **({"agent_returns": self.by_agent} if self.roster.agents else {}),
            **({"policy_returns": self.by_policy} if self.roster.policies else {}),
        }


def eval_result(seeds: list[Any], **record: Any) -> EvalResult:
    """What `eval --json` prints. `record` is the part that only a game has."""
    whole = {"episodes": len(seeds[0]["returns"]), **record, **aggregate_scores(seeds)}
    return cast(EvalResult, {"status": "finished", **whole, "seeds": seeds})


def cut_metrics(episodes: int, limit: int) -> dict[str, float | None]:
    """What stands beside a score, wherever it is logged, if some of its `episodes` were cut at `limit` steps."""
    return {"eval_cut": episodes, "eval_cut_at": limit} if episodes else {}


def evaluation_envs(settings: Settings, *, jax_env: bool) -> int:
    """How many episodes are played side by side."""
    if settings.eval.env == OBJECT_PREFIX + LIVE_EVAL_ENV and not jax_env:
        return min(settings.eval.episodes, 1)
    return min(settings.eval.episodes, _JAX_ENVS if jax_env else settings.envs)


def compile_policy(algorithm: Algorithm, weights: Any, spec: Spec, envs: int, *, greedy: bool) -> tuple[Program, Any]:
    """`act` for the leaves of `weights`, which may be only shapes, and a carry to start it with."""
    leaves, unflatten = flatten_tree(weights)

    def act(leaves: list[Any], carry: Any, step: Step, counters: Any) -> Any:
        return count.act_at(algorithm, unflatten(leaves), carry, step, counters, greedy=greedy)[:2]

    # Every episode opens with `first`, which makes the algorithm forget whatever it is handed.
    carry = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(lambda: algorithm.initial_carry(envs)))
    return compile_program(act, leaves, carry, shapes_of(spec.zero_step(), envs), count.SHAPE), carry


class NetworkActor:
    """A compiled policy with its weights, which keeps its hidden state from one call to the next."""

    def __init__(self, act: Program, carry: Any, weights: list[Any]) -> None:
        self._act, self._carry, self._weights = act.run, carry, weights

    def __call__(self, step: Step, counters: Any) -> Arrays:
        self._carry, action = self._act(self._weights, self._carry, step, counters)
        return action  # type: ignore[no-any-return]


class RandomActor:
    """Uniformly random legal actions."""

    def __init__(self, spec: Spec, seed: int) -> None:
        self._spec, self._rng = spec, np.random.default_rng(seed)

    def __call__(self, step: Step, counters: Any) -> Arrays:
        return self._spec.random_action(self._rng, jax.tree.map(np.asarray, step))


class Evaluator:
    """A compiled policy for evaluation, and the loop that plays its episodes."""

    def __init__(
        self,
        settings: Settings,
        env: EvalEnv,
        algorithm: Algorithm,
        weights: Any,
        envs: int | None = None,
        trained: Spec | None = None,
    ):
        """`weights` may be only their shapes. `trained` are the training env's spaces, which name the agents."""
        spec, jax_env = env.spec, env.jax_env
        self._episodes, self._spec, self.roster = settings.eval.episodes, spec, Roster.of(settings, trained or spec)
        self.limit = settings.eval.max_steps or spec.max_steps or _LONGEST_EPISODE
        self.envs = envs or min(evaluation_envs(settings, jax_env=jax_env is not None), env.num_envs or sys.maxsize)
        self.jax_envs = JaxVectorEnv(jax_env, self.envs) if jax_env else None
        """The evaluator's own, for a JAX env. Host envs are lent to it."""
        self.act, self.carry = compile_policy(algorithm, weights, spec, self.envs, greedy=settings.eval.greedy)
        self.working_bytes = self.act.working_bytes + (self.jax_envs.working_bytes if self.jax_envs else 0)

    def score(self, weights: Any, envs: VectorEnv, seed: int, stopping: Callable[[], bool]) -> Scores | None:
        """Plays the same episodes every time for one seed, at random without `weights`. None if asked to stop first."""
        actor = RandomActor(self._spec, seed) if weights is None else self.actor(jax.tree.leaves(weights))
        return self.play(actor, envs, seed, stopping)

    def actor(self, weights: list[Any]) -> NetworkActor:
        return NetworkActor(self.act, self.carry, weights)

    def play(self, actor: Actor, envs: VectorEnv, seed: int, stopping: Callable[[], bool]) -> Scores | None:
        """`score` for any way of choosing actions."""
        counts = count.inference_counts(seed)
        step, words = zero_copy((envs.current, count.as_words(counts)))
        played: list[tuple[float, int, bool, bool, Info | None, dict[int, float]]] = []
        # Each env plays one episode per batch. Counting whichever end first would favour short ones.
        while left := self._episodes - len(played):
            envs.start(seed, "eval env", len(played) // self.envs)
            playing = list(range(min(self.envs, left)))
            by_agent, results = np.zeros((self.envs, len(self.roster.agents))), {}
            for length in range(1, self.limit + 1):
                if stopping():
                    return None
                action = host_action(actor(step, words), length - 1, "an evaluation episode")
                lost = step_envs(envs, action, playing)
                ended = {episode.env: episode for episode in envs.finished}
                envs.finished.clear()
                if set(lost) & set(playing):
                    break
                counts[count.TICKS] += 1
                if self._spec.team:
                    by_agent += envs.current.reward
                last = envs.current.last.tolist()
                if done := [env for env in playing if last[env] or length == self.limit]:
                    totals = envs.returns()
                    for env in done:
                        episode, own = ended.get(env), dict(enumerate(by_agent[env].tolist()))
                        won, info = (bool(episode.won), episode.info) if episode else (False, None)
                        results[env] = totals[env], length, not last[env], won, info, own
                    playing = [env for env in playing if env not in done]
                    if not playing:
                        # A team's episodes stay in the order of their seeds, so that two lineups' can be paired.
                        played += (results[env] for env in (sorted(results) if self._spec.team else results))
                        break
        returns, lengths, cut, wins, infos, agent_returns = map(list, zip(*played, strict=True))
        win_rate = sum(wins) / len(wins) if self._spec.wins else None
        scores = Scores(returns, lengths, sum(cut), win_rate, cut_metrics(sum(cut), self.limit), infos)
        return scores._replace(agent_returns=agent_returns, roster=self.roster)

    def cut_note(self, scores: Scores) -> str:
        return (
            f"{scores.cut} of {len(scores.returns)} evaluation episodes had not ended after {self.limit:,} steps, "
            "and were scored there. eval.max_steps sets that limit."
        )


class EvalProgress:
    """Reports how far an evaluation has come. It wraps `Link.stopping`, which is asked before each step."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.begin(None)

    def begin(self, seed: int | None) -> None:
        self._seed, self._steps, self._began, self._shown_at = seed, 0, 0.0, 0.0

    def __call__(self) -> bool:
        now = perf_counter()
        if not self._steps:
            self._began = self._shown_at = now
        elif now - self._shown_at > _PROGRESS_SECONDS:
            self._shown_at = now
            self._link.emit(Evaluating(self._seed, self._steps, now - self._began))
        self._steps += 1
        return self._link.stopping()
