"""Implicit Q-learning (Kostrikov et al. 2022, Algorithm 1), which never asks a critic about an action of its own."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock, Scalar
from snugrl.algorithms.common.continuous_control import ContinuousControl, CriticState, Weights
from snugrl.algorithms.common.off_policy import Transitions
from snugrl.algorithms.offline_iql.settings import OfflineIQLSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.networks.actor_critic import Actor, Critics


class State(NamedTuple):
    """Implicit Q-learning's training state."""

    weights: Weights
    optimizer: Any
    learning: CriticState
    value: Actor
    """A network of the actor's form, whose one output is V(s)."""
    value_optimizer: Any


def expectile_loss(error: Float[Array, " batch"], expectile: Scalar) -> Float[Array, " batch"]:
    """|τ - 1(u < 0)| u² (Kostrikov et al. 2022, Section 4.1)."""
    return jnp.where(error > 0, expectile, 1 - expectile) * error**2


class OfflineIQL(ContinuousControl[OfflineIQLSettings]):
    """Implicit Q-learning, for offline learning with continuous actions."""

    Settings = OfflineIQLSettings

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, critics_key, value_key = jax.random.split(key, 3)
        actor = Actor(spec, self.net, spec.actions.continuous, actor_key)
        critics = Critics(spec, self.net, self.settings.critics, critics_key)
        value, init = Actor(spec, self.net.for_critic(), 1, value_key), self.optimizer.init
        critic = CriticState(critics, critics, init(critics))
        return State(Weights(actor, self.init_normalizer(spec)), init(actor), critic, value, init(value))

    def act(
        self, weights: Weights, carry: tuple[()], step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[tuple[()], Arrays, Arrays]:
        action = jnp.tanh(weights.actor(weights.normalizer.observe(step.obs)))
        if not greedy:
            action = jnp.clip(action + self.settings.action_noise * jax.random.normal(key, action.shape), -1, 1)
        return carry, {"continuous": action}, {}

    def update(self, state: State, windows: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, Array, Arrays]:
        s = self.settings
        batch, normalizer = self.transitions(windows, state.weights.normalizer)
        batch = batch.normalize_obs(normalizer)
        q = state.learning.target(batch.obs, batch.action["continuous"]).min(0)

        (value_loss, advantage), grads = jax.value_and_grad(self.value_loss, has_aux=True)(state.value, batch, q)
        value, value_opt_state = self.optimizer_at(s.critic_lr).step(state.value, state.value_optimizer, grads, clock)

        y = batch.reward + batch.discount * value(batch.next_obs)[:, 0]
        critic, priorities, metrics = self.update_critics(state.learning, normalizer, batch, y, clock)
        critic = critic._replace(target=optax.incremental_update(critic.critics, critic.target, s.tau))

        policy_loss, grads = jax.value_and_grad(self.actor_loss)(state.weights.actor, batch, advantage)
        actor, opt_state = self.optimizer.step(state.weights.actor, state.optimizer, grads, clock)
        metrics |= {"value_loss": value_loss, "policy_loss": policy_loss}
        return State(Weights(actor, normalizer), opt_state, critic, value, value_opt_state), priorities, metrics

    def value_loss(self, value: Actor, batch: Transitions, q: Float[Array, " batch"]) -> tuple[Float[Array, ""], Array]:
        """Returns L_V (Kostrikov et al. 2022, Eq. 5), and each transition's advantage.

        Args:
            value: What is trained.
            batch: The minibatch of n-step transitions, whose observations are normalised.
            q: The target networks' value of the dataset's action.
        """
        advantage = q - value(batch.obs)[:, 0]
        return batch.mean(expectile_loss(advantage, self.settings.expectile)), advantage

    def actor_loss(self, actor: Actor, batch: Transitions, advantage: Float[Array, " batch"]) -> Float[Array, ""]:
        """Returns advantage-weighted regression's loss (Kostrikov et al. 2022, Eq. 7), for a Gaussian of fixed width.

        Args:
            actor: What is trained.
            batch: As for `value_loss`.
            advantage: From `value_loss`.
        """
        weight = jnp.exp(jnp.minimum(self.settings.beta * advantage, jnp.log(self.settings.max_weight)))
        return batch.mean(weight * ((jnp.tanh(actor(batch.obs)) - batch.action["continuous"]) ** 2).sum(-1))
