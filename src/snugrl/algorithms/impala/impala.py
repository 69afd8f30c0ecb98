"""IMPALA (Espeholt et al. 2018): an actor-critic that learns from the rollouts of older weights, through V-trace."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock, Rollout
from snugrl.algorithms.common.on_policy import OnPolicyAlgorithm, Weights, normalize_rewards
from snugrl.algorithms.common.returns import Outcomes, explained_variance, masked_mean, starts_transition, v_trace
from snugrl.algorithms.impala.settings import IMPALASettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Row, Step
from snugrl.networks.actor_critic import ActorCritic, Carry
from snugrl.networks.normalizer import Normalizer


class State(NamedTuple):
    """IMPALA's training state."""

    queue: tuple[Weights, ...]
    """The weights for each of the next `lag` + 1 rollouts. The last are the learner's own."""
    optimizer: Any
    running_return: Float[Array, " envs"]


class IMPALA(OnPolicyAlgorithm[IMPALASettings]):
    """The importance-weighted actor-learner architecture, with a fixed policy lag so that runs are reproducible."""

    Settings = IMPALASettings

    @property
    def data(self) -> Rollout:
        return Rollout(self.settings.rollout_steps)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        weights = Weights(
            ActorCritic(spec, self.net, key, None, self.settings.log_std_init), self.init_normalizer(spec)
        )
        return State((weights,) * (self.settings.lag + 1), self.optimizer.init(weights.net), jnp.zeros(self.envs))

    def weights(self, state: State) -> Weights:
        return state.queue[0]

    def upcoming(self, state: State) -> tuple[Weights, ...]:
        return state.queue

    def act(
        self, weights: Weights, carry: Carry, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[Carry, Arrays, Arrays]:
        carry, policy, _ = weights.forward(carry, step)
        action = self.choose(policy, key, greedy=greedy)
        return carry, action, {"log_prob": policy.log_prob(action)}

    def update(self, state: State, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, None, Arrays]:
        step, (net, normalizer) = batch.rows.step, state.queue[-1]
        outcomes, normalizer, running = normalize_rewards(step, normalizer, state.running_return, self.settings)
        grads, metrics = jax.grad(self.loss, has_aux=True)(net, normalizer, batch.carry, batch.rows, outcomes)
        net, opt_state = self.apply_gradients(net, state.optimizer, grads, clock)
        newest = Weights(net, normalizer).update_normalizer(step)
        metrics = {**metrics, "grad_norm": self.optimizer.grad_norm(grads)}
        return State((*state.queue[1:], newest), opt_state, running), None, metrics

    def loss(
        self, net: ActorCritic, normalizer: Normalizer, carry: Carry, rows: Row, outcomes: Outcomes
    ) -> tuple[Float[Array, ""], Arrays]:
        """Returns the V-trace actor-critic loss (Espeholt et al. 2018, Section 4.2 and Eq. 1), and a dict of metrics.

        Args:
            net: What is trained. `net(normalizer, carry, rows.step)` gives the hidden states, policy and values.
            normalizer: Of the observations and the rewards.
            carry: The hidden state before the rollout.
            rows: The rollout, as [time, envs], with one more row to bootstrap from.
            outcomes: Each transition's scaled `reward`, and its flags `last` and `terminal`.
        """
        s, valid = self.settings, starts_transition(rows.step.last[:-1])
        mean = partial(masked_mean, counted=valid)
        targets = partial(v_trace, gamma=s.gamma, lam=s.gae_lambda, rho_clip=s.rho_clip, trace_clip=s.trace_clip)
        _, policy, values = net(normalizer, carry, rows.step)
        log_prob = policy.log_prob(rows.action)[:-1]
        log_ratio = jnp.where(valid, log_prob - rows.extras["log_prob"][:-1], 0.0)
        v_s, advantage = jax.vmap(targets, 1, 1)(*jax.lax.stop_gradient((outcomes, values, log_ratio)))
        policy_loss = -mean(log_prob * advantage)
        value_loss = mean((values[:-1] - v_s) ** 2)
        entropy = mean(policy.entropy()[:-1])
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        metrics["approx_kl"] = mean(jnp.expm1(log_ratio) - log_ratio)
        metrics["value"] = normalizer.in_env_units(mean(values[:-1]))
        metrics["explained_variance"] = explained_variance(values[:-1], v_s, valid)
        return policy_loss + s.value_coef * value_loss - s.entropy_coef * entropy, metrics

    def describe(self) -> str:
        age = "1 update" if self.settings.lag == 1 else f"{self.settings.lag} updates"
        return f"one per rollout of {self.envs:,} x {self.data.length:,} rows, from weights {age} old"
