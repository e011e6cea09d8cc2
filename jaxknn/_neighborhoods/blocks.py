"""Blocks of queries that list blocks of keys, with a list for each key head."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn import reference
from jaxknn._base import checks
from jaxknn._base.types import Arrays, Shape
from jaxknn._neighborhoods import tables
from jaxknn._runtime.geometry import Geometry, Join, Neighborhood

# Of tokens times key heads, and of queries or a key block times slots: as in
# csrc/ffi/decode_geometry.cc.
MOST = checks.MAX_AXIS - 1


@dataclasses.dataclass(frozen=True)
class BlockGeometry(Neighborhood):
    """Its arrays are `block_indices`, and if causal `last_keys`: see csrc/geometry/blocks.h."""

    num_queries: int
    num_keys: int
    block_size: tuple[int, int]
    runs: int = 1
    varies_by_head = True

    def describe(self) -> str:
        return f"blocks {self.block_size[0]} {self.block_size[1]} {self.runs}"

    def last_keys(self, offset: jax.Array) -> jax.Array:
        """The last key that the first query of each block sees, from that of query 0."""
        size, offsets = self.block_size[0], jnp.clip(offset, -self.num_queries, self.num_keys)
        firsts = jnp.arange(-(-self.num_queries // size), dtype=jnp.int32) * size
        return offsets[..., None] + jax.lax.expand_dims(firsts, range(offset.ndim))

    def pair_shape(self, arrays: Arrays) -> Shape:
        return self.num_queries, arrays["block_indices"].shape[-1] * self.block_size[1]

    def query_axes(self, arrays: Arrays) -> Shape:
        return (self.num_queries,)

    def pair_axes(self, arrays: Arrays) -> Shape:
        return self.pair_shape(arrays)

    def lengths(self, operands: Arrays) -> dict[str, Any]:
        return super().lengths(operands) | {
            "pairs": math.prod(operands["block_indices"].shape[-3:])
        }

    def joined(self, arrays: Arrays, count: Any, join: Join) -> tuple[Geometry, Arrays] | None:
        queries = count * self.num_queries
        sizes = [queries * n for n in arrays["block_indices"].shape[-2:]]
        if any(jax.export.is_symbolic_dim(n) or n > MOST for n in (count, *sizes)):
            return None
        axes = {"block_indices": -3, "last_keys": -1}
        return dataclasses.replace(self, num_queries=queries, runs=count * self.runs), {
            name: join(arrays[name], axis) for name, axis in axes.items() if name in arrays
        }

    def for_kernel(self, arrays: Arrays, strict: bool, by_key: bool) -> Arrays:
        """The order depends on the key heads, so each device sorts its own."""
        if not by_key:
            return arrays
        indices, count = arrays["block_indices"], -(-self.num_keys // self.block_size[1])
        *batch, blocks, heads, slots = indices.shape
        head = jax.lax.broadcasted_iota(jnp.int32, indices.shape, indices.ndim - 2)
        keys = jnp.where((indices >= 0) & (indices < count), indices * heads + head, -1)
        found = tables.sort_by_key(keys.reshape(*batch, blocks * heads, slots), count * heads)
        return arrays | dict(zip(("key_offsets", "key_order"), found, strict=True))

    def reference(self, arrays: Arrays) -> reference.TableNeighbors:
        given = arrays["block_indices"], arrays.get("last_keys"), self.num_queries, self.num_keys
        table = reference.blocks.token_table(*given, self.block_size, self.runs)
        return reference.TableNeighbors(table, self.num_keys)
