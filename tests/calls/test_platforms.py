"""Which implementation each platform gets. Lowering needs no such device."""

import functools
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import ON_GPU, oracle
from helpers import (
    assert_close,
    attend,
    launches,
    normal,
    table_problem,
    with_gradients,
)

import jaxknn
from jaxknn._runtime import native, primitive

BOTH = with_gradients(attend)
FUSED = ["attention_backward", "attention_forward", "transpose"]


def lower(platform, implementation=None):
    function = jax.jit(functools.partial(BOTH, implementation=implementation))
    return function.trace(*table_problem()).lower(lowering_platforms=(platform,))


@pytest.fixture
def cuda_built(monkeypatch):
    primitive._warn_once.cache_clear()

    def pretend(built, toolkit=13000, driver=13000):
        module = types.SimpleNamespace(
            architectures="80 90", toolkit_version=toolkit, driver_version=lambda: driver
        )
        monkeypatch.setattr(native, "cuda", module if built else None)

    return pretend


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_kernels_by_default(cuda_built, platform):
    cuda_built(True)
    assert launches(lower(platform)) == FUSED
    assert launches(lower(platform, "reference")) == []


def test_the_reference_elsewhere():
    assert launches(lower("tpu")) == []
    with pytest.raises(RuntimeError, match="CPUs and NVIDIA GPUs only"):
        lower("tpu", "kernel")


def test_a_gpu_without_kernels_warns_once(cuda_built):
    cuda_built(False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert launches(lower("cuda")) == launches(lower("cuda", "steps")) == []
    assert ["JAXKNN_CUDA=1" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(RuntimeError, match="JAXKNN_CUDA=1"):
        lower("cuda", "kernel")


@pytest.mark.parametrize(
    ("device", "toolkit", "driver", "needed"),
    [("9.0", 13000, 12080, "13.0"), ("8.6", 12080, 12020, None), ("12.0", 12090, 12080, "12.9")],
)
def test_a_driver_older_than_the_build(cuda_built, monkeypatch, device, toolkit, driver, needed):
    cuda_built(True, toolkit, driver)
    device = types.SimpleNamespace(compute_capability=device, device_kind="device")
    monkeypatch.setattr(native, "_cuda_devices", lambda: [device])
    if needed is None:
        assert launches(lower("cuda")) == FUSED
        return
    with pytest.warns(
        RuntimeWarning, match=f"driver for CUDA {needed}, .* 12.8. Upgrade the driver"
    ):
        assert launches(lower("cuda")) == []


@pytest.mark.parametrize("bias", [None, True, (1, 6, 1)])
def test_the_fallback_gives_the_same_results(monkeypatch, bias):
    inputs, indices = table_problem(heads=4, key_heads=2, bias=bias)
    inputs["query"] = normal(0, (3, 19, 4, 16))
    want = oracle(BOTH, inputs, indices), jaxknn.Table(indices, 13)
    monkeypatch.setattr(native, "obstacle", lambda platform: "No kernels.")
    function = jax.jit(lambda x, i: (BOTH(x, i), jaxknn.Table(i, 13)))
    with warnings.catch_warnings(action="ignore"):
        assert launches(function.lower(inputs, indices)) == []
        assert_close(function(inputs, indices), want)


@pytest.mark.parametrize("name", ["pair_both", "pair_value"])
def test_the_fallback_for_pair_terms_and_pools(monkeypatch, name):
    inputs, indices = table_problem()
    inputs |= {"pair_key": normal(0, (19, 6, 2, 16)), "vector": normal(1, (2, 16))}

    @with_gradients
    def function(x, **options):
        value = x["pair_key"] if name == "pair_both" else jnp.sin(x["pair_key"])
        pools = [jaxknn.pool(x["key"], indices, reduce, **options) for reduce in ("max", "min")]
        return attend(x | {"pair_value": value}, indices, **options), pools

    want = oracle(function, inputs)
    monkeypatch.setattr(native, "obstacle", lambda platform: "No kernels.")
    with warnings.catch_warnings(action="ignore"):
        lowered = jax.jit(function).lower(inputs)
    assert launches(lowered) == []
    assert_close(lowered.compile()(inputs), want)


def test_backend_names_what_runs(monkeypatch):
    assert jaxknn.backend() == ("cuda" if ON_GPU else "cpu")
    assert jaxknn.backend(jax.devices("cpu")[0]) == "cpu"
    monkeypatch.setattr(native, "obstacle", lambda platform: "No kernels.")
    assert jaxknn.backend() == "reference"


def test_an_older_jaxlib_is_refused():
    native.check_jaxlib("0.10.2", "0.10.2")
    native.check_jaxlib("0.10.2", "0.11.0.dev1")
    with pytest.raises(ImportError, match=r"built with jaxlib 0\.10\.2 .* older jaxlib 0\.9\.9"):
        native.check_jaxlib("0.10.2", "0.9.9")


@pytest.mark.parametrize(
    ("slots", "surplus", "message"),
    [(5, None, "pairs has the wrong shape"), (6, "bias", "bias"), (6, "novelty", "novelty")],
)
def test_a_handler_refuses_buffers_that_do_not_fit_or_that_it_would_ignore(slots, surplus, message):
    inputs, indices = table_problem(bias=True)
    operands = {"query": inputs["query"], "key": inputs["key"], "indices": indices}
    operands |= {surplus: inputs["bias"]} if surplus else {}
    results = {
        "pairs": jax.ShapeDtypeStruct((19, slots, 2), np.float32),
        "workspace": jax.ShapeDtypeStruct((10_000,), np.int32),
    }
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(native.call("scores", "table", 0, operands, results))
