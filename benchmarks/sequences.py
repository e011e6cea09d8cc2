"""A language model's causal window: under a mask, with packed documents, capped, and decoding."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxknn
from benchmarks.case import Case, Workload, normal

_Inputs = dict[str, jax.Array]


def _inputs(batch: int, queries: int, keys: int, small: bool) -> _Inputs:
    heads, dtype = (4, "float32") if small else (32, "bfloat16")
    shapes = {"query": (queries, heads), "key": (keys, heads // 4), "value": (keys, heads // 4)}
    return {k: normal(i, (batch, *x, 128), dtype) for i, (k, x) in enumerate(shapes.items())}


def _sees(places: _Inputs, size: int, queries: jax.Array, keys: jax.Array) -> jax.Array:
    sees = (keys >= 0) & (keys <= queries) & (queries - keys < size)
    if "key_mask" in places:
        sees &= places["key_mask"][keys]
    if "segment_ids" in places:
        sees &= places["segment_ids"][keys] == places["segment_ids"][queries]
    return sees


def _dense(
    query: jax.Array, key: jax.Array, value: jax.Array, sees: jax.Array, soft_cap: float | None
) -> jax.Array:
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    logits = jnp.einsum("qhgd,khd->hgqk", grouped, key, preferred_element_type="f") * 128**-0.5
    logits = soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits
    weights = jax.nn.softmax(jnp.where(sees, logits, -1e30)).astype(value.dtype)
    return jnp.einsum("hgqk,khd->qhgd", weights, value).reshape(query.shape)


def _training(small: bool, option: str = "", soft_cap: float | None = None) -> Workload:
    shrink = 8 if small else 1
    tokens, size, chunk = 32_768 // shrink, 4096 // shrink, 1024 // shrink
    places = {
        "key_mask": jnp.arange(tokens) < tokens - 768 // shrink,
        "segment_ids": jnp.searchsorted(
            jnp.array([5000, 17_000, 18_500]) // shrink, jnp.arange(tokens), side="right"
        ),
    }
    window, rows = jaxknn.Window((size,), causal=True), np.linspace(0, tokens - 1, 9).astype(int)

    def ours(x: dict[str, Any], places: Any) -> jax.Array:
        return jaxknn.neighborhood_attention(**x, window=window, soft_cap=soft_cap, **places)

    def plain(x: _Inputs, places: _Inputs) -> jax.Array:
        padded = [jnp.pad(x[name][0], [(size, 0), (0, 0), (0, 0)]) for name in ("key", "value")]

        @jax.checkpoint
        def attend(arguments: tuple[jax.Array, jax.Array]) -> jax.Array:
            query, first = arguments
            key, value = (jax.lax.dynamic_slice_in_dim(y, first, size + chunk) for y in padded)
            own, others = first + jnp.arange(chunk), first + jnp.arange(-size, chunk)
            return _dense(query, key, value, _sees(places, size, own[:, None], others), soft_cap)

        chunks = x["query"].reshape(-1, chunk, *x["query"].shape[2:]), jnp.arange(0, tokens, chunk)
        return jax.lax.map(attend, chunks).reshape(x["query"].shape)

    def reference(x: _Inputs, places: _Inputs) -> jax.Array:
        keys = jnp.asarray(rows[:, None] - np.arange(size))
        indices = jnp.where(_sees(places, size, jnp.asarray(rows[:, None]), keys), keys, -1)
        arrays = x["query"][:, rows], x["key"], x["value"]
        return jaxknn.knn_attention(*arrays, indices, soft_cap=soft_cap, implementation="reference")

    def cudnn(x: dict[str, Any], _: Any) -> jax.Array:
        options: Any = {"is_causal": True, "local_window_size": (size - 1, 0)}
        return jax.nn.dot_product_attention(**x, **options, implementation="cudnn")

    inputs, places = _inputs(1, tokens, tokens, small), {option: places[option]} if option else {}
    counts = jax.jit(lambda i: _sees(places, size, i, i - jnp.arange(size)).sum(-1))
    pairs = (
        int(np.asarray(counts(jnp.arange(tokens)[:, None]), np.int64).sum())
        * inputs["query"].shape[2]
    )
    checked = (lambda *x: ours(*x)[:, rows]), reference
    work = Workload(inputs, places, ours, {"chunks": plain}, checked, pairs)
    return work if small or option or soft_cap else dataclasses.replace(work, cudnn=cudnn)


def decoding_workload(batch: int, queries: int, size: int, small: bool = False) -> Workload:
    """The cache has twice the window's length."""
    window = jaxknn.Window((size,), causal=True)
    offsets = np.linspace(size - 1, 2 * size - queries, batch).astype(np.int32)

    def ours(x: dict[str, Any], offsets: jax.Array, **options: Any) -> jax.Array:
        return jaxknn.neighborhood_attention(**x, window=window, query_offset=offsets, **options)

    @jax.vmap
    def plain(x: _Inputs, offset: jax.Array) -> jax.Array:
        first, span = offset - size + 1, size + queries - 1
        key, value = (jax.lax.dynamic_slice_in_dim(x[k], first, span) for k in ("key", "value"))
        sees = _sees({}, size, offset + jnp.arange(queries)[:, None], first + jnp.arange(span))
        return _dense(x["query"], key, value, sees, None)

    def reference(x: _Inputs, offsets: jax.Array) -> jax.Array:
        return ours({k: y[-2:] for k, y in x.items()}, offsets[-2:], implementation="reference")

    inputs = _inputs(batch, queries, 2 * size, small)
    checked = (lambda *x: ours(*x)[-2:]), reference
    pairs = inputs["query"].size // 128 * size
    unread = inputs["key"].nbytes * (size - queries + 1) // size
    return Workload(
        inputs, jnp.asarray(offsets), ours, {"slices": plain}, checked, pairs,
        differentiable=False, fused=False, unread_bytes=unread,
    )  # fmt: skip


# fmt: off
CASES = [
    Case("L1", "32,768 tokens, 32 heads on 8, `dim` 128 bfloat16, causal window 4,096", _training),
    Case("L1m", "L1 with a `key_mask` that hides the last 768",
         functools.partial(_training, option="key_mask")),
    Case("L1s", "L1 with 4 packed documents", functools.partial(_training, option="segment_ids")),
    Case("L1c", "L1 with `soft_cap=50`", functools.partial(_training, soft_cap=50.0)),
    Case("L4", "decoding: 64 sequences, 1 query each, a cache of 8,192, L1's heads and window",
         lambda small: decoding_workload(16 if small else 64, 1, 4096, small)),
]
# fmt: on
