"""Behaviour cloning (Pomerleau 1988): the policy under which a dataset's actions are most likely."""

from __future__ import annotations

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock, Replay
from snugrl.algorithms.bc.settings import BCSettings
from snugrl.algorithms.common.off_policy import OffPolicyAlgorithm
from snugrl.algorithms.common.returns import masked_mean, starts_transition
from snugrl.config.algorithms import NetSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.networks.distributions import Distribution
from snugrl.networks.heads import PolicyHead
from snugrl.networks.layers import Dense
from snugrl.networks.normalizer import Normalizer
from snugrl.networks.torso import Torso, hidden_state_size

Carry = tuple[Array, ...]


class Clone(eqx.Module):
    """A policy network, whose parts have the names of an ActorCritic's."""

    torsos: list[Torso]
    policy: PolicyHead
    squashed: Dense | None
    """A second output of the same actions, through a tanh. It never acts here, and lets SAC and TD3 start from it."""

    def __init__(self, spec: Spec, net: NetSettings, key: PRNGKeyArray) -> None:
        (torso_key, policy_key, squashed_key), actions = jax.random.split(key, 3), spec.actions
        self.torsos, self.policy = [Torso(spec, net, torso_key)], PolicyHead(net.hidden[-1], actions, policy_key, -1.0)
        can_squash = actions.bounded and not actions.choices and net.recurrent == "none"
        self.squashed = Dense(net.hidden[-1], actions.continuous, squashed_key, 0.01) if can_squash else None

    def features(
        self, normalizer: Normalizer, carry: Carry, step: Step
    ) -> tuple[Carry, Float[Array, "time batch width"]]:
        """Over rows of [time, batch]: the hidden state after the last, and the input of the heads."""
        features = self.torsos[0].embed(normalizer.observe(step.obs))
        if not carry:
            return (), features
        states, features = self.torsos[0].remember(carry[0], features, step.first)
        return (states[-1],), features


class Weights(NamedTuple):
    """A policy network with its normaliser."""

    net: Clone
    normalizer: Normalizer

    def forward(self, carry: Carry, step: Step) -> tuple[Carry, Distribution]:
        """The next hidden state and the policy at one step."""
        carry, features = self.net.features(self.normalizer, carry, jax.tree.map(lambda x: x[None], step))
        return carry, self.net.policy(features[0], step.legal)


class State(NamedTuple):
    """Behaviour cloning's training state."""

    weights: Weights
    optimizer: Any


class BC(OffPolicyAlgorithm[BCSettings]):
    """Behaviour cloning, with a feed-forward or a recurrent network, for any action space."""

    Settings = BCSettings

    @property
    def data(self) -> Replay:
        return Replay.of(self.settings)._replace(window=self.settings.window_for(self.net), stores_carry=False)

    def describe_batch(self) -> str:
        unit = "steps" if self.net.recurrent == "none" else f"sequences of {self.data.window} rows"
        return f"{self.settings.batch_size:,} {unit} a batch"

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        net = Clone(spec, self.net, key)
        return State(Weights(net, self.init_normalizer(spec)), self.optimizer.init(net))

    def initial_carry(self, batch: int) -> Carry:
        return (jnp.zeros((batch, size)),) if (size := hidden_state_size(self.net)) else ()

    def act(
        self, weights: Weights, carry: Carry, step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[Carry, Arrays, Arrays]:
        carry, policy = weights.forward(carry, step)
        return carry, policy.sample(key, greedy=greedy), {}

    def probabilities(self, weights: Weights, carry: Carry, step: Step) -> Array:
        log_probs = weights.forward(carry, step)[1].log_probs
        assert log_probs is not None
        return weights.net.policy.unpad(jnp.exp(log_probs))

    def log_prob(self, weights: Weights, carry: Carry, step: Step, action: Arrays) -> Array:
        return weights.forward(carry, step)[1].log_prob(action)

    def update(self, state: State, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, Array, Arrays]:
        (net, normalizer), step = state.weights, batch.rows.step
        steps = self.steps_per_sample(batch, len(step.last))
        normalizer = normalizer.including_obs(step.obs, starts_transition(step.last), steps)
        grads, (errors, metrics) = jax.grad(self.loss, has_aux=True)(net, normalizer, batch)
        net, opt_state = self.optimizer.step(net, state.optimizer, grads, clock)
        if net.policy.log_std is not None:
            log_std = jnp.maximum(net.policy.log_std, jnp.log(self.settings.min_std))
            net = eqx.tree_at(lambda net: net.policy.log_std, net, log_std)
            metrics["action_std"] = jnp.exp(log_std).mean()
        metrics["grad_norm"] = self.optimizer.grad_norm(grads)
        return State(Weights(net, normalizer), opt_state), errors, metrics

    def held_out_metrics(self, weights: Weights, batch: Batch) -> Arrays:
        """Returns the metrics of `loss` on a batch that is not learned from.

        Args:
            weights: The current ones.
            batch: Of the held-out episodes.
        """
        return self.loss(*weights, batch)[1][1]

    def loss(self, net: Clone, normalizer: Normalizer, batch: Batch) -> tuple[Float[Array, ""], tuple[Array, Arrays]]:
        """Returns the mean negative log-likelihood of the actions, and a pair of each sample's and a dict of metrics.

        Args:
            net: What is trained.
            normalizer: Of the observations.
            batch: Whose rows are [time, batch]. Time is 1 for a feed-forward network.
        """
        step, action, counted = batch.rows.step, batch.rows.action, self._counted(batch.rows.step)
        features = net.features(normalizer, self.initial_carry(counted.shape[1]), step)[1]
        policy = net.policy(features, step.legal)
        surprise = jnp.where(counted, -policy.log_prob(action), 0.0)
        total = masked_mean(surprise, counted)
        metrics = {"loss": total}
        if policy.logits is not None:
            agrees = (policy.logits.argmax(-1) == action["discrete"]).all(-1)
            metrics["accuracy"] = masked_mean(agrees.astype(jnp.float32), counted)
        if net.squashed is not None and policy.log_std is not None:
            second = Distribution(None, jnp.tanh(net.squashed(features)), jax.lax.stop_gradient(policy.log_std))
            total -= masked_mean(second.log_prob(action), counted)
        return total, (jnp.abs(surprise).mean(0), metrics)

    def _counted(self, step: Step) -> Bool[Array, "time batch"]:
        """The rows that have an action, and whose hidden state is exact or has had its burn-in."""
        if self.net.recurrent == "none":
            return starts_transition(step.last)
        is_warm = jnp.arange(len(step.last))[:, None] >= self.settings.burn_in
        return starts_transition(step.last) & (is_warm | (jnp.cumsum(step.first, 0) > 0))
