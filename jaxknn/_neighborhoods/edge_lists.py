"""Edge lists: every query has its own number of keys."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxknn import reference
from jaxknn._base import checks
from jaxknn._base.types import Arrays, Named, Shape
from jaxknn._neighborhoods import seals, storing, tables
from jaxknn._runtime import sharding
from jaxknn._runtime.geometry import Geometry, Join, Neighborhood, Pattern
from jaxknn._runtime.schema import axes

# Each side has its own seal, so that a forward pass needs only its own sort. These are in the order
# of the seals' rows, which csrc/ffi/decode_geometry.cc knows too.
_BY_QUERY = "senders", "receivers", "query_offsets", "query_order", "sorted_senders", "query_seal"
_BY_KEY = "key_offsets", "key_order", "sorted_receivers", "key_seal"
_ARRAYS = _BY_QUERY + _BY_KEY


@dataclasses.dataclass(frozen=True)
class _EdgeGeometry(Neighborhood):
    num_keys: int
    num_queries: int
    pair_axis = -2

    def describe(self) -> str:
        return "edges"

    def pair_shape(self, arrays: Arrays) -> Shape:
        return 1, *self.pair_axes(arrays)

    def query_axes(self, arrays: Arrays) -> Shape:
        return (self.num_queries,)

    def pair_axes(self, arrays: Arrays) -> Shape:
        return arrays["receivers"].shape[-1:]

    def joined(self, arrays: Arrays, count: Any, join: Join) -> tuple[Geometry, Arrays]:
        senders, receivers = join(arrays["senders"], -1), join(arrays["receivers"], -1)
        each = jax.core.max_dim(arrays["senders"].shape[-1], 1)
        entries = jax.lax.broadcasted_iota(jnp.int32, receivers.shape, receivers.ndim - 1) // each
        filled = are_filled(senders, receivers, (self.num_keys, self.num_queries))
        whole = _EdgeGeometry(self.num_keys, count * self.num_queries)
        receivers = jnp.where(filled, receivers + entries * self.num_queries, -1)
        found = _sort(senders, receivers, whole)
        # An entry's slots now follow those of the entries before it.
        for name in sorted(arrays.keys() & {"dropout_seeds", "winners"}):
            rows = join(arrays[name], axis := -len(axes(name)))
            before = jax.lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim + axis)
            before = before // jax.core.max_dim(self.num_queries, 1) * each
            found[name] = rows + before if name == "winners" else reference.advanced(rows, -before)
        return whole, found

    def with_pairs_as_keys(self, arrays: Arrays) -> tuple[Neighborhood, Arrays]:
        receivers = self.reference(arrays).query_of_pairs()[..., 0, :]
        places = jnp.arange(receivers.shape[-1] + 1, dtype=jnp.int32)
        found = {name: arrays[name] for name in ("query_offsets", "query_order")}
        found |= {"sorted_senders": arrays["query_order"], "key_offsets": places}
        found |= dict.fromkeys(("senders", "key_order"), places[:-1])
        found |= dict.fromkeys(("receivers", "sorted_receivers"), receivers)
        return _EdgeGeometry(receivers.shape[-1], self.num_queries), found

    def reference(self, arrays: Arrays) -> reference.EdgeNeighbors:
        return reference.EdgeNeighbors(
            arrays["senders"], arrays["receivers"], self.num_keys, self.num_queries
        )


def are_filled(senders: jax.Array, receivers: jax.Array, num_nodes: tuple[int, int]) -> jax.Array:
    return (senders >= 0) & (senders < num_nodes[0]) & (receivers >= 0) & (receivers < num_nodes[1])


@functools.partial(jax.jit, static_argnums=2)
def _sort(senders: jax.Array, receivers: jax.Array, geometry: _EdgeGeometry) -> Arrays:
    batch = jnp.broadcast_shapes(senders.shape[:-1], receivers.shape[:-1])
    ends = [sharding.unsplit(x, -1) for x in (senders, receivers)]
    senders, receivers = sharding.broadcast_alike(ends, batch)
    filled = are_filled(senders, receivers, (geometry.num_keys, geometry.num_queries))

    def by(own: jax.Array, count: int, others: jax.Array) -> tuple[jax.Array, ...]:
        offsets, order = tables.sort_by_key(jnp.where(filled, own, -1)[..., None], count)
        return offsets, order, jnp.take_along_axis(others, order, -1, mode="promise_in_bounds")

    def sealed(names: tuple[str, ...], *values: jax.Array) -> Arrays:
        arrays = dict(zip(names[:-1], values, strict=True))
        return arrays | {names[-1]: seals.of(arrays, senders.shape[-1])}

    by_query = sealed(_BY_QUERY, senders, receivers, *by(receivers, geometry.num_queries, senders))
    return by_query | sealed(_BY_KEY, *by(senders, geometry.num_keys, receivers))


def edge_list(name: str, value: Any) -> jax.Array:
    ends = checks.indices(name, value)
    if ends.ndim == 0:
        raise ValueError(f"{name} has shape (); expected [..., edges].")
    checks.within_limit(f"The number of edges in {name} {ends.shape}", ends.shape[-1])
    return ends


def owners(ends: jax.Array, count: int) -> jax.Array:
    """For each of `count` items, how many of the rising `ends`, `[..., n]`, are at or before it."""

    def one(ends: jax.Array) -> jax.Array:
        return (
            jnp.zeros(count + 1, jnp.int32)
            .at[jnp.clip(ends, 0, count)]
            .add(1)
            .cumsum(dtype=jnp.int32)[:count]
        )

    return jnp.vectorize(one, signature="(n)->(m)")(sharding.unsplit(ends, -1))


def checked_offsets(name: str, value: Any, count: int, what: str) -> jax.Array:
    """Running totals into `count` items. Traced ones cannot be checked, and are clipped."""
    given = checks.array(name, value)
    offsets = checks.indices(name, given)
    if offsets.ndim == 0:
        raise ValueError(f"{name} has shape (); expected a list of running totals.")
    if isinstance(given, jax.core.Tracer):
        return offsets
    known = np.asarray(given)
    for at in np.argwhere(known[..., 1:] < known[..., :-1])[:1]:
        before, after = known[tuple(at[:-1])][at[-1] : at[-1] + 2]
        raise ValueError(
            f"{name} must not decrease, but goes from {before} to {after} at index {at[-1] + 1}."
        )
    if known.size > 0 and not 0 <= known.min() <= known.max() <= count:
        raise ValueError(
            f"{name} runs from {known.min()} to {known.max()}; expected 0 to {count}, the "
            f"number of {what}."
        )
    return offsets


@jax.tree_util.register_pytree_with_keys_class
class Edges:
    """A list of edges, together with the sorted orders that the kernels need.

    Receivers are the queries, and senders the keys. Edges may come in any order and may repeat. One
    with either end out of range is an empty slot. Build an `Edges` once, inside or outside `jit`,
    and every layer and step reuses it. It is a pytree, so it can be passed to `jit` and `vmap`.
    To change or pad the edges, build a new one: if a leaf is replaced, the results are NaN.

    Args:
      senders: integers, `[..., edges]`.
      receivers: the same.
      num_nodes: an int, or `(senders, receivers)` for two sets of nodes.
    """

    def __init__(
        self, senders: ArrayLike, receivers: ArrayLike, num_nodes: int | tuple[int, int]
    ) -> None:
        counts = num_nodes if isinstance(num_nodes, tuple | list) else (num_nodes, num_nodes)
        if len(counts) != 2:
            raise ValueError(f"num_nodes is {num_nodes}; expected an int, or (senders, receivers).")
        self._geometry = _EdgeGeometry(*(checks.count("num_nodes", count) for count in counts))
        ends = {
            "senders": edge_list("senders", senders),
            "receivers": edge_list("receivers", receivers),
        }
        first, second = ((name, x.shape) for name, x in ends.items())
        if first[1][-1] != second[1][-1]:
            raise checks.mismatch(first, second, "their numbers of edges must be equal.")
        checks.batch({name: (x.shape, 1) for name, x in ends.items()})
        self._arrays = _sort(*ends.values(), self._geometry)
        storing.tell_flax(Edges)

    def _arguments(self) -> dict[str, Any]:
        return {"senders": self.senders, "receivers": self.receivers, "num_nodes": self.num_nodes}

    def __reduce__(self) -> tuple[Any, ...]:
        return Edges, tuple(self._arguments().values())

    @classmethod
    def from_offsets(cls, offsets: ArrayLike, senders: ArrayLike, num_senders: int) -> "Edges":
        """From compressed rows (CSR): receiver `i` has the edges `offsets[i]:offsets[i + 1]`.

        Args:
          offsets: integers, `[..., receivers + 1]`, that do not decrease. Edges before the first
            or past the last are empty slots.
          senders: integers, `[..., edges]`.
          num_senders: the number of nodes that `senders` refers to.
        """
        senders = edge_list("senders", senders)
        offsets = checked_offsets("offsets", offsets, senders.shape[-1], "senders")
        if offsets.shape[-1] == 0:
            raise ValueError(f"offsets has shape {offsets.shape}; expected [..., receivers + 1].")
        checks.batch({"offsets": (offsets.shape, 1), "senders": (senders.shape, 1)})
        counts = checks.count("num_senders", num_senders), offsets.shape[-1] - 1
        return cls(senders, owners(offsets, senders.shape[-1]) - 1, counts)

    @property
    def senders(self) -> jax.Array:
        """As int32, in the caller's order. An index that did not fit is negative."""
        return self._arrays["senders"]

    @property
    def receivers(self) -> jax.Array:
        """Like `senders`."""
        return self._arrays["receivers"]

    @property
    def num_nodes(self) -> tuple[int, int]:
        """The numbers of senders and of receivers."""
        return self._geometry.num_keys, self._geometry.num_queries

    def __repr__(self) -> str:
        shape = getattr(self.senders, "shape", self.senders)
        return f"Edges(of shape {shape}, num_nodes={self.num_nodes})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _EdgeGeometry]:
        return [
            (jax.tree_util.GetAttrKey(name), self._arrays[name]) for name in _ARRAYS
        ], self._geometry

    @classmethod
    def tree_unflatten(cls, geometry: _EdgeGeometry, children: Any) -> "Edges":
        edges = object.__new__(cls)
        edges._geometry = geometry
        edges._arrays = dict(zip(_ARRAYS, children, strict=True))
        return edges


storing.tell_export(Edges, dataclasses.astuple, lambda counts: _EdgeGeometry(*counts))


def as_pattern(
    name: str,
    edges: Any,
    strict: bool,
    query: jax.Array | None = None,
    keys: Named | None = None,
    pairs: Named | None = None,
) -> Pattern:
    """Checks an `Edges` against the arrays that go with it."""
    if not isinstance(edges, Edges):
        raise ValueError(
            f"{name} is {checks.kind_of(edges)}; expected Edges(senders, receivers, num_nodes)."
        )
    shape = jnp.shape(edges.senders)
    each, (senders, receivers) = shape[-1:], ((count + 1,) for count in edges.num_nodes)
    sealed = [seals.shape_of(len(side) - 1, math.prod(each)) for side in (_BY_QUERY, _BY_KEY)]
    seals.check_leaves(
        f"{name} is an Edges",
        {key: edges._arrays[key] for key in _ARRAYS},
        [each, receivers, each, each, sealed[0], senders, each, each, sealed[1]],
        "build it again from its senders and receivers",
    )
    ends = (keys, None if query is None else ("query", query))
    for given, count, role in zip(ends, edges.num_nodes, ("senders", "receivers"), strict=True):
        if given and given[1].shape[-3] != count:
            raise ValueError(
                f"{name} has shape {shape} and num_nodes={edges.num_nodes}, which is {count} "
                f"{role}, but {given[0]} has shape {given[1].shape}, which is "
                f"{given[1].shape[-3]} tokens."
            )
    if pairs:
        checks.pairs(pairs, shape[-1:], (name, shape))
    return Pattern(edges._arrays, edges._geometry, strict)
