"""Search under JAX's transformations, at scale, and on bad arguments."""

import jax
import numpy as np
import pytest
from helpers import assert_same_bits, launches, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.spatial import cKDTree

import jaxknn

POINTS = normal(0, (8, 3))
IDS = np.zeros(8, int)


def everything(points, ids):
    return (
        jaxknn.knn(points, 3, segment_ids=ids),
        jaxknn.radius_neighbors(points, 1.0, 2, box=4.0),
        jaxknn.farthest_point_sample(points, 4, segment_ids=ids, sample_segment_ids=ids[..., :4]),
        jaxknn.morton_order(points, segment_ids=ids),
    )


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
def test_vmap_equals_a_loop_in_one_launch_each(either_method, axes):
    batches = normal(0, (3, 40, 2)), (normal(1, (3, 40)) > 0).astype(np.int32)
    arguments = [x if axis == 0 else x[0] for x, axis in zip(batches, axes, strict=True)]
    mapped = jax.jit(jax.vmap(everything, axes))
    assert launches(mapped.lower(*arguments)) == ["neighbors", "neighbors", "order", "sample"]
    for i in range(3):
        one = [x if axis is None else x[i] for x, axis in zip(arguments, axes, strict=True)]
        assert_same_bits(jax.tree.map(lambda x, i=i: x[i], mapped(*arguments)), everything(*one))


def test_a_sharded_batch_stays_sharded():
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    arguments = normal(0, (4, 40, 2)), (normal(1, (4, 40)) > 0).astype(np.int32)
    placed = jax.device_put(arguments, NamedSharding(mesh, P("batch")))
    compiled = jax.jit(everything).lower(*placed).compile()
    assert "all-gather" not in compiled.as_text()
    assert_same_bits(compiled(*placed), everything(*arguments))


def test_export_and_other_platforms():
    exported = jax.export.export(jax.jit(everything), disabled_checks=jaxknn.export_checks())(
        POINTS, IDS
    )
    assert_same_bits(exported.call(POINTS, IDS), everything(POINTS, IDS))
    assert launches(jax.jit(everything).trace(POINTS, IDS).lower(lowering_platforms=("tpu",))) == []


def test_a_deep_tree_with_an_outlier_against_scipy():
    points = np.random.default_rng(0).random((200_000, 3), np.float32)
    points[77] = 1e9
    distances, indices = jaxknn.knn(points, 5)
    rows = np.arange(0, 200_000, 50)
    want = cKDTree(points).query(points[rows], 5)
    np.testing.assert_allclose(distances[rows], want[0], rtol=1e-6)
    np.testing.assert_array_equal(indices[rows], want[1])


def test_a_million_copies_of_one_point():
    _, indices, counts = jaxknn.radius_neighbors(np.ones((10**6, 3)), 0.5, 2, exclude_self=True)
    assert indices[:3].tolist() == [[1, 2], [0, 2], [0, 1]]
    assert (indices[3:] == np.arange(2)).all()
    assert (counts == 10**6 - 1).all()


def test_two_samples_of_three_million_points():
    points = np.random.default_rng(0).random((3_000_000, 3), np.float32)
    points[2_999_990] = 5
    assert jaxknn.farthest_point_sample(points, 2).tolist() == [0, 2_999_990]


def test_a_batch_of_70000_tiny_clouds():
    points = normal(0, (70_000, 3, 2))
    distances = np.linalg.norm(points[:, :, None] - points[:, None], axis=-1)
    np.testing.assert_allclose(jaxknn.knn(points, 3).distances, np.sort(distances), rtol=1e-6)
    np.testing.assert_array_equal(
        jaxknn.farthest_point_sample(points, 2)[:, 1], distances[:, 0].argmax(-1)
    )


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_memory_is_far_from_quadratic(implementation):
    points = jax.ShapeDtypeStruct((100_000, 3), np.float32)
    compiled = (
        jax.jit(lambda x: jaxknn.knn(x, 16, implementation=implementation)).lower(points).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 1000 * len(points)


def test_vmap_meets_the_limits_of_a_batch():
    points = jax.ShapeDtypeStruct((32769, 32768, 3), np.float32)
    searches = (
        jaxknn.morton_order,
        lambda x: jaxknn.knn(x, 1),
        lambda x: jaxknn.farthest_point_sample(x, 1),
    )
    for search in searches:
        for function in search, jax.vmap(search), jax.vmap(jax.jit(search)):
            with pytest.raises(
                ValueError, match=r"points in the batch \(32769,\) is 1,073,774,592"
            ):
                jax.eval_shape(function, points)


ERRORS = {
    r"k is -1": lambda: jaxknn.knn(POINTS, -1),
    r"k is 2,049; the limit is 2,048": lambda: jaxknn.knn(POINTS, 2049),
    r"max_neighbors is 1\.5": lambda: jaxknn.radius_neighbors(POINTS, 1, 1.5),
    r"points has shape \(8,\).*points\[:, None\]": lambda: jaxknn.knn(POINTS[:, 0], 1),
    r"\(8, 3\) and queries has shape \(8, 2\)": lambda: jaxknn.knn(
        POINTS, 1, queries=POINTS[:, :2]
    ),
    r"\(2, 8, 3\).*\(3, 8\).*broadcast": lambda: jaxknn.knn(
        np.ones((2, 8, 3)), 1, segment_ids=np.ones((3, 8), int)
    ),
    r"segment_ids has shape \(7,\); expected \[\.\.\., 8\]": lambda: jaxknn.knn(
        POINTS, 1, segment_ids=IDS[1:]
    ),
    r"k is 1,000,000,000,000,.*; the limit is 2,048": lambda: jaxknn.knn(POINTS, 10**30),
    r"query_segment_ids is None": lambda: jaxknn.knn(POINTS, 1, queries=POINTS, segment_ids=IDS),
    r"query_segment_ids is given without queries": lambda: jaxknn.knn(
        POINTS, 1, query_segment_ids=IDS
    ),
    r"sample_segment_ids is None": lambda: jaxknn.farthest_point_sample(POINTS, 1, segment_ids=IDS),
    r"exclude_self goes by index": lambda: jaxknn.knn(POINTS, 1, queries=POINTS, exclude_self=True),
    r"metric is 'l1'": lambda: jaxknn.knn(POINTS, 1, metric="l1"),
    r"box is given with metric='cosine'": lambda: jaxknn.knn(POINTS, 1, metric="cosine", box=1),
    r"box has shape \(2,\)": lambda: jaxknn.knn(POINTS, 1, box=[1, 2]),
    r"box is 0; expected more than 0": lambda: jaxknn.knn(POINTS, 1, box=0),
    r"radius is -1": lambda: jaxknn.radius_neighbors(POINTS, -1, 1),
    r"radius is 3, more than half .* 5": lambda: jaxknn.radius_neighbors(
        POINTS, 3, 1, box=[np.inf, 5, 9]
    ),
    r"num_samples is -2": lambda: jaxknn.farthest_point_sample(POINTS, -2),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


def test_wrong_dtypes():
    with pytest.raises(TypeError, match="segment_ids has dtype float64"):
        jaxknn.knn(POINTS, 1, segment_ids=np.zeros(8))
    with pytest.raises(TypeError, match="points has dtype complex64"):
        jaxknn.knn(POINTS * 1j, 1)
