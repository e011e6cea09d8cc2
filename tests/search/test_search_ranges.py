"""Search is exact in any dtype, at any scale, and far from the origin."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

import jaxknn

pytestmark = [pytest.mark.usefixtures("either_method"), pytest.mark.filterwarnings("error")]
FAR = 2.0**60


def column(*numbers, dtype=np.float32):
    return np.array(numbers, dtype)[:, None]


def scan(count=300):
    return np.random.default_rng(0).random((count, 3)) * 20 + [5e5, 5e6, 100]


@pytest.mark.parametrize("layout", ["alone", "point_at_0", "two_segments"])
def test_map_coordinates(backend, layout):
    points, ids = scan(), np.zeros(300, int)
    if layout == "point_at_0":
        points[7] = 0
    if layout == "two_segments":
        points[150:, 0] += 8000
        ids[150:] = 1
    distances, indices = backend.run(functools.partial(jaxknn.knn, points, 8, segment_ids=ids))
    want = cKDTree(points).query(points, 8)
    assert distances.dtype == np.float32
    np.testing.assert_array_equal(indices, want[1])
    np.testing.assert_allclose(distances, want[0], rtol=1e-7)


def test_map_coordinates_eagerly_in_every_search():
    points = scan(2000)
    tree, near = cKDTree(points), points - [5e5, 5e6, 100]
    np.testing.assert_array_equal(jaxknn.knn(points, 8).indices, tree.query(points, 8)[1])
    counts = jaxknn.radius_neighbors(points, 1.5, 0).counts
    np.testing.assert_array_equal(counts, tree.query_ball_point(points, 1.5, return_length=True))
    assert (
        jaxknn.farthest_point_sample(points, 200) == jaxknn.farthest_point_sample(near, 200)
    ).all()
    dense = points[0] + near / 100
    steps = np.linalg.norm(np.diff(dense[np.asarray(jaxknn.morton_order(dense))], axis=0), axis=-1)
    assert np.median(steps) < 0.03
    assert not jax.config.jax_enable_x64


def test_float32_queries_have_gradients_among_float64_points():
    points = scan(40)
    queries = (points[:6] + 1).astype(np.float32).reshape(2, 3, 3)

    def total(queries):
        return jaxknn.knn(points, 1, queries=queries).distances.sum()

    apart = queries - points[cKDTree(points).query(queries)[1]]
    want = apart / np.linalg.norm(apart, axis=-1, keepdims=True)
    for gradient in jax.grad(total), jax.jit(jax.vmap(jax.grad(jax.jit(total)))):
        assert_close(gradient(queries), want)
    assert np.isfinite(jax.hessian(jax.jit(total))(queries[0])).all()


@pytest.mark.parametrize(
    ("dtype", "origin"),
    [
        ("int32", 1_700_000_000),
        ("uint32", 4_000_000_000),
        ("int32", -(2**31)),
        ("int64", 1_700_000_000 * 10**9),
        ("uint64", 2**64 - 31),
    ],
)
@pytest.mark.parametrize("traced", [False, True])
def test_large_integers(backend, dtype, origin, traced):
    points = column(*(origin + x for x in (0, 10, 11, 30)), dtype=dtype)

    def search(given, **options):
        return jaxknn.knn(given if traced else points, 1, exclude_self=True, **options)

    with jax.enable_x64(traced and points.itemsize == 8):
        distances, indices = backend.run(search, points if traced else None)
    assert (distances.ravel().tolist(), indices.ravel().tolist()) == ([10, 1, 1, 19], [1, 2, 1, 2])


def test_integers_under_vmap_and_export():
    points = 1_700_000_000 + np.stack(
        [column(0, 10, 11, dtype=np.int32), column(5, 0, 4, dtype=np.int32)]
    )
    search = jax.jit(jax.vmap(jax.jit(lambda x: jaxknn.knn(x, 2).distances[:, 1])))
    exported = jax.export.export(search, disabled_checks=jaxknn.export_checks())(points)
    assert search(points).tolist() == exported.call(points).tolist() == [[10, 1, 1], [1, 4, 1]]


def test_integers_that_float64_cannot_hold():
    points = column(3, 4, 2**62, dtype=np.int64)
    with pytest.raises(ValueError, match=r"points has integers that lie over 2\^53 from other"):
        jaxknn.knn(points, 2)
    assert jaxknn.knn(points, 2, segment_ids=[0, 0, -1]).distances[:2, 1].tolist() == [1, 1]
    with jax.enable_x64():
        assert (jax.jit(jaxknn.knn, static_argnums=1)(points, 2).indices == -1).all()


def test_the_radius_applies_to_the_rounded_distance_of_float64_points():
    points = scan(60)
    distances, _ = jaxknn.knn(points, 60, queries=points[:1])
    within = jax.vmap(lambda r: jaxknn.radius_neighbors(points, r, 0, queries=points[:1]).counts[0])
    assert within(distances[0]).tolist() == list(range(1, 61))
    assert within(np.nextafter(distances[0, 1:], 0)).tolist() == list(range(1, 60))


def test_squares_that_overflow_or_underflow(backend):
    def search(huge, tiny, origin, **options):
        within = [
            jaxknn.radius_neighbors(x, r, 2, queries=origin, **options).counts
            for x, r in [(tiny, 1e-25), (tiny, 2.5e-25), (huge, 2e20)]
        ]
        return jaxknn.knn(huge, 2, queries=origin, **options), jnp.concatenate(within)

    (distances, indices), counts = backend.run(
        search, column(3e20, 1e20), column(2e-25, 3e-25), column(0)
    )
    assert (indices.tolist(), counts.tolist()) == ([[1, 0]], [0, 1, 1])
    np.testing.assert_allclose(distances, [[1e20, 3e20]], rtol=2e-7)


@pytest.mark.parametrize(("dtype", "exponent"), [("float32", 90), ("float64", 900)])
def test_all_scales_in_one_cloud(backend, dtype, exponent):
    """No common factor could bring these into range."""
    unit = np.random.default_rng(0).integers(1, 200, (3, 50, 3)).astype(np.float64)
    scales, ids = 2.0 ** np.array([-exponent, 0, exponent]), np.arange(150) // 50
    points = (unit * scales[:, None, None]).reshape(150, 3).astype(dtype)

    def search(points, **options):
        wanted = np.arange(30) % 3
        samples = jaxknn.farthest_point_sample(
            points, 30, segment_ids=ids, sample_segment_ids=wanted, **options
        )
        return (
            jaxknn.knn(points, 4, segment_ids=ids, **options),
            samples,
            jaxknn.knn(points, 4, **options),
        )

    with jax.enable_x64(dtype == "float64"):
        (distances, indices), samples, together = backend.run(search, points)
        want_samples = backend.run(search, unit.reshape(150, 3).astype(dtype))[1]
    every = np.concatenate([cdist(x, x) for x in unit])
    np.testing.assert_array_equal(indices, every.argsort(kind="stable")[:, :4] + 50 * ids[:, None])
    np.testing.assert_allclose(distances, np.sort(every)[:, :4] * scales[ids, None], rtol=2e-7)
    np.testing.assert_array_equal(samples, want_samples)
    np.testing.assert_array_equal(together.indices[:50], indices[:50])


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**70])
def test_gradients_at_extreme_scales(scale):
    gradient = jax.jit(jax.grad(lambda x: jaxknn.knn(x, 3).distances.sum()))
    assert_close(gradient(normal(0, (9, 2)) * np.float32(scale)), gradient(normal(0, (9, 2))))


@pytest.mark.parametrize("dtype", ["uint32", "int64", "uint64"])
def test_segment_ids_past_int32(backend, dtype):
    top = np.iinfo(dtype).max
    ids, others = np.array([top, 2**31, top, 2**31, 5], dtype), np.array([2**31, top - 1], dtype)

    def search(points, ids, others, **options):
        options["segment_ids"] = ids
        return (
            jaxknn.knn(points, 1, exclude_self=True, **options).indices[:, 0],
            jaxknn.knn(points, 1, queries=points[:2], query_segment_ids=others, **options).indices[
                :, 0
            ],
            jaxknn.farthest_point_sample(points, 2, sample_segment_ids=others, **options),
            jaxknn.morton_order(points, **options),
        )

    points, want = column(0, 1, 2, 3, 4), [[2, 3, 0, 1, -1], [1, -1], [1, -1], [4, 1, 3, 0, 2]]
    assert [x.tolist() for x in search(points, ids, others)] == want
    with jax.enable_x64(ids.itemsize == 8):
        assert [x.tolist() for x in backend.run(search, points, ids, others)] == want


@pytest.mark.parametrize("traced", ["box", "radius"])
def test_a_traced_radius_above_half_the_box_shows(backend, traced):
    def search(number, **options):
        radius, box = (2.0, number) if traced == "box" else (6 / number, 3.0)
        ids = np.int32([0, 0, 0, -1])
        return jaxknn.radius_neighbors(
            column(0, 1.4, np.nan, 1),
            radius,
            2,
            box=box,
            exclude_self=True,
            segment_ids=ids,
            **options,
        )

    distances, indices, counts = backend.run(search, np.float32(3))
    assert counts.tolist() == [2**31 - 1, 2**31 - 1, 0, 0]
    assert indices.tolist() == [[1, -1], [0, -1], [-1, -1], [-1, -1]]
    np.testing.assert_array_equal(distances, np.where(indices < 0, FAR, np.nan))
    assert backend.run(search, np.float32(4)).counts.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_empty_slots_spoil_no_gradient(implementation):
    points, x = normal(0, (3, 2)), normal(1, (3, 1, 4))

    def loss(weight, points, k):
        distances, indices = jaxknn.knn(points, k, implementation=implementation)
        bias = -(weight * distances + jnp.square(distances / weight) / 8)[..., None]
        return jnp.square(jaxknn.knn_attention(x, x, x, indices, bias=bias)).sum()

    assert_close(*(jax.grad(loss, (0, 1))(1.5, points, k) for k in (4, 3)))
    distances, pullback = jax.vjp(
        lambda x: jaxknn.knn(x, 4, implementation=implementation).distances, points
    )
    assert (distances[:, 3] == FAR).all()
    assert not pullback(np.float32([[0, 0, 0, np.nan]] * 3))[0].any()


@pytest.mark.parametrize("options", [{"box": True}, {"metric": "cosine"}], ids=str)
def test_derivatives_among_float64_points_equal_those_with_x64(options):
    points = normal(0, (9, 2), "float64") + [7e6, 0] * np.array("box" in options)

    def total(queries, box):
        given = options | ({"box": box} if "box" in options else {})
        return jnp.sin(jaxknn.knn(points, 3, queries=queries, **given).distances).sum()

    arguments = normal(1, (4, 2)), np.float32([3.5, np.inf])
    derivatives = jax.jit(lambda *x: (jax.grad(total, (0, 1))(*x), jax.hessian(total)(*x)))
    got = derivatives(*arguments)
    with jax.enable_x64():
        assert_close(got, derivatives(*(x.astype(np.float64) for x in arguments)))
