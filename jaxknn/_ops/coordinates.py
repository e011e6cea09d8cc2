"""Brings points and segment ids of any dtype into those of the search, and loses nothing.

float32 would merge integers past 2^24 and blur map coordinates. So integers and 64-bit numbers are
searched in float64, under a local `jax.enable_x64` if need be.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxknn._base import checks
from jaxknn._base.types import Arrays
from jaxknn._runtime import sharding

_EXACT = 2**53  # float64 holds every integer up to here


def _is_integer(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def distance_dtype(*clouds: Any) -> Any:
    is_wide = any(x.dtype.itemsize >= 8 for x in clouds)
    return jax.dtypes.canonicalize_dtype(np.float64 if is_wide else np.float32)


def _may_round(array: Any) -> bool:
    if not _is_integer(array) or array.dtype.itemsize < 8 or array.size == 0:
        return False
    if checks.is_traced(array):
        return True
    known = np.asarray(array)
    return max(-int(known.min()), int(known.max())) > _EXACT


def _from_near_origin(clouds: dict[str, Any], ids: dict[str, Any]) -> Arrays:
    """Counts 64-bit integers, such as times in nanoseconds, from a point of their cloud."""
    xp: Any = jnp if checks.is_traced((clouds, ids)) else np
    parts = {}
    for name, x in clouds.items():
        x = xp.asarray(x)
        if name in ids:
            x = xp.where(xp.asarray(ids[name])[..., None] < 0, 0, x)
        low = x & 0xFFFF if _is_integer(x) and x.dtype.itemsize == 8 else xp.zeros_like(x)
        parts[name] = (x - low).astype(np.float64), low.astype(np.float64)
    coarse = parts["points"][0]
    least, most = (f(coarse, -2, keepdims=True, initial=0) for f in (xp.nanmin, xp.nanmax))
    origin = xp.where(most > -least, most, least)
    origin = xp.where(xp.isfinite(origin) & (abs(origin) >= _EXACT), origin, 0)

    moved = {}
    for name, (coarse, low) in parts.items():
        rank = max(coarse.ndim, origin.ndim)
        coarse, low, start = (x[(None,) * (rank - x.ndim)] for x in (coarse, low, origin))
        moved[name] = coarse - start + low
        if not _is_integer(clouds[name]):
            continue
        rounded = (moved[name] - (coarse - start) != low).any(-1, keepdims=True)
        if name in ids:
            rounded &= xp.asarray(ids[name])[..., None] >= 0
        if xp is np and rounded.any():
            raise ValueError(
                f"{name} has integers that lie over 2^53 from other points, past what float64 "
                "holds exactly. Use a coarser unit, or mark padding with a negative segment id."
            )
        moved[name] = xp.where(rounded.any(-2, keepdims=True), np.nan, moved[name])
    return moved


def as_floats(clouds: dict[str, Any], ids: dict[str, Any], may_move: bool) -> Arrays:
    """`points` and perhaps `queries`, in one dtype and without tangents.

    `ids` has their segments under those names.
    """
    clouds = {
        name: jax.lax.stop_gradient(x) if checks.is_traced(x) else x for name, x in clouds.items()
    }
    if not any(_is_integer(x) or x.dtype.itemsize >= 8 for x in clouds.values()):
        return {name: jnp.asarray(x, np.float32) for name, x in clouds.items()}
    with jax.enable_x64():
        if may_move and any(map(_may_round, clouds.values())):
            clouds = _from_near_origin(clouds, ids)
        return {name: jnp.asarray(x.astype(np.float64)) for name, x in clouds.items()}


def _fits(ids: Any) -> bool:
    if np.can_cast(ids.dtype, np.int32) or ids.size == 0:
        return True
    return not checks.is_traced(ids) and int(np.asarray(ids).max()) <= checks.MAX_COUNT


def _ranks(known: jax.Array, ids: jax.Array) -> jax.Array:
    """Each id's place among the sorted `known`, or their number if it is not one of them."""
    if known.size == 0:
        return jnp.where(ids < 0, -1, 0).astype(jnp.int32)
    known, wanted = jnp.sort(known.astype(jnp.uint64)), ids.astype(jnp.uint64)
    places = jnp.searchsorted(known, wanted, method="scan_unrolled")
    places = jnp.where(known.at[places].get(mode="clip") == wanted, places, len(known))
    return jnp.where(ids < 0, -1, places).astype(jnp.int32)


def _all_ranks(ids: Arrays) -> Arrays:
    ranks = jnp.vectorize(_ranks, signature="(n),(m)->(m)")
    return {name: ranks(ids["segment_ids"], x) for name, x in ids.items()}


def as_segments(ids: dict[str, Any]) -> Arrays:
    """As int32. Ids that may not fit give way to their ranks among the points'."""
    if all(map(_fits, ids.values())):
        return {name: checks.indices(name, x) for name, x in ids.items()}
    with jax.enable_x64():
        given = {name: jnp.asarray(x) for name, x in ids.items()}
        return sharding.automatic(jax.jit(_all_ranks), given, by_query=True)
