"""DQN (Mnih et al. 2015), with double targets (van Hasselt et al. 2016), a dueling head and n-step returns."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from snugrl.algos.algorithm import Batch, Clock, Replay
from snugrl.algos.learning import Optimizer, linear, outcomes_of
from snugrl.algos.returns import masked_mean, n_step_return, starts_transition
from snugrl.config.settings import DqnSettings, NetSettings
from snugrl.envs.spaces import describe
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays, Step
from snugrl.errors import InputError
from snugrl.nets.heads import ActionValueHead
from snugrl.nets.normalizer import Normalizer
from snugrl.nets.torso import Torso

_MOST_COMBINATIONS = 65_536


class QNetwork(NamedTuple):
    torso: Torso
    head: ActionValueHead

    def __call__(self, normalizer: Normalizer, obs: Arrays) -> Float[Array, "*batch actions"]:
        return self.head(self.torso.embed(normalizer.observe(obs)))


class Weights(NamedTuple):
    net: QNetwork
    normalizer: Normalizer


class State(NamedTuple):
    weights: Weights
    target: QNetwork
    optimizer: Any
    target_age: Int[Array, ""]


def best_action(values: Float[Array, "batch actions"], allowed: Bool[Array, "batch actions"] | None) -> Array:
    return jnp.argmax(values if allowed is None else jnp.where(allowed, values, -jnp.inf), -1)


def value_of(values: Float[Array, "batch actions"], action: Int[Array, " batch"]) -> Float[Array, " batch"]:
    # A select and a sum, because the gradient of a gather is a scatter, which is slow on the CPU.
    return jnp.where(jax.nn.one_hot(action, values.shape[-1], dtype=bool), values, 0.0).sum(-1)


class Dqn:
    def __init__(self, settings: DqnSettings, net: NetSettings) -> None:
        self._settings, self._net = settings, net
        self._optimizer = Optimizer(settings)

    @property
    def data(self) -> Replay:
        s = self._settings
        return Replay(s.n_step + 1, s.batch_size, s.learning_starts, s.updates_per_step, s.rollout_steps)

    def describe(self) -> str:
        s = self._settings
        return f"{s.batch_size:,} transitions a batch, {s.updates_per_step:g} per row after {s.learning_starts:,} rows"

    def init(self, key: PRNGKeyArray, spec: Spec) -> State:
        actions, settings = spec.actions, self._settings
        if actions.continuous or (len(actions.choices) > 1 and math.prod(actions.choices) > _MOST_COMBINATIONS):
            raise InputError(
                f"dqn values every action, and {describe(spec.action_space)} has too many to list "
                f"(it takes discrete spaces of up to {_MOST_COMBINATIONS:,} combinations). Use ppo."
            )
        torso_key, head_key = jax.random.split(key)
        head = ActionValueHead(self._net.hidden[-1], actions, head_key, dueling=settings.dueling)
        net = QNetwork(Torso(spec, self._net, torso_key), head)
        normalizer = Normalizer.build(spec, obs=settings.normalize_obs, reward=settings.normalize_reward)
        return State(Weights(net, normalizer), net, self._optimizer.init(net), jnp.zeros((), jnp.int32))

    def weights(self, state: State) -> Weights:
        return state.weights

    def initial_carry(self, batch: int) -> tuple[()]:
        return ()

    def act(
        self, weights: Weights, carry: tuple[()], step: Step, clock: Clock, key: PRNGKeyArray, greedy: bool
    ) -> tuple[tuple[()], Arrays, Arrays]:
        values = weights.net(weights.normalizer, step.obs)
        if not greedy:
            s = self._settings
            epsilon = linear(s.epsilon_start, s.epsilon_end, clock, s, s.exploration_fraction)
            noise = jax.random.uniform(key, (len(values), values.shape[1] + 1))
            # The best of random values is a uniform draw among the legal actions.
            values = jnp.where(noise[:, :1] < epsilon, noise[:, 1:], values)
        head = weights.net.head
        return carry, {"discrete": head.choices_of(best_action(values, head.allowed(step.legal)))}, {}

    def probabilities(self, weights: Weights, carry: tuple[()], step: Step) -> Float[Array, "batch mask"]:
        head, epsilon = weights.net.head, self._settings.epsilon_end
        values, allowed = weights.net(weights.normalizer, step.obs), head.allowed(step.legal)
        uniform = jnp.ones_like(values) if allowed is None else allowed.astype(jnp.float32)
        best = jax.nn.one_hot(best_action(values, allowed), values.shape[-1])
        return head.marginals((1 - epsilon) * best + epsilon * uniform / uniform.sum(-1, keepdims=True))

    def update(self, state: State, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[State, None, Arrays]:
        settings, step = self._settings, batch.rows.step
        net, normalizer = state.weights
        counted = starts_transition(step.last[0])
        obs = jax.tree.map(lambda x: x[0], step.obs)
        action = net.head.index_of(batch.rows.action["discrete"][0])

        reward, discount, row = jax.vmap(partial(n_step_return, gamma=settings.gamma), 1)(outcomes_of(step, settings))
        normalizer = normalizer.including_obs(obs, counted).including_returns(reward, counted)
        later = jax.tree.map(lambda x: x[1] if settings.n_step == 1 else x[row, jnp.arange(len(row))], step)
        later_values = state.target(normalizer, later.obs)
        choosing = net(normalizer, later.obs) if settings.double else later_values
        later_value = value_of(later_values, best_action(choosing, net.head.allowed(later.legal)))
        target = normalizer.scale(reward) + discount * later_value

        def loss(net: QNetwork) -> tuple[Float[Array, ""], Arrays]:
            value = value_of(net(normalizer, obs), action)
            error = masked_mean(optax.huber_loss(value, target), counted)
            return error, {"loss": error, "value": masked_mean(value, counted)}

        gradients, metrics = jax.grad(loss, has_aux=True)(net)
        net, optimizer = self._optimizer.step(net, state.optimizer, gradients, clock)
        due = state.target_age + 1 >= settings.target_every
        target_net = jax.tree.map(partial(jnp.where, due), net, state.target)
        age = jnp.where(due, 0, state.target_age + 1)
        return State(Weights(net, normalizer), target_net, optimizer, age), None, metrics
