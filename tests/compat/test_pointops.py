"""`pointops` and `pointops2`, against their formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, with_gradients

from jaxknn.compat import pointops, pointops2

RANDOM = np.random.default_rng(0)
RECEIVERS, SENDERS = np.sort(RANDOM.integers(0, 9, 40)), RANDOM.integers(0, 9, 40)
OFFSETS = RECEIVERS.searchsorted(np.arange(10))
RELATIVE, IDX = RANDOM.integers(-1, 6, (40, 3)), RANDOM.integers(-1, 9, (7, 5))
SHAPES = {
    "q": (9, 2, 4),
    "k": (9, 2, 4),
    "c": (4,),
    "w": (40, 2),
    "tq": (5, 2, 4, 3),
    "tk": (5, 2, 4, 3),
}
SHAPES |= {"input": (9, 8), "position": (7, 5, 8), "weight": (7, 5, 3)}
INPUTS = {name: normal(i, shape) for i, (name, shape) in enumerate(SHAPES.items())}


def look_up(table):
    padded = jnp.pad(table, [(0, 1), (0, 0), (0, 0), (0, 0)])  # where -1 and 5 lead
    return sum(padded[RELATIVE[:, a], :, :, a] for a in range(3))


def to_receivers(x, rows):
    return jax.ops.segment_sum(x["w"][..., None] * rows, RECEIVERS, 9)


def products(x):
    return x["q"][RECEIVERS] * x["k"][SENDERS]


PAIRS = {
    "relation": (
        lambda x: pointops.attention_relation_step(x["q"], x["k"], x["c"], RECEIVERS, SENDERS),
        lambda x: (products(x) * x["c"]).sum(-1),
    ),
    "fusion": (
        lambda x: pointops.attention_fusion_step(x["w"], x["k"], RECEIVERS, SENDERS),
        lambda x: to_receivers(x, x["k"][SENDERS]),
    ),
    "aggregation": (
        lambda x: pointops.aggregation(x["input"], x["position"], x["weight"], IDX),
        lambda x: ((x["input"][IDX] + x["position"]) * x["weight"][..., np.arange(8) % 3]).sum(
            1, where=IDX[..., None] >= 0
        ),
    ),
    "step1": (
        lambda x: pointops2.attention_step1(x["q"], x["k"], RECEIVERS, SENDERS),
        lambda x: products(x).sum(-1),
    ),
    "step2": (
        lambda x: pointops2.attention_step2(x["w"], x["k"], RECEIVERS, SENDERS),
        lambda x: to_receivers(x, x["k"][SENDERS]),
    ),
    "table_scores": (
        lambda x: pointops2.dot_prod_with_idx_v3(
            x["q"], OFFSETS, 1, x["k"], SENDERS, x["tq"], x["tk"], RELATIVE
        ),
        lambda x: (x["q"][RECEIVERS] * look_up(x["tq"]) + x["k"][SENDERS] * look_up(x["tk"])).sum(
            -1
        ),
    ),
    "table_values": (
        lambda x: pointops2.attention_step2_with_rel_pos_value_v2(
            x["w"], x["k"], OFFSETS, 1, SENDERS, x["tk"], RELATIVE
        ),
        lambda x: to_receivers(x, x["k"][SENDERS] + look_up(x["tk"])),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_results_and_gradients_without_rows_for_each_edge(name):
    ours, formula = (jax.jit(with_gradients(function)) for function in PAIRS[name])
    assert_close(ours(INPUTS), formula(INPUTS))
    program = ours.lower(INPUTS).as_text()
    assert "x2x4xf32" in program
    assert "40x2x4xf32" not in program and "120x2x4xf32" not in program


def test_both_first_steps_agree_at_their_own_size():
    receivers, senders = np.random.default_rng(1).integers(0, 35_000, (2, 800_000))
    order = receivers.argsort(kind="stable")
    offsets = receivers[order].searchsorted(np.arange(35_001))
    arrays = [np.random.default_rng(seed).random((35_000, 6, 16), np.float32) for seed in (2, 3)]
    cotangent = normal(0, (800_000, 6))
    first, pullback = jax.vjp(lambda *x: pointops2.attention_step1(*x, receivers, senders), *arrays)
    second, sorted_pullback = jax.vjp(
        lambda *x: pointops2.attention_step1_v2(*x, senders[order], offsets, 64), *arrays
    )
    assert np.square(first[order] - second).max() < 1e-8
    assert_close(pullback(cotangent), sorted_pullback(cotangent[order]))


def test_search_in_packed_clouds():
    xyz = np.float32([0, 1, 5, 0, 2])[:, None] * np.float32([1, 0, 0])
    idx, dist = pointops.knn_query(3, xyz, [3, 5], xyz[[1, 2]], [1, 2])
    assert (idx.tolist(), dist.tolist()) == ([[1, 0, 2], [4, 3, -1]], [[0, 1, 4], [3, 5, 1e5]])
    padded = jax.jit(pointops.knn_query, static_argnums=0)(1, xyz, np.int32([3, 4]))
    assert padded[0].ravel().tolist() == [0, 1, 2, 3, -1]
    assert pointops.farthest_point_sampling(xyz, [3, 5], [2, 3]).tolist() == [0, 2, 3]
    traced = jax.jit(pointops.farthest_point_sampling, static_argnums=3)
    assert traced(xyz, np.int32([3, 5]), np.int32([1, 3]), 4).tolist() == [0, 3, 4, -1]
    with pytest.raises(ValueError, match="Pass num_samples"):
        traced(xyz, np.int32([3, 5]), np.int32([1, 3]), None)


def test_errors_speak_of_its_own_arguments():
    with pytest.raises(ValueError, match=r"index0 has shape \(40,\) and index1 has shape \(39,\)"):
        pointops2.attention_step1(INPUTS["q"], INPUTS["k"], RECEIVERS, SENDERS[1:])
    with pytest.raises(ValueError, match=r"index0_offsets has shape \(9,\); expected \[9 \+ 1\]"):
        pointops2.attention_step1_v2(INPUTS["q"], INPUTS["k"], SENDERS, OFFSETS[1:], 9)
    with pytest.raises(ValueError, match="offset must not decrease"):
        pointops.knn_query(1, np.ones((5, 3)), [4, 2])


def test_sizes_in_place_of_offsets_are_refused():
    xyz = np.ones((6, 3))
    for call in (
        lambda: pointops.knn_query(1, xyz, [3, 3]),
        lambda: pointops.knn_query(1, xyz, [3, 6], xyz, [3, 3]),
        lambda: pointops.farthest_point_sampling(xyz, [3, 3], [1, 2]),
    ):
        with pytest.raises(ValueError, match=r"offset ends at 3, .* \(6, 3\).*cumsum"):
            call()


@pytest.mark.parametrize("step", [pointops2.attention_step2, pointops.attention_fusion_step])
def test_a_receiver_past_the_rows_is_not_dropped(step):
    weights, value = np.ones((4, 1), "f"), np.float32([1, 2]).reshape(2, 1, 1)
    ends = np.int32([0, 1, 2, -1]), np.int32([0, 1, 1, 0])
    for function in step, lambda *x: jax.jit(lambda *y: step(*y, *x[2:]))(*x[:2]):
        with pytest.raises(ValueError, match=r"goes up to 2, but the result has 2 rows.*num_rows"):
            function(weights, value, *ends)
    assert np.isnan(jax.jit(step)(weights, value, *ends)).all()
    traced = jax.jit(step, static_argnames="num_rows")
    for function in step, traced:
        assert function(weights, value, *ends, num_rows=3).ravel().tolist() == [1, 2, 2]


def test_grouping_and_subtraction():
    def ours(x):
        grouped = pointops.grouping(IDX, x["feat"], x["xyz"], x["new"], with_xyz=True)
        bare = pointops.grouping(IDX, x["feat"], x["xyz"])
        return grouped, bare, pointops.subtraction(x["new"], x["xyz"], np.abs(IDX))

    def formulas(x):
        both = jnp.concatenate([x["xyz"][IDX] - x["new"][:, None], x["feat"][IDX]], -1)
        both *= IDX[..., None] >= 0
        return both, both[..., 3:], x["new"][:, None] - x["xyz"][np.abs(IDX)]

    inputs = {"feat": INPUTS["input"], "xyz": normal(0, (9, 3)), "new": normal(1, (7, 3))}
    assert_close(*(jax.jit(with_gradients(f))(inputs) for f in (ours, formulas)))


def test_interpolation():
    xyz, feat = np.float32([[0, 0, 0], [4, 0, 0], [9, 0, 0], [1, 0, 0]]), np.eye(4, dtype="f")
    new_xyz = np.float32([[1, 0, 0], [4, 0, 0], [7, 0, 0], [0, 0, 0]])
    got = pointops.interpolation(xyz, new_xyz, feat, [3, 4, 4], [2, 3, 4], k=2)
    assert_close(got, np.float32([[0.75, 0.25, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1], [0] * 4]))
    with pytest.raises(ValueError, match="numbers of points"):
        pointops.interpolation(xyz, new_xyz, feat[:3], [4], [4])
