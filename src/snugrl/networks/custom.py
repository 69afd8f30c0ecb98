"""Wraps a user's encoder or mixer as a module, whichever library it is written in."""

from __future__ import annotations

import inspect
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from snugrl.envs.tracebacks import source_location, tracing_errors
from snugrl.errors import InputError
from snugrl.learners import on_rows


@jax.tree_util.register_static
class _Static:
    """A static pytree node for a leaf such as an activation. Each trace may make a new lambda, so all compare equal."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static)

    def __hash__(self) -> int:
        return 0


def wrap_static(tree: Any, kinds: Any = str) -> Any:
    """Takes functions, and leaves of these `kinds`, out of a pytree's leaves."""

    def wrap(leaf: Any) -> Any:
        return _Static(leaf) if not _is_opaque(leaf) and (callable(leaf) or isinstance(leaf, kinds)) else leaf

    return jax.tree.map(wrap, tree, is_leaf=_is_opaque)


def unwrap_static(tree: Any) -> Any:
    """The inverse of `wrap_static`."""
    return jax.tree.map(lambda x: x.value if type(x) is _Static else x, tree, is_leaf=_is_opaque)


def _is_opaque(node: Any) -> bool:
    """A CustomNetwork, as in a user's algorithm with a user's encoder, unwraps its own parts."""
    return isinstance(node, _Static | CustomNetwork)


class CustomNetwork(eqx.Module):
    """A user's network, which sees one example at a time.

    The class has Flax's `init(key, x)` and `apply(parameters, x)`, or `Class(x, key)` is a callable pytree.
    """

    parameters: Any
    functions: Any
    name: str = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    """Of one example's output."""

    def __init__(self, cls: type, settings: Any, example: Any, key: PRNGKeyArray, rank: int) -> None:
        """Its output must have `rank` axes."""
        functional = hasattr(cls, "init") and hasattr(cls, "apply")
        self.name = cls.__qualname__
        with tracing_errors(self.name):
            signature = inspect.signature(cls if functional else cls.__init__)  # type: ignore[misc]
            given = {"settings": settings} if "settings" in signature.parameters else {}
            try:
                signature.bind(*() if functional else (cls, example, key), **given)
            except TypeError as error:
                raise InputError(
                    f"{source_location(cls)} cannot be built: {error}. A class with init "
                    "and apply is given no arguments, and any other (example, key). Both may also take `settings`.",
                    code="invalid_network",
                ) from None
            functions = cls(**given) if functional else None
            parameters = functions.init(key, example) if functions is not None else cls(example, key, **given)
        self.functions = _Static(functions)
        self.parameters = wrap_static(parameters, str | int | float | np.ndarray)
        self._require_learnable(cls, parameters, functional)
        output = jax.eval_shape(lambda x: self._apply_one(self.parameters, x), example)
        method = cls.__call__ if "__call__" in vars(cls) else getattr(cls, "apply", cls)
        if getattr(output, "ndim", None) != rank or output.dtype != jnp.float32:
            found = f"{output.dtype} {output.shape}" if hasattr(output, "ndim") else f"a {type(output).__name__}"
            fix = f"Return one float32 {'vector' if rank else 'number'}."
            raise InputError(f"{source_location(method)} gave {found} for one example. {fix}", code="invalid_network")
        self.shape = output.shape

        def total(varied: tuple[Any, Any], x: Any) -> Any:
            # A mixer's gradient goes on into the agents' values. An encoder's ends at its parameters.
            return self._apply_one(varied[0], x if rank else varied[1]).sum()

        with tracing_errors(f"The gradient of {source_location(method)}"):
            gradient: Any = eqx.filter_grad(total)
            jax.eval_shape(lambda params, x: gradient((params, x), x), self.parameters, example)

    def __call__(self, examples: Any, lead: tuple[int, ...]) -> Array:
        """Every leaf of `examples` begins with the axes `lead`."""
        return on_rows(jax.vmap(lambda x: self._apply_one(self.parameters, x)), examples, len(lead))

    def _apply_one(self, parameters: Any, example: Any) -> Any:
        functions, parameters = self.functions.value, unwrap_static(parameters)
        with tracing_errors(self.name):
            return parameters(example) if functions is None else functions.apply(parameters, example)

    def _require_learnable(self, cls: type, parameters: Any, functional: bool) -> None:
        if not functional and jax.tree_util.all_leaves([parameters]):
            message = f"{source_location(cls)} is not a pytree. Derive it from eqx.Module, or give it init and apply."
            raise InputError(message, code="invalid_network")
        for path, leaf in jax.tree.leaves_with_path(self.parameters):
            if getattr(leaf, "dtype", None) != jnp.float32 or "batch_stats" in jax.tree_util.keystr(path):
                raise InputError(
                    f"{source_location(cls)} has {jax.tree_util.keystr(path)}, which no gradient can learn. "
                    "Keep parameters in float32 and constants as NumPy arrays, "
                    "and use a layer norm in place of running statistics.",
                    code="invalid_network",
                )
