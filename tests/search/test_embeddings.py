"""Inner products, causal searches, and the filter on the tensor cores."""

import jax
import numpy as np
import pytest
from backends import CPU, CUDA, ON_GPU
from helpers import assert_close, assert_same_bits, normal

import jaxknn
from jaxknn._ops import searches

METRICS = "euclidean", "cosine", "dot"


def knn(k, **static):
    return lambda points, arrays, **options: jaxknn.knn(points, k, **static, **arrays, **options)


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
@pytest.mark.parametrize(
    ("count", "queries", "dim", "k"), [(200, None, 3, 7), (700, 9, 2, 40), (5, 8, 19, 3)]
)
@pytest.mark.parametrize("causal", [False, True])
def test_whole_numbers_ties_included(
    backend, either_method, causal, count, queries, dim, k, metric
):
    random = np.random.default_rng(count)
    points = random.integers(-3, 4, (count, dim)).astype("f")
    points[1], points[3] = 0, np.nan
    arrays = {"queries": random.integers(-3, 4, (queries, dim)).astype("f")} if queries else {}
    own = arrays.get("queries", points)
    every = -own @ points.T if metric == "dot" else np.linalg.norm(own[:, None] - points, axis=-1)
    sees = np.tri(len(own), count, count - len(own) if causal else count, dtype=bool)
    every = np.where(sees & ~np.isnan(every), every, 2.0**60)
    order = np.argsort(every, kind="stable")[:, :k]
    want = np.take_along_axis(every, order, 1)
    found = backend.run(knn(k, metric=metric, causal=causal), points, arrays)
    np.testing.assert_allclose(found.distances, want, rtol=2e-7)
    np.testing.assert_array_equal(found.indices, np.where(want < 2.0**60, order, -1))


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_a_product_of_zero_has_a_gradient(implementation):
    def total(points, queries):
        options = {"metric": "dot", "implementation": implementation}
        return jaxknn.knn(points, 2, queries=queries, **options).distances.sum()

    gradients = jax.grad(total, (0, 1))(np.float32([[2, 0]]), np.float32([[0, 3]]))
    assert_close(gradients, (np.float32([[0, -3]]), np.float32([[-2, 0]])))


def test_errors():
    with pytest.raises(ValueError, match="box is given with metric='dot'"):
        jaxknn.knn(np.ones((3, 2)), 1, metric="dot", box=1.0)
    with pytest.raises(TypeError, match="causal"):
        jaxknn.knn(np.ones((3, 2)), 1, causal=1)


def awkward(kind, count, dim):
    x, random = normal(0, (count, dim)), np.random.default_rng(0)
    x[5], x[6] = 0, np.nan
    match kind:
        case "clusters":
            return 100 * x[random.integers(10, 14, count)] + 1e-3 * x
        case "copies":
            return x[random.integers(4, 9, count)]
        case "scales":
            return x * np.float32(10 ** random.uniform(-30, 17, (count, 1)))
        case "one long axis":
            return x * np.float32([1e4] + [1] * (dim - 1))
        case "far":
            return x + np.float32(1e5)
    return x


def assert_filter_is_exact(k, points, arrays, **static):
    with searches.forced_method("filter"):
        found = CUDA.run_on(["tensor_filter"], knn(k, **static), points, arrays)
    assert_same_bits(found, CPU.run(knn(k, **static), points, arrays))


@pytest.mark.cuda
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["normal", "clusters", "copies", "scales", "one long axis", "far"])
def test_the_filter_loses_nothing(kind, metric):
    points = awkward(kind, 9000 if ON_GPU else 500, 40)
    assert_filter_is_exact(9, points, {} if ON_GPU else {"queries": points[:40]}, metric=metric)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dim", "k", "dtype", "static"),
    [
        (3, 1, "float32", {"exclude_self": True}),
        (130, 40, "float32", {"metric": "dot", "causal": True}),
        (70, 5, "float64", {"metric": "cosine", "causal": True, "exclude_self": True}),
    ],
)
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_filter_with_each_option(is_packed, dim, k, dtype, static):
    shape = (3, 3001) if ON_GPU else (2, 260)
    ids = {"segment_ids": np.random.default_rng(0).integers(-1, 2, shape)} if is_packed else {}
    with jax.enable_x64(dtype == "float64"):
        assert_filter_is_exact(k, normal(0, (*shape, dim), dtype), ids, **static)


@pytest.mark.cuda
@pytest.mark.parametrize("k", [128, 700, 2048])
def test_the_filter_with_many_neighbors_of_shared_points(k):
    points, queries = normal(0, (8 * k if ON_GPU else k + 300, 32)), normal(1, (2, 3, 32))
    assert_filter_is_exact(k, points, {"queries": queries}, metric="dot", causal=True)
