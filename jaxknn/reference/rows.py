"""The softmax of every neighborhood."""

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
