import gc
import weakref

import jax
import numpy as np

from snugrl.compiling import compile_program, from_named_arrays


def test_a_barrier_outlasts_the_compiler():
    """It rests on the name of one of XLA's passes. Without it, convolutions on the CPU are a tenth slower."""
    program = compile_program(lambda x: 2 * jax.lax.optimization_barrier(x + 1), np.ones(4, np.float32))
    assert "opt-barrier" in program.run.as_text()
    assert program.run(np.ones(4, np.float32)).tolist() == [4] * 4


def test_restoring_a_tree_does_not_keep_the_checkpoints_arrays_until_a_garbage_collection():
    """A resumed run would hold its weights twice, and the plan has room for them once."""
    saved = {"weights": np.ones(4, np.float32), "unused": np.ones(4)}
    unused = weakref.ref(saved["unused"])
    gc.disable()
    try:
        tree = from_named_arrays({"weights": jax.ShapeDtypeStruct((4,), np.float32)}, saved)
        del saved
        assert unused() is None
    finally:
        gc.enable()
    assert tree["weights"].tolist() == [1] * 4
