"""Returns and advantages, and the mask for rows that start no transition. Most take one trajectory: vmap them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from snugrl.algorithms.base import Scalar
from snugrl.compiling import targets_cpu
from snugrl.envs.step import Step

T = TypeVar("T")
_GPU_UNROLL = 16


class Outcomes(NamedTuple):
    """The reward and the done flags of each transition: entry t is from row t + 1. A return ends at `last`."""

    reward: Float[Array, "time ..."]
    last: Bool[Array, "time ..."]
    terminal: Bool[Array, "time ..."]

    @classmethod
    def of(cls, step: Step, clip_reward: Scalar | None) -> Outcomes:
        reward = step.reward[1:] if clip_reward is None else jnp.clip(step.reward[1:], -clip_reward, clip_reward)
        return cls(reward, step.last[1:] | step.terminal[1:], step.terminal[1:])


def starts_transition(last: Bool[Array, "*batch"]) -> Bool[Array, "*batch"]:
    """Returns which rows may be learned from. An episode's final row is followed by a reset, which is no transition.

    Args:
        last: `Step.last` of each row.
    """
    return ~last


def _scan(step: Callable[..., tuple[Array, T]], start: Array, inputs: Any, *, reverse: bool = False) -> tuple[Array, T]:
    """On a GPU each pass of a loop launches several kernels, so a pass takes many steps."""
    return jax.lax.scan(step, start, inputs, reverse=reverse, unroll=1 if targets_cpu() else _GPU_UNROLL)


def masked_mean(x: Float[Array, "*batch"], counted: Bool[Array, "*batch"]) -> Float[Array, ""]:
    """Returns the mean over the counted entries, or 0 if there are none.

    Args:
        x: The values. Those that are not counted may be NaN.
        counted: A mask of the same shape.
    """
    return jnp.where(counted, x, 0.0).sum() / jnp.maximum(counted.sum(), 1)


def explained_variance(
    values: Float[Array, "*batch"], returns: Float[Array, "*batch"], counted: Bool[Array, "*batch"]
) -> Float[Array, ""]:
    """1 - Var(returns - values) / Var(returns): 1 for a perfect critic, 0 for a constant one or constant returns."""
    error, spread = (masked_mean((x - masked_mean(x, counted)) ** 2, counted) for x in (returns - values, returns))
    return jnp.where(spread > 1e-20, 1 - error / spread, 0.0)


def gae(outcomes: Outcomes, values: Float[Array, " rows"], *, gamma: Scalar, lam: Scalar) -> Float[Array, " time"]:
    """Generalised advantage estimation (Schulman et al. 2016, Eq. 16). A truncated episode bootstraps."""
    deltas = outcomes.reward + gamma * jnp.where(outcomes.terminal, 0.0, values[1:]) - values[:-1]

    def backward(accumulated: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, last = inputs
        advantage = delta + gamma * lam * jnp.where(last, 0.0, accumulated)
        return advantage, advantage

    return _scan(backward, jnp.zeros(()), (deltas, outcomes.last), reverse=True)[1]


def v_trace(
    outcomes: Outcomes,
    values: Float[Array, " rows"],
    log_ratio: Float[Array, " time"],
    *,
    gamma: Scalar,
    lam: Scalar,
    rho_clip: Scalar,
    trace_clip: Scalar,
) -> tuple[Float[Array, " time"], Float[Array, " time"]]:
    """V-trace value targets and policy gradient advantages (Espeholt et al. 2018, Eq. 1).

    `log_ratio` is log π(a|x) - log μ(a|x), for the learner's policy π and the actor's μ.
    """
    ratio = jnp.exp(log_ratio)
    rho, trace = jnp.minimum(ratio, rho_clip), lam * jnp.minimum(ratio, trace_clip)
    deltas = outcomes.reward + gamma * jnp.where(outcomes.terminal, 0.0, values[1:]) - values[:-1]

    def backward(accumulated: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        delta, rho, trace, last = inputs
        accumulated = gamma * jnp.where(last, 0.0, accumulated)
        correction = rho * delta + trace * accumulated
        return correction, (correction, rho * (delta + accumulated))

    inputs = deltas, rho, trace, outcomes.last
    correction, advantage = _scan(backward, jnp.zeros(()), inputs, reverse=True)[1]
    return values[:-1] + correction, advantage


def n_step_return(outcomes: Outcomes, *, gamma: Scalar) -> tuple[Float[Array, ""], Float[Array, ""], Int[Array, ""]]:
    """The discounted rewards to the end of the window or the episode, and the bootstrap's discount and row."""
    ends_before = jnp.cumsum(outcomes.last) - outcomes.last
    inside = ends_before == 0
    total = jnp.where(inside, gamma ** jnp.arange(len(inside)) * outcomes.reward, 0.0).sum()
    row = inside.sum()
    return total, jnp.where((inside & outcomes.terminal).any(), 0.0, gamma**row), row


def n_step_returns(outcomes: Outcomes, length: int, *, n: int, gamma: Scalar) -> tuple[Array, Array, Array]:
    """`n_step_return` from each of the first `length` rows of [time, batch]. Indices count from the first row."""
    times = jnp.arange(length)[:, None]
    windows = jax.tree.map(lambda x: x[jnp.minimum(times + jnp.arange(n)[None], len(x) - 1)], outcomes)
    reward, discount, offset = jax.vmap(jax.vmap(partial(n_step_return, gamma=gamma), 1))(windows)
    return reward, discount, times + offset


def lambda_returns(
    rewards: Float[Array, "time batch"], discounts: Float[Array, "time batch"], values: Array, lam: Scalar
) -> Float[Array, "time batch"]:
    """λ-returns (Sutton and Barto 2018, chapter 12). Entry t of each argument is of the state that step t leads to."""

    def backward(next_return: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, discount, value = inputs
        total = reward + discount * ((1 - lam) * value + lam * next_return)
        return total, total

    return _scan(backward, values[-1], (rewards, discounts, values), reverse=True)[1]


def running_return(outcomes: Outcomes, before: Float[Array, ""], *, gamma: Scalar) -> Float[Array, " time"]:
    """The discounted sum of past rewards, from `before`. It restarts with each episode."""

    def forward(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, last = inputs
        total = gamma * total + reward
        return jnp.where(last, 0.0, total), total

    return _scan(forward, before, (outcomes.reward, outcomes.last))[1]
