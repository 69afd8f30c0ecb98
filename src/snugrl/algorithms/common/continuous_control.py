"""What DDPG, TD3 and SAC share: actions from -1 to 1, a random warm-up, and the critics' update."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from snugrl.algorithms.base import Clock
from snugrl.algorithms.common.noise import to_uniform
from snugrl.algorithms.common.off_policy import OffPolicyAlgorithm, Transitions
from snugrl.algorithms.common.optim import warmed_up
from snugrl.algorithms.common.settings import ContinuousControlSettings
from snugrl.envs.step import Arrays
from snugrl.networks.actor_critic import Actor, Critics
from snugrl.networks.normalizer import Normalizer

SettingsT = TypeVar("SettingsT", bound=ContinuousControlSettings)


class Weights(NamedTuple):
    """An actor with its normaliser."""

    actor: Actor
    normalizer: Normalizer


class CriticState(NamedTuple):
    """The critics, with their target networks and their optimiser's state."""

    critics: Critics
    target: Critics
    optimizer: Any


def warm_up(
    action: Float[Array, "batch dimensions"], clock: Clock, key: PRNGKeyArray, steps: int, noise: Array | None
) -> Array:
    """Uniform random actions in place of the policy's, for the first `steps`. The policy may have used the same key.

    With `noise` they are as correlated in time as that is.
    """
    uniform = jax.random.uniform(key, action.shape, minval=-1, maxval=1) if noise is None else 2 * to_uniform(noise) - 1
    return jnp.where(clock.steps < steps, uniform, action)


class ContinuousControl(OffPolicyAlgorithm[SettingsT]):
    """An off-policy actor-critic for continuous actions, with an ensemble of Q-networks."""

    def critic_loss(
        self, critics: Critics, batch: Transitions, y: Float[Array, " batch"]
    ) -> tuple[Float[Array, ""], tuple[Array, Arrays]]:
        """Every critic's squared TD error.

        Args:
            critics: What is trained. `critics(obs, action)` gives Q-values as [critics, batch].
            batch: The minibatch of n-step transitions, whose observations are normalised.
            y: From `target`.

        Returns:
            The loss, and a pair of each transition's absolute TD error and a dict of metrics.
        """
        q = critics(batch.obs, batch.action["continuous"])
        td_error = q - y[None]
        total = batch.weighted_mean((td_error**2).mean(0))
        return total, (jnp.abs(td_error).mean(0), {"loss": total, "value": batch.mean(q.mean(0))})

    def update_actor(self, actor: Any, opt_state: Any, grads: Any, clock: Clock) -> tuple[Any, Any]:
        """One step of the optimiser, at a rate that waits for `critic_warmup`."""
        lr = warmed_up(self.settings.lr, self.settings.critic_warmup, clock)
        return self.optimizer.step(actor, opt_state, grads, clock, jax.tree.map(lambda _: lr, actor))

    def update_critics(
        self, state: CriticState, normalizer: Normalizer, batch: Transitions, y: Array, clock: Clock
    ) -> tuple[CriticState, Float[Array, " batch"], Arrays]:
        """One gradient step on `critic_loss`. Gives priorities and metrics too."""
        grads, (td_error, metrics) = jax.grad(self.critic_loss, has_aux=True)(state.critics, batch, y)
        optimizer = self.optimizer_at(self.settings.critic_lr)
        critics, opt_state = optimizer.step(state.critics, state.optimizer, grads, clock)
        metrics |= {"value": normalizer.in_env_units(metrics["value"]), "grad_norm": optimizer.grad_norm(grads)}
        return CriticState(critics, state.target, opt_state), batch.priorities(td_error), metrics
