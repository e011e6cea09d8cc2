"""The neighbor list of a crystal."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxknn._api import search_checks
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.types import Arrays, exactly
from jaxknn._ops import coordinates, images, searches
from jaxknn.reference.images import MOST_CELLS


class PeriodicNeighbors(NamedTuple):
    """What `periodic_neighbors` finds."""

    distances: jax.Array
    indices: jax.Array
    counts: jax.Array
    shifts: jax.Array
    vectors: jax.Array


jax.export.register_namedtuple_serialization(
    PeriodicNeighbors, serialized_name="jaxknn.PeriodicNeighbors"
)


def _array(name: str, value: Any) -> Any:
    """A list may hold tracers."""
    is_traced_list = isinstance(value, list | tuple) and checks.is_traced(value)
    return checks.array(name, jnp.asarray(value) if is_traced_list else value)


def _cells(cell: Any, periodic: Any, points: Any, is_packed: bool) -> tuple[Any, jax.Array]:
    """Both with an axis of segments."""
    dim, flags = points.shape[-1], checks.booleans("periodic", _array("periodic", periodic))
    if dim > 3:
        raise ValueError(f"points has shape {points.shape}; a crystal has at most 3 axes.")
    if (
        cell.ndim < 2 + is_packed
        or cell.shape[-2:] != (dim, dim)
        or cell.shape[-2 - is_packed] == 0
    ):
        expected = f"[..., {'segments, ' * is_packed}{dim}, {dim}]"
        remedy = " For a rectangular one, pass jnp.diag(sides)." * (cell.shape == (dim,))
        rule = f"cell must be {expected}, with a lattice vector in each row.{remedy}"
        raise checks.mismatch(("points", points.shape), ("cell", cell.shape), rule)
    each = zip(flags.shape[::-1], cell.shape[-2::-1], strict=False)
    if flags.ndim >= cell.ndim or any(n not in (1, m) for n, m in each):
        rule = "periodic must broadcast to the cell's shape less its last axis."
        raise checks.mismatch(("cell", cell.shape), ("periodic", flags.shape), rule)
    flags = jnp.broadcast_to(flags.astype(jnp.int32), cell.shape[:-1])
    return (cell, flags) if is_packed else (cell[..., None, :, :], flags[..., None, :])


def _refuse_unusable(x: Arrays, found: Arrays) -> None:
    flagged = np.asarray(found["counts"]) == checks.MAX_COUNT
    flagged &= np.isnan(np.asarray(found["distances"])[..., :1]).all(-1) if flagged.any() else False

    def whole(name: str, core: int) -> np.ndarray:
        return np.broadcast_to(np.asarray(x[name]), flagged.shape[:-1] + x[name].shape[-core:])

    for *entry, point in np.argwhere(flagged)[:1]:
        segment = whole("segment_ids", 1)[*entry, point] if "segment_ids" in x else 0
        is_periodic = whole("periodic", 2)[*entry, segment] != 0
        rows = whole("cells", 3)[*entry, segment][is_periodic].astype(np.float64)
        sizes = np.abs(rows).max(-1, keepdims=True)
        if not np.isfinite(rows).all():
            cause = "are not finite"
        elif not sizes.all() or np.linalg.matrix_rank(rows / sizes, rtol=2**-26) < len(rows):
            cause = "are linearly dependent"
        else:
            height = 1 / np.linalg.norm(np.linalg.pinv(rows), axis=0).max()
            cause = f"put two faces {height:g} apart, under 1/{MOST_CELLS} of the radius"
        which = f" of segment {segment}" * ("segment_ids" in x)
        which += f" in batch entry {[int(i) for i in entry]}" * bool(entry)
        raise ValueError(
            f"The cell{which} is unusable: its periodic rows, {rows.tolist()}, {cause}. Mark an "
            "open axis with periodic=False."
        )


@checks_only_results
def periodic_neighbors(
    points: ArrayLike,
    cell: ArrayLike,
    radius: ArrayLike,
    max_neighbors: int,
    *,
    periodic: Any = True,
    segment_ids: ArrayLike | None = None,
    implementation: checks.Implementation = None,
) -> PeriodicNeighbors:
    """Every periodic image within the radius of each point, in a cell of any shape and size.

    A point sees its own images, but not itself. Images come nearest first, then by index, and then
    by shift. Every argument but `max_neighbors` may be traced.

    A cell is unusable if its periodic rows are dependent or not finite, or if two opposite faces
    are nearer than a hundredth of the radius. One that holds a valid point is refused. Under
    tracing, its points get the count `2**31 - 1`, and in slot 0 their own index with a NaN distance
    and vector.

    Args:
      points: `[..., n, dim]`, with `dim` up to 3. They may lie outside the cell. One that is not
        finite, or over `2**20` cells away, has no neighbors and is nobody's.
      cell: `[..., dim, dim]`, whose rows are the lattice vectors. With `segment_ids` it is
        `[..., segments, dim, dim]`.
      radius: a number. An image counts if its returned distance is at most that.
      max_neighbors: at most 2,048.
      periodic: a bool, or bools that broadcast to the cell's shape less its last axis. An open
        axis's row counts as 0.
      segment_ids: integers, `[..., n]`, in any order: each point's crystal. An id outside
        `[0, segments)` is padding.
      implementation: as for `knn`.

    Returns:
      `distances`, `indices` and `counts` as from `radius_neighbors`, with an index repeated for
      each image; and `shifts` (int32) and `vectors`, both `[..., n, max_neighbors, dim]` and 0 in
      empty slots. A vector is `points[j] - points[i] + shifts @ cell`. Vectors and distances have
      derivatives of every order in `points` and `cell`.
    """
    checks.implementation(implementation)
    k = checks.count("max_neighbors", max_neighbors, search_checks.MAX_NEIGHBORS)
    given = {"points": search_checks.cloud("points", points)}
    dim, is_list = given["points"].shape[-1], isinstance(cell, list | tuple)
    lattice = search_checks.reals("cell", _array("cell", cell))
    given["cells"], flags = _cells(lattice, periodic, given["points"], segment_ids is not None)
    shapes = {
        "points": (given["points"].shape, 2),
        "cell": (lattice.shape, 2 + (segment_ids is not None)),
    }
    x = {"periodic": flags}
    if segment_ids is not None:
        count, source = given["points"].shape[-2], f"points {given['points'].shape}"
        ids = search_checks.segments("segment_ids", segment_ids, count, source)
        x["segment_ids"], shapes["segment_ids"] = checks.indices("segment_ids", ids), (ids.shape, 1)
    checks.batch(shapes)
    searches.within_limits(given | x)
    dtype = coordinates.distance_dtype(given["points"], *[lattice] * (not is_list))
    x |= coordinates.as_floats(given, {}, may_move=False)
    x["radius"] = search_checks.length("radius", radius, x["points"], per_axis=False)
    varied = search_checks.varied(dtype, dim, **given)
    with exactly(x):
        found = images.neighbors(x, varied, k, dtype, implementation)
    if not checks.is_traced(found):
        _refuse_unusable(x, found)
    names = "distances", "neighbors", "counts", "shifts", "vectors"
    return PeriodicNeighbors(*(found[name] for name in names))
