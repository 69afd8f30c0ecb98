"""Detects problems in a learner's data: spikes, teammates whose rewards are opposed, and actions at their bounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from snugrl.algorithms.common.returns import masked_mean
from snugrl.envs.step import Row
from snugrl.envs.team import AgentId
from snugrl.errors import InputError
from snugrl.networks.normalizer import Normalizer
from snugrl.networks.spikes import SPIKE_RATIO, SpikeFilter

_MAX_REWARD = 1e9
_MIN_STEPS = 500
_CORRELATION = -0.25
_OPPOSED_FRACTION = 0.2
_MIRRORED = -0.96


class RewardPairs(NamedTuple):
    """Running sums of the rewards of each pair of agents (i, j), over the steps in which both acted."""

    steps: Float[Array, "agents agents"]
    total: Float[Array, "agents agents"]
    """Of i's rewards."""
    squares: Float[Array, "agents agents"]
    products: Float[Array, "agents agents"]
    opposed: Float[Array, "agents agents"]
    """Of i's gain times j's loss."""

    @classmethod
    def empty(cls, agents: int) -> RewardPairs:
        return cls(*(jnp.zeros((agents, agents)) for _ in cls._fields))

    def update(self, reward: Float[Array, "*batch agents"], acted: Bool[Array, "*batch agents"]) -> RewardPairs:
        one = acted.reshape(-1, len(self.steps)).astype(jnp.float32)
        r = one * jnp.clip(reward, -_MAX_REWARD, _MAX_REWARD).reshape(one.shape)
        factors = (one, one), (r, one), (r**2, one), (r, r), (jnp.maximum(r, 0), jnp.maximum(-r, 0))
        return RewardPairs(*(total + a.T @ b for total, (a, b) in zip(self, factors, strict=True)))

    def rivals(self) -> tuple[int, int] | None:
        """A pair in which one does worse as the other does better, and really loses when the other gains.

        The first alone is true of partners who take turns to be paid, and the second of any rewards around 0.
        Rewards that mirror each other are rivals' whatever their signs.
        """
        steps, total, squares, products, opposed = (np.asarray(each, np.float64) for each in self)
        with np.errstate(divide="ignore", invalid="ignore"):
            # The small term keeps a constant reward, whose variance is rounding, from correlating with anything.
            variance = squares - total**2 / steps + 1e-4 * squares
            correlation = (products - total * total.T / steps) / np.sqrt(variance * variance.T)
            share = (opposed + opposed.T) / np.sqrt(squares * squares.T)
        rivals = (correlation < _MIRRORED) | ((correlation < _CORRELATION) & (share > _OPPOSED_FRACTION))
        found = np.argwhere((steps >= _MIN_STEPS) & rivals)
        return (int(found[0, 0]), int(found[0, 1])) if len(found) else None


def action_saturation(rows: Row) -> Float[Array, ""]:
    """The fraction of a batch's continuous actions that are in the outer tenth of their range."""
    outer = (jnp.abs(rows.action["continuous"]) >= 0.9).mean(-1)
    acted = jnp.broadcast_to(jnp.expand_dims(~rows.step.last, range(2, outer.ndim)), outer.shape)
    acted = acted if rows.step.alive is None else acted & rows.step.alive
    return masked_mean(outer[:-1], acted[:-1])  # A rollout's last row has no action yet.


@jax.jit
def _rejected(spikes: SpikeFilter) -> Any:
    return spikes.rejects(spikes.largest)


def has_diagnostics(state: Any) -> bool:
    """Whether this state, or its shapes, has a part that the other functions read."""
    return bool(_find_nodes(state, SpikeFilter) or _find_nodes(state, RewardPairs))


def spike_messages(state: Any) -> dict[str, str]:
    """A message for the reward, and for each leaf of the observation, in which a spike has come."""
    messages = {}
    for normalizer in _find_nodes(state, Normalizer):
        for name, moments in {**normalizer.obs, "the reward": normalizer.returns}.items():
            if moments is None or moments.spikes is None:
                continue
            largest = np.asarray(moments.spikes.largest)
            # Most runs never come near a spike, and so compile nothing here.
            near = (np.abs(largest) / SPIKE_RATIO > np.exp(np.asarray(moments.spikes.log_size))).any()
            if near and len(found := np.argwhere(np.asarray(_rejected(moments.spikes)))):
                at = tuple(found[0].tolist())
                messages[name] = (
                    f"A spike of about {largest[at]:.2g} came in {name}{list(at) or ''}, over {SPIKE_RATIO:,.0f} times "
                    "its usual size. The learner clips it and keeps it out of the normaliser; scores include it. "
                    "If such values keep coming, they count in full."
                )
    return messages


def require_no_rivals(state: Any, agents: Sequence[AgentId], algorithm: str) -> None:
    """Refuses agents whose rewards are opposed. A mixer would add those up, and teach the loser to lose."""
    for pairs in _find_nodes(state, RewardPairs):
        if rivals := pairs.rivals():
            one, other = (agents[index] for index in rivals)
            raise InputError(
                f"{one} and {other} are rivals: one loses when the other gains. {algorithm} adds up all agents' "
                "rewards, so it would teach the loser to lose.\n"
                "Make each side a team, as in policies='{a: {agents: [PATTERN]}, b: {agents: [PATTERN]}}'. "
                "Or use ippo, mappo or iql, in which each agent learns from its own reward. "
                "If the sum really is the goal, start a run with algo.team_reward=true.",
                code="rival_agents",
            )


def _find_nodes(state: Any, kind: type) -> list[Any]:
    return [part for part in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kind)) if isinstance(part, kind)]
