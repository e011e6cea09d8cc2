"""Argument checks for search."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxknn import _checks
from jaxknn._operands import Arrays, axes, batch_shape

MAX_NEIGHBORS = 2048
MAX_POINTS = 2**30  # in the whole batch


def _warn_if_blurred(name: str, array: np.ndarray) -> None:
    """Warns if float32 cannot resolve a ten-thousandth of the cloud's extent."""
    finite = np.where(np.isfinite(array), array, np.nan).astype(np.float64)
    low, high = (f.reduce(finite, -2, initial=np.nan) for f in (np.fmin, np.fmax))
    extent, reach = (np.fmax.reduce(x, -1) for x in (high - low, np.fmax(-low, high)))
    blurred = (reach * 2.0**-23 > extent * 1e-4) & (extent > 0)
    if blurred.any() and not np.array_equal(finite, finite.astype(np.float32), equal_nan=True):
        warnings.warn(
            f"{name} has dtype {array.dtype} and lies up to {reach[blurred].max():.3g} from the "
            "origin, where float32 blurs it. Subtract a common center from all points first, or "
            "set jax_enable_x64.",
            RuntimeWarning,
            stacklevel=5,
        )


def _points(name: str, value: Any) -> jax.Array:
    array = _checks.array(name, value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} has dtype {array.dtype}; expected real numbers.")
    if array.ndim < 2 or array.shape[-1] == 0:
        remedy = f" For points on a line, pass {name}[:, None]." * (array.ndim == 1)
        raise ValueError(
            f"{name} has shape {array.shape}; expected [..., n, dim], dim at least 1.{remedy}"
        )
    wide = jax.dtypes.canonicalize_dtype(np.float64 if array.dtype.itemsize == 8 else np.float32)
    if isinstance(array, np.ndarray) and array.dtype.itemsize > wide.itemsize:
        _warn_if_blurred(name, array)
    return jnp.asarray(array.astype(wide))


def segment_ids(name: str, value: Any, count: int, source: str) -> jax.Array:
    array = _checks.array(name, value)
    is_known = not isinstance(array, jax.core.Tracer) and jnp.issubdtype(array.dtype, jnp.integer)
    if is_known and array.dtype != np.int32 and array.size > 0:
        _checks.within_limit(f"The largest of {name}", int(np.max(array)))
    ids = _checks.indices(name, array)
    if ids.shape[-1:] != (count,):
        raise ValueError(
            f"{name} has shape {ids.shape}; expected [..., {count}], to match {source}."
        )
    return ids


def both_or_neither(**given: Any) -> None:
    missing = [name for name, value in given.items() if value is None]
    if len(missing) == 1:
        raise ValueError(f"{missing[0]} is None; give both {' and '.join(given)}, or neither.")


def clouds(points: Any, ids: Any, queries: Any = None, query_ids: Any = None) -> Arrays:
    """The points and queries in one dtype, and their segments."""
    x = {"points": _points("points", points)}
    if queries is not None:
        both_or_neither(segment_ids=ids, query_segment_ids=query_ids)
        x["queries"] = _points("queries", queries)
        if x["queries"].shape[-1] != x["points"].shape[-1]:
            rule = "their dim (the last axis) must be equal."
            raise _checks.mismatch(
                ("points", x["points"].shape), ("queries", x["queries"].shape), rule
            )
    elif query_ids is not None:
        raise ValueError(
            "query_segment_ids is given without queries; the points' own are segment_ids."
        )
    dtype = max((array.dtype for array in x.values()), key=lambda dtype: dtype.itemsize)
    x = {name: array.astype(dtype) for name, array in x.items()}
    for name, value, owner in (
        ("segment_ids", ids, "points"),
        ("query_segment_ids", query_ids, "queries"),
    ):
        if value is not None:
            x[name] = segment_ids(name, value, x[owner].shape[-2], f"{owner} {x[owner].shape}")
    return x


def batch(x: Arrays) -> None:
    _checks.batch({name: (array.shape, len(axes(name))) for name, array in x.items()})
    for name in x.keys() & {"points", "queries"}:
        _checks.within_limit(
            f"The number of {name} in {x[name].shape}", x[name].shape[-2], MAX_POINTS
        )
    shape = batch_shape({name: x[name] for name in x.keys() & {"points", "segment_ids"}})
    count = math.prod(shape) * x["points"].shape[-2]
    _checks.within_limit(f"The number of points in the batch {shape}", count, MAX_POINTS)


def known(value: Any) -> np.ndarray | None:
    """The numbers, unless any is traced."""
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))
    return None if is_traced else np.asarray(value, np.float64)


def length(name: str, value: Any, points: jax.Array, per_axis: bool) -> jax.Array:
    """A radius or a box, in the points' dtype."""
    given = (
        _checks.array(name, value) if not isinstance(value, list | tuple) else jnp.asarray(value)
    )
    if not any(jnp.issubdtype(given.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} has dtype {given.dtype}; expected real numbers.")
    shape = points.shape[-1:] if per_axis else ()
    if given.shape not in ((), shape):
        expected = (
            f"a number, or one for each axis of points {points.shape}" if per_axis else "a number"
        )
        raise ValueError(f"{name} has shape {given.shape}; expected {expected}.")
    numbers = known(value)
    if numbers is not None and not (numbers > 0 if per_axis else numbers >= 0).all():
        raise ValueError(
            f"{name} is {value}; expected {'more than 0' if per_axis else '0 or more'}."
        )
    return jnp.broadcast_to(jnp.asarray(given, points.dtype), shape)
