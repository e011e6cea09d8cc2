"""Gradients where rounding is hardest on them: features with a mean, and huge logits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import CPU, CUDA, oracle
from families import ROUTES, Family, Route, line, table
from helpers import assert_close, normal

import jaxknn


def assert_as_accurate_as_plain_jax(route, inputs, want=None, dense=lambda x: x):
    def attend(x, implementation):
        return jax.nn.dot_product_attention(**dense(x), mask=route.family.sees[None, None])

    # Outside jit, where XLA's CPU backend keeps no intermediate in float32, and accepts float16.
    ours, theirs = route.run(inputs), Family(attend, None).results(inputs, None)
    for name, exact in (want or route.family.exact(inputs)).items():
        errors = [np.linalg.norm(np.asarray(x[name], np.float64) - exact) for x in (ours, theirs)]
        assert errors[0] <= 2 * errors[1], name


@pytest.mark.parametrize(("dtype", "mean"), [("bfloat16", 0), ("bfloat16", 4), ("float16", 4)])
def test_16_bits_have_at_most_twice_the_error_of_plain_jax(route, dtype, mean):
    assert_as_accurate_as_plain_jax(route, route.features(dtype, mean))


@pytest.mark.parametrize("family", [line, table])
def test_a_language_model_window_with_a_mean(family):
    route = Route(family(1024, 512), CPU, None, 128)
    assert_as_accurate_as_plain_jax(route, route.features("bfloat16", 4, heads=2))


@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda x: x.name)
@pytest.mark.parametrize("name", ["bias", "position_bias"])
def test_a_bias_beside_features_with_a_mean(backend, name):
    route = Route((table if name == "bias" else line)(150, 40), backend, None, 32)
    shape = (150, 40, 2) if name == "bias" else (2, 79)
    inputs = route.features("bfloat16", 4, heads=2) | {name: normal(0, shape)}
    behind = np.subtract.outer(np.arange(150), np.arange(150)).clip(0, 39)

    def dense(x):
        others = {k: x[k] for k in ("query", "key", "value")}
        if name == "position_bias":
            return others | {"bias": x[name][:, 39 - behind]}
        return others | {"bias": x[name][np.arange(150)[:, None], behind].transpose(2, 0, 1)}

    assert_as_accurate_as_plain_jax(route, inputs, oracle(route.family.results, inputs), dense)


def test_equal_keys_give_the_query_no_gradient(route):
    inputs = route.features("bfloat16")
    inputs["query"][:], inputs["key"][:] = 0, 8
    inputs["value"] = (128 + (inputs["value"] > 0)).astype(jnp.bfloat16)
    got = route.run(inputs)["query"]
    # Values differ by 1, so a row's terms add up to at most 8 * scale * dim, in size. Each of the
    # two passes with extra keys rounds its own sum of them.
    assert np.abs(got.astype(np.float32)).max() <= 2**-9 * 8 * route.dim**0.5


def two_keys(kind, query, key, value, implementation):
    """One query's output. The arguments are `[1, 1, 1]` and `[2, 1, 1]`."""
    options = {"implementation": implementation}
    if kind == "table":
        return jaxknn.knn_attention(query, key, value, [[0, 1]], **options)
    if kind == "edges":
        edges = jaxknn.Edges([0, 1], [0, 0], (2, 1))
        return jaxknn.edge_attention(query, key, value, edges, **options)
    if kind == "window":
        return jaxknn.neighborhood_attention(query.repeat(2, 0), key, value, (2,), **options)[0]
    options |= {"extra_key": key[1:], "extra_value": value[1:]}
    return jaxknn.neighborhood_attention(query, key[:1], value[:1], (1,), **options)


@pytest.mark.parametrize("kind", ["table", "edges", "window", "extra_key"])
def test_two_keys(fused_backend, kind):
    def gradients(*x, implementation):
        return jax.grad(lambda x: two_keys(kind, *x, implementation).sum())(x)

    def run(dtype, *rows):
        return fused_backend.run(gradients, *(np.array(x, dtype)[:, None, None] for x in rows))

    assert run(jnp.bfloat16, [0], [8, 8], [128, 129])[0].item() == 0
    assert_close(run(np.float32, [1e4], [1e4, 1e4], [1, 2])[2].ravel(), np.array([0.5, 0.5]))


@pytest.mark.parametrize("size", [2.0**3, 2.0**13])
def test_huge_equal_logits_weigh_each_key_alike(route, size):
    inputs = route.features("bfloat16")
    inputs["query"][:] = inputs["key"][:] = size
    got, want = route.run(inputs), route.family.exact(inputs)
    for name in "output", "key", "value":
        assert_close(got[name], want[name], "bfloat16")


@pytest.mark.cuda
@pytest.mark.parametrize("scale", np.float32([0, -0.5, 1e-30, -100]))
@pytest.mark.parametrize("name", ["cuda-image", "cuda-tiled"])
def test_a_fixed_scale_that_the_bare_kernels_fold_into_the_exponent(name, scale):
    family = ROUTES[name].family
    fixed = Family(lambda x, given: family.attend(x | {"scale": scale}, given), family.sees)
    inputs = ROUTES[name].features("float16")
    got = dataclasses.replace(ROUTES[name], family=fixed).run(inputs)
    assert_close(got, family.exact(inputs | {"scale": scale}), "float16")


def test_weights_of_0_and_1_leave_only_float32_rounding(route):
    """The true gradients of query and key are 0, as a difference of two huge products."""
    inputs = route.features("bfloat16") | {"scale": np.float32(1e7)}
    got, want = route.run(inputs), route.family.exact(inputs)
    for name in "output", "value":
        assert_close(got[name], want[name], "bfloat16")
    # Each product is about scale * dim, times a feature of up to 4 and a cotangent of up to 4.
    bound = np.finfo(np.float32).eps * inputs["scale"] * route.dim * 16
    for name in "query", "key":
        assert np.abs(got[name].astype(np.float64) - want[name]).max() <= bound
