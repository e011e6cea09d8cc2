"""`farthest_point_sample` and `morton_order`."""

import jax
import numpy as np
import pytest
from backends import CPU, CUDA
from helpers import assert_same_bits, normal

import jaxknn


def by_definition(points, ids, wanted):
    nearest, found = np.where(np.isfinite(points).all(-1) & (ids >= 0), np.inf, -1), []
    for segment in wanted:
        left = np.where(ids == segment, nearest, -1)
        found.append(left.argmax() if left.max(initial=-1) >= 0 else -1)
        if found[-1] >= 0:
            with np.errstate(invalid="ignore"):
                squared = np.square(points - points[found[-1]], dtype=np.float64).sum(-1)
            nearest = np.where(ids == segment, np.fmin(nearest, squared), nearest)
            nearest[found[-1]] = -1
    return found


def sample(backend, points, count, **arrays):
    return backend.run(
        lambda x, y, **options: jaxknn.farthest_point_sample(x, count, **y, **options),
        points,
        arrays,
    )


@pytest.mark.parametrize(
    ("count", "dim", "dtype"),
    [
        (0, 3, "float32"),
        (9, 1, "float32"),
        (300, 3, "float64"),
        (200, 12, "float32"),
        (14_000, 3, "float32"),
        (4200, 4, "float64"),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_samples_ties_included(backend, either_method, count, dim, dtype, packed):
    random = np.random.default_rng(count)
    points = random.integers(-20, 20, (count, dim)).astype(dtype)
    points[:2], points[5:6, 0] = np.nan, np.inf
    ids = random.choice([-1, 2, 7, 2**30], count, p=[0.02, 0.48, 0.49, 0.01]) * packed
    wanted = random.choice([-3, 2, 5, 7, 2**30], 40, p=[0.05, 0.4, 0.05, 0.3, 0.2]) * packed
    with jax.enable_x64(dtype == "float64"):
        got = sample(
            backend,
            points,
            40,
            **({"segment_ids": ids, "sample_segment_ids": wanted} if packed else {}),
        )
    assert got.tolist() == by_definition(points, ids, wanted)


def test_duplicates_give_distinct_samples(backend, either_method):
    points = np.float32([0, 0, 1, 1])[:, None]
    assert sample(backend, points, 5).tolist() == [0, 2, 1, 3, -1]
    assert sample(backend, points, 0).shape == (0,)
    assert sample(backend, np.zeros((4200, 2)), 3).tolist() == [0, 1, 2]


def test_a_batch_of_clouds_and_of_wishes(backend, either_method):
    points, ids = normal(0, (2, 1, 50, 3)), np.arange(50) % 2
    wanted = np.int32([[0, 1, 0, 1], [1, 1, 1, 0], [0, 0, 0, 0]])
    got = sample(backend, points, 4, segment_ids=ids, sample_segment_ids=wanted)
    assert got.tolist() == [
        [by_definition(cloud[0], ids, row) for row in wanted] for cloud in points
    ]


@pytest.mark.cuda
def test_the_kernels_agree_exactly():
    points = normal(0, (4500, 3))
    for function in (lambda x, **k: jaxknn.farthest_point_sample(x, 60, **k)), jaxknn.morton_order:
        assert_same_bits(CUDA.run(function, points), CPU.run(function, points))


def test_the_order_of_a_small_lattice_is_the_z_curve(kernels):
    cells = np.random.default_rng(0).permutation(np.indices((8, 8)).reshape(2, -1).T)
    codes = sum((cells[:, 1 - bit % 2] >> bit // 2 & 1) << bit for bit in range(6))
    assert kernels.run(jaxknn.morton_order, cells / 8).tolist() == codes.argsort().tolist()


@pytest.mark.parametrize("dim", [2, 3, 10])
def test_the_order_groups_segments_and_keeps_near_points_near(backend, dim):
    points, ids = (
        normal(0, (2000, dim)) * np.float32([1, 1, 1, *[0] * 7])[:dim],
        np.arange(2000) % 3 - 1,
    )
    points[1], points[2, -1] = 1e9, np.nan
    order = backend.run(lambda x, i, **k: jaxknn.morton_order(x, segment_ids=i, **k), points, ids)
    assert sorted(order) == list(range(2000))
    ids[2] = -1
    assert ids[order].tolist() == [0] * 667 + [1] * 665 + [-1] * 668
    steps = np.linalg.norm(np.diff(points[order[:1332]], axis=0), axis=-1)
    assert np.median(steps) < 0.3 * np.median(np.linalg.norm(np.diff(points[3:], axis=0), axis=-1))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [20_000, 524_288, 700_000])
def test_clouds_past_what_registers_hold(count):
    def function(x, **options):
        return jaxknn.farthest_point_sample(x, 2000, **options)

    assert_same_bits(*(x.run(function, normal(0, (count, 3))) for x in (CUDA, CPU)))
