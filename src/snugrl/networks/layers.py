"""Dense and convolutional layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Shaped, UInt8

from snugrl.learners import on_rows, several_learners
from snugrl.networks.matmul import for_cpu, in_bfloat16, matmul

HIDDEN_GAIN = math.sqrt(2)
_LEAST_DRAWS = 4096
"""Small layers share a shape to draw in, since JAX lowers its generator anew for each. The values are the same."""


def initial_weight(key: PRNGKeyArray, inputs: int, outputs: int, gain: float) -> Float[Array, "inputs outputs"]:
    """Entries as large as those of an orthogonal matrix times `gain`, with no QR to load, compile or round."""
    bound, size = gain * math.sqrt(3 / max(inputs, outputs)), inputs * outputs
    draws = jax.random.uniform(key, (max(size, _LEAST_DRAWS),), minval=-bound, maxval=bound)
    return draws[:size].reshape(inputs, outputs)


class Dense(eqx.Module):
    """A fully connected layer, with no activation. Call it on a batch of any shape.

    Args:
        inputs: The width of its input.
        outputs: The width of its output.
        key: A random key for the initial weights.
        gain: The scale of the initial weights, as in orthogonal initialisation.
    """

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, key: PRNGKeyArray, gain: float = HIDDEN_GAIN) -> None:
        self.weight = initial_weight(key, inputs, outputs, gain)
        self.bias = jnp.zeros(outputs)

    def __call__(self, x: Shaped[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        # A batch that is split among learners keeps its axes, which spares it a transpose.
        y = matmul(x if several_learners() else x.reshape(-1, x.shape[-1]), self.weight)
        return (y + jnp.expand_dims(self.bias, range(y.ndim - 1))).reshape(*x.shape[:-1], -1)


class LayerNorm(eqx.Module):
    """Layer normalisation (Ba et al. 2016) over the last axis, with a learned scale and offset."""

    scale: Float[Array, " width"]
    offset: Float[Array, " width"]

    def __init__(self, width: int) -> None:
        self.scale, self.offset = jnp.ones(width), jnp.zeros(width)

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        def normalize(rows: Array) -> Array:
            centred = rows - rows.mean(-1, keepdims=True)
            normal = centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
            return normal * self.scale[None] + self.offset[None]

        return on_rows(normalize, x, x.ndim - 1)


class FactorizedNoise(eqx.Module):
    """The learned scales of a noisy layer's factorised Gaussian noise (Fortunato et al. 2018)."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, layer: Dense) -> None:
        scale = 0.5 / math.sqrt(len(layer.weight))
        self.weight, self.bias = jnp.full_like(layer.weight, scale), jnp.full_like(layer.bias, scale)

    def __call__(self, layer: Dense, key: PRNGKeyArray) -> Dense:
        """The layer with one sample of the noise added."""
        normal = jax.random.normal(key, (sum(self.weight.shape),))
        inputs, outputs = jnp.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), [len(self.weight)])
        noisy = layer.weight + self.weight * jnp.outer(inputs, outputs), layer.bias + self.bias * outputs
        result: Dense = eqx.tree_at(lambda dense: (dense.weight, dense.bias), layer, noisy)
        return result


class Conv(eqx.Module):
    """A 2D convolution without padding. Call it on a batch of [batch, height, width, inputs].

    Args:
        inputs: The number of input channels.
        outputs: The number of output channels.
        kernel: The side of the kernel, which must be a multiple of `stride`.
        stride: The stride along both axes.
        key: A random key for the initial weights.
    """

    weight: Float[Array, "kernel kernel inputs outputs"]
    bias: Float[Array, " outputs"]
    stride: int = eqx.field(static=True)

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, key: PRNGKeyArray) -> None:
        weight = initial_weight(key, kernel * kernel * inputs, outputs, HIDDEN_GAIN)
        self.weight = weight.reshape(kernel, kernel, inputs, outputs)
        self.bias = jnp.zeros(outputs)
        self.stride = stride

    def __call__(self, x: Float[Array, "batch height width inputs"]) -> Float[Array, "batch rows columns outputs"]:
        # Inside a loop, XLA's CPU convolution is about ten times slower than a matmul.
        y = self._as_matmul(x) if for_cpu() else self._native(x)
        return y + self.bias[None, None, None]

    def _on_planes(
        self, planes: UInt8[Array, "batch inputs height width"], scaled: Callable[[Array], Array]
    ) -> Float[Array, "batch rows columns outputs"]:
        """The same as a call on the `scaled` planes with their channels last, for a stride of 4.

        Space-to-depth then moves four pixels as one word, which on a CPU is six times as fast.
        """
        (kernel, _, inputs, outputs), (batch, _, height, width) = self.weight.shape, planes.shape
        span, down, across = kernel // 4, height // 4, width // 4
        pixels = planes[..., : 4 * down, : 4 * across].reshape(batch, inputs, down, 4, across, 4)
        words = jax.lax.bitcast_convert_type(pixels, jnp.uint32).transpose(0, 2, 4, 1, 3).reshape(-1, 4 * inputs)
        x = scaled(jax.lax.bitcast_convert_type(words, jnp.uint8).reshape(batch, down, across, -1))
        weight = self.weight.reshape(span, 4, span, 4, inputs, outputs).transpose(0, 2, 4, 1, 3, 5)
        return _convolve(x, weight.reshape(span, span, -1, outputs)) + self.bias[None, None, None]

    def _native(self, x: Float[Array, "batch height width inputs"]) -> Float[Array, "batch rows columns outputs"]:
        strides, layout = (self.stride, self.stride), ("NHWC", "HWIO", "NHWC")
        x, weight = (each.astype(jnp.bfloat16 if in_bfloat16() else jnp.float32) for each in (x, self.weight))
        return jax.lax.conv_general_dilated(x, weight, strides, "VALID", dimension_numbers=layout).astype(jnp.float32)

    def _as_matmul(self, x: Float[Array, "batch height width inputs"]) -> Float[Array, "batch rows columns outputs"]:
        """Space-to-depth makes the stride 1."""
        kernel, _, inputs, outputs = self.weight.shape
        batch, height, width, _ = x.shape
        stride, span = self.stride, kernel // self.stride
        down, across = height // stride, width // stride
        # Fused with what follows, the layer before would be computed a number at a time, or once for each patch.
        x = jax.lax.optimization_barrier(x)
        x = x[:, : down * stride, : across * stride].reshape(batch, down, stride, across, stride, inputs)
        x = x.transpose(0, 1, 3, 2, 4, 5).reshape(batch, down, across, -1)
        weight = self.weight.reshape(span, stride, span, stride, inputs, outputs).transpose(0, 2, 1, 3, 4, 5)
        return _convolve(x, weight.reshape(span, span, -1, outputs))


def _convolve(x: Array, weight: Array) -> Array:
    """A convolution with a stride of 1, in the form that moves fewer bytes: a CPU is bound by memory."""
    span, _, inputs, outputs = weight.shape
    rows, columns = x.shape[1] - span + 1, x.shape[2] - span + 1
    if rows * columns * inputs > x.shape[1] * x.shape[2] * outputs:
        return _by_shifts(x, weight)
    patches = jnp.concatenate([x[:, i : i + rows, j : j + columns] for i in range(span) for j in range(span)], -1)
    y = matmul(patches.reshape(-1, span * span * inputs), weight.reshape(-1, outputs))
    return y.reshape(-1, rows, columns, outputs)


@jax.custom_vjp
def _by_shifts(x: Array, weight: Array) -> Array:
    """One matmul for every place of the kernel, then a sum of shifted slices."""
    span, _, inputs, outputs = weight.shape
    rows, columns = x.shape[1] - span + 1, x.shape[2] - span + 1
    y = matmul(x.reshape(-1, inputs), weight.transpose(2, 0, 1, 3).reshape(inputs, -1))
    y = y.reshape(*x.shape[:3], span, span, outputs)
    return reduce(jnp.add, (y[:, i : i + rows, j : j + columns, i, j] for i in range(span) for j in range(span)))


def _by_shifts_backward(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """Lays the shifted gradients side by side. Left to itself, JAX pads each to the full width and adds them up."""
    x, weight = residuals
    (span, _, inputs, outputs), (_, height, width, _) = weight.shape, x.shape
    padded = jnp.pad(gradient, ((0, 0), (span - 1, span - 1), (span - 1, span - 1), (0, 0)))
    shifts = range(span - 1, -1, -1)
    shifted = jnp.concatenate([padded[:, i : i + height, j : j + width] for i in shifts for j in shifts], -1)
    shifted = shifted.reshape(-1, span * span * outputs)
    grad_x = matmul(shifted, weight.swapaxes(2, 3).reshape(-1, inputs))
    grad_weight = matmul(x.reshape(-1, inputs).T, shifted).reshape(inputs, span, span, outputs)
    return grad_x.reshape(x.shape), grad_weight.transpose(1, 2, 0, 3)


_by_shifts.defvjp(lambda x, weight: (_by_shifts(x, weight), (x, weight)), _by_shifts_backward)
