import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import oracle
from helpers import (
    DTYPES,
    TOLERANCE,
    assert_close,
    assert_same_bits,
    attend_match,
    match_problem,
    normal,
    with_gradients,
)

import jaxknn

METRICS = ["l1", "l2", "dot"]


def agrees(backend, inputs, radius, metric="l1"):
    both = with_gradients(attend_match(radius, metric))
    got = backend.run(both, inputs)
    assert_close(got, oracle(both, inputs), inputs["query"].dtype.name)
    return got


def by_loops(query, key, value, center, radius, metric, scale):
    """One query and one head, straight from the definition."""
    extent, radius = np.array(key.shape[:2]), np.array(radius)
    x = np.clip(center, radius, extent - 1 - radius)
    floor = np.minimum(np.floor(x), extent - 2 - radius).astype(int)
    box = tuple(map(slice, floor - radius, floor + radius + 2))
    scores = {
        "l1": -np.abs(key[box] - query).sum(-1),
        "l2": -np.linalg.norm(key[box] - query, axis=-1),
        "dot": key[box] @ query,
    }[metric]
    weights = np.zeros_like(scores)
    for corner in itertools.product((0, 1), repeat=2):
        part = tuple(map(slice, corner, corner + 2 * radius + 1))
        terms = np.exp(scale * scores[part])
        weights[part] += np.where(corner, x - floor, 1 - x + floor).prod() * terms / terms.sum()
    return np.einsum("yx,yxd->d", weights, value[box]), weights.ravel()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("radius", [(0, 0), (2, 1)], ids=str)
def test_the_reference_is_the_definition(radius, metric):
    x = match_problem("float64", heads=4, key_heads=2)
    x["centers"][:3, 0] = radius, (5 - radius[0], 8 - radius[1]), (3, 4)
    output, weights = oracle(attend_match(radius, metric), x)
    for i, head in np.ndindex(23, 4):
        image = x["key"][:, :, head // 2], x["value"][:, :, head // 2]
        want = by_loops(
            x["query"][i, head], *image, x["centers"][i, head], radius, metric, x["scale"]
        )
        assert_close((output[i, head], weights[i, :, head]), want, "float64")


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_metric_and_dtype(kernels, dtype, metric):
    with jax.enable_x64(dtype == "float64"):
        results, gradients = agrees(kernels, match_problem(dtype, dim=32), (2, 1), metric)
    assert {x.dtype.name for x in results} == {dtype}
    assert gradients["centers"].dtype == ("float64" if dtype == "float64" else "float32")


@pytest.mark.parametrize(
    ("radius", "metric", "options"),
    [
        (0, "l1", {"dim": 8, "dtype": "float16"}),
        (1, "l1", {"dim": 20, "dtype": "float16", "queries": (5,)}),
        ((0, 3), "l2", {"dim": 1}),
        (1, "l1", {"dim": 40, "dtype": "bfloat16", "queries": (6, 9), "batch": (2,)}),
        (1, "l2", {"dim": 96, "value_dim": 72, "dtype": "bfloat16", "queries": (9, 2)}),
        (2, "dot", {"dim": 48, "dtype": "float16", "queries": (5,)}),
        (2, "l1", {"dim": 80, "dtype": "float16", "center_heads": 1}),
        (1, "l1", {"dim": 72, "value_dim": 96, "queries": (5,)}),
        (1, "l1", {"dim": 72, "value_dim": 80, "queries": (5,)}),
        (1, "l2", {"dim": 20, "value_dim": 24, "queries": (5,)}),
        (1, "l2", {"dim": 128, "queries": ()}),
        (1, "dot", {"dim": 300, "value_dim": 12, "queries": (3,)}),
        (0, "l1", {"dim": 272, "dtype": "float16", "queries": (3,)}),
        (1, "l2", {"dim": 131, "value_dim": 3, "queries": (3,)}),
        (1, "dot", {"heads": 6, "key_heads": 2, "dim": 12, "value_dim": 24}),
        (8, "l1", {"image": (18, 19), "queries": (5,)}),  # more slots than are kept between sweeps
        (5, "l2", {"image": (12, 12), "queries": (5,), "dim": 8}),
    ],
    ids=str,
)
def test_shapes(kernels, radius, metric, options):
    agrees(kernels, match_problem(**options), radius, metric)


def test_batch_axes_broadcast(kernels):
    inputs = match_problem(batch=(2, 3), queries=(4,))
    shared = {"query": np.s_[:1], "key": np.s_[:, :1], "value": np.s_[0], "centers": np.s_[0, 0]}
    agrees(kernels, inputs | {name: inputs[name][at] for name, at in shared.items()}, 1)


def test_without_the_weights(kernels):
    @with_gradients
    def both(inputs, implementation):
        return jaxknn.match_attention(**inputs, radius=1, implementation=implementation)

    inputs = match_problem()
    del inputs["scale"]
    assert_close(kernels.run(both, inputs), oracle(both, inputs))


@pytest.mark.parametrize("name", ["centers", "query", "key", "value", "scale"])
def test_the_gradient_of_one_input_alone(kernels, name):
    inputs = match_problem()

    @with_gradients
    def both(own, others, implementation):
        return attend_match(1)(others | own, implementation)

    arguments = {name: inputs.pop(name)}, inputs
    assert_close(kernels.run(both, *arguments), oracle(both, *arguments))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_many_queries_at_one_pixel(kernels, dtype):
    inputs = match_problem(dtype, queries=(700,), heads=4, key_heads=2, batch=(2,))
    inputs["centers"][0, :400] = 2.5, 3.25
    inputs["centers"][1, 100:] = 1e9
    both = with_gradients(attend_match(1))
    got, want = kernels.run(both, inputs), oracle(both, inputs)
    assert_same_bits(kernels.run(both, inputs), got)
    # The scale's gradient is a long sum that cancels, so its error goes by its terms' size.
    terms = inputs["query"].astype(np.float64) * want[1]["query"] / inputs["scale"]
    error = got[1].pop("scale") - want[1].pop("scale")
    assert abs(error) <= TOLERANCE["float32"] * np.linalg.norm(terms)
    assert_close(got, want, dtype)


@pytest.mark.parametrize("gap", [100, 1e4])
def test_a_sub_window_far_below_another(backend, gap):
    key = np.full((4, 4, 1, 1), gap, np.float32)
    key[0, 0] = 0
    inputs = match_problem(image=(4, 4), queries=(), heads=1, dim=1)
    inputs |= {"query": key[0, 0], "key": key, "centers": np.float32([[1.5, 1.5]])}
    _, weights = backend.run(attend_match(1), inputs)
    assert_close(weights[[0, 15], 0], np.array([1 / 4, 1 / 36]))
    assert_close(weights.sum(), 1)


@pytest.mark.parametrize("radius", [1, 2])
def test_steep_logits_in_one_query_leave_the_bits_of_the_others(kernels, radius):
    inputs = match_problem()
    (output, weights), gradients = agrees(kernels, inputs, radius, "dot")
    inputs["query"][3] *= 40
    (steep_output, steep_weights), steep = agrees(kernels, inputs, radius, "dot")
    others = np.arange(23) != 3
    assert_same_bits(
        [x[others] for x in (steep_output, steep_weights, steep["query"], steep["centers"])],
        [x[others] for x in (output, weights, gradients["query"], gradients["centers"])],
    )


def test_centers_on_and_past_the_border(backend):
    inputs = match_problem(queries=(8,), center_heads=1)
    inputs["centers"][:, 0] = np.float32(
        [
            (1, 1),
            (4, 7),
            (0.99, 7.01),
            (-1e30, 1e30),
            (-np.inf, np.inf),
            (3e9, -3e9),
            (2, 3),
            (1, 8),
        ]
    )
    _, gradients = agrees(backend, inputs, 1)
    moves = [[1, 1], [1, 1], [0, 0], [0, 0], [0, 0], [0, 0], [1, 1], [1, 0]]
    assert np.array_equal(gradients["centers"][:, 0] != 0, moves)


def test_a_nan_center_gives_a_nan_row(backend):
    inputs = match_problem(queries=(4,))
    inputs["centers"][1, 0, 0] = inputs["centers"][2, 1, 1] = np.nan
    (output, weights), gradients = backend.run(with_gradients(attend_match(1)), inputs)
    rows = np.isnan(inputs["centers"]).any(-1)
    for x in (output, weights.swapaxes(1, 2), gradients["query"]):
        assert np.array_equal(np.isnan(x), np.broadcast_to(rows[..., None], x.shape))


@pytest.mark.parametrize("metric", METRICS)
def test_what_no_window_covers_reaches_nothing(backend, metric):
    inputs = match_problem()
    inputs["centers"][..., 1] %= 4
    both = with_gradients(attend_match(1, metric))
    want = oracle(both, inputs)
    inputs["key"][:, 6:], inputs["value"][:, 6:] = np.nan, np.inf
    assert_close(backend.run(both, inputs), want)


@pytest.mark.parametrize("metric", ["l1", "l2"])
def test_the_gradient_is_0_at_the_kink(backend, metric):
    inputs = match_problem()
    inputs["query"][:], inputs["key"][:] = 0.5, 0.5
    _, gradients = backend.run(with_gradients(attend_match(1, metric)), inputs)
    assert not gradients["query"].any() and not gradients["key"].any()


def test_at_radius_0_the_scores_get_no_gradient(kernels):
    _, gradients = kernels.run(with_gradients(attend_match(0)), match_problem())
    assert not any(gradients[name].any() for name in ("query", "key", "scale"))


def test_bfloat16_on_a_wide_image(backend):
    inputs = match_problem("bfloat16", image=(2, 1000), queries=(), heads=1)
    inputs["centers"] = np.float32([[0, 997.25]])
    (_, weights), _ = agrees(backend, inputs, 0)
    assert weights[:, 0].tolist() == [0.75, 0.25, 0, 0]


def test_integer_centers_at_radius_0_pick_pixels():
    inputs = match_problem(queries=(2,), center_heads=1) | {"centers": [[[5, 8]], [[1, 2]]]}
    assert_close(attend_match(0)(inputs)[0], inputs["value"][[5, 1], [8, 2]])


@pytest.mark.parametrize("options", [{"queries": (0,)}, {"batch": (0,)}], ids=str)
def test_nothing_to_do(backend, options):
    agrees(backend, match_problem(**options), 1)


@pytest.mark.parametrize(
    "options",
    [
        {"batch": (70_000,), "image": (2, 2), "queries": (2,), "heads": 1, "dim": 4},
        {"batch": (2,), "image": (160, 150), "queries": (160, 150), "heads": 3, "dim": 8},
    ],
    ids=["many_problems", "large_image"],
)
def test_large_problems(options):
    inputs, both = match_problem(**options), with_gradients(attend_match(0))
    assert_close(jax.jit(both)(inputs), oracle(both, inputs))


def test_temporary_memory_is_within_its_bound():
    features = jax.ShapeDtypeStruct((2, 200, 200, 4, 16), jnp.float16)
    inputs = dict.fromkeys(["query", "key", "value"], features)
    inputs["centers"] = jax.ShapeDtypeStruct((2, 200, 200, 4, 2), jnp.float32)

    def step(inputs, cotangent):
        output, pullback = jax.vjp(lambda x: jaxknn.match_attention(**x, radius=8), inputs)
        return output, pullback(cotangent)

    used = jax.jit(step).lower(inputs, features).compile().memory_analysis()
    assert used.temp_size_in_bytes <= 3 * 2 * features.size


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"radius": (3, 1)}, "Axis 0 (rows) of the image in key (6, 9, 2, 16) has length 6"),
        ({"radius": (1, 4)}, "has length 9, less than the window's 2 * radius + 2 = 2 * 4 + 2"),
        ({"radius": -1}, "radius is -1"),
        ({"radius": 1.0}, "radius is 1.0"),
        ({"radius": (1, 1, 1)}, "radius is (1, 1, 1)"),
        ({"metric": "cosine"}, "metric is 'cosine'"),
        ({"implementation": "steps"}, "implementation is 'steps'"),
        ({"centers": (23, 2)}, "Add a heads axis with centers[..., None, :]"),
        ({"centers": (23, 3, 2)}, "centers must be [*batch, 23, 2 or 1, 2]"),
        ({"centers": (5, 23, 2, 2)}, "centers has shape (5, 23, 2, 2)"),
        ({"value": (6, 8, 2, 16)}, "on axis 1 the lengths are 9 and 8"),
        ({"key": (54, 2, 16)}, "key has shape (54, 2, 16)"),
        ({"key": (3, 6, 9, 2, 16)}, "their batch axes, (23,) and (3,), do not broadcast"),
        ({"key": (1, 1, 6, 9, 2, 16)}, "with 2 batch axes"),
        ({"query": (23, 2, 8)}, "their dim (the last axis) must be equal"),
    ],
    ids=str,
)
def test_errors(changes, message):
    arguments = match_problem()
    changes = {name: normal(0, x) if name in arguments else x for name, x in changes.items()}
    with pytest.raises(ValueError, match=re.escape(message)):
        jaxknn.match_attention(**arguments | {"radius": 1} | changes)
