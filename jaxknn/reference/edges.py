"""The reference for edge lists. Per-pair arrays are `[..., 1, edges, heads]`: one long row."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxknn.reference.rows import Softmax
from jaxknn.reference.table import TableNeighbors, keep, times

Step = Callable[[jax.Array], jax.Array]


class EdgeNeighbors(TableNeighbors):
    def __init__(
        self, senders: jax.Array, receivers: jax.Array, num_senders: int, num_receivers: int
    ) -> None:
        filled = (
            (senders >= 0)
            & (senders < num_senders)
            & (receivers >= 0)
            & (receivers < num_receivers)
        )
        super().__init__(jnp.where(filled, senders, -1)[..., None, :], num_senders)
        self._receivers = TableNeighbors(
            jnp.where(filled, receivers, -1)[..., None, :], num_receivers
        )

    def from_queries(self, rows: jax.Array) -> jax.Array:
        return self._receivers.from_keys(rows, rows.shape[-2])

    def to_queries(self, terms: jax.Array) -> jax.Array:
        return self._receivers.to_keys(terms, terms.shape[-2])

    def owners(self, rows: jax.Array) -> jax.Array:
        receivers = times(
            self._receivers.indices[..., 0, :, None], jnp.ones((1,) * rows.ndim, jnp.int32)
        )
        rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 2) + [(0, 1), (0, 0)])
        return jnp.take_along_axis(rows, receivers, -2)[..., None, :, :]

    def query_of_pairs(self) -> jax.Array:
        return self._receivers.indices

    def row_max(self, numbers: jax.Array) -> jax.Array:
        count = self._receivers.num_keys

        def largest(receivers: jax.Array, numbers: jax.Array) -> jax.Array:
            return jax.ops.segment_max(numbers, receivers, count)

        receivers = times(
            self._receivers.indices[..., 0, :, None], jnp.ones((1,) * (numbers.ndim - 1), jnp.int32)
        )
        return jnp.vectorize(largest, signature="(e),(e,h)->(q,h)")(
            receivers[..., 0], numbers[..., 0, :, :]
        )

    def softmax(self, logits: jax.Array) -> Softmax:
        def row_sum(terms: jax.Array) -> jax.Array:
            return self.to_queries(terms[..., None])[..., 0]

        return self.softmax_by(logits, self.row_max, row_sum, self.to_pairs)

    def softmax_by(self, logits: jax.Array, max_of: Step, sum_of: Step, to_pairs: Step) -> Softmax:
        """The softmax from its three exchanges between edges and queries. Any maximum will do
        that is -inf for a query with no edges, and else near its largest logit."""
        logits = keep(self.filled, logits, -jnp.inf)
        present = logits != -jnp.inf
        row_max = max_of(jax.lax.stop_gradient(logits))
        empty = row_max == -jnp.inf
        row_max = jnp.where(empty, 0, row_max)
        terms = jnp.where(present, jnp.exp(jnp.where(present, logits - to_pairs(row_max), 0)), 0)
        row_sum = jnp.where(empty, 1, sum_of(terms))
        weights = terms / jnp.where(present, to_pairs(row_sum), 1)
        return Softmax.of(weights, row_max, row_sum, empty)
