"""The search for periodic images on checked arrays, and the derivatives of what it finds."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn._base.types import Arrays
from jaxknn._ops import searches
from jaxknn._runtime import sharding
from jaxknn._runtime.geometry import Pattern
from jaxknn._runtime.primitive import Operation
from jaxknn._runtime.schema import result_types, with_equal_rank
from jaxknn.reference import images as reference

_RESULTS = "counts", "shifts", "vectors"


def _definition(pattern: Pattern, x: Arrays, **_: Any) -> Arrays:
    given, points = pattern.geometry, x["points"]
    if points.shape[-2] == 0:
        types = result_types("images", x, given.lengths(x), _RESULTS)
        return {name: jnp.zeros(y.shape, y.dtype) for name, y in types.items()}
    dtype = jnp.float32 if given.narrow else points.dtype
    return searches.each_cloud(lambda x: reference.neighbors(x, given.width, dtype), x)


_IMAGES = Operation("images", _definition)


def _moved(x: Arrays) -> Arrays:
    """How one entry's vectors move with its points and cells."""
    points, cells, indices = x["points"], x["cells"], x["neighbors"]

    def take(rows: jax.Array, places: jax.Array) -> jax.Array:
        return rows.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    own = take(cells, x["segment_ids"]) if "segment_ids" in x else cells
    steps = (x["shifts"][..., None].astype(cells.dtype) * own[:, None]).sum(-2)
    return {
        "vectors": jnp.where(
            indices[..., None] >= 0, take(points, indices) - points[:, None] + steps, 0
        )
    }


@jax.custom_jvp
def _with_derivatives(found: Arrays, varied: Arrays) -> tuple[jax.Array, jax.Array]:
    return found["distances"], found["vectors"]


@_with_derivatives.defjvp
def _jvp(primals: Any, tangents: Any) -> Any:
    """The vectors are linear, so nothing is formed again that float32 could round."""
    distances, vectors = _with_derivatives(*primals)
    fixed = {name: x for name, x in primals[0].items() if name not in ("distances", "vectors")}
    each = functools.partial(searches.each_cloud, _moved)
    moved = sharding.automatic(each, fixed | tangents[1], False)["vectors"]
    is_flat = (distances == 0) | (fixed["neighbors"] < 0)
    along = (vectors * moved).sum(-1) / jnp.where(is_flat, 1, distances)
    return (distances, vectors), (jnp.where(is_flat, 0, along), moved)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def neighbors(x: Arrays, varied: Arrays, k: int, dtype: Any, implementation: str | None) -> Arrays:
    """`x` has no tangents. `varied` are the points and cells that may, in `dtype`."""
    x = x | {"radius": x["radius"].astype(dtype).astype(x["points"].dtype)}
    options = searches.Options(k, narrow=dtype == jnp.float32)
    found = searches.run(_IMAGES, x, options, implementation)
    found |= {name: found[name].astype(dtype) for name in ("distances", "vectors")}
    if not varied or x["points"].shape[-2] == 0:
        return found
    varied = {name: jnp.zeros(x[name].shape, dtype) for name in ("points", "cells")} | varied
    fixed = {name: y for name, y in (found | x).items() if name in (*found, "segment_ids")}
    arrays = sharding.vary_alike(with_equal_rank(fixed | varied))
    distances, vectors = _with_derivatives(
        {k: arrays[k] for k in fixed if k != "counts"}, {k: arrays[k] for k in varied}
    )
    return found | {"distances": distances, "vectors": vectors}
