"""Index tables: every query lists the same number of keys."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxknn import reference
from jaxknn._base import checks
from jaxknn._base.types import Arrays, Named, Shape
from jaxknn._neighborhoods import seals, storing, unions
from jaxknn._runtime import sharding
from jaxknn._runtime.geometry import Geometry, Join, Neighborhood, Pattern
from jaxknn._runtime.primitive import Operation

# In the order of the seal's rows, which csrc/ffi/decode_geometry.cc knows too.
_ARRAYS = ("indices", "key_offsets", "key_order", "key_seal")
_LEAVES = (*_ARRAYS, "unions")  # a tiled table's


@dataclasses.dataclass(frozen=True)
class _TableGeometry(Neighborhood):
    num_keys: int
    has_separate_queries = True

    def describe(self) -> str:
        return "table"

    def pair_shape(self, arrays: Arrays) -> Shape:
        return arrays["indices"].shape[-2:]

    def query_axes(self, arrays: Arrays) -> Shape:
        return arrays["indices"].shape[-2:-1]

    def pair_axes(self, arrays: Arrays) -> Shape:
        return self.pair_shape(arrays)

    def transposed(self, arrays: Arrays, strict: bool) -> Arrays:
        # A device that has only some of the queries sorts those.
        if "key_order" in arrays and arrays["key_order"].shape[-1] == math.prod(
            self.pair_shape(arrays)
        ):
            return arrays
        own = {"indices": arrays["indices"]}
        return own | _TRANSPOSE(Pattern(own, self, strict), {})

    def for_kernel(self, arrays: Arrays, strict: bool, by_key: bool) -> Arrays:
        # The unions are of no use to a device that has only some of the queries.
        own = unions.length(self.pair_shape(arrays), self.num_keys)
        arrays = {k: x for k, x in arrays.items() if k != "unions" or x.shape[-1] == own}
        return super().for_kernel(arrays, strict, by_key)

    def joined(self, arrays: Arrays, count: Any, join: Join) -> tuple[Geometry, Arrays]:
        return self, {"indices": join(arrays["indices"], -2)}

    def with_pairs_as_keys(self, arrays: Arrays) -> tuple[Neighborhood, Arrays]:
        filled, count = self.reference(arrays).filled[..., 0], math.prod(self.pair_shape(arrays))
        places = jnp.arange(count + 1, dtype=jnp.int32)
        own = jax.lax.expand_dims(places[:-1].reshape(filled.shape[-2:]), range(filled.ndim - 2))
        indices = jnp.where(filled, own, -1)
        order = sharding.reshape(indices[..., None], -3, -1, (count,))[..., 0]
        return _TableGeometry(count), {
            "indices": indices,
            "key_offsets": places,
            "key_order": order,
        }

    def reference(self, arrays: Arrays) -> reference.TableNeighbors:
        return reference.TableNeighbors(arrays["indices"], self.num_keys)


def _transpose_definition(pattern: Pattern, x: Arrays) -> Arrays:
    offsets, order = reference.TableNeighbors(x["indices"], pattern.geometry.num_keys).by_key()
    return {"key_offsets": offsets, "key_order": order}


_TRANSPOSE = Operation("transpose", _transpose_definition)


def of_indices(indices: jax.Array, num_keys: int, strict: bool = False) -> Pattern:
    return Pattern({"indices": indices}, _TableGeometry(num_keys), strict)


def sort_by_key(indices: jax.Array, num_keys: int) -> tuple[jax.Array, jax.Array]:
    """Each key's range in the stable order of a table's slots by key, and that order."""
    arrays = of_indices(indices, num_keys).transposed().arrays
    return arrays["key_offsets"], arrays["key_order"]


def of_pairs(pattern: Pattern, side: str) -> Pattern:
    """A table with a row for each pair, whose one slot holds the pair's `"keys"` or `"queries"`."""
    neighbors, geometry = pattern.reference(), pattern.geometry
    ends = neighbors.indices if side == "keys" else neighbors.query_of_pairs()
    count = math.prod(pattern.pair_shape())
    is_table = side == "keys" and isinstance(geometry, _TableGeometry)  # then its order holds too
    ends = ends if is_table else jnp.where(neighbors.filled[..., 0], ends, -1)
    arrays = (pattern.arrays if is_table else {}) | {
        "indices": sharding.reshape(ends[..., None], -3, -1, (count,))
    }
    return Pattern(arrays, _TableGeometry(geometry.lengths(pattern.arrays)[side]), pattern.strict)


@functools.partial(jax.jit, static_argnums=1)
def _sort(indices: jax.Array, geometry: _TableGeometry) -> Arrays:
    arrays = geometry.transposed({"indices": indices}, strict=False)
    whole = arrays | {"indices": sharding.unsplit(indices, -2, -1)}
    return arrays | {"key_seal": seals.of(whole, arrays["key_order"].shape[-1])}


@functools.partial(jax.jit, static_argnums=1)
def _tile(arrays: Arrays, num_keys: int) -> Arrays:
    build = functools.partial(unions.build, num_keys=num_keys, sort=sort_by_key)
    return sharding.automatic(build, arrays, by_query=False)


def _checked_indices(name: str, value: Any) -> jax.Array:
    indices = checks.indices(name, value)
    if indices.ndim < 2:
        raise ValueError(f"{name} has shape {indices.shape}; expected [..., queries, slots].")
    for what, count in {
        "queries": indices.shape[-2],
        "slots per query": indices.shape[-1],
        "slots": math.prod(indices.shape[-2:]),
        "tables": math.prod(indices.shape[:-2]),
    }.items():
        checks.within_limit(f"The number of {what} in {name} {indices.shape}", count)
    return indices


@jax.tree_util.register_pytree_with_keys_class
class Table:
    """An index table, together with the order by key that gradients need.

    A plain index array does as well wherever the number of keys is known, but is sorted again in
    each backward pass. Build a `Table` once, inside or outside `jit`, and every layer and step
    reuses it. It is a pytree, so it can be passed to `jit` and mapped with `vmap`. To change
    the indices, build a new one: if a leaf is replaced, whatever needs that order is NaN.

    Args:
      indices: integers, `[..., queries, slots]`. One outside `[0, num_keys)` is an empty slot.
      num_keys: the number of keys that the indices refer to.
    """

    def __init__(self, indices: ArrayLike, num_keys: int) -> None:
        self._geometry = _TableGeometry(checks.count("num_keys", num_keys))
        self._arrays = _sort(_checked_indices("indices", indices), self._geometry)
        storing.tell_flax(Table)

    def tiled(self) -> "Table":
        """The same table, on which `knn_attention` uses a GPU's tensor cores.

        It also holds the keys that each tile of 32 to 128 consecutive queries sees, and the
        reverse, in up to 40 bytes a slot. That pays where such queries share keys, as those of a
        cloud in Morton order do, and the table is used many times. It is right for any indices, and
        may be built inside or outside `jit`.
        """
        if "unions" in self._arrays:
            return self
        arrays = _unpack("This", self, None, strict=False).arrays
        own = _tile({name: arrays[name] for name in ("indices", "key_order")}, self.num_keys)
        return Table.tree_unflatten(self._geometry, [(arrays | own)[name] for name in _LEAVES])

    def _arguments(self) -> dict[str, Any]:
        return {"indices": self.indices, "num_keys": self.num_keys}

    def _rebuilt_like(self, **arguments: Any) -> "Table":
        return Table(**arguments).tiled() if "unions" in self._arrays else Table(**arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        if "unions" not in self._arrays:
            return Table, tuple(self._arguments().values())
        plain = Table.tree_unflatten(self._geometry, [self._arrays[name] for name in _ARRAYS])
        return operator.methodcaller("tiled"), (plain,)

    @property
    def indices(self) -> jax.Array:
        """The indices as int32. One that did not fit is negative."""
        return self._arrays["indices"]

    @property
    def num_keys(self) -> int:
        return self._geometry.num_keys

    def __repr__(self) -> str:
        shape = getattr(self.indices, "shape", self.indices)
        tiled = ".tiled()" * ("unions" in self._arrays)
        return f"Table(indices of shape {shape}, num_keys={self.num_keys}){tiled}"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _TableGeometry]:
        names = [name for name in _LEAVES if name in self._arrays]
        children = [(jax.tree_util.GetAttrKey(name), self._arrays[name]) for name in names]
        return children, self._geometry

    @classmethod
    def tree_unflatten(cls, geometry: _TableGeometry, children: Any) -> "Table":
        table = object.__new__(cls)
        table._geometry = geometry
        table._arrays = dict(zip(_LEAVES, children, strict=False))
        return table


storing.tell_export(Table, dataclasses.astuple, lambda counts: _TableGeometry(*counts))


def _unpack(name: str, table: Any, keys: Named | None, strict: bool) -> Pattern:
    """Checks a `Table` or an index array against the array, if any, that it indexes."""
    if not isinstance(table, Table):
        arrays = {"indices": _checked_indices(name, table)}
        if keys is None:
            raise ValueError(
                f"{name} must be a Table, because padding cannot be told from an index without "
                f"the number of keys; got {checks.kind_of(table)}. Pass Table(indices, num_keys)."
            )
        return Pattern(arrays, _TableGeometry(keys[1].shape[-3]), strict)

    leaves = {key: table._arrays[key] for key in _LEAVES if key in table._arrays}
    shape = jnp.shape(table.indices)
    pairs = math.prod(shape[-2:])
    orders = [(table.num_keys + 1,), (pairs,), seals.shape_of(3, pairs)]
    if "unions" in leaves and len(shape) > 1:
        orders.append((unions.length(shape, table.num_keys),))
    seals.check_leaves(f"{name} is a Table", leaves, orders, "build it again from its indices")
    if keys is not None and keys[1].shape[-3] != table.num_keys:
        raise ValueError(
            f"{name} is a Table of shape {shape} with num_keys={table.num_keys}, but {keys[0]} has "
            f"shape {keys[1].shape}, which is {keys[1].shape[-3]} tokens."
        )
    return Pattern(table._arrays, table._geometry, strict)


def as_pattern(
    name: str,
    table: Any,
    strict: bool,
    query: jax.Array | None = None,
    keys: Named | None = None,
    pairs: Named | None = None,
) -> Pattern:
    """Checks a `Table` or an index array against the arrays that go with it."""
    pattern = _unpack(name, table, keys, strict)
    shape = pattern.arrays["indices"].shape
    if query is not None and shape[-2] != query.shape[-3]:
        rule = (
            f"their numbers of queries, {query.shape[-3]} and {shape[-2]}, must be equal. The "
            "layouts are [..., queries, heads, dim] and [..., queries, slots]."
        )
        raise checks.mismatch(("query", query.shape), (name, shape), rule)
    if pairs is not None:
        checks.pairs(pairs, shape[-2:], (name, shape))
    return pattern
