"""PPO (Schulman et al. 2017, Algorithm 1). A2C and REINFORCE are the same code with one epoch and no clipping."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from snugrl.algorithms.base import Batch, Clock, Rollout, Scalar
from snugrl.algorithms.common.on_policy import (
    OnPolicyAlgorithm,
    Weights,
    minibatch_indices,
    normalize_rewards,
    take_samples,
)
from snugrl.algorithms.common.returns import Outcomes, explained_variance, gae, masked_mean, starts_transition
from snugrl.algorithms.ppo.settings import PPOSettings
from snugrl.config.algorithms import NetSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Row, Step
from snugrl.learners import whole
from snugrl.networks.actor_critic import ActorCritic, Carry
from snugrl.networks.normalizer import Normalizer

_KL_MARGIN = 1.5  # Over `target_kl`, as in Spinning Up and Stable-Baselines3.


class State(NamedTuple):
    """PPO's training state."""

    weights: Weights
    optimizer: Any
    running_return: Float[Array, " envs"]


class Targets(NamedTuple):
    """What the loss holds fixed, for each row of a rollout."""

    old_log_prob: Float[Array, "time batch"]
    old_value: Float[Array, "time batch"]
    advantage: Float[Array, "time batch"]
    returns: Float[Array, "time batch"]
    valid: Bool[Array, "time batch"]
    alive: Bool[Array, "time batch"] | None
    """In a team. The critic learns from the rows of a dead agent too, but the policy does not."""
    unrewarded: Bool[Array, "time batch"] | None = None
    """Whether the whole rollout had no reward. Only for centred advantages and discrete actions."""


def clipped_surrogate(
    ratio: Float[Array, "*batch"], advantage: Float[Array, "*batch"], epsilon: Scalar | None
) -> Array:
    """The objective L^CLIP (Schulman et al. 2017, Eq. 7). At a ratio of 1 its gradient is the plain policy gradient."""
    if epsilon is None:
        return ratio * advantage
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - epsilon, 1 + epsilon) * advantage)


def squared_error(value: Float[Array, "*batch"], targets: Targets, epsilon: Scalar | None) -> Float[Array, "*batch"]:
    """L^VF. With `epsilon`, the larger of it and that of a value clipped around the old one (Engstrom et al. 2020)."""
    if epsilon is None:
        return (value - targets.returns) ** 2
    clipped = jnp.clip(value, targets.old_value - epsilon, targets.old_value + epsilon)
    return jnp.maximum((value - targets.returns) ** 2, (clipped - targets.returns) ** 2)


class PPO(OnPolicyAlgorithm[PPOSettings]):
    """Proximal policy optimization, with a feed-forward or a recurrent actor-critic."""

    Settings = PPOSettings

    def __init__(self, settings: PPOSettings, net: NetSettings, spec: Spec, envs: int) -> None:
        super().__init__(settings, net, spec, envs)
        self.data = Rollout(settings.rollout_steps)
        self._length, self._sequences, self._batch_size = settings.batching(envs, net)
        self._minibatches = math.ceil(self._sequences / self._batch_size)

    def init(self, key: PRNGKeyArray, spec: Spec, actor_spec: Spec | None = None) -> State:
        net = ActorCritic(spec, self.net, key, actor_spec, self.settings.log_std_init)
        return State(Weights(net, self.init_normalizer(spec)), self.optimizer.init(net), jnp.zeros(self.envs))

    def act(
        self,
        weights: Weights,
        carry: Carry,
        step: Step,
        clock: Clock,
        key: PRNGKeyArray,
        greedy: bool,
        noise: Any = None,
    ) -> tuple[Carry, Arrays, Arrays]:
        carry, policy, _ = weights.forward(carry, step)
        return carry, self.choose(policy, key, greedy=greedy, noise=noise), {}

    def update(self, state: State, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, None, Arrays]:
        """Estimates the advantages of a rollout, then takes a gradient step on each minibatch of each epoch."""
        s, step = self.settings, batch.rows.step
        outcomes, normalizer, running = normalize_rewards(step, state.weights.normalizer, state.running_return, s)
        valid = starts_transition(step.last[:-1])

        carries, log_prob, values = self.evaluate_rollout(state.weights, batch)
        advantage = self.advantages(outcomes, values)
        alive = None if step.alive is None else step.alive[:-1]
        all_targets = Targets(log_prob[:-1], values[:-1], advantage, advantage + values[:-1], valid, alive)
        if s.normalize_advantage == "center" and state.weights.net.policy.log_std is None:
            all_targets = all_targets._replace(unrewarded=jnp.full_like(valid, ~jnp.any(outcomes.reward, where=valid)))
        rollout, all_targets, carries = whole((batch.rows, all_targets, carries))

        def gradient_step(
            carried: tuple[Any, Array], indices: Int[Array, " batch"]
        ) -> tuple[Any, tuple[Arrays, Array]]:
            ((net, opt_state), going), real = carried, indices < self._sequences
            start, env = jnp.divmod(jnp.where(real, indices, 0), self.envs)
            times = start[None] * self._length + jnp.arange(self._length)[:, None]
            times, env, real = whole((times, env, real))
            rows, carry = take_samples(rollout, times, env), take_samples(carries, times[0], env)
            # Every learner takes all of these, and so needs no other to count them or to find their mean.
            targets = whole(jax.tree.map(lambda x: x[times, env[None]], whole(all_targets)))
            targets = whole(targets._replace(valid=targets.valid & real[None]))
            grads, metrics = jax.grad(self.loss, has_aux=True)(net, normalizer, carry, rows, targets)
            metrics = {**metrics, "grad_norm": self.optimizer.grad_norm(grads)}
            learner, goes_on = self.apply_gradients(net, opt_state, grads, clock), going
            if s.target_kl is not None:
                goes_on &= metrics["approx_kl"] <= _KL_MARGIN * s.target_kl
                learner = jax.tree.map(partial(jnp.where, goes_on), learner, (net, opt_state))
            return (learner, goes_on), (metrics, going)

        start = (state.weights.net, state.optimizer), jnp.ones((), bool)
        minibatches = minibatch_indices(key, self._sequences, self._batch_size, s.epochs)
        ((net, opt_state), ran_out), (metrics, counted) = jax.lax.scan(gradient_step, start, minibatches)
        metrics = {name: masked_mean(each.astype(jnp.float32), counted) for name, each in metrics.items()}
        metrics["explained_variance"] = explained_variance(all_targets.old_value, all_targets.returns, valid)
        if s.target_kl is not None:
            metrics["stopped_early"] = 1.0 - ran_out
        return State(Weights(net, normalizer).update_normalizer(step), opt_state, running), None, metrics

    def advantages(self, outcomes: Outcomes, values: Float[Array, "rows envs"]) -> Float[Array, "time envs"]:
        """Returns each transition's advantage, by GAE. The critic learns these plus the values.

        Args:
            outcomes: Each transition's scaled `reward`, and its flags `last` and `terminal`, as [time, envs].
            values: The value of each row, of which there is one more.
        """
        return jax.vmap(partial(gae, gamma=self.settings.gamma, lam=self.settings.gae_lambda), 1, 1)(outcomes, values)

    def loss(
        self, net: ActorCritic, normalizer: Normalizer, carry: Carry, rows: Row, targets: Targets
    ) -> tuple[Float[Array, ""], Arrays]:
        """Returns -L^CLIP + c1 L^VF - c2 S on one minibatch (Schulman et al. 2017, Eq. 9), and a dict of metrics.

        Args:
            net: What is trained. `net(normalizer, carry, rows.step)` gives the hidden states, policy and values.
            normalizer: Of the observations and the rewards.
            carry: The hidden state before each sequence.
            rows: The minibatch, as [time, batch]. Time is 1 for a feed-forward network.
            targets: Each row's `old_log_prob`, `old_value`, `advantage` and `returns`, and whether it is `valid`.
        """
        acted = targets.valid if targets.alive is None else targets.valid & targets.alive
        s, mean = self.settings, partial(masked_mean, counted=acted)
        _, policy, value = net(normalizer, carry, rows.step)
        advantage, entropy_coef = targets.advantage, jnp.asarray(s.entropy_coef)
        if s.normalize_advantage:
            advantage = whole(advantage - mean(advantage))
            deviation = jnp.sqrt(mean(advantage**2))
            if s.normalize_advantage is True:
                advantage /= deviation + 1e-8
            elif targets.unrewarded is None:  # The normalised objective, times the deviation.
                entropy_coef *= deviation
            else:  # With no reward to go by, the full bonus undoes what one lucky episode has taught.
                entropy_coef *= jnp.where(targets.unrewarded.any(), 1, deviation)
        log_ratio = jnp.where(acted, policy.log_prob(rows.action) - targets.old_log_prob, 0.0)
        ratio = jnp.exp(log_ratio)
        policy_loss = -mean(clipped_surrogate(ratio, advantage, s.clip))
        value_loss = masked_mean(squared_error(value, targets, s.value_clip), targets.valid)
        entropy = mean(policy.entropy())
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        metrics |= {"approx_kl": mean(ratio - 1 - log_ratio), "value": normalizer.in_env_units(mean(value))}
        if s.clip is not None:
            metrics["clip_fraction"] = mean((jnp.abs(ratio - 1) > s.clip).astype(jnp.float32))
        if net.policy.log_std is not None:
            metrics["action_std"] = jnp.exp(net.policy.log_std).mean()
        return policy_loss + s.value_coef * value_loss - entropy_coef * entropy, metrics

    def evaluate_rollout(self, weights: Weights, batch: Batch) -> tuple[Carry, Array, Array]:
        """The hidden state before each row, and its log-probability and value, under the weights that acted.

        Computing these here keeps the critic and two outputs out of every env step. It takes a minibatch's worth of
        rows at a time, so that it needs no more memory than a gradient step does.
        """
        rows = self.data.length + 1
        blocks = math.ceil(rows / math.ceil(self._batch_size * self._length / self.envs))
        times = jnp.minimum(jnp.arange(blocks * math.ceil(rows / blocks)), rows - 1).reshape(blocks, -1)

        def evaluate(carry: Carry, times: Int[Array, " time"]) -> tuple[Carry, Any]:
            block: Row = jax.tree.map(lambda x: x[times], batch.rows)
            after, policy, value = weights.net(weights.normalizer, carry, block.step)
            before = jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest[:-1]]), carry, after)
            return jax.tree.map(lambda x: x[-1], after), (before, policy.log_prob(block.action), value)

        results = jax.lax.scan(evaluate, batch.carry, times)[1]
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:rows], results)  # type: ignore[no-any-return]

    def describe(self) -> str:
        s, size = self.settings, self._batch_size
        unit = "transitions" if self.net.recurrent == "none" else f"sequences of {self._length} rows"
        capped = f" (all that a rollout has, for algo.batch_size={s.batch_size})" if (s.batch_size or 0) > size else ""
        updates = s.epochs * self._minibatches
        return f"{size:,} {unit} a batch{capped}, {updates:,} per rollout of {self.envs:,} x {s.rollout_steps:,} rows"


class A2C(PPO):
    """Advantage actor-critic (Mnih et al. 2016): PPO's code under the defaults of `a2c`."""


class PG(PPO):
    """REINFORCE with a baseline (Williams 1992): PPO's code under the defaults of `pg`."""
