"""Dreamer's transforms, distributions and returns."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

_WIDEST = 20.0
UNIFORM_SHARE = 0.01


def symlog(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.sign(x) * jnp.log1p(jnp.abs(x))


def symexp(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.sign(x) * jnp.expm1(jnp.abs(x))


def two_hot(value: Float[Array, "*batch"], bins: int) -> Float[Array, "*batch bins"]:
    """Shares a value between the two bins around its symlog."""
    place = (jnp.clip(symlog(value), -_WIDEST, _WIDEST) + _WIDEST) * ((bins - 1) / (2 * _WIDEST))
    return jnp.maximum(1 - jnp.abs(place[..., None] - jax.lax.broadcast(jnp.arange(bins), value.shape)), 0)


def expected(logits: Float[Array, "*batch bins"]) -> Float[Array, "*batch"]:
    """The value that `two_hot` would have given these chances for."""
    return symexp(jax.nn.softmax(logits) @ jnp.linspace(-_WIDEST, _WIDEST, logits.shape[-1]))


def two_hot_loss(logits: Float[Array, "*batch bins"], *targets: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """The cross-entropy, summed over the targets."""
    chances = sum(two_hot(jax.lax.stop_gradient(target), logits.shape[-1]) for target in targets)
    return -(chances * jax.nn.log_softmax(logits)).sum(-1)


def never_certain(logits: Float[Array, "*batch classes"]) -> Float[Array, "*batch classes"]:
    """Chances with a little of the uniform mixed in, which bounds every divergence."""
    return (1 - UNIFORM_SHARE) * jax.nn.softmax(logits) + UNIFORM_SHARE / logits.shape[-1]


def drawn(chances: Float[Array, "*batch classes"], key: PRNGKeyArray | None) -> Float[Array, "*batch classes"]:
    """A one-hot sample, or with no key the likeliest, whose gradient is that of the chances."""
    if key is None:
        return jax.nn.one_hot(chances.argmax(-1), chances.shape[-1])
    # One random number for each variable, where Gumbel noise would take one for each class.
    below = jnp.cumsum(chances, axis=-1)[..., :-1] < jax.random.uniform(key, (*chances.shape[:-1], 1))
    return jax.nn.one_hot(below.sum(-1), chances.shape[-1]) + (chances - jax.lax.stop_gradient(chances))


def divergence(p: Float[Array, "*batch latents classes"], q: Float[Array, "*batch latents classes"]) -> Array:
    return (p * (jnp.log(p) - jnp.log(q))).sum((-2, -1))


def lambda_returns(
    rewards: Float[Array, "time batch"], discounts: Float[Array, "time batch"], values: Array, lam: float
) -> Float[Array, "time batch"]:
    """Entry t of each argument is of the state that step t arrives at."""

    def backwards(later: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, discount, value = inputs
        total = reward + discount * ((1 - lam) * value + lam * later)
        return total, total

    return jax.lax.scan(backwards, values[-1], (rewards, discounts, values), reverse=True)[1]
