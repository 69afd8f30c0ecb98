"""SHAQ's mixer (Wang et al. 2022) in Flax, as a mixer of your own.

snugrl train shaq smax/2s3z algo.mixer=examples/own_mixer.py:Shapley
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

from snugrl import extend


class Shapley(nn.Module):
    settings: extend.AlgoSettings

    @nn.compact
    def __call__(self, mix: extend.Mix):
        (embedding, width), agents = self.settings.mixer_hidden, len(mix.values)

        dense = partial(nn.Dense, kernel_init=nn.initializers.normal(1e-4))

        def generated(size, hidden=width):
            return dense(size)(nn.relu(dense(hidden)(mix.state)))

        # The state's weights are made once, and serve every ordering and agent.
        first, second = jnp.abs(generated(2 * embedding)).reshape(2, embedding), jnp.abs(generated(embedding))
        first_bias, second_bias = dense(embedding)(mix.state), generated(1, embedding)[0]

        places = jax.random.uniform(mix.key, (self.settings.orderings, agents))
        ahead = (places[:, None, :] < places[:, :, None]) & mix.alive[None, None]
        coalition = (ahead * mix.values[None, None]).sum(-1) / jnp.maximum(ahead.sum(-1), 1)
        pairs = jnp.stack([coalition, jnp.broadcast_to(mix.values, coalition.shape)], -1)
        alpha = 1 + jnp.abs(nn.elu(pairs @ first + first_bias[None, None]) @ second + second_bias).mean(0)
        return (jnp.where(mix.greedy, 1.0, alpha) * mix.values).sum()
