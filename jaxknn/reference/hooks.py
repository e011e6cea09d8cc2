"""The one definition of a logit outside the kernels, whose own is in csrc/common/hooks.h."""

from typing import Any

import jax
import jax.numpy as jnp


def logits(scores: jax.Array, scale: jax.Array, bias: Any = None) -> jax.Array:
    """`scale` and `bias` broadcast against `scores`."""
    if bias is not None:
        bias = jnp.asarray(bias, scores.dtype)
        # Masking the score first keeps a hidden key's NaN out of the scale's gradient.
        scores = jnp.where(bias == -jnp.inf, 0, scores)
    scaled = scale * scores
    return scaled if bias is None else scaled + bias
