"""Random inputs, and comparisons of results and gradients."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import jaxknn

DTYPES = ["float32", "bfloat16", "float16", "float64"]
# As a share of the largest expected value, or of 1.
TOLERANCE = {"float32": 1e-5, "bfloat16": 2e-2, "float16": 3e-3, "float64": 1e-12}


def normal(seed, shape, dtype="float32"):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(jnp.dtype(dtype))


def random_indices(shape, keys, seed=0):
    """With repeats, and with empty slots on both sides of the range."""
    return np.random.default_rng(seed).integers(-1, keys + 1, shape).astype(np.int32)


def table_problem(
    dtype="float32",
    queries=19,
    keys=13,
    slots=6,
    heads=2,
    key_heads=None,
    dim=16,
    value_dim=None,
    bias=None,
):
    """The float inputs of `knn_attention` by name, and indices. `bias` is a shape or True."""
    key_heads, value_dim = key_heads or heads, value_dim or dim
    inputs = {
        "query": normal(1, (queries, heads, dim), dtype),
        "key": normal(2, (keys, key_heads, dim), dtype),
        "value": normal(3, (keys, key_heads, value_dim), dtype),
        "scale": np.asarray(dim**-0.5, "float64" if dtype == "float64" else "float32"),
    }
    if bias:
        inputs["bias"] = normal(4, (queries, slots, heads) if bias is True else bias, dtype)
    return inputs, random_indices((queries, slots), keys)


def with_pair_options(inputs):
    """From flat inputs: `vector` is an `Additive`, and features and kernels are `Projected`."""
    found = dict(inputs)
    for side in "key", "value":
        if f"{side}_kernel" in found:
            parts = (found.pop(f"{side}_{name}") for name in ("features", "kernel"))
            found[f"pair_{side}"] = jaxknn.Projected(*parts)
    if "vector" in found:
        found["score"] = jaxknn.Additive(found.pop("vector"))
    return found


def attend(inputs, indices, implementation=None):
    return jaxknn.knn_attention(
        **with_pair_options(inputs),
        indices=indices,
        return_logsumexp=True,
        implementation=implementation,
    )


def attend_tiled(inputs, indices, implementation=None):
    return attend(inputs, jaxknn.Table(indices, inputs["key"].shape[-3]).tiled(), implementation)


def block_problem(size, dtype="float32", queries=19, keys=13, slots=3, lists=None, **sizes):
    """The float inputs of `block_attention` by name, and indices with `lists` for each block."""
    inputs, _ = table_problem(dtype, queries, keys, slots, **sizes)
    shape = -(-queries // size[0]), lists or inputs["key"].shape[-2], slots
    return inputs, random_indices(shape, -(-keys // size[1]))


def attend_blocks(size, **options):
    def attend(inputs, indices, implementation=None):
        given = options | {"return_logsumexp": True, "implementation": implementation}
        return jaxknn.block_attention(**inputs, indices=indices, block_size=size, **given)

    return attend


def grid_problem(
    window,
    grid,
    dtype="float32",
    heads=2,
    key_heads=None,
    dim=16,
    value_dim=None,
    bias=False,
    mask=False,
    extras=0,
    batch=(),
    seed=0,
):
    """The float inputs of `neighborhood_attention` by name, and a key mask or None."""
    rows = {"key": (key_heads or heads, dim), "value": (key_heads or heads, value_dim or dim)}
    shapes = {name: (*batch, *grid, *row) for name, row in ({"query": (heads, dim)} | rows).items()}
    if bias:
        shapes["position_bias"] = (heads, *(2 * size - 1 for size in window.size))
    if extras:
        shapes |= {f"extra_{name}": (*batch, extras, *row) for name, row in rows.items()}
    inputs = {
        name: normal((seed, i), shape, dtype) for i, (name, shape) in enumerate(shapes.items())
    }
    inputs["scale"] = np.asarray(
        dim**-0.5 + seed / 8, "float64" if dtype == "float64" else "float32"
    )
    return inputs, normal((seed, 9), (*batch, *grid)) > -0.7 if mask else None


def documents(*lengths):
    """Segment ids. A negative length is so much padding."""
    return np.repeat(np.int32([i if n > 0 else -1 for i, n in enumerate(lengths)]), np.abs(lengths))


def attend_in(window):
    def attend(inputs, mask, implementation=None):
        """`mask` is the key mask, or any keywords that place the tokens."""
        options = mask if isinstance(mask, dict) else {"key_mask": mask}
        options = options | {"return_logsumexp": True, "implementation": implementation}
        return jaxknn.neighborhood_attention(**inputs, window=window, **options)

    return attend


def edge_problem(
    dtype="float32",
    queries=19,
    keys=13,
    edges=70,
    heads=2,
    key_heads=None,
    dim=16,
    value_dim=None,
    bias=True,
    hubs=False,
    batch=(),
    seed=0,
):
    """The float inputs of `edge_attention` by name, and `[..., (senders, receivers), edges]`."""
    inputs, _ = table_problem(dtype, queries, keys, 1, heads, key_heads, dim, value_dim)
    shapes = {name: x.shape for name, x in inputs.items() if x.ndim} | (
        {"bias": (edges, heads)} if bias else {}
    )
    inputs |= {
        name: normal((seed, i), batch + shape, dtype)
        for i, (name, shape) in enumerate(shapes.items())
    }
    ends = [
        random_indices((*batch, edges), count, (seed, i)) for i, count in enumerate((keys, queries))
    ]
    if hubs:
        ends[0][..., ::2], ends[1][..., :700], ends[1][..., -129:] = 4, 7, queries - 1
    return inputs, np.stack(ends, -2)


def attend_edges(inputs, ends, implementation=None):
    counts = inputs["key"].shape[-3], inputs["query"].shape[-3]
    edges = jaxknn.Edges(ends[..., 0, :], ends[..., 1, :], counts)
    return jaxknn.edge_attention(
        **with_pair_options(inputs),
        edges=edges,
        return_logsumexp=True,
        implementation=implementation,
    )


def match_problem(
    dtype="float32",
    image=(6, 9),
    queries=(23,),
    heads=2,
    key_heads=None,
    center_heads=None,
    dim=16,
    value_dim=None,
    batch=(),
    seed=0,
):
    """The inputs of `match_attention` by name. Some centers lie outside the image."""
    shapes = {
        "query": (*queries, heads, dim),
        "key": (*image, key_heads or heads, dim),
        "value": (*image, key_heads or heads, value_dim or dim),
    }
    inputs = {
        name: normal((seed, i), batch + shape, dtype)
        for i, (name, shape) in enumerate(shapes.items())
    }
    real = "float64" if dtype == "float64" else "float32"
    shape = (*batch, *queries, center_heads or heads, 2)
    inputs["centers"] = np.random.default_rng(seed).uniform(-0.5, image, shape).astype(real)
    return inputs | {"scale": np.asarray(dim**-0.5 + seed / 8, real)}


def attend_match(radius, metric="l1"):
    def attend(inputs, implementation=None):
        options = {"metric": metric, "return_weights": True, "implementation": implementation}
        return jaxknn.match_attention(**inputs, radius=radius, **options)

    return attend


def with_gradients(function):
    """Turns `function(inputs, ...)` into one that gives its results and the inputs' gradients."""

    def both(inputs, *rest, **options):
        results, pullback = jax.vjp(lambda inputs: function(inputs, *rest, **options), inputs)
        # Cotangents that every dtype holds exactly.
        cotangents = jax.tree.map(
            lambda x: jnp.zeros_like(x) + normal(9, x.shape, "float8_e4m3fn").astype(x.dtype),
            results,
        )
        return results, pullback(cotangents)[0]

    return both


def assert_close(got, want, dtype="float32"):
    def compare(path, got, want):
        name = jax.tree_util.keystr(path)
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert got.shape == want.shape, name
        largest = np.abs(want[np.isfinite(want)]).max(initial=1)
        np.testing.assert_allclose(
            got, want, rtol=0, atol=TOLERANCE[dtype] * largest, equal_nan=False, err_msg=name
        )

    jax.tree.map_with_path(compare, got, want)


def assert_same_bits(got, want):
    assert jax.tree.all(
        jax.tree.map(lambda a, b: np.asarray(a).tobytes() == np.asarray(b).tobytes(), got, want)
    )


def launches(program):
    """The kernels that a lowered or compiled program calls, sorted."""
    pattern = r'custom_call(?: @|_target=")jaxknn_(\w+)'
    return sorted(re.findall(pattern, program.as_text()))


def collectives(compiled):
    pattern = r" (all-gather|all-to-all|collective-permute|all-reduce|reduce-scatter)[-a-z]*\("
    return set(re.findall(pattern, compiled.as_text()))
