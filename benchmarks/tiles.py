"""Queries that share keys: tiled tables, grouped heads and blocks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxknn
from benchmarks import points, tables
from benchmarks.case import Case, Take, Workload, normal, with_each_scatter

_Inputs = dict[str, jax.Array]
_CHUNK = 2**27  # numbers that a plain form holds at a time


def causal_picks(queries: int, keys: int, count: int, block: int = 1) -> np.ndarray:
    """Distinct random blocks at or before each of the last queries, and -1 if there are too few."""
    random, picks = np.random.default_rng(0), np.full((queries, count), -1, np.int32)
    for query, own in enumerate(picks):
        choices = (keys - queries + query) // block + 1
        own[:choices] = random.choice(choices, min(choices, count), replace=False)
    return picks


def _attend(query: jax.Array, key: jax.Array, value: jax.Array, sees: jax.Array) -> jax.Array:
    """`[queries, key heads, group, dim]` on `[key heads, keys, dim]`."""
    logits = jnp.einsum("qhgd,hkd->hqgk", query, key, preferred_element_type="f")
    weights = jax.nn.softmax(jnp.where(sees[:, :, None], logits * key.shape[-1] ** -0.5, -1e30))
    return jnp.einsum("hqgk,hkd->qhgd", weights.astype(value.dtype), value)


def _plain(
    size: tuple[int, int], causal: bool, is_dense: bool, take: Take, x: _Inputs, indices: jax.Array
) -> jax.Array:
    """Gathers each query block's keys, or masks all keys. It works in chunks, so that it fits."""
    (queries, heads, dim), (keys, key_heads, _) = x["query"].shape, x["key"].shape
    indices = indices if indices.ndim == 3 else indices[:, None]
    indices = jnp.broadcast_to(indices, (len(indices), key_heads, indices.shape[-1]))
    each_head = np.arange(key_heads)[:, None]
    rows = [
        x[k].swapaxes(0, 1).reshape(key_heads, keys // size[1], size[1], -1)
        for k in ("key", "value")
    ]

    @jax.checkpoint
    def attend(arguments: tuple[jax.Array, ...]) -> jax.Array:
        query, listed, first = arguments
        if is_dense:
            sees = jnp.zeros((key_heads, keys // size[1]), bool)
            sees = sees.at[each_head, listed].set(True, wrap_negative_indices=False, mode="drop")
            own, listed = rows, jnp.arange(keys // size[1])[None]
        else:
            own, sees = [take(y, (each_head, listed)) for y in rows], listed >= 0
        sees = jnp.repeat(sees, size[1], -1)[:, None]
        if causal:
            places = (listed[..., None] * size[1] + jnp.arange(size[1])).reshape(len(listed), 1, -1)
            sees &= places <= (first + jnp.arange(size[0]))[:, None]
        key, value = (y.reshape(key_heads, -1, y.shape[-1]) for y in own)
        return _attend(query, key, value, sees)

    seen = keys if is_dense else indices.shape[-1] * size[1]
    held = seen * (size[0] * heads + (0 if is_dense else key_heads * dim))
    blocks = x["query"].reshape(len(indices), size[0], key_heads, -1, dim)
    firsts = jnp.arange(keys - queries, keys, size[0])
    chunk = min(max(_CHUNK // held, 1), len(indices))
    return jax.lax.map(attend, (blocks, indices, firsts), batch_size=chunk).reshape(
        queries, heads, -1
    )


def _plain_forms(size: tuple[int, int], causal: bool, share: float, dtype: str) -> dict[str, Any]:
    """`share` is that of the keys which a query sees."""
    forms = with_each_scatter({"gather": functools.partial(_plain, size, causal, False)}, dtype)
    dense = functools.partial(_plain, size, causal, True, jnp.take)
    return forms | ({"dense": dense} if share > 0.02 else {})


def picked_workload(
    indices: np.ndarray,
    keys: int,
    heads: tuple[int, int],
    dims: tuple[int, int],
    dtype: str,
    size: tuple[int, int] | None = None,
    causal: bool = False,
) -> Workload:
    """`knn_attention`, or with a `size`, `block_attention`. The reference gets the last queries."""
    block = size or (1, 1)
    queries, seen = len(indices) * block[0], indices.shape[-1] * block[1]
    shapes = {
        "query": (queries, heads[0], dims[0]),
        "key": (keys, heads[1], dims[0]),
        "value": (keys, heads[1], dims[1]),
    }
    checked = min(max(_CHUNK // (block[0] * seen * heads[0] * dims[0]), 1), len(indices))

    def ours(x: _Inputs, indices: jax.Array, **options: Any) -> jax.Array:
        arguments = x["query"], x["key"], x["value"], indices
        if size:
            return jaxknn.block_attention(*arguments, size, causal=causal, **options)
        return jaxknn.knn_attention(*arguments, **options)

    def reference(x: _Inputs, indices: jax.Array) -> jax.Array:
        x = x | {"query": x["query"][-checked * block[0] :]}
        return ours(x, indices[-checked:], implementation="reference")

    return Workload(
        {name: normal(i, shape, dtype) for i, (name, shape) in enumerate(shapes.items())},
        jnp.asarray(indices),
        ours,
        _plain_forms(block, causal, seen / keys, dtype),
        (lambda *x: ours(*x)[-checked * block[0] :], reference),
        pairs=int((indices >= 0).sum(-1).mean() * queries * block[1] * heads[0]),
        stored_slots=indices.size,
        further_bytes=2 * 10**9,
    )


def tiled_workload(indices: np.ndarray, heads: int, dim: int, dtype: str) -> Workload:
    """The table is built beforehand."""
    untiled = tables.table_workload(indices, heads, dim, dtype)
    work = picked_workload(indices, len(indices), (heads, heads), (dim, dim), dtype)
    assert work.checked

    def on_indices(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, table: function(x, table.indices)

    forms = untiled.plain if indices.size * heads * dim < 2**32 else work.plain
    table = jaxknn.Table(work.fixed, len(indices)).tiled()
    return dataclasses.replace(
        work,
        fixed=table,
        unread_bytes=sum(x.nbytes for x in jax.tree.leaves(table)) - table.indices.nbytes,
        plain={name: on_indices(form) for name, form in forms.items()},
        checked=(work.checked[0], on_indices(work.checked[1])),
        further_bytes=0,
    )


def _dtype(small: bool) -> str:
    return "float32" if small else "bfloat16"


def _top_k(
    sizes: tuple[int, int, int], heads: tuple[int, int], dims: tuple[int, int], small: bool
) -> Workload:
    queries, keys, count = (
        (n // m for n, m in zip(sizes, (64, 2, 2), strict=True)) if small else sizes
    )
    return picked_workload(causal_picks(queries, keys, count), keys, heads, dims, _dtype(small))


def _selection(small: bool) -> Workload:
    queries, keys = (128, 32_768) if small else (32_768, 32_768)
    indices = causal_picks(queries, keys, 16, 64)[:, None]
    return picked_workload(indices, keys, (64, 4), (128, 128), _dtype(small), (1, 64), True)


def _block_sparse(small: bool) -> Workload:
    blocks, heads, count = (32, 2, 4) if small else (256, 16, 32)
    order = np.argsort(np.random.default_rng(0).random((blocks, heads, blocks)))
    indices = order[..., :count].astype(np.int32)
    return picked_workload(
        indices, 128 * blocks, (heads, heads), (128, 128), _dtype(small), (128, 128)
    )


def _mesh(small: bool) -> Workload:
    count, k = (2562, 192) if small else (40_962, 3072)
    return tiled_workload(points.nearest(points.sphere(count), k), 4, 128, _dtype(small))


def _scan(k: int, heads: int, dim: int, small: bool) -> Workload:
    cloud = points.in_morton_order(points.scan())[: 2**25 // (k * heads * dim) if small else None]
    return tiled_workload(points.nearest(cloud, k), heads, dim, _dtype(small))


# fmt: off
CASES = [
    Case("T1", "4,096 queries with 2,048 of 8,192 keys, 128 heads on 1, `dim` 576, value `dim` 512",
         functools.partial(_top_k, (4096, 8192, 2048), (128, 1), (576, 512))),
    Case("T2", "16,384 tokens with 512 keys, 32 heads on 2, `dim` 128",
         functools.partial(_top_k, (16_384, 16_384, 512), (32, 2), (128, 128))),
    Case("T3", "32,768 tokens with 16 causal blocks of (1, 64), 64 heads on 4, `dim` 128",
         _selection, "fla's NSA 10.7 / 35.2"),
    Case("T4", "a tiled table: 40,962 points on a sphere, 3,072 neighbors, 4x128 bfloat16", _mesh,
         "FlexAttention 2.57 / 7.68"),
    Case("T5", "a tiled table: motorcycle, Morton order, 128 neighbors, 4x64 bfloat16",
         functools.partial(_scan, 128, 4, 64)),
    Case("T6", "32,768 tokens with 32 blocks of (128, 128), 16x128 bfloat16", _block_sparse),
    Case("K4t", "K4, tiled", functools.partial(_scan, 32, 8, 32)),
]
# fmt: on
