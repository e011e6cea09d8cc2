"""Where the options enter attention outside the kernels, whose own are in csrc/common/hooks.h."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def advanced(seeds: jax.Array, steps: Any) -> jax.Array:
    """The seeds whose slot 0 is these seeds' slot `steps`."""
    return seeds + jnp.asarray(steps, jnp.int32) * np.uint32(0x9E3779B9).astype(np.int32)


def scramble(words: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer, as uint32."""
    x = words.astype(jnp.uint32)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


@dataclasses.dataclass(frozen=True)
class Hooks:
    """The static options of one call. A cap or a rate of 0 is off."""

    soft_cap: float = 0
    dropout_rate: float = 0
    negative_slope: float = 0  # of an additive score, if the call has a vector

    def describe(self) -> str:
        """What follows the geometry in the handler's attribute."""
        return "".join(f" {name} {x!r}" for name, x in dataclasses.asdict(self).items() if x)

    def scores(self, queries: jax.Array, keys: jax.Array, vector: jax.Array | None) -> jax.Array:
        """From rows of pairs. An additive score has a vector, `[..., heads, dim]`."""
        if vector is None:
            return (queries * keys).sum(-1)
        terms = jax.nn.leaky_relu(queries + keys, self.negative_slope)
        return (vector[..., None, None, :, :] * terms).sum(-1)

    def logits(self, scores: jax.Array, scale: jax.Array, bias: Any = None) -> jax.Array:
        """`scale` and `bias` broadcast against `scores`."""
        if bias is not None:
            bias = jnp.asarray(bias, scores.dtype)
            # Masking the score first keeps a hidden key's NaN out of the scale's gradient.
            scores = jnp.where(bias == -jnp.inf, 0, scores)
        scaled = scale * scores
        if self.soft_cap:
            scaled = self.soft_cap * jnp.tanh(scaled / self.soft_cap)
        return scaled if bias is None else scaled + bias

    def dropout(self, slot_seeds: jax.Array, dtype: Any) -> jax.Array:
        """The factor of each weight in the output."""
        kept = scramble(slot_seeds) >> 8 >= math.floor(self.dropout_rate * 2**24)
        return kept.astype(dtype) * (1 / (1 - self.dropout_rate))
