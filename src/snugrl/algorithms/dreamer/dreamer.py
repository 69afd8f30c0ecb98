"""DreamerV3 (Hafner et al. 2023): fits a world model to replayed sequences, and an actor-critic to imagined ones."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock, Replay
from snugrl.algorithms.common.off_policy import OffPolicyAlgorithm
from snugrl.algorithms.common.returns import lambda_returns, masked_mean
from snugrl.algorithms.dreamer.layers import MLP
from snugrl.algorithms.dreamer.settings import DreamerSettings
from snugrl.algorithms.dreamer.world_model import RSSM, RSSMState, WorldModel, action_vector, make_two_hot
from snugrl.config.algorithms import NetSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.learners import split_batch
from snugrl.networks.distributions import BoundedDistribution
from snugrl.networks.normalizer import Normalizer

_SLOW_CRITIC_TAU = 0.02
_RETURN_RANGE_TAU = 0.01
_ACTOR_GRAD_NORM = 100.0
sg = jax.lax.stop_gradient


class Carry(NamedTuple):
    """The model state and the previous action."""

    belief: RSSMState
    action: Float[Array, "batch action"]


class Weights(NamedTuple):
    """What acting needs."""

    dynamics: RSSM
    actor: MLP
    normalizer: Normalizer


class State(NamedTuple):
    """Dreamer's training state."""

    world: WorldModel
    actor: MLP
    critic: MLP
    slow_critic: MLP
    optimizers: tuple[Any, Any, Any]
    """Of the world model, the actor and the critic."""
    return_range: Float[Array, ""]
    """A moving average of the range from the 5th to the 95th percentile of the returns."""
    normalizer: Normalizer


class Dreamer(OffPolicyAlgorithm[DreamerSettings]):
    """Model-based RL: an actor and a critic that learn from trajectories imagined by a world model."""

    Settings = DreamerSettings

    def __init__(self, settings: DreamerSettings, net: NetSettings, spec: Spec, envs: int) -> None:
        super().__init__(settings, net, spec, envs)
        critic_lr = settings.actor_lr if settings.critic_lr is None else settings.critic_lr
        self._actor_optimizer = self.optimizer_at(settings.actor_lr, max_grad_norm=_ACTOR_GRAD_NORM)
        self._critic_optimizer = self.optimizer_at(critic_lr, max_grad_norm=_ACTOR_GRAD_NORM)

    @property
    def data(self) -> Replay:
        return Replay.of(self.settings)._replace(stores_carry=False)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        s, hidden, keys = self.settings, self.net.hidden, jax.random.split(key, 3)
        features, outputs = s.memory_size + s.latents * s.classes, spec.actions.mask_size + 2 * spec.actions.continuous
        world = WorldModel(self.spec, self.net, s, keys[0])
        actor = MLP(features, hidden, outputs, keys[1], 0.1)
        critic = MLP(features, self.net.for_critic().hidden, s.bins, keys[2], 0.0)
        opt_states = self.optimizer.init(world), self._actor_optimizer.init(actor), self._critic_optimizer.init(critic)
        return State(world, actor, critic, critic, opt_states, jnp.zeros(()), self.init_normalizer(spec))

    def weights(self, state: State) -> Weights:
        return Weights(state.world.dynamics, state.actor, state.normalizer)

    def initial_carry(self, batch: int) -> Carry:
        s, actions = self.settings, self.spec.actions
        sizes = s.memory_size, s.latents * s.classes, actions.mask_size + actions.continuous
        h, z, action = (jnp.zeros((batch, size)) for size in sizes)
        return Carry(RSSMState(h, z), action)

    def forward(
        self, weights: Weights, carry: Carry, step: Step, key: PRNGKeyArray | None
    ) -> tuple[RSSMState, BoundedDistribution]:
        """The next model state and the policy, at one step. With no key the latents are their mode."""
        embedding = weights.dynamics.embed(self.spec, self.net, weights.normalizer.observe(step.obs))
        state = weights.dynamics.observe(carry.belief, carry.action, embedding, step.first, key)[0]
        return state, BoundedDistribution.of(self.spec.actions, weights.actor(state.features), step.legal)

    def act(
        self, weights: Weights, carry: Carry, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[Carry, Arrays, Arrays]:
        latent_key, action_key = (None, None) if greedy else jax.random.split(key)
        state, policy = self.forward(weights, carry, step, latent_key)
        action = policy.sample(action_key)
        return Carry(state, action_vector(self.spec, action)), action, {}

    def probabilities(self, weights: Weights, carry: Carry, step: Step) -> Float[Array, "batch mask"]:
        return jnp.exp(jnp.concatenate(self.forward(weights, carry, step, None)[1].log_probs, -1))

    def log_prob(self, weights: Weights, carry: Carry, step: Step, action: Arrays) -> Float[Array, " batch"]:
        return self.forward(weights, carry, step, None)[1].log_prob(action)

    def update(self, state: State, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, Array, Arrays]:
        s, spec, step = self.settings, self.spec, batch.rows.step
        world_key, imagine_key = jax.random.split(key)
        # A final row that follows another stands in for a lost one.
        valid = step.first | ~jnp.concatenate([step.last[:1], step.last[:-1]])
        reward = step.reward if s.clip_reward is None else jnp.clip(step.reward, -s.clip_reward, s.clip_reward)
        steps = 1 / (s.batch_size * s.sequence_length * s.updates_per_step)
        normalizer = state.normalizer.including_obs(step.obs, valid, steps)
        normalizer = normalizer.including_returns(reward, valid & ~step.first, steps)
        step = step._replace(obs=normalizer.observe(step.obs), reward=normalizer.scale(reward))
        actions, weight = action_vector(spec, batch.rows.action), 1.0 if batch.weight is None else batch.weight[None]

        def world_loss(world: WorldModel) -> tuple[Float[Array, ""], tuple[Array, RSSMState, Arrays]]:
            losses, posteriors, metrics = world.loss(spec, self.net, s, step, actions, valid, world_key)
            return masked_mean(weight * losses, valid), (losses, posteriors, metrics)

        grads, (losses, posteriors, metrics) = jax.grad(world_loss, has_aux=True)(state.world)
        metrics["grad_norm"] = self.optimizer.grad_norm(grads)
        world, world_opt = self.optimizer.step(state.world, state.optimizers[0], grads, clock)

        starts, alive = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (posteriors, valid & ~step.terminal))
        starts, alive = split_batch((starts, alive), 0)
        grads, (return_range, actor_metrics) = jax.grad(self.actor_critic_loss, (0, 1), has_aux=True)(
            state.actor, state.critic, state._replace(world=world), starts, alive, imagine_key
        )
        actor, actor_opt = self._actor_optimizer.step(state.actor, state.optimizers[1], grads[0], clock)
        critic, critic_opt = self._critic_optimizer.step(state.critic, state.optimizers[2], grads[1], clock)
        slow_critic = optax.incremental_update(critic, state.slow_critic, _SLOW_CRITIC_TAU)
        state = State(world, actor, critic, slow_critic, (world_opt, actor_opt, critic_opt), return_range, normalizer)
        actor_metrics["value"] = normalizer.in_env_units(actor_metrics["value"])
        return state, jax.vmap(masked_mean, 1)(losses, valid), metrics | actor_metrics

    def actor_critic_loss(
        self, actor: MLP, critic: MLP, state: State, starts: RSSMState, alive: Array, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], tuple[Array, Arrays]]:
        """The sum of both losses on imagined trajectories (Hafner et al. 2023, "Critic learning", "Actor learning").

        Args:
            actor: Trained by this loss.
            critic: Likewise. The two share no gradient.
            state: The training state, whose networks are held fixed.
            starts: The model states that imagination starts from.
            alive: Which of those count.
            key: A random key.

        Returns:
            The loss, and a pair of the next `return_range` and a dict of metrics.
        """
        s, spec, world, two_hot = self.settings, self.spec, state.world, make_two_hot(self.settings)
        # Continuous actions follow the gradient of the return through the model. Any others use REINFORCE.
        through_model = not spec.actions.choices

        def imagine(current: RSSMState, key: PRNGKeyArray) -> tuple[RSSMState, tuple[Array, Array, Array]]:
            (action_key, latent_key), x = jax.random.split(key), sg(current.features)
            policy = BoundedDistribution.of(spec.actions, actor(x), None if world.legal is None else world.legal(x) > 0)
            action = policy.sample(action_key)
            after = world.imagine(current, action_vector(spec, action if through_model else sg(action)), latent_key)
            return after, (after.features, policy.log_prob(sg(action)), policy.entropy())

        imagined, log_prob, entropy = jax.lax.scan(imagine, starts, jax.random.split(key, s.horizon))[1]
        features = sg(jnp.concatenate([starts.features[None], imagined]))
        logits = critic(features)
        values = two_hot.mean(sg(logits))
        discounts = s.gamma * jax.nn.sigmoid(world.going_on(imagined)[..., 0])
        next_values = two_hot.mean(state.critic(imagined)) if through_model else values[1:]
        returns = lambda_returns(two_hot.mean(world.reward(imagined)), discounts, next_values, s.return_lambda)
        weight = sg(jnp.cumprod(jnp.concatenate([alive[None].astype(jnp.float32), discounts[:-1]]), 0))

        low, high = jnp.percentile(sg(returns), jnp.array([5.0, 95.0]))
        return_range = state.return_range + _RETURN_RANGE_TAU * (high - low - state.return_range)
        advantage = (returns - values[:-1]) / jnp.maximum(return_range, 1)
        objective = advantage if through_model else log_prob * sg(advantage)
        policy_loss = -(weight * (objective + s.entropy_coef * entropy)).mean()
        slow_values = two_hot.mean(state.slow_critic(features[:-1]))
        value_loss = (weight * two_hot.loss(logits[:-1], returns, slow_values)).mean()
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy.mean()}
        return policy_loss + value_loss, (return_range, metrics | {"value": values[0].mean()})

    def describe_batch(self) -> str:
        s = self.settings
        sequences = f"{s.batch_size:,} sequences of {s.sequence_length} rows"
        return f"{sequences} a batch and {s.horizon} imagined steps from each row"
