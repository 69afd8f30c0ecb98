"""R2D2 (Kapturowski et al. 2019): recurrent Q-learning on sequences, with stored hidden states and burn-in."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock
from snugrl.algorithms.common.off_policy import OffPolicyAlgorithm
from snugrl.algorithms.common.q_learning import (
    epsilon_greedy_probs,
    epsilon_schedule,
    explore,
    greedy_action,
    legal_values,
    periodic_update,
    select_action,
)
from snugrl.algorithms.common.returns import Outcomes, masked_mean, n_step_returns, starts_transition
from snugrl.algorithms.r2d2.settings import R2D2Settings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.networks.heads import ActionValueHead
from snugrl.networks.normalizer import Normalizer
from snugrl.networks.torso import Torso, hidden_state_size

_EPSILON = 1e-3  # Of the value rescaling.
_ETA = 0.9  # The weight of a sequence's largest TD error in its priority.


def signed_hyperbolic(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The value rescaling h of Pohlen et al. 2018."""
    return jnp.sign(x) * (jnp.sqrt(jnp.abs(x) + 1) - 1) + _EPSILON * x


def signed_parabolic(y: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The inverse of `signed_hyperbolic`. The paper's form loses its precision to cancellation in float32."""
    size, slope = jnp.abs(y), 1 + 2 * _EPSILON
    root = 2 * size / (slope + jnp.sqrt(slope**2 + 4 * _EPSILON * size))
    return jnp.sign(y) * root * (root + 2)


class Carry(NamedTuple):
    """The hidden state and the previous action, which the network also sees."""

    memory: Float[Array, "batch hidden"]
    action: Int[Array, " batch"]


class RecurrentQNetwork(NamedTuple):
    """A Q-network with a recurrent cell."""

    torso: Torso
    head: ActionValueHead

    def __call__(
        self, normalizer: Normalizer, hidden: Float[Array, "batch hidden"], step: Step, prev_action: Array
    ) -> tuple[Float[Array, "batch hidden"], Float[Array, "time batch actions"]]:
        """Over rows of [time, batch]: the hidden state after the last, and the Q-values."""
        action = jax.nn.one_hot(jnp.where(step.first, -1, prev_action), math.prod(self.head.layout.choices))
        states, x = self.torso.remember(hidden, self.torso.embed(normalizer.observe(step.obs), action), step.first)
        return states[-1], self.head(x)


class Weights(NamedTuple):
    """The online network with its normaliser."""

    net: RecurrentQNetwork
    normalizer: Normalizer

    def forward(self, carry: Carry, step: Step) -> tuple[Array, Float[Array, "batch actions"]]:
        """The next hidden state and the Q-values, still rescaled, at one step."""
        hidden, q = self.net(self.normalizer, carry.memory, jax.tree.map(lambda x: x[None], step), carry.action[None])
        return hidden, q[0]


class State(NamedTuple):
    """R2D2's training state."""

    weights: Weights
    target: RecurrentQNetwork
    optimizer: Any
    target_age: Int[Array, ""]


class R2D2(OffPolicyAlgorithm[R2D2Settings]):
    """Recurrent replay distributed DQN."""

    Settings = R2D2Settings

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        torso_key, head_key = jax.random.split(key)
        head = ActionValueHead(self.net.hidden[-1], spec.actions, head_key, dueling=self.settings.dueling)
        net = RecurrentQNetwork(Torso(spec, self.net, torso_key, beside=math.prod(spec.actions.choices)), head)
        return State(Weights(net, self.init_normalizer(spec)), net, self.optimizer.init(net), jnp.zeros((), jnp.int32))

    def initial_carry(self, batch: int) -> Carry:
        return Carry(jnp.zeros((batch, hidden_state_size(self.net))), jnp.zeros(batch, jnp.int32))

    def act(
        self, weights: Weights, carry: Carry, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[Carry, Arrays, Arrays]:
        (hidden, q), head = weights.forward(carry, step), weights.net.head
        if not greedy:
            powers = 1 + jnp.linspace(0, self.settings.epsilon_spread, len(q))
            q = explore(q, epsilon_schedule(clock, self.settings) ** powers, key)
        action = greedy_action(q, head.joint_mask(step.legal))
        return Carry(hidden, action), {"discrete": head.unravel(action)}, {}

    def probabilities(self, weights: Weights, carry: Carry, step: Step) -> Float[Array, "batch mask"]:
        head, q = weights.net.head, weights.forward(carry, step)[1]
        return head.marginals(epsilon_greedy_probs(q, head.joint_mask(step.legal), self.settings.epsilon_end))

    def q_values(self, weights: Weights, carry: Carry, step: Step) -> Float[Array, "batch actions"]:
        q = weights.forward(carry, step)[1]
        q = weights.normalizer.unscale(signed_parabolic(q) if self.settings.rescale_values else q)
        return legal_values(q, weights.net.head.joint_mask(step.legal))

    def update(self, state: State, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, Array, Arrays]:
        s, net, head = self.settings, state.weights.net, state.weights.net.head
        actions = head.ravel(batch.rows.action["discrete"])
        inputs = batch.rows.step, jnp.concatenate([batch.carry.action[None], actions[:-1]])
        prefix = jax.tree.map(lambda x: x[: s.burn_in], inputs)
        step, prev_action = jax.tree.map(lambda x: x[s.burn_in :], inputs)
        length, valid = s.sequence_length, starts_transition(step.last[: s.sequence_length])

        reward, discount, next_row = n_step_returns(Outcomes.of(step, s.clip_reward), length, n=s.n_step, gamma=s.gamma)
        obs, steps = jax.tree.map(lambda x: x[:length], step.obs), self.steps_per_sample(batch, length)
        normalizer = state.weights.normalizer.including_obs(obs, valid, steps).including_returns(reward, valid, steps)
        reward = normalizer.scale(reward)

        def burn_in(net: RecurrentQNetwork) -> Float[Array, "batch hidden"]:
            return net(normalizer, batch.carry.memory, *prefix)[0] if s.burn_in else batch.carry.memory

        hidden, target_q = burn_in(net), state.target(normalizer, burn_in(state.target), step, prev_action)[1]
        h, h_inverse = (signed_hyperbolic, signed_parabolic) if s.rescale_values else (jnp.asarray, jnp.asarray)

        def objective(net: RecurrentQNetwork) -> tuple[Float[Array, ""], tuple[Array, Arrays]]:
            all_q = net(normalizer, hidden, step, prev_action)[1]
            best = select_action(target_q, greedy_action(all_q if s.double else target_q, head.joint_mask(step.legal)))
            y = h(reward + discount * h_inverse(jnp.take_along_axis(best, next_row, 0)))
            q = select_action(all_q[:length], actions[s.burn_in : s.burn_in + length])
            total, metrics = self.loss(q, y, valid, 1.0 if batch.weight is None else batch.weight[None])
            value = normalizer.in_env_units(masked_mean(h_inverse(q), valid))
            return total, (jnp.where(valid, jnp.abs(q - y), 0.0), {**metrics, "value": value})

        grads, (td_error, metrics) = jax.grad(objective, has_aux=True)(net)
        metrics |= {"grad_norm": self.optimizer.grad_norm(grads), "epsilon": epsilon_schedule(clock, s)}
        net, opt_state = self.optimizer.step(net, state.optimizer, grads, clock)
        target, age = periodic_update(net, state.target, state.target_age, s.target_every)
        priorities = _ETA * td_error.max(0) + (1 - _ETA) * jax.vmap(masked_mean, 1)(td_error, valid)
        return State(Weights(net, normalizer), target, opt_state, age), priorities, metrics

    def loss(self, q: Array, y: Array, valid: Array, weight: Any) -> tuple[Float[Array, ""], Arrays]:
        """Returns the squared TD error (Kapturowski et al. 2019, Section 2.3), and a dict of metrics.

        Args:
            q: The Q-value of each action that was taken, as [time, batch].
            y: Its n-step target, rescaled as `q` is.
            valid: Which rows start a transition.
            weight: The importance-sampling weights of prioritized replay, or 1.
        """
        total = masked_mean(0.5 * jnp.where(valid, q - y, 0.0) ** 2 * weight, valid)
        return total, {"loss": total}

    def describe_batch(self) -> str:
        s = self.settings
        return f"{s.batch_size:,} sequences of {s.sequence_length} rows a batch, after a burn-in of {s.burn_in}"
