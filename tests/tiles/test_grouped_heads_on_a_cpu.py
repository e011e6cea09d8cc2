"""Many heads on one key head, which share a CPU's vectors if a query picks many of the keys."""

import jax
import pytest
from backends import CPU, MIDDLE_CPU, NARROW_CPU, oracle
from helpers import assert_close, attend, normal, random_indices, table_problem, with_gradients

import jaxknn


@pytest.mark.parametrize(
    ("backend", "dtype", "sizes", "options"),
    [
        (CPU, "bfloat16", (7, 50, 70, 34, 2, 40, 24), {}),
        (CPU, "float32", (5, 35, 9, 70, 1, 19, 7), {"soft_cap": 2.0, "dropout_rate": 0.4}),
        (CPU, "float64", (5, 35, 9, 18, 2, 11, 20), {"dropout_rate": 0.4}),
        (MIDDLE_CPU, "float16", (23, 3, 5, 8, 1, 72, 3), {"dropout_rate": 0.4}),
        (NARROW_CPU, "float32", (23, 21, 4, 27, 3, 6, 1), {}),
    ],
)
def test_shapes_with_repeats_and_empty_slots(backend, dtype, sizes, options):
    inputs, indices = table_problem(dtype, *sizes)
    indices[1] = -1

    def function(x, indices, implementation):
        given = options | {"dropout_rng": jax.random.key(1), "implementation": implementation}
        return jaxknn.knn_attention(**x, indices=indices, return_logsumexp=True, **given)

    with jax.enable_x64(dtype == "float64"):
        got = backend.run_on(["grouped_heads"], with_gradients(function), inputs, indices)
    assert_close(got, oracle(with_gradients(function), inputs, indices), dtype)


def test_a_batch_that_shares_its_keys():
    inputs, _ = table_problem(heads=16, key_heads=2)
    problem = inputs | {"query": normal(5, (3, 19, 16, 16))}, random_indices((3, 19, 6), 13)
    got = CPU.run_on(["grouped_heads"], with_gradients(attend), *problem)
    assert_close(got, oracle(with_gradients(attend), *problem))


@pytest.mark.parametrize(
    ("sizes", "reason"), [({"keys": 56}, "an eighth of the keys"), ({"bias": True}, "no bias")]
)
def test_what_stays_on_the_gathers(sizes, reason):
    (call,) = jaxknn.explain(CPU.run, attend, *table_problem(heads=8, key_heads=1, **sizes))
    assert call.kernel == "gather"
    assert reason in call.reason
