"""The softmax of every neighborhood."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Softmax(NamedTuple):
    weights: jax.Array
    logsumexp: jax.Array
    lse_lo: jax.Array  # what rounding took from the log-sum-exp, with no derivative

    @classmethod
    def of(
        cls, weights: jax.Array, row_max: jax.Array, row_sum: jax.Array, empty: jax.Array
    ) -> "Softmax":
        """An empty row comes with a maximum of 0 and a sum of 1."""
        log = jnp.log(row_sum)
        lse_lo = jax.lax.stop_gradient(row_max - (row_max + log) + log)
        return cls(weights, jnp.where(empty, -jnp.inf, row_max + log), lse_lo)


def softmax(logits: jax.Array, axis: int) -> Softmax:
    """A logit of `-inf` is absent, from gradients of any order too."""
    present = logits != -jnp.inf
    row_max = jax.lax.stop_gradient(jnp.max(logits, axis, keepdims=True, initial=-jnp.inf))
    empty = ~jnp.any(present, axis, keepdims=True)
    row_max = jnp.where(empty, 0, row_max)  # checkify would report -inf - -inf, even unused
    terms = jnp.where(present, jnp.exp(jnp.where(present, logits - row_max, 0)), 0)
    row_sum = jnp.where(empty, 1, jnp.sum(terms, axis, keepdims=True))
    rows = (jnp.squeeze(x, axis) for x in (row_max, row_sum, empty))
    return Softmax.of(jnp.where(present, terms / row_sum, 0), *rows)
