"""Extra keys in two passes, whose backward kernels share the statistics of one softmax."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import CPU, CUDA, oracle
from helpers import assert_close, attend_in, grid_problem, launches, with_gradients

import jaxknn
from jaxknn import Window
from jaxknn._runtime import native

WINDOW = Window((3,))
BOTH = with_gradients(attend_in(WINDOW))
either_platform = pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda x: x.name)


def problem(dtype="float32", tokens=20, **options):
    options = {"key_heads": 1, "dim": 8, "bias": True, "mask": True, "extras": 5} | options
    return grid_problem(WINDOW, (tokens,), dtype, **options)


@either_platform
@pytest.mark.parametrize("tokens", [20, 1031], ids=["one_run", "padded_runs"])
def test_the_scale_has_a_float32_gradient_beside_16_bit_features(backend, tokens):
    arguments = problem("bfloat16", tokens)
    got, want = backend.run(BOTH, *arguments), oracle(BOTH, *arguments)
    assert_close(got, want, "bfloat16")
    assert_close(got[1]["scale"], want[1]["scale"], "float32")


@either_platform
@pytest.mark.parametrize("bias", [-np.inf, -1e9, 1e9])
def test_a_bias_that_hides_the_window_or_the_extra_keys(backend, bias):
    inputs, _ = problem()
    inputs["query"][:] = 0  # or float32 could not hold the logits
    inputs["position_bias"][:] = bias
    (output, _), gradients = backend.run(BOTH, inputs, None)
    (want, _), want_gradients = oracle(BOTH, inputs, None)
    assert_close((output, gradients), (want, want_gradients))


@either_platform
def test_queries_that_see_only_the_extra_keys(backend):
    inputs, mask = problem()
    mask[5:12] = False
    want = oracle(BOTH, inputs, mask)
    inputs["key"][~mask] = inputs["value"][~mask] = np.nan
    assert_close(backend.run(BOTH, inputs, mask), want)


@either_platform
@pytest.mark.parametrize("scale", [0, 1e7])
def test_any_scale(backend, scale):
    inputs, mask = problem("bfloat16", dim=12)
    inputs["scale"] = np.float32(scale)
    assert_close(backend.run(BOTH, inputs, mask), oracle(BOTH, inputs, mask), "bfloat16")


@either_platform
@pytest.mark.parametrize(
    "options",
    [
        {"tokens": 100, "dim": 8, "value_dim": 256, "extras": 40},
        {"tokens": 1056, "dim": 72, "value_dim": 8, "extras": 3},
        {"tokens": 70, "dim": 16, "batch": (2,), "extras": 130},
    ],
    ids=["wide_values", "equal_runs", "batch"],
)
def test_shapes(backend, options):
    arguments = problem("bfloat16", bias=False, mask=False, **options)
    assert_close(backend.run(BOTH, *arguments), oracle(BOTH, *arguments), "bfloat16")


def test_a_batch_on_an_explicit_mesh():
    inputs, _ = problem(batch=(2,), bias=False)
    want = oracle(BOTH, inputs, None)
    mesh = jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu")[:2])
    inputs = {
        k: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*["batch"][: x.ndim])))
        for k, x in inputs.items()
    }
    assert_close(CPU.run(BOTH, inputs, None), want)


def test_second_derivatives():
    def second_order(inputs, mask, implementation):
        return with_gradients(lambda x: BOTH(x, mask, implementation=implementation)[1])(inputs)

    arguments = problem(tokens=6, dim=2)
    assert_close(CPU.run(second_order, *arguments), oracle(second_order, *arguments))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_platform_without_kernels(monkeypatch, dtype):
    arguments = problem(dtype, tokens=1031, dim=2)
    arguments[1][5:12] = False
    want = oracle(BOTH, *arguments)
    monkeypatch.setattr(native, "obstacle", lambda platform: "No kernels.")
    function = jax.jit(functools.partial(BOTH))
    with warnings.catch_warnings(action="ignore"):
        assert launches(function.lower(*arguments)) == []
        assert_close(function(*arguments), want, dtype)


def test_an_exported_function_needs_no_particular_device():
    inputs, _ = problem("bfloat16", bias=False)
    exported = jax.export.export(jax.jit(BOTH), disabled_checks=jaxknn.export_checks())(
        inputs, None
    )
    assert exported.mlir_module().count("custom_call @jaxknn") == 5
    assert_close(exported.call(inputs, None), oracle(BOTH, inputs, None), "bfloat16")


def test_temporary_memory_is_within_its_bound():
    features = jax.ShapeDtypeStruct((50_000, 4, 64), jnp.float32)
    extras = jax.ShapeDtypeStruct((16, 4, 64), jnp.float32)
    inputs = dict.fromkeys(["query", "key", "value"], features)
    inputs |= dict.fromkeys(["extra_key", "extra_value"], extras)

    def step(inputs, cotangent):
        output, pullback = jax.vjp(lambda x: attend_in(WINDOW)(x, None)[0], inputs)
        return output, pullback(cotangent)

    used = jax.jit(step).lower(inputs, features).compile().memory_analysis()
    assert used.temp_size_in_bytes <= 3 * 4 * features.size
