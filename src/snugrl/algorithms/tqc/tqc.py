"""TQC (Kuznetsov et al. 2020, Algorithm 1): SAC with critics that predict quantiles, and drop the largest."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from snugrl.algorithms.common.off_policy import Transitions
from snugrl.algorithms.sac.sac import SAC
from snugrl.algorithms.tqc.settings import TQCSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays
from snugrl.networks.actor_critic import Actor, Critics
from snugrl.networks.distributions import sample_tanh_gaussian


def quantile_huber_loss(
    quantiles: Float[Array, "*batch quantiles"], atoms: Float[Array, "*batch atoms"]
) -> Float[Array, "*batch"]:
    """The quantile regression loss with κ = 1 (Dabney et al. 2018, Eq. 10), as a mean over quantiles and atoms."""
    error = atoms[..., None, :] - quantiles[..., None]
    fractions = (jnp.arange(quantiles.shape[-1]) + 0.5) / quantiles.shape[-1]
    fractions = jnp.broadcast_to(fractions[:, None], error.shape)
    # The Huber loss, in a form whose gradient is just `slope`, which halves its time.
    slope = jax.lax.stop_gradient(jnp.clip(error, -1, 1))
    return (jnp.where(error < 0, 1 - fractions, fractions) * slope * (error - slope / 2)).mean((-2, -1))


class TQC(SAC):
    """Truncated quantile critics."""

    Settings = TQCSettings
    settings: TQCSettings

    def init_critics(self, key: PRNGKeyArray, spec: Spec) -> Critics:
        return Critics(spec, self.net, self.settings.critics, key, self.settings.quantiles)

    def target(self, actor: Actor, critics: Critics, batch: Transitions, alpha: Array, noise: Array) -> Array:
        """Returns each transition's target distribution as [batch, atoms]: the pooled quantiles, less the largest.

        Args:
            actor: `actor(obs)` gives the means and then the log standard deviations.
            critics: The target networks. `critics.quantiles(obs, action)` is [critics, batch, quantiles].
            batch: The minibatch of n-step transitions, whose observations are normalised.
            alpha: The temperature.
            noise: Standard normal, for the next actions.
        """
        s, (action, log_prob) = self.settings, sample_tanh_gaussian(actor(batch.next_obs), noise)
        pooled = jnp.concatenate(list(critics.quantiles(batch.next_obs, action)), -1)
        kept = -jax.lax.top_k(-pooled, s.critics * (s.quantiles - s.drop_quantiles))[0]  # Quicker than a sort.
        return batch.reward[:, None] + batch.discount[:, None] * (kept - alpha * log_prob[:, None])

    def critic_loss(
        self, critics: Critics, batch: Transitions, y: Float[Array, "batch atoms"]
    ) -> tuple[Float[Array, ""], tuple[Array, Arrays]]:
        """Every critic's quantile regression loss.

        Args:
            critics: What is trained.
            batch: As for `target`.
            y: From `target`.

        Returns:
            The loss, and a pair of each transition's absolute TD error, between the means, and a dict of metrics.
        """
        quantiles = critics.quantiles(batch.obs, batch.action["continuous"])
        atoms, q = jnp.broadcast_to(y, (len(quantiles), *y.shape)), quantiles.mean(-1)
        total = batch.weighted_mean(quantile_huber_loss(quantiles, atoms).mean(0))
        return total, (jnp.abs(q - atoms.mean(-1)).mean(0), {"loss": total, "value": batch.mean(q.mean(0))})

    def combine_critics(self, q: Float[Array, "critics batch"]) -> Float[Array, " batch"]:
        """The actor climbs the mean of all quantiles, with none dropped."""
        return q.mean(0)
