import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import oracle
from helpers import assert_close, attend, normal, table_problem, with_gradients

import jaxknn


@pytest.mark.parametrize("scale", [np.float32(0.25), np.float64(0.25), np.array(0.25), 0.25, 1])
@pytest.mark.parametrize("x64", [False, True])
def test_a_bias_or_scale_never_widens(scale, x64):
    inputs, indices = table_problem("bfloat16")
    inputs |= {"scale": scale, "bias": normal(0, (19, 6, 2), "float64")}
    with jax.enable_x64(x64):
        output, logsumexp = attend(inputs, indices)
        program = jax.jit(attend).lower(inputs, indices).as_text()
    assert (output.dtype, logsumexp.dtype) == ("bfloat16", "float32")
    assert "19x2x16xf32" not in program
    assert_close((output, logsumexp), oracle(attend, inputs, indices), "bfloat16")


def test_a_float32_bias_keeps_its_precision_beside_bfloat16(fused_backend):
    inputs, indices = table_problem("bfloat16")
    inputs["bias"] = normal(0, (19, 6, 2)) + 300
    got = fused_backend.run(with_gradients(attend), inputs, indices)
    assert got[1]["bias"].dtype == "float32"
    assert_close(got, oracle(with_gradients(attend), inputs, indices), "bfloat16")


@pytest.mark.parametrize(
    ("first", "second", "promoted"),
    [("bfloat16", "float32", "float32"), ("float16", "bfloat16", "float32")],
)
def test_features_promote_with_each_other(first, second, promoted):
    inputs, indices = table_problem(first)
    inputs["value"] = inputs["value"].astype(jnp.dtype(second))
    (output, _), gradients = with_gradients(attend)(inputs, indices)
    assert output.dtype == promoted
    assert (gradients["key"].dtype, gradients["value"].dtype) == (first, second)


def test_weights_never_widen():
    inputs, indices = table_problem("float16")
    assert jaxknn.aggregate(normal(0, (19, 6, 2)), inputs["value"], indices).dtype == "float16"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_number_converts_like_numpy(kernels, dtype):
    value = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype)).reshape(-1, 1, 64)
    weights = np.float32([1, 0.3, 1.5, 1 + 2**-8, 1 + 2**-11])
    with np.errstate(all="ignore"):
        exact = value.astype(np.float32) * weights[:, None]
        want = exact.astype(value.dtype).astype(np.float32)
        # XLA has the CPU flush subnormal float32 numbers to zero.
        normal_range = ~(np.abs(value.astype(np.float32)) < 2.0**-120) & np.ones_like(want, bool)
    pairs = np.broadcast_to(weights, (1024, 1, 5))
    got = kernels.run(jaxknn.aggregate, pairs, value, np.arange(1024)[:, None])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got.astype(np.float32)[normal_range], want[normal_range])


@pytest.mark.parametrize("implementation", ["kernel", "steps", "reference"])
@pytest.mark.parametrize("has_options", [False, True])
def test_strict_promotion_modes(implementation, has_options):
    inputs, indices = table_problem("bfloat16", bias=True)
    inputs["query"] = inputs["query"][None]
    shapes = {"sinks": 2, "pair_key": (19, 6, 1, 16), "vector": (2, 16)} if has_options else {}
    inputs |= {name: normal(0, shape, "bfloat16") for name, shape in shapes.items()}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = with_gradients(attend)(inputs, indices, implementation)
    assert_close(got, oracle(with_gradients(attend), inputs, indices), "bfloat16")
