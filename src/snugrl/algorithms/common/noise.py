"""Temporally correlated exploration noise, as DDPG's (Lillicrap et al. 2016) is."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray


class NoisyCarry(NamedTuple):
    """An algorithm's carry in training, with the noise of the step before."""

    inner: Any
    noise: Float[Array, "batch ... dimensions"]


def next_noise(noise: Float[Array, "*shape"], first: Bool[Array, " batch"], rho: float, key: PRNGKeyArray) -> Array:
    """A step of an Ornstein-Uhlenbeck process: standard normal, and correlated by ρ with the step before."""
    # The policy draws from the same key, and this index hashes counters that its draws do not reach.
    fresh = jax.random.normal(jax.random.fold_in(key, 2**20), noise.shape)
    return jnp.where(jnp.expand_dims(first, range(1, noise.ndim)), fresh, rho * noise + (1 - rho**2) ** 0.5 * fresh)
