import jax
import numpy as np

from snugrl.compiling import compile_program


def test_a_barrier_outlasts_the_compiler():
    """It rests on the name of one of XLA's passes. Without it, convolutions on the CPU are a tenth slower."""
    program = compile_program(lambda x: 2 * jax.lax.optimization_barrier(x + 1), np.ones(4, np.float32))
    assert "opt-barrier" in program.run.as_text()
    assert program.run(np.ones(4, np.float32)).tolist() == [4] * 4
