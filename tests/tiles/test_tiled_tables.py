"""`Table.tiled()`: the same results for any indices, and on a GPU from the tensor cores."""

import pickle

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import CPU, CUDA, HOPPER, LARGE_BLOCK_KERNEL, ON_GPU, oracle
from flax import serialization
from helpers import (
    assert_close,
    assert_same_bits,
    attend,
    attend_tiled,
    normal,
    random_indices,
    table_problem,
    with_gradients,
)
from jax.sharding import NamedSharding, PartitionSpec

import jaxknn
from jaxknn import Table

_BAND = np.arange(70)[:, None] - np.arange(9)
INDICES = {
    "ordered": _BAND,
    "in_no_order": random_indices((70, 9), 75),
    "repeats": np.maximum(_BAND, _BAND[:, 2:3]),
    "a_hub": np.where(_BAND % 2, 33, _BAND),
    "empty_tiles": np.where(np.arange(70)[:, None] < 64, -1, _BAND),
    "long_rows": random_indices((70, 129), 75),
    "longer_rows": np.where(np.arange(512) % 50, -1, random_indices((70, 512), 75)),
    "a_batch": random_indices((2, 70, 3), 75),
}


def assert_tiled_close(got, want, inputs, dtype):
    # The scale's gradient is the sum of these terms, so its error goes by their size.
    terms = np.linalg.norm(want[1]["query"] * inputs["query"].astype(float)) / inputs["scale"]
    for _, gradients in got, want:
        gradients["scale"] = gradients["scale"] / terms
    assert_close(got, want, dtype)


@pytest.mark.parametrize("name", INDICES)
def test_the_unions_count_each_pair_once_from_both_sides(name):
    indices = INDICES[name].reshape(-1, *INDICES[name].shape[-2:])
    for table, words in zip(indices, Table(indices, 75).tiled()._arrays["unions"], strict=True):
        want, size = np.zeros((96 + 32, 96 + 32), int), {129: 64, 512: 128}.get(table.shape[1], 32)
        queries, slots = np.nonzero((table >= 0) & (table < 75))
        np.add.at(want, (queries, table[queries, slots]), 1)
        rest = np.asarray(words)[table.size // 4096 + 1 :]
        for counts, tokens in (want, 70), (want.T, 75):
            lengths = -(-tokens // size) + 1, table.size, table.size * size // 32
            offsets, listed, masks, rest = np.split(rest, np.cumsum(lengths))
            bits = (masks.reshape(size // 32, 1, -1) >> np.arange(32)[:, None] & 1).reshape(
                size, -1
            )
            got = np.zeros_like(counts)
            for tile in range(len(offsets) - 1):
                own = slice(*offsets[tile : tile + 2])
                np.add.at(got[tile * size :][:size].T, listed[own], bits[:, own].T)
                if counts.max() == 1:
                    assert len(set(listed[own])) == len(listed[own])
            np.testing.assert_array_equal(got, counts)
        assert rest.size == 0


@pytest.mark.cuda
@pytest.mark.parametrize("name", INDICES)
def test_any_indices(name):
    problem = table_problem("bfloat16", 70, 75)[0], INDICES[name].astype(np.int32)
    # Keys that a batch shares get their gradient from one joined table, which is not tiled.
    kernels = ["table_sm80"] + ["gather"] * (name == "a_batch")
    if name == "longer_rows" and ON_GPU:
        kernels = [LARGE_BLOCK_KERNEL]
    got = CUDA.run_on(kernels, with_gradients(attend_tiled), *problem)
    assert_close(got, oracle(with_gradients(attend), *problem), "bfloat16")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        ("float16", {"dim": 20, "value_dim": 40, "heads": 6, "key_heads": 2}),
        ("bfloat16", {"dim": 96, "heads": 1}),
        ("bfloat16", {"dim": 136, "value_dim": 8, "heads": 1, "slots": 128, "queries": 5}),
        ("bfloat16", {"keys": 2, "queries": 90, "heads": 1}),  # its keys' lists are split
        ("float32", {"dim": 12}),
        ("float32", {"dim": 64, "value_dim": 72, "heads": 1}),
    ],
)
def test_each_build(dtype, sizes):
    problem = table_problem(dtype, **{"queries": 35, "keys": 40} | sizes)
    got = CUDA.run_on(["table_sm80"], with_gradients(attend_tiled), *problem)
    assert_tiled_close(got, oracle(with_gradients(attend), *problem), problem[0], dtype)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "sizes"), [("bfloat16", (2, 2, 64, 24)), ("float16", (4, 2, 72, 128))]
)
def test_long_rows_on_hopper(dtype, sizes):
    inputs, indices = table_problem(dtype, 270, 140, 512, *sizes)
    indices[:, 3:], indices[128:256] = -1, -1
    got = HOPPER.run_on([LARGE_BLOCK_KERNEL], with_gradients(attend_tiled), inputs, indices)
    want = oracle(with_gradients(attend), inputs, indices)
    assert_tiled_close(got, want, inputs, dtype)


@pytest.mark.cuda
def test_a_changed_order_by_key_is_noticed_where_it_is_read():
    """Only the repair of a leak reads it."""
    inputs, indices = table_problem("bfloat16", 70, 75)
    leaves, structure = jax.tree.flatten(Table(indices, 75).tiled())
    table = structure.unflatten([*leaves[:2], leaves[2][::-1], *leaves[3:]])
    got = CUDA.run(with_gradients(attend), inputs, table)
    assert_close(got, oracle(with_gradients(attend), inputs, indices), "bfloat16")
    inputs["value"][indices.max(where=indices < 75, initial=0), 0, 0] = np.nan
    assert np.isnan(CUDA.run(with_gradients(attend), inputs, table)[1]["key"].astype("f")).all()


@pytest.mark.cuda
def test_a_batch_of_problems():
    inputs, _ = table_problem("bfloat16", 70, 75)
    inputs = {k: np.stack([x, -x]) if x.ndim else x for k, x in inputs.items()}
    for indices in INDICES["a_batch"], INDICES["a_batch"][0]:
        got = CUDA.run_on(["table_sm80"], with_gradients(attend_tiled), inputs, indices)
        assert_close(got, oracle(with_gradients(attend), inputs, indices), "bfloat16")


@pytest.mark.cuda
def test_a_bias_runs_on_the_gathers():
    problem = table_problem("bfloat16", bias=True)
    (call,) = (x for x in jaxknn.explain(CUDA.run, attend_tiled, *problem) if "att" in x.operation)
    assert call.kernel == "gather"
    assert "no bias" in call.reason


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"slots": 0}], ids=str)
@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda x: x.name)
def test_no_pairs(backend, sizes):
    problem = table_problem(**sizes)
    got = backend.run(with_gradients(attend_tiled), *problem)
    assert_close(got, oracle(with_gradients(attend), *problem))


@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda x: x.name)
def test_unions_of_other_indices_give_nan(backend):
    inputs, indices = table_problem()
    table = equinox.tree_at(lambda x: x.indices, Table(indices, 13).tiled(), indices[::-1])
    assert all(np.isnan(x).all() for x in backend.run(attend, inputs, table))


def test_it_serves_wherever_a_table_does():
    plain, x = Table(INDICES["in_no_order"], 75), normal(0, (75, 2, 4))

    def everything(x, table):
        weights = jaxknn.softmax(jaxknn.scores(x[:70], x, table), table)
        return (
            jaxknn.aggregate(weights, x, table),
            jaxknn.gather(x, table),
            jaxknn.pool(x, table),
            jaxknn.pair_reduce(lambda i, j, _: i * j, x[:70], x, table, reduce="sum"),
        )

    run = jax.jit(with_gradients(everything))
    assert_same_bits(run(x, plain.tiled()), run(x, plain))


def test_a_device_with_some_of_the_queries():
    inputs, indices = table_problem(queries=64)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    with jax.default_device(mesh.devices[0]):
        table = Table(indices, 13).tiled()
        split = jax.device_put(inputs["query"], NamedSharding(mesh, PartitionSpec("x")))
        got = jax.jit(with_gradients(attend))(inputs | {"query": split}, table)
    assert not got[0][0].is_fully_replicated
    assert_close(got, oracle(with_gradients(attend), inputs, indices))


def test_it_is_stored_as_its_indices():
    plain = Table(INDICES["long_rows"], 75)
    table = plain.tiled()
    assert table.tiled() is table
    assert repr(table) == f"{plain!r}.tiled()"
    assert table._arrays["unions"].nbytes <= 25 * plain.indices.size
    assert len(pickle.dumps(table)) < len(pickle.dumps(plain)) + 100
    assert serialization.to_bytes(table) == serialization.to_bytes(plain)
    target = Table(jnp.zeros_like(plain.indices), 75).tiled()
    assert_same_bits(pickle.loads(pickle.dumps(table)), table)
    assert_same_bits(serialization.from_bytes(target, serialization.to_bytes(plain)), table)
