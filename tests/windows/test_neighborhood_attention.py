"""The contract for windows: every implementation against the float64 reference."""

import functools

import jax
import numpy as np
import pytest
from backends import CPU, CUDA, MIDDLE_CPU, NARROW_CPU, oracle
from helpers import (
    DTYPES,
    assert_close,
    assert_same_bits,
    attend_in,
    grid_problem,
    normal,
    with_gradients,
)
from hypothesis import given
from hypothesis import strategies as st

import jaxknn
from jaxknn import Window

# Between them these reach every width of window_sm80 and every shape of its KV tiles.
CASES = {
    "plain_2d": (Window((7, 7)), (13, 18), {"dim": 32}),
    "every_option_2d": (
        Window(
            (3, 4), dilation=(2, 1), stride=(1, 2), causal=(True, False), periodic=(False, True)
        ),
        (9, 10),
        {"heads": 4, "key_heads": 2, "bias": True, "mask": True, "extras": 3, "batch": (2,)},
    ),
    "whole_periodic_axis": (Window((6, 5), periodic=True), (6, 5), {"dim": 8, "bias": True}),
    "causal_1d_in_stages": (
        Window((150,), causal=True),
        (260,),
        {"dim": 128, "heads": 1, "bias": True},
    ),
    "dilated_1d": (Window((5,), dilation=3, stride=2), (49,), {"dim": 48, "value_dim": 24}),
    "padded_rows": (Window((4, 5)), (6, 9), {"dim": 40, "value_dim": 36, "heads": 1}),
    "planes_3d": (
        Window((3, 2, 3), causal=(True, False, False), periodic=(False, False, True)),
        (5, 6, 7),
        {"dim": 64, "heads": 1, "bias": True, "mask": True},
    ),
    "strided_3d": (
        Window((4, 3, 2), stride=(4, 2, 1), dilation=(1, 1, 2)),
        (9, 4, 5),
        {"dim": 96, "heads": 1},
    ),
    "sheets_2d": (Window((13, 15)), (15, 21), {"dim": 72, "heads": 1, "bias": True, "mask": True}),
    "odd_dims": (
        Window((3, 2), dilation=(1, 2)),
        (5, 7),
        {"dim": 5, "value_dim": 3, "bias": True, "mask": True},
    ),
    "wide_rows": (
        Window((3,), causal=True),
        (9,),
        {"dim": 776, "key_heads": 1, "bias": True, "extras": 2},
    ),
    "slabs": (Window((3, 4)), (6, 7), {"dim": 136, "value_dim": 104, "heads": 1, "bias": True}),
    "most_slabs": (Window((5,)), (19,), {"dim": 512, "value_dim": 8, "heads": 1, "mask": True}),
    "more_slabs": (
        Window((9,)),
        (40,),
        {"dim": 200, "value_dim": 256, "key_heads": 1, "bias": True, "mask": True},
    ),
}


def both(window):
    return with_gradients(attend_in(window))


@functools.cache
def expected(case, dtype):
    window, grid, options = CASES[case]
    return oracle(both(window), *grid_problem(window, grid, dtype, **options))


def check(backend, case, dtype):
    window, grid, options = CASES[case]
    inputs, mask = grid_problem(window, grid, dtype, **options)
    with jax.enable_x64(dtype == "float64"):
        (output, logsumexp), gradients = got = backend.run(both(window), inputs, mask)
    assert_close(got, expected(case, dtype), dtype)
    assert (output.dtype, logsumexp.dtype) == (dtype, inputs["scale"].dtype)
    assert all(gradients[name].dtype == x.dtype for name, x in inputs.items())


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda backend: backend.name)
def test_kernels(backend, case, dtype):
    check(backend, case, dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_every_implementation(fused_backend, dtype):
    check(fused_backend, "every_option_2d", dtype)


@pytest.mark.parametrize("vectors", [NARROW_CPU, MIDDLE_CPU], ids=lambda x: x.name)
def test_narrow_vectors(vectors):
    check(vectors, "planes_3d", "float32")


@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 32), ("float16", 40)])
@pytest.mark.cuda
def test_the_leaner_builds_for_no_bias_and_a_fixed_scale(dtype, dim):
    window = Window((3, 4))
    inputs, _ = grid_problem(window, (7, 9), dtype, dim=dim)
    del inputs["scale"]
    assert_close(CUDA.run(both(window), inputs, None), oracle(both(window), inputs, None), dtype)


def test_reference_against_dense_attention_under_a_mask():
    window, grid, options = CASES["every_option_2d"]
    x, mask = grid_problem(window, grid, "float64", **options)
    keys, offsets = (np.reshape(f(grid), (90, 12)) for f in (window.indices, window.bias_indices))
    bias = np.full((2, 4, 90, 93), -np.inf)
    bias[..., 90:] = 0
    for entry, query, slot in np.ndindex(2, 90, 12):
        if keys[query, slot] >= 0 and mask[entry].flat[keys[query, slot]]:
            bias[entry, :, query, keys[query, slot]] = x["position_bias"].reshape(4, -1)[
                :, offsets[query, slot]
            ]
    key, value = (
        np.concatenate([x[name].reshape(2, 90, 2, -1), x[f"extra_{name}"]], 1).repeat(2, 2)
        for name in ("key", "value")
    )
    terms = np.exp(
        x["scale"] * np.einsum("bqhd,bkhd->bhqk", x["query"].reshape(2, 90, 4, -1), key) + bias
    )
    output = np.einsum("bhqk,bkhd->bqhd", terms / terms.sum(-1, keepdims=True), value)
    want = (
        output.reshape(x["query"].shape),
        np.log(terms.sum(-1)).swapaxes(1, 2).reshape(2, *grid, 4),
    )
    assert_close(expected("every_option_2d", "float64")[0], want, "float64")


@pytest.mark.parametrize("dim", [1, 16, 24])
@pytest.mark.parametrize("implementation", ["kernel", "steps", "reference"])
def test_a_window_as_large_as_the_grid_is_dense_attention(implementation, dim):
    query, key, value = (normal(seed, (1, 29, 29, 1, dim)) for seed in range(3))
    got = jaxknn.neighborhood_attention(query, key, value, (29, 29), implementation=implementation)
    with jax.default_matmul_precision("highest"):
        want = jax.nn.dot_product_attention(
            *(x.reshape(1, -1, 1, dim) for x in (query, key, value))
        )
    assert_close(got, want.reshape(got.shape))


@pytest.mark.parametrize(
    ("dtype", "dim"), [("bfloat16", 24), ("float32", 16), ("float32", 3), ("float32", 72)]
)
def test_hidden_keys_and_queries_that_see_none_reach_nothing(fused_backend, dtype, dim):
    window = Window((3, 3))
    inputs, mask = grid_problem(window, (9, 11), dtype, dim=dim, bias=True, mask=True)
    mask[5:, 6:] = False
    want = oracle(both(window), inputs, mask)
    inputs["key"][~mask], inputs["value"][~mask], inputs["query"][6:, 7:] = np.nan, np.inf, np.nan
    (output, logsumexp), gradients = got = fused_backend.run(both(window), inputs, mask)
    assert_close(got, want, dtype)
    assert not output[6:, 7:].any()
    assert (logsumexp[6:, 7:] == -np.inf).all()
    assert not gradients["key"][~mask].any()


@pytest.mark.parametrize("low", [-np.inf, -1e9, np.finfo("float32").min])
def test_a_bias_that_masks(kernels, low):
    window = Window((3, 3))
    inputs, _ = grid_problem(window, (6, 7), bias=True)
    inputs["query"][..., 1, :] = inputs["position_bias"][1] = 0
    inputs["position_bias"][0, :2] = low
    inputs["position_bias"][1] = 0 if np.isfinite(low) else low
    (want, _), want_gradients = oracle(both(window), inputs, None)
    inputs["position_bias"][1] = low
    (output, _), gradients = kernels.run(both(window), inputs, None)
    assert_close((output, gradients), (want, want_gradients))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "scale", "low"),
    [("float16", 0.3, -np.inf), ("float32", -0.5, -1e9), ("bfloat16", 1e7, 0), ("float32", 0, 0)],
)
def test_the_leaner_builds_for_a_bias_and_a_fixed_scale(dtype, scale, low):
    window = Window((3, 5))
    inputs, _ = grid_problem(window, (7, 9), dtype, bias=True)
    del inputs["scale"]
    inputs["position_bias"][0, :2] = low
    if np.isinf(low):  # then no query of this head has a key, and any of them may be NaN
        inputs["position_bias"][1] = low
    function = with_gradients(lambda x, **given: attend_in(window)(x, {"scale": scale}, **given))
    want = oracle(function, inputs)
    if np.isinf(low):
        inputs["query"][3, 4, 1] = np.nan
    assert_close(CUDA.run_on(["window_sm80"], function, inputs), want, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scale", [0, -0.5, 1e7])
def test_any_scale(kernels, dtype, scale):
    window = Window((4, 5))
    inputs, _ = grid_problem(window, (6, 7), dtype, heads=1)
    inputs["scale"] = np.float32(scale)
    assert_close(kernels.run(both(window), inputs, None), oracle(both(window), inputs, None), dtype)


@pytest.mark.parametrize("batch", [(3, 1), (0, 1)])
def test_batch_axes_broadcast(fused_backend, batch):
    window = Window((3,))
    inputs, _ = grid_problem(window, (6,), dim=8, bias=True, extras=2)
    inputs["query"] = normal(0, (*batch, 6, 2, 8))
    inputs["extra_value"] = normal(1, (2, 2, 2, 8))
    mask = normal(2, (2, 6)) > -1
    assert_close(fused_backend.run(both(window), inputs, mask), oracle(both(window), inputs, mask))


@pytest.mark.parametrize("extras", [0, 5])
def test_extra_keys_beside_a_prime_number_of_queries(extras):
    window = Window((2,))
    inputs, _ = grid_problem(window, (2053,), dim=8, extras=5)
    inputs |= {name: inputs[name][:extras] for name in ("extra_key", "extra_value")}

    def as_table(x, _, implementation):
        indices = np.hstack([window.indices([2053]), np.tile(2053 + np.arange(extras), (2053, 1))])
        key, value = (jax.numpy.vstack([x[k], x[f"extra_{k}"]]) for k in ("key", "value"))
        options = {"scale": x["scale"], "return_logsumexp": True, "implementation": implementation}
        return jaxknn.knn_attention(x["query"], key, value, indices, **options)

    with jax.ensure_compile_time_eval():
        want = with_gradients(as_table)(inputs, None, implementation="reference")
    assert_close(jax.jit(both(window))(inputs, None), want)


@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda backend: backend.name)
@given(st.integers(0, 2**16))
def test_random_windows(backend, seed):
    random = np.random.default_rng(seed)
    rank = random.integers(1, 4)
    size = random.integers(1, [25, 8, 4][rank - 1], rank)
    stride, dilation = random.integers(1, size + 1), random.integers(1, 3, rank)
    mode = random.integers(0, 3, rank)
    grid = size * dilation + random.integers(0, [40, 9, 4][rank - 1], rank)
    grid += -grid % (stride * dilation) * (mode == 2)
    window = Window(
        list(size),
        dilation=list(dilation),
        stride=list(stride),
        causal=list(mode == 1),
        periodic=list(mode == 2),
    )
    dtype, bias, mask = DTYPES[seed % 3], seed // 3 % 2, seed // 6 % 2
    problem = grid_problem(window, tuple(grid), dtype, key_heads=1, dim=8, bias=bias, mask=mask)
    assert_close(backend.run(both(window), *problem), oracle(both(window), *problem), dtype)


@pytest.mark.parametrize(
    ("dtype", "dim"), [("float32", 32), ("bfloat16", 64), ("float16", 32), ("float32", 6)]
)
def test_many_blocks_are_right_and_give_the_same_bits(dtype, dim):
    window = Window((5, 3), periodic=(False, True))
    problem = grid_problem(
        window, (37, 43), dtype, dim=dim, heads=3, bias=True, mask=True, batch=(7,)
    )
    run = jax.jit(both(window))
    assert_close(run(*problem), oracle(both(window), *problem), dtype)
    assert_same_bits(run(*problem), run(*problem))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", ["every_option_2d", "strided_3d"])
def test_the_steps(backend, case, dtype):
    window, grid, _ = CASES[case]
    inputs, _ = grid_problem(window, grid, dtype, heads=4, key_heads=2, value_dim=3, batch=(2,))
    inputs["weights"] = normal(5, (2, *grid, np.prod(window.size), 4))

    @with_gradients
    def steps(x, implementation):
        options = {"implementation": implementation}
        return (
            jaxknn.scores(x["query"], x["key"], window, **options),
            jaxknn.softmax(x["weights"], window, **options),
            jaxknn.aggregate(x["weights"], x["value"], window, **options),
        )

    (scores, weights, _), _ = got = backend.run(steps, inputs)
    assert_close(got, oracle(steps, inputs), dtype)
    empty = np.asarray(window.indices(grid)) < 0
    assert not scores[:, empty].any()
    assert not weights[:, empty].any()
