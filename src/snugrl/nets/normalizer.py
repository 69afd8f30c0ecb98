"""Running moments of observations and returns. They are part of a policy's weights, and take no gradient."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays
from snugrl.nets.encoders import fixed_range

CLIP = 10.0
_EPSILON = 1e-8


class Moments(NamedTuple):
    count: Float[Array, ""]  # type: ignore[assignment]
    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> Moments:
        """Moments that leave values as they are, and that the first batch replaces."""
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    def including(self, x: Shaped[Array, "..."], counted: Bool[Array, "*batch"]) -> Moments:
        """Merges in the `counted` values of a batch (Chan et al. 1979)."""
        x = x.reshape(-1, *self.mean.shape).astype(jnp.float32)
        weight = counted.reshape(-1, *(1,) * self.mean.ndim).astype(jnp.float32)
        added = weight.sum()
        mean = (weight * x).sum(0) / jnp.maximum(added, 1)
        variance = (weight * (x - mean[None]) ** 2).sum(0) / jnp.maximum(added, 1)
        share, shift = added / jnp.maximum(self.count + added, 1), mean - self.mean
        merged = (1 - share) * self.variance + share * variance + share * (1 - share) * shift**2
        return Moments(self.count + added, self.mean + share * shift, merged)

    def standardize(self, x: Shaped[Array, "..."]) -> Float[Array, "..."]:
        mean, variance = (jnp.broadcast_to(moment, x.shape) for moment in (self.mean, self.variance))
        return jnp.clip((x - mean) / jnp.sqrt(variance + _EPSILON), -CLIP, CLIP)


class Normalizer(NamedTuple):
    obs: dict[str, Moments]
    returns: Moments | None

    @classmethod
    def build(cls, spec: Spec, *, obs: bool, reward: bool) -> Normalizer:
        leaves = {name: leaf for name, leaf in spec.obs.items() if obs and leaf.kind == "Box" and not fixed_range(leaf)}
        moments = {name: Moments.empty(leaf.shape) for name, leaf in leaves.items()}
        return cls(moments, Moments.empty() if reward else None)

    def observe(self, obs: Arrays) -> Arrays:
        return {name: self.obs[name].standardize(x) if name in self.obs else x for name, x in obs.items()}

    def including_obs(self, obs: Arrays, counted: Bool[Array, "*batch"]) -> Normalizer:
        return self._replace(obs={name: moments.including(obs[name], counted) for name, moments in self.obs.items()})

    def including_returns(self, returns: Float[Array, "*batch"], counted: Bool[Array, "*batch"]) -> Normalizer:
        return self._replace(returns=self.returns and self.returns.including(returns, counted))

    def scale(self, reward: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Divides by the root mean square of the returns, which unlike their spread is not 0 for steady rewards."""
        if self.returns is None:
            return reward
        return reward / jnp.sqrt(self.returns.variance + self.returns.mean**2 + _EPSILON)
