"""TD3+BC (Fujimoto and Gu 2021): TD3 on a dataset, with an actor that stays close to the dataset's actions."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from snugrl.algorithms.common.off_policy import Transitions
from snugrl.algorithms.td3.td3 import TD3
from snugrl.algorithms.td3bc.settings import TD3BCSettings
from snugrl.networks.actor_critic import Actor, Critics


class TD3BC(TD3):
    """TD3 with a behaviour cloning term, for offline learning."""

    Settings = TD3BCSettings
    settings: TD3BCSettings

    def actor_loss(self, actor: Actor, critics: Critics, batch: Transitions) -> Float[Array, ""]:
        """Returns -λ Q1(s, π(s)) + (π(s) - a)², with λ = α / mean |Q1| (Fujimoto and Gu 2021, Eq. 3 and 5).

        Args:
            actor: What is trained.
            critics: The online Q-networks.
            batch: The minibatch of n-step transitions, whose observations are normalised.
        """
        action = jnp.tanh(actor(batch.obs))
        q = critics.first()(batch.obs, action)[0]
        lam = self.settings.q_weight / (jax.lax.stop_gradient(batch.mean(jnp.abs(q))) + 1e-8)
        return batch.mean(-lam * q + ((action - batch.action["continuous"]) ** 2).mean(-1))
