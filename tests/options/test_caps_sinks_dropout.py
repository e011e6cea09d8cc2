"""Soft cap, sinks and dropout. The random cases check their arithmetic, alone and together."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import CPU, CUDA, HOPPER, oracle
from helpers import (
    assert_close,
    attend,
    attend_edges,
    attend_in,
    edge_problem,
    grid_problem,
    normal,
    table_problem,
    with_gradients,
)

import jaxknn
from jaxknn import Window


def dropout(rate=0.3, seed=0):
    return {"dropout_rate": rate, "dropout_rng": jax.random.key(seed)}


def with_options(function, **options):
    return with_gradients(lambda x, *rest, **given: function(x | options, *rest, **given))


def test_a_row_with_a_sink_and_no_keys(fused_backend):
    inputs, indices = table_problem()
    inputs["sinks"] = np.array([1.5, -np.inf], np.float32)
    (output, logsumexp), gradients = fused_backend.run(
        with_gradients(attend), inputs, 0 * indices - 1
    )
    assert not output.any() and (logsumexp == inputs["sinks"]).all()
    assert gradients.pop("sinks").astype(bool).tolist() == [True, False]
    assert not any(x.any() for x in gradients.values())


def test_no_sink_gets_no_gradient_from_a_row_of_nan():
    inputs, indices = table_problem()
    inputs["sinks"], inputs["key"][3] = np.full(2, -np.inf, np.float32), np.nan
    (output, _), gradients = CPU.run(with_gradients(attend), inputs, indices)
    assert np.isnan(output).any() and not gradients["sinks"].any()


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 32), ("float16", 56)])
@pytest.mark.parametrize("option", ["bias", "dropout"])
def test_the_builds_for_one_option(option, dtype, dim):
    inputs, indices = table_problem(dtype, 70, 13, 37, dim=dim, bias=option == "bias")
    del inputs["scale"]
    function = with_options(attend, **({} if option == "bias" else dropout()))
    assert_close(CUDA.run(function, inputs, indices), oracle(function, inputs, indices), dtype)


def test_a_slot_stays_empty_under_a_soft_cap(fused_backend):
    inputs, indices = table_problem(bias=True)
    hidden = indices == 3
    inputs["key"][3] = inputs["value"][3] = np.nan
    inputs["bias"][hidden] = -np.inf
    function = with_options(attend, soft_cap=0.7)
    want = oracle(function, inputs, np.where(hidden, -1, indices))
    assert_close(fused_backend.run(function, inputs, indices), want)


@pytest.mark.parametrize("soft_cap", [1e-20, 0.1, 3, 1e3, 1e20])
def test_a_soft_cap_of_any_size_keeps_float32_accuracy(kernels, soft_cap):
    inputs, indices = table_problem()
    function = with_options(attend, soft_cap=soft_cap)
    assert_close(kernels.run(function, inputs, indices), oracle(function, inputs, indices))


WINDOWS = {
    "periodic": (Window((3, 5), periodic=True), (4, 21), {"bias": True}),
    "strided": (Window((2, 4, 3), stride=(1, 2, 3), dilation=(2, 1, 1)), (5, 9, 7), {"mask": True}),
    "many_tiles": (Window((300,), causal=True), (420,), {"dim": 128, "heads": 1}),
    "narrow_splits": (Window((5, 5)), (7, 9), {"dim": 72, "value_dim": 8}),
    "split_rows": (Window((5, 5)), (7, 9), {"dim": 136, "key_heads": 1}),
    "gathered": (Window((3, 3), periodic=(True, False)), (4, 5), {"dim": 3, "bias": True}),
}


@pytest.mark.parametrize("device", [CPU, HOPPER], ids=lambda x: x.name)
@pytest.mark.parametrize("name", WINDOWS)
def test_windows_of_each_kind(device, name):
    window, grid, sizes = WINDOWS[name]
    problem = grid_problem(window, grid, "float16", **sizes)
    function = with_options(attend_in(window), soft_cap=2, **dropout())
    kernel = "window" if device is CPU else "gather" if name == "gathered" else "window_sm80"
    assert_close(device.run_on([kernel], function, *problem), oracle(function, *problem), "float16")


@pytest.mark.cuda
def test_rows_beside_a_nan_are_done_again_with_the_same_mask():
    window = Window((9,), causal=True)
    inputs, _ = grid_problem(window, (40,), bias=True)
    function = with_options(attend_in(window), soft_cap=2, **dropout())
    (want, _), want_gradients = oracle(function, inputs, None)
    inputs["value"][20] = np.nan
    (got, _), gradients = CUDA.run(function, inputs, None)
    assert_close((got[:20], got[29:]), (want[:20], want[29:]))
    for name in "query", "key", "value":
        assert_close(gradients[name][:12], want_gradients[name][:12])


def test_hubs(kernels):
    problem = edge_problem(edges=1500, hubs=True)
    function = with_options(attend_edges, soft_cap=2, **dropout())
    assert_close(kernels.run(function, *problem), oracle(function, *problem))


def test_a_window_with_extra_keys_drops_what_its_table_does(fused_backend):
    window, options = Window((3, 2)), dropout()
    inputs, _ = grid_problem(window, (4, 5), extras=3)
    got, _ = fused_backend.run(lambda x, **k: attend_in(window)(x | options, None, **k), inputs)
    flat = {name: inputs[name].reshape(20, 2, 16) for name in ("query", "key", "value")}
    flat |= {k: np.concatenate([flat[k], inputs[f"extra_{k}"]]) for k in ("key", "value")}
    indices = np.c_[window.indices((4, 5)).reshape(20, 6), np.tile([20, 21, 22], (20, 1))]
    assert_close(got.reshape(20, 2, 16), attend(flat | options, indices, "reference")[0])


@pytest.mark.parametrize("kind", ["table", "edges"])
def test_keys_that_a_batch_shares(kernels, kind):
    function, problem = {"table": (attend, table_problem), "edges": (attend_edges, edge_problem)}[
        kind
    ]
    inputs, structure = problem()
    inputs["query"] = normal(0, (3, *inputs["query"].shape))
    function = with_options(function, **dropout())
    assert_close(kernels.run(function, inputs, structure), oracle(function, inputs, structure))


def kept(rate, seed=0, shape=(2, 500, 4), slots=64):
    """`[*shape, slots]`, read off equal weights and one-hot values."""
    query, value = jnp.zeros((*shape, 1)), jnp.eye(slots)[:, None]
    indices = np.tile(np.arange(slots), (shape[-2], 1))
    output = jaxknn.knn_attention(query, value[..., :1], value, indices, **dropout(rate, seed))
    factors = np.asarray(output) * slots * (1 - rate)
    assert_close(factors, factors > 0)
    return factors > 0


@pytest.mark.parametrize("rate", [0.01, 0.5, 0.9])
def test_the_rate_is_right_and_nothing_is_correlated(rate):
    draws = np.stack([kept(rate, seed) for seed in (0, 1)])
    standard = (draws - (1 - rate)) / np.sqrt(rate * (1 - rate))
    assert abs(standard.mean()) < 4.5 / np.sqrt(draws.size)
    for axis, length in enumerate(draws.shape):  # keys, entries, queries, heads and slots
        along = np.moveaxis(standard, axis, 0)
        for lag in range(1, min(length, 9)):
            products = along[lag:] * along[:-lag]
            assert abs(products.mean()) < 4.5 / np.sqrt(products.size), (axis, lag)


def test_a_raw_key_and_a_map_over_keys():
    inputs, indices = table_problem()

    def function(key):
        return attend(inputs | {"dropout_rate": 0.5, "dropout_rng": key}, indices)[0]

    keys = jax.random.split(jax.random.key(0), 3)
    want = jnp.stack([function(jax.random.key_data(key)) for key in keys])
    assert_close(jax.vmap(function)(keys), want)
    assert not np.allclose(want[0], want[1])


def test_shards_of_a_grid_draw_masks_of_their_own():
    mesh, spec = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2]), jax.P("x")
    window = Window((4,), periodic=True)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec)
    def function(x):
        extras = dict.fromkeys(("extra_key", "extra_value"), jnp.ones((1, 1, 1)))
        return jaxknn.neighborhood_attention(
            x, x, x, window, axis_name="x", **extras, **dropout(0.5)
        )

    ones = jax.device_put(np.ones((2000, 1, 1), np.float32), jax.NamedSharding(mesh, spec))
    counts = np.asarray(jax.jit(function)(ones)).reshape(2, 1000) * 5 / 2  # of the kept slots
    assert_close(counts, counts.round())
    assert abs(counts.mean() - 2.5) < 0.1 and abs(np.corrcoef(counts)[0, 1]) < 0.15


def test_nothing_is_stored_for_a_pair():
    x = jax.ShapeDtypeStruct((4096, 2, 8), jnp.float32)

    def loss(x):
        options = dropout() | {"soft_cap": 5, "sinks": jnp.zeros(2)}
        return jaxknn.neighborhood_attention(x, x, x, (512,), **options).sum()

    memory = jax.jit(jax.grad(loss)).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * 2 * 512  # a byte for each


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"soft_cap": 0}, ValueError, "soft_cap is 0; expected a Python number, at least 1e-30"),
        ({"soft_cap": np.inf}, ValueError, "soft_cap is inf"),
        ({"soft_cap": np.ones(2, np.float32)}, ValueError, "soft_cap is an array"),
        ({"dropout_rate": 1.0}, ValueError, "dropout_rate is 1.0; .* below 1"),
        ({"dropout_rate": np.nan}, ValueError, "dropout_rate is nan"),
        ({"dropout_rate": 0.1}, ValueError, "dropout_rng is None; pass a JAX random key"),
        ({"dropout_rate": 0.1, "dropout_rng": 0}, TypeError, "dropout_rng is a int"),
        ({"dropout_rate": 0.1, "dropout_rng": np.ones((3, 2), np.uint32)}, ValueError, "Use vmap"),
        ({"sinks": np.ones(3, np.float32)}, ValueError, r"sinks must be \[..., heads\]"),
        ({"sinks": np.ones(2, np.int32)}, TypeError, "sinks has dtype int32"),
    ],
)
def test_bad_options(options, error, message):
    for function, (inputs, structure) in [
        (attend, table_problem()),
        (attend_edges, edge_problem()),
        (attend_in((3,)), grid_problem(Window((3,)), (5,))),
    ]:
        with pytest.raises(error, match=message):
            function(inputs | options, structure)
