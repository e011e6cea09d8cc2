"""Searches in random clouds against NumPy.

Coordinates are whole multiples of a power of two, so Euclidean ranks are exact, ties included.
"""

import numpy as np
import numpy_oracle
from backends import ON_GPU

import jaxknn


def random_cloud(random, count, dim, kind):
    """The points as jaxknn gets them, and in float64 as multiples of their unit."""
    dtype, unit, origin = kind
    whole = random.integers(-20, 20, (count, dim)).astype(np.float64)
    if np.issubdtype(dtype, np.floating):
        whole[random.random(count) < 0.03, -1] = random.choice([np.nan, np.inf])
    return (whole * unit).astype(dtype) + dtype(origin), whole


def random_kind(random):
    """A dtype, a unit and an origin."""
    kinds = [(np.float32, 1, 0)] * 4 + [(np.float32, 2.0**70, 0), (np.float32, 2.0**-80, 0)]
    kinds += [(np.float16, 0.25, 0), (np.float64, 2.0**-10, 5e6), (np.int32, 1, 1_700_000_000)]
    return kinds[random.integers(len(kinds))]


def random_size(random):
    return random.choice([1, 30, 200, 600] + [5000] * ON_GPU), random.choice(
        [1, 2, 3, 3, 3, 4, 8, 19, 40]
    )


def test_neighbors(random, device):
    (count, dim), kind = random_size(random), random_kind(random)
    k, metric = int(random.choice([1, 5, 16, 32, 33, 100])), "euclidean"
    points, whole = random_cloud(random, count, dim, kind)
    given, own, box, radius = {}, whole, np.inf, np.inf
    if count > 200 * (1 + 9 * ON_GPU) or random.random() < 0.5:
        given["queries"], own = random_cloud(random, random.integers(1, 50), dim, kind)
    else:
        given["exclude_self"] = bool(random.integers(2))
    wanted = ~np.eye(len(own), count, dtype=bool) | (not given.get("exclude_self"))
    if random.random() < 0.4:
        own_ids = given["segment_ids"] = random.integers(-1, 3, count)
        if "queries" in given:
            own_ids = given["query_segment_ids"] = random.integers(-1, 4, len(own))
        wanted &= (own_ids[:, None] == given["segment_ids"]) & (given["segment_ids"] >= 0)
    if random.random() < 0.3:
        box = random.choice([16, 32, np.inf], dim)
        given["box"] = box * kind[1]
    elif kind[2] == 0 and random.random() < 0.2:
        metric = "cosine"
    elif kind[1:] == (1, 0) and random.random() < 0.4:
        metric = "dot"
    if metric == "euclidean" and random.random() < 0.4:
        radius = random.choice([0, 5, 7.5])
    elif random.random() < 0.3:
        given["causal"] = True
        wanted &= np.tri(len(own), count, count - len(own), dtype=bool)

    def search(implementation):
        options = given | {"implementation": implementation}
        if radius == np.inf:
            return jaxknn.knn(points, k, metric=metric, **options)
        return jaxknn.radius_neighbors(points, radius * kind[1], k, **options)

    distances, indices, *counts = device.run(search)
    every = numpy_oracle.distances(own, whole, box, metric)
    wanted &= every <= radius
    every = np.pad(np.where(wanted, every, np.inf), [(0, 0), (0, k)], constant_values=np.inf)
    order = np.argsort(every, kind="stable")[:, :k]
    want = np.take_along_axis(every, order, 1)
    np.testing.assert_array_equal(indices < 0, want == np.inf)
    assert (distances[indices < 0] == 2**60).all()
    if metric == "cosine":  # equal cosines round differently
        for found in distances, np.take_along_axis(every, indices, 1):
            np.testing.assert_allclose(found[indices >= 0], want[indices >= 0], atol=1e-6)
        return
    np.testing.assert_array_equal(indices, np.where(want < np.inf, order, -1))
    np.testing.assert_allclose(distances[indices >= 0], want[indices >= 0] * kind[1], rtol=2e-7)
    np.testing.assert_array_equal(counts, [wanted.sum(1)][: len(counts)])


def test_sampling_and_order(random, device):
    (count, dim), kind = random_size(random), random_kind(random)
    points, whole = random_cloud(random, count, dim, kind)
    ids, wanted = np.zeros(count, int), np.zeros(random.choice([1, 9, 40]), int)
    options = {}
    if random.random() < 0.5:
        ids, wanted = random.integers(-1, 3, count), random.integers(-1, 4, len(wanted))
        options = {"segment_ids": ids, "sample_segment_ids": wanted}

    def run(implementation):
        samples = jaxknn.farthest_point_sample(
            points, len(wanted), **options, implementation=implementation
        )
        return samples, jaxknn.morton_order(points, segment_ids=ids, implementation=implementation)

    samples, order = device.run(run)
    assert samples.tolist() == numpy_oracle.farthest_samples(whole, ids, wanted)
    assert sorted(order) == list(range(count))
    groups = np.where(np.isfinite(whole).all(-1) & (ids >= 0), ids, 3)
    assert (np.diff(groups[order]) >= 0).all()
