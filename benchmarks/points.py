"""Point clouds and their neighbors, made without jaxknn."""

import functools

import numpy as np
from scipy.spatial import cKDTree

from examples import motorcycle


@functools.cache
def scan() -> np.ndarray:
    """The motorcycle's 343,274 points, row by row."""
    return motorcycle.points()[0]


def uniform(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def shuffled(points: np.ndarray) -> np.ndarray:
    return points[np.random.default_rng(0).permutation(len(points))]


def in_morton_order(points: np.ndarray) -> np.ndarray:
    offsets = points - points.min(0)
    cells = (offsets * (1023 / offsets.max())).astype(np.int32)
    codes = np.zeros(len(points), np.int32)
    for bit in range(30):
        codes |= (cells[:, bit % 3] >> bit // 3 & 1) << bit
    return points[codes.argsort(kind="stable")]


def sphere(count: int) -> np.ndarray:
    """A Fibonacci lattice, in Morton order."""
    height, angle = 1 - (2 * np.arange(count) + 1) / count, np.pi * (3 - 5**0.5) * np.arange(count)
    ring = np.sqrt(1 - height**2) * np.exp(1j * angle)
    return in_morton_order(np.c_[ring.real, ring.imag, height].astype(np.float32))


def nearest(points: np.ndarray, k: int) -> np.ndarray:
    if points.ndim > 2:
        return np.stack([nearest(cloud, k) for cloud in points])
    return cKDTree(points).query(points, k, workers=-1)[1].astype(np.int32)
