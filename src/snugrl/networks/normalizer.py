"""Running normalisation of observations and rewards. It is part of a policy's weights, and takes no gradient."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays
from snugrl.networks.encoders import pixel_range
from snugrl.networks.spikes import SpikeFilter

CLIP = 10.0
SPIKE_REWARD = 100.0
"""What a spike counts as, once rewards are scaled. It keeps its sign, in case it is meant."""
_PLAIN_EPSILON, _EPSILON = 1e-8, 1e-20
_RESOLUTION = 1e-6  # Of a float32 mean. A smaller deviation is its rounding.
_MAX_VALUE = 1e15  # Sums of squares must stay within float32.


class Moments(NamedTuple):
    """A running mean and variance, which leave out spikes if they have a filter."""

    count: Float[Array, "..."]  # type: ignore[assignment]
    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]
    spikes: SpikeFilter | None = None

    @classmethod
    def empty(cls, shape: tuple[int, ...] = (), *, robust: bool = False, is_reward: bool = False) -> Moments:
        """Moments that leave values unchanged, and that the first batch replaces."""
        spikes = SpikeFilter.empty(shape, is_reward=is_reward) if robust else None
        return cls(jnp.zeros(shape if robust else ()), jnp.zeros(shape), jnp.ones(shape), spikes)

    def update(self, x: Shaped[Array, "..."], counted: Bool[Array, "*batch"], weight: Any = 1.0) -> Moments:
        """Merges in the `counted` values of a batch, except spikes."""
        x = x.astype(jnp.float32)
        screened = self.screen(x, counted, weight)
        return screened.merge(x, jnp.expand_dims(counted, range(counted.ndim, x.ndim)) & ~screened.rejects(x))

    def screen(self, x: Float[Array, "..."], counted: Bool[Array, "*batch"], weight: Any = 1.0) -> Moments:
        """Updates only the spike filter. Moments that turn out to hold a spike start again."""
        if self.spikes is None:
            return self
        spikes, stale = self.spikes.update(x.reshape(-1, *self.mean.shape), jnp.ravel(counted * weight))
        return self._replace(count=jnp.where(stale, 0.0, self.count), spikes=spikes)

    def rejects(self, x: Float[Array, "..."]) -> Bool[Array, "..."]:
        return jnp.zeros((1,) * x.ndim, bool) if self.spikes is None else self.spikes.rejects(x)

    def merge(self, x: Float[Array, "..."], counted: Bool[Array, "..."]) -> Moments:
        """The parallel update of Chan et al. 1979. `counted` has the rank of `x`."""
        axes = tuple(range(x.ndim - self.mean.ndim))
        x, weight = jnp.clip(x, -_MAX_VALUE, _MAX_VALUE), counted.astype(jnp.float32)
        added = weight.sum(axes).reshape(self.count.shape)
        mean = (weight * x).sum(axes) / jnp.maximum(added, 1)
        variance = (weight * (x - jnp.expand_dims(mean, axes)) ** 2).sum(axes) / jnp.maximum(added, 1)
        fraction, shift = added / jnp.maximum(self.count + added, 1), mean - self.mean
        merged = (1 - fraction) * self.variance + fraction * variance + fraction * (1 - fraction) * shift**2
        # Where the batch replaces the mean, adding the shift to a huge one would round it away.
        mean = jnp.where(fraction == 1, mean, self.mean + fraction * shift)
        return self._replace(count=self.count + added, mean=mean, variance=merged)

    def standardize(self, x: Shaped[Array, "..."]) -> Float[Array, "..."]:
        floor = _PLAIN_EPSILON if self.spikes is None else _EPSILON + (_RESOLUTION * self.mean) ** 2
        mean, deviation = (jnp.broadcast_to(each, x.shape) for each in (self.mean, jnp.sqrt(self.variance + floor)))
        # A leaf that never changes reads as 1, since at 0 no ReLU would pass a gradient.
        offset = 0.0 if self.spikes is None else jnp.where((self.variance - floor).max() > 0, 0.0, 1.0)
        return jnp.clip((x - mean) / deviation + offset, -CLIP, CLIP)

    def root_mean_square(self) -> Float[Array, "..."]:
        return jnp.sqrt(self.variance + self.mean**2 + (_PLAIN_EPSILON if self.spikes is None else _EPSILON))


class Peaks(NamedTuple):
    """A running maximum: divides each element by the largest magnitude that it has had, except for spikes.

    So the sparse 0s and 1s of a card game stay as they are. Standardised, the rare ones would swamp the rest.
    """

    spikes: SpikeFilter

    def update(self, x: Shaped[Array, "..."], counted: Bool[Array, "*batch"], weight: Any = 1.0) -> Peaks:
        rows = x.astype(jnp.float32).reshape(-1, *self.spikes.admitted.shape)
        return Peaks(self.spikes.update(rows, jnp.ravel(counted * weight))[0])

    def standardize(self, x: Shaped[Array, "..."]) -> Float[Array, "..."]:
        peak = jnp.where(self.spikes.admitted > 0, self.spikes.admitted, 1.0)
        return jnp.clip(x / jnp.broadcast_to(peak, x.shape), -CLIP, CLIP)


class Normalizer(NamedTuple):
    """Running statistics that normalise observations and scale rewards. It is immutable: updates return a new one."""

    obs: dict[str, Moments | Peaks]
    returns: Moments | None

    @classmethod
    def build(cls, spec: Spec, *, obs: bool, reward: bool) -> Normalizer:
        """A normaliser that has seen no data.

        Args:
            spec: The env's spaces.
            obs: Whether to normalise Box observations other than pixels.
            reward: Whether to scale rewards.
        """
        boxes = {name: leaf for name, leaf in spec.obs.items() if obs and leaf.kind == "Box"}
        robust = spec.normalizer != "plain"
        moments: dict[str, Moments | Peaks] = {
            name: Peaks(SpikeFilter.empty(leaf.shape, is_reward=False))
            if spec.normalizer == "peak"
            else Moments.empty(leaf.shape, robust=robust)
            for name, leaf in boxes.items()
            if not pixel_range(leaf, spec)
        }
        return cls(moments, Moments.empty(robust=robust, is_reward=True) if reward else None)

    def observe(self, obs: Arrays) -> Arrays:
        """Returns the observations normalised.

        Args:
            obs: A batch of any shape, by leaf.
        """
        return {name: self.obs[name].standardize(x) if name in self.obs else x for name, x in obs.items()}

    def including_obs(self, obs: Arrays, counted: Bool[Array, "*batch"], weight: Any = 1.0) -> Normalizer:
        """Returns the normaliser updated with a batch of observations.

        Args:
            obs: The raw observations, by leaf.
            counted: Which of them to include.
            weight: How many env steps each stands for. With a replay buffer give 1 over the times that each is sampled,
                or one spike would pass for many.
        """
        return self._replace(obs={name: each.update(obs[name], counted, weight) for name, each in self.obs.items()})

    def including_returns(
        self, returns: Float[Array, "*batch"], counted: Bool[Array, "*batch"], weight: Any = 1.0
    ) -> Normalizer:
        """Returns the normaliser updated with a batch of returns.

        Args:
            returns: Raw rewards, or discounted sums of them.
            counted: Which of them to include.
            weight: As in `including_obs`.
        """
        return self._replace(returns=self.returns and self.returns.update(returns, counted, weight))

    def scale(self, reward: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Divides by the root mean square of the returns, which unlike their deviation is not 0 for steady rewards.

        Args:
            reward: Raw rewards of any shape.
        """
        if self.returns is None:
            return reward
        scaled = reward / self.returns.root_mean_square()
        return jnp.where(self.returns.rejects(reward), jnp.clip(scaled, -SPIKE_REWARD, SPIKE_REWARD), scaled)

    def unscale(self, value: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Undoes `scale`.

        Args:
            value: Values that were learned from scaled rewards.
        """
        return value * self.returns.root_mean_square() if self.returns else value

    def in_env_units(self, value: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Undoes `scale`, for the metrics. Under `net.normalizer=plain` values stay scaled.

        Args:
            value: Values that were learned from scaled rewards.
        """
        return self.unscale(value) if self.returns and self.returns.spikes else value
