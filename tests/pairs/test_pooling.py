"""`gather` and `pool`, against formulas on the list of pairs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import CPU, CUDA, oracle
from helpers import DTYPES, assert_close, assert_same_bits, launches, normal, with_gradients
from jax.test_util import check_grads
from lists import LISTS, edges, table

import jaxknn

REDUCTIONS = "max", "min", "mean", "sum"


def pools(listed, reductions=REDUCTIONS):
    return lambda x, **options: [
        jaxknn.pool(x, listed.build(), name, **options) for name in reductions
    ]


def plain_pools(listed, reductions=REDUCTIONS):
    return lambda x, **_: [listed.reduce(listed.rows(x, "key"), name) for name in reductions]


def check_pools(backend, listed, value, reductions=REDUCTIONS):
    got = backend.run(with_gradients(pools(listed, reductions)), value)
    assert {x.dtype for x in jax.tree.leaves(got)} == {value.dtype}
    assert_close(
        got, oracle(with_gradients(plain_pools(listed, reductions)), value), value.dtype.name
    )


@pytest.mark.parametrize("kind", LISTS)
def test_pools_with_ties(backend, kind):
    listed = LISTS[kind]()
    check_pools(backend, listed, normal(0, (*listed.key_axes, 2, 5)).round())


@pytest.mark.parametrize(("dtype", "dim"), list(zip(DTYPES, (148, 3, 280, 9), strict=True)))
def test_hubs_in_each_dtype(kernels, dtype, dim):
    with jax.enable_x64(dtype == "float64"):
        check_pools(kernels, edges(count=700), normal(0, (7, 1, dim), dtype), ["min"])


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "slots"), [("float32", 20), ("bfloat16", 13), ("float16", 1)])
def test_a_table_with_aligned_rows(dtype, slots):
    """Rounding makes ties, and zeros of both signs."""
    listed, value = table(70, 30, slots), (normal(0, (30, 3, 48)) / 3).round().astype(dtype)
    listed.keys[40:] %= 30
    value[::2, 0, 0], value[::3, 0, 1] = np.inf, -np.inf
    value[:, 0, 2], value[::4, 0, 3] = -np.inf, np.nan
    ours = pools(listed, ["max", "min"])
    for function in (
        ours,
        with_gradients(ours),
        lambda x, **k: jaxknn.gather(x, listed.build(), **k),
    ):
        got, want = CUDA.run(function, value), CPU.run(function, value)
        for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            np.testing.assert_allclose(
                np.float32(x), np.float32(y), 2 * float(jnp.finfo(dtype).eps), 1e-5
            )
    CUDA.run_on(["table_rows"], ours, value)


def test_nan_and_infinity_count_only_where_they_are_seen(backend):
    value = np.array([1, np.nan, -np.inf, np.inf, 5], np.float32)[:, None, None].repeat(9, 2)
    indices = np.array([[0, 4, -1], [3, 1, 0], [-1, 2, 2], [9, 9, 9], [0, 3, 4]])
    got = backend.run(lambda x, **k: jaxknn.pool(x, indices, **k), value)
    np.testing.assert_array_equal(got[:, 0], np.tile([[5], [np.nan], [-np.inf], [0], [np.inf]], 9))


def test_a_mean_in_float16_does_not_overflow(backend):
    value, indices = np.full((1, 1, 8), 60000, np.float16), np.zeros((1, 4), int)
    assert_same_bits(backend.run(lambda x, **k: jaxknn.pool(x, indices, "mean", **k), value), value)


@pytest.mark.parametrize("kind", LISTS)
def test_gather(backend, kind):
    listed = LISTS[kind]()
    inputs = {
        "key": normal(0, (*listed.key_axes, 2, 4)),
        "query": normal(1, (*listed.query_axes, 1, 11)),
    }

    def ours(x, **options):
        return [
            jaxknn.gather(x[k], listed.build(), of=of, **options)
            for k, of in (("key", "keys"), ("query", "queries"))
        ]

    def plain(x, **_):
        def placed(rows):
            zeros = jnp.zeros((listed.keys.size, *rows.shape[1:]), rows.dtype)
            return zeros.at[listed.places].set(rows).reshape(listed.keys.shape + rows.shape[1:])

        return [placed(listed.rows(x[k], k)) for k in ("key", "query")]

    assert_close(backend.run(with_gradients(ours), inputs), oracle(with_gradients(plain), inputs))


def test_the_gradient_of_gather_does_not_stall_in_bfloat16(backend):
    def gradient(x, **options):
        return jax.grad(lambda x: jaxknn.gather(x, np.zeros((64, 16), int), **options).sum())(x)

    assert (backend.run(gradient, np.ones((1, 1, 8), jnp.bfloat16)) == 1024).all()


@pytest.mark.parametrize("kind", LISTS)
def test_both_modes_to_second_order(x64, kind):
    listed = LISTS[kind]()

    def function(x):
        return jax.tree.map(
            jnp.sin, [*pools(listed, ["max", "mean"])(x), jaxknn.gather(x, listed.build())]
        )

    check_grads(jax.jit(function), (normal(0, (*listed.key_axes, 1, 2), "float64"),), 2, eps=1e-6)


@pytest.mark.cuda
def test_forward_mode_on_the_gpu():
    def tangents(function):
        return lambda x, **k: jax.jvp(lambda x: function(x, **k), (x,), (jnp.cos(x),))

    listed, value = edges(count=700), normal(0, (7, 2, 8))
    want = oracle(tangents(plain_pools(listed, ["max"])), value)
    assert_close(CUDA.run(tangents(pools(listed, ["max"])), value), want)


@pytest.mark.parametrize("kind", ["table", "edges"])
def test_values_that_a_batch_of_neighborhoods_shares(backend, kind):
    ends = np.random.default_rng(0).integers(-1, 7, (3, 2, 20))

    def function(value, **options):
        near = ends if kind == "table" else jaxknn.Edges(ends[:, 0], ends[:, 1], 7)
        return [jaxknn.pool(value, near, x, **options) for x in ("max", "sum")], jaxknn.gather(
            value, near, **options
        )

    arguments = with_gradients(function), normal(0, (7, 2, 4))
    assert_close(backend.run(*arguments), oracle(*arguments))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_batch_and_heads_on_a_mesh(axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    listed, value = table(queries=12), normal(0, (2, 7, 2, 4))

    def function(x):
        return pools(listed, ["max", "mean"])(x), jaxknn.gather(x, listed.build())

    placed = jax.device_put(value, jax.NamedSharding(mesh, jax.P("x", None, "y")))
    assert_close(*(jax.jit(with_gradients(function))(x) for x in (placed, value)))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_no_pairs(backend, shape):
    def function(x, **options):
        return [f(x, np.zeros(shape, int), **options) for f in (jaxknn.pool, jaxknn.gather)]

    (pooled, rows), gradient = backend.run(with_gradients(function), normal(0, (4, 2, 8)))
    assert (pooled.shape, rows.shape) == ((shape[0], 2, 8), (*shape, 2, 8))
    assert not pooled.any() and not gradient.any()


def test_a_maximum_is_one_launch_each_way_and_stores_no_pair():
    x = jax.ShapeDtypeStruct((4096, 1, 8), jnp.float32)
    program = jax.jit(jax.grad(lambda x: jaxknn.pool(x, (512,)).sum())).lower(x)
    assert launches(program) == ["pick_to_keys", "pool_max"]
    assert program.compile().memory_analysis().temp_size_in_bytes < 4096 * 512


def test_errors():
    x, indices = normal(0, (7, 2, 4)), np.zeros((7, 3), int)
    with pytest.raises(ValueError, match="reduce is 'softmax'; expected one of"):
        jaxknn.pool(x, indices, "softmax")
    with pytest.raises(ValueError, match="of is 'senders'"):
        jaxknn.gather(x, indices, of="senders")
    with pytest.raises(ValueError, match="must be a Table"):
        jaxknn.gather(x, indices, of="queries")
    with pytest.raises(ValueError, match="num_keys=8, but x has shape"):
        jaxknn.gather(x, jaxknn.Table(indices, 8))
