"""The feed-forward Q-network of DQN and PQN, and the ε-greedy policy that acts by it."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from snugrl.algorithms.base import Clock
from snugrl.algorithms.common.algorithm import BaseAlgorithm
from snugrl.algorithms.common.q_learning import (
    epsilon_greedy_probs,
    epsilon_schedule,
    explore,
    greedy_action,
    legal_values,
)
from snugrl.algorithms.common.settings import EpsilonGreedySettings
from snugrl.envs.step import Arrays, Step
from snugrl.networks.heads import ActionValueHead
from snugrl.networks.layers import Dense, FactorizedNoise
from snugrl.networks.normalizer import Normalizer
from snugrl.networks.torso import Torso

SettingsT = TypeVar("SettingsT", bound=EpsilonGreedySettings)
_NOISE_SAMPLES = 256


class QNetwork(NamedTuple):
    """A Q-network, whose last two layers may be noisy."""

    torso: Torso
    head: ActionValueHead
    noise: tuple[FactorizedNoise, ...] = ()

    def __call__(self, normalizer: Normalizer, obs: Arrays) -> Float[Array, "*batch actions"]:
        return self.head.values(self.outputs(normalizer, obs))

    def outputs(self, normalizer: Normalizer, obs: Arrays) -> Float[Array, "*batch actions atoms"]:
        return self.head.outputs(self.torso.embed(normalizer.observe(obs)))

    def last_layers(self) -> tuple[Dense, Dense]:
        return self.torso.layers[-1], self.head.output

    def with_noise(self, key: PRNGKeyArray, index: int) -> QNetwork:
        """The network with one sample of its noise, if it has any. Each `index` gives another sample."""
        if not self.noise:
            return self
        parts = enumerate(zip(self.noise, self.last_layers(), strict=True))
        layers = tuple(noise(layer, jax.random.fold_in(key, 2 * index + i)) for i, (noise, layer) in parts)
        net: QNetwork = eqx.tree_at(QNetwork.last_layers, self, layers)
        return net


class Weights(NamedTuple):
    """The online network with its normaliser."""

    net: QNetwork
    normalizer: Normalizer


class EpsilonGreedy(BaseAlgorithm[SettingsT]):
    """An algorithm that acts by a `QNetwork`, and what a trained policy may ask of it."""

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
        net, normalizer = weights
        if greedy:
            q = net(normalizer, step.obs)
        else:
            # Indices from 2**20 on hash counters that the draw for ε, from the same key, does not reach.
            q = net.with_noise(key, 2**20)(normalizer, step.obs)
            q = explore(q, epsilon_schedule(clock, self.settings), key, noise)
        return carry, {"discrete": net.head.unravel(greedy_action(q, net.head.joint_mask(step.legal)))}, {}

    def probabilities(self, weights: Weights, carry: tuple[()], step: Step) -> Float[Array, "batch mask"]:
        """For a noisy network, estimated from a fixed set of samples."""
        net, normalizer = weights

        def probs(key: PRNGKeyArray) -> Float[Array, "batch actions"]:
            q = net.with_noise(key, 0)(normalizer, step.obs)
            return epsilon_greedy_probs(q, net.head.joint_mask(step.legal), self.settings.epsilon_end)

        keys = jax.random.split(jax.random.key(0), _NOISE_SAMPLES if net.noise else 1)
        return net.head.marginals(jax.lax.map(probs, keys).mean(0))

    def q_values(self, weights: Weights, carry: tuple[()], step: Step) -> Float[Array, "batch actions"]:
        q = weights.normalizer.unscale(weights.net(weights.normalizer, step.obs))
        return legal_values(q, weights.net.head.joint_mask(step.legal))
