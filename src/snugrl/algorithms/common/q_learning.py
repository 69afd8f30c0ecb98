"""What the Q-learning algorithms share: masked greedy actions, ε-greedy exploration and target network updates."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from snugrl.algorithms.base import Clock, Scalar
from snugrl.algorithms.common.noise import to_uniform
from snugrl.algorithms.common.optim import linear_schedule
from snugrl.algorithms.common.settings import EpsilonGreedySettings


def legal_values(values: Float[Array, "*batch actions"], mask: Bool[Array, "*batch actions"] | None) -> Array:
    """The values, with minus infinity for each illegal action."""
    return values if mask is None else jnp.where(mask, values, -jnp.inf)


def greedy_action(values: Float[Array, "*batch actions"], mask: Bool[Array, "*batch actions"] | None) -> Array:
    return jnp.argmax(legal_values(values, mask), -1)


def select_action(outputs: Float[Array, "..."], action: Int[Array, "*batch"]) -> Float[Array, "..."]:
    """Indexes the axis of actions, which follows the batch's."""
    # A select and a sum, because the gradient of a gather is a scatter, which is slow on the CPU.
    chosen = jax.nn.one_hot(action, outputs.shape[action.ndim], dtype=bool)
    return jnp.where(jnp.expand_dims(chosen, range(chosen.ndim, outputs.ndim)), outputs, 0.0).sum(action.ndim)


def epsilon_schedule(clock: Clock, s: EpsilonGreedySettings) -> Float[Array, ""]:
    return linear_schedule(s.epsilon_start, s.epsilon_end, clock, s, s.exploration_fraction)


def explore(
    values: Float[Array, "batch actions"], epsilon: Float[Array, "..."], key: PRNGKeyArray, noise: Array | None = None
) -> Float[Array, "batch actions"]:
    """Random Q-values with probability `epsilon`, so that their `greedy_action` is ε-greedy among the legal ones.

    `noise` is standard normal, with a column more than `values`. Where it is correlated in time, so are both the
    choice to explore and the action. Each step alone keeps its probabilities.
    """
    draws = jax.random.uniform(key, (len(values), values.shape[1] + 1)) if noise is None else to_uniform(noise)
    return jnp.where(draws[:, :1] < epsilon.reshape(-1, 1), draws[:, 1:], values)


def epsilon_greedy_probs(
    values: Float[Array, "batch actions"], mask: Bool[Array, "batch actions"] | None, epsilon: Scalar
) -> Float[Array, "batch actions"]:
    """The probability of each action under the ε-greedy policy."""
    uniform = jnp.ones_like(values) if mask is None else mask.astype(jnp.float32)
    best = jax.nn.one_hot(greedy_action(values, mask), values.shape[-1])
    return (1 - epsilon) * best + epsilon * uniform / uniform.sum(-1, keepdims=True)


def periodic_update(net: Any, target: Any, age: Int[Array, ""], every: int) -> tuple[Any, Int[Array, ""]]:
    """The target network and its age after one more update. It becomes a copy of `net` every so often."""
    due = age + 1 >= every
    return jax.tree.map(partial(jnp.where, due), net, target), jnp.where(due, 0, age + 1)
