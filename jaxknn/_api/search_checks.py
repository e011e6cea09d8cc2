"""Argument checks for search."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxknn._base import checks
from jaxknn._base.types import Arrays, exactly
from jaxknn._ops import coordinates, searches
from jaxknn._runtime.schema import axes

MAX_NEIGHBORS = 2048
_OWNERS = {"segment_ids": "points", "query_segment_ids": "queries"}


def reals(name: str, array: Any) -> Any:
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} has dtype {array.dtype}; expected real numbers.")
    return array


def cloud(name: str, value: Any) -> Any:
    array = reals(name, checks.array(name, value))
    if array.ndim < 2 or array.shape[-1] == 0:
        remedy = f" For points on a line, pass {name}[:, None]." * (array.ndim == 1)
        raise ValueError(
            f"{name} has shape {array.shape}; expected [..., n, dim], dim at least 1.{remedy}"
        )
    checks.within_limit(f"dim of {name} {array.shape}", array.shape[-1], checks.MAX_FEATURES)
    return array


def segments(name: str, value: Any, count: int, source: str) -> Any:
    ids = checks.integers(name, value)
    if ids.shape[-1:] != (count,):
        raise ValueError(
            f"{name} has shape {ids.shape}; expected [..., {count}], to match {source}."
        )
    return ids


def both_or_neither(**given: Any) -> None:
    missing = [name for name, value in given.items() if value is None]
    if len(missing) == 1:
        raise ValueError(f"{missing[0]} is None; give both {' and '.join(given)}, or neither.")


def clouds(
    points: Any,
    segment_ids: Any,
    queries: Any = None,
    query_segment_ids: Any = None,
    samples: tuple[Any, int] | None = None,
    may_move: bool = True,
) -> tuple[Arrays, Any]:
    """The points and queries in one dtype with their segments, and the dtype of distances.

    `samples` are their segment ids and their number. If `may_move`, only differences matter.
    """
    given = {"points": cloud("points", points)}
    if queries is not None:
        both_or_neither(segment_ids=segment_ids, query_segment_ids=query_segment_ids)
        given["queries"] = cloud("queries", queries)
        first, second = ((name, x.shape) for name, x in given.items())
        if first[1][-1] != second[1][-1]:
            raise checks.mismatch(first, second, "their dim (the last axis) must be equal.")
    elif query_segment_ids is not None:
        raise ValueError(
            "query_segment_ids is given without queries; the points' own are segment_ids."
        )
    ids = {
        name: segments(name, value, given[owner].shape[-2], f"{owner} {given[owner].shape}")
        for (name, owner), value in zip(
            _OWNERS.items(), (segment_ids, query_segment_ids), strict=True
        )
        if value is not None
    }
    by_owner = {_OWNERS[name]: x for name, x in ids.items()}
    if samples:
        ids["sample_segment_ids"] = segments("sample_segment_ids", *samples, "num_samples")
    checks.batch({name: (x.shape, len(axes(name))) for name, x in (given | ids).items()})
    searches.within_limits(given | ids)
    x = coordinates.as_floats(given, by_owner, may_move) | coordinates.as_segments(ids)
    return x, coordinates.distance_dtype(*given.values())


def known(value: Any) -> np.ndarray | None:
    """The numbers, unless any is traced."""
    return None if checks.is_traced(value) else np.asarray(value, np.float64)


def length(name: str, value: Any, points: jax.Array, per_axis: bool) -> jax.Array:
    """A radius or a box, in the points' dtype and without tangents."""
    value = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if checks.is_traced(x) else x, value)
    with exactly(points):
        is_list = isinstance(value, list | tuple)
        given = reals(name, jnp.asarray(value) if is_list else checks.array(name, value))
        shape = points.shape[-1:] if per_axis else ()
        if given.shape not in ((), shape):
            each = f", or one for each axis of points {points.shape}" * per_axis
            raise ValueError(f"{name} has shape {given.shape}; expected a number{each}.")
        numbers = known(value)
        if numbers is not None and not (numbers > 0 if per_axis else numbers >= 0).all():
            raise ValueError(
                f"{name} is {value}; expected {'more than 0' if per_axis else '0 or more'}."
            )
        return jnp.broadcast_to(jnp.asarray(given, points.dtype), shape)


def varied(dtype: Any, dim: int, **arguments: Any) -> Arrays:
    """Those of the checked points, queries and box that may have tangents."""
    traced = {name: jnp.asarray(x) for name, x in arguments.items() if checks.is_traced(x)}
    floats = {
        k: x.astype(dtype) for k, x in traced.items() if jnp.issubdtype(x.dtype, jnp.floating)
    }
    return floats | ({"box": jnp.broadcast_to(floats["box"], dim)} if "box" in floats else {})
