"""Compiles functions from shapes alone, and moves pytrees to and from named arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from snugrl.errors import InputError
from snugrl.system.usage import trim_heap

# On the CPU, XLA would drop each `optimization_barrier` before it fuses, and so before it has done its job.
_KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}
# Triton's matmuls get their tile sizes by timing, and the defaults fail for some shapes.
_WITHOUT_A_CARD = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_deterministic_ops": True}
_TARGET: Any = jax.make_user_context(None)
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY_VARIABLES = (_PREALLOCATE, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


class Program(NamedTuple):
    """A compiled function, with the compiler's own account of its memory."""

    run: Callable[..., Any]
    working_bytes: int
    """What a call needs beyond its arguments: temporaries, and results that do not overwrite an argument."""
    compiled: jax.stages.Compiled


def compiling_for(device: Any) -> AbstractContextManager[None]:
    """Programs that are compiled in this context are for a device that is only described, and cannot be run."""
    context: AbstractContextManager[None] = _TARGET(device)
    return context


def targets_cpu() -> bool:
    """Whether the program that is being traced is for a CPU."""
    return _TARGET.value is None and jax.default_backend() == "cpu"


def compile_program(function: Callable[..., Any], *arguments: Any, donate: tuple[int, ...] = (), **jit: Any) -> Program:
    """`arguments` may be arrays or only their shapes. Nothing is allocated. `jit` are more options of `jax.jit`."""
    options: Any = _KEEP_BARRIERS if targets_cpu() else None
    if (device := _TARGET.value) is not None:
        options = _WITHOUT_A_CARD
        jit = jit or dict.fromkeys(("in_shardings", "out_shardings"), jax.sharding.SingleDeviceSharding(device))
    lowered = jax.jit(function, donate_argnums=donate, **jit).lower(*arguments)
    trim_heap()  # The compiler's peak is a small run's, and it reuses little of what the last compile has freed.
    compiled = lowered.compile(options)
    memory: Any = compiled.memory_analysis()
    working = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Program(compiled, working, compiled)


def read_late(integers: jax.Array) -> jax.Array:
    """The same values, two kernels later, for a small program in which many kernels read them.

    On the CPU, XLA wakes a second thread once more than eight kernels are ready, which takes as long as a small network
    does. By the time that these values are there, the kernels that read other arguments have run.
    """
    if not targets_cpu():
        return integers
    barrier: Callable[[jax.Array], jax.Array] = jax.lax.optimization_barrier
    return barrier(integers + barrier(jax.numpy.zeros_like(integers)))


def disable_async_dispatch() -> None:
    """Call before JAX starts. A loop that waits for every action gains nothing from asynchronous dispatch."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def start_without_preallocating() -> None:
    """Starts JAX in the caller's process so that it takes GPU memory as it needs it, and not 75% of each card.

    A JAX that has started, or whose memory the user has configured, stays as it is.
    """
    if any(name in os.environ for name in _MEMORY_VARIABLES):
        return
    os.environ[_PREALLOCATE] = "false"
    try:
        jax.devices()
    finally:
        os.environ.pop(_PREALLOCATE, None)  # The caller's child processes keep JAX's default.


def zero_copy(tree: Any) -> Any:
    """Arguments that show what the NumPy arrays of `tree` hold at each later call.

    Converting an argument costs more than a small network does. On the CPU, JAX can wrap an aligned array once and
    read it in place from then on; any other array is left as it is, and converted at each call. Either way, wait for
    a call's result before changing the arrays.
    """

    def wrap(array: Any) -> Any:
        if jax.default_backend() != "cpu":
            return array
        wrapped = jax.device_put(array, may_alias=True)
        return wrapped if wrapped.unsafe_buffer_pointer() == array.ctypes.data else array

    return jax.tree.map(wrap, tree)


def flatten_tree(tree: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """A tree's leaves, and the function that puts leaves back.

    Weights cross into per-step programs as a list, since taking modules apart on every call costs more than acting.
    """
    leaves, structure = jax.tree.flatten(tree)
    return leaves, partial(jax.tree.unflatten, structure)


def shapes_of(tree: Any, *lead: int) -> Any:
    """The tree's shapes and dtypes, with `lead` axes put in front."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*lead, *leaf.shape), leaf.dtype), tree)


def tree_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def leaf_names(tree: Any) -> list[str]:
    """The path of each leaf, as checkpoints name it."""
    return [_name(path) for path, _ in jax.tree.leaves_with_path(tree)]


def named_arrays(tree: Any) -> dict[str, Any]:
    """The tree's leaves as NumPy arrays, by path. On the CPU these are views, good until the tree is donated."""
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(path): np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf) for path, leaf in leaves}


def from_named_arrays(template: Any, arrays: dict[str, Any]) -> Any:
    """The inverse of `named_arrays`: a tree like `template` on the device, in buffers of its own."""
    return jax.tree.map_with_path(lambda path, leaf: _restored(leaf, _name(path), arrays.get(_name(path))), template)


def _restored(leaf: Any, name: str, array: Any) -> Any:
    if is_key(leaf):
        return jax.random.wrap_key_data(_restored(jax.eval_shape(jax.random.key_data, leaf), name, array))
    if array is None or (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
        found = "nothing" if array is None else f"{array.dtype} {array.shape}"
        raise InputError(
            f"The checkpoint holds {found} for {name}, where these settings need {leaf.dtype} "
            f"{leaf.shape}. Put back the config.yaml and the env that the run was trained with.",
            code="checkpoint_mismatch",
        )
    return jax.device_put(array, may_alias=False)


def is_key(leaf: Any) -> bool:
    """Whether it is a random key, which an env may keep in its state."""
    return hasattr(leaf, "dtype") and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/") or "value"
