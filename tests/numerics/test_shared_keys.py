"""Keys that a batch shares get one gradient, and not one for each entry."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import CPU, CUDA, oracle
from helpers import assert_close, normal, random_indices, with_gradients

import jaxknn


def _table(x, ends, **options):
    return jaxknn.knn_attention(**x, indices=ends, **options)


def _steps(x, ends, **options):
    logits = jaxknn.scores(x["query"], x["key"], ends, **options) + x.get("bias", 0)
    return jaxknn.aggregate(
        jaxknn.softmax(logits, jaxknn.Table(ends, x["key"].shape[-3])), x["value"], ends, **options
    )


def _edges(x, ends, **options):
    *batch, queries, slots = ends.shape
    counts = x["key"].shape[-3], queries
    edges = jaxknn.Edges(ends.reshape(*batch, -1), np.arange(queries).repeat(slots), counts)
    if "bias" in x:
        x = x | {"bias": x["bias"].reshape(*batch, queries * slots, -1)}
    return jaxknn.edge_attention(**x, edges=edges, **options)


def _blocks(x, ends, **options):
    indices = ends[..., ::3, None, :] // 2
    features = (x[name] for name in ("query", "key", "value"))
    return jaxknn.block_attention(*features, indices, (3, 2), causal=True, **options)


def _match(x, ends, **options):
    shape = (1,) * (ends.ndim - 2) + (-1, 4, *x["key"].shape[-2:])
    images = x["key"].reshape(shape), x["value"].reshape(shape)
    return jaxknn.match_attention(x["query"], *images, ends[..., None, :2] / 4.1, 1, **options)


def _extra_keys(x, ends, **options):
    extras = {f"extra_{name}": x[name] for name in ("key", "value")}
    return jaxknn.neighborhood_attention(*[x["query"]] * 3, (2,), **extras, **options)


KINDS = {f.__name__[1:]: f for f in (_table, _steps, _edges, _blocks, _match, _extra_keys)}
kinds = pytest.mark.parametrize("kind", KINDS)
ways = pytest.mark.parametrize("way", ["broadcast", "vmap"])


def batched(kind, way):
    def attend(x, ends, implementation=None):
        function = functools.partial(KINDS[kind], implementation=implementation)
        if way == "broadcast":
            return function(x, ends)
        return jax.vmap(function, ({k: None if k in ("key", "value") else 0 for k in x}, 0))(
            x, ends
        )

    return attend


def problem(dtype="float32"):
    shapes = {"query": (4, 5, 2, 8), "key": (24, 2, 8), "value": (24, 2, 8), "bias": (4, 5, 3, 2)}
    inputs = {name: normal(i, shape, dtype) for i, (name, shape) in enumerate(shapes.items())}
    return inputs, random_indices((4, 5, 3), 24)


def temporary_bytes(kind, way, mesh=None):
    def spec(shape, dtype, *split):
        sharding = mesh and jax.NamedSharding(mesh, jax.P(*split))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    keys = spec((100_000, 4, 32), jnp.float32)
    inputs = {"query": spec((256, 64, 4, 32), jnp.float32, "batch"), "key": keys, "value": keys}
    gradient = jax.grad(lambda x, ends: jnp.square(batched(kind, way)(x, ends)).sum())
    program = jax.jit(gradient).lower(inputs, spec((256, 64, 16), jnp.int32, "batch")).compile()
    return program.memory_analysis().temp_size_in_bytes


KEY_BYTES = 100_000 * 4 * 32 * 4


@kinds
@ways
def test_temporary_memory_is_less_than_the_keys_and_values(kind, way):
    assert temporary_bytes(kind, way) <= 2 * KEY_BYTES


@kinds
@ways
@pytest.mark.parametrize("backend", [CPU, CUDA], ids=lambda x: x.name)
def test_results_and_gradients(backend, kind, way):
    dtype = "float32" if way == "vmap" else "bfloat16"
    both, arguments = with_gradients(batched(kind, way)), problem(dtype)
    assert_close(backend.run(both, *arguments), oracle(both, *arguments), dtype)


@pytest.mark.parametrize("kind", ["table", "match"])
def test_vmap_of_grad_still_gives_each_entry_its_own_gradient(kind):
    def each(x, ends, implementation):
        def loss(key, query, ends):
            own = {"query": query, "key": key, "value": x["value"]}
            return jnp.square(KINDS[kind](own, ends, implementation=implementation)).sum()

        return jax.vmap(jax.grad(loss), (None, 0, 0))(x["key"], x["query"], ends)

    assert_close(CPU.run(each, *problem()), oracle(each, *problem()))


@kinds
@pytest.mark.parametrize("axes", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_batch_that_is_split_over_devices(kind, axes):
    mesh = jax.make_mesh((2,), ("batch",), (axes,), devices=jax.devices("cpu")[:2])
    both, arguments = with_gradients(batched(kind, "broadcast")), problem()
    placed = jax.tree.map(
        lambda x: jax.device_put(
            x, jax.NamedSharding(mesh, jax.P("batch" if len(x) == 4 else None))
        ),
        arguments,
    )
    assert_close(CPU.run(both, *placed), oracle(both, *arguments))
    # Each device's gradients, before they are summed.
    assert temporary_bytes(kind, "broadcast", mesh) <= 4 * KEY_BYTES
