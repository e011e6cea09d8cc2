import jax
import numpy as np
import pytest
from backends import oracle
from helpers import (
    DTYPES,
    assert_close,
    attend,
    normal,
    random_indices,
    table_problem,
    with_gradients,
)

import jaxknn


def each_step(x, indices, implementation=None):
    table = jaxknn.Table(indices, x["key"].shape[-3])
    return (
        jaxknn.scores(x["query"], x["key"], table, implementation=implementation),
        jaxknn.softmax(x["bias"], table, implementation=implementation),
        jaxknn.aggregate(x["bias"], x["value"], indices, implementation=implementation),
    )


EACH_STEP = with_gradients(each_step)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        {"dim": 8, "value_dim": 32, "heads": 6, "key_heads": 2},
        {"dim": 32, "value_dim": 8, "slots": 70},
        {"dim": 16, "value_dim": 4, "queries": 700},
        {"dim": 24, "value_dim": 136, "heads": 3, "slots": 7, "queries": 31},
        {"dim": 28, "value_dim": 20, "heads": 9, "key_heads": 3, "slots": 12},
        {"dim": 3, "value_dim": 131},
        {"dim": 128, "value_dim": 1048, "queries": 3},
        {"dim": 1048, "value_dim": 128, "queries": 3},
    ],
    ids=lambda shape: f"dim_{shape['dim']}",
)
def test_results_and_gradients(backend, shape, dtype):
    inputs, indices = table_problem(dtype, bias=True, **shape)
    with jax.enable_x64(dtype == "float64"):
        (scores, weights, output), _ = got = backend.run(EACH_STEP, inputs, indices)
    assert_close(got, oracle(EACH_STEP, inputs, indices), dtype)
    assert (scores.dtype, weights.dtype, output.dtype) == (inputs["scale"].dtype, dtype, dtype)


def test_the_steps_compose_to_attention(backend):
    inputs, indices = table_problem(heads=4, key_heads=2, bias=True)

    def composed(x, indices, implementation):
        table, options = jaxknn.Table(indices, 13), {"implementation": implementation}
        logits = x["scale"] * jaxknn.scores(x["query"], x["key"], table, **options) + x["bias"]
        return jaxknn.aggregate(jaxknn.softmax(logits, table), x["value"], table, **options)

    assert_close(backend.run(composed, inputs, indices), oracle(attend, inputs, indices)[0])


def test_batch_axes_broadcast(backend):
    inputs, _ = table_problem(dim=4)
    inputs |= {"query": normal(0, (3, 1, 19, 2, 4)), "bias": normal(1, (3, 1, 19, 6, 2))}
    indices = random_indices((2, 19, 6), 13)
    assert_close(backend.run(EACH_STEP, inputs, indices), oracle(EACH_STEP, inputs, indices))


def test_empty_slots_are_zero_and_ignored(backend):
    inputs, indices = table_problem(bias=True)
    indices[indices == 0] = indices[2] = -1
    want = oracle(EACH_STEP, inputs, indices)
    empty = (indices < 0) | (indices >= 13)
    inputs["bias"][empty] = inputs["key"][0] = inputs["value"][0] = np.nan
    (scores, weights, _), _ = got = backend.run(EACH_STEP, inputs, indices)
    assert_close(got, want)
    assert not scores[empty].any()
    assert not weights[empty].any()


def test_a_zero_weight_hides_its_value_and_still_has_a_gradient(backend):
    def total(weights, value, implementation):
        def output(weights):
            return jaxknn.aggregate(
                weights, value, [[0, 1, 2]], implementation=implementation
            ).sum()

        return jax.value_and_grad(output)(weights)

    value = np.float32([2, 3, np.nan]).reshape(3, 1, 1)
    output, gradient = backend.run(total, np.float32([1, 0, 0]).reshape(1, 3, 1), value)
    assert output == 2
    assert gradient.ravel()[:2].tolist() == [2, 3]


@pytest.mark.parametrize("size", ["queries", "keys", "slots"])
def test_zero_sizes(backend, size):
    inputs, indices = table_problem(bias=True, **{size: 0})
    (scores, weights, output), _ = got = backend.run(EACH_STEP, inputs, indices)
    assert scores.shape == weights.shape == inputs["bias"].shape
    assert output.shape == inputs["query"].shape
    assert not any(x.any() for x in jax.tree.leaves(got))


@pytest.mark.parametrize("implementation", [None, "kernel", "reference"])
def test_softmax_is_stable_in_each_row(implementation):
    logits = np.float32([[0, 7], [-120, -120], [100, 100], [-np.inf, 5], [-np.inf, -np.inf]])
    table = jaxknn.Table([[0, -1], [0, 1], [0, 1], [0, 1], [0, 1]], 2)
    weights = jaxknn.softmax(logits[..., None], table, implementation=implementation)
    assert weights[..., 0].tolist() == [[1, 0], [0.5, 0.5], [0.5, 0.5], [0, 1], [0, 0]]


def test_weights_with_one_head_serve_all(backend):
    def summed(repeats):
        def function(x, **options):
            weights = jax.numpy.repeat(x["weights"], repeats, -1)
            return jaxknn.aggregate(weights, x["value"], np.int32([[0, 2], [1, -1]]), **options)

        return backend.run(with_gradients(function), inputs)

    inputs = {"weights": normal(0, (2, 2, 1)), "value": normal(1, (3, 4, 5))}
    assert_close(summed(1), summed(4))
