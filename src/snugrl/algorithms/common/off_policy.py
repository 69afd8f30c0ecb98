"""What the off-policy algorithms share: their use of the replay buffer, and n-step transitions."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from snugrl.algorithms.base import Batch, Replay
from snugrl.algorithms.common.algorithm import BaseAlgorithm
from snugrl.algorithms.common.returns import Outcomes, masked_mean, n_step_return, starts_transition
from snugrl.config.algorithms import OffPolicySettings
from snugrl.envs.step import Arrays
from snugrl.networks.normalizer import Normalizer

SettingsT = TypeVar("SettingsT", bound=OffPolicySettings)


class Transitions(NamedTuple):
    """A minibatch of n-step transitions."""

    obs: Arrays
    action: Arrays
    reward: Float[Array, " batch"]
    """The discounted sum of n rewards, clipped and scaled."""
    discount: Float[Array, " batch"]
    """Of the bootstrap value: γ to the power n, or 0 after a termination."""
    next_obs: Arrays
    next_legal: Bool[Array, "batch mask"] | None
    valid: Bool[Array, " batch"]
    """False for a sample that starts on an episode's final row."""
    weight: Float[Array, " batch"] | None
    """The importance-sampling weights of prioritized replay."""

    def mean(self, x: Float[Array, " batch"]) -> Float[Array, ""]:
        return masked_mean(x, self.valid)

    def weighted_mean(self, x: Float[Array, " batch"]) -> Float[Array, ""]:
        return self.mean(x if self.weight is None else x * self.weight)

    def priorities(self, td_error: Float[Array, " batch"]) -> Float[Array, " batch"]:
        return jnp.where(self.valid, jnp.abs(td_error), 0.0)

    def normalize_obs(self, normalizer: Normalizer) -> Transitions:
        return self._replace(obs=normalizer.observe(self.obs), next_obs=normalizer.observe(self.next_obs))


class OffPolicyAlgorithm(BaseAlgorithm[SettingsT]):
    """An algorithm that samples from a replay buffer as its settings say."""

    @property
    def data(self) -> Replay:
        return Replay.of(self.settings)

    def describe(self) -> str:
        s = self.settings
        if s.abilities.offline:
            return f"{self.describe_batch()}, and each step is one update"
        return f"{self.describe_batch()}, {s.updates_per_step:g} per row after {s.learning_starts:,} rows"

    def describe_batch(self) -> str:
        return f"{self.settings.batch_size:,} transitions a batch"

    def steps_per_sample(self, batch: Batch, rows: int = 1) -> Float[Array, "..."]:
        """How many env steps one sampled row stands for, as [1, batch], if `rows` of each window are used."""
        s = self.settings
        weight = jnp.ones(batch.rows.step.last.shape[1]) if batch.weight is None else batch.weight
        return weight[None] / (s.batch_size * s.updates_per_step * s.n_step * rows)

    def transitions(self, windows: Batch, normalizer: Normalizer) -> tuple[Transitions, Normalizer]:
        """The sampled windows as n-step transitions, and the normaliser updated with them."""
        s, step = self.settings, windows.rows.step
        valid = starts_transition(step.last[0])
        obs, action = jax.tree.map(lambda x: x[0], (step.obs, windows.rows.action))
        reward, discount, row = jax.vmap(partial(n_step_return, gamma=s.gamma), 1)(Outcomes.of(step, s.clip_reward))
        steps = self.steps_per_sample(windows)[0]
        normalizer = normalizer.including_obs(obs, valid, steps).including_returns(reward, valid, steps)
        end = jax.tree.map(lambda x: x[1] if s.n_step == 1 else x[row, jnp.arange(len(row))], step)
        reward = normalizer.scale(reward)
        return Transitions(obs, action, reward, discount, end.obs, end.legal, valid, windows.weight), normalizer
