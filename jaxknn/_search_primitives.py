"""The search operations on checked arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxknn import _distances, _search_checks, _sharding
from jaxknn._geometry import Geometry, Pattern
from jaxknn._operands import Arrays, Buffers, batch_shape, with_equal_rank
from jaxknn._primitive import Operation, Results
from jaxknn.reference import search as reference

_TREE_AXES = 8
# Up to so many points, looking at them all takes no longer than sorting them.
FEW_FOR_NEIGHBORS, FEW_FOR_SAMPLING = 512, 4096


@dataclasses.dataclass(frozen=True)
class _Options:
    """Stands where attention has its geometry."""

    width: int
    tree: bool
    cosine: bool = False
    exclude_self: bool = False
    sorts: bool = False  # without a tree
    has_separate_queries = True

    def describe(self) -> str:
        return " ".join(name for name in ("tree", "cosine", "exclude_self") if getattr(self, name))

    def own_arrays(self, operands: Arrays) -> Arrays:
        return {}


def _options(pattern: Pattern) -> _Options:
    return cast(_Options, pattern.geometry)


def _workspace(platform: str, pattern: Pattern, x: Arrays) -> Buffers:
    """At least what csrc/search takes, and linear in the points, queries and samples."""
    *_, count, dim = x["points"].shape
    real, batch = x["points"].dtype.itemsize, math.prod(batch_shape(x))
    shared = batch_shape({name: x[name] for name in ("points", "segment_ids", "box") if name in x})
    clouds = 1 if math.prod(shared) == 1 else batch
    sorts = _options(pattern).tree or _options(pattern).sorts
    dim = 3 if dim <= 3 else _TREE_AXES if sorts else dim
    row = dim * real + 16
    # A tree has its points, the records that are sorted, the sort's copy, and its nodes.
    size = clouds * row * (count * 13 // 4 + 512 * _options(pattern).tree if sorts else count + 32)
    if "queries" in x:
        size += batch * (x["queries"].shape[-2] + 32) * (row + 8)
    return {"workspace": jax.ShapeDtypeStruct((size // 4 + 2048,), jnp.int32)}


def _sampling_workspace(platform: str, pattern: Pattern, x: Arrays) -> Buffers:
    count, runs = x["points"].shape[-2], _options(pattern).width if "run_starts" in x else 1
    state = (count + 32) * (x["points"].dtype.itemsize + 1) + 32 * runs
    words = _workspace(platform, pattern, x)["workspace"].size + math.prod(batch_shape(x)) * (
        state // 4 + 1
    )
    return {"workspace": jax.ShapeDtypeStruct((words,), jnp.int32)}


def _each_cloud(function: Callable[[Arrays], Arrays], x: Arrays) -> Arrays:
    """Maps a function of one cloud over the batch axes, which broadcast."""
    batch = batch_shape(x)
    for _ in batch:
        function = jax.vmap(function)
    return function({k: jnp.broadcast_to(v, batch + v.shape[len(batch) :]) for k, v in x.items()})


def _neighbors_results(pattern: Pattern, x: Arrays) -> Results:
    _search_checks.within_limits(x)
    shape = x.get("queries", x["points"]).shape[-2], _options(pattern).width
    results: Results = {"distances": (shape, x["points"].dtype), "neighbors": (shape, jnp.int32)}
    return results | ({"counts": (shape[:1], jnp.int32)} if "radius" in x else {})


def _sample_results(pattern: Pattern, x: Arrays) -> Results:
    _search_checks.within_limits(x)
    return {"samples": ((_options(pattern).width,), jnp.int32)}


def _order_results(pattern: Pattern, x: Arrays) -> Results:
    _search_checks.within_limits(x)
    return {"order": (x["points"].shape[-2:-1], jnp.int32)}


def _neighbors_definition(pattern: Pattern, x: Arrays) -> Arrays:
    given = _options(pattern)
    return _each_cloud(
        lambda x: reference.neighbors(x, given.width, given.cosine, given.exclude_self), x
    )


def _sample_definition(pattern: Pattern, x: Arrays) -> Arrays:
    return _each_cloud(lambda x: {"samples": reference.sample(x, _options(pattern).width)}, x)


def _order_definition(pattern: Pattern, x: Arrays) -> Arrays:
    return _each_cloud(lambda x: {"order": reference.order(x)}, x)


_NEIGHBORS = Operation("neighbors", _neighbors_results, _neighbors_definition, _workspace)
_SAMPLE = Operation("sample", _sample_results, _sample_definition, _sampling_workspace)
_ORDER = Operation("order", _order_results, _order_definition, _workspace)


def _run(operation: Operation, x: Arrays, options: _Options, implementation: str | None) -> Arrays:
    pattern = Pattern({}, cast(Geometry, options), implementation == "kernel")
    x = _sharding.vary_alike(with_equal_rank(x))
    if implementation == "reference":
        return pattern.plainly(operation.definition, x)
    return operation(pattern, x)


def uses_tree(points: jax.Array, few: int) -> bool:
    count, dim = points.shape[-2:]
    # The tree's advantage shrinks with each axis.
    return dim <= _TREE_AXES and (
        jax.export.is_symbolic_dim(count) or count > few << max(dim - 4, 0)
    )


def _before_rounding(radius: jax.Array, dtype: Any) -> jax.Array:
    """The largest distance that is within the radius once both are rounded to `dtype`."""
    if radius.dtype == dtype:
        return radius
    rounded = radius.astype(dtype)
    above = jnp.nextafter(rounded, jnp.asarray(jnp.inf, dtype))
    middle = (rounded.astype(radius.dtype) + above.astype(radius.dtype)) / 2
    # A tie rounds to the even one.
    is_odd = jax.lax.bitcast_convert_type(rounded, jnp.int32) & 1 == 1
    limit = jnp.where(is_odd, jnp.nextafter(middle, jnp.zeros_like(middle)), middle)
    return jnp.where((rounded > 0) & (above < jnp.inf), limit, radius)


def _flag_lost_images(x: Arrays, found: Arrays) -> Arrays:
    """Only a point's nearest image is found, so a radius above half the box must show."""
    ids = x.get("query_segment_ids" if "queries" in x else "segment_ids")
    is_valid = jnp.isfinite(x.get("queries", x["points"])).all(-1)
    shortest = x["box"].min(-1)
    is_lost = is_valid & ((x["radius"] > shortest / 2) & (shortest > 0))[..., None]
    is_lost &= True if ids is None else ids >= 0
    spoiled = is_lost[..., None] & (found["neighbors"] >= 0)
    return found | {
        "counts": jnp.where(is_lost, jnp.iinfo(jnp.int32).max, found["counts"]),
        # A product, so that gradients show it too.
        "distances": found["distances"] * jnp.where(spoiled, jnp.nan, 1),
    }


@functools.partial(jax.jit, static_argnums=range(2, 8))
def neighbors(
    x: Arrays,
    varied: Arrays,
    k: int,
    tree: bool,
    cosine: bool,
    exclude_self: bool,
    dtype: Any,
    implementation: str | None,
) -> Arrays:
    """`x` has no tangents. `varied` are the arguments that may, in `dtype`."""
    x = _sharding.vary_alike(with_equal_rank(x))
    reach = {"radius": _before_rounding(x["radius"], dtype)} if "radius" in x else {}
    found = _run(_NEIGHBORS, x | reach, _Options(k, tree, cosine, exclude_self), implementation)
    found["distances"] = found["distances"].astype(dtype)
    found["distances"] = _distances.differentiable(found, x, varied, cosine)
    return _flag_lost_images(x, found) if "radius" in x and "box" in x else found


def _sample_runs(x: Arrays) -> Arrays:
    """The kernels take each cloud's samples in one run."""
    ids = x["sample_segment_ids"]
    order = jnp.argsort(ids, stable=True)
    ids, places = ids[order], jnp.arange(len(ids) + 1, dtype=jnp.int32)
    starts = jnp.concatenate([jnp.ones(1, bool), ids[1:] != ids[:-1], jnp.ones(1, bool)])
    return {
        "sample_segment_ids": ids,
        "run_starts": jnp.sort(jnp.where(starts, places, len(ids))),
        "sample_places": jnp.argsort(order),
    }


def _unsorted(x: Arrays) -> Arrays:
    return {"samples": jnp.take_along_axis(x["samples"], x["sample_places"], -1)}


@functools.partial(jax.jit, static_argnums=range(1, 4))
def sample(x: Arrays, count: int, tree: bool, implementation: str | None) -> jax.Array:
    if "sample_segment_ids" not in x or implementation == "reference" or count == 0:
        return _run(_SAMPLE, x, _Options(count, tree), implementation)["samples"]
    ids = {"sample_segment_ids": with_equal_rank(x)["sample_segment_ids"]}
    runs = _sharding.automatic(functools.partial(_each_cloud, _sample_runs), ids, False)
    places = {"sample_places": runs.pop("sample_places")}
    found = _run(_SAMPLE, x | runs, _Options(count, tree), implementation)
    return _sharding.automatic(_unsorted, found | places, False)["samples"]


@functools.partial(jax.jit, static_argnums=1)
def order(x: Arrays, implementation: str | None) -> jax.Array:
    return _run(_ORDER, x, _Options(0, tree=False, sorts=True), implementation)["order"]
