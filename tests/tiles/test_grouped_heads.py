"""Many heads on one key head, which `knn_attention` takes to a GPU's tensor cores."""

import functools

import jax
import numpy as np
import pytest
from backends import CUDA, oracle
from helpers import (
    assert_close,
    assert_same_bits,
    attend,
    normal,
    random_indices,
    table_problem,
    with_gradients,
)

import jaxknn
from jaxknn._runtime import schema

pytestmark = pytest.mark.cuda
_WORKSPACE = schema.workspace


def check(problem, dtype, function=attend, kernel="table_sm80"):
    got = CUDA.run_on([kernel], with_gradients(function), *problem)
    assert_close(got, oracle(with_gradients(function), *problem), dtype)
    return got


@pytest.mark.parametrize(
    ("dtype", "queries", "slots", "heads", "key_heads", "dim", "value_dim"),
    [
        ("bfloat16", 3, 128, 8, 2, 32, 32),
        ("float16", 3, 70, 34, 2, 64, 24),
        ("bfloat16", 2, 33, 128, 1, 128, 128),
        ("bfloat16", 2, 33, 17, 1, 576, 512),
        ("bfloat16", 1, 2100, 16, 1, 16, 16),
        ("float32", 2, 300, 10, 2, 32, 32),
        ("float32", 1, 103, 5, 1, 320, 8),
    ],
)
def test_shapes(dtype, queries, slots, heads, key_heads, dim, value_dim):
    check(table_problem(dtype, queries, 50, slots, heads, key_heads, dim, value_dim), dtype)


@pytest.mark.parametrize(
    ("dtype", "queries", "slots", "heads", "dim"),
    [("bfloat16", 1, 529, 16, 128), ("float16", 2, 257, 24, 40), ("bfloat16", 1, 200, 64, 24)],
)
def test_few_long_lists_with_a_fixed_scale(dtype, queries, slots, heads, dim):
    """The pass by query splits them. Keys with a mean show whether it corrects the whole row."""
    inputs, indices = table_problem(dtype, queries, 50, slots, heads, 1, dim)
    del inputs["scale"]
    inputs["key"] += 4
    indices[0, :70] = -1
    check((inputs, indices), dtype)


def test_a_key_in_20_000_slots_keeps_float32_accuracy():
    inputs, indices = table_problem("float32", 200, 50, 128, 4, 1, 8)
    indices[:, :100] = 7
    check((inputs, indices), "float32")


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [("bfloat16", (2, 50, 33, 33, 1, 576, 512)), ("float16", (2, 50, 131, 260, 2, 24, 136))],
)
def test_many_wide_heads(dtype, sizes):
    check(table_problem(dtype, *sizes), dtype, kernel="table_gemm")


@pytest.mark.parametrize(
    ("kernel", "sizes"),
    [
        ("table_sm80", (260, 4, 1, 32)),
        ("table_sm80", (260, 4, 1, 136)),
        ("table_gemm", (20, 33, 1, 136)),
    ],
)
def test_a_soft_cap_and_sinks(kernel, sizes):
    inputs, indices = table_problem("bfloat16", 3, 50, *sizes)
    indices[1] = -1

    def capped(inputs, indices, implementation):
        options = {"soft_cap": 1.5, "return_logsumexp": True, "implementation": implementation}
        return jaxknn.knn_attention(**inputs, indices=indices, **options)

    check((inputs | {"sinks": normal(5, (sizes[1],))}, indices), "bfloat16", capped, kernel)


@pytest.mark.parametrize(
    ("words", "queries"), [(11_000, 0), (25_000, 4), (50_000, 11), (100_000, 33)]
)
def test_chunks_of_any_size(monkeypatch, words, queries):
    """They hold no query, a part of a batch entry, one entry, and three of the four."""
    sizes = []

    def within(*call):
        found = _WORKSPACE(*call, words if call[0] == "attention_backward" else 2**40)
        sizes.append(found["workspace"].shape[0])
        return found

    monkeypatch.setattr(schema, "workspace", within)
    inputs, _ = table_problem("float32", 11, 20, 40, 26, 2, 16)
    inputs = {k: normal(len(k), (4, *x.shape)) if x.ndim else x for k, x in inputs.items()}
    check((inputs, random_indices((4, 11, 40), 20)), "float32")
    assert max(sizes) - 40 * 2 * 32 * queries in range(8_000, 12_000)  # the rest has one size


@pytest.mark.parametrize("words", [11_000, 28_000])
def test_chunks_of_many_wide_heads(monkeypatch, words):
    """The backward pass's hold a part of a batch entry, and two of the three entries."""
    monkeypatch.setattr(schema, "workspace", lambda *call: _WORKSPACE(*call, words))
    inputs, _ = table_problem("bfloat16", 3, 9, 16, 33, 1, 136, 8)
    inputs = {k: normal(len(k), (3, *x.shape), x.dtype) if x.ndim else x for k, x in inputs.items()}
    check((inputs, random_indices((3, 3, 16), 9)), "bfloat16", kernel="table_gemm")


def test_few_pairs_stay_on_the_gathers():
    (call,) = jaxknn.explain(CUDA.run, attend, *table_problem(slots=127, heads=4, key_heads=1))
    assert call.kernel == "gather"
    assert "512 or more" in call.reason


def test_splits_of_huge_logits_and_of_empty_slots():
    inputs, _ = table_problem("float32", 2, 2, 512, 4, 1, 4)
    inputs |= {name: np.full_like(inputs[name], 1e4) for name in ("query", "key")}
    indices = np.int32([[0, 1] * 256, [-1] * 511 + [1]])
    (output, _), gradients = CUDA.run_on(["table_sm80"], with_gradients(attend), inputs, indices)
    (want, _), expected = oracle(with_gradients(attend), inputs, indices)
    assert_close((output, gradients["value"]), (want, expected["value"]))


def test_partial_gradients_may_overflow_float16():
    """The two queries' shares of the value's gradient are each past 65,504, and cancel."""
    query, key = np.zeros((2, 4, 16), "float16"), np.zeros((1, 1, 16), "float16")
    indices = np.int32([[0] + [-1] * 127] * 2)

    def d_value(cotangent, implementation):
        function = functools.partial(jaxknn.knn_attention, implementation=implementation)
        return jax.vjp(lambda value: function(query, key, value, indices), key)[1](cotangent)[0]

    cotangent = query + np.float16([30_000, -29_984])[:, None, None]
    assert (CUDA.run_on(["table_sm80"], d_value, cotangent) == 64).all()


@pytest.mark.gpu
def test_a_large_problem_gives_the_same_bits_each_time():
    problem = table_problem("bfloat16", 300, 400, 256, 16, 1, 64)
    assert_same_bits(check(problem, "bfloat16"), CUDA.run(with_gradients(attend), *problem))
