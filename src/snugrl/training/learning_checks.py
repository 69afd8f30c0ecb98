"""Reports a seed that is not learning, with the evidence and one thing to try."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from snugrl.algorithms.policies.groups import policy_groups
from snugrl.config.settings import Settings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Episode
from snugrl.runs.events import Link
from snugrl.training.evaluation import Scores

_MIN_STEPS = 10_000
"""A shorter run is a smoke test, and is not expected to learn."""
_LATEST_VERDICT = 1_000_000
_MIN_EPISODES = 20
_FIRST_STEPS = 2_000
_COLLAPSED = 0.02
_SATURATED = 0.7
_DIVERGED = 20
_OUTLIER = 10


class Sample(NamedTuple):
    """Running sums of episode returns."""

    episodes: int = 0
    total: float = 0.0
    squares: float = 0.0

    def including(self, *returns: float) -> Sample:
        squares = sum(each * each for each in returns)
        return Sample(self.episodes + len(returns), self.total + sum(returns), self.squares + squares)

    @property
    def mean(self) -> float:
        return self.total / self.episodes

    @property
    def size(self) -> float:
        """The root mean square."""
        return math.sqrt(self.squares / self.episodes)

    @property
    def spread(self) -> float:
        return math.sqrt(max(self.squares / self.episodes - self.mean * self.mean, 0))

    def beats(self, other: Sample, errors: float = 2) -> bool:
        """Whether its mean is above the other's by over so many standard errors."""
        variance = sum(each.spread * each.spread / each.episodes for each in (self, other))
        return self.mean - other.mean > errors * math.sqrt(variance) + 1e-9 * abs(other.mean)


@dataclass
class Evidence:
    """What a seed's episodes and metrics have shown. Its checkpoints keep this, so each Sample may be a list."""

    began_trained: bool = False
    """Whether the first episodes were those of a trained policy, which may have had no more to learn."""
    first: Sequence[Any] = ()
    """A Sample of the first episodes."""
    latest: Sequence[Any] = ()
    """One of the last whole span of episodes."""
    gathering: Sequence[Any] = ()
    """One of the span that began at step `gathering_since`."""
    gathering_since: int = 0
    only_outcome: Sequence[float] | None = None
    """The return and the length of every episode so far. Empty once they differ."""
    largest_return: float = 0.0
    largest_reward: float = 0.0
    """The largest size of an episode's mean reward."""
    largest_bonus: float = 0.0
    """The largest entropy bonus that a soft value has held, where rewards are not normalised."""
    first_metrics: dict[str, float] = field(default_factory=dict)
    reported: Sequence[str] = ()


class LearningChecks:
    """Makes each finding about learning at most once for a seed.

    A policy that has solved its task may have no entropy, and act at its bounds. So those two are reported only while
    the training return is no higher than at the start.
    """

    def __init__(
        self, settings: Settings, spec: Spec, link: Link, seed: int, step: int, stored: Mapping[str, Any]
    ) -> None:
        """`stored` is the evidence in the checkpoint at `step`. That of an earlier release has none."""
        self._settings, self._spec, self._link, self._seed = settings, spec, link, seed
        self.evidence = Evidence(**stored or {"began_trained": bool(step or settings.starts_from_a_run)})
        self._budget = settings.algo.schedule_steps or settings.steps
        teams = {group.team for group in policy_groups(settings, spec)}
        # One side's gain is another's loss in a game or between rivals, so there a mean return shows no progress.
        self._reads_returns = settings.algo.learns_one_return and not (
            spec.players or settings.selfplay or len(teams) > 1 or settings.algo.abilities.offline
        )

    def count(self, episodes: Sequence[Episode]) -> None:
        seen = self.evidence
        first, gathering = Sample(*seen.first), Sample(*seen.gathering)
        for step, _, total, length, *_ in episodes:
            if first.episodes < _MIN_EPISODES or step <= _FIRST_STEPS:
                first = first.including(total)
            else:
                gathering = gathering.including(total)
            outcome = [total, length]
            seen.only_outcome = outcome if seen.only_outcome in (None, outcome) else []
            seen.largest_return = max(seen.largest_return, abs(total))
            seen.largest_reward = max(seen.largest_reward, abs(total) / max(length, 1))
        seen.first, seen.gathering = first, gathering

    def check_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """`metrics` are the algorithm's, as means since the last call."""
        seen = self.evidence
        seen.first_metrics = {
            name: metrics[name] for name in ("value", "entropy") if name in metrics
        } | seen.first_metrics
        if Sample(*seen.gathering).episodes >= _MIN_EPISODES and step - seen.gathering_since >= self._budget / 10:
            seen.latest, seen.gathering, seen.gathering_since = seen.gathering, (), step
        if not self._settings.algo.normalize_reward:
            seen.largest_bonus = max(
                seen.largest_bonus, abs(metrics.get("entropy_coef", 0) * metrics.get("entropy", 0))
            )
        if step < _MIN_STEPS or self._settings.algo.abilities.offline:  # These all go by training episodes.
            return
        self._check_values(step, metrics)
        if self._reads_returns and self._is_late(step) and not seen.began_trained:
            self._check_rewards(step)
            if self._has_stalled:
                self._check_entropy(step, metrics)
                self._check_saturation(step, metrics)

    def check_evaluation(self, step: int, scores: Scores, random_play: Callable[[], Scores | None]) -> None:
        """If training has shown no progress, compares an evaluation with `random_play` of the same episodes."""
        seen = self.evidence
        if not (self._reads_returns and self._is_late(step)) or self._has_improved or len(scores.returns) < 2:
            return
        if {"no_better_than_random", "no_reward"} & set(seen.reported) or not (random := random_play()):
            return
        own, chance = (Sample().including(*each.returns) for each in (scores, random))
        # Where rare, huge returns decide the means, a few episodes without one show nothing.
        missed_rare_returns = seen.largest_return > _OUTLIER**2 * max(own.size, chance.size) > 0
        if not own.beats(chance) and not missed_rare_returns:
            advice = "Check that the observation shows what the reward depends on. If it does, give more steps"
            self._report(
                "no_better_than_random",
                step,
                f"The policy is no better than random play. Over {len(scores.returns)} episodes it averages "
                f"{scores.mean:.4g}, and random actions {random.mean:.4g}. {advice}: steps={5 * self._budget}.",
            )

    def _is_late(self, step: int) -> bool:
        return step >= max(_MIN_STEPS, min(self._budget / 2, _LATEST_VERDICT))

    @property
    def _has_improved(self) -> bool:
        seen = self.evidence
        later = (Sample(*each) for each in (seen.latest, seen.gathering))
        return any(each.episodes > 1 and each.beats(Sample(*seen.first), 3) for each in later)

    @property
    def _has_stalled(self) -> bool:
        """False where rare, huge returns decide the means, since those would hide any progress."""
        first, latest = Sample(*self.evidence.first), Sample(*self.evidence.latest)
        if not latest.episodes or self.evidence.largest_return > _OUTLIER * max(first.size, latest.size):
            return False
        if 0 < _OUTLIER**2 * latest.size < first.spread:
            return False
        error = min(first.spread, latest.spread) * math.sqrt(1 / first.episodes + 1 / latest.episodes)
        return latest.mean - first.mean <= 2 * error

    @property
    def _returns_text(self) -> str:
        first, latest = Sample(*self.evidence.first), Sample(*self.evidence.latest)
        return f"and the training return has not risen: {first.mean:.4g} at first, and {latest.mean:.4g} now"

    def _check_rewards(self, step: int) -> None:
        seen, algo = self.evidence, self._settings.algo
        if Sample(*seen.first).episodes < _MIN_EPISODES:
            return
        if not seen.largest_return:
            what = "No reward has been seen: every training episode has had a return of 0."
        elif seen.only_outcome and self._spec.max_steps == seen.only_outcome[1]:
            what = (
                "No reward has been seen that tells actions apart: every training episode has run to the time limit, "
                f"with a return of {seen.only_outcome[0]:.4g}."
            )
        else:
            return
        takes_noise = "noise_correlation" in type(algo).model_fields
        can_hold = takes_noise and (self._spec.actions.continuous or algo.abilities.actions == "discrete")
        advice = "Add a reward for progress towards the goal."
        if can_hold and algo.exploration_correlation < 0.95:
            advice = "Explore further by holding each random action longer: algo.noise_correlation=0.95."
        self._report("no_reward", step, f"{what} {advice}", source="env")

    def _check_values(self, step: int, metrics: Mapping[str, float]) -> None:
        seen, settings = self.evidence, self._settings
        is_scaled = settings.algo.normalize_reward and settings.net.normalizer == "plain"
        if "value" not in metrics or is_scaled or not seen.largest_return:
            return
        gamma, agents = float(settings.algo.gamma), math.prod(self._spec.agent_axes)
        # Values bootstrap through a time limit, so with a discount they may well exceed any episode's return.
        forever = (seen.largest_reward + seen.largest_bonus) / (1 - gamma) if gamma < 1 else 0
        possible = agents * max(seen.largest_return, forever)
        if abs(metrics["value"]) > _DIVERGED * max(possible, abs(seen.first_metrics["value"])):
            advice = self._lower_rate if settings.net.layer_norm else "net.layer_norm=true"
            advice = advice if gamma < 1 else "algo.gamma=0.99"
            self._report(
                "values_diverging",
                step,
                f"The values are diverging. They average {metrics['value']:.3g}, and the rewards so far could add up "
                f"to about {possible:.3g}. Try {advice}.",
            )

    def _check_entropy(self, step: int, metrics: Mapping[str, float]) -> None:
        """Only of a policy with an entropy bonus of a fixed size. SAC's is tuned to keep its entropy."""
        algo, actions, first = self._settings.algo, self._spec.actions, self.evidence.first_metrics
        if not actions.continuous and "entropy" in metrics:
            name, start = "entropy", sum(map(math.log, actions.choices))
            start = min(start, first[name]) if self._spec.mask else start
        elif "action_std" in metrics:
            name, start = "action_std", math.exp(getattr(algo, "log_std_init", 0))
        else:
            return
        if metrics[name] < _COLLAPSED * start:
            bonus = max(0.02, 5 * float(getattr(algo, "entropy_coef", None) or 0))
            self._report(
                "entropy_collapsed",
                step,
                f"The policy's entropy has collapsed, so it no longer explores. Its {name} has fallen from {start:.2g} "
                f"to {metrics[name]:.2g}, {self._returns_text}. Try algo.entropy_coef={bonus:.2g}.",
            )

    def _check_saturation(self, step: int, metrics: Mapping[str, float]) -> None:
        if (fraction := metrics.get("action_saturation", 0)) > _SATURATED:
            advice = self._lower_rate if self._settings.algo.normalize_obs else "algo.normalize_obs=true"
            self._report(
                "actions_at_bounds",
                step,
                f"The actions are stuck at their bounds. {fraction:.0%} are in the outer tenth of their range, "
                f"{self._returns_text}. Try {advice}.",
            )

    @property
    def _lower_rate(self) -> str:
        lr = self._settings.algo.lr
        return "a lower algo.lr" if type(lr) is not float else f"algo.lr={min(lr / 3, 3e-4):.1g}"

    def _report(self, kind: str, step: int, message: str, source: str = "learner") -> None:
        if kind not in self.evidence.reported:
            self.evidence.reported = [*self.evidence.reported, kind]
            self._link.finding(kind, source, f"Seed {self._seed}, by step {step:,}: {message}")
