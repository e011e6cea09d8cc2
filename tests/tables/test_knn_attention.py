"""The contract: every implementation against the float64 reference, gradients included."""

import functools

import jax
import numpy as np
import pytest
from backends import CPU, CUDA, oracle
from helpers import (
    DTYPES,
    assert_close,
    assert_same_bits,
    attend,
    normal,
    random_indices,
    table_problem,
    with_gradients,
)
from hypothesis import given
from hypothesis import strategies as st

import jaxknn

BOTH = with_gradients(attend)

# Between them these reach every layout of the CUDA kernels, with and without a bias.
SHAPES = {
    "dim_1": {"dim": 1, "heads": 3},
    "more_slots_than_lanes": {"dim": 8, "slots": 64},
    "one_slot": {"dim": 8, "slots": 1, "bias": True},
    "dim_16_grouped": {"heads": 6, "key_heads": 2, "bias": True},
    "dim_20_in_half_chunks": {"dim": 20, "value_dim": 28, "heads": 3, "bias": True},
    "dim_24_idle_lanes": {"dim": 24, "heads": 3},
    "dim_32": {"dim": 32, "heads": 4, "slots": 16, "queries": 70, "bias": True},
    "dim_40_in_three_half_chunks": {"dim": 40, "value_dim": 48, "bias": True},
    "dim_80_in_five_half_chunks": {"dim": 80, "value_dim": 72, "bias": True},
    "dim_64_one_key_head": {"dim": 64, "heads": 4, "key_heads": 1},
    "wider_values": {"dim": 16, "value_dim": 96, "bias": (1, 6, 2)},
    "narrower_values": {"dim": 128, "value_dim": 8},
    "odd_dims": {"dim": 37, "value_dim": 5, "bias": (19, 6, 1)},
    "odd_dim_in_slabs": {"dim": 131, "value_dim": 300, "queries": 5},
    "dim_384": {"dim": 384, "queries": 5, "bias": True},
    "dim_1048_in_slabs": {"dim": 1048, "value_dim": 520, "queries": 3, "keys": 4},
    "many_heads": {"dim": 8, "heads": 67, "queries": 3},
    "long_rows": {"dim": 4, "heads": 1, "slots": 150, "keys": 3},
}


@functools.cache
def expected(shape, dtype):
    return oracle(BOTH, *table_problem(dtype, **SHAPES[shape]))


def check(backend, shape, dtype):
    inputs, indices = table_problem(dtype, **SHAPES[shape])
    with jax.enable_x64(dtype == "float64"):
        (output, logsumexp), gradients = got = backend.run(BOTH, inputs, indices)
    assert_close(got, expected(shape, dtype), dtype)
    assert output.dtype == dtype
    assert logsumexp.dtype == inputs["scale"].dtype
    assert all(gradients[name].dtype == x.dtype for name, x in inputs.items())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_kernels(kernels, shape, dtype):
    check(kernels, shape, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", ["dim_16_grouped", "odd_dims"])
def test_every_implementation(fused_backend, shape, dtype):
    check(fused_backend, shape, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("dim", [16, 20, 32, 48, 64, 72, 96, 136, 256])
@pytest.mark.cuda
def test_the_leaner_builds_for_no_bias_and_a_fixed_scale(dim, dtype):
    inputs, indices = table_problem(dtype, heads=3, dim=dim)
    del inputs["scale"]
    assert_close(CUDA.run(BOTH, inputs, indices), oracle(BOTH, inputs, indices), dtype)


@pytest.mark.parametrize(
    ("dtype", "dim", "value_dim"),
    [
        *(("bfloat16", *dims) for dims in [(12, 28), (20, 20), (40, 48), (48, 24), (80, 72)]),
        *(("float32", *dims) for dims in [(20, 24), (24, 12), (40, 36), (40, 28)]),
    ],
)
@pytest.mark.cuda
def test_full_tables_of_odd_rows_read_nothing_of_the_next_head(dtype, dim, value_dim):
    inputs, indices = table_problem(dtype, slots=8, dim=dim, value_dim=value_dim)
    del inputs["scale"]
    inputs["key"][:, 1] = inputs["value"][:, 1] = np.nan
    got, want = CUDA.run(BOTH, inputs, indices % 13), oracle(BOTH, inputs, indices % 13)
    assert_close(*jax.tree.map(lambda x: x[:, 0], (got, want)), dtype)


@pytest.mark.parametrize(("dim", "bias"), [(32, False), (32, True), (48, False), (80, False)])
@pytest.mark.cuda
def test_more_slots_than_can_leave_their_terms_to_the_pass_by_key(dim, bias):
    inputs, indices = table_problem("bfloat16", queries=5, dim=dim, slots=2 * dim, bias=bias)
    del inputs["scale"]
    assert_close(CUDA.run(BOTH, inputs, indices), oracle(BOTH, inputs, indices), "bfloat16")


def test_reference_against_a_loop():
    inputs, indices = table_problem("float64", heads=4, key_heads=2, value_dim=5, bias=True)
    query, key, value, scale, bias = inputs.values()
    output, logsumexp = np.zeros((19, 4, 5)), np.zeros((19, 4))
    for i, h in np.ndindex(19, 4):
        slots = [(s, j) for s, j in enumerate(indices[i]) if 0 <= j < 13]
        terms = np.exp([scale * query[i, h] @ key[j, h // 2] + bias[i, s, h] for s, j in slots])
        output[i, h] = terms @ [value[j, h // 2] for _, j in slots] / terms.sum()
        logsumexp[i, h] = np.log(terms.sum())
    assert_close(oracle(attend, inputs, indices), (output, logsumexp), "float64")


def test_a_full_table_is_dense_attention(fused_backend):
    query, key, value = (normal(seed, (2, 11, 4 if seed == 0 else 2, 8)) for seed in range(3))
    indices = np.broadcast_to(np.arange(11), (11, 11))
    got = fused_backend.run(jaxknn.knn_attention, query, key, value, indices)
    with jax.default_matmul_precision("highest"):
        assert_close(got, jax.nn.dot_product_attention(query, key, value))


@pytest.mark.parametrize(
    "batches",
    [
        {"query": (3,), "key": (3,), "value": (3,), "indices": (), "bias": ()},
        {"query": (), "key": (), "value": (2,), "indices": (), "bias": ()},
        {"query": (2, 1, 3), "key": (4, 1), "value": (3,), "indices": (2, 1, 1), "bias": (4, 3)},
    ],
    ids=["shared_table", "values_only", "mixed"],
)
def test_batch_axes_broadcast(fused_backend, batches):
    inputs, indices = table_problem(queries=5, keys=7, dim=4, bias=True)
    inputs = {k: normal(len(k), batches.get(k, ()) + x.shape) for k, x in inputs.items()}
    indices = random_indices(batches["indices"] + indices.shape, 7)
    (output, logsumexp), _ = got = fused_backend.run(BOTH, inputs, indices)
    assert output.shape == (*np.broadcast_shapes(*batches.values()), 5, 2, 4)
    assert logsumexp.shape == output.shape[:-1]
    assert_close(got, oracle(BOTH, inputs, indices))


@pytest.mark.parametrize("scale", [0.0, -0.7, 3.0])
def test_any_scale(fused_backend, scale):
    inputs, indices = table_problem(dim=4)
    inputs["scale"] = np.float32(scale)
    assert_close(fused_backend.run(BOTH, inputs, indices), oracle(BOTH, inputs, indices))


@pytest.mark.parametrize("mask", [-1e9, np.finfo(np.float32).min])
def test_a_row_under_a_huge_finite_bias_is_a_plain_mean(fused_backend, mask):
    inputs, indices = table_problem(bias=True)
    inputs["query"][:] = 0
    inputs["bias"][:] = 0
    (want, _), want_gradients = oracle(BOTH, inputs, indices)
    inputs["bias"][::2] = mask
    (output, _), gradients = fused_backend.run(BOTH, inputs, indices)
    assert_close((output, gradients), (want, want_gradients))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_huge_logits_pick_one_key(kernels, dtype):
    inputs, _ = table_problem(dtype, dim=32)
    inputs["scale"] = np.float32(1e7)
    indices = np.argsort(normal(0, (19, 13)))[:, :6]
    assert_close(kernels.run(BOTH, inputs, indices), oracle(BOTH, inputs, indices), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("dim", [4, 150])
def test_hub_keys_among_ordinary_ones(kernels, dtype, dim):
    inputs, indices = table_problem(dtype, 200, 40, 7, key_heads=1, dim=dim, value_dim=8, bias=True)
    inputs["query"] = normal(0, (2, *inputs["query"].shape), dtype)
    indices[:, :3], indices[:129, 3], indices[40:, 4] = 5, 6, 39
    with jax.enable_x64(dtype == "float64"):
        assert_close(kernels.run(BOTH, inputs, indices), oracle(BOTH, inputs, indices), dtype)


def test_many_queries_on_one_key_sum_in_float32(fused_backend):
    inputs, _ = table_problem("bfloat16", queries=4096, keys=2, heads=1, dim=8)
    indices = np.tile(np.int32([0, 1]), (4096, 1))

    def gradient(inputs, indices, implementation):
        def total(value):
            return attend(inputs | {"value": value}, indices, implementation)[0].sum()

        return jax.grad(total)(inputs["value"])

    got = fused_backend.run(gradient, inputs, indices).astype(np.float32)
    np.testing.assert_allclose(got, oracle(gradient, inputs, indices), rtol=2**-8)


@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda backend: backend.name)
@given(st.data())
def test_random_shapes(backend, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    dtype, step = data.draw(st.sampled_from(DTYPES[:3])), data.draw(st.sampled_from([1, 8]))
    key_heads = draw(1, 3)
    inputs, indices = table_problem(
        dtype,
        queries=draw(1, 40),
        keys=draw(1, 40),
        slots=draw(1, 20),
        heads=key_heads * draw(1, 3),
        key_heads=key_heads,
        dim=step * draw(1, 12),
        value_dim=step * draw(1, 12),
        bias=bool(draw(0, 1)),
    )
    got, want = backend.run(BOTH, inputs, indices), oracle(BOTH, inputs, indices)
    assert_close(got, want, dtype)


def test_two_runs_give_the_same_bits():
    inputs, indices = table_problem(queries=20_000, keys=12_000, slots=12, bias=True)
    indices[:, 0] = 7
    run = jax.jit(BOTH)
    assert_same_bits(run(inputs, indices), run(inputs, indices))
