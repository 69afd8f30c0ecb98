"""TD3 (Fujimoto et al. 2018, Algorithm 1)."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock
from snugrl.algorithms.common.continuous_control import ContinuousControl, CriticState, Weights, warm_up
from snugrl.algorithms.common.off_policy import Transitions
from snugrl.algorithms.td3.settings import TD3Settings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.networks.actor_critic import Actor, Critics


class State(NamedTuple):
    """TD3's training state."""

    weights: Weights
    target: Actor
    optimizer: Any
    learning: CriticState


class TD3(ContinuousControl[TD3Settings]):
    """Twin delayed DDPG. With one critic, no target noise and no delay it is DDPG (Lillicrap et al. 2016)."""

    Settings = TD3Settings

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actor_key, critics_key = jax.random.split(key)
        actor = Actor(spec, self.net, spec.actions.continuous, actor_key)
        critics = Critics(spec, self.net, self.settings.critics, critics_key)
        weights, opt_state = Weights(actor, self.init_normalizer(spec)), self.optimizer.init(actor)
        return State(weights, actor, opt_state, CriticState(critics, critics, self.optimizer.init(critics)))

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
        action = jnp.tanh(weights.actor(weights.normalizer.observe(step.obs)))
        if not greedy:
            normal = jax.random.normal(key, action.shape) if noise is None else noise
            action = jnp.clip(action + self.settings.action_noise * normal, -1, 1)
            action = warm_up(action, clock, key, self.settings.random_steps, noise)
        return carry, {"continuous": action}, {}

    def update(self, state: State, windows: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, Array, Arrays]:
        s = self.settings
        batch, normalizer = self.transitions(windows, state.weights.normalizer)
        batch = batch.normalize_obs(normalizer)

        y = self.target(state.target, state.learning.target, batch, key)
        critic, priorities, metrics = self.update_critics(state.learning, normalizer, batch, y, clock)

        def delayed_update(actor: Actor, opt_state: Any, targets: tuple[Actor, Critics]) -> Any:
            grads = jax.grad(self.actor_loss)(actor, critic.critics, batch)
            actor, opt_state = self.update_actor(actor, opt_state, grads, clock)
            return actor, opt_state, optax.incremental_update((actor, critic.critics), targets, s.tau)

        operands = state.weights.actor, state.optimizer, (state.target, critic.target)
        due = (clock.updates + 1) % s.policy_every == 0
        actor, opt_state, targets = jax.lax.cond(due, delayed_update, lambda *same: same, *operands)
        critic = critic._replace(target=targets[1])
        return State(Weights(actor, normalizer), targets[0], opt_state, critic), priorities, metrics

    def target(self, actor: Actor, critics: Critics, batch: Transitions, key: PRNGKeyArray) -> Float[Array, " batch"]:
        """Returns each TD target y, with target policy smoothing and clipped double Q-learning (Sections 5.3 and 4.2).

        Args:
            actor: The target actor. `jnp.tanh(actor(obs))` is its action.
            critics: The target networks. `critics(obs, action)` gives Q-values as [critics, batch].
            batch: The minibatch of n-step transitions, whose observations are normalised.
            key: A random key for the smoothing noise.
        """
        s, action = self.settings, jnp.tanh(actor(batch.next_obs))
        noise = jnp.clip(
            s.target_noise * jax.random.normal(key, action.shape), -s.target_noise_clip, s.target_noise_clip
        )
        return batch.reward + batch.discount * critics(batch.next_obs, jnp.clip(action + noise, -1, 1)).min(0)

    def actor_loss(self, actor: Actor, critics: Critics, batch: Transitions) -> Float[Array, ""]:
        """Returns -Q1(s, π(s)), for the deterministic policy gradient (Fujimoto et al. 2018, Algorithm 1).

        Args:
            actor: What is trained.
            critics: The online Q-networks.
            batch: As for `target`.
        """
        return -batch.mean(critics.first()(batch.obs, jnp.tanh(actor(batch.obs)))[0])


class DDPG(TD3):
    """DDPG (Lillicrap et al. 2016): TD3's code under the defaults of `ddpg`."""
