"""Output heads: a policy over any action space, and Q-values over its joint discrete actions."""

from __future__ import annotations

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from snugrl.envs.actions import ActionLayout
from snugrl.networks.distributions import ILLEGAL, Distribution, Support
from snugrl.networks.layers import Dense


class PolicyHead(eqx.Module):
    """Maps features to a masked action distribution. The Gaussian's standard deviation does not depend on them."""

    logits: Dense | None
    mean: Dense | None
    log_std: Float[Array, " dimensions"] | None
    choices: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, width: int, layout: ActionLayout, key: PRNGKeyArray, log_std: float = 0.0) -> None:
        logits_key, mean_key = jax.random.split(key)
        # Small outputs, so that the first policy is close to uniform.
        self.logits = Dense(width, layout.mask_size, logits_key, 0.01) if layout.choices else None
        self.mean = Dense(width, layout.continuous, mean_key, 0.01) if layout.continuous else None
        self.log_std = jnp.full(layout.continuous, log_std, jnp.float32) if layout.continuous else None
        self.choices = layout.choices

    def __call__(self, x: Float[Array, "*batch width"], legal: Bool[Array, "*batch mask"] | None) -> Distribution:
        logits = mean = log_std = None
        if self.logits is not None:
            logits = self.logits(x) if legal is None else jnp.where(legal, self.logits(x), ILLEGAL)
            logits = self._pad(logits)
        if self.mean is not None and self.log_std is not None:
            mean = self.mean(x)
            log_std = jnp.broadcast_to(self.log_std, mean.shape)
        return Distribution(logits, mean, log_std)

    def unpad(self, padded: Float[Array, "*batch choices options"]) -> Float[Array, "*batch mask"]:
        """Drops the padding, which gives the layout of an action mask."""
        return jnp.concatenate([padded[..., choice, :options] for choice, options in enumerate(self.choices)], -1)

    def _pad(self, logits: Float[Array, "*batch mask"]) -> Float[Array, "*batch choices options"]:
        if len(set(self.choices)) == 1:
            return logits.reshape(*logits.shape[:-1], len(self.choices), -1)
        real = np.arange(max(self.choices))[None] < np.array(self.choices)[:, None]
        padded = logits[..., np.cumsum(real).reshape(real.shape) - 1]
        return jnp.where(jnp.broadcast_to(real, padded.shape), padded, ILLEGAL)


class ActionValueHead(eqx.Module):
    """A Q-value for every joint action, which is a combination of the discrete choices.

    The dueling form is Eq. 9 of Wang et al. 2016. With a `support`, each Q-value is the mean of a distribution.
    """

    output: Dense
    layout: ActionLayout = eqx.field(static=True)
    dueling: bool = eqx.field(static=True)
    support: Support | None = eqx.field(static=True)

    def __init__(
        self, width: int, layout: ActionLayout, key: PRNGKeyArray, *, dueling: bool, support: Support | None = None
    ) -> None:
        self.output = Dense(width, (math.prod(layout.choices) + dueling) * (len(support) if support else 1), key, 0.5)
        self.layout, self.dueling, self.support = layout, dueling, support

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch actions"]:
        return self.values(self.outputs(x))

    def outputs(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch actions atoms"]:
        """The logits of each return distribution, or each Q-value as its one atom."""
        y = self.output(x).reshape(*x.shape[:-1], math.prod(self.layout.choices) + self.dueling, -1)
        return y[..., -1:, :] + y[..., :-1, :] - y[..., :-1, :].mean(-2, keepdims=True) if self.dueling else y

    def values(self, outputs: Float[Array, "*batch actions atoms"]) -> Float[Array, "*batch actions"]:
        return outputs[..., 0] if self.support is None else jax.nn.softmax(outputs) @ jnp.array(self.support)

    def joint_mask(self, legal: Bool[Array, "*batch mask"] | None) -> Bool[Array, "*batch actions"] | None:
        """The joint actions whose every choice is legal."""
        if legal is None or len(self.layout.choices) == 1:
            return legal
        return legal[..., self._mask_indices()].all(-1)

    def ravel(self, discrete: Int[Array, "*batch choices"]) -> Int[Array, "*batch"]:
        return jnp.ravel_multi_index(tuple(jnp.moveaxis(discrete, -1, 0)), self.layout.choices, mode="clip")

    def unravel(self, index: Int[Array, "*batch"]) -> Int[Array, "*batch choices"]:
        return jnp.stack(jnp.unravel_index(index, self.layout.choices), -1)

    def marginals(self, probabilities: Float[Array, "*batch actions"]) -> Float[Array, "*batch mask"]:
        """Each choice's marginal probabilities, in the layout of an action mask."""
        lead, choices = probabilities.shape[:-1], self.layout.choices
        split = ((math.prod(choices[:index]), n, math.prod(choices[index + 1 :])) for index, n in enumerate(choices))
        return jnp.concatenate([probabilities.reshape(*lead, *shape).sum((-3, -1)) for shape in split], -1)

    def _mask_indices(self) -> Int[np.ndarray, "actions choices"]:
        """Where each joint action's choices are in an action mask."""
        spans = (range(start, start + n) for start, n in zip(self.layout.starts, self.layout.choices, strict=True))
        return np.array(list(itertools.product(*spans)))
