"""Attention with the options of real layers. Their plain forms make arrays of pairs x dim."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import cKDTree

import jaxknn
from benchmarks import points
from benchmarks.case import Case, Take, Workload, features, normal, with_each_scatter
from jaxknn import Edges

_Inputs = dict[str, jax.Array]


def _over_edges(logits: jax.Array, values: jax.Array, edges: Edges) -> jax.Array:
    segments = edges.receivers, edges.num_nodes[1]
    top = jax.ops.segment_max(jax.lax.stop_gradient(logits), *segments)
    terms = jnp.exp(logits - top[edges.receivers])
    totals = jnp.maximum(jax.ops.segment_sum(terms, *segments), 1)
    return (jax.ops.segment_sum(terms[..., None] * values, *segments) / totals[..., None]).astype(
        values.dtype
    )


def _edge_workload(
    inputs: _Inputs,
    edges: Edges,
    ours: Callable[..., jax.Array],
    plain: dict[str, Callable[..., jax.Array]],
    further_bytes: int = 0,
) -> Workload:
    """The reference gets the edges of some receivers."""
    rows = np.arange(0, edges.num_nodes[1], max(edges.num_nodes[1] // 500, 1))
    chosen = np.flatnonzero(np.isin(edges.receivers, rows))
    part = Edges(edges.senders[chosen], edges.receivers[chosen], edges.num_nodes)

    def reference(x: _Inputs, _: Edges) -> jax.Array:
        x = {name: y[chosen] if name == "pairs" else y for name, y in x.items()}
        return ours(x, part, implementation="reference")[rows]

    count, query = edges.senders.size, inputs["query"]
    forms = with_each_scatter(plain, query.dtype.name)
    checked = (lambda *x: ours(*x)[rows]), reference
    return Workload(
        inputs,
        edges,
        ours,
        forms,
        checked,
        count * query.shape[-2],
        count,
        further_bytes=further_bytes,
    )


def _graph_transformer(
    senders: int, receivers: int, degree: int, projects: bool, small: bool
) -> Workload:
    if small:  # to about 2^25 gathered numbers
        senders, receivers = (n * 2**15 // (receivers * degree) for n in (senders, receivers))
    dtype, count = "float32" if small else "bfloat16", receivers * degree
    nearest = cKDTree(points.sphere(senders)).query(points.sphere(receivers), degree, workers=-1)[1]
    edges = Edges(nearest.ravel(), np.arange(count) // degree, (senders, receivers))
    inputs = features((senders, 16, 64), dtype) | {"query": normal(0, (receivers, 16, 64), dtype)}
    inputs["pairs"] = normal(3, (count, 12) if projects else (count, 16, 64), dtype)
    if projects:
        inputs["kernel"] = normal(4, (12, 16, 64), dtype) * 12**-0.5

    def ours(x: _Inputs, edges: Edges, **options: Any) -> jax.Array:
        own = jaxknn.Projected(x["pairs"], x["kernel"]) if projects else x["pairs"]
        arguments = x["query"], x["key"], x["value"], edges
        return jaxknn.edge_attention(*arguments, pair_key=own, pair_value=own, **options)

    def of_edges(take: Take, x: _Inputs, edges: Edges) -> list[jax.Array]:
        own = jnp.tensordot(x["pairs"], x["kernel"], 1) if projects else x["pairs"]
        return [take(x[name], edges.senders) + own for name in ("key", "value")]

    def segments(take: Take, x: _Inputs, edges: Edges) -> jax.Array:
        keys, values = of_edges(take, x, edges)
        logits = (take(x["query"], edges.receivers).astype("f") * keys).sum(-1) / 8
        return _over_edges(logits, values, edges)

    def rows(take: Take, x: _Inputs, edges: Edges) -> jax.Array:
        """It relies on every receiver having the same degree."""
        keys, values = (y.reshape(receivers, degree, 16, 64) for y in of_edges(take, x, edges))
        weights = jax.nn.softmax((x["query"][:, None].astype("f") * keys).sum(-1) / 8, 1)
        return (weights[..., None] * values).sum(1).astype(dtype)

    plain: dict[str, Callable[..., jax.Array]] = {"segments": segments, "rows": rows}
    return _edge_workload(
        inputs, edges, ours, plain, projects * 16 * (16 * receivers * 12 + 8 * count)
    )


def _gatv2(small: bool) -> Workload:
    nodes, count = (n // (20 if small else 1) for n in (169_343, 2_500_000))
    senders, receivers = np.random.default_rng(0).integers(0, nodes, (2, count))
    inputs = features((nodes, 4, 64), "float32") | {"vector": normal(3, (4, 64), "float32") / 8}
    del inputs["value"]

    def ours(x: _Inputs, edges: Edges, **options: Any) -> jax.Array:
        score = jaxknn.Additive(x["vector"])
        return jaxknn.edge_attention(x["query"], x["key"], x["key"], edges, score=score, **options)

    def plain(take: Take, x: _Inputs, edges: Edges) -> jax.Array:
        keys = take(x["key"], edges.senders)
        terms = jax.nn.leaky_relu(take(x["query"], edges.receivers) + keys, 0.2)
        return _over_edges((terms * x["vector"]).sum(-1), keys, edges)

    return _edge_workload(
        inputs, Edges(senders, np.sort(receivers), nodes), ours, {"segments": plain}
    )


def _table(has_bias: bool, small: bool) -> Workload:
    indices = points.nearest(points.in_morton_order(points.scan())[: 4096 if small else None], 32)
    dtype, shape = "float32" if small else "bfloat16", (*indices.shape, 8)
    inputs = features((len(indices), 8, 32), dtype)
    inputs |= {"bias": normal(3, shape, dtype)} if has_bias else {}

    def ours(x: _Inputs, indices: jax.Array, **options: Any) -> jax.Array:
        options |= {} if has_bias else {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
        return jaxknn.knn_attention(
            x["query"], x["key"], x["value"], indices, bias=x.get("bias"), **options
        )

    def reference(x: _Inputs, indices: jax.Array) -> jax.Array:
        """The first rows, whose dropout does not depend on how many follow."""
        x = {name: y[:512] if name in ("query", "bias") else y for name, y in x.items()}
        return ours(x, indices[:512], implementation="reference")

    def plain(take: Take, x: _Inputs, indices: jax.Array) -> jax.Array:
        logits = (x["query"][:, None].astype("f") * take(x["key"], indices)).sum(-1) * 32**-0.5
        weights = jax.nn.softmax(logits + x.get("bias", 0), 1)
        if not has_bias:
            weights *= jax.random.bernoulli(jax.random.key(0), 0.9, shape) / 0.9
        return (weights[..., None] * take(x["value"], indices)).sum(1).astype(dtype)

    forms, checked = (
        with_each_scatter({"sums": plain}, dtype),
        (lambda *x: ours(*x)[:512], reference),
    )
    pairs = 8 * indices.size
    return Workload(
        inputs,
        jnp.asarray(indices),
        ours,
        forms,
        checked,
        pairs,
        indices.size,
        further_bytes=has_bias * 4 * pairs,
    )


def _weather(name: str, description: str, peer: str, *sizes: Any) -> Case:
    return Case(name, description, functools.partial(_graph_transformer, *sizes), f"anemoi {peer}")


# fmt: off
CASES = [
    _weather("A1", "542,080 senders, 40,320 receivers of degree 18, 16x64 bfloat16, a `Projected` "
             "of 12 features as pair key and value", "2.29 / 7.77", 542_080, 40_320, 18, True),
    _weather("A2", "A1 with 40,320 nodes of degree 8", "0.814 / 2.48", 40_320, 40_320, 8, True),
    _weather("A3", "A1 with 40,320 senders, and 542,080 receivers of degree 3", "5.34 / 15.7",
             40_320, 542_080, 3, True),
    _weather("A4", "A2 with one array as both", "0.458 / 1.62", 40_320, 40_320, 8, False),
    Case("K4b", "K4 with a bias for each pair and head", functools.partial(_table, True)),
    Case("K4d", "K4 with dropout 0.1", functools.partial(_table, False)),
    Case("P3", "GATv2, 169,343 nodes, 2.5M sorted edges, 4x64 float32", _gatv2),
]
# fmt: on
