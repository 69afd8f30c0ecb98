"""What the algorithms that learn from rollouts share: an actor-critic, minibatches, and the scaling of rewards."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from snugrl.algorithms.base import Clock
from snugrl.algorithms.common.algorithm import BaseAlgorithm
from snugrl.algorithms.common.optim import warmed_up
from snugrl.algorithms.common.returns import Outcomes, running_return, starts_transition
from snugrl.algorithms.common.settings import OnPolicySettings
from snugrl.config.algorithms import AlgoSettings
from snugrl.envs.step import Arrays, Step
from snugrl.learners import split_batch, whole
from snugrl.networks.actor_critic import ActorCritic, Carry, initial_carry
from snugrl.networks.distributions import Distribution, clipped_gaussian_mean
from snugrl.networks.normalizer import Normalizer
from snugrl.networks.spikes import MAX_SPIKES

SettingsT = TypeVar("SettingsT", bound=OnPolicySettings)
_MAX_PACKED_BITS = 16  # At least as many random bits are left, so ties stay among a few neighbours.


class Weights(NamedTuple):
    """An actor-critic network with its normaliser."""

    net: ActorCritic
    normalizer: Normalizer

    def forward(self, carry: Carry, step: Step) -> tuple[Carry, Distribution, Float[Array, " batch"]]:
        """The next hidden state, the policy and the value at one step."""
        outputs = self.net(self.normalizer, carry, jax.tree.map(lambda x: x[None], step))
        return jax.tree.map(lambda x: x[0], outputs)  # type: ignore[no-any-return]

    def update_normalizer(self, rollout: Step) -> Weights:
        """Call after an update, so that all of it normalises observations as acting did."""
        step = jax.tree.map(lambda x: x[:-1], rollout)  # The last row comes again in the next rollout.
        counted = jnp.ones_like(step.last) if step.alive is None else step.alive
        return self._replace(normalizer=self.normalizer.including_obs(step.obs, counted))


class OnPolicyAlgorithm(BaseAlgorithm[SettingsT]):
    """An actor-critic that learns from rollouts, and what a trained policy may ask of it."""

    def initial_carry(self, batch: int) -> Carry:
        return initial_carry(self.net, batch)

    def choose(self, policy: Distribution, key: PRNGKeyArray, *, greedy: bool, noise: Array | None = None) -> Arrays:
        """A sample of the policy, or its greedy action."""
        action = policy.sample(key, greedy=greedy, noise=noise)
        if greedy and policy.mean is not None and policy.log_std is not None and self.settings.greedy_action == "mean":
            low, high = (jnp.broadcast_to(each, policy.mean.shape) for each in self.spec.action_limits)
            action["continuous"] = clipped_gaussian_mean(policy.mean, jnp.exp(policy.log_std), low, high)
        return action

    def probabilities(self, weights: Weights, carry: Carry, step: Step) -> Array:
        log_probs = weights.forward(carry, step)[1].log_probs
        assert log_probs is not None
        return weights.net.policy.unpad(jnp.exp(log_probs))

    def log_prob(self, weights: Weights, carry: Carry, step: Step, action: Arrays) -> Array:
        return weights.forward(carry, step)[1].log_prob(action)

    def value(self, weights: Weights, carry: Carry, step: Step) -> Array:
        return weights.normalizer.unscale(weights.forward(carry, step)[2])

    def apply_gradients(
        self, net: ActorCritic, state: Any, grads: ActorCritic, clock: Clock
    ) -> tuple[ActorCritic, Any]:
        """One step of the optimiser, with the critic at its own learning rate."""
        s = self.settings
        critic_lr = s.lr if s.critic_lr is None and s.critic_warmup else s.critic_lr
        rates = net.learning_rates(warmed_up(s.lr, s.critic_warmup, clock), critic_lr)
        return self.optimizer.step(net, state, grads, clock, rates)


def minibatch_indices(key: PRNGKeyArray, samples: int, batch_size: int, epochs: int) -> Int[Array, "updates batch"]:
    """The samples of every minibatch of every epoch. The index `samples` pads a short minibatch."""
    minibatches, order = math.ceil(samples / batch_size), jnp.broadcast_to(jnp.arange(samples), (epochs, samples))
    if minibatches > 1:
        order = _shuffled(order, key)
    padding = minibatches * batch_size - samples
    return jnp.pad(order, ((0, 0), (0, padding)), constant_values=samples).reshape(-1, batch_size)


def take_samples(rollout: Any, time: Int[Array, "*time batch"], env: Int[Array, " batch"]) -> Any:
    """Each learner's part of a minibatch. The `rollout` must have been made `whole` before the loop over them."""
    # The barrier keeps the split from spreading to the caller's own indices.
    index = jax.lax.optimization_barrier(whole((time, jnp.broadcast_to(env, time.shape))))
    index = split_batch(index, time.ndim - 1)
    return jax.tree.map(lambda x: x[index], whole(rollout))


def _shuffled(order: Int[Array, "epochs samples"], key: PRNGKeyArray) -> Int[Array, "epochs samples"]:
    """`random.permutation` would sort twice, to break ties that do not matter here."""
    bits, index_bits = jax.random.bits(key, order.shape), (order.shape[1] - 1).bit_length()
    if index_bits > _MAX_PACKED_BITS:
        return jnp.argsort(bits, axis=1)
    # With the index in the low bits there is one array to sort, which on a CPU is 15 times as fast as two.
    packed = jnp.sort(bits << index_bits | order.astype(jnp.uint32), stable=False)
    return jnp.asarray(packed & (2**index_bits - 1), jnp.int32)


def normalize_rewards(
    rollout: Step, normalizer: Normalizer, before: Float[Array, " envs"], settings: AlgoSettings
) -> tuple[Outcomes, Normalizer, Float[Array, " envs"]]:
    """Scales a rollout's rewards by the size of the running returns, which go on from `before`.

    Gives the scaled outcomes, the updated normaliser, and each env's running return after the rollout.
    """
    outcomes, counted = Outcomes.of(rollout, settings.clip_reward), starts_transition(rollout.last[:-1])
    if normalizer.returns is None:
        return outcomes, normalizer, before
    # Spikes are sought among the rewards, since in a discounted sum one would linger at every size as it fades.
    # A fault may show once in each copy of the env. What comes a few times more is part of the task.
    moments = normalizer.returns.screen(outcomes.reward, counted, MAX_SPIKES / (min(len(before), MAX_SPIKES) + 2.5))
    ordinary = outcomes._replace(reward=jnp.where(moments.rejects(outcomes.reward), 0.0, outcomes.reward))
    before = jnp.where(moments.count > 0, before, 0.0)
    running = jax.vmap(partial(running_return, gamma=settings.gamma), (1, 0), 1)(ordinary, before)
    normalizer = normalizer._replace(returns=moments.merge(running, counted))
    after = jnp.where(outcomes.last[-1], 0.0, running[-1])
    return outcomes._replace(reward=normalizer.scale(outcomes.reward)), normalizer, after
