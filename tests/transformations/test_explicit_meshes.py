"""On an explicit mesh, any axis of any argument may be split."""

import contextlib

import jax
import numpy as np
import pytest
from helpers import assert_close, attend, normal, table_problem, with_gradients
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxknn
from jaxknn import Edges, Table, Window


def floats(*shape):
    return normal(shape, shape)


def integers(count, *shape):
    return np.random.default_rng(count).integers(0, count, shape).astype(np.int32)


def in_steps(x, logits, neighborhood, **options):
    logits += jaxknn.scores(x, x, neighborhood, **options)
    return jaxknn.aggregate(
        jaxknn.softmax(logits, neighborhood, **options), x, neighborhood, **options
    )


TOKENS, GRID, BOX = floats(2, 4, 2, 2), floats(2, 4, 4, 2, 2), np.float32([5, 6])
POINTS, IDS, ENDS = floats(2, 4, 2), integers(2, 2, 4), integers(4, 2, 6)
CALLS = {
    "table": (
        lambda q, k, bias, i, **o: jaxknn.knn_attention(q, k, k, Table(i, 4), bias=bias, **o),
        (TOKENS, -TOKENS, TOKENS / 2, integers(5, 2, 4, 2)),
    ),
    "edges": (
        lambda x, bias, i, j, **o: jaxknn.edge_attention(x, x, x, Edges(i, j, 4), bias=bias, **o),
        (TOKENS, floats(2, 6, 2), ENDS, integers(3, 2, 6)),
    ),
    "offsets": (
        lambda i, **o: jaxknn.edge_attention(
            TOKENS[:, :3], TOKENS, TOKENS, Edges.from_offsets(i, ENDS, 4), **o
        ),
        (np.int32([[0, 1, 3, 6], [0, 2, 2, 5]]),),
    ),
    "window": (
        lambda q, k, bias, mask, extra, **o: jaxknn.neighborhood_attention(
            q,
            k,
            k,
            (2, 3),
            position_bias=bias,
            key_mask=mask,
            extra_key=extra,
            extra_value=extra,
            **o,
        ),
        (GRID, -GRID, floats(2, 3, 5), floats(2, 4, 4) > -1, TOKENS),
    ),
    "sequence": (
        lambda q, k, ids, lengths, offset, **o: [
            jaxknn.neighborhood_attention(
                x, k, k, window, lengths=lengths, query_offset=offset, **given, **o
            )
            for x, window, given in [
                (q, jaxknn.Window((3,), causal=True), {"segment_ids": ids}),
                (q.sum(1, keepdims=True), jaxknn.Window((3,), causal=True), {"segment_ids": ids}),
                (q, jaxknn.Window((3,), causal=True, prefix=2), {"key_mask": ids > 0}),
            ]
        ],
        (
            floats(2, 10, 2, 4),
            floats(2, 12, 2, 4),
            np.int32(floats(2, 12) > 0),
            np.int32([[11], [7]]),
            np.int32([2, 0]),
        ),
    ),
    "match": (
        lambda q, k, at, **o: jaxknn.match_attention(q, k, k, at, 1, return_weights=True, **o),
        (GRID, -GRID, 1.5 + GRID / 4),
    ),
    "table_steps": (
        lambda x, logits, i, **o: in_steps(x, logits, Table(i, 4), **o),
        (TOKENS, -TOKENS, integers(5, 2, 4, 2)),
    ),
    "edge_steps": (
        lambda x, logits, i, **o: in_steps(x, logits, Edges(i, (i + 1) % 4, 4), **o),
        (TOKENS, floats(2, 6, 2), ENDS),
    ),
    "window_steps": (
        lambda x, **o: in_steps(x, 0, Window((2, 2), causal=True), **o),
        (GRID,),
    ),
    "merge": (
        lambda a, b, c, d, **o: jaxknn.merge_attention([a, b], [c, d], **o),
        (TOKENS, -TOKENS, POINTS, -POINTS[0]),
    ),
    "knn": (
        lambda x, y, ids, box, **o: (
            jaxknn.knn(
                x, 2, queries=y, segment_ids=ids * 0, query_segment_ids=ids * 0, box=box, **o
            ).distances
        ),
        (POINTS, -POINTS, IDS.astype(np.uint32), BOX),
    ),
    "mapped_gradient": (
        lambda x, y, **o: jax.vmap(
            jax.grad(
                lambda x: (
                    jaxknn.knn(x, 2, **o).distances + jaxknn.knn(y, 2, queries=x, **o).distances
                ).sum()
            )
        )(x),
        (POINTS, -POINTS[0]),
    ),
    "radius": (
        lambda x, box, **o: jaxknn.radius_neighbors(x, 2, 2, box=box, **o).counts / 1,
        (integers(9, 2, 4, 2), BOX),
    ),
    "causal_products": (
        lambda x, y, **o: jaxknn.knn(x, 2, queries=y, metric="dot", causal=True, **o).distances,
        (POINTS, -POINTS),
    ),
    "images": (
        lambda x, cell, ids, **o: (
            jaxknn.periodic_neighbors(x, cell, 2, 2, segment_ids=ids, **o).vectors
        ),
        (POINTS, 3 * np.eye(2, dtype="f") + floats(2, 2, 2, 2) / 4, IDS),
    ),
    "sample": (
        lambda x, i, j, **o: (
            jaxknn.farthest_point_sample(x, 4, segment_ids=i, sample_segment_ids=j, **o) / 1
        ),
        (POINTS, IDS, 1 - IDS),
    ),
}
MESH = jax.make_mesh((2,), ("devices",), devices=jax.devices("cpu")[:2])


def program(name, implementation):
    function, given = CALLS[name]

    def with_gradients(*arguments):
        varied = {i: x for i, x in enumerate(arguments) if x.dtype == np.float32}

        def call(varied):
            return function(
                *(varied.get(i, x) for i, x in enumerate(arguments)), implementation=implementation
            )

        results, pullback = jax.vjp(call, varied)
        return results, pullback(results)

    return jax.jit(with_gradients), given


def placed(arguments, splits):
    """`splits` has the axis to split, by the number of its argument."""
    specs = [
        P(*[None] * splits[i], "devices") if i in splits else P() for i in range(len(arguments))
    ]
    return [
        jax.device_put(x, NamedSharding(MESH, spec))
        for x, spec in zip(arguments, specs, strict=True)
    ]


def splits_of(arguments):
    return [
        {i: axis}
        for i, x in enumerate(arguments)
        for axis in range(x.ndim)
        if x.shape[axis] % 2 == 0
    ]


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
@pytest.mark.parametrize("name", CALLS)
def test_every_single_split_is_typed(name, implementation):
    function, arguments = program(name, implementation)
    for number, split in enumerate(splits_of(arguments)):
        with jax.set_mesh(MESH) if number % 2 else contextlib.nullcontext():
            assert jax.tree.leaves(function.trace(*placed(arguments, split)).out_info)


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("table", {2: 2, 3: 2}),
        ("edges", {1: 1, 2: 1, 3: 1}),
        ("offsets", {0: 1}),
        ("window", {0: 2, 1: 2, 3: 2}),
        ("sequence", {1: 1, 2: 1, 3: 0, 4: 0}),
        ("match", {0: 2, 2: 2}),
        ("edge_steps", {1: 1, 2: 1}),
        ("window_steps", {0: 2}),
        ("merge", {0: 1, 2: 1}),
        ("knn", {1: 1, 2: 1}),
        ("mapped_gradient", {0: 0}),
        ("radius", {0: 0}),
        ("causal_products", {1: 1}),
        ("images", {0: 1, 1: 1}),
        ("sample", {2: 1}),
    ],
)
def test_results(name, splits, implementation):
    function, arguments = program(name, implementation)
    want = function(*arguments)
    with jax.set_mesh(MESH):
        assert_close(function(*placed(arguments, splits)), want)


def test_a_whole_call_inside_a_mesh_may_do_more_than_launch():
    """This one joins the entries that share their keys."""
    inputs, indices = table_problem()
    inputs["query"] = normal(0, (2, *inputs["query"].shape))
    want = with_gradients(attend)(inputs, indices, "reference")
    mesh = jax.make_mesh(
        (8,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        placed = jax.device_put((inputs, indices), P())
        assert_close(jax.jit(with_gradients(attend))(*placed), want)
