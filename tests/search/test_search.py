"""`knn` and `radius_neighbors`, against brute force in float64 and against scipy."""

import functools

import jax
import numpy as np
import pytest
from backends import CPU, CUDA, NARROW_CPU
from helpers import assert_close, assert_same_bits, normal
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy.spatial import cKDTree

import jaxknn
from jaxknn._ops import searches

inf, nan, FAR = np.inf, np.nan, 2.0**60
pytestmark = pytest.mark.usefixtures("either_method")


def lattice(seed, count, dim, size=6):
    """Every distance is exact, and there are many ties and duplicates."""
    return np.random.default_rng(seed).integers(-size, size, (count, dim)).astype(np.float32)


def brute_force(
    points,
    k,
    queries=None,
    segment_ids=None,
    query_segment_ids=None,
    exclude_self=False,
    box=inf,
    radius=inf,
):
    own = points if queries is None else queries
    with np.errstate(invalid="ignore"):
        apart = np.abs(own[:, None].astype(np.float64) - points) % box
        distances = np.linalg.norm(np.minimum(apart, box - apart), axis=-1)
    wanted = distances <= radius
    if segment_ids is not None:
        own_ids = segment_ids if queries is None else query_segment_ids
        wanted &= (own_ids[:, None] == segment_ids) & (segment_ids >= 0)
    if exclude_self:
        np.fill_diagonal(wanted, False)
    distances = np.pad(np.where(wanted, distances, inf), [(0, 0), (0, k)], constant_values=inf)
    order = np.argsort(distances, kind="stable")[:, :k]
    distances = np.take_along_axis(distances, order, 1)
    return np.minimum(distances, FAR), np.where(distances < inf, order, -1), wanted.sum(1)


def search(backend, points, k, radius=None, exclude_self=False, metric="euclidean", **arrays):
    def function(points, radius, arrays, **options):
        options |= arrays | {"exclude_self": exclude_self}
        if radius is None:
            return jaxknn.knn(points, k, metric=metric, **options)
        return jaxknn.radius_neighbors(points, radius, k, **options)

    return backend.run(function, np.asarray(points), radius, arrays)


def assert_exact(got, want):
    np.testing.assert_allclose(got[0], want[0], rtol=3e-7)
    for found, expected in zip(got[1:], want[1:], strict=False):
        np.testing.assert_array_equal(found, expected)


def random_problem(seed):
    random = np.random.default_rng(seed)
    count, dim = random.choice([5, 33, 200, 1100]), random.choice([1, 2, 3, 3, 5, 11])
    points, options = lattice(seed, count, dim), {}
    points[random.random(count) < 0.03, -1] = random.choice([nan, inf, -inf])
    if count > 200 or random.random() < 0.5:
        options["queries"] = lattice(seed + 1, random.integers(1, 40), dim, 8)
        options["queries"][3:4] = nan
    else:
        options["exclude_self"] = bool(random.integers(2))
    if random.random() < 0.5:
        options["segment_ids"] = 1000 * random.integers(-1, 3, count)
        if "queries" in options:
            options["query_segment_ids"] = 1000 * random.integers(-1, 4, len(options["queries"]))
    if random.random() < 0.5:
        options["box"] = random.choice(np.float32([7, 9, inf]), dim)
    if random.random() < 0.5:
        options["radius"] = random.choice(np.float32([0, 2, 3.5]))
    return points, int(random.choice([0, 1, 7, 32, 33, 90])), options


@given(st.integers(0, 2**16))
def test_random_problems_ties_included(backend, seed):
    points, k, options = random_problem(seed)
    assert_exact(search(backend, points, k, **options), brute_force(points, k, **options))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("dim", "k", "options"), [(3, 9, {}), (6, 40, {"box": 0.7}), (4, 5, {"metric": "cosine"})]
)
@pytest.mark.cuda
def test_all_kernels_give_the_same_bits(dtype, dim, k, options):
    points = normal(0, (150, dim), dtype)
    points[:40] *= 1e-21 if dtype == "float32" else 1e-160  # their squares are subnormal
    with jax.enable_x64(dtype == "float64"):
        first, *others = (
            search(backend, points, k, **options) for backend in (CPU, NARROW_CPU, CUDA)
        )
    assert first.distances.dtype == dtype
    assert_same_bits(others, [first, first])


@pytest.mark.parametrize("box", [None, 1.0])
@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_against_scipy(x64, implementation, box):
    points = np.random.default_rng(0).random((2, 3000, 3)) ** 3
    distances, indices, counts = jaxknn.radius_neighbors(
        points, 0.05, 12, box=box, implementation=implementation
    )
    for entry, cloud in enumerate(points):
        tree = cKDTree(cloud, boxsize=box)
        want = tree.query(cloud, 12, distance_upper_bound=0.05)
        np.testing.assert_allclose(distances[entry], np.minimum(want[0], FAR), atol=1e-15)
        np.testing.assert_array_equal(indices[entry], np.where(want[1] == 3000, -1, want[1]))
        np.testing.assert_array_equal(
            counts[entry], tree.query_ball_point(cloud, 0.05, return_length=True)
        )


@pytest.mark.parametrize("k", [1, 16, 50, 300])
def test_densities_that_change_from_one_query_to_the_next(k):
    """The CPU's tree starts from the last query's reach. Whole numbers make exact ties."""
    random = np.random.default_rng(0)
    points = random.integers(-2, 3, (1500, 3)) * 5 ** random.integers(0, 4, (1500, 1))
    squared = np.square(points[:, None] - points).sum(-1)
    with searches.forced_method("tree"):
        found = CPU.run_on(["tree"], functools.partial(jaxknn.knn, k=k), points.astype("f"))
    np.testing.assert_array_equal(found.indices, np.argsort(squared, stable=True)[:, :k])


def test_counting_alone_in_a_cloud_of_several_chunks():
    found = jaxknn.radius_neighbors(np.ones((3000, 3)), 1.0, 0, implementation="reference")
    assert found.indices.shape == (3000, 0) and (found.counts == 3000).all()


def test_many_neighbors(backend):
    points = lattice(0, 1300, 3, 30)
    for count, k in (300, 256), (1300, 1024):
        got = search(backend, points[:count], k, queries=points[:3])
        assert_exact(got, brute_force(points[:count], k, points[:3]))


def test_small_cases_that_others_got_wrong(backend):
    find = functools.partial(search, backend)
    assert find(np.ones((3, 2)), 1, exclude_self=True).indices.tolist() == [[1], [0], [0]]
    assert find([[0, 0], [1e5, 1e5]], 2, queries=np.ones((1, 2))).indices.tolist() == [[0, 1]]
    assert find([[-1], [1]], 1, queries=np.zeros((1, 1))).indices.tolist() == [[0]]
    distances, _ = find(np.float16([[0, 0], [3, 4]]), 3)
    assert (distances.dtype, distances.tolist()) == ("float32", [[0, 5, FAR]] * 2)
    cosine = find([[1, 0], [0, 1], [0.1, 2], [0, 0]], 1, exclude_self=True, metric="cosine")
    assert cosine.indices.ravel().tolist() == [2, 2, 1, -1]
    np.testing.assert_allclose(cosine.distances[0], 1 - 0.1 / np.hypot(0.1, 2), rtol=1e-6)
    assert find([[-3e38], [3e38]], 2).indices.tolist() == [[0, 1], [1, 0]]


def test_small_radius_cases(backend):
    find = functools.partial(search, backend)
    _, indices, counts = find([[0.9], [0.5], [0.1]], 1, 1.0, queries=np.zeros((1, 1)))
    assert (indices.tolist(), counts.tolist()) == ([[2]], [3])
    _, indices, counts = find(np.ones((2, 2)), 0, 0.5)
    assert (indices.shape, counts.tolist()) == ((2, 0), [2, 2])
    distances, indices, _ = find([[10.2], [0.5]], 2, 1.0, box=10, exclude_self=True)
    assert indices.tolist() == [[1, -1], [0, -1]]
    np.testing.assert_allclose(distances[:, 0], 0.3, rtol=1e-5)
    for bad in (
        {"radius": -1.0},
        {"radius": nan},
        {"radius": 1.0, "box": 0.0},
    ):  # traced, so not refused
        assert not find(np.ones((2, 2)), 1, **bad).counts.any()


def test_the_radius_applies_to_the_returned_distance(kernels):
    points = normal(0, (60, 3))
    distances, _ = search(kernels, points, 60, queries=points[:1])

    def within(radii, **options):
        return jax.vmap(
            lambda r: jaxknn.radius_neighbors(points, r, 0, queries=points[:1], **options).counts[0]
        )(radii)

    assert kernels.run(within, distances[0]).tolist() == list(range(1, 61))
    assert kernels.run(within, np.nextafter(distances[0, 1:], 0)).tolist() == list(range(1, 60))


@pytest.mark.parametrize(
    ("points", "queries"), [((0, 3), (4, 3)), ((4, 3), (0, 3)), ((0, 5, 3), (4, 3))], ids=str
)
def test_empty_clouds(backend, points, queries):
    distances, indices, counts = search(
        backend, np.zeros(points), 2, 1.0, queries=np.zeros(queries)
    )
    assert distances.shape == indices.shape == (*counts.shape, 2) == (*points[:-2], queries[0], 2)
    assert (indices == -1).all()
    assert (distances == FAR).all()
    assert not counts.any()


@pytest.mark.parametrize("batches", [((), (3,)), ((2, 1), (3,))], ids=str)
def test_batch_axes_broadcast(backend, batches):
    points, queries = normal(0, (*batches[0], 40, 2)), normal(1, (*batches[1], 5, 2))
    got = search(backend, points, 3, queries=queries)
    batch = np.broadcast_shapes(*batches)
    for entry in np.ndindex(batch):
        one = (np.broadcast_to(x, batch + x.shape[-2:])[entry] for x in (points, queries))
        assert_exact([x[entry] for x in got], brute_force(next(one), 3, next(one)))


@pytest.mark.parametrize(
    "options", [{}, {"box": np.array([1.5, inf])}, {"metric": "cosine"}], ids=str
)
def test_distances_have_two_derivatives(x64, options):
    def distances(points, queries, factor):
        given = options | ({"box": options["box"] + factor} if "box" in options else {})
        return jaxknn.knn(points, 3, queries=queries, **given).distances

    arguments = normal(0, (2, 9, 2), "float64"), normal(1, (4, 2), "float64"), np.float64(0.1)
    check_grads(jax.jit(distances), arguments, order=2, eps=1e-6)


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_gradients_are_zero_at_zero_and_in_empty_slots(implementation):
    def total(points):
        return jaxknn.knn(points, 5, implementation=implementation).distances.sum()

    points = np.float32([[0, 0], [0, 0], [3, 4], [nan, 1]])
    assert_close(jax.grad(total)(points), np.float32([[-1.2, -1.6]] * 2 + [[2.4, 3.2], [0, 0]]))
    assert np.isfinite(jax.hessian(total)(points)).all()
