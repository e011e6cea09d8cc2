"""Sharded queries, and the operations beside fused attention, on eight simulated CPU devices."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    attend,
    attend_match,
    collectives,
    match_problem,
    normal,
    random_indices,
    table_problem,
    with_gradients,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxknn

ROWS, BATCH = P("a", None, "b"), P("a")


@pytest.fixture(params=["automatic", "explicit", "shard_map"])
def mode(request):
    return request.param


def check(mode, function, arguments, specs, out_specs, allowed=frozenset()):
    """Compares results and gradients with one device's, and gives the compiled program."""
    want = jax.jit(with_gradients(function))(*arguments)
    axis_type = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=out_specs)
    with jax.set_mesh(mesh) if mode == "explicit" else contextlib.nullcontext():
        placed = jax.device_put(arguments, jax.tree.map(lambda x: NamedSharding(mesh, x), specs))
        compiled = jax.jit(with_gradients(function)).lower(*placed).compile()
        assert_close(compiled(*placed), want)
    assert collectives(compiled) <= allowed
    return compiled


@pytest.mark.parametrize("kind", ["table", "edges", "window"])
def test_the_steps(mode, kind):
    def function(x, indices):
        neighborhood = {
            "table": lambda: jaxknn.Table(indices, 6),
            "edges": lambda: jaxknn.Edges(indices[..., 0], indices[..., 1], 6),
            "window": lambda: jaxknn.Window((3,), causal=True),
        }[kind]()
        weights = jaxknn.softmax(jaxknn.scores(x["query"], x["key"], neighborhood), neighborhood)
        return jaxknn.aggregate(weights, x["value"], neighborhood)

    inputs = {name: normal(len(name), (4, 6, 4, 3)) for name in ("query", "key", "value")}
    check(mode, function, (inputs, random_indices((4, 6, 2), 6)), (ROWS, BATCH), ROWS)


def test_merging_and_extra_keys(mode):
    def function(x):
        parts = [
            jaxknn.neighborhood_attention(**x, window=(size,), return_logsumexp=True)
            for size in (2, 3)
        ]
        return jaxknn.merge_attention(*zip(*parts, strict=True))

    names = "query", "key", "value", "extra_key", "extra_value"
    inputs = {name: normal(i, (4, 6, 4, 3)) for i, name in enumerate(names)}
    check(mode, function, (inputs,), (ROWS,), ROWS)


def test_searches_of_a_sharded_batch(mode):
    def function(points, ids):
        found = (
            *jaxknn.knn(points, 3, segment_ids=ids),
            *jaxknn.radius_neighbors(points, 1.0, 3),
            *jaxknn.knn(points, 3, metric="dot", causal=True),
            *jaxknn.periodic_neighbors(points, 2 * np.eye(3), 1.0, 3),
            jaxknn.farthest_point_sample(points, 4),
            jaxknn.farthest_point_sample(points, 4, segment_ids=ids, sample_segment_ids=ids[:, :4]),
            jaxknn.morton_order(points, segment_ids=ids),
        )
        return [jnp.nan_to_num(x.astype(float), posinf=0) for x in found]

    arguments = normal(0, (4, 20, 3)), random_indices((4, 20), 1)
    check(mode, function, arguments, (BATCH, BATCH), BATCH)


def shard_shapes(compiled, operation):
    """The shapes of the operands that a kernel is called with."""
    (line,) = re.findall(rf'custom_call_target="jaxknn_{operation}".*', compiled.as_text())
    return re.findall(r"\[([\d,]*)\]", re.search(r"operand_layout_constraints=(.*?}})", line)[1])


@pytest.mark.parametrize("implementation", ["kernel", "steps"])
@pytest.mark.parametrize("as_table", [False, True])
def test_sharded_queries_do_only_their_share(mode, implementation, as_table):
    def function(inputs, indices):
        return attend(inputs, jaxknn.Table(indices, 13) if as_table else indices, implementation)

    specs = {"query": P("a", "b"), "bias": ROWS, "key": P(), "value": P(), "scale": P()}, BATCH
    arguments = table_problem(queries=28, heads=4, key_heads=1, bias=True)
    compiled = check(mode, function, arguments, specs, P("a", "b"), {"all-reduce"})
    assert shard_shapes(compiled, "transpose") == ["7,6"]
    if implementation == "kernel":
        assert "7,2,16" in shard_shapes(compiled, "attention_backward")


def test_sharded_queries_of_a_search(mode):
    def function(x):
        return jaxknn.knn(x["points"], 3, queries=x["queries"]).distances

    inputs = {"points": normal(0, (13, 3)), "queries": normal(1, (28, 3))}
    specs = ({"points": P(), "queries": BATCH},)
    compiled = check(mode, function, (inputs,), specs, BATCH, {"all-reduce"})
    assert sorted(shard_shapes(compiled, "neighbors")) == ["13,3", "7,3"]


def test_sharded_queries_of_a_match(mode):
    inputs = match_problem(queries=(8, 3))
    specs = ({name: BATCH if name in ("query", "centers") else P() for name in inputs},)
    compiled = check(mode, attend_match(1), (inputs,), specs, BATCH, {"all-reduce"})
    assert "6,2,16" in shard_shapes(compiled, "match_backward")


@pytest.mark.parametrize("mode", ["automatic", "explicit"])
def test_a_sharded_cloud_that_attends_to_itself(mode):
    def function(x):
        distances, indices = jaxknn.knn(x[:, 0], 4)
        return jaxknn.knn_attention(x, x, x, indices, bias=-distances[..., None])

    allowed = {"all-gather", "all-reduce", "collective-permute"}  # every device needs all keys
    check(mode, function, (np.tanh(normal(0, (28, 2, 3))),), (BATCH,), BATCH, allowed)
