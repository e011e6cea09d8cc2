"""Exact neighbor search, sampling and ordering."""

from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxknn._api import search_checks
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.types import Arrays, exactly
from jaxknn._ops import searches


class Neighbors(NamedTuple):
    """What `knn` finds. Both arrays are `[..., queries, k]`."""

    distances: jax.Array
    indices: jax.Array


class RadiusNeighbors(NamedTuple):
    """What `radius_neighbors` finds. `counts` is `[..., queries]`."""

    distances: jax.Array
    indices: jax.Array
    counts: jax.Array


for _result in Neighbors, RadiusNeighbors:
    jax.export.register_namedtuple_serialization(
        _result, serialized_name=f"jaxknn.{_result.__name__}"
    )


def _find(
    x: Arrays,
    dtype: Any,
    width: tuple[str, Any],
    exclude_self: bool,
    given: dict[str, Any],
    implementation: checks.Implementation,
    metric: str = "euclidean",
    causal: bool = False,
) -> Arrays:
    checks.implementation(implementation)
    k = checks.count(*width, search_checks.MAX_NEIGHBORS)
    if exclude_self and "queries" in x:
        raise ValueError(
            "exclude_self goes by index, so it cannot be used with queries. Leave queries out."
        )
    if given["box"] is not None:
        x = x | {"box": search_checks.length("box", given["box"], x["points"], per_axis=True)}
    varied = search_checks.varied(dtype, x["points"].shape[-1], **given)
    with exactly(x):
        return searches.neighbors(
            x, varied, k, metric, bool(exclude_self), causal, dtype, implementation
        )


@checks_only_results
def knn(
    points: ArrayLike,
    k: int,
    *,
    queries: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    query_segment_ids: ArrayLike | None = None,
    exclude_self: bool = False,
    box: Any = None,
    metric: Literal["euclidean", "cosine", "dot"] = "euclidean",
    causal: bool = False,
    implementation: checks.Implementation = None,
) -> Neighbors:
    """The `k` nearest points to each query, exactly: nearest first, and ties to the lower index.

    A point with a NaN or infinite coordinate, or a negative segment, has no neighbors and is
    nobody's.

    Args:
      points: `[..., n, dim]`, floats or integers. Leading batch axes broadcast. Integers and
        float64 are searched in float64, with x64 off too.
      k: at most 2,048. It may exceed the number of points.
      queries: `[..., m, dim]`; by default the points.
      segment_ids: integers, `[..., n]`, in any order. Neighbors share a segment.
      query_segment_ids: `[..., m]`; with `queries`, give both segment arguments or neither.
      exclude_self: whether to leave out each point's own index. A duplicate still counts.
      box: a number or `[dim]`, which makes space periodic; `inf` leaves an axis open. Points may
        lie outside it. It may be traced, and has a gradient.
      metric: `"euclidean"`; `"cosine"` for one minus the cosine, to which zero vectors are
        invalid; or `"dot"` for minus the inner product, which finds the largest products.
      causal: whether query `i` sees only the points up to `i + n - m`.
      implementation: `"kernel"`, `"reference"`, or `None` for the kernels wherever there are any.

    Returns:
      `distances` (float32, or float64 for 64-bit points with x64 on) and `indices` (int32), both
      `[..., m, k]`, with `2**60` and -1 where neighbors are missing. Distances are differentiable,
      with gradient 0 in those empty slots, and at a Euclidean distance of 0.
    """
    if metric not in ("euclidean", "cosine", "dot"):
        raise ValueError(f"metric is {metric!r}; expected 'euclidean', 'cosine' or 'dot'.")
    if metric != "euclidean" and box is not None:
        raise ValueError(
            f"box is given with metric={metric!r}; only Euclidean space can be periodic."
        )
    if not isinstance(causal, bool | np.bool_):
        raise TypeError(f"causal is {checks.kind_of(causal)}; expected a bool.")
    x, dtype = search_checks.clouds(
        points, segment_ids, queries, query_segment_ids, may_move=metric == "euclidean"
    )
    given = {"points": points, "queries": queries, "box": box}
    found = _find(x, dtype, ("k", k), exclude_self, given, implementation, metric, bool(causal))
    return Neighbors(found["distances"], found["neighbors"])


@checks_only_results
def radius_neighbors(
    points: ArrayLike,
    radius: ArrayLike,
    max_neighbors: int,
    *,
    queries: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    query_segment_ids: ArrayLike | None = None,
    exclude_self: bool = False,
    box: Any = None,
    implementation: checks.Implementation = None,
) -> RadiusNeighbors:
    """The nearest `max_neighbors` points at a distance of at most `radius`, and their true count.

    Args:
      points: as for `knn`, like the keywords.
      radius: a number, which may be traced. One above half the box is refused. If either is
        traced, every valid query then has the count `2**31 - 1`, and NaN for its distances.
      max_neighbors: at most 2,048.

    Returns:
      `distances` and `indices` as from `knn`, and `counts`, `[..., m]`: the true number in range,
      so that `counts > max_neighbors` shows an overflow.
    """
    x, dtype = search_checks.clouds(points, segment_ids, queries, query_segment_ids)
    x["radius"] = search_checks.length("radius", radius, x["points"], per_axis=False)
    given = {"points": points, "queries": queries, "box": box}
    found = _find(x, dtype, ("max_neighbors", max_neighbors), exclude_self, given, implementation)
    reach, sides = search_checks.known(radius), None if box is None else search_checks.known(box)
    if reach is not None and sides is not None and reach > sides.min() / 2:
        raise ValueError(
            f"radius is {radius}, more than half the box's shortest side, {sides.min():g}. Only "
            "the nearest image of a point is found; periodic_neighbors finds them all."
        )
    return RadiusNeighbors(found["distances"], found["neighbors"], found["counts"])


@checks_only_results
def farthest_point_sample(
    points: ArrayLike,
    num_samples: int,
    *,
    segment_ids: ArrayLike | None = None,
    sample_segment_ids: ArrayLike | None = None,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """Samples a cloud's first valid point, and then always the one farthest from all samples.

    Args:
      points: as for `knn`.
      num_samples: for all segments together.
      segment_ids: `[..., n]`, as for `knn`.
      sample_segment_ids: `[..., num_samples]`, in any order: the cloud that each sample is from.
        Give both segment arguments or neither.
      implementation: as for `knn`.

    Returns:
      Indices, `[..., num_samples]`. None repeats, ties go to the lower one, and -1 pads a cloud
      that has run out of points.
    """
    checks.implementation(implementation)
    count = checks.count("num_samples", num_samples)
    search_checks.both_or_neither(segment_ids=segment_ids, sample_segment_ids=sample_segment_ids)
    samples = None if sample_segment_ids is None else (sample_segment_ids, count)
    x, _ = search_checks.clouds(points, segment_ids, samples=samples)
    with exactly(x):
        return searches.sample(x, count, implementation)


@checks_only_results
def morton_order(
    points: ArrayLike,
    *,
    segment_ids: ArrayLike | None = None,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """A permutation that keeps near points near, in which `knn_attention` runs faster.

    It follows a Z-shaped curve through the first eight axes. The reference's curve is not the
    kernels'.

    Args:
      points: as for `knn`.
      segment_ids: `[..., n]`. The permutation groups points by segment first.
      implementation: as for `knn`.

    Returns:
      Indices, `[..., n]`, with those of invalid points last.
    """
    checks.implementation(implementation)
    x, _ = search_checks.clouds(points, segment_ids)
    with exactly(x):
        return searches.order(x, implementation)
