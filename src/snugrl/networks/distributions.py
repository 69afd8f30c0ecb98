"""Probability distributions over actions, latent states and returns."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from snugrl.envs.actions import ActionLayout
from snugrl.envs.step import Arrays

Support = tuple[float, ...]
"""The atoms of a distribution over returns, in rising order."""
ILLEGAL = -1e30
"""The logit of a masked action. Its exponential is 0 and, unlike minus infinity, it keeps gradients finite."""
_LOG_STD_RANGE = (-20.0, 2.0)
_MIN_STD, _MAX_STD = 0.1, 1.0
_NO_TAIL = 8.0  # Standard deviations beyond which float32 sees no probability.
_UNIMIX = 0.01
_MAX_SYMLOG = 20.0


def _gaussian_nll(z: Array, log_std: Array) -> Array:
    """The negative log-density of each dimension, `z` standard deviations from its mean."""
    return 0.5 * z**2 + log_std + 0.5 * math.log(2 * math.pi)


def _gaussian_entropy(log_std: Array) -> Array:
    return (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


def _p_log_p(log_probs: Array) -> Array:
    return jnp.exp(log_probs) * jnp.maximum(log_probs, -1e3)


def clipped_gaussian_mean(mean: Array, std: Array, low: Any, high: Any) -> Array:
    """E[clip(X, low, high)] for X ~ N(mean, std²). A bound may be infinite."""

    def overshoot(bound: Any) -> Array:
        """How far X passes the bound on average, on the side away from its mean: σ(φ(z) - zΦ(-z))."""
        z = jnp.minimum(jnp.abs(bound - mean) / std, _NO_TAIL)
        return std * (jnp.exp(-0.5 * z * z) / math.sqrt(2 * math.pi) - 0.5 * z * (1 - jax.lax.erf(z / math.sqrt(2))))

    return jnp.clip(mean, low, high) + overshoot(low) - overshoot(high)


class Distribution(NamedTuple):
    """A policy over any action space: independent categoricals, padded to the widest, and a diagonal Gaussian."""

    logits: Float[Array, "*batch choices options"] | None
    mean: Float[Array, "*batch dimensions"] | None
    log_std: Float[Array, "*batch dimensions"] | None

    @property
    def log_probs(self) -> Float[Array, "*batch choices options"] | None:
        """Computed on demand, since sampling does not need them."""
        return None if self.logits is None else jax.nn.log_softmax(self.logits)

    def sample(self, key: PRNGKeyArray, *, greedy: bool, noise: Array | None = None) -> Arrays:
        """An action, or with `greedy` the mode. `noise` is standard normal, in place of a draw for the Gaussian."""
        action = {}
        mixed = self.logits is not None and self.mean is not None
        discrete_key, continuous_key = jax.random.split(key) if mixed else (key, key)
        if self.logits is not None:
            gumbel = 0.0 if greedy else jax.random.gumbel(discrete_key, self.logits.shape)
            action["discrete"] = jnp.argmax(self.logits + gumbel, -1)
        if self.mean is not None and self.log_std is not None:
            noise = jax.random.normal(continuous_key, self.mean.shape) if noise is None else noise
            action["continuous"] = self.mean if greedy else self.mean + jnp.exp(self.log_std) * noise
        return action

    def log_prob(self, action: Arrays) -> Float[Array, "*batch"]:
        total = jnp.zeros(())
        if (log_probs := self.log_probs) is not None:
            chosen = jax.nn.one_hot(action["discrete"], log_probs.shape[-1], dtype=bool)
            total += jnp.where(chosen, log_probs, 0.0).sum((-2, -1))
        if self.mean is not None and self.log_std is not None:
            z = (action["continuous"] - self.mean) * jnp.exp(-self.log_std)
            total -= _gaussian_nll(z, self.log_std).sum(-1)
        return total

    def entropy(self) -> Float[Array, "*batch"]:
        total = jnp.zeros(())
        if (log_probs := self.log_probs) is not None:
            total -= _p_log_p(log_probs).sum((-2, -1))
        if self.log_std is not None:
            total += _gaussian_entropy(self.log_std)
        return total


class BoundedDistribution(NamedTuple):
    """Dreamer's policy: categoricals with unimix, and a Gaussian whose mean and standard deviation are bounded."""

    log_probs: list[Float[Array, "*batch _"]]
    mean: Float[Array, "*batch dimensions"]
    std: Float[Array, "*batch dimensions"]

    @classmethod
    def of(cls, actions: ActionLayout, outputs: Array, legal: Bool[Array, "..."] | None) -> BoundedDistribution:
        ends = np.cumsum([*actions.choices, actions.continuous])
        *all_logits, mean, raw_std = jnp.split(outputs, ends, -1)
        masks = jnp.split(jnp.ones_like(outputs, bool) if legal is None else legal, ends[:-1], -1)
        log_probs = []
        for logits, mask in zip(all_logits, masks, strict=False):
            mask |= ~mask.any(-1, keepdims=True)  # An imagined mask may allow nothing.
            probs = (1 - _UNIMIX) * jax.nn.softmax(jnp.where(mask, logits, ILLEGAL))
            log_probs.append(jnp.where(mask, jnp.log(probs + _UNIMIX / mask.sum(-1, keepdims=True)), ILLEGAL))
        return cls(log_probs, jnp.tanh(mean), _MIN_STD + (_MAX_STD - _MIN_STD) * jax.nn.sigmoid(raw_std + 2))

    def sample(self, key: PRNGKeyArray | None) -> Arrays:
        """An action, or with no key the mode."""
        action, parts = {}, len(self.log_probs) + 1
        keys: Any = [None] * parts if key is None else jax.random.split(key, parts)
        if self.log_probs:
            pairs = zip(self.log_probs, keys, strict=False)
            chosen = [each.argmax(-1) if k is None else jax.random.categorical(k, each) for each, k in pairs]
            action["discrete"] = jnp.stack(chosen, -1)
        if self.mean.shape[-1]:
            noise = 0.0 if key is None else jax.random.normal(keys[-1], self.mean.shape)
            action["continuous"] = self.mean + self.std * noise
        return action

    def log_prob(self, action: Arrays) -> Float[Array, "*batch"]:
        z = (action.get("continuous", self.mean) - self.mean) / self.std
        total = -_gaussian_nll(z, jnp.log(self.std)).sum(-1)
        for index, each in enumerate(self.log_probs):
            chosen = jax.nn.one_hot(action["discrete"][..., index], each.shape[-1], dtype=bool)
            total += jnp.where(chosen, each, 0.0).sum(-1)
        return total

    def entropy(self) -> Float[Array, "*batch"]:
        return _gaussian_entropy(jnp.log(self.std)) - sum(_p_log_p(each).sum(-1) for each in self.log_probs)


def sample_tanh_gaussian(
    outputs: Float[Array, "batch both"], noise: Float[Array, "batch dimensions"]
) -> tuple[Float[Array, "batch dimensions"], Float[Array, " batch"]]:
    """A reparameterised sample of a squashed Gaussian, and its log-density (Haarnoja et al. 2018, Appendix C).

    `outputs` holds the means and then the log standard deviations. `noise` is standard normal.
    """
    mean, log_std = jnp.split(outputs, 2, -1)
    log_std = jnp.clip(log_std, *_LOG_STD_RANGE)
    u = mean + jnp.exp(log_std) * noise
    # log(1 - tanh(u)**2), in a form that stays finite where tanh rounds to 1.
    log_det = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))
    return jnp.tanh(u), -(_gaussian_nll(noise, log_std) + log_det).sum(-1)


def tanh_gaussian_log_prob(outputs: Float[Array, "batch both"], action: Float[Array, "batch dimensions"]) -> Array:
    """The log-density of an action under `sample_tanh_gaussian`. One on a bound is taken to be just inside it."""
    mean, log_std = jnp.split(outputs, 2, -1)
    u = jnp.arctanh(jnp.clip(action, -1 + 1e-6, 1 - 1e-6))
    return sample_tanh_gaussian(outputs, (u - mean) * jnp.exp(-jnp.clip(log_std, *_LOG_STD_RANGE)))[1]


def unimix(logits: Float[Array, "*batch classes"]) -> Float[Array, "*batch classes"]:
    """Probabilities with 1% of the uniform distribution mixed in, which bounds every KL divergence."""
    return (1 - _UNIMIX) * jax.nn.softmax(logits) + _UNIMIX / logits.shape[-1]


def sample_one_hot(probs: Float[Array, "*batch classes"], key: PRNGKeyArray | None) -> Float[Array, "*batch classes"]:
    """A one-hot sample with straight-through gradients, or with no key the mode."""
    if key is None:
        return jax.nn.one_hot(probs.argmax(-1), probs.shape[-1])
    # One random number for each variable, where Gumbel noise would take one for each class.
    below = jnp.cumsum(probs, axis=-1)[..., :-1] < jax.random.uniform(key, (*probs.shape[:-1], 1))
    return jax.nn.one_hot(below.sum(-1), probs.shape[-1]) + (probs - jax.lax.stop_gradient(probs))


def kl(p: Float[Array, "*batch latents classes"], q: Float[Array, "*batch latents classes"]) -> Array:
    """KL(p || q) of independent categoricals."""
    return (p * (jnp.log(p) - jnp.log(q))).sum((-2, -1))


def _interpolation_weights(offset: Array, gaps: Any) -> Array:
    """Splits each value between the two points around it, given its `offset` from every point.

    `gaps` lie between the points, with an infinite one at each end, so the end points take all that falls outside.
    """
    return jnp.maximum(1 - jnp.maximum(-offset / gaps[..., :-1], offset / gaps[..., 1:]), 0)


def categorical_projection(
    probs: Float[Array, "batch atoms"], reward: Float[Array, " batch"], discount: Float[Array, " batch"], z: Support
) -> Float[Array, "batch atoms"]:
    """The distribution of reward + discount x return, projected onto the atoms `z` (Bellemare et al. 2017, Eq. 7)."""
    atoms, gaps = jnp.array(z)[None], jnp.array(np.diff(z, prepend=-np.inf, append=np.inf))[None, None]
    offset = (reward[:, None] + discount[:, None] * atoms)[:, :, None] - atoms[None]
    return (probs[:, :, None] * _interpolation_weights(offset, gaps)).sum(1)


def symlog(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.sign(x) * jnp.log1p(jnp.abs(x))


def symexp(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.sign(x) * jnp.expm1(jnp.abs(x))


class TwoHot(NamedTuple):
    """Two-hot regression (Hafner et al. 2023): a distribution over bins that are evenly spaced in symlog."""

    bins: int
    in_symlog: bool = False
    """Whether it interpolates and averages the bins' symlogs, as the paper first did, in place of their values."""

    def encode(self, value: Float[Array, "*batch"]) -> Float[Array, "*batch bins"]:
        """Splits a value between the two bins around it, so that their mean is that value."""
        points = self._points()
        gaps = np.diff(points, prepend=-np.inf, append=np.inf).astype(np.float32)
        offset = (symlog(value) if self.in_symlog else value).reshape(-1, 1) - points[None]
        return _interpolation_weights(offset, gaps[None]).reshape(*value.shape, self.bins)

    def mean(self, logits: Float[Array, "*batch bins"]) -> Float[Array, "*batch"]:
        probs, half = jax.nn.softmax(logits), self.bins // 2
        # Opposite bins cancel first. Added up in order, the outer ones' rounding would swamp the mean.
        mean = (probs[..., : -half - 1 : -1] - probs[..., :half]) @ -self._points()[:half]
        return symexp(mean) if self.in_symlog else mean

    def loss(self, logits: Float[Array, "*batch bins"], *targets: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """The cross-entropy, summed over the targets."""
        probs = sum(self.encode(jax.lax.stop_gradient(target)) for target in targets)
        return -(probs * jax.nn.log_softmax(logits)).sum(-1)

    def _points(self) -> Float[np.ndarray, " bins"]:
        points = np.linspace(-_MAX_SYMLOG, _MAX_SYMLOG, self.bins)
        return (points if self.in_symlog else np.sign(points) * np.expm1(np.abs(points))).astype(np.float32)
