"""The reference for index tables. It forms the gathered rows, `[queries, slots, heads, dim]`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn.reference.hooks import Hooks, advanced
from jaxknn.reference.rows import Softmax, softmax


def _widen(x: jax.Array) -> jax.Array:
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def with_rank(x: jax.Array, rank: int) -> jax.Array:
    return jax.lax.expand_dims(x, range(rank - x.ndim))


def lowest(dtype: Any) -> Any:
    return -jnp.inf if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).min


def times(a: jax.Array, b: jax.Array) -> jax.Array:
    return with_rank(a, b.ndim) * with_rank(b, a.ndim)


def keep(mask: jax.Array, x: jax.Array, otherwise: Any = 0) -> jax.Array:
    return jnp.where(with_rank(mask, x.ndim), with_rank(x, mask.ndim), otherwise)


def own_rows(side: str, x: Mapping[str, jax.Array]) -> jax.Array | None:
    """The array, if any, that is the pairs' `"key"` or `"value"`."""
    return x.get(f"pair_{side}", x.get("pair_both"))


def pair_rows(side: str, x: Mapping[str, jax.Array], seen: jax.Array, heads: int) -> Any:
    """What each pair adds to its `"key"` or `"value"`: an array, features times a kernel, or 0."""
    if f"{side}_kernel" in x:
        features = keep(seen.any(-2), x[f"{side}_features"])
        rows = jnp.einsum(
            "...qsf,...fhd->...qshd", features, x[f"{side}_kernel"], precision="highest"
        )
    elif (given := own_rows(side, x)) is not None:
        rows = _widen(given)
    else:
        return 0
    return keep(seen, jnp.repeat(rows, heads // rows.shape[-2], axis=-2))


@dataclasses.dataclass
class TableNeighbors:
    """Every neighborhood is spelled out as one of these."""

    indices: jax.Array
    num_keys: int

    @property
    def filled(self) -> jax.Array:
        """`[..., queries, slots, 1]`."""
        return ((self.indices >= 0) & (self.indices < self.num_keys))[..., None]

    @property
    def _flat_keys(self) -> jax.Array:
        """`[..., queries * slots]`, with `num_keys` in empty slots."""
        *batch, queries, slots = self.indices.shape
        keys = jnp.where(self.filled[..., 0], self.indices, self.num_keys)
        return keys.reshape(*batch, queries * slots)

    # Four moves between rows of tokens and rows of pairs, `[..., queries, slots, heads, dim]`.

    def from_keys(self, rows: jax.Array, heads: int) -> jax.Array:
        """With zeros in empty slots."""
        rows = jnp.repeat(_widen(rows), heads // rows.shape[-2], axis=-2)
        rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 3) + [(0, 1), (0, 0), (0, 0)])
        keys = self._flat_keys[..., None, None]
        found = jnp.take_along_axis(with_rank(rows, keys.ndim), with_rank(keys, rows.ndim), -3)
        return found.reshape(*found.shape[:-3], *self.indices.shape[-2:], *found.shape[-2:])

    def to_keys(self, terms: jax.Array, key_heads: int) -> jax.Array:
        *batch, _, _, heads, dim = terms.shape
        keys = jnp.zeros_like(terms, shape=(*batch, self.num_keys, key_heads, dim))
        return jax.vjp(lambda keys: self.from_keys(keys, heads), keys)[1](terms)[0]

    def from_queries(self, rows: jax.Array) -> jax.Array:
        return _widen(rows)[..., None, :, :]

    def to_queries(self, terms: jax.Array) -> jax.Array:
        return terms.sum(-3)

    def to_pairs(self, rows: jax.Array) -> jax.Array:
        """A number for each (query, head), made to broadcast against per-pair arrays."""
        return self.from_queries(rows[..., None])[..., 0]

    def owners(self, rows: jax.Array) -> jax.Array:
        """The same in any dtype, for rows with the neighborhood's batch axes or more."""
        return rows[..., None, :]

    def query_of_pairs(self) -> jax.Array:
        """It broadcasts against the indices."""
        shape = *[1] * (self.indices.ndim - 2), self.indices.shape[-2], 1
        return jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 2)

    def row_max(self, numbers: jax.Array) -> jax.Array:
        """The largest of each query's per-pair numbers, `[..., queries, heads]`."""
        return numbers.max(-2, initial=lowest(numbers.dtype))

    def slots(self, rank: int) -> jax.Array:
        """Each slot's number, made to broadcast against per-pair arrays of that rank."""
        shape = *[1] * (rank - 2), self.indices.shape[-1], 1
        return jax.lax.broadcasted_iota(jnp.int32, shape, rank - 2)

    def slot_seeds(self, seeds: jax.Array) -> jax.Array:
        """Dropout's seed for each pair and head, from those of the rows."""
        return advanced(self.owners(seeds), self.slots(seeds.ndim + 1))

    def scores(self, query: jax.Array, key: jax.Array) -> jax.Array:
        products = times(self.from_queries(query), self.from_keys(key, query.shape[-2]))
        return keep(self.filled, products.sum(-1))

    def softmax(self, logits: jax.Array) -> Softmax:
        return softmax(keep(self.filled, logits, -jnp.inf), axis=-2)

    def _weigh(self, weights: jax.Array, rows: jax.Array) -> jax.Array:
        weights = keep(self.filled, _widen(weights))[..., None]
        counts = with_rank(weights != 0, rows.ndim) | with_rank(jnp.isfinite(rows), weights.ndim)
        return times(weights, keep(counts, rows))

    def aggregate(self, weights: jax.Array, value: jax.Array) -> jax.Array:
        terms = self._weigh(weights, self.from_keys(value, weights.shape[-1]))
        return self.to_queries(terms).astype(value.dtype)

    def aggregate_to_keys(self, weights: jax.Array, rows: jax.Array, key_heads: int) -> jax.Array:
        """The transpose of `aggregate` in its values."""
        terms = self._weigh(weights, self.from_queries(rows))
        return self.to_keys(terms, key_heads).astype(rows.dtype)

    def attention(
        self,
        hooks: Hooks,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        scale: jax.Array,
        bias: jax.Array | None = None,
        dropout_seeds: jax.Array | None = None,
        **pairs: jax.Array,
    ) -> tuple[jax.Array, Softmax]:
        """The output and its softmax. All have equally many batch axes; `scale` has only those.

        `pairs` are the arrays of pair keys, pair values and an additive score: see `pair_rows`.
        """
        heads = query.shape[-2]
        seen = (self.filled if bias is None else self.filled & (bias != -jnp.inf))[..., None]
        queries = keep(seen, self.from_queries(query))
        keys, values = (keep(seen, self.from_keys(x, heads)) for x in (key, value))
        keys, values = (
            rows + pair_rows(side, pairs, seen, heads)
            for side, rows in (("key", keys), ("value", values))
        )
        scores = hooks.scores(queries, keys, pairs.get("vector"))
        logits = hooks.logits(scores, scale[..., None, None, None], bias)
        found = self.softmax(logits)
        weights = found.weights
        if dropout_seeds is not None:
            weights *= hooks.dropout(self.slot_seeds(dropout_seeds), weights.dtype)
        return self.to_queries(weights[..., None] * values).astype(value.dtype), found

    def by_key(self) -> tuple[jax.Array, jax.Array]:
        """Each key's range in the stable order of the flattened slots by key, and that order."""
        keys = self._flat_keys
        bounds = jnp.arange(self.num_keys + 1, dtype=jnp.int32)
        search = jnp.vectorize(lambda row: jnp.searchsorted(row, bounds), signature="(n)->(m)")
        return search(jnp.sort(keys)), jnp.argsort(keys, stable=True)
