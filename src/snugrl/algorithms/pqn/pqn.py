"""PQN (Gallici et al. 2024, Algorithm 1): Q-learning from rollouts, with no replay buffer and no target network."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock, Rollout
from snugrl.algorithms.common.on_policy import minibatch_indices, normalize_rewards, take_samples
from snugrl.algorithms.common.q_learning import epsilon_schedule, greedy_action, select_action
from snugrl.algorithms.common.q_network import EpsilonGreedy, QNetwork, Weights
from snugrl.algorithms.common.returns import Outcomes, gae, masked_mean, starts_transition
from snugrl.algorithms.pqn.settings import PQNSettings
from snugrl.config.algorithms import NetSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Row, Step
from snugrl.learners import whole
from snugrl.networks.heads import ActionValueHead
from snugrl.networks.normalizer import Normalizer
from snugrl.networks.torso import Torso


class State(NamedTuple):
    """PQN's training state."""

    weights: Weights
    optimizer: Any
    running_return: Float[Array, " envs"]


class PQN(EpsilonGreedy[PQNSettings]):
    """Parallelised Q-network. Layer normalisation and many envs keep it stable."""

    Settings = PQNSettings

    def __init__(self, settings: PQNSettings, net: NetSettings, spec: Spec, envs: int) -> None:
        super().__init__(settings, net, spec, envs)
        self.data = Rollout(settings.rollout_steps)
        self._transitions, self._batch_size = envs * settings.rollout_steps, settings.minibatch_size(envs, net)

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        torso_key, head_key = jax.random.split(key)
        head = ActionValueHead(self.net.hidden[-1], spec.actions, head_key, dueling=self.settings.dueling)
        net = QNetwork(Torso(spec, self.net, torso_key), head)
        return State(Weights(net, self.init_normalizer(spec)), self.optimizer.init(net), jnp.zeros(self.envs))

    def update(self, state: State, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, None, Arrays]:
        """Computes the returns of a rollout once, then takes a gradient step on each minibatch of each epoch."""
        s, step = self.settings, batch.rows.step
        outcomes, normalizer, running = normalize_rewards(step, state.weights.normalizer, state.running_return, s)
        # Nothing here depends on how acting normalised, so the first rollout is learned from in the right units.
        counted = jnp.ones_like(step.last) if step.alive is None else step.alive
        normalizer = normalizer.including_obs(*jax.tree.map(lambda x: x[:-1], (step.obs, counted)))
        targets = self.target(outcomes, self.best_values(Weights(state.weights.net, normalizer), step))
        rollout = whole((batch.rows, targets))

        def gradient_step(learner: tuple[QNetwork, Any], indices: Int[Array, " batch"]) -> tuple[Any, Arrays]:
            (net, opt_state), real = learner, indices < self._transitions
            time, env = jnp.divmod(jnp.where(real, indices, 0), self.envs)
            rows, y = take_samples(rollout, time, env)
            valid = starts_transition(rows.step.last) & real
            grads, metrics = jax.grad(self.loss, has_aux=True)(net, normalizer, rows, y, valid)
            metrics = {**metrics, "grad_norm": self.optimizer.grad_norm(grads)}
            return self.optimizer.step(net, opt_state, grads, clock), metrics

        minibatches = minibatch_indices(key, self._transitions, self._batch_size, s.epochs)
        (net, opt_state), metrics = jax.lax.scan(gradient_step, (state.weights.net, state.optimizer), minibatches)
        metrics = {name: each.mean() for name, each in metrics.items()} | {"epsilon": epsilon_schedule(clock, s)}
        return State(Weights(net, normalizer), opt_state, running), None, metrics

    def best_values(self, weights: Weights, rollout: Step) -> Float[Array, "rows envs"]:
        """Each row's largest Q-value of a legal action, a minibatch's worth at a time to save memory."""
        net, normalizer = weights

        def best(step: Step) -> Float[Array, " envs"]:
            q = net(normalizer, step.obs)
            return select_action(q, greedy_action(q, net.head.joint_mask(step.legal)))

        values: Array = jax.lax.map(best, rollout, batch_size=math.ceil(self._batch_size / self.envs))
        return values

    def target(self, outcomes: Outcomes, values: Float[Array, "rows envs"]) -> Float[Array, "time envs"]:
        """Returns each transition's Q(λ) return (Peng and Williams 1994): the λ-return of the greedy values.

        Args:
            outcomes: Each transition's scaled `reward`, and its flags `last` and `terminal`, as [time, envs].
            values: The largest Q-value of each row, of which there is one more.
        """
        advantages = jax.vmap(partial(gae, gamma=self.settings.gamma, lam=self.settings.q_lambda), 1, 1)
        return values[:-1] + advantages(outcomes, values)

    def loss(
        self, net: QNetwork, normalizer: Normalizer, rows: Row, y: Float[Array, " batch"], valid: Bool[Array, " batch"]
    ) -> tuple[Float[Array, ""], Arrays]:
        """Returns half the mean of (y - Q(s, a))² on one minibatch, and a dict of metrics.

        Args:
            net: What is trained. `net(normalizer, obs)` gives the Q-values.
            normalizer: Of the observations and the rewards.
            rows: The minibatch.
            y: From `target`.
            valid: Which rows start a transition.
        """
        q = select_action(net(normalizer, rows.step.obs), net.head.ravel(rows.action["discrete"]))
        total = masked_mean(optax.l2_loss(q, y), valid)
        return total, {"loss": total, "value": normalizer.in_env_units(masked_mean(q, valid))}

    def describe(self) -> str:
        s, size = self.settings, self._batch_size
        updates = s.epochs * math.ceil(self._transitions / size)
        return f"{size:,} transitions a batch, {updates:,} per rollout of {self.envs:,} x {s.rollout_steps:,} rows"
