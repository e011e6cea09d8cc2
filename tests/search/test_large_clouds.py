"""Clouds large enough for the CUDA kernels to search a leaf at a time, and to sort in passes."""

import jax
import numpy as np
import pytest
from backends import CPU, CUDA, ON_GPU
from helpers import assert_same_bits, normal

import jaxknn

pytestmark = pytest.mark.cuda
# 128 leaves for each multiprocessor, of which the emulator has two.
COUNT = 600_011 if ON_GPU else 8_219


def cloud(kind):
    random = np.random.default_rng(0)
    points = random.random((COUNT, 3), np.float32) * np.float32(COUNT ** (1 / 3))
    if kind == "ties":
        points = np.floor(points / 1.5)
    if kind == "outliers":
        points[:40] = normal(1, (40, 3)) * 300
        points[40:50, 1] = np.nan
    return points


@pytest.mark.parametrize(
    ("kind", "k", "options"),
    [
        ("outliers", 9, {"exclude_self": True}),
        ("ties", 22, {"segment_ids": np.arange(COUNT) ** 2 % 7 - 1}),
        ("uniform", 3, {"radius": 1.5, "box": np.float32([17, np.inf, 19])}),
        ("ties", 0, {"radius": 2.0, "exclude_self": True}),
    ],
    ids=["outliers", "segments", "periodic", "counts"],
)
def test_neighbors(kind, k, options):
    def find(points, implementation):
        if "radius" in options:
            return jaxknn.radius_neighbors(
                points, max_neighbors=k, **options, implementation=implementation
            )
        return jaxknn.knn(points, k, **options, implementation=implementation)

    assert_same_bits(*(backend.run(find, cloud(kind)) for backend in (CUDA, CPU)))


@pytest.mark.parametrize("k", [5, 40])
@pytest.mark.parametrize("box", [None, 9.0])
def test_descents_through_trees_of_each_height(box, k):
    def find(points, implementation):
        queries = points[: 4000 if ON_GPU else 20] + 0.5
        return jaxknn.knn(points, k, queries=queries, box=box, implementation=implementation)

    for count in (600, 2000, 40_000, 1_100_000)[: 4 if ON_GPU else 2]:
        points = 10 * normal(count, (count, 3))
        assert_same_bits(*(backend.run(find, points) for backend in (CUDA, CPU)))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 6200, 3), "float32"),
        ((70, 45, 2), "float32"),
        ((2, 2049, 3), "float64"),
        ((1700, 7), "float64"),
        ((2, 1025, 5), "float32"),
    ],
    ids=str,
)
def test_the_order(shape, dtype):
    points = np.round(normal(0, shape, dtype), 1)
    with jax.enable_x64(dtype == "float64"):
        assert_same_bits(*(backend.run(jaxknn.morton_order, points) for backend in (CUDA, CPU)))
