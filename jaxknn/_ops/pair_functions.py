"""Any function of a pair, reduced over each query's slots, in chunks of pairs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn import reference
from jaxknn._base.types import real_dtype
from jaxknn._ops import accumulators, chunks
from jaxknn._ops.accumulators import ROWS, SHARED, Role
from jaxknn._runtime import sharding
from jaxknn._runtime.geometry import Pattern
from jaxknn.reference import pooling

_WIDEST_ROW = 1024  # slots; a chunk holds whole rows
KEYS, _QUERIES = 0, 1  # the first two operands of each map


@dataclasses.dataclass(frozen=True)
class Rows:
    """A neighborhood as rows of equally many slots: one for each query, or one for each pair."""

    keys: jax.Array  # [..., rows, slots], with -1 in empty slots
    queries: jax.Array  # [..., rows]
    num_keys: Any
    num_queries: Any
    are_queries: bool

    @classmethod
    def of(cls, pattern: Pattern) -> "Rows":
        whole = {name: sharding.unsplit(x, *range(x.ndim)) for name, x in pattern.arrays.items()}
        neighbors, counts = pattern.geometry.reference(whole), pattern.geometry.lengths(whole)
        filled, slots = neighbors.filled[..., 0], counts["slots"]
        keys, queries = jnp.where(filled, neighbors.indices, -1), neighbors.query_of_pairs()
        are_queries = pattern.geometry.pair_axis == -3 and chunks.known_size([slots]) <= _WIDEST_ROW
        if not are_queries:
            shape = *keys.shape[:-2], counts["pairs"], 1
            keys, queries = keys.reshape(shape), jnp.where(filled, queries, -1).reshape(shape)
        return cls(keys, queries[..., 0], counts["keys"], counts["queries"], are_queries)

    @property
    def query_role(self) -> Role:
        return ROWS if self.are_queries else _QUERIES

    def from_pairs(self, x: jax.Array) -> jax.Array:
        """From the primitives' two axes of pairs, which follow the batch."""
        rank = self.keys.ndim - 2
        x = sharding.unsplit(x, *range(x.ndim))
        return x.reshape(*x.shape[:rank], *self.keys.shape[rank:], *x.shape[rank + 2 :])

    def run(
        self,
        function: Callable[..., list[jax.Array]],
        operands: Sequence[tuple[Role, jax.Array]],
        results: Sequence[tuple[Role, tuple[Any, ...], Any]],
        pair_bytes: int,
        **options: Any,
    ) -> list[jax.Array]:
        """`function(numbers, keys, *parts)` gets a chunk. Results have a role, shape and dtype."""

        def on_chunk(numbers: jax.Array, keys: jax.Array, _: Any, *parts: jax.Array) -> Any:
            return function(numbers, jnp.where(numbers[:, None] >= 0, keys, -1), *parts)

        roles, arrays = zip((ROWS, self.keys), (ROWS, self.queries), *operands, strict=True)
        rank, source = self.keys.ndim - 2, jax.typeof(self.keys)
        batch = jnp.broadcast_shapes(*(x.shape[:rank] for x in arrays))
        types = tuple(
            (role, accumulators.like(source, (*batch, *shape), dtype))
            for role, shape, dtype in results
        )
        row_bytes = max(pair_bytes * chunks.known_size(self.keys.shape[-1:]), 1)
        return chunks.Map(on_chunk, roles, types, row_bytes, rank, **options)(*arrays)


@dataclasses.dataclass(frozen=True)
class Problem:
    """`function(shared, *one pair's leaves)` gives leaves of the types `results`."""

    function: Callable[..., list[jax.Array]]
    results: list[Any]  # a softmax's logit comes first
    pair_bytes: int
    reduce: str
    rows: Rows
    shared: list[jax.Array]
    queries: list[jax.Array]
    keys: list[jax.Array]
    pairs: list[jax.Array]  # as `rows` has them
    stand_ins: Sequence[jax.Array] = ()  # one pair's leaves, which empty slots get

    def _with_stand_ins(self) -> "Problem":
        """An empty slot's cotangent is 0, but times an infinite derivative that would be NaN. So it
        gets the arguments of a filled slot. If there is none, the parameters get no gradient."""
        rows = self.rows
        filled = jax.lax.optimization_barrier(rows.keys) >= 0  # or XLA folds constants for seconds
        row, slot = jnp.unravel_index(jnp.argmax(filled), filled.shape)
        query, key = rows.queries[row], rows.keys[row, slot]
        leaves = [x[query] for x in self.queries] + [x[key] for x in self.keys]
        leaves = jax.lax.stop_gradient(leaves + [x[row, slot] for x in self.pairs])
        exists = key >= 0
        # Under `shard_map` the parameters' gradients add up over devices, so any device's serves.
        if axes := tuple(sorted(jax.typeof(exists).manual_axis_type.varying, key=str)):
            found, leaves = jax.lax.all_gather((exists, leaves), axes)
            leaves, exists = [x[jnp.argmax(found)] for x in leaves], jax.lax.psum(exists, axes) > 0
        shared = [
            jnp.where(exists, x, jax.lax.stop_gradient(x))
            if jnp.issubdtype(x.dtype, jnp.inexact)
            else x
            for x in self.shared
        ]
        return dataclasses.replace(self, shared=shared, stand_ins=leaves)

    @property
    def _messages(self) -> list[Any]:
        return self.results[self.reduce == "softmax" :]

    def _evaluate(self, keys: jax.Array, parts: Sequence[jax.Array]) -> list[jax.Array]:
        def for_each_slot(x: jax.Array) -> jax.Array:
            """The gradient sums over the slots, in float32 at least."""
            wide = x.astype(real_dtype(x.dtype)) if jnp.issubdtype(x.dtype, jnp.floating) else x
            return jnp.broadcast_to(wide[:, None], keys.shape + x.shape[1:]).astype(x.dtype)

        def safe(x: jax.Array, stand_in: jax.Array) -> jax.Array:
            x = x.reshape(keys.size, *stand_in.shape)
            return jnp.where(_spread(keys.ravel() >= 0, x), x, stand_in[None])

        given = iter(parts)
        shared, stand_ins, queries = (
            [next(given) for _ in x] for x in (self.shared, self.stand_ins, self.queries)
        )
        pairs = map(safe, [*map(for_each_slot, queries), *given], stand_ins)
        found = jax.vmap(lambda *x: self.function(shared, *x), axis_size=keys.size)(*pairs)
        return [x.reshape(keys.shape + x.shape[1:]) for x in found]

    def _run(
        self,
        finish: Callable[..., list[jax.Array]],
        results: Sequence[Any],
        further: Sequence[jax.Array] = (),
        takes_maxima: bool = False,
    ) -> list[jax.Array]:
        """`finish(numbers, keys, the function's results, *rows of further)` gives a chunk's."""
        rows = self.rows
        groups: list[tuple[Role, Sequence[jax.Array]]] = [
            (rows.query_role, further),
            (SHARED, [*self.shared, *self.stand_ins]),
            (rows.query_role, self.queries),
            (KEYS, self.keys),
            (ROWS, self.pairs),
        ]

        def function(numbers: jax.Array, keys: jax.Array, *parts: jax.Array) -> list[jax.Array]:
            return finish(
                numbers, keys, self._evaluate(keys, parts[len(further) :]), *parts[: len(further)]
            )

        types = [(rows.query_role, (rows.num_queries, *shape), dtype) for shape, dtype in results]
        operands = [(role, x) for role, arrays in groups for x in arrays]
        return rows.run(function, operands, types, self.pair_bytes, takes_maxima=takes_maxima)

    def _reduce_rows(self, _: Any, keys: jax.Array, found: list[jax.Array]) -> list[jax.Array]:
        return pooling.reduce_messages(
            reference.TableNeighbors(keys, self.rows.num_keys), found, self.reduce
        )

    def _maxima(self, count: int) -> list[jax.Array]:
        """For each of the first results, each query's largest and then the row that has it."""

        def signed(_: Any, __: Any, found: list[jax.Array]) -> list[jax.Array]:
            rows = [
                pooling.SIGNS.get(self.reduce, 1) * x[:, 0].astype(real_dtype(x.dtype))
                for x in found[:count]
            ]
            return [jnp.where(jnp.isnan(x), jnp.inf, x) for x in rows]

        names = "shared", "queries", "keys", "pairs"
        fixed = dataclasses.replace(
            self, **{k: jax.lax.stop_gradient(getattr(self, k)) for k in names}
        )
        types = [
            (x.shape, dtype)
            for x in self.results[:count]
            for dtype in (real_dtype(x.dtype), jnp.int32)
        ]
        return fixed._run(signed, types, takes_maxima=True)

    def _terms(
        self, numbers: jax.Array, keys: jax.Array, found: list[jax.Array], *known: jax.Array
    ) -> list[jax.Array]:
        """What each pair adds to its query's results, and last to their divisor."""
        found = [x[:, 0].astype(real_dtype(x.dtype)) for x in found]
        filled = keys[:, 0] >= 0
        if self.reduce == "softmax":
            logit, *found = found
            filled = _spread(filled, logit) & (logit != -jnp.inf)
            weights = jnp.where(
                filled, jnp.exp(jnp.where(filled, logit, 0) - jnp.where(filled, known[0], 0)), 0
            )
            terms = [_spread(weights, x) * jnp.where(_spread(filled, x), x, 0) for x in found]
            return [*(y.astype(x.dtype) for x, y in zip(found, terms, strict=True)), weights]
        counts = [_spread(filled, x) for x in found]
        for i, first in enumerate(known):
            counts[i] &= (first == _spread(numbers, first)) | jnp.isnan(found[i])
        terms = [jnp.where(count, x, 0) for count, x in zip(counts, found, strict=True)]
        return terms + [filled.astype(jnp.float32)] * (self.reduce == "mean")

    def _over_pairs(self) -> list[jax.Array]:
        """A query's pairs may lie in many chunks, so a first pass finds any maxima."""
        types = [(x.shape, real_dtype(x.dtype)) for x in self._messages]
        known = self._maxima(len(types))[1::2] if self.reduce in pooling.SIGNS else []
        if self.reduce == "softmax":
            known = self._maxima(1)[:1]
            types.append((self.results[0].shape, known[0].dtype))
        elif self.reduce == "mean":
            types.append(((), jnp.float32))
        sums = self._run(self._terms, types, known)
        if len(sums) > len(self._messages):
            divisor = jnp.where(sums[-1] == 0, 1, sums[-1])
            sums = [x / _spread(divisor, x).astype(x.dtype) for x in sums[:-1]]
        return [y.astype(x.dtype) for x, y in zip(self._messages, sums, strict=True)]

    def solve(self, at_once: bool) -> list[jax.Array]:
        rows = self.rows
        if 0 in (rows.keys.size, rows.num_keys, rows.num_queries):
            return [jnp.zeros((rows.num_queries, *x.shape), x.dtype) for x in self._messages]
        safe = self._with_stand_ins()
        if at_once:
            return safe._at_once()
        if not rows.are_queries:
            return safe._over_pairs()
        return safe._run(safe._reduce_rows, [(x.shape, x.dtype) for x in self._messages])

    def _at_once(self) -> list[jax.Array]:
        rows = self.rows
        queries = [accumulators.take(x, rows.queries, 0) for x in self.queries]
        keys = [accumulators.take(x, rows.keys, 0) for x in self.keys]
        found = self._evaluate(
            rows.keys, [*self.shared, *self.stand_ins, *queries, *keys, *self.pairs]
        )
        if rows.are_queries:
            return self._reduce_rows(None, rows.keys, found)
        edges = reference.EdgeNeighbors(
            rows.keys[:, 0], rows.queries, rows.num_keys, rows.num_queries
        )
        return pooling.reduce_messages(edges, [x.swapaxes(0, 1) for x in found], self.reduce)


def _spread(prefix: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(prefix.reshape(prefix.shape + (1,) * (x.ndim - prefix.ndim)), x.shape)
