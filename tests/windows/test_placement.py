"""Borders, documents, lengths, query offsets and a prefix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import CPU, CUDA, oracle
from helpers import (
    assert_close,
    attend_in,
    documents,
    grid_problem,
    normal,
    with_gradients,
)

import jaxknn
from jaxknn import Window

CAUSAL = Window((4,), causal=True)
QUADRANTS = documents(3, 6)[:, None] * 2 + documents(7, 4)
# The window, the key's grid, the problem's options, and the placement with the query's grid.
CASES = {
    "clipped": (
        Window((4, 5), border="clip", dilation=(2, 1), stride=(1, 3), before=(3, None)),
        (9, 11),
        {"bias": True},
        {},
    ),
    "short_axes": (
        Window((3, 9, 20), causal=(False, True, False), border="clip", dilation=(1, 7, 1)),
        (1, 5, 6),
        {"bias": True, "dim": 40},
        {},
    ),
    "periodic_before": (Window((5,), periodic=True, before=0, dilation=2), (36,), {}, {}),
    "segments": (
        Window((3, 4), border="clip", stride=(1, 2), dilation=(2, 1)),
        (9, 11),
        {"extras": 2},
        {"segment_ids": np.stack([QUADRANTS, QUADRANTS[::-1] - 1])},
    ),
    "lengths": (
        Window((3, 2, 4), stride=(1, 2, 1), dilation=(2, 1, 1), periodic=(False, False, True)),
        (8, 3, 7),
        {"bias": True, "extras": 2, "mask": True, "batch": (3,)},
        {"lengths": np.int32([[6, 3, 4], [7, 2, 6], [8, 0, 7]])},
    ),
    "lengths_as_padding": (
        Window((5,), causal=True, dilation=2),
        (40,),
        {},
        {"lengths": np.int32([[3], [37]])},
    ),
    "prefill": (
        Window((7,), causal=True, stride=3, dilation=2),
        (60,),
        {"bias": True, "dim": 72},
        {"grid": (21,), "query_offset": np.int32([-4, 45]), "segment_ids": documents(9, 44, -3, 4)},
    ),
    "crop": (
        Window((3, 5), dilation=(2, 1), stride=(1, 2)),
        (11, 13),
        {"extras": 2},
        {"grid": (4, 6), "query_offset": np.int32([[7, -1], [1, 6]]), "lengths": np.int32([10, 9])},
    ),
    "periodic_crop": (
        Window((5,), periodic=True),
        (14,),
        {"bias": True},
        {"grid": (12,), "query_offset": 1, "lengths": np.int32([[14], [6]])},
    ),
    "decoding": (
        Window((6,), causal=True, dilation=2),
        (30,),
        {"bias": True, "mask": True, "extras": 2},
        {"grid": (2,), "query_offset": np.int32([4, 29])},
    ),
    "prefix": (Window((5,), causal=True, prefix=9), (150,), {}, {}),
    "prefix_with_the_rest": (
        Window((5,), causal=True, prefix=3),
        (40,),
        {"mask": True, "extras": 2},
        {"grid": (20,), "query_offset": np.int32([-2, 17]), "lengths": np.int32([33])},
    ),
}


def problem(case, dtype, **further):
    window, grid, options, places = CASES[case]
    options = {"heads": 4, "key_heads": 2, "batch": (2,)} | options
    inputs, mask = grid_problem(window, grid, dtype, **options)
    places = places | ({} if mask is None else {"key_mask": mask})
    inputs["query"] = inputs["query"][:, *map(slice, places.pop("grid", grid))]
    attend = attend_in(window)
    return with_gradients(lambda x, *y, **z: attend(x | further, *y, **z)), inputs, places


@pytest.mark.parametrize("case", CASES)
def test_every_implementation_with_every_option(fused_backend, case):
    options = {"soft_cap": 3.0, "dropout_rate": 0.25, "dropout_rng": jax.random.key(0)}
    function, inputs, places = problem(case, "float32", **options)
    assert_close(fused_backend.run(function, inputs, places), oracle(function, inputs, places))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda backend: backend.name)
def test_16_bits_with_a_fixed_scale(backend, case):
    function, inputs, places = problem(case, "bfloat16")
    del inputs["scale"]
    assert_close(
        backend.run(function, inputs, places), oracle(function, inputs, places), "bfloat16"
    )


@pytest.mark.cuda
@pytest.mark.parametrize("case", ["clipped", "segments", "lengths", "prefill"])
def test_the_gathers(x64, case):
    function, inputs, places = problem(case, "float64")
    got = CUDA.run_on(["gather"], function, inputs, places)
    assert_close(got, oracle(function, inputs, places), "float64")


@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 24), ("float32", 8)])
@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda backend: backend.name)
def test_a_long_window_skips_only_other_documents(backend, dtype, dim):
    window = Window((513,), border="clip", dilation=2)
    inputs, _ = grid_problem(window, (700,), dtype, heads=1, dim=dim, batch=(2,))
    ids = np.stack([documents(30, 290, -300, 80), documents(100, 20, 400, 180) % 3])
    function, places = with_gradients(attend_in(window)), {"segment_ids": ids}
    del inputs["scale"]
    assert_close(backend.run(function, inputs, places), oracle(function, inputs, places), dtype)


def arrays(*shape):
    return [normal(seed, (*shape, 2, 8)) for seed in range(3)]


@pytest.mark.parametrize(("left", "right"), [(0, 3), (2, 2), (50, 1)])
def test_a_clipped_window_is_jaxs_local_window(left, right):
    window = Window((left + right + 1,), border="clip", before=left)
    want = jax.nn.dot_product_attention(*arrays(40), local_window_size=(left, right))
    assert_close(jaxknn.neighborhood_attention(*arrays(40), window), want)


def test_a_sequence_shorter_than_a_causal_window():
    got = jaxknn.neighborhood_attention(*arrays(5), Window((8,), causal=True))
    assert_close(got, jax.nn.dot_product_attention(*arrays(5), is_causal=True))


@pytest.mark.parametrize("window", [CAUSAL, Window((3,), border="clip", dilation=2)], ids=str)
def test_each_document_gets_what_it_would_alone(window):
    got = jaxknn.neighborhood_attention(*arrays(16), window, segment_ids=documents(5, 2, 9))
    parts = zip(*(np.split(x, [5, 7]) for x in arrays(16)), strict=True)
    assert_close(got, np.concatenate([jaxknn.neighborhood_attention(*x, window) for x in parts]))


def test_a_window_shifts_at_its_entrys_own_border():
    zeros, values = np.zeros((6, 1, 1), "f"), np.arange(6, dtype="f")[:, None, None]
    got = jaxknn.neighborhood_attention(zeros, zeros, values, (3,), lengths=[4])
    assert_close(got.ravel(), np.array([1, 1, 2, 2, 0, 0]))


def test_each_image_gets_what_it_would_alone():
    window = Window((3, 4), stride=(2, 1), dilation=(1, 2), periodic=(False, True))
    sizes = [[7, 8], [3, 12]]
    got = jaxknn.neighborhood_attention(*arrays(2, 8, 12), window, lengths=sizes)
    want = np.zeros(got.shape)
    for i, (rows, columns) in enumerate(sizes):
        own = (x[i, :rows, :columns] for x in arrays(2, 8, 12))
        want[i, :rows, :columns] = jaxknn.neighborhood_attention(*own, window)
    assert_close(got, want)


@pytest.mark.parametrize(
    ("window", "places"),
    [
        (Window((3,)), {"lengths": np.int32([19])}),
        (Window((3,), causal=True, prefix=2), {"lengths": np.int32([19])}),
        (Window((3,), border="clip"), {"segment_ids": documents(7, 12, -5)}),
    ],
    ids=["lengths", "prefix", "segments"],
)
@pytest.mark.parametrize("extras", [0, 2])
def test_padding_may_hold_anything(fused_backend, window, places, extras):
    inputs, _ = grid_problem(window, (24,), extras=extras)
    inputs["sinks"] = normal(0, (2,))
    function = with_gradients(attend_in(window))
    want = oracle(function, inputs, places)
    for name in "query", "key", "value":
        inputs[name][19:] = np.nan
    (output, _), gradients = got = fused_backend.run(function, inputs, places)
    assert_close(got, want)
    assert not output[19:].any() and not gradients["query"][19:].any()


def test_a_traced_length_or_id_that_would_be_refused_gives_its_entry_nan(fused_backend, x64):
    inputs, _ = grid_problem(CAUSAL, (9,), batch=(4,))
    lengths = np.array([[2], [5], [2**32 + 5], [-1]])
    output, _ = fused_backend.run(attend_in(Window((3,))), inputs, {"lengths": lengths})
    assert np.isnan(output[[0, 2, 3]]).all() and np.isfinite(output[1]).all()
    ids = np.zeros((4, 9), np.int64) + (lengths > 5) * 2**32
    output, _ = fused_backend.run(attend_in(CAUSAL), inputs, {"segment_ids": ids})
    assert np.isnan(output).any((1, 2, 3)).tolist() == [False, False, True, False]


@pytest.mark.parametrize("chunk", [1, 10])
@pytest.mark.parametrize(
    "window", [CAUSAL, Window((4,), causal=True, prefix=2)], ids=["", "prefix"]
)
def test_decoding_equals_one_call_and_compiles_once(window, chunk):
    query, key, value = arrays(20)

    @jax.jit
    def step(query, key, value, offset):
        return jaxknn.neighborhood_attention(query, key, value, window, query_offset=offset)

    def cache(x, end):
        return np.where(np.arange(20)[:, None, None] < end, x, np.nan)

    steps = [
        step(query[i : i + chunk], cache(key, i + chunk), cache(value, i + chunk), i)
        for i in range(0, 20, chunk)
    ]
    assert_close(jnp.concatenate(steps), jaxknn.neighborhood_attention(query, key, value, window))
    assert step._cache_size() == 1


def test_an_int_offset_outside_jit_compiles_once():
    query, key, value = arrays(23)
    jaxknn.neighborhood_attention(query[:1], key, value, CAUSAL, query_offset=0)
    with jax.no_tracing():
        jaxknn.neighborhood_attention(query[:1], key, value, CAUSAL, query_offset=5)


@pytest.mark.parametrize("offset", [-(2**40), -20, 20, 2**31 - 1, 2**32 + 3])
@pytest.mark.parametrize("queries", [1, 20])
def test_queries_outside_the_keys_grid_are_padding(queries, offset):
    query, key, value = arrays(20)
    options = {"query_offset": offset, "extra_key": key[:2], "extra_value": value[:2]}
    assert not jaxknn.neighborhood_attention(query[:queries], key, value, CAUSAL, **options).any()


@pytest.mark.cuda
@pytest.mark.parametrize("heads", [1, 4])
def test_decoding_splits_the_window_among_the_tensor_cores(heads):
    window = Window((600,), causal=True)
    inputs, _ = grid_problem(window, (700,), "bfloat16", heads, 1, batch=(2,))
    inputs["query"], places = inputs["query"][:, :1], {"query_offset": np.int32([40, 690])}
    got = CUDA.run_on(["table_sm80"], attend_in(window), inputs, places)
    assert_close(got, oracle(attend_in(window), inputs, places), "bfloat16")


@pytest.mark.parametrize(
    "window",
    [Window((3,), causal=True, prefix=2), Window((9,), border="clip", before=7, dilation=2)],
    ids=["prefix", "clipped"],
)
def test_steps_and_pools_take_the_windows_table(backend, window):
    def steps(x, neighborhood, implementation):
        options = {"implementation": implementation}
        weights = jaxknn.softmax(
            jaxknn.scores(*x[:2], neighborhood, **options), neighborhood, **options
        )
        return (
            jaxknn.aggregate(weights, x[2], neighborhood, **options),
            jaxknn.pool(x[2], neighborhood, **options),
            jaxknn.pair_reduce(
                lambda q, k, _: q * k, *x[:2], neighborhood, reduce="sum", **options
            ),
        )

    want = oracle(with_gradients(steps), arrays(12), jaxknn.Table(window.indices((12,)), 12))
    assert_close(backend.run(with_gradients(steps), arrays(12), window), want)
