"""DQN (Mnih et al. 2015, Algorithm 1), whose options together make Rainbow (Hessel et al. 2018).

They are double Q-learning, a dueling head, n-step returns, C51's return distributions and noisy networks. Prioritized
replay belongs to the replay buffer.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock
from snugrl.algorithms.common.off_policy import OffPolicyAlgorithm, Transitions
from snugrl.algorithms.common.q_learning import (
    epsilon_schedule,
    greedy_action,
    periodic_update,
    select_action,
)
from snugrl.algorithms.common.q_network import EpsilonGreedy, QNetwork, Weights
from snugrl.algorithms.dqn.settings import DQNSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays
from snugrl.networks.distributions import Support, categorical_projection
from snugrl.networks.heads import ActionValueHead
from snugrl.networks.layers import FactorizedNoise
from snugrl.networks.normalizer import Normalizer
from snugrl.networks.torso import Torso

_SUPPORT_HEADROOM = 4
_SUPPORT_BOUNDS = (100.0, 4000.0)


class State(NamedTuple):
    """DQN's training state."""

    weights: Weights
    target: QNetwork
    optimizer: Any
    target_age: Int[Array, ""]


def make_support(settings: DQNSettings) -> Support | None:
    """C51's atoms: evenly spaced over the range that is given.

    With none given, rewards are scaled to a size of 1. The atoms are then evenly spaced in symlog, out to several times
    the return of such a reward at every step.
    """
    if settings.atoms == 1:
        return None
    if ends := settings.value_range:
        return tuple(np.linspace(*ends, settings.atoms).tolist())
    bound = np.clip(_SUPPORT_HEADROOM / max(1 - settings.gamma**settings.n_step, 1e-9), *_SUPPORT_BOUNDS)
    symlog = np.linspace(-1, 1, settings.atoms) * np.log1p(bound)
    return tuple((np.sign(symlog) * np.expm1(np.abs(symlog))).tolist())


class DQN(EpsilonGreedy[DQNSettings], OffPolicyAlgorithm[DQNSettings]):
    """Deep Q-learning with a replay buffer and a target network."""

    Settings = DQNSettings

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        s, (torso_key, head_key) = self.settings, jax.random.split(key)
        head = ActionValueHead(self.net.hidden[-1], spec.actions, head_key, dueling=s.dueling, support=make_support(s))
        net = QNetwork(Torso(spec, self.net, torso_key), head)
        if s.noisy:
            net = net._replace(noise=tuple(map(FactorizedNoise, net.last_layers())))
        return State(Weights(net, self.init_normalizer(spec)), net, self.optimizer.init(net), jnp.zeros((), jnp.int32))

    def update(self, state: State, windows: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, Array, Arrays]:
        s, net = self.settings, state.weights.net
        batch, normalizer = self.transitions(windows, state.weights.normalizer)
        y = self.target(net.with_noise(key, 1), state.target.with_noise(key, 0), normalizer, batch)
        grads, (td_error, metrics) = jax.grad(
            lambda net: self.loss(net.with_noise(key, 2), normalizer, batch, y), has_aux=True
        )(net)
        net, opt_state = self.optimizer.step(net, state.optimizer, grads, clock)
        target, age = periodic_update(net, state.target, state.target_age, s.target_every)
        metrics = {**metrics, "grad_norm": self.optimizer.grad_norm(grads), "epsilon": epsilon_schedule(clock, s)}
        return State(Weights(net, normalizer), target, opt_state, age), batch.priorities(td_error), metrics

    def target(self, net: QNetwork, target: QNetwork, normalizer: Normalizer, batch: Transitions) -> Array:
        """Returns the TD target y of each transition: a number, or with `algo.atoms` a distribution.

        Args:
            net: The online network, which picks the next action in double Q-learning (van Hasselt et al. 2016).
            target: The target network. For either, `net(normalizer, obs)` gives the Q-values.
            normalizer: Of the observations and the rewards.
            batch: The minibatch of n-step transitions.
        """
        head, next_outputs = net.head, target.outputs(normalizer, batch.next_obs)
        next_q = net(normalizer, batch.next_obs) if self.settings.double else head.values(next_outputs)
        next_output = select_action(next_outputs, greedy_action(next_q, head.joint_mask(batch.next_legal)))
        if head.support:
            return categorical_projection(jax.nn.softmax(next_output), batch.reward, batch.discount, head.support)
        return batch.reward + batch.discount * next_output[:, 0]

    def loss(
        self, net: QNetwork, normalizer: Normalizer, batch: Transitions, y: Array
    ) -> tuple[Float[Array, ""], tuple[Array, Arrays]]:
        """(y - Q(s, a))² (Mnih et al. 2015, Algorithm 1), or C51's KL loss (Bellemare et al. 2017, Algorithm 1).

        Args:
            net: What is trained.
            normalizer: Of the observations and the rewards.
            batch: The minibatch of n-step transitions.
            y: From `target`.

        Returns:
            The loss, and a pair of each transition's TD error and a dict of metrics.
        """
        head, delta = net.head, self.settings.huber_delta
        output = select_action(net.outputs(normalizer, batch.obs), head.ravel(batch.action["discrete"]))
        q = head.values(output[:, None])[:, 0]
        if head.support:
            td_error = losses = optax.losses.kl_divergence(jax.nn.log_softmax(output), y)
        else:
            td_error = q - y
            losses = optax.l2_loss(td_error) if delta is None else optax.huber_loss(td_error, delta=delta)
        total = batch.weighted_mean(losses)
        return total, (td_error, {"loss": total, "value": normalizer.in_env_units(batch.mean(q))})


class Rainbow(DQN):
    """Rainbow (Hessel et al. 2018): DQN's code under the defaults of `rainbow`."""
