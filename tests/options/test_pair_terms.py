"""Pair keys, pair values and additive scores. The random cases check them against NumPy."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import oracle
from helpers import (
    assert_close,
    attend,
    attend_edges,
    edge_problem,
    normal,
    table_problem,
    with_gradients,
)

import jaxknn
from jaxknn import Additive, Projected

KINDS = {"table": (attend, table_problem), "edges": (attend_edges, edge_problem)}


def problem(kind, names, dtype="float32", f=3, **sizes):
    function, make = KINDS[kind]
    inputs, structure = make(dtype, bias=True, **sizes)
    pairs = inputs["bias"].shape[:-1]
    for side in "key", "value":
        row = inputs[side].shape[1:]
        shapes = {
            f"pair_{side}": pairs + row,
            f"{side}_features": (*pairs, f),
            f"{side}_kernel": (f, *row),
        }
        inputs |= {k: normal(len(k), x, dtype) for k, x in shapes.items() if k in names.split()}
    if "vector" in names:
        inputs["vector"] = normal(0, inputs["query"].shape[1:], inputs["scale"].dtype)
    return function, inputs, structure


PROJECTED = "key_features key_kernel value_features value_kernel"
HUBS = {"edges": 1000, "hubs": True}
MODS = {"soft_cap": 3, "dropout_rate": 0.2, "dropout_rng": jax.random.key(0)}


@pytest.mark.parametrize(
    ("kind", "names", "dtype", "sizes", "options"),
    [
        ("table", "pair_key pair_value", "bfloat16", {"dim": 64, "value_dim": 24}, MODS),
        ("table", "vector", "float32", {"dim": 1}, MODS),
        ("table", "vector pair_key pair_value", "float32", {"dim": 136, "queries": 5}, MODS),
        ("edges", "vector pair_key pair_value", "float16", HUBS, MODS),
        ("edges", "vector pair_value", "float64", {"dim": 3, "value_dim": 130}, MODS),
        ("edges", PROJECTED, "bfloat16", HUBS | {"key_heads": 1, "value_dim": 20}, MODS),
        ("table", "value_features value_kernel", "float16", {"dim": 3, "f": 64}, MODS),
        # CUDA has leaner builds for pair terms alone.
        ("edges", PROJECTED, "float32", HUBS | {"f": 13}, None),
        ("table", "key_features key_kernel", "bfloat16", {"dim": 128}, None),
        ("edges", "pair_key pair_value", "bfloat16", HUBS, None),
        ("table", "pair_value", "float32", {"dim": 40}, None),
        # Rows so long that the pass by key takes its dot products from the pass by query.
        ("edges", "pair_key pair_value", "bfloat16", HUBS | {"dim": 96}, None),
        ("edges", "pair_key", "float32", HUBS | {"dim": 136}, MODS),
        ("edges", "vector", "float32", HUBS, None),
    ],
)
def test_in_the_fused_kernels(kernels, kind, names, dtype, sizes, options):
    function, inputs, structure = problem(kind, names, dtype, **sizes)
    if options is None:
        del inputs["bias"], inputs["scale"]
    both = with_gradients(lambda x, *rest, **k: function(x | (options or {}), *rest, **k))
    with jax.enable_x64(dtype == "float64"):
        got = kernels.run_on(["gather"], both, inputs, structure)
        assert_close(got, oracle(both, inputs, structure), dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_values_with_a_mean_cost_the_pair_keys_gradient_only_its_own_rounding(kernels, kind):
    function, inputs, structure = problem(kind, "pair_key", "bfloat16")
    inputs["value"] += np.asarray(16, jnp.bfloat16)

    def gradient(x, **options):
        def loss(rows):
            return function(x | {"pair_key": rows}, structure, **options)[0].sum()

        return jax.grad(loss)(x["pair_key"])

    got, want = np.asarray(kernels.run(gradient, inputs), float), oracle(gradient, inputs)
    assert np.linalg.norm(got - want) <= 2**-8 * np.linalg.norm(want)


@pytest.mark.parametrize("kind", KINDS)
def test_projected_in_a_batch_that_shares_its_keys(kernels, kind):
    function, inputs, structure = problem(kind, PROJECTED, key_heads=1)
    inputs["query"] = normal(0, (2, *inputs["query"].shape))
    both = with_gradients(function)
    assert_close(kernels.run(both, inputs, structure), oracle(both, inputs, structure))


@pytest.mark.parametrize("name", ["key_kernel", "value_kernel"])
def test_a_batch_of_kernels_has_a_gradient_for_each(kernels, name):
    function, inputs, indices = problem("table", PROJECTED, f=5)

    def each(x, **options):
        def one(kernel):
            return with_gradients(function)(x | {name: kernel}, indices, **options)

        return jax.vmap(one)(jnp.stack([x[name], -x[name] / 2]))

    assert_close(kernels.run(each, inputs), oracle(each, inputs))


@pytest.mark.parametrize("kind", KINDS)
def test_one_array_as_both_in_a_batch_that_shares_its_keys(kernels, kind):
    function, inputs, structure = problem(kind, "pair_key vector")
    inputs["query"] = normal(0, (2, *inputs["query"].shape))

    def run(second):
        return with_gradients(
            lambda x, **k: function(x | {"pair_value": second(x["pair_key"])}, structure, **k)
        )

    assert_close(kernels.run(run(lambda x: x), inputs), oracle(run(jnp.copy), inputs))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "names",
    [
        "pair_key pair_value vector",
        PROJECTED,
        "key_features key_kernel vector",
    ],
)
def test_what_lies_in_an_empty_slot_reaches_nothing(backend, kind, names):
    function, inputs, structure = problem(kind, names)
    keys = (
        structure
        if kind == "table"
        else np.where((structure[1] >= 0) & (structure[1] < 19), structure[0], -1)
    )
    inputs["bias"][keys == 3] = -np.inf
    want = oracle(with_gradients(function), inputs, structure)
    inputs["key"][3] = inputs["value"][3] = np.nan
    for name in inputs.keys() & {"pair_key", "pair_value", "key_features", "value_features"}:
        inputs[name][(keys < 0) | (keys >= 13) | (keys == 3)] = np.nan
    assert_close(backend.run(with_gradients(function), inputs, structure), want)


def test_the_derivative_at_0_is_1_and_the_scale_is_1(backend):
    key, value = np.float32([0, -2])[:, None, None], np.float32([1, 0])[:, None, None]

    def output(key, implementation):
        score = Additive(jnp.full((1, 4), 0.25), negative_slope=0.5)
        return jaxknn.knn_attention(
            jnp.zeros((1, 1, 4)),
            key.repeat(4, 2),
            value,
            [[0, 1]],
            score=score,
            implementation=implementation,
        ).sum()

    got, gradient = backend.run(lambda x, **k: jax.value_and_grad(output)(x, **k), key)
    first = 1 / (1 + np.exp(-1))
    assert_close((got, gradient.ravel()), (first, first * (1 - first) * np.array([1, -0.5])))


def test_only_arrays_widen_the_output():
    function, inputs, indices = problem("table", "key_features key_kernel pair_value vector")
    inputs |= {name: inputs[name].astype(jnp.bfloat16) for name in ("query", "key", "value")}
    assert jax.eval_shape(function, inputs, indices)[0].dtype == jnp.float32
    del inputs["pair_value"]
    assert jax.eval_shape(function, inputs, indices)[0].dtype == jnp.bfloat16


@pytest.mark.parametrize("option", ["projected", "array", "additive", "projected_additive"])
def test_no_array_of_pairs_by_dim_is_formed(option):
    count, shape = 2**17, jax.ShapeDtypeStruct
    edges = jaxknn.Edges(*np.random.default_rng(0).integers(0, 1024, (2, count)), 1024)

    def loss(x, features, kernel, array):
        own = (
            Projected(features, kernel)
            if "projected" in option
            else array
            if option == "array"
            else None
        )
        score = Additive(kernel[0]) if "additive" in option else "dot"
        return jaxknn.edge_attention(
            x, x, x, edges, pair_key=own, pair_value=own, score=score
        ).sum()

    given = [
        shape(x, jnp.float32) for x in [(1024, 2, 128), (count, 4), (4, 2, 128), (count, 2, 128)]
    ]
    memory = jax.jit(jax.grad(loss, range(4))).lower(*given).compile().memory_analysis()
    assert memory.temp_size_in_bytes < given[-1].size  # a quarter of its bytes


@pytest.mark.parametrize(
    ("names", "sizes", "words"),
    [
        ("pair_key", {"key_heads": 1}, "no shared heads"),
        ("key_features key_kernel pair_value", {}, "no Projected beside"),
        (PROJECTED, {"f": 65}, "up to 64 features"),
        (PROJECTED, {"value_dim": 129}, "dim up to 128"),
    ],
)
def test_explain_says_why_the_steps_run(names, sizes, words):
    function, *arguments = problem("table", names, **sizes)
    calls = jaxknn.explain(jax.jit(function).lower, *arguments)
    (reason,) = (x.reason for x in calls if x.kernel == "steps")
    assert words in reason


def test_both_are_pytrees_that_can_be_stored():
    given = Projected(normal(0, (5, 3)), normal(1, (3, 2, 4))), Additive(normal(2, (2, 4)), 0.1)
    assert len(jax.tree.leaves(given)) == 3
    exported = jax.export.export(jax.jit(lambda x: x))(given).serialize()
    for found in pickle.loads(pickle.dumps(given)), jax.export.deserialize(exported).call(given):
        assert_close(found, given)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pair_key": np.ones((19, 6, 2, 8))}, ValueError, "expected [..., 19, 6, 2 or 1, 16]"),
        ({"pair_value": np.ones((6, 2, 16))}, ValueError, "pair_value has shape (6, 2, 16)"),
        ({"pair_key": np.ones((19, 6, 2, 16), int)}, TypeError, "pair_key has dtype int"),
        (
            {"pair_key": Projected(np.ones((19, 6, 3)), np.ones((3, 32)))},
            ValueError,
            "kernel must be [f, 2, 16]",
        ),
        (
            {"pair_value": Projected(np.ones((19, 6, 4)), np.ones((3, 2, 16)))},
            ValueError,
            "pair_value.features has shape (19, 6, 4); expected [..., 19, 6, 3]",
        ),
        ({"score": "additive"}, ValueError, """score is 'additive'; expected "dot" or Additive"""),
        ({"score": Additive(np.ones(16))}, ValueError, "the vector must be [heads, dim]"),
        ({"score": Additive(np.ones((2, 16)), None)}, ValueError, "score.negative_slope is"),
    ],
)
def test_errors(options, error, message):
    inputs, indices = table_problem()
    with pytest.raises(error, match=re.escape(message)):
        attend(inputs | options, indices)
