"""Forms the gradient of keys that a batch shares once, and not for each entry.

A call's option `summed` names batch axes, counted from the last, over which its results for the
keys add up. Each device joins its entries along those axes into one problem with more queries.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn._base import checks
from jaxknn._base.types import Arrays, Buffers
from jaxknn._runtime.geometry import Geometry
from jaxknn._runtime.schema import (
    HEADS,
    KEY_HEADS,
    NEIGHBORHOOD_ARRAYS,
    PER_PAIR,
    QUERIES,
    axes,
    batch_shape,
    is_per_pair,
)


def axes_of(operands: Arrays, *by_key: Any) -> tuple[int, ...]:
    """The operands' batch axes that all these arrays of `[..., keys, heads, dim]` share."""
    batch = batch_shape(operands)
    return tuple(
        i
        for i in range(-len(batch), 0)
        if batch[i] != 1 and all(x.shape[i - 3] == 1 for x in by_key)
    )


def _query_axis(geometry: Geometry, name: str) -> int | None:
    if is_per_pair(name):
        return geometry.pair_axis + len(PER_PAIR) - len(axes(name))
    return axes(name).index(QUERIES) - len(axes(name)) if QUERIES in axes(name) else None


def _can_join(geometry: Geometry, x: Arrays, inner: list[int], count: Any) -> bool:
    others = [x[k] for k in x.keys() - NEIGHBORHOOD_ARRAYS if _query_axis(geometry, k) is None]
    if count == 1 or any(y.shape[i] != 1 for y in others for i in inner):
        return False
    lengths = geometry.lengths(x) | dict(zip((QUERIES, HEADS), x["query"].shape[-3:], strict=False))
    pairs = lengths.get("pairs", lengths[QUERIES] * lengths["slots"] * lengths[HEADS])
    limits = (pairs, checks.MAX_COUNT), (lengths[QUERIES], checks.MAX_AXIS)
    return all(jax.export.is_symbolic_dim(count * n) or count * n <= most for n, most in limits)


def run(
    function: Callable[[Geometry, Arrays], Arrays],
    geometry: Geometry,
    operands: Arrays,
    types: Buffers,
    summed: tuple[int, ...],
) -> Arrays:
    """Results of the given types, from a `function` that gives each for the whole batch."""
    batch = batch_shape(operands)
    inner = [len(batch) + i for i in summed]
    lengths = [batch[i] for i in inner]
    count = math.prod(lengths)

    def places(axis: int) -> range:
        """Those of the summed axes, once they stand just before an axis."""
        return range(axis - len(inner), axis)

    def join(x: jax.Array, axis: int, length: Any = None) -> jax.Array:
        whole = [batch[i] if i in inner else n for i, n in enumerate(x.shape)]
        whole[axis] = whole[axis] if length is None else length
        shape = [1 if i in inner else n for i, n in enumerate(whole)]
        shape[axis] *= count
        return jnp.moveaxis(jnp.broadcast_to(x, whole), inner, places(axis)).reshape(shape)

    def split(x: jax.Array, axis: int, like: Any) -> jax.Array:
        shape = [n for i, n in enumerate(like.shape) if i not in inner]
        shape[axis:axis] = lengths
        return jnp.moveaxis(x.reshape(shape), places(axis), inner)

    can_join = summed and _can_join(geometry, operands, inner, count)
    if not (problem := can_join and geometry.joined(operands, count, join)):
        found = function(geometry, operands)
        return {
            k: x.sum(inner, keepdims=True) if summed and KEY_HEADS in axes(k) else x
            for k, x in found.items()
        }

    def joined(name: str, x: jax.Array) -> jax.Array:
        if (axis := _query_axis(geometry, name)) is None:
            return x
        if name not in ("bias", "pairs"):  # which alone may broadcast
            return join(x, axis)
        x = x.astype(types["d_bias"].dtype) if "d_bias" in types else x
        if all(x.shape[i] == 1 for i in (*inner, axis)):
            return x
        return join(x, axis, geometry.lengths(operands)["slots" if axis == -2 else QUERIES])

    given = {k: joined(k, x) for k, x in operands.items() if k not in NEIGHBORHOOD_ARRAYS}
    return {
        k: x if (axis := _query_axis(geometry, k)) is None else split(x, axis, types[k])
        for k, x in function(problem[0], given | problem[1]).items()
    }
