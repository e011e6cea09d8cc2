"""The call of a `NeighborhoodAttention`: its padding, its cache, and extra tokens as queries."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn._api.knn_attention import knn_attention
from jaxknn._api.merge import merge_attention
from jaxknn._api.neighborhood_attention import neighborhood_attention
from jaxknn._api.placement import Placement
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.types import Arrays, Shape
from jaxknn._layers import core
from jaxknn._neighborhoods import grids
from jaxknn._neighborhoods.windows import Window
from jaxknn._runtime import sharding
from jaxknn.reference.table import keep, with_rank

CACHE = "cached_key", "cached_value", "cache_index"  # as in `MultiHeadAttention`


def empty_cache(shape: Shape, dtype: Any) -> Arrays:
    arrays = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros((), jnp.int32)
    return dict(zip(CACHE, arrays, strict=True))


def _append(cache: Arrays, key: jax.Array, value: jax.Array) -> jax.Array:
    """Gives whether they fit, which only tracing can leave in doubt."""
    shape, start, count = cache["cached_key"].shape, cache["cache_index"], key.shape[-3]
    if key.shape[:-3] + key.shape[-2:] != shape[:-3] + shape[-2:] or count > shape[-3]:
        rule = "they may differ only in their tokens, of which the cache has no fewer."
        raise checks.mismatch(("the cache", shape), ("the new keys", key.shape), rule)
    if not checks.is_traced(start) and start + count > shape[-3]:
        raise ValueError(f"The cache holds {start} of {shape[-3]} tokens; {count} more do not fit.")
    for name, x in {"cached_key": key, "cached_value": value}.items():
        x = x.astype(cache[name].dtype)
        cache[name] = jax.lax.dynamic_update_slice_in_dim(cache[name], x, start, x.ndim - 3)
    cache["cache_index"] = start + count
    return start + count <= shape[-3]


def _real_tokens(places: Arrays, grid: Shape) -> list[jax.Array]:
    """Masks, `[..., *grid]`, that are all True where a token is not padding."""
    masks = [places["segment_ids"] >= 0] if "segment_ids" in places else []
    for axis in range(len(grid) * ("lengths" in places)):
        length = sharding.unsplit(places["lengths"], -1)[..., axis, *[None] * len(grid)]
        position = jax.lax.broadcasted_iota(jnp.int32, grid, axis)
        masks.append(with_rank(position, length.ndim) < length)
    return masks


def _where(masks: list[jax.Array], x: jax.Array, fill: int) -> jax.Array:
    for mask in masks:
        x = keep(mask[..., None], x, jnp.asarray(fill, x.dtype))
    return x


def _extra_outputs(
    call: core.Attention, extras: list[jax.Array], keys: list[jax.Array], masks: Any, grid: Shape
) -> jax.Array:
    """Two tables, one of the extra tokens and one of the grid, so that no key is copied."""
    count, tokens = extras[0].shape[-3], math.prod(grid)
    numbers = _where(masks, jnp.arange(tokens, dtype=jnp.int32).reshape(*grid, 1), -1)
    rows = jnp.arange(count)[None], sharding.reshape(numbers, -1 - len(grid), -1, (tokens,)).mT
    keys = [sharding.reshape(x, -2 - len(grid), -2, (tokens,)) for x in keys]
    parts = []
    for number, (own, row) in enumerate(zip((extras[1:], keys), rows, strict=True)):
        key = None if call.random_key is None else jax.random.fold_in(call.random_key, number)
        part = dataclasses.replace(call, random_key=key, parameters=[call.parameters, {}][number])
        table = jnp.broadcast_to(row, (*row.shape[:-2], count, row.shape[-1]))
        parts.append(part.attend(knn_attention, extras[0], *own, table, return_logsumexp=True))
    return merge_attention(*zip(*parts, strict=True))[0]


def _check_call(window: Window, inputs_extra: Any, return_extra: bool, decodes: bool) -> None:
    if decodes and window.causal != (True,):
        raise ValueError(f"decode needs a causal window on one axis, but the window is {window}.")
    if return_extra and inputs_extra is None:
        raise ValueError("return_extra is True, but there is no inputs_extra.")
    if return_extra and any(window.causal):
        raise ValueError(
            "return_extra does not go with a causal window: the extra tokens see the whole grid, "
            "and would carry its future into the next layer."
        )


@checks_only_results
def attend(
    call: core.Attention,
    marks: dict[str, Any],
    inputs_extra: Any,
    return_extra: bool,
    cache: Arrays | None,
) -> Any:
    """`marks` are `key_mask`, `segment_ids` and `lengths`. It updates `cache`, or sets it up."""
    window, inputs = grids.as_window(call.layer.window), call.inputs
    _check_call(window, inputs_extra, return_extra, cache is not None)
    rank = len(window.size)
    for name, x in inputs.items():
        if x.ndim <= rank:
            raise ValueError(
                f"The {name}'s inputs have shape {x.shape}; expected [..., *grid, features], with "
                f"a grid of {rank} axes."
            )
    own = inputs["key"].shape[-1 - rank : -1]
    query_shape, key_shape = (
        ("the query's inputs", inputs["query"].shape),
        ("the key's", inputs["key"].shape),
    )
    grids.same_grid(query_shape, key_shape, (query_shape[1][-1 - rank : -1], own))
    every = cache["cached_key"] if cache else jax.ShapeDtypeStruct((*inputs["key"].shape, 1), "f")
    places = Placement.checked(window, every, **marks, query_offset=None)

    # What padding holds must not reach the gradients of the projections either.
    real = _real_tokens(places.arrays, every.shape[-2 - rank : -2])
    options: dict[str, Any] = {"position_bias": call.parameters.get("position_bias")}
    if cache:
        options["query_offset"] = start = cache["cache_index"]
        # `_append` refuses more tokens than the cache has.
        real = [
            jax.lax.dynamic_slice_in_dim(x, start, own[0], -1)
            for x in real
            if own[0] <= x.shape[-1]
        ]
    seen = real + [x for name, x in places.arrays.items() if name == "key_mask" and cache is None]
    inputs = {k: _where(real if k == "query" else seen, x, 0) for k, x in inputs.items()}
    query, *keys = dataclasses.replace(call, inputs=inputs).project()

    fits = None
    if cache:
        fits, keys = _append(cache, *keys), [cache["cached_key"], cache["cached_value"]]
    elif cache is not None:
        cache |= empty_cache(keys[0].shape, keys[0].dtype)
    if inputs_extra is not None:
        names = ["query"] * return_extra + ["key", "value"]
        tokens = (core.features("inputs_extra", inputs_extra, inputs[k].shape[-1]) for k in names)
        extras = [*map(call.projected, names, tokens)]
        options["extra_key"], options["extra_value"] = extras[-2:]
    output = call.attend(neighborhood_attention, query, *keys, window, **marks, **options)
    output = call.linear["out"](output if fits is None else jnp.where(fits, output, jnp.nan))
    if not return_extra:
        return output
    found = _extra_outputs(call, extras, keys, seen, own)
    if places.valid is not None:
        found = jnp.where(places.valid[..., None, None, None], found, jnp.nan)
    return output, call.linear["out"](found)
