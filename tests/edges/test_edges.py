"""Edge lists: every implementation against the float64 reference, and that against tables."""

import functools

import jax
import numpy as np
import pytest
from backends import oracle
from helpers import (
    DTYPES,
    assert_close,
    assert_same_bits,
    attend,
    attend_edges,
    edge_problem,
    launches,
    normal,
    table_problem,
    with_gradients,
)

import jaxknn
from jaxknn import Edges

BOTH = with_gradients(attend_edges)


@with_gradients
def steps(x, ends, implementation):
    edges = Edges(ends[..., 0, :], ends[..., 1, :], (x["key"].shape[-3], x["query"].shape[-3]))
    return (
        jaxknn.scores(x["query"], x["key"], edges, implementation=implementation),
        jaxknn.softmax(x["bias"], edges, implementation=implementation),
        jaxknn.aggregate(x["bias"], x["value"], edges, implementation=implementation),
    )


CASES = {
    "plain": {"bias": False},
    "grouped": {"heads": 6, "key_heads": 2, "dim": 32, "value_dim": 8},
    "odd_dims": {"dim": 5, "value_dim": 140},
    "batched": {"batch": (2,), "dim": 8},
    "half_chunks": {"dim": 20, "value_dim": 12, "edges": 600, "hubs": True},
    "hubs": {"edges": 1500, "hubs": True, "key_heads": 1},
}


@functools.cache
def expected(function, case, dtype):
    return oracle(function, *edge_problem(dtype, **CASES[case]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES)
def test_attention(backend, case, dtype):
    with jax.enable_x64(dtype == "float64"):
        got = backend.run(BOTH, *edge_problem(dtype, **CASES[case]))
    assert got[0][0].dtype == dtype
    assert_close(got, expected(BOTH, case, dtype), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", ["batched", "half_chunks", "hubs"])
def test_the_steps(backend, case, dtype):
    assert_close(
        backend.run(steps, *edge_problem(dtype, **CASES[case])), expected(steps, case, dtype), dtype
    )


def test_a_shuffled_table_gives_the_same_attention(fused_backend):
    inputs, indices = table_problem(heads=4, key_heads=2, bias=True)
    results, gradients = oracle(with_gradients(attend), inputs, indices)
    order = np.random.default_rng(0).permutation(indices.size)
    for arrays in inputs, gradients:
        arrays["bias"] = arrays["bias"].reshape(-1, 4)[order]
    ends = np.stack([indices.ravel()[order], order // 6])
    assert_close(fused_backend.run(BOTH, inputs, ends), (results, gradients))


def test_empty_edges_and_unnamed_nodes_reach_nothing(fused_backend):
    inputs, ends = edge_problem()
    ends[:, :4] = [[2**31 - 1, 3, -(2**31), 0], [1, -7, 2, 2**30]]
    ends[0, ends[0] == 12], ends[1, ends[1] >= 17] = -1, -1
    inputs["bias"][ends[1] == 5] = -np.inf
    want = oracle(BOTH, inputs, ends)
    empty = (ends < 0).any(0) | (ends[0] >= 13) | (ends[1] >= 19)
    inputs["bias"][empty] = inputs["key"][12] = inputs["value"][12] = inputs["query"][[5, 17]] = (
        np.nan
    )
    (output, logsumexp), gradients = got = fused_backend.run(BOTH, inputs, ends)
    assert_close(got, want)
    assert not output[[5, 17, 18]].any()
    assert (logsumexp[[5, 17, 18]] == -np.inf).all()
    assert not gradients["bias"][empty].any()


@pytest.mark.parametrize(
    "sizes", [{"edges": 0, "queries": 1, "keys": 1}, {"keys": 0}, {"queries": 0}], ids=str
)
def test_zero_sizes(backend, sizes):
    inputs, ends = edge_problem(**sizes)
    (output, _), gradients = backend.run(BOTH, inputs, ends)
    assert output.shape == inputs["query"].shape
    assert not any(
        x.any() for x in jax.tree.leaves((output, gradients, backend.run(steps, inputs, ends)))
    )


@pytest.mark.parametrize("count", [1025, 10**6])
@pytest.mark.parametrize("implementation", ["kernel", "steps"])
def test_one_receiver_with_very_many_edges(count, implementation):
    inputs, ends = edge_problem(edges=count, keys=1000, queries=2, heads=1, dim=4)
    ends[1] = 1
    run = jax.jit(BOTH, static_argnums=2)
    assert_close(run(inputs, ends, implementation), oracle(BOTH, inputs, ends))
    assert_same_bits(run(inputs, ends, implementation), run(inputs, ends, implementation))


def test_softmax_is_stable_for_each_receiver(backend):
    def softmax(logits, **options):
        return jaxknn.softmax(logits, Edges([0] * 7, [1, 0, 2, 1, 2, 3, 3], (1, 4)), **options)

    logits = np.float32([-120, 0, 100, -120, 100, -1e9, -1e9])[:, None]
    assert_close(
        backend.run(softmax, logits).ravel(), np.float32([0.5, 1, 0.5, 0.5, 0.5, 0.5, 0.5])
    )


def test_from_offsets():
    edges = Edges.from_offsets([1, 3, 3, 4], [9, 0, 2, 1, 1], 3)
    assert edges.receivers.tolist() == [-1, 0, 0, 2, 3]
    assert (edges.num_nodes, repr(edges)) == ((3, 3), "Edges(of shape (5,), num_nodes=(3, 3))")
    value = np.float32([1, 10, 100]).reshape(3, 1, 1)
    assert jaxknn.aggregate(np.ones((5, 1)), value, edges).ravel().tolist() == [101, 0, 10]
    batched = jax.vmap(lambda x: Edges.from_offsets(x, np.arange(3), 3))(
        np.int32([[0, 1, 3], [0, 3, 3]])
    )
    assert batched.receivers.tolist() == [[0, 1, 1], [0, 0, 0]]


def test_bad_traced_offsets_and_corrupted_edges_stay_in_bounds(kernels):
    inputs, ends = edge_problem(edges=100)
    wild = np.int32([-(2**31), 2**31 - 1, 5, -1, 99, 100, 0, 2**30])

    def from_offsets(x, offsets, **options):
        return jaxknn.edge_attention(**x, edges=Edges.from_offsets(offsets, ends[0], 13), **options)

    assert np.isfinite(kernels.run(from_offsets, inputs, np.resize(wild, 20))).all()
    corrupted = jax.tree.map(lambda x: np.resize(wild, x.shape), Edges(*ends, (13, 19)))
    function = with_gradients(
        lambda x, edges, **options: jaxknn.edge_attention(**x, edges=edges, **options)
    )
    assert all(np.isnan(x).all() for x in jax.tree.leaves(kernels.run(function, inputs, corrupted)))


def test_layers_share_the_sorts():
    inputs, ends = edge_problem()

    def layers(x, edges):
        return jaxknn.edge_attention(
            **x | {"query": jaxknn.edge_attention(**x, edges=edges)}, edges=edges
        ).sum()

    def sorts(function, *arguments):
        return launches(jax.jit(function).lower(inputs, *arguments).compile()).count("transpose")

    assert sorts(jax.grad(layers), Edges(*ends, (13, 19))) == 0
    assert sorts(lambda x, ends: jax.grad(layers)(x, Edges(*ends, (13, 19))), ends) == 2
    assert sorts(lambda x, ends: layers(x, Edges(*ends, (13, 19))), ends) == 1


X = normal(0, (4, 2, 3))
LOOP = [0, 1, 2], [1, 2, 0]
ERRORS = {
    r"senders has shape \(3,\) and receivers has shape \(2,\)": lambda: Edges([0, 1, 2], [1, 2], 4),
    r"num_nodes is \(1, 2, 3\)": lambda: Edges(*LOOP, (1, 2, 3)),
    r"num_nodes is -1": lambda: Edges(*LOOP, -1),
    r"offsets must not decrease, but goes from 2 to 1 at index 2": lambda: Edges.from_offsets(
        [0, 2, 1], [0, 1], 2
    ),
    r"offsets runs from 0 to 3; expected 0 to 2": lambda: Edges.from_offsets([0, 3], [0, 1], 2),
    r"offsets has shape \(0,\)": lambda: Edges.from_offsets(np.zeros(0, int), [0], 2),
    r"5 senders, but key has shape \(4, 2, 3\)": lambda: jaxknn.edge_attention(
        X, X, X, Edges(*LOOP, (5, 4))
    ),
    r"3 receivers, but query": lambda: jaxknn.scores(X, X, Edges(*LOOP, (4, 3))),
    r"edges is a tuple; expected Edges": lambda: jaxknn.edge_attention(X, X, X, LOOP),
    r"bias has shape \(3,\).*bias\[\.\.\., None\]": lambda: jaxknn.edge_attention(
        X, X, X, Edges(*LOOP, 4), bias=np.ones(3)
    ),
    r"logits must be \[\.\.\., 3, heads\]": lambda: jaxknn.softmax(
        np.ones((4, 2)), Edges(*LOOP, 4)
    ),
    r"no longer belong together": lambda: jaxknn.scores(
        X, X, jax.tree.map(lambda x: x[:2], Edges(*LOOP, 4))
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


def test_indices_and_offsets_must_be_integers():
    with pytest.raises(TypeError, match="receivers has dtype float64"):
        Edges([0], [0.0], 1)
    with pytest.raises(TypeError, match="offsets has dtype float64"):
        Edges.from_offsets([0.0, 1.0], [0], 1)
