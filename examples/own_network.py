"""An encoder of your own for the env in own_env.py, once in Equinox and once in Flax.

snugrl train ppo examples/own_env.py:Reach net.encoder=examples/own_network.py:InEquinox
"""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp


def brightest_spots(image):
    """Where each channel of an image has its weight, from -1 to 1."""
    weights = jax.nn.softmax(image / 16.0, (0, 1))
    places = jnp.linspace(-1, 1, len(image))
    return jnp.concatenate([places @ weights.sum(1), places @ weights.sum(0)])


class InEquinox(eqx.Module):
    mlp: eqx.nn.MLP

    def __init__(self, obs, key):
        self.mlp = eqx.nn.MLP(2 * obs["camera"].shape[-1] + len(obs["speed"]), 32, 32, 1, key=key)

    def __call__(self, obs):
        return self.mlp(jnp.concatenate([brightest_spots(obs["camera"]), obs["speed"]]))


class InFlax(nn.Module):
    @nn.compact
    def __call__(self, obs):
        x = jnp.concatenate([brightest_spots(obs["camera"]), obs["speed"]])
        return nn.Dense(32)(nn.relu(nn.Dense(32)(x)))
