"""A batch of a JAX env's parameters, for domain randomisation."""

from __future__ import annotations

from typing import Any

from snugrl.envs.lazy import jax, jnp, np
from snugrl.errors import InputError


class ParamBatch:
    """Several sets of a JAX env's parameters. Each episode draws one of them, uniformly.

    Args:
        params: A pytree whose leaves have a first axis with a row for each set.
        axes: As `in_axes` of `jax.vmap`: 0, or a prefix of `params` with None for the parts that all sets share.
    """

    def __init__(self, params: Any, axes: Any = 0) -> None:
        if isinstance(params, list):
            message = "A ParamBatch takes no list. Stack the sets: jax.tree.map(lambda *rows: jnp.stack(rows), *sets)."
            raise InputError(message, code="invalid_env")
        self._params, self._axes = params, axes
        try:
            self.size = len(jax.eval_shape(jax.vmap(lambda _: 0, (axes,)), params))
        except (ValueError, TypeError) as error:
            message = f"A ParamBatch needs a row for each set in every leaf, or None in axes for that leaf.\n{error}"
            raise InputError(message, code="invalid_env") from None
        if not self.size:
            raise InputError("The ParamBatch is empty. Give at least one set of parameters.", code="invalid_env")

    def row(self, row: Any) -> Any:
        """One set, by its number, which may be traced."""
        take = np.take if isinstance(row, int) else jnp.take

        def select(axis: int | None, part: Any) -> Any:
            return part if axis is None else jax.tree.map(lambda x: take(x, row, axis, mode="clip"), part)

        return jax.tree.map(select, self._axes, self._params, is_leaf=lambda axis: axis is None)
