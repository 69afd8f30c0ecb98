"""Dense and convolutional layers."""

from __future__ import annotations

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

HIDDEN_GAIN = math.sqrt(2)


def initial_weight(key: PRNGKeyArray, inputs: int, outputs: int, gain: float) -> Float[Array, "inputs outputs"]:
    """Entries as large as those of an orthogonal matrix times `gain`, with no QR to load, compile or round."""
    bound = gain * math.sqrt(3 / max(inputs, outputs))
    return jax.random.uniform(key, (inputs, outputs), minval=-bound, maxval=bound)


class Dense(eqx.Module):
    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, key: PRNGKeyArray, gain: float = HIDDEN_GAIN) -> None:
        self.weight = initial_weight(key, inputs, outputs, gain)
        self.bias = jnp.zeros(outputs)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = x.reshape(-1, x.shape[-1]) @ self.weight + self.bias[None]
        return y.reshape(*x.shape[:-1], -1)


class Conv(eqx.Module):
    """A convolution without padding, whose kernel is a multiple of its stride."""

    weight: Float[Array, "kernel kernel inputs outputs"]
    bias: Float[Array, " outputs"]
    stride: int = eqx.field(static=True)

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, key: PRNGKeyArray) -> None:
        weight = initial_weight(key, kernel * kernel * inputs, outputs, HIDDEN_GAIN)
        self.weight = weight.reshape(kernel, kernel, inputs, outputs)
        self.bias = jnp.zeros(outputs)
        self.stride = stride

    def __call__(self, x: Float[Array, "batch height width inputs"]) -> Float[Array, "batch rows columns outputs"]:
        # XLA's CPU convolution is about ten times slower inside a loop than the same sums as one matmul.
        y = self.as_matmul(x) if jax.default_backend() == "cpu" else self.native(x)
        return y + self.bias[None, None, None]

    def native(self, x: Float[Array, "batch height width inputs"]) -> Float[Array, "batch rows columns outputs"]:
        strides, layout = (self.stride, self.stride), ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, self.weight, strides, "VALID", dimension_numbers=layout)

    def as_matmul(self, x: Float[Array, "batch height width inputs"]) -> Float[Array, "batch rows columns outputs"]:
        """Space-to-depth makes the stride 1; the patches are then a few shifted slices."""
        kernel, _, inputs, outputs = self.weight.shape
        batch, height, width, _ = x.shape
        stride, span = self.stride, kernel // self.stride
        down, across = height // stride, width // stride
        x = x[:, : down * stride, : across * stride].reshape(batch, down, stride, across, stride, inputs)
        x = x.transpose(0, 1, 3, 2, 4, 5).reshape(batch, down, across, -1)
        rows, columns = down - span + 1, across - span + 1
        patches = jnp.concatenate([x[:, i : i + rows, j : j + columns] for i in range(span) for j in range(span)], -1)
        weight = self.weight.reshape(span, stride, span, stride, inputs, outputs).transpose(0, 2, 1, 3, 4, 5)
        y = patches.reshape(batch * rows * columns, -1) @ weight.reshape(-1, outputs)
        return y.reshape(batch, rows, columns, outputs)
