"""`edge_attention` and `scores` on 6x16 float32, with `Edges` built beforehand."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxknn
from benchmarks.case import Case, Workload, features
from jaxknn import Edges

_Inputs = dict[str, jax.Array]


def _ends(kind: str, nodes: int, count: int) -> np.ndarray:
    """Senders and receivers."""
    random = np.random.default_rng(0)
    ends = random.integers(0, nodes, (2, count))
    if kind == "power law":
        shares = 1 / np.arange(1, nodes + 1)
        ends = random.choice(nodes, (2, count), p=shares / shares.sum())
    if kind == "one hub":
        ends[:, count // 2 :] = nodes - 1
    return ends if kind == "unsorted" else ends[:, ends[1].argsort(kind="stable")]


def edge_workload(
    kind: str,
    shape: tuple[int, int, int],
    count: int,
    dtype: str = "float32",
    only_scores: bool = False,
) -> Workload:
    nodes, heads, dim = shape
    inputs = features(shape, dtype)
    senders, receivers = _ends(kind, nodes, count)
    edges = Edges(senders, receivers, nodes)
    is_sorted = kind != "unsorted"

    def plain_scores(x: _Inputs, edges: Edges) -> jax.Array:
        queries = x["query"].at[edges.receivers].get(indices_are_sorted=is_sorted)
        return (queries * x["key"][edges.senders]).sum(-1, dtype="f" if only_scores else None)

    def plain_attention(x: _Inputs, edges: Edges) -> jax.Array:
        segments = edges.receivers, nodes, is_sorted
        logits = plain_scores(x, edges) * dim**-0.5
        terms = jnp.exp(
            logits - jax.ops.segment_max(jax.lax.stop_gradient(logits), *segments)[edges.receivers]
        )
        totals = jnp.maximum(jax.ops.segment_sum(terms, *segments), 1)
        return (
            jax.ops.segment_sum(terms[..., None] * x["value"][edges.senders], *segments)
            / totals[..., None]
        )

    def ours(x: _Inputs, edges: Edges, **options: Any) -> jax.Array:
        if only_scores:
            return jaxknn.scores(x["query"], x["key"], edges, **options)
        return jaxknn.edge_attention(x["query"], x["key"], x["value"], edges, **options)

    # The reference's sums run one after another, and lose accuracy on a hub: it gets a sample.
    light = np.flatnonzero(np.bincount(edges.receivers, minlength=nodes) < 1000)[
        :: max(nodes // 2000, 1)
    ]
    chosen = np.flatnonzero(np.isin(edges.receivers, light))
    rows = chosen if only_scores else light
    part = Edges(edges.senders[chosen], edges.receivers[chosen], nodes)

    def reference(x: _Inputs, _: Edges) -> jax.Array:
        found = ours(x, part, implementation="reference")
        return found if only_scores else found[rows]

    if only_scores:
        del inputs["value"]
    plain = {"segments": plain_scores if only_scores else plain_attention}
    if dtype != "float32":

        def widened(x: _Inputs, edges: Edges) -> jax.Array:
            found = plain["segments"]({k: y.astype("f") for k, y in x.items()}, edges)
            return found if only_scores else found.astype(dtype)

        plain["segments, float32 scatter"] = widened
    return Workload(
        inputs, edges, ours, plain, (lambda *x: ours(*x)[rows], reference), heads * count, count
    )


def _workload(kind: str, factor: int, small: bool, only_scores: bool = False) -> Workload:
    nodes, count = (factor * size // (8 if small else 1) for size in (35_000, 800_000))
    return edge_workload(kind, (nodes, 6, 16), count, only_scores=only_scores)


def _building(small: bool) -> Workload:
    work = _workload("unsorted", 1, small)

    def build(x: _Inputs, ends: tuple[jax.Array, jax.Array]) -> Edges:
        return Edges(*ends, len(x["query"]))

    assert work.checked
    ours, reference = work.checked
    checked = (lambda x, ends: ours(x, build(x, ends))), reference
    ends = work.fixed.senders, work.fixed.receivers
    return dataclasses.replace(
        work, fixed=ends, ours=build, plain={}, checked=checked, differentiable=False, fused=False
    )


def _case(name: str, description: str, kind: str, factor: int = 1, peer: str = "") -> Case:
    return Case(
        name, description, lambda small: _workload(kind, factor, small, name == "E1s"), peer
    )


CASES = [
    _case(
        "E1s", "`scores`, 35,000 nodes, 800,000 sorted edges", "sorted", 1, "pointops2 0.34 / 2.10"
    ),
    _case(
        "E1", "`edge_attention`, the same graph", "sorted", 1, "pointops2, no softmax, 2.05 / 7.06"
    ),
    Case("E1b", "building `Edges` for E1u", _building),
    _case("E1u", "E1 unsorted", "unsorted"),
    _case("E1p", "E1 with power-law degrees on both sides", "power law"),
    _case("E1h", "E1 with half of all edges on one node", "one hub"),
    _case("E2", "ten times E1", "sorted", 10, "pointops2, no softmax, 27.9 / 117"),
]
