"""`block_attention`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import CPU, CUDA, HOPPER, LARGE_BLOCK_KERNEL, MIDDLE_CPU, NARROW_CPU, oracle
from helpers import (
    assert_close,
    assert_same_bits,
    attend_blocks,
    block_problem,
    normal,
    with_gradients,
)
from jax.sharding import AxisType, PartitionSpec

import jaxknn


def test_against_dense_attention(fused_backend):
    inputs, _ = block_problem((4, 3), queries=10, keys=14, heads=4, key_heads=2)
    indices = np.argsort(normal(0, (3, 2, 7)))[..., :5] - 1  # distinct, and some of them empty
    indices[..., 0] = np.where((indices == 0).any(-1), indices[..., 0], 0)
    listed = (indices[..., None] == np.arange(14) // 3).any(-2)[np.arange(10) // 4]
    mask = listed.repeat(2, 1).swapaxes(0, 1) & np.tri(10, 14, 4, bool)

    def dense(x):
        query = x["query"] * x["scale"]
        return jax.nn.dot_product_attention(query, x["key"], x["value"], mask=mask, scale=1)

    def ours(x, implementation):
        return attend_blocks((4, 3), causal=True)(x, indices, implementation)[0]

    assert_close(fused_backend.run(with_gradients(ours), inputs), with_gradients(dense)(inputs))


@pytest.mark.parametrize("backend", [CPU, MIDDLE_CPU, NARROW_CPU], ids=lambda x: x.name)
@pytest.mark.parametrize(
    ("size", "dtype", "sizes", "options"),
    [
        ((1, 64), "bfloat16", {"keys": 150, "heads": 24, "key_heads": 2}, {"causal": True}),
        ((70, 21), "float32", {"keys": 140, "queries": 150, "slots": 5, "value_dim": 19}, {}),
        ((500, 500), "float16", {"heads": 1}, {"causal": True, "query_offset": -5}),
        (
            (5, 19),
            "float32",
            {"keys": 50, "heads": 6, "key_heads": 2},
            {"causal": True, "soft_cap": 2.0, "dropout_rate": 0.4},
        ),
    ],
)
def test_shapes_in_the_lanes_of_a_cpu(backend, size, dtype, sizes, options):
    problem = block_problem(size, dtype, **sizes)
    function = with_gradients(attend_blocks(size, dropout_rng=jax.random.key(1), **options))
    assert_close(backend.run_on(["blocks"], function, *problem), oracle(function, *problem), dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("size", "dtype", "sizes"),
    [
        ((1, 1), "bfloat16", {"slots": 20, "heads": 6, "key_heads": 3}),
        ((1, 64), "bfloat16", {"keys": 150, "queries": 9, "heads": 32, "key_heads": 2}),
        ((128, 96), "float16", {"keys": 140, "queries": 150, "slots": 2, "heads": 1}),
        ((7, 3), "float32", {"heads": 6, "key_heads": 2, "lists": 1}),
        ((500, 500), "bfloat16", {"dim": 144, "heads": 1}),
        ((16, 8), "bfloat16", {"keys": 8, "queries": 100, "slots": 9, "heads": 1}),  # split by key
    ],
)
def test_shapes_on_the_tensor_cores(size, dtype, sizes, causal):
    problem = block_problem(size, dtype, **sizes)
    function = with_gradients(attend_blocks(size, causal=causal))
    assert_close(CUDA.run_on(["table_sm80"], function, *problem), oracle(function, *problem), dtype)


@pytest.mark.cuda
def test_a_list_of_fewer_blocks_than_splits():
    inputs, _ = block_problem((2, 100), "bfloat16", queries=2, keys=250, heads=8, key_heads=1)
    del inputs["scale"]
    problem = inputs, np.int32([[[2, -1, 0]]])
    function = with_gradients(attend_blocks((2, 100), causal=True))
    got = CUDA.run_on(["table_sm80"], function, *problem)
    assert_close(got, oracle(function, *problem), "bfloat16")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("size", "dtype", "sizes", "offset"),
    [
        ((128, 128), "bfloat16", {"queries": 260, "keys": 300, "dim": 128, "heads": 1}, None),
        ((256, 128), "float16", {"queries": 270, "keys": 130, "key_heads": 1, "slots": 2}, -70),
        ((128, 256), "bfloat16", {"queries": 130, "keys": 600, "slots": 2, "value_dim": 72}, 200),
        ((128, 128), "bfloat16", {"queries": 400, "keys": 140, "slots": 1, "heads": 1}, 0),
    ],
)
@pytest.mark.parametrize("soft_cap", [None, 8.0])
def test_large_blocks_on_hopper(size, dtype, sizes, offset, soft_cap):
    problem = block_problem(size, dtype, **sizes)
    options = {"causal": offset is not None, "query_offset": offset, "soft_cap": soft_cap}
    function = with_gradients(attend_blocks(size, **options))
    got = HOPPER.run_on([LARGE_BLOCK_KERNEL], function, *problem)
    assert_close(got, oracle(function, *problem), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dim", "soft_cap"), [(64, None), (72, 8.0)])
def test_more_work_tiles_than_multiprocessors_with_long_lists(causal, dim, soft_cap):
    inputs, indices = block_problem((128, 128), "bfloat16", 4096, 4096, 40, heads=8, dim=dim)
    function = with_gradients(attend_blocks((128, 128), causal=causal, soft_cap=soft_cap))
    got = HOPPER.run_on([LARGE_BLOCK_KERNEL], function, inputs, indices)
    wide = jax.tree.map(lambda x: x.astype("float32"), inputs)
    assert_close(got, CPU.run(function, wide, indices), "bfloat16")


@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda x: x.name)
def test_dropout_is_that_of_the_table_of_tokens(backend):
    inputs, indices = block_problem((4, 3), lists=1, heads=4, key_heads=2)
    table = (3 * indices[np.arange(19) // 4, 0, :, None] + np.arange(3)).reshape(19, 9)
    options = {"dropout_rate": 0.4, "dropout_rng": jax.random.key(1), "soft_cap": 2.0}

    def listed(x, implementation):
        given = options | {"return_logsumexp": True, "implementation": implementation}
        return jaxknn.knn_attention(**x, indices=table, **given)

    got = backend.run_on(
        ["gather"], with_gradients(attend_blocks((4, 3), **options)), inputs, indices
    )
    assert_close(got, oracle(with_gradients(listed), inputs))


@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda x: x.name)
def test_decoding_reads_no_key_past_its_offset(backend):
    """Three sequences, each at its own place in a cache whose rest is NaN."""
    inputs, indices = block_problem((1, 4), queries=13, slots=5, heads=8, key_heads=2)
    whole, _ = oracle(attend_blocks((1, 4), causal=True), inputs, indices)
    places = np.int32([0, 6, 12])
    unwritten = (np.arange(13) > places[:, None])[..., None, None]
    cache = {name: np.where(unwritten, np.nan, inputs[name]) for name in ("key", "value")}

    def decode(x, places, implementation):
        options = {"causal": True, "query_offset": places, "implementation": implementation}
        return jaxknn.block_attention(**x, block_size=(1, 4), **options)

    own = {"query": inputs["query"][places, None], "indices": indices[places, None]}
    assert_close(backend.run(decode, cache | own, places)[:, 0], whole[places])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("key_heads", [2, 4])
def test_each_device_takes_the_lists_of_its_heads(axis_type, key_heads):
    inputs, indices = block_problem((4, 3), heads=8, key_heads=key_heads)
    function = with_gradients(attend_blocks((4, 3), causal=True))
    want = oracle(function, inputs, indices)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))):
        query = jax.device_put(inputs["query"], PartitionSpec(None, "x"))
        got = jax.jit(function)(inputs | {"query": query}, indices)
    assert not got[0][0].is_fully_replicated
    assert_close(got, want)


def test_offsets_past_either_end():
    problem = block_problem((4, 3))
    everything = attend_blocks((4, 3))(*problem)
    for offset in 13, 2**40, np.uint32(2**32 - 1):
        assert_same_bits(
            attend_blocks((4, 3), causal=True, query_offset=offset)(*problem), everything
        )
    output, logsumexp = attend_blocks((4, 3), causal=True, query_offset=-(2**40))(*problem)
    assert not output.any()
    assert np.isneginf(logsumexp).all()


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"slots": 0}], ids=str)
def test_no_pairs(backend, sizes):
    problem = block_problem((4, 3), **sizes)
    function = with_gradients(attend_blocks((4, 3), causal=True))
    (output, logsumexp), gradients = backend.run(function, *problem)
    assert not any(x.any() for x in (output, *gradients.values()))
    assert np.isneginf(logsumexp).all()


def test_no_table_of_tokens_is_formed():
    x = jax.ShapeDtypeStruct((128_000, 2, 16), jnp.float32)
    indices = jax.ShapeDtypeStruct((128_000, 2, 8), jnp.int32)

    def gradients(x, indices):
        return jax.grad(lambda x: jaxknn.block_attention(x, x, x, indices, (1, 512)).sum())(x)

    used = jax.jit(gradients).lower(x, indices).compile().memory_analysis().temp_size_in_bytes
    splits = 2**31 * (jax.default_backend() == "gpu")
    assert used < 6 * 4 * x.size + 24 * indices.size + splits  # the table would take 4.2 GB


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"block_size": 4}, ValueError, r"block_size is 4; expected \(query_block, key_block\)"),
        ({"block_size": (4, 0)}, ValueError, "two positive ints"),
        ({"block_size": (4, 3.0)}, ValueError, "two positive ints"),
        ({"block_size": (5, 3)}, ValueError, "19 queries are 4 blocks of 5"),
        ({"block_size": (4, 2**29)}, ValueError, r"key_block \* slots is 1,610,612,736"),
        ({"indices": np.zeros((5, 3), int)}, ValueError, "Add a heads axis"),
        ({"indices": np.zeros((5, 3, 3), int)}, ValueError, "the key has 2 heads"),
        ({"indices": np.zeros((5, 2, 3))}, TypeError, "expected integers"),
        ({"query_offset": 1}, ValueError, "causal=True"),
        ({"causal": True, "query_offset": 0.5}, TypeError, "query_offset has dtype float"),
        ({"causal": "yes"}, TypeError, "expected a bool"),
        (
            {"causal": True, "query_offset": [1, 2], "indices": np.zeros((3, 5, 1, 3), int)},
            ValueError,
            "do not broadcast",
        ),
    ],
)
def test_errors(changes, error, message):
    inputs, indices = block_problem((4, 3))
    with pytest.raises(error, match=message):
        jaxknn.block_attention(**inputs | {"indices": indices, "block_size": (4, 3)} | changes)
