"""The optimiser, and the linear schedule of its learning rate and of other hyperparameters."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from snugrl.algorithms.base import Clock, Scalar
from snugrl.config.algorithms import AlgoSettings

_MAX_FLATTENED = 50_000


def linear_schedule(
    start: Scalar, end: Scalar, clock: Clock, settings: AlgoSettings, fraction: Scalar = 1.0
) -> Float[Array, ""]:
    """Anneals from `start` to `end` over a `fraction` of `schedule_steps`, and stays there."""
    assert settings.schedule_steps is not None
    steps = jnp.float32(fraction * settings.schedule_steps)
    return start + (end - start) * jnp.where(clock.steps < steps, clock.steps / steps, 1.0)


def warmed_up(lr: Scalar, warmup: int, clock: Clock) -> Scalar:
    """An actor's rate: 0 during the critic's `warmup` steps, and rising to `lr` over as many again."""
    return lr * jnp.clip(clock.steps / warmup - 1, 0, 1) if warmup else lr


def _norm(tree: Any) -> Float[Array, ""]:
    return jnp.sqrt(sum((jnp.square(leaf).sum() for leaf in jax.tree.leaves(tree)), jnp.zeros(())))


def _is_small(tree: Any) -> bool:
    """One long vector is a few kernels where a tree is a few for every leaf, but making it copies everything."""
    return 0 < sum(leaf.size for leaf in jax.tree.leaves(tree)) <= _MAX_FLATTENED


class Optimizer:
    """Adam, AdamW or RMSProp, with gradient clipping and a learning rate schedule.

    Leaves that hold no floats stay unchanged.

    Args:
        settings: Gives `optimizer` and its hyperparameters, `lr`, `lr_decay_to` and `max_grad_norm`.
    """

    def __init__(self, settings: AlgoSettings) -> None:
        self._settings = settings

    def _transform(self, parameters: Any) -> Any:
        s = self._settings
        limit: Any = s.max_grad_norm

        def clip(gradients: Any, _: Any) -> Any:
            norm = _norm(gradients)
            return jax.tree.map(lambda g: jnp.where(norm <= limit, g, (g / norm * limit).astype(g.dtype)), gradients)

        if s.optimizer == "rmsprop":
            scale = optax.scale_by_rms(decay=0.99, eps=s.adam_eps, eps_in_sqrt=False)
        else:
            scale = optax.scale_by_adam(*s.adam_betas, eps=s.adam_eps)
        by_leaf = optax.chain(optax.identity() if limit is None else optax.stateless(clip), scale)
        return optax.flatten(by_leaf) if _is_small(parameters) else by_leaf

    def init(self, parameters: Any) -> Any:
        """Returns the optimiser's initial state.

        Args:
            parameters: Any pytree.
        """
        trainable = eqx.filter(parameters, eqx.is_inexact_array)
        return self._transform(trainable).init(trainable)

    def step(self, parameters: Any, state: Any, gradients: Any, clock: Clock, rates: Any = None) -> tuple[Any, Any]:
        """Takes one gradient step, and returns the new parameters and the new state.

        Args:
            parameters: The pytree to update.
            state: From `init`, or from the last step.
            gradients: Of the loss, shaped like `parameters`.
            clock: The one that `update` was given. It sets the learning rate.
            rates: A pytree like `parameters` with an initial learning rate for each leaf, in place of `lr`.
        """
        s, (trainable, frozen) = self._settings, eqx.partition(parameters, eqx.is_inexact_array)
        updates, state = self._transform(trainable).update(eqx.filter(gradients, eqx.is_inexact_array), state)

        def descend(old: Array, update: Array, lr: Scalar = s.lr) -> Array:
            if s.optimizer == "adamw" and old.ndim > 1:  # Loshchilov and Hutter 2019, Algorithm 2.
                update += jnp.asarray(s.weight_decay) * old
            return old - linear_schedule(lr, lr * s.lr_decay_to, clock, s) * update

        return eqx.combine(jax.tree.map(descend, trainable, updates, *[rates] * (rates is not None)), frozen), state

    def grad_norm(self, gradients: Any) -> Float[Array, ""]:
        """Returns the global norm before clipping, for the metrics.

        Args:
            gradients: As for `step`.
        """
        # In the form that clipping has, so that the compiler computes it once.
        leaves = jax.tree.leaves(eqx.filter(gradients, eqx.is_inexact_array))
        return _norm(jnp.concatenate([leaf.reshape(-1) for leaf in leaves]) if _is_small(leaves) else leaves)
