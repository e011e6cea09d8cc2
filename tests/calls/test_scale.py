"""Large problems, memory and concurrent calls."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import oracle
from helpers import (
    assert_close,
    assert_same_bits,
    attend,
    normal,
    random_indices,
    table_problem,
    with_gradients,
)

import jaxknn

BOTH = with_gradients(attend)


@pytest.mark.parametrize("implementation", ["kernel", "steps", "reference"])
def test_a_batch_of_70000_tiny_problems(implementation):
    inputs = {name: normal(len(name), (70_000, 3, 1, 4)) for name in ("query", "key", "value")}
    indices = random_indices((70_000, 3, 2), 3)
    got = jax.jit(BOTH, static_argnums=2)(inputs, indices, implementation)
    assert_close(got, oracle(BOTH, inputs, indices))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tables", [(1, 30_000), (5, 2_000)], ids=str)
def test_many_blocks_and_threads(tables, dtype):
    batch, tokens = tables
    inputs = {k: normal(len(k), (batch, tokens, 3, 32), dtype) for k in ("query", "key", "value")}
    inputs["bias"] = normal(0, (batch, tokens, 9, 3))
    indices = random_indices((batch, tokens, 9), tokens)
    assert_close(jax.jit(BOTH)(inputs, indices), oracle(BOTH, inputs, indices), dtype)


@pytest.mark.parametrize("bias", [False, True])
def test_temporary_memory_is_within_its_bound(bias):
    tokens, slots, heads, dim = 100_000, 32, 8, 16
    features = jax.ShapeDtypeStruct((tokens, heads, dim), jnp.bfloat16)
    inputs = dict.fromkeys(["query", "key", "value"], features)
    if bias:
        inputs["bias"] = jax.ShapeDtypeStruct((tokens, slots, heads), jnp.bfloat16)

    def step(inputs, indices, cotangent):
        output, pullback = jax.vjp(lambda x: jaxknn.knn_attention(**x, indices=indices), inputs)
        return output, pullback(cotangent)

    indices = jax.ShapeDtypeStruct((tokens, slots), jnp.int32)
    used = jax.jit(step).lower(inputs, indices, features).compile().memory_analysis()
    assert used.temp_size_in_bytes <= 3 * 2 * features.size + 24 * indices.size


def test_concurrent_calls_finish_and_agree():
    inputs, indices = table_problem(queries=6000, keys=6000, slots=24)
    run = jax.jit(BOTH)
    want = run(inputs, indices)
    with ThreadPoolExecutor(16) as pool:
        for got in pool.map(lambda _: jax.device_get(run(inputs, indices)), range(32), timeout=300):
            assert_same_bits(got, want)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    tokens, tail = 1216 * 1216, 64
    seeds = jax.random.split(jax.random.key(0), 3)
    query, key = (jax.random.normal(seed, (tokens, 4, 8), jnp.bfloat16) for seed in seeds[:2])
    assert tokens * 4 * 384 > 2**31
    # Runs of `tail` tokens see only each other, so the last run is a problem of its own.
    local = random_indices((tail, 3), tail) % tail
    indices = (np.arange(0, tokens, tail)[:, None, None] + local).reshape(tokens, 3)

    def step(query, key, seed_value, indices, implementation=None):
        def output(*x):
            return jaxknn.knn_attention(*x, indices, implementation=implementation)

        result, pullback = jax.vjp(output, query, key, jnp.tile(seed_value, 48))
        return [x[-tail:] for x in (result, *pullback(result))]

    arguments = query, key, jax.random.normal(seeds[2], (tokens, 4, 8), jnp.bfloat16)
    want = oracle(step, *(np.asarray(x[-tail:]) for x in arguments), local)
    assert_close(jax.jit(step)(*arguments, indices), want, "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "dim", "value_dim"), [(4, 8, 384), (12, 128, 128)])
def test_a_grid_of_more_than_2_to_the_31_elements(heads, dim, value_dim):
    assert 1216 * 1216 * heads * value_dim > 2**31
    small = [
        jax.random.normal(jax.random.key(i), (1, 1216, 1216, heads, 8), jnp.bfloat16)
        for i in range(3)
    ]

    def step(*small, implementation=None):
        def output(*x):
            return jaxknn.neighborhood_attention(*x, (3, 3), implementation=implementation)

        widths = dim, dim, value_dim
        inputs = [jnp.tile(x / 2, n // 8) for x, n in zip(small, widths, strict=True)]
        result, pullback = jax.vjp(output, *inputs)
        return [x[:, -4:, -4:] for x in (result, *pullback(result))]

    # The last tokens and their gradients depend on no more than this corner.
    want = oracle(step, *(np.asarray(x[:, -8:, -8:]) for x in small))
    assert_close(jax.jit(step)(*small), want, "bfloat16")


def test_a_window_stores_nothing_for_its_pairs():
    features = jax.ShapeDtypeStruct((2, 200, 200, 4, 16), jnp.bfloat16)
    inputs = dict.fromkeys(["query", "key", "value"], features)
    inputs["position_bias"] = jax.ShapeDtypeStruct((4, 61, 61), jnp.float32)

    def step(inputs, cotangent):
        output, pullback = jax.vjp(
            lambda x: jaxknn.neighborhood_attention(**x, window=(31, 31)), inputs
        )
        return output, pullback(cotangent)

    used = jax.jit(step).lower(inputs, features).compile().memory_analysis()
    assert used.temp_size_in_bytes <= 3 * 2 * features.size


@pytest.mark.gpu
def test_the_most_tokens():
    """One test for both sides, since two processes would not fit on the device."""
    most, few = 2**31 - 1, jnp.arange(3, dtype=jnp.bfloat16).reshape(3, 1, 1)

    @jax.jit
    def to_the_last_keys(one):
        def attend(value):
            return jaxknn.knn_attention(few, value, value, np.int32([[most - 1], [0], [most - 1]]))

        output, pullback = jax.vjp(attend, jnp.broadcast_to(one, (most, 1, 1)))
        (gradient,) = pullback(few + 1)
        return output, gradient[:2], gradient[-2:]

    @jax.jit
    def from_the_last_queries(one):
        indices = jax.lax.broadcasted_iota(jnp.int32, (most, 1), 0) % 3
        return jaxknn.knn_attention(jnp.broadcast_to(one, (most, 1, 1)), few, few, indices)[-4:]

    assert from_the_last_queries(few[1]).ravel().tolist() == [0, 1, 2, 0]
    got = [x.ravel().tolist() for x in to_the_last_keys(few[1])]
    assert got == [[1, 1, 1], [2, 0], [0, 4]]
