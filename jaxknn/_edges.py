"""Edge lists: every query has its own number of keys."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxknn import _checks, _table, reference
from jaxknn._geometry import Pattern
from jaxknn._operands import Arrays, Named, Shape, with_equal_rank

_ARRAYS = (
    "senders",
    "receivers",
    "query_offsets",
    "query_order",
    "sorted_senders",
    "key_offsets",
    "key_order",
    "sorted_receivers",
)


@dataclasses.dataclass(frozen=True)
class _EdgeGeometry:
    num_keys: int
    num_queries: int
    has_long_rows = True
    has_patches = False
    has_separate_queries = False

    def describe(self) -> str:
        return "edges"

    def own_arrays(self, operands: Arrays) -> Arrays:
        return {name: operands[name] for name in _ARRAYS if name in operands}

    def pair_shape(self, arrays: Arrays) -> Shape:
        return 1, *self.pair_axes(arrays)

    def query_axes(self, arrays: Arrays) -> Shape:
        return (self.num_queries,)

    def pair_axes(self, arrays: Arrays) -> Shape:
        return arrays["receivers"].shape[-1:]

    def transposed(self, arrays: Arrays, strict: bool) -> Arrays:
        return arrays

    def reference(self, arrays: Arrays) -> reference.EdgeNeighbors:
        return reference.EdgeNeighbors(
            arrays["senders"], arrays["receivers"], self.num_keys, self.num_queries
        )


def are_filled(senders: jax.Array, receivers: jax.Array, num_nodes: tuple[int, int]) -> jax.Array:
    return (senders >= 0) & (senders < num_nodes[0]) & (receivers >= 0) & (receivers < num_nodes[1])


@functools.partial(jax.jit, static_argnums=2)
def _sort(senders: jax.Array, receivers: jax.Array, geometry: _EdgeGeometry) -> Arrays:
    ends = with_equal_rank({"senders": senders, "receivers": receivers})
    senders, receivers = jnp.broadcast_arrays(ends["senders"], ends["receivers"])
    filled = are_filled(senders, receivers, (geometry.num_keys, geometry.num_queries))

    def by(own: jax.Array, count: int, others: jax.Array) -> tuple[jax.Array, ...]:
        offsets, order = _table.sort_by_key(jnp.where(filled, own, -1)[..., None], count)
        return offsets, order, jnp.take_along_axis(others, order, -1, mode="promise_in_bounds")

    sorts = (
        *by(receivers, geometry.num_queries, senders),
        *by(senders, geometry.num_keys, receivers),
    )
    return dict(zip(_ARRAYS, (senders, receivers, *sorts), strict=True))


def edge_list(name: str, value: Any) -> jax.Array:
    ends = _checks.indices(name, value)
    if ends.ndim == 0:
        raise ValueError(f"{name} has shape (); expected [..., edges].")
    _checks.within_limit(f"The number of edges in {name} {ends.shape}", ends.shape[-1])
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

    return jnp.vectorize(one, signature="(n)->(m)")(ends)


def checked_offsets(name: str, value: Any, count: int, what: str) -> jax.Array:
    """Running totals into `count` items. Traced ones cannot be checked, and are clipped."""
    given = _checks.array(name, value)
    offsets = _checks.indices(name, given)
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
        self._geometry = _EdgeGeometry(*(_checks.count("num_nodes", count) for count in counts))
        ends = {
            "senders": edge_list("senders", senders),
            "receivers": edge_list("receivers", receivers),
        }
        first, second = ((name, x.shape) for name, x in ends.items())
        if first[1][-1] != second[1][-1]:
            raise _checks.mismatch(first, second, "their numbers of edges must be equal.")
        _checks.batch({name: (x.shape, 1) for name, x in ends.items()})
        self._arrays = _sort(*ends.values(), self._geometry)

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
        _checks.batch({"offsets": (offsets.shape, 1), "senders": (senders.shape, 1)})
        counts = _checks.count("num_senders", num_senders), offsets.shape[-1] - 1
        return cls(senders, owners(offsets, senders.shape[-1]) - 1, counts)

    @property
    def senders(self) -> jax.Array:
        """As int32, in the caller's order. An index that did not fit is negative."""
        return self._arrays["senders"]

    @property
    def receivers(self) -> jax.Array:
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


jax.export.register_pytree_node_serialization(
    Edges,
    serialized_name="jaxknn.Edges",
    serialize_auxdata=lambda geometry: f"{geometry.num_keys} {geometry.num_queries}".encode(),
    deserialize_auxdata=lambda data: _EdgeGeometry(*map(int, data.split())),
)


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
            f"{name} is a {type(edges).__name__}; expected Edges(senders, receivers, num_nodes)."
        )
    shape = edges.senders.shape
    senders, receivers = ((*shape[:-1], count + 1) for count in edges.num_nodes)
    found = [edges._arrays[key].shape for key in _ARRAYS]
    if not shape or found != [shape, shape, receivers, shape, shape, senders, shape, shape]:
        raise ValueError(
            f"{name} is an Edges whose arrays, of shapes {found}, no longer belong together. Only "
            "its batch axes can be sliced or mapped; for anything else, build a new one."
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
        _checks.pairs(pairs, shape[-1:], (name, shape))
    return Pattern(edges._arrays, edges._geometry, strict)


def batch_shapes(name: str, pattern: Pattern) -> dict[str, tuple[Shape, int]]:
    return {name: (pattern.arrays["senders"].shape, 1)}
