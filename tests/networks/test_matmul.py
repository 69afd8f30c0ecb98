import jax
import jax.numpy as jnp
import numpy as np
import pytest

from snugrl.compiling import named_arrays
from snugrl.networks.matmul import layer_precision, matmul
from tests.helpers import probe, small, trained
from tests.networks.spaces import RNG


def with_gradients(product, x, weight, cotangent):
    y, backward = jax.vjp(product, x, weight)
    return y, *backward(cotangent)


@pytest.mark.parametrize("batch", [(5,), (3, 5)])
def test_the_form_for_few_outputs_has_the_plain_derivatives(batch):
    x, weight, cotangent = (jnp.float32(RNG.normal(size=shape)) for shape in ((*batch, 16), (16, 3), (*batch, 3)))
    assert "optimization_barrier" in str(jax.make_jaxpr(lambda *a: with_gradients(matmul, *a))(x, weight, cotangent))
    ours, plain = (
        (*with_gradients(product, x, weight, cotangent), jax.jvp(product, (x, weight), (2 * x, weight**2))[1])
        for product in (matmul, jnp.matmul)
    )
    for got, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("dtype", [bool, jnp.int8, jnp.uint8])
def test_a_weight_has_its_gradient_on_inputs_that_are_not_floats(dtype, precision):
    with layer_precision(precision):
        gradient = jax.grad(lambda weight: matmul(jnp.ones((5, 16), dtype), weight).sum())(jnp.ones((16, 3)))
    assert (gradient == 5).all()


def test_bfloat16_rounds_the_factors_and_neither_the_sums_nor_the_gradients():
    """bfloat16 has 8 bits: 1 + 2**-10 becomes 1, and a sum of ones would stop at 256."""
    ones = jnp.full((301, 301), 1 + 2**-10, jnp.float32)
    compute = jax.jit(lambda *arrays: with_gradients(matmul, *arrays))
    assert all(each[0, 0] > 301.5 for each in compute(ones, ones, ones))
    with layer_precision("bfloat16"):
        # Compiled, a rounding that is undone at once would be dropped.
        for each in (*compute(ones, ones, ones), *with_gradients(matmul, ones, ones, ones)):
            assert each.dtype == jnp.float32
            assert (each == 301).all()


def test_training_in_bfloat16_keeps_float32_state_that_is_near_float32s():
    settings = small("ppo", env_args={"rules": "sums"}, steps=32, algo={"adam_eps": 1e-3})
    del settings["eval.episodes"]
    full, half = (
        named_arrays(trained("ppo", probe("host"), True, **settings, **{"net.precision": precision})[1])
        for precision in ("float32", "bfloat16")
    )
    assert {name: each.dtype for name, each in half.items()} == {name: each.dtype for name, each in full.items()}
    assert any((half[name] != full[name]).any() for name in full)
    for name, expected in full.items():
        np.testing.assert_allclose(half[name], expected, atol=0.02 * np.abs(expected).max() + 1e-6, err_msg=name)
