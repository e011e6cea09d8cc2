"""A sharded call's kernel is chosen in a callback, after JAX has hashed the program."""

import dataclasses
import functools
import gc
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import assert_close, normal, with_gradients
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxknn
from jaxknn import Window
from jaxknn._runtime import native

X = normal(0, (2, 8, 8, 1, 4))


def in_window(*size, **options):
    return lambda x: jaxknn.neighborhood_attention(x, x, x, Window(size, **options))


def at_match(radius=1, **options):
    return lambda x: jaxknn.match_attention(x, x, x, 4 + x[..., :2], radius, **options)


def search(**options):
    return lambda x: jaxknn.knn(x[:, :, 0, 0], 3, **options).distances


# The calls of a group differ in nothing but a static option.
GROUPS = {
    "window": [in_window(3, 3), in_window(7, 3), in_window(3, 7)]
    + [
        in_window(3, 3, **{k: x})
        for k, x in [("dilation", 2), ("stride", 2), ("causal", True), ("periodic", True)]
    ],
    "scores": [lambda x, size=size: jaxknn.scores(x, x, size) for size in [(2, 3), (3, 2)]],
    "match": [at_match(), at_match(2), at_match(metric="l2"), at_match(metric="dot")],
    "search": [search(), search(metric="cosine"), search(exclude_self=True)],
}


def sharded(*arguments, devices=slice(2)):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu")[devices])
    return jax.tree.map(
        lambda x: jax.device_put(
            x, NamedSharding(mesh, P("batch") if x.shape[:1] == (2,) else P())
        ),
        arguments,
    )


@pytest.fixture(params=[False, True], ids=["default", "without_pointers"])
def cache(request, tmp_path):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
        "jax_remove_custom_partitioning_ptr_from_cache_key": request.param,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    gc.freeze()  # or each collection would walk all that earlier tests left
    yield tmp_path
    gc.unfreeze()
    apply(before)


@pytest.mark.parametrize("group", GROUPS)
def test_each_call_gets_its_own_executable(cache, group):
    for function in GROUPS[group]:
        want = jax.jit(with_gradients(function))(X)
        assert_close(jax.jit(with_gradients(function))(*sharded(X)), want)
        gc.collect()  # lets a later callback take this one's address
    assert len(list(cache.iterdir())) >= 2 * len(GROUPS[group])


def hashed(function, *arguments):
    """What is left of a program once JAX has removed its callbacks' names."""
    jax.clear_caches()
    text = jax.jit(function).lower(*sharded(*arguments)).as_text()
    assert "CustomSPMDPartitioning" in text
    return re.sub(r'backend_config = "\w*"', "", text)


@pytest.mark.parametrize("novelty", ["attribute", "workspace"])
def test_whatever_reaches_a_kernel_is_hashed(monkeypatch, novelty):
    """Even what no part of the package knows of yet."""
    function, ffi_call = with_gradients(in_window(3, 3)), jax.ffi.ffi_call

    def program(number):
        def changed(target, results):
            if novelty == "attribute":
                return functools.partial(ffi_call(target, results), novel=np.int64(number))
            scratch = jax.ShapeDtypeStruct((number,), np.int32)
            return lambda *x, **k: ffi_call(target, [*results, scratch])(*x, **k)[:-1]

        monkeypatch.setattr(native.jax.ffi, "ffi_call", changed)
        return hashed(function, X)

    assert program(1) == program(1) != program(2)


def test_every_field_of_a_window_is_hashed():
    changes = {
        "size": {"size": (4,)},
        "dilation": {"dilation": 2},
        "stride": {"stride": 2},
        "causal": {"causal": True},
        "periodic": {"periodic": True},
        "border": {"border": "clip"},
        "before": {"border": "clip", "before": 0},
        "prefix": {"causal": True, "prefix": 1},
    }
    assert changes.keys() == {field.name for field in dataclasses.fields(Window)}
    windows = [Window(**{"size": (3,)} | change) for change in [{}, *changes.values()]]
    calls = [lambda x, w=w: jaxknn.neighborhood_attention(x, x, x, w) for w in windows]
    assert len({hashed(call, X) for call in calls}) == len(windows)


def test_equal_calls_on_other_devices_keep_their_own_callbacks():
    function = in_window(3, 3)
    placed = [sharded(X, devices=x) for x in (slice(2), slice(3, 1, -1))]
    lowered = [jax.jit(function).lower(*x) for x in placed]
    for program, arguments in zip(lowered, placed, strict=True):
        assert_close(program.compile()(*arguments), function(X))


PROGRAM = """
import jax, jaxknn, numpy as np
mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
x = jax.device_put(np.ones((2, 8, 1, 4), "f"), jax.NamedSharding(mesh, jax.P("batch")))
def loss(x, bias, scale):
    options = dict(position_bias=bias, scale=scale, extra_key=x, extra_value=x)
    return jaxknn.neighborhood_attention(x, x, x, (3,), **options).sum()
def penalty(*arguments):
    return sum((x**2).sum() for x in jax.grad(loss, (0, 1, 2))(*arguments))
jax.jit(jax.grad(penalty))(x, np.ones((1, 5), "f"), 1.0).block_until_ready()
"""


def test_processes_share_one_entry(tmp_path):
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for seed in "12":
        environment = os.environ | settings | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", PROGRAM], env=environment, cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("jit_penalty-*"))) == 1
