"""The torso of every network: encoders, hidden layers, and a recurrent cell if there is one."""

from __future__ import annotations

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from snugrl.config.algorithms import NetSettings
from snugrl.envs.spec import Spec
from snugrl.envs.step import Arrays
from snugrl.networks.encoders import CUSTOM, Encoder, build_encoders
from snugrl.networks.layers import Dense, LayerNorm

# By their definitions, which export to ONNX as they are. GELU is the exact one.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda x: jnp.tanh(x),
    "relu": lambda x: jax.nn.relu(x),
    "elu": lambda x: jnp.where(x > 0, x, jnp.exp(jnp.minimum(x, 0)) - 1),
    "silu": lambda x: x * jax.nn.sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
}


class GRU(eqx.Module):
    """A GRU cell (Cho et al. 2014), with the reset gate applied after the matmul."""

    from_input: Dense
    from_memory: Dense

    def __init__(self, width: int, key: PRNGKeyArray) -> None:
        self.from_input, self.from_memory = (Dense(width, 3 * width, k, 1.0) for k in jax.random.split(key))

    def __call__(self, h: Float[Array, "batch width"], gates: list[Float[Array, "batch width"]]) -> tuple[Array, Array]:
        """The next hidden state and the output, given `from_input` of the input, split by gate."""
        r_x, z_x, n_x = gates
        r_h, z_h, n_h = jnp.split(self.from_memory(h), 3, -1)
        z = jax.nn.sigmoid(z_x + z_h)
        h = z * h + (1 - z) * jnp.tanh(n_x + jax.nn.sigmoid(r_x + r_h) * n_h)
        return h, h


class LSTM(eqx.Module):
    """An LSTM cell (Hochreiter and Schmidhuber 1997) with a forget bias of 1. Its hidden state holds h, then c."""

    from_input: Dense
    from_memory: Dense

    def __init__(self, width: int, key: PRNGKeyArray) -> None:
        self.from_input, self.from_memory = (Dense(width, 4 * width, k, 1.0) for k in jax.random.split(key))

    def __call__(self, hc: Float[Array, "batch both"], gates: list[Float[Array, "batch width"]]) -> tuple[Array, Array]:
        h, c = jnp.split(hc, 2, -1)
        i, f, g, o = map(jnp.add, gates, jnp.split(self.from_memory(h), 4, -1))
        c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return jnp.concatenate([h, c], -1), h


def hidden_state_size(net: NetSettings) -> int:
    """The width of one torso's hidden state."""
    return {"none": 0, "gru": 1, "lstm": 2}[net.recurrent] * net.hidden[-1]


class Torso(eqx.Module):
    """A feature extractor: an encoder for each leaf of the observation, hidden layers and an optional recurrent cell.

    Args:
        spec: The env's spaces.
        net: The architecture.
        key: A random key for the initial weights.
        beside: The number of extra inputs, such as an action, that join the encoded observation.
    """

    encoders: dict[str, Encoder]
    layers: list[Dense]
    cell: GRU | LSTM | None
    activation: str = eqx.field(static=True)
    norms: list[LayerNorm] | None

    def __init__(self, spec: Spec, net: NetSettings, key: PRNGKeyArray, beside: int = 0) -> None:
        encoder_key, cell_key, *keys = jax.random.split(key, len(net.hidden) + 2)
        self.encoders = build_encoders(spec, net, encoder_key)
        inputs = (sum(encoder.features for encoder in self.encoders.values()) + beside, *net.hidden[:-1])
        self.layers = [Dense(*layer) for layer in zip(inputs, net.hidden, keys, strict=True)]
        cell = {"none": None, "gru": GRU, "lstm": LSTM}[net.recurrent]
        self.cell = cell and cell(net.hidden[-1], cell_key)
        self.activation = net.activation
        self.norms = list(map(LayerNorm, net.hidden)) if net.layer_norm else None

    def embed(self, obs: Arrays, *beside: Float[Array, "*batch _"]) -> Float[Array, "*batch width"]:
        """Applies the feed-forward part to a batch of any shape, and returns features as wide as the last hidden layer.

        Args:
            obs: The observations, by leaf.
            *beside: The extra inputs.
        """
        inputs: Arrays = {**obs, CUSTOM: obs}
        x = jnp.concatenate([*(self.encoders[name](inputs[name]) for name in sorted(self.encoders)), *beside], -1)
        for index, layer in enumerate(self.layers):
            x = ACTIVATIONS[self.activation](self.norms[index](layer(x)) if self.norms else layer(x))
        return x

    def remember(
        self,
        memory: Float[Array, "batch memory"],
        x: Float[Array, "time batch width"],
        first: Bool[Array, "time batch"],
    ) -> tuple[Float[Array, "time batch memory"], Float[Array, "time batch width"]]:
        """Unrolls the recurrent cell over time.

        Args:
            memory: The hidden state before the first step.
            x: The features from `embed`.
            first: Where an episode starts, and so where the hidden state is reset.

        Returns:
            The hidden state after each step, and the cell's outputs.
        """
        cell = self.cell
        assert cell is not None

        def one_step(hidden: Array, inputs: tuple[list[Array], Array]) -> tuple[Array, tuple[Array, Array]]:
            gates, first = inputs
            hidden, output = cell(jnp.where(first[:, None], 0.0, hidden), gates)
            return hidden, (hidden, output)

        # Recomputing the gates for the gradient is quicker than storing them, and smaller.
        step = jax.checkpoint(one_step, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)
        # Split inside the loop, a GRU's step is not vectorised on the CPU, and takes twice as long.
        gates = cell.from_input(x)
        states, outputs = jax.lax.scan(step, memory, (jnp.split(gates, gates.shape[-1] // x.shape[-1], -1), first))[1]
        return states, outputs
