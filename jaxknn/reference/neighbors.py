"""What the reference offers for each kind of neighborhood."""

from typing import Protocol

import jax
import jax.numpy as jnp


def softmax(logits: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Weights and log-sum-exp. A logit of `-inf` is absent, from gradients of any order too."""
    present = logits != -jnp.inf
    row_max = jax.lax.stop_gradient(jnp.max(logits, axis, keepdims=True, initial=-jnp.inf))
    empty = ~jnp.any(present, axis, keepdims=True)
    row_max = jnp.where(empty, 0, row_max)  # checkify would report -inf - -inf, even unused
    terms = jnp.where(present, jnp.exp(jnp.where(present, logits - row_max, 0)), 0)
    row_sum = jnp.where(empty, 1, jnp.sum(terms, axis, keepdims=True))
    logsumexp = jnp.where(empty, -jnp.inf, row_max + jnp.log(row_sum))
    return jnp.where(present, terms / row_sum, 0), jnp.squeeze(logsumexp, axis)


class Neighbors(Protocol):
    def scores(self, query: jax.Array, key: jax.Array) -> jax.Array: ...

    def softmax(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Weights and log-sum-exp."""

    def aggregate(self, weights: jax.Array, value: jax.Array) -> jax.Array: ...

    def aggregate_to_keys(self, weights: jax.Array, rows: jax.Array, key_heads: int) -> jax.Array:
        """The transpose of `aggregate` in its values."""

    def to_pairs(self, rows: jax.Array) -> jax.Array:
        """A number for each (query, head), made to broadcast against per-pair arrays."""

    def attention(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        scale: jax.Array,
        bias: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Output and log-sum-exp. All have equally many batch axes; `scale` has only those."""
