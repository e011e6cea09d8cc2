"""Empty slots, hidden NaNs and zero sizes."""

import dataclasses

import jax
import numpy as np
import pytest
from backends import oracle
from helpers import assert_close, assert_same_bits, attend, table_problem, with_gradients

import jaxknn

BOTH = with_gradients(attend)


@pytest.mark.parametrize("emptied_by", ["index", "bias"])
def test_a_query_with_only_empty_slots(fused_backend, emptied_by):
    inputs, indices = table_problem(slots=2, bias=True)
    if emptied_by == "index":
        indices[3], inputs["bias"][3] = -1, np.nan
    else:
        inputs["bias"][3] = -np.inf
    inputs["query"][3] = np.nan  # a padded point may hold anything
    (output, logsumexp), gradients = fused_backend.run(BOTH, inputs, indices)
    assert not output[3].any()
    assert (logsumexp[3] == -np.inf).all()
    assert not gradients["query"][3].any()
    assert not gradients["bias"][3].any()
    assert all(np.isfinite(x).all() for x in (output, *gradients.values()))


def test_wild_indices_are_empty(fused_backend):
    if fused_backend.name == "reference":  # on a GPU, XLA's scatter adds in no fixed order
        fused_backend = dataclasses.replace(fused_backend, platform="cpu")
    inputs, indices = table_problem(bias=True)
    wild = np.resize(np.int32([13, 14, -2, -13, 2**31 - 1, -(2**31), 2**30, 2**26]), indices.shape)
    empty = (indices < 0) | (indices % 3 == 1)
    got = fused_backend.run(BOTH, inputs, np.where(empty, wild, indices))
    assert_same_bits(got, fused_backend.run(BOTH, inputs, np.where(empty, -1, indices)))
    assert not got[1]["bias"][empty].any()


def test_wild_indices_among_more_rows_than_the_cache_holds():
    """Only then do the CPU's kernels look ahead at the next row's links."""
    inputs, indices = table_problem(queries=17_000, keys=17_000, slots=3, dim=64)
    indices[::5, 0], indices[::7, 1] = 2**31 - 1, -(2**31)
    assert_close(jax.jit(BOTH)(inputs, indices), oracle(BOTH, inputs, indices))


@pytest.mark.parametrize("implementation", ["kernel", "steps", "reference"])
@pytest.mark.parametrize(
    ("dtype", "wild"),
    [
        ("int64", 2**32),
        ("int64", 1 - 2**32),
        ("uint64", 2**63 + 1),
        ("uint32", 2**32 - 1),
        ("int8", -1),
    ],
)
def test_indices_of_any_type_never_wrap(implementation, dtype, wild):
    inputs, indices = table_problem()
    indices = indices % 13
    indices[:, 0] = -1
    want = attend(inputs, indices, implementation)
    other = indices.astype(dtype)
    other[:, 0] = wild
    assert_same_bits(attend(inputs, other, implementation), want)
    assert_same_bits(attend(inputs, jaxknn.Table(other, 13), implementation), want)
    with jax.enable_x64():
        assert_close(jax.jit(attend, static_argnums=2)(inputs, other, implementation), want)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_unnamed_and_hidden_rows_reach_nothing(fused_backend, dtype, poison):
    inputs, indices = table_problem(dtype, dim=32, bias=True)
    indices[(indices == 0) | (indices == 12)] = -1
    inputs["bias"][indices == 5, 1] = -np.inf  # key 5 is hidden from one head only
    want = oracle(BOTH, inputs, indices)
    for name in ("key", "value"):
        inputs[name][[0, 12]] = inputs[name][5, 1] = poison
    assert_close(fused_backend.run(BOTH, inputs, indices), want, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_named_nan_reaches_its_own_queries_only(fused_backend, dtype):
    inputs, indices = table_problem(dtype, dim=32)
    inputs["key"][4, 0, 3] = np.nan
    output, _ = fused_backend.run(attend, inputs, indices)
    want = np.zeros(output.shape, bool)
    want[(indices == 4).any(-1), 0] = True
    np.testing.assert_array_equal(np.isnan(output), want)


@pytest.mark.parametrize("size", ["queries", "keys", "slots", "batch"])
def test_zero_sizes(fused_backend, size):
    inputs, indices = table_problem(bias=True, **({} if size == "batch" else {size: 0}))
    if size == "batch":
        inputs["query"] = inputs["query"][None][:0]
    (output, logsumexp), gradients = fused_backend.run(BOTH, inputs, indices)
    assert output.shape == inputs["query"].shape
    assert logsumexp.shape == output.shape[:-1]
    assert not output.any()
    assert (logsumexp == -np.inf).all()
    for name, x in inputs.items():
        np.testing.assert_array_equal(gradients[name], np.zeros_like(x), strict=True)
