"""Fused attention over a sliding window."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxknn import reference
from jaxknn._api.options import Options
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.eager import as_one_program
from jaxknn._base.types import Arrays, Shape, real_dtype
from jaxknn._neighborhoods import grids
from jaxknn._neighborhoods.windows import Window
from jaxknn._ops import extra_keys, fused, halos
from jaxknn._runtime import sharding


def _position_bias(value: Any, window: Window, query: jax.Array) -> jax.Array:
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


def _key_mask(value: Any, rank: int, key: jax.Array) -> jax.Array:
    mask = checks.booleans("key_mask", value)
    named = ("key", key.shape), ("key_mask", mask.shape)
    if mask.ndim < rank:
        raise checks.mismatch(*named, f"key_mask must be [..., *grid], with a grid of {rank} axes.")
    grids.same_grid(*named, (key.shape[-2 - rank : -2], mask.shape[-rank:]))
    return mask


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


def _attend_in_window(
    others: Arrays,
    hooks: reference.Hooks,
    implementation: checks.FusedImplementation,
    window: Window,
    on_grid: Arrays,
) -> Arrays:
    pattern = grids.as_pattern("window", window, implementation == "kernel", on_grid["query"])
    pattern = dataclasses.replace(pattern, hooks=hooks)
    inputs = {name: pattern.flat_tokens(x) for name, x in on_grid.items()} | others
    if "dropout_seeds" in inputs:
        inputs["dropout_seeds"] = inputs["dropout_seeds"][..., 0]
    if "key_mask" in inputs:
        mask = sharding.unsplit(inputs.pop("key_mask")[..., 0, 0], -1)
        pattern = dataclasses.replace(pattern, arrays={"key_mask": mask})
    if "extra_key" in inputs:
        found = extra_keys.attention(pattern, inputs)
    else:
        found = fused.attention(pattern, inputs, implementation)
    return jax.tree.map(pattern.user_queries, _as_rows(found))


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
      extra_key: `[..., tokens, key_heads, dim]`, which every query sees in the same softmax.
      extra_value: `[..., tokens, key_heads, value_dim]`.
      scale: a scalar, `dim ** -0.5` by default. It may be traced, and has a gradient.
      soft_cap: as for `knn_attention`, like `sinks`, `dropout_rate` and `dropout_rng`. The cap and
        dropout apply to extra keys too.
      return_logsumexp: whether to return the log of each softmax's sum too.
      axis_name: inside `shard_map`, for each axis of the grid the mesh axis that it is split over,
        or `None`. Neighboring devices then exchange halos, and the result is the whole grid's.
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
    grids.same_grid(("query", query.shape), ("key", key.shape), (grid, key.shape[-2 - rank : -2]))
    grids.same_grid(
        ("key", key.shape),
        ("value", value.shape),
        (key.shape[-2 - rank : -2], value.shape[-2 - rank : -2]),
    )
    checks.key_and_value(("key", key), ("value", value), rank)
    extras = _extras(extra_key, extra_value, arrays)
    shapes = {
        name: (x.shape, 3 if name in extras else rank + 2) for name, x in (arrays | extras).items()
    }
    mask = None if key_mask is None else _key_mask(key_mask, rank, key)
    options = Options.checked(query, soft_cap, sinks, dropout_rate, dropout_rng)
    shapes |= {} if mask is None else {"key_mask": (mask.shape, rank)}
    batch = checks.batch(shapes | options.batch_shapes())
    plan = halos.Halos.plan(window, grid, axis_name, f" of query {query.shape}")

    dtype = jnp.result_type(*arrays.values(), *extras.values())
    query, key, value = (x.astype(dtype) for x in arrays.values())
    numbers = {"scale": checks.scale(scale, query)}
    if position_bias is not None:
        numbers["position_bias"] = _position_bias(position_bias, window, query)
    on_grid = {"query": query, "key": key, "value": value}
    on_grid |= {} if mask is None else {"key_mask": mask[..., None, None]}
    extras = {name: x.astype(dtype) for name, x in extras.items() if x.shape[-3] > 0}
    rows = *batch, *grid, query.shape[-2], 1
    on_grid |= options.seeds(rows, [split.name for split in plan.splits])
    if extras and "dropout_seeds" in on_grid:  # their slots follow the window's
        seeds = _flat(grid, on_grid["dropout_seeds"])[..., 0]
        extras["extra_seeds"] = reference.advanced(seeds, math.prod(window.size))

    def attend(others: Arrays) -> Arrays:
        in_window = functools.partial(_attend_in_window, others, options.hooks, implementation)
        return plan.run(in_window, on_grid)

    def add_extras(own: Arrays) -> Arrays:
        inputs = numbers | extras | {"query": _flat(grid, query)}
        return extra_keys.merge_into(own, inputs, options.hooks, implementation)

    if extras and (axis_name is not None or implementation in ("steps", "reference")):
        found = _on_flat_tokens(add_extras, attend(numbers), grid)
    else:
        found = attend(numbers | extras)
    if sinks is not None:
        found = _on_flat_tokens(options.with_sinks, found, grid)
    return (found["output"], found["logsumexp"][..., 0]) if return_logsumexp else found["output"]
