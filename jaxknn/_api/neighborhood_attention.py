"""Fused attention over a sliding window."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxknn import reference
from jaxknn._api.options import Options
from jaxknn._api.placement import Placement
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.eager import as_one_program
from jaxknn._base.types import Arrays, Shape, real_dtype
from jaxknn._neighborhoods import grids
from jaxknn._neighborhoods.windows import Window, axes_on
from jaxknn._ops import halos, windows
from jaxknn._runtime import sharding

_MARKS = "key_mask", "segment_ids"


def _position_bias(value: Any, window: Window, query: jax.Array) -> jax.Array:
    if window.prefix:
        raise ValueError("position_bias does not go with a prefix, whose keys lie at any distance.")
    bias = checks.floats("position_bias", value)
    expected = [query.shape[-2], *(2 * size - 1 for size in window.size)]
    if list(bias.shape) != expected:
        wrong = [
            i for i, n in enumerate(bias.shape) if bias.ndim == len(expected) and n != expected[i]
        ]
        where = f" It differs on its axis {wrong[0]}." if wrong else ""
        raise ValueError(
            f"position_bias has shape {bias.shape}; expected {expected}: the heads of query "
            f"{query.shape}, then 2 * size - 1 for each axis of the window {window.size}.{where}"
        )
    bias = sharding.unsplit(bias, *range(1, bias.ndim))
    return bias.astype(real_dtype(query.dtype)).reshape(expected[0], -1)


def _extras(key: Any, value: Any, inputs: Arrays) -> Arrays:
    if key is None and value is None:
        return {}
    if key is None or value is None:
        missing = "extra_key" if key is None else "extra_value"
        raise ValueError(f"{missing} is None; give both extra_key and extra_value, or neither.")
    extras = checks.features(1, extra_key=key, extra_value=value)
    keys, values = extras.items()
    checks.key_and_value(keys, values)
    checks.within_limit("The number of extra keys", extras["extra_key"].shape[-3], checks.MAX_SLOTS)
    for name, extra in extras.items():
        own = name.removeprefix("extra_")
        if extra.shape[-2:] != inputs[own].shape[-2:]:
            rule = "their heads and dim (the last two axes) must be equal."
            raise checks.mismatch((own, inputs[own].shape), (name, extra.shape), rule)
    return extras


def _check_grids(arrays: Arrays, rank: int, has_offset: bool) -> None:
    query, key, value = ((name, x.shape) for name, x in arrays.items())
    own = {name: x.shape[-2 - rank : -2] for name, x in arrays.items()}
    if not has_offset:
        remedy = " For fewer queries than keys, pass query_offset."
        grids.same_grid(query, key, (own["query"], own["key"]), remedy)
    elif any(jax.export.is_symbolic_dim(n) or not 0 < n < checks.MAX_AXIS for n in own["query"]):
        raise ValueError(
            f"query has shape {query[1]}; its grid's lengths must be known while tracing, 1 or "
            "more, and below 2**30."
        )
    grids.same_grid(key, value, (own["key"], own["value"]))


def _attend_in_window(
    numbers: Arrays,
    hooks: reference.Hooks,
    implementation: checks.FusedImplementation,
    window: Window,
    on_grid: Arrays,
) -> Arrays:
    rank, key = len(window.size), on_grid["key"]
    axes = axes_on(window, key.shape[-2 - rank : -2], f" of key {key.shape}")
    grid = on_grid["query"].shape[-2 - rank : -2]
    axes = tuple(axis._replace(queries=n) for axis, n in zip(axes, grid, strict=True))
    inputs = {name: _flat(x.shape[-2 - rank : -2], x) for name, x in on_grid.items()} | numbers
    inputs |= {k: x[..., 0] for k, x in inputs.items() if k == "dropout_seeds"}
    inputs |= {k: sharding.unsplit(x[..., 0, 0], -1) for k, x in inputs.items() if k in _MARKS}
    found = windows.attention(inputs, axes, window.prefix, hooks, implementation)
    return {name: sharding.reshape(x, -3, -2, grid) for name, x in _as_rows(found).items()}


def _as_rows(results: Arrays) -> Arrays:
    """Gives each number of a (query, head) a last axis, as the output has."""
    return {name: x if name == "output" else x[..., None] for name, x in results.items()}


def _from_rows(rows: Arrays) -> Arrays:
    return {name: x if name == "output" else x[..., 0] for name, x in rows.items()}


def _flat(grid: Shape, x: jax.Array) -> jax.Array:
    return sharding.reshape(x, -2 - len(grid), -2, (math.prod(grid),))


def _on_flat_tokens(function: Callable[[Arrays], Arrays], rows: Arrays, grid: Shape) -> Arrays:
    found = function(_from_rows({name: _flat(grid, x) for name, x in rows.items()}))
    return {name: sharding.reshape(x, -3, -2, grid) for name, x in _as_rows(found).items()}


@checks_only_results
@as_one_program
def neighborhood_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    window: Window | Sequence[int],
    *,
    position_bias: ArrayLike | None = None,
    key_mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    lengths: ArrayLike | Sequence[int] | None = None,
    query_offset: ArrayLike | Sequence[int] | None = None,
    extra_key: ArrayLike | None = None,
    extra_value: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    return_logsumexp: bool = False,
    axis_name: Sequence[halos.MeshAxis | None] | None = None,
    implementation: checks.FusedImplementation = None,
) -> Any:
    """Attention in which each token of a grid sees a window around itself.

    Args:
      query: `[..., *grid, heads, dim]`. Leading batch axes broadcast.
      key: `[..., *grid, key_heads, dim]`, where `key_heads` divides `heads`.
      value: `[..., *grid, key_heads, value_dim]`.
      window: a `Window`, or just its size. It sets the number of the grid's axes.
      position_bias: `[heads, 2 * size[0] - 1, ...]`, added to the logits. Along each axis its index
        is the key's position less the query's, in steps of the dilation, plus `size - 1`.
      key_mask: booleans, `[..., *grid]`, True where a key counts. What a hidden key and its value
        hold, even NaN, reaches nothing.
      segment_ids: integers, `[..., *grid]`, for packed documents. A query sees only the keys with
        its own id. No axis may shift at its borders. A negative id is padding, which sees nothing,
        is seen by nothing, and may hold anything.
      lengths: integers, `[..., axes]`, for grids of different sizes that are padded at their ends.
        Windows shift or wrap at each entry's own border, and the tokens past it are padding. A
        length that the window does not fit is refused, or if traced gives its entry NaN.
      query_offset: for decoding and chunked prefill. Query `i` stands at place `i + query_offset`
        of the key's grid, where windows, `key_mask` and `segment_ids` are defined, and its own grid
        may be shorter. A query outside the key's grid is padding. It is an int or `[...]` for one
        axis, else `[..., axes]`, and may be traced.
      extra_key: `[..., tokens, key_heads, dim]`, which every query sees in the same softmax.
        For a sequence's own first tokens, use the window's `prefix` instead.
      extra_value: `[..., tokens, key_heads, value_dim]`.
      scale: a scalar, `dim ** -0.5` by default. It may be traced, and has a gradient.
      soft_cap: as for `knn_attention`, like `sinks`, `dropout_rate` and `dropout_rng`. The cap and
        dropout apply to extra keys too.
      return_logsumexp: whether to return the log of each softmax's sum too.
      axis_name: inside `shard_map`, for each axis of the grid the mesh axis that it is split over,
        or `None`. Neighboring devices then exchange halos, and the result is the whole grid's.
        It does not go with `lengths`, `query_offset` or a prefix.
      implementation: as for `knn_attention`.

    Returns:
      The output, `[..., *grid, heads, value_dim]`; with `return_logsumexp`, a pair of that and the
      log-sum-exp, `[..., *grid, heads]`. A query that sees no key has output 0 and `-inf`.
    """
    checks.implementation(implementation, "steps")
    window = grids.as_window(window)
    rank = len(window.size)
    arrays = checks.features(rank, query=query, key=key, value=value)
    query, key, value = arrays.values()
    checks.query_and_key(query, key)
    grid = query.shape[-2 - rank : -2]
    _check_grids(arrays, rank, query_offset is not None)
    checks.key_and_value(("key", key), ("value", value), rank)
    extras = _extras(extra_key, extra_value, arrays)
    shapes = {
        name: (x.shape, 3 if name in extras else rank + 2) for name, x in (arrays | extras).items()
    }
    places = Placement.checked(window, key, key_mask, segment_ids, lengths, query_offset)
    options = Options.checked(query, soft_cap, sinks, dropout_rate, dropout_rng)
    batch = checks.batch(shapes | places.batch_shapes(rank) | options.batch_shapes())
    frame = {name: x for name, x in places.arrays.items() if name not in _MARKS}
    if axis_name is not None and (frame or window.prefix):
        raise ValueError(
            f"axis_name does not go with {next(iter(frame), 'a prefix')}. Shard the batch or the "
            "heads instead."
        )
    plan = halos.Halos.plan(window, grid, axis_name, f" of query {query.shape}")

    dtype = jnp.result_type(*arrays.values(), *extras.values())
    numbers = {"scale": checks.scale(scale, query)} | frame
    if places.valid is not None:  # costs no pass over the output
        numbers["scale"] = jnp.where(places.valid, numbers["scale"], jnp.nan)
    if position_bias is not None:
        numbers["position_bias"] = _position_bias(position_bias, window, query)
    numbers |= {name: x.astype(dtype) for name, x in extras.items() if x.shape[-3] > 0}
    on_grid = {name: x.astype(dtype) for name, x in arrays.items()}
    on_grid |= {name: x[..., None, None] for name, x in places.arrays.items() if name in _MARKS}
    on_grid |= options.seeds((*batch, *grid, query.shape[-2], 1), [x.name for x in plan.splits])
    in_window = functools.partial(_attend_in_window, numbers, options.hooks, implementation)
    found = plan.run(in_window, on_grid)
    if sinks is not None:
        found = _on_flat_tokens(options.with_sinks, found, grid)
    return (found["output"], found["logsumexp"][..., 0]) if return_logsumexp else found["output"]
