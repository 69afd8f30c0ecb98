"""Temporally correlated exploration noise, as DDPG's (Lillicrap et al. 2016) is."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from snugrl.algorithms.base import Clock
from snugrl.envs.actions import ActionLayout
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step


class NoisyCarry(NamedTuple):
    """An algorithm's carry in training, with the noise of the step before."""

    inner: Any
    noise: Float[Array, "batch ... dimensions"]


def noise_size(actions: ActionLayout) -> int:
    """A number for each continuous action. ε-greedy takes one for each joint action, and one for whether to explore."""
    return actions.continuous or math.prod(actions.choices) + 1


def to_uniform(noise: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Maps standard normal noise to uniform noise from 0 to just under 1."""
    return jnp.minimum(0.5 + 0.5 * jax.lax.erf(noise * 0.5**0.5), 1 - 2.0**-24)


def next_noise(noise: Float[Array, "*shape"], first: Bool[Array, " batch"], rho: float, key: PRNGKeyArray) -> Array:
    """A step of an Ornstein-Uhlenbeck process: standard normal, and correlated by ρ with the step before."""
    # The policy draws from the same key, and this index hashes counters that its draws do not reach.
    fresh = jax.random.normal(jax.random.fold_in(key, 2**20), noise.shape)
    return jnp.where(jnp.expand_dims(first, range(1, noise.ndim)), fresh, rho * noise + (1 - rho**2) ** 0.5 * fresh)


def with_noise(carry: Any, envs: int, spec: Spec, rho: float) -> Any:
    """An algorithm's initial carry as training keeps it: with noise, if that is correlated."""
    return NoisyCarry(carry, jnp.zeros((envs, *spec.agent_axes, noise_size(spec.actions)))) if rho else carry


def inner_carry(carry: Any) -> Any:
    """The algorithm's own part of a carry."""
    return carry.inner if isinstance(carry, NoisyCarry) else carry


def act_with_noise(
    algorithm: Any, weights: Any, carry: NoisyCarry, step: Step, clock: Clock, key: PRNGKeyArray, rho: float
) -> tuple[NoisyCarry, Arrays, Arrays]:
    noise = next_noise(carry.noise, step.first, rho, key)
    inner, action, extras = algorithm.act(weights, carry.inner, step, clock, key, False, noise=noise)
    return NoisyCarry(inner, noise), action, extras
