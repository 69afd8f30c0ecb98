"""The matrix product of every layer, in the precision that training asks for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from snugrl.compiling import targets_cpu

EXPORTING = ContextVar("exporting", default=False)
_IN_BFLOAT16: Any = jax.make_user_context(False)
_MAX_NARROW = 8


def for_cpu() -> bool:
    """Whether layers take the forms that are quickest in XLA's programs for a CPU."""
    return targets_cpu() and not EXPORTING.get()


def layer_precision(name: str) -> AbstractContextManager[None]:
    """Layers that are traced in this context multiply in that precision: `float32` or `bfloat16`."""
    context: AbstractContextManager[None] = _IN_BFLOAT16(name == "bfloat16")
    return context


def in_bfloat16() -> bool:
    return bool(_IN_BFLOAT16.value)


def matmul(x: Shaped[Array, "*batch inputs"], weight: Float[Array, "inputs outputs"]) -> Float[Array, "*batch outputs"]:
    """In bfloat16, both factors are rounded, and the sums and the result are float32. So it is for the gradients."""
    if in_bfloat16():
        return _bfloat16_matmul(x, weight)
    if for_cpu() and 1 < weight.shape[1] <= _MAX_NARROW < len(weight):
        return _narrow_matmul(x.astype(jnp.result_type(x, weight)), weight)
    return x @ weight


def _rounded_dot(a: Array, b: Array, axes: Any) -> Array:
    return jnp.tensordot(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), axes, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _bfloat16_matmul(x: Array, weight: Array) -> Array:
    return _rounded_dot(x, weight, 1)


def _bfloat16_forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return _rounded_dot(x, weight, 1), (x.astype(jnp.bfloat16), weight)


def _bfloat16_backward(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """Left to itself, JAX would multiply in float32, and round the results."""
    (x, weight), batch = residuals, tuple(range(gradient.ndim - 1))
    return _rounded_dot(gradient, weight.T, 1), _rounded_dot(x, gradient, (batch, batch))


_bfloat16_matmul.defvjp(_bfloat16_forward, _bfloat16_backward)


@jax.custom_jvp
def _narrow_matmul(x: Array, weight: Array) -> Array:
    return x @ weight


@_narrow_matmul.defjvp
def _narrow_matmul_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Has the weight's gradient computed as (gᵀx)ᵀ. For a few outputs, XLA's xᵀg takes 5 to 20 times as long."""
    (x, weight), (x_dot, weight_dot) = primals, tangents
    barrier: Callable[[Array], Array] = jax.lax.optimization_barrier
    transposed = barrier(jnp.tensordot(barrier(weight_dot.T), x, (1, -1)))
    return x @ weight, x_dot @ weight + jnp.moveaxis(transposed, 0, -1)
