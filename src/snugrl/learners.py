"""Splits one seed's programs over several devices with `jax.sharding`.

Arrays keep their whole shapes, and the compiler adds the communication. So a program computes the same numbers on any
number of devices, up to rounding, and the way that an array is split changes only speed and memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from snugrl.compiling import Program, compile_program, flatten_tree, is_key

T = TypeVar("T")
_AXIS = "learners"
_TRACED_FOR: Any = jax.make_user_context(None)
"""The Learners whose program is being traced, if they are several."""


class Learners:
    """The devices that share a seed's updates. With one, or with none given, nothing is split."""

    def __init__(self, devices: Sequence[Any] = ()) -> None:
        self.count = max(1, len(devices))
        self.mesh = Mesh(np.array(devices), (_AXIS,)) if self.count > 1 else None

    def sharding(self, axis: int | None) -> NamedSharding:
        """Split along `axis`, or with None whole on each device."""
        assert self.mesh is not None
        return NamedSharding(self.mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _AXIS))

    def split_shapes(self, shapes: T, axis: int) -> T:
        """Marks these shapes, for `compile`, as split along `axis`. One that does not divide evenly stays whole."""

        def marked(leaf: Any) -> Any:
            if self.count == 1 or leaf.ndim <= axis or leaf.shape[axis] % self.count:
                return leaf
            return _placed_shape(leaf, self.sharding(axis))

        return jax.tree.map(marked, shapes)  # type: ignore[no-any-return]

    def compile(
        self, function: Callable[..., Any], *arguments: Any, donate: tuple[int, ...] = (), results: Any = None
    ) -> Program:
        """As `compile_program`, for all devices. `results` is a prefix of the results' shapes, with None for the rest.

        Arguments and results are whole on each device unless `split_shapes` has marked them. A call takes its arguments
        from anywhere, and `working_bytes` are those of one device.
        """
        if self.count == 1:
            return compile_program(function, *arguments, donate=donate)
        shardings = jax.tree.map(self._sharding_of, results, is_leaf=lambda leaf: leaf is None)
        shapes = jax.tree.map(lambda leaf: _placed_shape(leaf, self._sharding_of(leaf)), arguments)
        with _TRACED_FOR(self):
            return self._compile(function, shapes, donate, shardings)

    def local(self, tree: T) -> T:
        """This process's first copy of results that are whole on each device, for programs that run on that one."""
        return tree if self.count == 1 else jax.tree.map(lambda array: array.addressable_data(0), tree)

    def _compile(self, function: Callable[..., Any], shapes: Any, donate: tuple[int, ...], shardings: Any) -> Program:
        program = compile_program(function, *shapes, donate=donate, out_shardings=shardings)
        wanted = [shape.sharding for shape in jax.tree.leaves(shapes)]

        def run(*arguments: Any) -> Any:
            leaves, unflatten = flatten_tree(arguments)
            return program.run(*unflatten(map(_placed, leaves, wanted)))

        return program._replace(run=run)

    def _sharding_of(self, shape: Any) -> NamedSharding:
        sharding = getattr(shape, "sharding", None)
        return sharding if isinstance(sharding, NamedSharding) and sharding.mesh == self.mesh else self.sharding(None)


ONE_LEARNER = Learners()


def _placed_shape(leaf: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def _placed(leaf: Any, sharding: NamedSharding) -> Any:
    if not isinstance(leaf, jax.Array) or leaf.sharding == sharding:
        return leaf
    return jax.device_put(leaf, sharding) if is_key(leaf) else np.asarray(leaf)


def several_learners() -> bool:
    """Whether the program that is being traced is for more than one device."""
    return _TRACED_FOR.value is not None


def split_batch(tree: T, axis: int) -> T:
    """Has each learner compute with its own part of a minibatch. With one learner it does nothing.

    Args:
        tree: Arrays that share a batch axis.
        axis: Which axis that is.
    """
    learners = _TRACED_FOR.value
    return jax.lax.with_sharding_constraint(tree, learners.sharding(axis)) if learners else tree


def whole(tree: T) -> T:
    """Gives every learner all of these arrays."""
    learners = _TRACED_FOR.value
    return jax.lax.with_sharding_constraint(tree, learners.sharding(None)) if learners else tree


def on_rows(function: Callable[[Any], jax.Array], tree: Any, axes: int) -> jax.Array:
    """Applies a function of [rows, ...] to a batch whose leaves have so many leading `axes` in place of that one."""
    # Of [time, batch] the second is split, and merged axes stay split only if that one comes first.
    swap = several_learners() and axes > 1
    tree = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tree) if swap else tree
    y = function(jax.tree.map(lambda x: x.reshape(-1, *x.shape[axes:]), tree))
    y = y.reshape(jax.tree.leaves(tree)[0].shape[:axes] + y.shape[1:])
    return jnp.swapaxes(y, 0, 1) if swap else y
