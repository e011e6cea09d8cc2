"""`Table` and its order by key."""

import jax
import numpy as np
import pytest
from helpers import (
    assert_same_bits,
    attend,
    launches,
    random_indices,
    table_problem,
    with_gradients,
)

import jaxknn


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        ((1, 1), 1),
        ((0, 3), 4),
        ((3, 0), 4),
        ((5, 3), 0),
        ((0, 5, 3), 4),
        ((300, 7), 2),
        ((3, 2, 100, 9), 1500),
        ((2, 0, 3), 100_000),
        ((50, 4), 100_000),  # the GPU's sort has two levels
        ((2, 900, 10), 2559),  # the most digits of one level
        ((900, 10), 2560),
        ((2, 15_000, 10), 200),
        ((20_000, 8), 70_000),  # several CPU threads on one table
    ],
    ids=str,
)
def test_order_is_the_stable_sort_by_key(kernels, shape, keys):
    assert_sorts(kernels, random_indices(shape, keys), keys)


@pytest.mark.parametrize(("slots", "keys"), [(8192, 4096), (300_000, 9000), (40_000, 2560 << 10)])
def test_hubs_and_padding_keep_their_order(kernels, slots, keys):
    rng = np.random.default_rng(0)
    kinds = rng.integers(0, keys, slots), rng.integers(1020, 1030, slots), keys - 1, -1
    assert_sorts(kernels, np.choose(rng.integers(0, 4, slots), kinds).reshape(-1, 4), keys)


def assert_sorts(kernels, indices, keys):
    shape = indices.shape
    table = kernels.run(lambda x, implementation: jaxknn.Table(x, keys), indices)
    _, offsets, order, _ = jax.tree.leaves(table)
    for entry in np.ndindex(shape[:-2]):
        flat = indices[entry].ravel()
        flat = np.where((flat >= 0) & (flat < keys), flat, keys)
        np.testing.assert_array_equal(order[entry], np.argsort(flat, kind="stable"))
        np.testing.assert_array_equal(offsets[entry], np.sort(flat).searchsorted(range(keys + 1)))
    assert offsets.shape == (*shape[:-2], keys + 1)


def test_a_table_is_its_indices():
    inputs, indices = table_problem()
    table = jaxknn.Table(indices, np.int64(13))
    np.testing.assert_array_equal(table.indices, indices)
    assert table.num_keys == 13
    assert repr(table) == "Table(indices of shape (19, 6), num_keys=13)"
    both = jax.jit(with_gradients(attend))
    assert_same_bits(both(inputs, table), both(inputs, indices))


def test_layers_share_one_sort():
    inputs, indices = table_problem()

    def two_layers(inputs, table):
        return attend(inputs | {"query": attend(inputs, table)[0]}, table)[0].sum()

    def sorts(function, table):
        return launches(jax.jit(function).lower(inputs, table).compile()).count("transpose")

    assert sorts(jax.grad(two_layers), jaxknn.Table(indices, 13)) == 0
    assert sorts(lambda x, i: jax.grad(two_layers)(x, jaxknn.Table(i, 13)), indices) == 1
    assert sorts(jax.grad(two_layers), indices) == 1
    assert sorts(lambda x, i: two_layers(x, jaxknn.Table(i, 13)), indices) == 0


def test_a_corrupted_table_stays_in_bounds(kernels):
    inputs, indices = table_problem(bias=True)
    leaves, structure = jax.tree.flatten(jaxknn.Table(indices, 13))
    wild = np.int32([-(2**31), 2**31 - 1, 5, -1, 113, 114, 0, 2**30])
    table = structure.unflatten([indices, *(np.resize(wild, x.shape) for x in leaves[1:])])
    _, gradients = kernels.run(with_gradients(attend), inputs, table)
    assert all(np.isnan(x).all() for x in gradients.values())
