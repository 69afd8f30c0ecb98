"""SAC (Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications", Algorithm 1)."""

from __future__ import annotations

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock
from snugrl.algorithms.common.continuous_control import ContinuousControl, CriticState, Weights, warm_up
from snugrl.algorithms.common.off_policy import Transitions
from snugrl.algorithms.sac.settings import SACSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.networks.actor_critic import Actor, Critics
from snugrl.networks.distributions import sample_tanh_gaussian, tanh_gaussian_log_prob


class State(NamedTuple):
    """SAC's training state."""

    weights: Weights
    log_coef: Float[Array, ""]
    """The logarithm of the temperature α."""
    optimizer: Any
    """Of the actor and `log_coef` together."""
    learning: CriticState


class SAC(ContinuousControl[SACSettings]):
    """Soft actor-critic, with automatic tuning of the temperature."""

    Settings = SACSettings

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, critics_key = jax.random.split(key)
        actor = Actor(spec, self.net, 2 * spec.actions.continuous, actor_key)
        bias = actor.output.bias.at[spec.actions.continuous :].set(self.settings.log_std_init)
        actor = eqx.tree_at(lambda actor: actor.output.bias, actor, bias)
        critics, log_alpha = self.init_critics(critics_key, spec), jnp.log(jnp.float32(self.settings.entropy_coef_init))
        weights, opt_state = Weights(actor, self.init_normalizer(spec)), self.optimizer.init((actor, log_alpha))
        return State(weights, log_alpha, opt_state, CriticState(critics, critics, self.optimizer.init(critics)))

    def init_critics(self, key: PRNGKeyArray, spec: Spec) -> Critics:
        return Critics(spec, self.net, self.settings.critics, key)

    def act(
        self,
        weights: Weights,
        carry: tuple[()],
        step: Step,
        clock: Clock,
        key: PRNGKeyArray,
        greedy: bool,
        noise: Any = None,
    ) -> tuple[tuple[()], Arrays, Arrays]:
        outputs = weights.actor(weights.normalizer.observe(step.obs))
        mean = jnp.split(outputs, 2, -1)[0]
        if greedy:
            return carry, {"continuous": jnp.tanh(mean)}, {}
        action = sample_tanh_gaussian(outputs, jax.random.normal(key, mean.shape) if noise is None else noise)[0]
        return carry, {"continuous": warm_up(action, clock, key, self.settings.random_steps, noise)}, {}

    def log_prob(self, weights: Weights, carry: tuple[()], step: Step, action: Arrays) -> Float[Array, " batch"]:
        return tanh_gaussian_log_prob(weights.actor(weights.normalizer.observe(step.obs)), action["continuous"])

    def update(self, state: State, windows: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, Array, Arrays]:
        s, actor = self.settings, state.weights.actor
        batch, normalizer = self.transitions(windows, state.weights.normalizer)
        batch = batch.normalize_obs(normalizer)
        next_noise, noise = jax.random.normal(key, (2, *batch.action["continuous"].shape))
        alpha = jnp.exp(state.log_coef) if s.entropy_coef is None else jnp.float32(s.entropy_coef)
        target_entropy = -noise.shape[-1] if s.target_entropy is None else s.target_entropy

        y = self.target(actor, state.learning.target, batch, alpha, next_noise)
        critic, priorities, metrics = self.update_critics(state.learning, normalizer, batch, y, clock)
        critic = critic._replace(target=optax.incremental_update(critic.critics, critic.target, s.tau))

        def loss(params: tuple[Actor, Array]) -> tuple[Float[Array, ""], Arrays]:
            """The actor's loss plus the temperature's J(α) (Haarnoja et al. 2018, Eq. 18), taken in log α."""
            actor, log_alpha = params
            policy_loss, metrics = self.actor_loss(actor, critic.critics, batch, alpha, noise)
            excess = jax.lax.stop_gradient(metrics["entropy"]) - target_entropy
            return policy_loss + (log_alpha * excess if s.entropy_coef is None else 0.0), metrics

        grads, actor_metrics = jax.grad(loss, has_aux=True)((actor, state.log_coef))
        (actor, log_alpha), opt_state = self.update_actor((actor, state.log_coef), state.optimizer, grads, clock)
        return State(Weights(actor, normalizer), log_alpha, opt_state, critic), priorities, metrics | actor_metrics

    def target(self, actor: Actor, critics: Critics, batch: Transitions, alpha: Array, noise: Array) -> Array:
        """Returns the soft TD target y of each transition (Haarnoja et al. 2018, Eq. 3 and 5).

        Args:
            actor: `actor(obs)` gives the means and then the log standard deviations.
            critics: The target networks. `critics(obs, action)` gives Q-values as [critics, batch].
            batch: The minibatch of n-step transitions, whose observations are normalised.
            alpha: The temperature.
            noise: Standard normal, for the next actions.
        """
        action, log_prob = sample_tanh_gaussian(actor(batch.next_obs), noise)
        return batch.reward + batch.discount * (critics(batch.next_obs, action).min(0) - alpha * log_prob)

    def actor_loss(
        self, actor: Actor, critics: Critics, batch: Transitions, alpha: Array, noise: Array
    ) -> tuple[Float[Array, ""], Arrays]:
        """Returns J_π (Haarnoja et al. 2018, Eq. 7), and a dict of metrics, whose `entropy` tunes the temperature.

        Args:
            actor: What is trained.
            critics: The online Q-networks.
            batch: As for `target`.
            alpha: The temperature.
            noise: Standard normal, for the actions.
        """
        action, log_prob = sample_tanh_gaussian(actor(batch.obs), noise)
        loss = batch.mean(alpha * log_prob - self.combine_critics(critics(batch.obs, action)))
        return loss, {"policy_loss": loss, "entropy": -batch.mean(log_prob), "entropy_coef": alpha}

    def combine_critics(self, q: Float[Array, "critics batch"]) -> Float[Array, " batch"]:
        """The value that the actor climbs."""
        return q.min(0)
