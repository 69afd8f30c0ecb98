"""The networks of the actor-critic algorithms."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from snugrl.config.algorithms import NetSettings
from snugrl.envs.spec import Spec, image_layout
from snugrl.envs.step import Arrays, Step
from snugrl.networks.distributions import Distribution
from snugrl.networks.heads import PolicyHead
from snugrl.networks.layers import Dense
from snugrl.networks.normalizer import Normalizer
from snugrl.networks.torso import Torso, hidden_state_size

Carry = tuple[Array, ...]


def initial_carry(net: NetSettings, batch: int) -> Carry:
    """The hidden states of the actor and the critic. With a shared torso the second stays zero."""
    return tuple(jnp.zeros((batch, size)) for size in map(hidden_state_size, (net, net.for_critic())) if size)


class ActorCritic(eqx.Module):
    """A policy and a state-value function, on a shared torso or on one each."""

    torsos: list[Torso]
    policy: PolicyHead
    value: Dense

    def __init__(
        self, spec: Spec, net: NetSettings, key: PRNGKeyArray, actor_spec: Spec | None = None, log_std: float = 0.0
    ) -> None:
        """`actor_spec` is what the actor observes, if that is less than a centralised critic does."""
        has_images = net.cnn and any(map(image_layout, spec.obs.values()))
        can_share = actor_spec is None and not net.critic_hidden and net._hidden_leaves == net._hidden_from_critic
        shared = can_share and (has_images if net.shared is None else net.shared)
        policy_key, value_key, *keys = jax.random.split(key, 3 if shared else 4)
        self.torsos = list(map(Torso, (actor_spec or spec, spec), (net, net.for_critic()), keys))
        self.policy = PolicyHead(net.hidden[-1], spec.actions, policy_key, log_std)
        # Values start at 0. Until the first reward, random ones would be the only advantages, and steer the policy.
        self.value = Dense(net.for_critic().hidden[-1], 1, value_key, 0.0)

    def learning_rates(self, actor: Any, critic: Any) -> Any:
        """A rate for each leaf, or None if the critic has none of its own. A shared torso takes the actor's."""
        if critic is None:
            return None
        rates = jax.tree.map(lambda _: actor, self)
        return eqx.tree_at(lambda net: jax.tree.leaves((net.torsos[1:], net.value)), rates, replace_fn=lambda _: critic)

    def __call__(
        self, normalizer: Normalizer, carry: Carry, step: Step
    ) -> tuple[Carry, Distribution, Float[Array, "time batch"]]:
        """Over rows of [time, batch]: the hidden states after each, the policy and the value."""
        obs = normalizer.observe(step.obs)
        features = [torso.embed(obs) for torso in self.torsos]
        carries = [jnp.broadcast_to(hidden, (len(step.first), *hidden.shape)) for hidden in carry]
        for index, torso in enumerate(self.torsos if carry else ()):
            carries[index], features[index] = torso.remember(carry[index], features[index], step.first)
        return tuple(carries), self.policy(features[0], step.legal), self.value(features[-1])[..., 0]


class Actor(eqx.Module):
    """The policy network of DDPG, TD3 and SAC, before any squashing."""

    torso: Torso
    output: Dense

    def __init__(self, spec: Spec, net: NetSettings, outputs: int, key: PRNGKeyArray) -> None:
        torso_key, output_key = jax.random.split(key)
        self.torso, self.output = Torso(spec, net, torso_key), Dense(net.hidden[-1], outputs, output_key, 0.01)

    def __call__(self, obs: Arrays) -> Float[Array, "batch outputs"]:
        return self.output(self.torso.embed(obs))


class Critics(eqx.Module):
    """An ensemble of Q-networks for continuous actions. Each gives a value, or several quantiles of the return."""

    torsos: list[Torso]
    outputs: list[Dense]

    def __init__(self, spec: Spec, net: NetSettings, count: int, key: PRNGKeyArray, quantiles: int = 1) -> None:
        net, (torso_keys, output_keys) = net.for_critic(), jax.random.split(key, (2, count))
        self.torsos = [Torso(spec, net, each, beside=spec.actions.continuous) for each in torso_keys]
        self.outputs = [Dense(net.hidden[-1], quantiles, each, 1.0) for each in output_keys]

    def __call__(self, obs: Arrays, action: Float[Array, "batch dimensions"]) -> Float[Array, "critics batch"]:
        return self.quantiles(obs, action).mean(-1)

    def quantiles(self, obs: Arrays, action: Float[Array, "batch dimensions"]) -> Float[Array, "critics batch _"]:
        parts = zip(self.torsos, self.outputs, strict=True)
        return jnp.stack([output(torso.embed(obs, action)) for torso, output in parts])

    def first(self) -> Critics:
        critics: Critics = eqx.tree_at(
            lambda each: (each.torsos, each.outputs), self, (self.torsos[:1], self.outputs[:1])
        )
        return critics
