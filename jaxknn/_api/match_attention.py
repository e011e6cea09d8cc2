"""Fused attention over a window at a continuous position."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.eager import as_one_program
from jaxknn._base.types import real_dtype
from jaxknn._neighborhoods import grids
from jaxknn._ops import matches
from jaxknn._runtime import sharding

Metric = Literal["l1", "l2", "dot"]
_MAX_EXTENT = 2**24  # float32 holds every position up to here


def checked_radius(value: Any, name: str = "radius") -> tuple[int, int]:
    radii = value if isinstance(value, tuple | list) else (value, value)
    if len(radii) != 2:
        raise ValueError(f"{name} is {value!r}; expected an int, or one for each of two axes.")
    return checks.count(name, radii[0]), checks.count(name, radii[1])


def check_metric(metric: Any) -> None:
    if not (isinstance(metric, str) and metric in ("l1", "l2", "dot")):
        raise ValueError(f'metric is {metric!r}; expected "l1", "l2" or "dot".')


def _check_image(key: jax.Array, radius: tuple[int, int]) -> None:
    for axis, name in enumerate(("rows", "cols")):
        extent, size = key.shape[axis - 4], 2 * radius[axis] + 2
        where = f"Axis {axis} ({name}) of the image in key {key.shape} has length {extent}"
        if jax.export.is_symbolic_dim(extent):
            raise ValueError(f"{where}; an image's lengths must be known while tracing.")
        if extent < size:
            raise ValueError(
                f"{where}, less than the window's 2 * radius + 2 = 2 * {radius[axis]} + 2 = "
                f"{size}. Use a smaller radius, or pad the image."
            )
        checks.within_limit(f"The number of {name} in key {key.shape}", extent, _MAX_EXTENT)


def checked_positions(name: str, value: Any) -> jax.Array:
    given = checks.floats(name, value)
    if given.dtype.itemsize < 4:
        raise TypeError(
            f"{name} has dtype {given.dtype}, too coarse for a position in an image; expected "
            "float32 or float64. Cast the offsets to float32 before adding them to a pixel."
        )
    return given


def _centers(value: Any, query: jax.Array, query_axes: int) -> jax.Array:
    given = checks.array("centers", value)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        given = checked_positions("centers", given)
    queries, heads = query.shape[-2 - query_axes : -2], query.shape[-2]
    own = given.shape[-2 - query_axes :]
    if own not in ((*queries, heads, 2), (*queries, 1, 2)) or given.ndim > query.ndim:
        rule = f"centers must be [*batch, {''.join(f'{n}, ' for n in queries)}{heads} or 1, 2]."
        if given.shape[-1 - query_axes :] == (*queries, 2):
            rule += " Add a heads axis with centers[..., None, :]."
        raise checks.mismatch(("query", query.shape), ("centers", given.shape), rule)
    return jnp.asarray(given, real_dtype(query.dtype))


@checks_only_results
@as_one_program
def match_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    centers: ArrayLike,
    radius: int | Sequence[int],
    *,
    metric: Metric = "l1",
    scale: ArrayLike | None = None,
    return_weights: bool = False,
    implementation: checks.Implementation = None,
) -> Any:
    """Attention in which each query sees a small window around a trainable position in an image.

    A center lies among four pixels. The weights are the sum of four softmaxes, one over the window
    of `radius` around each of those pixels, each times its pixel's bilinear share. Together the
    four cover `2 * radius + 2` slots along each axis.

    Args:
      query: `[*batch, *queries, heads, dim]`: on a grid, a loose set of points, or any other shape.
        It has as many batch axes as `key`; those of length 1 broadcast.
      key: `[*batch, rows, cols, key_heads, dim]`, where `key_heads` divides `heads`.
      value: `[*batch, rows, cols, key_heads, value_dim]`.
      centers: `[*batch, *queries, heads or 1, 2]`, absolute `(row, col)`. They are clipped so that
        the window stays in the image, and have gradient 0 beyond the clip. NaN gives a NaN row.
      radius: an int or `(rows, cols)`, 0 or more, with `2 * radius + 2` at most the image's length.
      metric: the score: `"l1"` (minus the sum of `|q - k|`), `"l2"` (minus the Euclidean distance)
        or `"dot"`. The first two have gradient 0 at their kink.
      scale: a scalar that multiplies the score, `dim ** -0.5` by default. It has a gradient.
      return_weights: whether to return the weights too.
      implementation: `"kernel"`, `"reference"` (which allows forward mode), or `None` for the
        kernels wherever there are any.

    Returns:
      The output, `[*batch, *queries, heads, value_dim]`; with `return_weights`, a pair of that and
      the weights, `[*batch, *queries, slots, heads]`, with slots in row-major order.
    """
    checks.implementation(implementation)
    check_metric(metric)
    radius = checked_radius(radius)
    arrays = checks.features(0, query=query) | checks.features(2, key=key, value=value)
    dtype = jnp.result_type(*arrays.values())
    query, key, value = (x.astype(dtype) for x in arrays.values())
    checks.query_and_key(query, key)
    grids.same_grid(
        ("key", key.shape), ("value", value.shape), (key.shape[-4:-2], value.shape[-4:-2])
    )
    checks.key_and_value(("key", key), ("value", value), 2)
    _check_image(key, radius)
    batch_rank = max(key.ndim, value.ndim) - 4
    query_axes = query.ndim - 2 - batch_rank
    if query_axes < 0:
        rule = f"query must be [*batch, *queries, heads, dim] with {batch_rank} batch axes."
        raise checks.mismatch(("query", query.shape), ("key", key.shape), rule)
    centers = _centers(centers, query, query_axes)
    inputs = {"query": query, "key": key, "value": value, "centers": centers}
    ranks = {"query": query_axes + 2, "key": 4, "value": 4, "centers": query_axes + 2}
    checks.batch({name: (x.shape, ranks[name]) for name, x in inputs.items()})

    queries, heads = query.shape[batch_rank:-2], query.shape[-2]
    line = queries[-1] if query_axes > 1 and isinstance(queries[-1], int) else 0
    image = key.shape[-4], key.shape[-3]
    match = matches.MatchGeometry(metric, image, radius, bool(return_weights), line)
    pairs = math.prod(queries) * heads * math.prod(match.size)
    checks.within_limit(f"queries * heads * slots for query {query.shape}", pairs)
    checks.within_limit(f"rows * cols * heads of key {key.shape}", math.prod(key.shape[-4:-1]))

    def flat(x: jax.Array, rank: int) -> jax.Array:
        return sharding.reshape(x, -rank, -2, (math.prod(x.shape[-rank:-2]),))

    if centers.shape[-2] != heads:
        inputs["centers"] = jnp.broadcast_to(centers, (*centers.shape[:-2], heads, 2))
    inputs = {name: flat(x, ranks[name]) for name, x in inputs.items()}
    inputs["scale"] = checks.scale(scale, query)
    results = {
        name: sharding.reshape(x, -3, -2, queries)
        for name, x in matches.attention(match, inputs, implementation).items()
    }
    return (results["output"], results["weights"]) if return_weights else results["output"]
